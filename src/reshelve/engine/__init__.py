"""Runs jobs. Start reading at `run.py`."""
