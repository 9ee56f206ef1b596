"""Detects personal data in text.

Many texts are concatenated in one `TextBuffer` and folded to ASCII. Each detector runs a few
regex automaton passes over the relevant regions of that buffer, and scores its spans as columns.
"""
