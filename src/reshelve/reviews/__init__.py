"""Review workbooks: writing them, and reading the reviewers' decisions."""

from reshelve.reviews.selection import review

__all__ = ["review"]
