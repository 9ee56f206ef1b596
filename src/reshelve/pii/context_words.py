"""Locates context words in a text buffer, and associates them with candidate values."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
import polars as pl

from reshelve.pii import ascii_folding
from reshelve.pii.tables import TableIndex
from reshelve.pii.text_buffer import BooleanMask, Offsets, TextBuffer, get_span_bounds

#: The maximum distance in characters between a context word and its value.
MAX_CONTEXT_DISTANCE = 100
#: The text allowed between a context word and its value: a few words, then the earlier values of a
#: list.
DEFAULT_GAP = (
    r"[^0-9\x00]{0,50}"
    r"|[^0-9\n\x00]{0,50}(?:[0-9][0-9A-Z ().+-]*(?:[,;/] ?| and | or )[A-Z+( ]{0,4})+"
)
_TRAILING_GAP = r"[ (,-]{0,3}(?:(?:a|as|in|[a-z]+(?:al|ly|ing|ion)|base|gross|net) ){0,2}"
_SUFFIXES = "(?:number|num|ing|no|nr|es|ed|s)?"
#: Quotes, the `.0` of a number that was exported as a float, or the time after a date.
_PADDING = r"(?:\.0)?[ \x22'(=)]*|[ T][0-9]+:[0-9:. +ZAPM\x22-]*"
#: The suffixes allowed on any header: `Phone 2`, `Salary 2024 (GBP)`, `Phone 1 - Value`.
_HEADER_SUFFIX = r"(?:[ _#-]*(?:FY ?)?[0-9]{1,4}(?: - Value)?)?(?: ?\([^)\x00]*\))?[ \x22]*"


@dataclass(frozen=True)
class ContextWords:
    """The words that indicate a detector's kind of value, and where they may occur."""

    #: Context words for a value that follows them or is in the column below them.
    words: tuple[str, ...] = ()
    #: A regex for the text allowed between word and value, or in the rest of a header.
    gap: str = DEFAULT_GAP
    #: Context words for the value directly before them.
    trailing_words: tuple[str, ...] = ()
    #: A regex for the text allowed on either side of a value in its cell.
    padding: str = _PADDING
    #: Additional words that the detector needs located in the same pass.
    extra_words: tuple[str, ...] = ()


@cache
def _build_words_regex(words: tuple[str, ...]) -> str:
    """Build a regex for `words` in title-cased text, with any separator and common suffixes."""

    def build_word_regex(word: str) -> str:
        first_part, *other_parts = re.findall(
            "[a-z]+", ascii_folding.fold_to_ascii(word).tobytes().decode().lower()
        )
        other_regexes = (
            f"[ ./'-]{{0,2}}[{part[0].upper()}{part[0]}]{part[1:]}" for part in other_parts
        )
        return "".join([first_part.capitalize(), *other_regexes])

    words_by_length = sorted(set(filter(_is_latin, words)), key=lambda word: (-len(word), word))
    return f"(?:{'|'.join(map(build_word_regex, words_by_length)) or 'a^'}){_SUFFIXES}"


def _is_latin(word: str) -> bool:
    return max(word) < "\u0250"


@cache
def _build_phrase_predicate(words: tuple[str, ...]) -> Callable[[str], bool]:
    """Return a cached predicate for whether a matched phrase contains one of `words`."""
    search = re.compile(_build_words_regex(words) + "(?![a-z])").search
    return lru_cache(10_000)(lambda phrase: phrase in words or bool(search(phrase)))


