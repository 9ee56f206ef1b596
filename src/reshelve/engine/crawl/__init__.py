"""Builds the inventory, and compares it with the previous run's."""
