"""Sources and outputs. Each is imported from its own module."""
