"""Logging through the standard library, without document content, personal data or passwords.

reshelve's own log calls pass only counts, codes, timings and the job's locations. Text from any
other origin goes through `sanitizer` first.
"""
