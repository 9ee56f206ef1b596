"""A buffer of ASCII-folded text, with the search and slicing operations that detectors use."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import re2
from numpy.typing import NDArray

from reshelve.pii import ascii_folding
from reshelve.pii.ascii_folding import AsciiCodes

Offsets = NDArray[np.int64]
BooleanMask = NDArray[np.bool_]

#: Terminates each text in a buffer. No match may contain it, so negated classes must exclude it.
TEXT_TERMINATOR = "\0"
_START_MARKER = "\x01"
#: The line ending that Excel for Mac writes.
_LONE_CARRIAGE_RETURN = re.compile("\r(?!\r?\n)")
_NO_SPANS = pl.DataFrame(schema={"start": pl.Int64, "end": pl.Int64, "value": pl.String})


@cache
def _compile_regex(regex: str) -> Any:
    """Compile `regex` with RE2, which reports offsets. Polars also caches only 32 automata."""
    options = re2.Options()
    options.encoding, options.never_capture = options.Encoding.LATIN1, True
    options.max_mem = 32 << 20
    return re2.compile(regex.encode(), options)


def _find_spans(regex: str, text: bytes) -> tuple[Offsets, Offsets]:
    spans = chain.from_iterable(match.span() for match in _compile_regex(regex).finditer(text))
    boundaries = np.fromiter(spans, np.int64)
    return boundaries[::2], boundaries[1::2]


@dataclass(frozen=True)
class Excerpts:
    """Short texts, each between `_START_MARKER` and `TEXT_TERMINATOR`, tested in one pass."""

    text: bytes
    starts: Offsets
    ends: Offsets

    def match_prefix(self, regex: str) -> BooleanMask:
        return _is_in_sorted(self.starts, _find_spans(rf"\x01(?:{regex})", self.text)[0])

    def match_suffix(self, regex: str) -> BooleanMask:
        return _is_in_sorted(self.ends, _find_spans(rf"(?:{regex})\x00", self.text)[1])

    def match_fully(self, regex: str) -> BooleanMask:
        starts, ends = _find_spans(rf"\x01(?:{regex})\x00", self.text)
        return _is_in_sorted(self.starts, starts) & _is_in_sorted(self.ends, ends)


def _is_in_sorted(offsets: Offsets, sorted_offsets: Offsets) -> BooleanMask:
    return np.append(sorted_offsets, -1)[sorted_offsets.searchsorted(offsets)] == offsets  # type: ignore[no-any-return]


class TextBuffer:
    """Concatenated texts as ASCII codes.

    Spans are frames of `start`, `end` and `value`. Their offsets refer to the original buffer,
    even in a buffer of regions extracted from it.
    """

    def __init__(
        self, codes: AsciiCodes, region_offsets: tuple[Offsets, Offsets] | None = None
    ) -> None:
        self.codes = codes
        #: The start offset of each region in this buffer and in the original buffer.
        self._region_offsets = region_offsets

    @classmethod
    def from_text(cls, text: str) -> TextBuffer:
        if "\r" in text:
            text = _LONE_CARRIAGE_RETURN.sub("\n", text)
        return cls(np.append(ascii_folding.fold_to_ascii(text), np.uint8(ord(TEXT_TERMINATOR))))

    def map_codes(self, transform: Callable[[AsciiCodes], AsciiCodes]) -> TextBuffer:
        """Return a buffer with the length-preserving `transform` applied to the codes."""
        return TextBuffer(transform(self.codes), self._region_offsets)

    @cached_property
    def _bytes(self) -> bytes:
        return self.codes.tobytes()

    @cached_property
    def digit_offsets(self) -> Offsets:
        return np.flatnonzero(ascii_folding.is_digit(self.codes))

    @cached_property
    def line_ends(self) -> Offsets:
        """The offsets of line feeds and of `TEXT_TERMINATOR`."""
        control_offsets = np.flatnonzero(self.codes <= ord("\n"))
        return control_offsets.compress(self.codes[control_offsets] != ord("\t"))

    @cached_property
    def text_ends(self) -> Offsets:
        """The offset of each `TEXT_TERMINATOR`, preceded by -1."""
        return np.append(-1, self.line_ends[self.codes[self.line_ends] == ord(TEXT_TERMINATOR)])

    def find_matches(self, regex: str) -> pl.DataFrame:
        """Return the spans that match `regex`, from left to right."""
        starts, ends = _find_spans(regex, self._bytes)
        if not len(starts):
            return _NO_SPANS
        values = self.get_substrings(starts, ends)
        if self._region_offsets is not None:
            local_starts, original_starts = self._region_offsets
            shift = (original_starts - local_starts)[local_starts.searchsorted(starts, "right") - 1]
            starts, ends = starts + shift, ends + shift
        return pl.DataFrame({"start": starts, "end": ends, "value": values})

    def get_codes(self, offsets: Offsets) -> AsciiCodes:
        """Return the codes at `offsets` of the original buffer; `TEXT_TERMINATOR` if out of
        range.
        """
        return self.codes[np.clip(offsets, -1, len(self.codes) - 1)]

    def get_substrings(self, starts: Offsets, ends: Offsets) -> pl.Series:
        """Return the substrings from `starts` to `ends` of the original buffer."""
        codes, _ = self._concatenate_ranges(*self._clip_ranges(starts, ends), ord(_START_MARKER))
        return pl.Series(codes.tobytes().decode("ascii").split(_START_MARKER)[:-1], dtype=pl.String)

    def get_preceding_excerpts(self, starts: Offsets, width: int) -> Excerpts:
        """Return up to `width` characters before each of `starts`, within the same text."""
        text_starts = self.text_ends[self.text_ends.searchsorted(starts) - 1] + 1
        return self.get_excerpts(np.maximum(starts - width, text_starts), starts)

    def get_excerpts(self, starts: Offsets, ends: Offsets) -> Excerpts:
        starts, ends = self._clip_ranges(starts, ends)
        codes, local_starts = self._concatenate_ranges(starts - 1, ends, ord(TEXT_TERMINATOR))
        codes[local_starts] = ord(_START_MARKER)
        return Excerpts(codes.tobytes(), local_starts, local_starts + ends - starts + 2)

    def select_digit_regions(self, margin: int, min_count: int = 1) -> TextBuffer:
        """Return the regions with `min_count` or more digits, each within `margin` of the next."""
        first_indices = np.flatnonzero(np.diff(self.digit_offsets, prepend=-2 * margin) > margin)
        last_indices = np.append(first_indices, len(self.digit_offsets))[1:] - 1
        has_enough_digits = last_indices - first_indices >= min_count - 1
        return self.select_regions(
            self.digit_offsets[first_indices[has_enough_digits]] - margin,
            self.digit_offsets[last_indices[has_enough_digits]] + margin,
        )

    def select_lines(self, mask: BooleanMask) -> TextBuffer:
        """Return the lines that contain an offset at which `mask` is true."""
        lines = np.unique(self.line_ends.searchsorted(np.flatnonzero(mask)))
        return self.select_regions(np.append(0, self.line_ends + 1)[lines], self.line_ends[lines])

    def select_regions(self, starts: Offsets, ends: Offsets) -> TextBuffer:
        """Return a buffer of the regions from the sorted `starts` to `ends`, merging overlaps.

        A region can start or end inside a word, so leave a margin wider than a match.
        """
        starts, ends = self._clip_ranges(starts, np.maximum.accumulate(ends))
        first_indices = np.flatnonzero(starts > np.append(-1, ends)[:-1])
        starts, ends = starts[first_indices], ends[np.append(first_indices, len(ends))[1:] - 1]
        codes, local_starts = self._concatenate_ranges(starts, ends, ord(TEXT_TERMINATOR))
        return TextBuffer(codes, (local_starts, starts))

    def _clip_ranges(self, starts: Offsets, ends: Offsets) -> tuple[Offsets, Offsets]:
        last_offset = len(self.codes) - 1
        starts = np.clip(starts, 0, last_offset)
        return starts, np.clip(ends, starts, last_offset)

    def _concatenate_ranges(
        self, starts: Offsets, ends: Offsets, separator: int
    ) -> tuple[AsciiCodes, Offsets]:
        """Join the ranges with `separator`. Return the codes and each range's offset in them."""
        lengths = ends - starts + 1
        local_starts = lengths.cumsum() - lengths
        offsets = np.repeat(starts - local_starts, lengths)
        offsets += np.arange(len(offsets))
        codes = self.codes.take(offsets)
        codes[local_starts + lengths - 1] = separator
        return codes, local_starts


def get_span_bounds(spans: pl.DataFrame) -> tuple[Offsets, Offsets]:
    return spans["start"].to_numpy(), spans["end"].to_numpy()
