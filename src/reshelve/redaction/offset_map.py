"""Match terms in decoded text, and map the matches back to offsets in the source."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from reshelve.redaction import RedactionState
from reshelve.redaction.terms import Span, replace_spans

#: The start and end offsets of a range of text, and its replacement.
Change = tuple[int, int, str]
Decoder = Callable[[str], Iterable[Change]]
#: A placeholder character that no term matches across.
OPAQUE = "\ufffc"
#: How many source characters on each side of an escaped term may belong to the same words.
_CONTEXT_CHARACTERS = 30


class MappedText:
    """A text with ordered `changes` applied, which can map its offsets back to `base`.

    An edit that touches a change removes all of it, or none of it if `is_syntax` is set.
    """

    def __init__(
        self, base: MappedText | str, changes: Iterable[Change] = (), is_syntax: bool = False
    ) -> None:
        self._base, self._changes, self._is_syntax = base, list(changes), is_syntax
        source, offset = base if isinstance(base, str) else base.text, 0
        parts: list[str] = []
        for start, end, replacement in self._changes:
            parts += source[offset:start], replacement
            offset = end
        self.text: str = "".join([*parts, source[offset:]])

    def apply_decoders(self, *decoders: Decoder) -> MappedText:
        """Return this view with each of `decoders` applied in order."""
        view = self
        for decoder in decoders:
            if changes := list(decoder(view.text)):
                view = MappedText(view, changes)
        return view

    def strip_syntax(self, syntax: re.Pattern[str], replacement: str = "") -> MappedText:
        """Return a view with each match of `syntax` replaced by `replacement` and never edited."""
        changes = [(*match.span(), replacement) for match in syntax.finditer(self.text)]
        return MappedText(self, changes, is_syntax=True) if changes else self

    @cached_property
    def _change_ends(self) -> list[int]:
        """The end offset of each change in `text`."""
        ends, shift = [], 0
        for start, end, replacement in self._changes:
            shift += len(replacement) - (end - start)
            ends.append(end + shift)
        return ends

    def iter_source_ranges(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of the original source that produced `text[start:end]`."""
        for source_range in _merge_ranges(self._iter_base_ranges(start, end)):
            yield from (
                [source_range]
                if isinstance(self._base, str)
                else self._base.iter_source_ranges(*source_range)
            )

    def _iter_base_ranges(self, offset: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges of the base text that produced `text[offset:end]`."""
        index = bisect_right(self._change_ends, offset)
        shift = self._changes[index - 1][1] - self._change_ends[index - 1] if index else 0
        while index < len(self._changes):
            base_start, base_end, replacement = self._changes[index]
            if (change_start := self._change_ends[index] - len(replacement)) >= end:
                break
            yield offset + shift, change_start + shift
            if not self._is_syntax:
                yield base_start, base_end
            offset, shift, index = (
                self._change_ends[index],
                base_end - self._change_ends[index],
                index + 1,
            )
        yield offset + shift, end + shift


def _merge_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge adjacent and overlapping `ranges`, and drop empty ones."""
    merged_ranges: list[tuple[int, int]] = []
    for start, end in ranges:
        if start < end and merged_ranges and start <= merged_ranges[-1][1]:
            merged_ranges[-1] = merged_ranges[-1][0], max(end, merged_ranges[-1][1])
        elif start < end:
            merged_ranges.append((start, end))
    return merged_ranges


class SourceEditor:
    """Collects the matches from several views of one source.

    The edits are applied together, so that one edit cannot hide another match.
    """

    def __init__(
        self, source: str, state: RedactionState, delimiters: re.Pattern[str] | None = None
    ) -> None:
        """Matches of `delimiters` inside a term are preserved, with a mark on each side."""
        self._source, self._state, self._delimiters = source, state, delimiters
        self._searched_texts: set[str] = set()
        self._redacted_mask = bytearray(len(source))
        self._edits: list[Change] = []

    def collect_matches(self, views: Iterable[MappedText], mark: str) -> None:
        """Record an edit that writes `mark` for each term in each distinct text of `views`."""
        for view in views:
            if view.text not in self._searched_texts:
                self._searched_texts.add(view.text)
                for span in self._state.terms.find_spans(view.text):
                    self._add_edits(view, span, mark)

    def _add_edits(self, view: MappedText, span: Span, mark: str) -> None:
        """Record the edits for the source ranges of `span`, and count the match if it is new."""
        ranges = list(view.iter_source_ranges(span.start, span.end))
        if not ranges:
            return
        if all(self._redacted_mask.find(1, *source_range) < 0 for source_range in ranges):
            self._state.counts[span.code] += 1
        source_start, source_end = ranges[0][0], ranges[-1][1]
        if self._source[source_start:source_end] != view.text[span.start : span.end]:
            self._state.dropped_texts.append(
                self._source[
                    max(source_start - _CONTEXT_CHARACTERS, 0) : source_end + _CONTEXT_CHARACTERS
                ]
            )
        for start, end in ranges:
            self._redacted_mask[start:end] = b"\1" * (end - start)
            if not self._source[start:end].isspace():
                self._edits.append((start, end, mark))
                mark = mark if self._delimiters else ""

    def apply_edits(self, other_changes: Sequence[Change] = ()) -> str:
        """Return the source with the edits and `other_changes` applied. They must not overlap."""
        merged_edits: list[Change] = []
        for start, end, mark in sorted(self._edits):
            if merged_edits and start < merged_edits[-1][1]:
                merged_edits[-1] = (
                    merged_edits[-1][0],
                    max(end, merged_edits[-1][1]),
                    merged_edits[-1][2] or mark,
                )
            else:
                merged_edits.append((start, end, mark))
        edits = [
            (start, end, self._build_replacement(self._source[start:end], mark))
            for start, end, mark in merged_edits
        ]
        return MappedText(self._source, sorted([*edits, *other_changes])).text

    def _build_replacement(self, text: str, mark: str) -> str:
        """Return `text` with each part between delimiters replaced by `mark`."""
        parts = self._delimiters.split(text) if self._delimiters else [text]
        # The pattern has one group, so the odd-indexed parts are the delimiters.
        parts[::2] = [
            part and replace_spans(part, [Span(0, len(part), "")], mark) for part in parts[::2]
        ]
        return "".join(parts)
