"""OLE compound files."""
