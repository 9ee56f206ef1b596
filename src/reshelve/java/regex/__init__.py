"""Java's regexes on Polars columns."""
