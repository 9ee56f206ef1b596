"""The output of redacted copies."""
