"""Applying stages and mappings to the document table."""
