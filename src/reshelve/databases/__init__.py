"""Reading databases, for the `sql` stage and the `table` source. Start at `options.py`."""
