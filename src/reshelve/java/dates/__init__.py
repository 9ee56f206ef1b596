"""Java's date patterns on Polars columns."""
