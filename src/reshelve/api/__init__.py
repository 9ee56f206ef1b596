"""The Python interface: jobs, the history and the installation check."""
