"""Reading, writing and documenting job files."""
