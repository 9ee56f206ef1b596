"""The base class of detectors, and their shared input."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import polars as pl

from reshelve.pii import ascii_folding
from reshelve.pii.context_words import ContextIndex, ContextWords
from reshelve.pii.text_buffer import TextBuffer

RedactionCode = Literal[
    "ADDRESS", "PERSON", "ACCOUNT", "GROUP", "EMAIL", "LINK", "DOB", "FINANCE", "HEALTH",
    "LOCATION", "PHONE", "ID", "IP",
]  # fmt: skip

SPAN_SCHEMA = pl.Schema({"start": pl.Int64(), "end": pl.Int64(), "score": pl.Float64()})
#: No identifier has more characters than this between digits, or before or after them.
_DIGIT_MARGIN_CHARACTERS = 20
_MIN_DIGIT_COUNT = 4


@dataclass
class ScanInput:
    """One text buffer, with the cached intermediate results that its detectors share."""

    text: str
    contexts: Sequence[ContextWords]
    threshold: float
    #: Whether the texts are, or may contain, file names or paths.
    has_paths: bool = False

    @cached_property
    def buffer(self) -> TextBuffer:
        return TextBuffer.from_text(self.text)

    @cached_property
    def context_index(self) -> ContextIndex:
        return ContextIndex(self.buffer, self.text, self.contexts)

    @cached_property
    def numeric_regions(self) -> TextBuffer:
        """The regions of the buffer that contain a cluster of digits."""
        return self.buffer.select_digit_regions(
            _DIGIT_MARGIN_CHARACTERS, _MIN_DIGIT_COUNT
        ).map_codes(ascii_folding.replace_underscores)


@dataclass(frozen=True, kw_only=True)
class Detector:
    #: The kind under which its findings are counted, such as `PhoneNumber`.
    kind: str
    #: The redaction code of its findings, or None if they are never redacted.
    code: RedactionCode | None
    context: ContextWords = field(default_factory=ContextWords)
    #: The country that enables it, or None for all countries.
    country: str | None = None
    #: Whether it runs only if a job lists its kind explicitly.
    is_opt_in: bool = False

    def find_spans(self, scan: ScanInput) -> pl.DataFrame:
        """Return the findings in `scan`, with the schema `SPAN_SCHEMA`. Spans may overlap."""
        raise NotImplementedError
