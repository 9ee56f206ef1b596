"""Text runs, and the position of each of their glyphs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pikepdf import Matrix, Rectangle

from reshelve.redaction.pdf.fonts import DecodedString, Font, Glyph

Point = tuple[float, float]


class TextState(NamedTuple):
    font: Font
    size: float = 1
    letter_spacing: float = 0
    word_spacing: float = 0
    horizontal_scale: float = 1
    leading: float = 0
    rise: float = 0
    mode: float = 0

    def get_point(self, offset: float) -> Point:
        """Return the point in text space at `offset` along the writing direction."""
        return (
            (0, offset + self.rise)
            if self.font.is_vertical
            else (offset * self.horizontal_scale, self.rise)
        )


@dataclass(eq=False)
class ActualText:
    """Marked content whose ActualText replaces the text of its glyphs."""

    owner: Any
    instruction_index: int
    properties: Any
    text: str


class Run(NamedTuple):
    #: The page or drawing, the instruction index in it, and the string index in that instruction.
    owner: Any
    instruction_index: int
    string_index: int
    decoded: DecodedString
    style: TextState
    #: The text matrix (text space to user space), and the CTM (user space to canvas space).
    text_matrix: Matrix
    ctm: Matrix
    #: Offsets along the writing direction, in text space.
    start: float
    end: float
    replacement: ActualText | None
    #: The number of images drawn before this run.
    preceding_image_count: int

    def iter_glyphs(self) -> Iterator[PositionedGlyph]:
        offset, style = self.start, self.style
        for index, glyph in enumerate(self.decoded.glyphs):
            spacing = style.letter_spacing + style.word_spacing * (glyph.code == b" ")
            advance = glyph.width * style.size + spacing
            yield PositionedGlyph(self, index, glyph, offset, advance)
            offset += advance


class PositionedGlyph(NamedTuple):
    run: Run
    glyph_index: int
    font_glyph: Glyph
    offset: float
    advance: float

    @property
    def matrix(self) -> Matrix:
        return self.run.text_matrix @ self.run.ctm

    @property
    def origin(self) -> Point:
        return self.matrix.transform(self.run.style.get_point(self.offset))

    @property
    def em(self) -> float:
        """The font height in canvas space."""
        matrix, style = self.matrix, self.run.style
        return abs(
            math.hypot(matrix.c, matrix.d) * style.size * (style.font.ascent - style.font.descent)
        )

    @property
    def is_invisible(self) -> bool:
        return self.run.style.mode in (3, 7)

    def get_text_box(self) -> Rectangle:
        """Return the bounding box in text space."""
        style, font = self.run.style, self.run.style.font
        x, y = style.get_point(self.offset)
        end_x, end_y = style.get_point(self.offset + self.font_glyph.width * style.size)
        if font.is_vertical:
            return compute_bounds((-style.size / 2, y), (style.size / 2, end_y))
        return compute_bounds(
            (x, y + font.descent * style.size), (end_x, y + font.ascent * style.size)
        )

    def get_canvas_area(self) -> Rectangle:
        """Return the bounding box in canvas space."""
        return self.matrix.transform(self.get_text_box())


def compute_bounds(*points: Point) -> Rectangle:
    xs, ys = zip(*points, strict=True)
    return Rectangle(min(xs), min(ys), max(xs), max(ys))


def pad_rectangle(area: Rectangle, padding: float) -> Rectangle:
    return Rectangle(area.llx - padding, area.lly - padding, area.urx + padding, area.ury + padding)


def contains_center(area: Rectangle, inner_area: Rectangle) -> bool:
    """Return whether `area` contains the center of `inner_area`."""
    x, y = (inner_area.llx + inner_area.urx) / 2, (inner_area.lly + inner_area.ury) / 2
    return area.llx <= x <= area.urx and area.lly <= y <= area.ury


def is_singular(matrix: Matrix) -> bool:
    return abs(matrix.a * matrix.d - matrix.b * matrix.c) < 1e-12
