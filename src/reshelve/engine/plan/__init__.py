"""Computes each document's target and the required write operations."""