class ContextIndex:
    """The occurrences in `buffer` of the words of all `contexts`, found in one pass."""

    def __init__(self, buffer: TextBuffer, text: str, contexts: Iterable[ContextWords]) -> None:
        self.buffer = buffer
        words = tuple(
            sorted(
                {
                    word
                    for context in contexts
                    for word in (*context.words, *context.trailing_words, *context.extra_words)
                }
            )
        )
        # A word ends at a boundary, or where the next one starts with its capital.
        title_cased_buffer = buffer.map_codes(ascii_folding.to_title_case)
        matches = title_cased_buffer.find_matches(rf"(?:{_build_words_regex(words)})+(?:\b|[A-Z])")
        value = pl.col("value").str.replace("([a-z])[A-Z]$", "${1}")
        matches = matches.with_columns(value, end=pl.col("start") + value.str.len_bytes())
        if non_latin_regex := "|".join(re.escape(word) for word in words if not _is_latin(word)):
            rows = [(*match.span(), match[0]) for match in re.finditer(non_latin_regex, text)]
            matches = pl.concat([matches, pl.DataFrame(rows, matches.schema, orient="row")]).sort(
                "start"
            )
        phrases = matches["value"].unique().sort()
        self._phrases = phrases.to_list()
        self._matches = matches.with_columns(phrase=phrases.search_sorted(matches["value"]))
        self._span_cache: dict[tuple[str, ...], pl.DataFrame] = {}
        self._cell_cache: dict[ContextWords, tuple[Offsets, Offsets]] = {}

    def _filter_by_words(self, words: tuple[str, ...], matches: pl.DataFrame) -> pl.DataFrame:
        phrase_mask = np.array(list(map(_build_phrase_predicate(words), self._phrases)), bool)
        return (
            matches.filter(phrase_mask[matches["phrase"].to_numpy()])
            if phrase_mask.any()
            else matches.clear()
        )

    def get_word_spans(self, words: tuple[str, ...]) -> pl.DataFrame:
        if words not in self._span_cache:
            self._span_cache[words] = self._filter_by_words(words, self._matches)
        return self._span_cache[words]

    @cached_property
    def _tables(self) -> TableIndex:
        return TableIndex(self.buffer)

    @cached_property
    def _headers(self) -> pl.DataFrame:
        return self._tables.find_headers(self._matches)

    def _get_column_cells(self, context: ContextWords) -> tuple[Offsets, Offsets]:
        """Return the start and end offsets of the cells under a header that matches `context`."""
        if context not in self._cell_cache:
            headers = self._filter_by_words(context.words, self._headers)
            bounds = headers["end"].to_numpy(), headers["cell_end"].to_numpy()
            if headers.height:
                is_match = self._match_gaps(*bounds, f"(?:{context.gap})?{_HEADER_SUFFIX}")
                bounds = self._tables.find_cells_below(headers.filter(is_match))
            self._cell_cache[context] = bounds
        return self._cell_cache[context]

    def _match_gaps(self, starts: Offsets, ends: Offsets, gap: str) -> BooleanMask:
        """Return whether each range from `starts` to `ends` is empty, or short and matches
        `gap`.
        """
        is_match = (starts <= ends) & (ends - starts <= MAX_CONTEXT_DISTANCE)
        if (has_gap := is_match & (starts < ends)).any():
            is_match[has_gap] = self.buffer.get_excerpts(
                starts[has_gap], ends[has_gap]
            ).match_fully(gap)
        return is_match

    def get_context_regions(self, context: ContextWords) -> list[TextBuffer]:
        """Return the regions of the buffer that can contain a value supported by `context`."""
        starts, ends = get_span_bounds(
            self.get_word_spans((*context.words, *context.trailing_words))
        )
        if not len(starts):
            return []
        nearby_regions = self.buffer.select_regions(
            starts - (MAX_CONTEXT_DISTANCE if context.trailing_words else 0),
            ends + 2 * MAX_CONTEXT_DISTANCE,
        )
        cells = self._get_column_cells(context)
        return (
            [nearby_regions, self.buffer.select_regions(*cells)]
            if len(cells[0])
            else [nearby_regions]
        )

    def has_context(self, context: ContextWords, starts: Offsets, ends: Offsets) -> BooleanMask:
        """Return whether a word of `context` supports each span from `starts` to `ends`."""
        has_context = np.zeros(len(starts), bool)
        if len(word_offsets := get_span_bounds(self.get_word_spans(context.words))[1]):
            if len((cells := self._get_column_cells(context))[0]):
                index = cells[0].searchsorted(starts, "right") - 1
                has_context = self._match_gaps(cells[0][index], starts, context.padding)
                has_context &= self._match_gaps(ends, cells[1][index], context.padding)
            has_context |= self._match_gaps(
                word_offsets[word_offsets.searchsorted(starts, "right") - 1], starts, context.gap
            )
        if len(word_offsets := get_span_bounds(self.get_word_spans(context.trailing_words))[0]):
            index = np.minimum(word_offsets.searchsorted(ends), len(word_offsets) - 1)
            has_context |= self._match_gaps(ends, word_offsets[index], _TRAILING_GAP)
        return has_context
