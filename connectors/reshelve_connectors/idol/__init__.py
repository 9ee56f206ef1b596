"""Records for an IDOL index, as IDX or XML files."""
