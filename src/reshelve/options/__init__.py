"""Option types for stages and connectors."""

from reshelve.options.base import LocalPath

__all__ = ["LocalPath"]
