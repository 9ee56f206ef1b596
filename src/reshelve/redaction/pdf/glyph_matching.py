"""Select the glyphs of a canvas that form terms."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from pikepdf import Rectangle

from reshelve.redaction.pdf.runs import ActualText, Point, PositionedGlyph, Run, contains_center
from reshelve.redaction.terms import Span, TermMatcher, replace_spans, to_skeleton

#: Fractions of the font height: the minimum word gap, and the tolerance for equal positions.
_WORD_GAP_RATIO, _SAME_POSITION_RATIO = 0.12, 0.1
#: Raw character codes may match a shorter term by chance.
_MIN_RAW_MATCH_LENGTH = 5


class _Chunk(NamedTuple):
    text: str
    start: Point
    end: Point
    em: float
    #: The indexes of its glyphs in the canvas, and their codes decoded as Latin-1.
    glyphs: range
    raw_text: str
    replacement: ActualText | None
    #: Its text maps to all its glyphs as a unit.
    is_atomic: bool = False


def _iter_chunks(runs: Sequence[Run]) -> Iterator[_Chunk]:
    first_index, text_matrix = 0, None
    for run in runs:
        style, glyph_count = run.style, len(run.decoded.glyphs)
        if run.text_matrix is not text_matrix:
            text_matrix, matrix = run.text_matrix, run.text_matrix @ run.ctm
            em = abs(
                math.hypot(matrix.c, matrix.d)
                * style.size
                * (style.font.ascent - style.font.descent)
            )
        parts = [(run.decoded.text, run.start, run.end - style.letter_spacing, glyph_count)]
        # Some applications separate words by character spacing alone.
        if abs(style.letter_spacing) > _WORD_GAP_RATIO * abs(style.size):
            parts = [
                (
                    glyph.font_glyph.text,
                    glyph.offset,
                    glyph.offset + glyph.font_glyph.width * style.size,
                    1,
                )
                for glyph in run.iter_glyphs()
            ]
        offset = 0
        for text, start, end, length in parts:
            endpoints = (
                matrix.transform(style.get_point(start)),
                matrix.transform(style.get_point(end)),
            )
            raw_text = run.decoded.raw_text[offset : offset + length]
            yield _Chunk(
                text,
                *endpoints,
                em,
                range(first_index, first_index + length),
                raw_text,
                run.replacement,
            )
            first_index, offset = first_index + length, offset + length


def _apply_actual_text(chunks: Iterable[_Chunk]) -> list[_Chunk]:
    """Return `chunks`, with those under one ActualText merged into a chunk that has that text."""
    merged_chunks: list[_Chunk] = []
    for chunk in chunks:
        if chunk.replacement is None:
            merged_chunks.append(chunk)
        elif merged_chunks and merged_chunks[-1].replacement is chunk.replacement:
            glyphs = range(merged_chunks[-1].glyphs.start, chunk.glyphs.stop)
            merged_chunks[-1] = merged_chunks[-1]._replace(end=chunk.end, glyphs=glyphs)
        else:
            merged_chunks.append(chunk._replace(text=chunk.replacement.text, is_atomic=True))
    return merged_chunks


def _join_chunks(chunks: Sequence[_Chunk]) -> tuple[str, list[int]]:
    """Return the text of `chunks` with inferred separators, and the start offset of each."""
    parts = []
    for chunk, next_chunk in zip(chunks, [*chunks[1:], *chunks[-1:]], strict=True):
        gap = math.dist(chunk.end, next_chunk.start)
        parts.append(
            chunk.text
            + ("\n" if gap > chunk.em else " " if gap > _WORD_GAP_RATIO * chunk.em else "")
        )
    return "".join(parts), [0, *accumulate(map(len, parts))]


class GlyphSelection:
    """The glyphs of a canvas that match `terms`. Glyphs are indexed in drawing order."""

    def __init__(self, runs: Sequence[Run], terms: TermMatcher) -> None:
        self._runs, self._terms = runs, terms
        self.selected_indexes: set[int] = set()
        self.counts: Counter[str] = Counter()
        #: The new value of each ActualText that contained all or part of a term.
        self.rewritten: dict[ActualText, str] = {}
        self._counted_origins: list[Point] = []
        chunks = list(_iter_chunks(runs))
        self._select_matches(chunks)
        sorted_chunks = sorted(chunks, key=lambda chunk: (-round(chunk.start[1]), chunk.start[0]))
        if sorted_chunks != chunks:
            self._select_matches(sorted_chunks)
        if any(chunk.replacement for chunk in chunks):
            self._select_matches(_apply_actual_text(chunks))
        if any(chunk.raw_text != chunk.text for chunk in chunks):
            self._select_matches(
                [chunk._replace(text=chunk.raw_text) for chunk in chunks], use_raw_text=True
            )

    @cached_property
    def glyphs(self) -> list[PositionedGlyph]:
        return [glyph for run in self._runs for glyph in run.iter_glyphs()]

    def _select_matches(self, chunks: Sequence[_Chunk], use_raw_text: bool = False) -> None:
        text, starts = _join_chunks(chunks)
        spans_by_chunk: dict[int, list[Span]] = defaultdict(list)
        for start, end, code in self._terms.find_spans(text):
            if use_raw_text and sum(map(str.isalpha, text[start:end])) < _MIN_RAW_MATCH_LENGTH:
                continue
            glyph_indexes: list[int] = []
            for index in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                span = Span(max(start - starts[index], 0), end - starts[index], code)
                spans_by_chunk[index].append(span)
                glyph_indexes += self._get_span_glyphs(chunks[index], span, use_raw_text)
            if not self.selected_indexes.issuperset(glyph_indexes):
                self._count_match(self.glyphs[glyph_indexes[0]], code)
            self.selected_indexes.update(glyph_indexes)
        for index, spans in spans_by_chunk.items():
            if (chunk := chunks[index]).is_atomic and chunk.replacement:
                self.rewritten[chunk.replacement] = replace_spans(chunk.text, spans, " ")

    def _get_span_glyphs(self, chunk: _Chunk, span: Span, use_raw_text: bool) -> Iterable[int]:
        if chunk.is_atomic:
            return chunk.glyphs if self.selected_indexes.isdisjoint(chunk.glyphs) else ()
        glyph_indexes, offset = [], 0
        for index in chunk.glyphs:
            end = offset + (1 if use_raw_text else len(self.glyphs[index].font_glyph.text))
            if offset < span.end and (end > span.start or offset >= span.start):
                glyph_indexes.append(index)
            offset = end
        return glyph_indexes

    def _count_match(self, first_glyph: PositionedGlyph, code: str) -> None:
        """Count a match once per position, since bold and shadow effects often redraw a word."""
        if all(
            math.dist(first_glyph.origin, counted_origin) > _SAME_POSITION_RATIO * first_glyph.em
            for counted_origin in self._counted_origins
        ):
            self._counted_origins.append(first_glyph.origin)
            self.counts[code] += 1

    def select_at_origins(self, characters: Iterable[tuple[str, Point]]) -> None:
        """Select the glyphs at the origins of `characters`, including overprinted ones.

        `characters` are the text and origin of each character that PDFium found in a term.
        """
        grid: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, glyph in enumerate(self.glyphs):
            if glyph.run.replacement is None:
                x, y = glyph.origin
                grid[int(x // 8), int(y // 8)].append(index)
        for character, origin in characters:
            x, y = int(origin[0] // 8), int(origin[1] // 8)
            cells = (grid.get((x + dx, y + dy), ()) for dx in (-1, 0, 1) for dy in (-1, 0, 1))
            candidates = {
                index: self.glyphs[index].font_glyph.text
                for cell in cells
                for index in cell
                if math.dist(self.glyphs[index].origin, origin)
                <= _SAME_POSITION_RATIO * self.glyphs[index].em
            }
            matching_indexes = [
                index
                for index, text in candidates.items()
                if to_skeleton(character) in to_skeleton(text)
            ]
            self.selected_indexes.update(matching_indexes or candidates)

    def select_hidden_glyphs(self, areas: Sequence[Rectangle], image_count: int) -> None:
        """Select the glyphs in `areas` that are invisible or drawn before the last image.

        Where an image displays a term, its text layer may contain a misrecognized form of it.
        """
        for index, glyph in enumerate(self.glyphs):
            is_hidden = glyph.is_invisible or glyph.run.preceding_image_count < image_count
            if is_hidden and any(contains_center(area, glyph.get_canvas_area()) for area in areas):
                self.selected_indexes.add(index)
