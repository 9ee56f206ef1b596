"""The offline HTML report of a run, and the text summary of a scan."""
