"""A run's inventory, ledger and output state."""
