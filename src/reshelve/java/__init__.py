"""Java's regexes and date patterns as Polars expressions.

A pattern either has Java's semantics or is rejected.
"""
