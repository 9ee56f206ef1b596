"""Locates the cells below a column header in tabular text."""

from functools import cached_property

import numpy as np
import polars as pl

from reshelve.pii.text_buffer import Offsets, TextBuffer, get_span_bounds

_DELIMITERS = b"\t,;|"
_MAX_HEADER_CHARACTERS, _MAX_NUMERIC_LINE_CHARACTERS = 60, 40
_MULTILINE_CELL = r'[,;\n]"(?:[^"\n\x00]|"")*\n(?:[^"\x00]|"")*"'


def _find_row_ends(buffer: TextBuffer) -> Offsets:
    """Return the offsets of the line ends in `buffer` that are not inside a quoted cell."""
    starts, ends = get_span_bounds(buffer.find_matches(_MULTILINE_CELL))
    is_closed = np.isin(buffer.get_codes(ends), list(b",; \n\0"))
    boundaries = np.column_stack([starts[is_closed] + 1, ends[is_closed]]).ravel()
    return buffer.line_ends.compress(boundaries.searchsorted(buffer.line_ends, "right") % 2 == 0)


class TableIndex:
    """The rows and delimiters of `buffer`. A table is any run of non-empty lines."""

    def __init__(self, buffer: TextBuffer) -> None:
        codes = self._codes = buffer.codes
        self._quote_offsets, self._digit_offsets = np.flatnonzero(codes == 34), buffer.digit_offsets
        self._row_ends = _find_row_ends(buffer) if len(self._quote_offsets) else buffer.line_ends
        self._row_starts = np.append(0, self._row_ends[:-1] + 1)
        # A carriage return is folded to a space, so an empty line may have one character.
        is_blank = (self._row_ends - self._row_starts <= 1) & (codes[self._row_starts] <= 32)
        self._last_lines = np.flatnonzero(is_blank | (codes[self._row_ends] == 0))
        # Columns may also be aligned with spaces.
        is_space = codes == 32
        multi_space_offsets = np.flatnonzero(is_space[1:-1] & is_space[2:] & (codes[:-2] > 32)) + 1
        self._delimiter_offsets = [*map(self._find_unquoted, _DELIMITERS), multi_space_offsets]

    def _find_unquoted(self, delimiter: int) -> Offsets:
        offsets = np.flatnonzero(self._codes == delimiter)
        if delimiter == 9 or not len(self._quote_offsets):
            return offsets
        line_starts = self._row_starts[self._row_ends.searchsorted(offsets)]
        quote_counts = self._quote_offsets.searchsorted(offsets) - self._quote_offsets.searchsorted(
            line_starts
        )
        return offsets.compress(quote_counts % 2 == 0)

    def _locate_cells(
        self, delimiter_index: int, lines: Offsets, columns: Offsets
    ) -> tuple[Offsets, Offsets, Offsets]:
        """Return the start and end of each cell, and the delimiter count of its line."""
        offsets = self._delimiter_offsets[delimiter_index]
        first_index = offsets.searchsorted(self._row_starts[lines])
        delimiter_count = offsets.searchsorted(self._row_ends[lines]) - first_index
        padded_offsets, index = (
            np.append(offsets, 0),
            first_index + np.minimum(columns, delimiter_count),
        )
        starts = np.where(columns == 0, self._row_starts[lines], padded_offsets[index - 1] + 1)
        return (
            starts,
            np.where(columns >= delimiter_count, self._row_ends[lines], padded_offsets[index]),
            delimiter_count,
        )

    def find_headers(self, words: pl.DataFrame) -> pl.DataFrame:
        """Return the `words` spans that are in a short cell, with its line, column and
        `cell_end`.
        """
        word_starts = words["start"].to_numpy()
        lines = self._row_ends.searchsorted(word_starts)
        first_index = np.array(
            [offsets.searchsorted(self._row_starts[lines]) for offsets in self._delimiter_offsets]
        )
        delimiter_counts = [
            offsets.searchsorted(self._row_ends[lines]) for offsets in self._delimiter_offsets
        ] - first_index
        delimiter_indices = np.where(
            delimiter_counts[0] > 0, 0, delimiter_counts[:-1].argmax(axis=0)
        )
        delimiter_indices[~delimiter_counts[:-1].any(axis=0)] = len(_DELIMITERS)
        columns, starts, ends = (np.zeros_like(word_starts) for _ in range(3))
        for delimiter_index, offsets in enumerate(self._delimiter_offsets):
            uses_delimiter = delimiter_indices == delimiter_index
            columns[uses_delimiter] = (
                offsets.searchsorted(word_starts[uses_delimiter])
                - first_index[delimiter_index][uses_delimiter]
            )
            starts[uses_delimiter], ends[uses_delimiter], _ = self._locate_cells(
                delimiter_index, lines[uses_delimiter], columns[uses_delimiter]
            )
        return words.with_columns(
            line=lines,
            last=self._last_lines[self._last_lines.searchsorted(lines)],
            way=np.where(delimiter_counts.any(axis=0), delimiter_indices, -1),
            column=columns,
            cell_end=ends,
        ).filter(ends - starts <= _MAX_HEADER_CHARACTERS, pl.col("last") > pl.col("line"))

    def find_cells_below(self, headers: pl.DataFrame) -> tuple[Offsets, Offsets]:
        """Return the sorted start and end offsets of the cells below `headers`."""
        cell_bounds = [(np.zeros(0, np.int64),) * 2]
        first_headers = headers.unique(["last", "way", "column"], keep="first", maintain_order=True)
        for (delimiter_index,), group in first_headers.partition_by("way", as_dict=True).items():
            line, last_line, column = (
                group[name].to_numpy() for name in ("line", "last", "column")
            )
            if delimiter_index < 0:
                # A single column resembles prose, so it ends at the last short numeric line.
                non_numeric_lines = self._non_numeric_lines
                last_line = np.minimum(
                    last_line, non_numeric_lines[non_numeric_lines.searchsorted(line, "right")] - 1
                )
            row_counts = last_line - line
            lines = np.repeat(line + 1 - (row_counts.cumsum() - row_counts), row_counts)
            lines += np.arange(len(lines))
            columns = np.repeat(column, row_counts)
            starts, ends, delimiter_count = self._locate_cells(
                max(delimiter_index, 0), lines, columns
            )
            cell_exists = (delimiter_count >= np.maximum(columns, delimiter_index >= 0)) & (
                ends > starts
            )
            cell_bounds.append((starts[cell_exists], ends[cell_exists]))
        starts, ends = map(np.concatenate, zip(*cell_bounds, strict=True))
        order = starts.argsort(kind="stable")
        return starts[order], ends[order]

    @cached_property
    def _non_numeric_lines(self) -> Offsets:
        has_digit = np.diff(self._digit_offsets.searchsorted(self._row_ends), prepend=0) > 0
        non_numeric_lines = np.flatnonzero(
            ~has_digit | (self._row_ends - self._row_starts > _MAX_NUMERIC_LINE_CHARACTERS)
        )
        return np.append(non_numeric_lines, len(self._row_ends))
