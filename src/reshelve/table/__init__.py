"""The document table, in bounded memory."""

from reshelve.table.table import Table

__all__ = ["Table"]
