"""Globs, media types and unique names."""
