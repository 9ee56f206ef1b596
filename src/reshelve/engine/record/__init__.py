"""Final outcomes, and storing them in the history."""
