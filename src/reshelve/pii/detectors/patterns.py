"""Detectors based on a value's format, its checksum and nearby context words."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl
from numpy.typing import NDArray
from regex import Pattern

from reshelve.pii import ascii_folding
from reshelve.pii.detector import SPAN_SCHEMA, Detector, ScanInput
from reshelve.pii.text_buffer import BooleanMask, TextBuffer, get_span_bounds

# Scores are computed as in Presidio.
_CONTEXT_BOOST, _MIN_SCORE_WITH_CONTEXT, _VALIDATED_SCORE = 0.35, 0.4, 1.0
#: The maximum score without context for a format that other data also has.
WEAK_SCORE = 0.3
_LOOKAROUND_CHARACTERS = 40
_YEAR = "^[^0-9]?(?:19|20)[0-9]{2}[^0-9]?$"
_NO_SPANS = SPAN_SCHEMA.to_frame()
#: Labels of numbers that identify products or publications, not people.
PRODUCT_NUMBER_LABEL = (
    r"(?i:\b(?:part|lot|sku|serial|isbn|issn|doi|model|item|batch|tracking)"
    r"(?: no| number)?[ .:#]{1,3})"
)

SeriesPredicate = Callable[[pl.Series], pl.Series]


@dataclass(frozen=True)
class ValueFormat:
    """A regex for a value, and the score of a match without context."""

    regex: str
    score: float
    #: The exact pattern, if `regex` is a broader approximation that RE2 can run.
    exact_pattern: Pattern[str] | None = None


@dataclass(frozen=True, kw_only=True)
class PatternDetector(Detector):
    formats: tuple[ValueFormat, ...]
    #: For values that may have no digits: selects the regions of a buffer that can contain them.
    select_regions: Callable[[TextBuffer], TextBuffer] | None = None
    #: Removes unrelated trailing text from each value.
    trim_values: Callable[[pl.Series], pl.Series] | None = None
    #: Whether each value is plausible. Others are discarded.
    is_plausible: SeriesPredicate | None = None
    #: Whether each value is distinctive. Others score at most `WEAK_SCORE`.
    is_distinctive: SeriesPredicate | None = None
    #: Returns True to confirm a value, False to reject it, or None to keep its score.
    validate_value: Callable[[str], bool | None] | None = None
    #: How many trailing space-separated groups may be dropped from a value that fails validation.
    max_dropped_groups: int = 0
    #: A regex for preceding text that excludes a value.
    excluded_prefix: str | None = None

    def find_spans(self, scan: ScanInput) -> pl.DataFrame:
        candidates = self._find_candidates(scan)
        if candidates.height and self.trim_values:
            value = self.trim_values(candidates["value"])
            candidates = candidates.with_columns(
                value=value, end=pl.col("start") + value.str.len_bytes()
            )
        if candidates.height and self.is_plausible:
            candidates = candidates.filter(self.is_plausible(candidates["value"]))
        if not candidates.height:
            return _NO_SPANS
        candidates = candidates.with_columns(
            backed=scan.context_index.has_context(self.context, *get_span_bounds(candidates))
        )
        candidates = candidates.filter(self._is_at_boundary(scan.buffer, candidates, -1))
        if self.excluded_prefix:
            preceding_text = scan.buffer.get_preceding_excerpts(
                candidates["start"].to_numpy(), _LOOKAROUND_CHARACTERS
            )
            candidates = candidates.filter(~preceding_text.match_suffix(self.excluded_prefix))
        best_case_scores = self._compute_scores(
            candidates, np.full(candidates.height, self.validate_value is not None)
        )
        candidates = self._apply_validator(
            candidates.filter(best_case_scores >= scan.threshold), self.max_dropped_groups
        )
        candidates = candidates.with_columns(
            score=self._compute_scores(candidates, candidates["proven"].to_numpy())
        )
        ends_at_boundary = self._is_at_boundary(scan.buffer, candidates, 1)
        return candidates.filter(ends_at_boundary, pl.col("score") >= scan.threshold)[
            SPAN_SCHEMA.names()
        ]

    def _find_candidates(self, scan: ScanInput) -> pl.DataFrame:
        """Return the matches of each format. Low-scoring formats are searched only near context."""
        span_frames = []
        context_regions: list[TextBuffer] | None = None
        for _, group in groupby(
            self.formats, lambda value_format: (value_format.score, value_format.exact_pattern)
        ):
            value_format, *similar_formats = group
            if value_format.score >= min(scan.threshold, WEAK_SCORE if self.validate_value else 1):
                buffers = [
                    self.select_regions(scan.buffer)
                    if self.select_regions
                    else scan.numeric_regions
                ]
            else:
                if context_regions is None:
                    context_regions = [
                        region.map_codes(ascii_folding.replace_underscores)
                        for region in scan.context_index.get_context_regions(self.context)
                    ]
                buffers = context_regions
            combined_regex = "|".join(
                f"(?:{member.regex})" for member in (value_format, *similar_formats)
            )
            for buffer in buffers:
                spans = buffer.find_matches(combined_regex)
                if spans.height and value_format.exact_pattern:
                    spans = _refine_spans(scan.buffer, spans, value_format.exact_pattern)
                if spans.height:
                    span_frames.append(spans.with_columns(score=value_format.score))
        return pl.concat(span_frames) if span_frames else _NO_SPANS

    def _is_at_boundary(
        self, buffer: TextBuffer, candidates: pl.DataFrame, direction: int
    ) -> BooleanMask:
        """Return whether each candidate is not part of a longer word, number or code.

        `direction` is -1 to test its start and 1 to test its end.
        """
        edge_offsets = (
            candidates["start"].to_numpy() if direction < 0 else candidates["end"].to_numpy() - 1
        )
        edge_codes, adjacent_codes, second_codes, third_codes = (
            buffer.get_codes(edge_offsets + distance * direction) for distance in range(4)
        )
        # A value may be adjacent to its label, or to a following word or time.
        may_be_adjacent = direction < 0 or ascii_folding.is_lower(second_codes) | (
            adjacent_codes == ord("T")
        )
        is_continued = ascii_folding.is_letter(adjacent_codes) & ~(
            candidates["backed"].to_numpy() & may_be_adjacent
        )
        if direction < 0:
            # In JSON and in logs, a line may start after `\n`.
            is_continued &= (second_codes != ord("\\")) | ~np.isin(adjacent_codes, list(b"nrt"))
        if not self.select_regions:
            is_hyphenated = candidates["value"].str.contains("-", literal=True).to_numpy()
            is_joined = (adjacent_codes == ord(".")) | (
                (adjacent_codes == ord("-")) & is_hyphenated
            )
            is_joined &= ascii_folding.is_digit(second_codes) & ascii_folding.is_digit(edge_codes)
            if direction > 0:
                is_float = (
                    (adjacent_codes == ord("."))
                    & (second_codes == ord("0"))
                    & ~ascii_folding.is_digit(third_codes)
                )
                is_joined &= ~is_float | candidates["value"].str.contains("[^0-9]").to_numpy()
            if (is_joined_by_dash := is_joined & (adjacent_codes == ord("-"))).any():
                # File names often join a year to another value with a dash.
                year_starts = edge_offsets[is_joined_by_dash] + (2 if direction > 0 else -6)
                is_joined[is_joined_by_dash] = (
                    ~buffer.get_substrings(year_starts, year_starts + 5)
                    .str.contains(_YEAR)
                    .to_numpy()
                )
            is_continued |= is_joined
        return ~np.asarray(is_continued | ascii_folding.is_digit(adjacent_codes))

    def _compute_scores(
        self, candidates: pl.DataFrame, is_validated: BooleanMask
    ) -> NDArray[np.float64]:
        base_scores, has_context = candidates["score"].to_numpy(), candidates["backed"].to_numpy()
        # One random number in ten has a valid check digit.
        scores = np.where(
            is_validated & (has_context | (base_scores >= WEAK_SCORE)),
            _VALIDATED_SCORE,
            base_scores,
        )
        if self.is_distinctive and not has_context.all():
            is_ambiguous = ~self.is_distinctive(candidates["value"]).to_numpy() & ~has_context
            scores = np.where(is_ambiguous, np.minimum(scores, WEAK_SCORE), scores)
        boosted_scores = np.clip(
            scores + _CONTEXT_BOOST, _MIN_SCORE_WITH_CONTEXT, _VALIDATED_SCORE
        ).round(3)
        return np.where(has_context, boosted_scores, scores)

    def _apply_validator(self, candidates: pl.DataFrame, max_dropped_groups: int) -> pl.DataFrame:
        """Drop the `candidates` that fail validation, and add the column `proven`."""
        if self.validate_value is None or not candidates.height:
            return candidates.with_columns(proven=False)
        distinct_values = candidates["value"].unique()
        check_results = pl.Series(
            list(map(self.validate_value, distinct_values.to_list())), dtype=pl.Boolean
        )
        row_results = candidates["value"].replace_strict(distinct_values, check_results)
        accepted_candidates = candidates.with_columns(proven=row_results.fill_null(False)).filter(
            row_results.fill_null(True)
        )
        if not max_dropped_groups or accepted_candidates.height == candidates.height:
            return accepted_candidates
        truncated_value = pl.col("value").str.replace(r"\s+\S*$", "")
        retry_candidates = candidates.filter(
            ~row_results, pl.col("value").str.contains(r"\s")
        ).with_columns(value=truncated_value, end=pl.col("start") + truncated_value.str.len_bytes())
        if self.is_plausible:
            retry_candidates = retry_candidates.filter(self.is_plausible(retry_candidates["value"]))
        return pl.concat(
            [accepted_candidates, self._apply_validator(retry_candidates, max_dropped_groups - 1)]
        )


def _refine_spans(buffer: TextBuffer, spans: pl.DataFrame, pattern: Pattern[str]) -> pl.DataFrame:
    """Return the matches of the exact `pattern` that overlap `spans`."""
    starts, ends = get_span_bounds(spans)
    window_starts = np.maximum(starts - _LOOKAROUND_CHARACTERS, 0)
    windows = buffer.get_substrings(window_starts, ends + _LOOKAROUND_CHARACTERS).str.replace_all(
        "_", " ", literal=True
    )
    rows = [
        (window_start + match.start(), window_start + match.end(), match[0])
        for window_start, start, end, window in zip(
            window_starts.tolist(), starts.tolist(), ends.tolist(), windows.to_list(), strict=True
        )
        for match in pattern.finditer(window)
        if start < window_start + match.end() and window_start + match.start() < end
    ]
    return pl.DataFrame(rows, spans.schema, orient="row")


def build_match_predicate(pattern: str) -> SeriesPredicate:
    return lambda values: values.str.contains(pattern)


def build_mismatch_predicate(pattern: str) -> SeriesPredicate:
    return lambda values: ~values.str.contains(pattern)
