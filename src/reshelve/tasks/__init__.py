"""File operations that run in workers. Every task is idempotent."""
