"""Bulk document migration that accounts for every file."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reshelve.api.history import History
    from reshelve.api.job import Job
    from reshelve.errors import Refused, Stopped
    from reshelve.expressions.mapping import Mapping
    from reshelve.presets import scan
    from reshelve.query.run import Run
    from reshelve.reviews import review
    from reshelve.verification.import_check import check

__version__ = "0.2.0.dev0"
__all__ = ["History", "Job", "Mapping", "Refused", "Run", "Stopped", "check", "review", "scan"]

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Imported on first use, because workers and `--help` must start without Polars.
_EXPORT_MODULES = {
    "History": "api.history",
    "Job": "api.job",
    "Mapping": "expressions.mapping",
    "Refused": "errors",
    "Run": "query.run",
    "Stopped": "errors",
    "check": "verification.import_check",
    "review": "reviews",
    "scan": "presets",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'reshelve' has no attribute {name!r}")
    return getattr(import_module(f"reshelve.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
