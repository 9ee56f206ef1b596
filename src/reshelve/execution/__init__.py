"""Running tasks on worker processes or on a cluster."""
