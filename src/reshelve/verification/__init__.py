"""Verification of an output against the history, or against its importer's rules."""
