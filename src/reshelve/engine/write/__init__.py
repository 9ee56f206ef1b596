"""Executes the plan."""
