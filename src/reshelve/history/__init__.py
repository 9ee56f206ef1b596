"""Run history: immutable Parquet files with each run's results, queried through DuckDB views."""
