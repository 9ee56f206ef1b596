"""A directory tree as a source, and plain copies as an output."""
