"""Remove glyphs from content streams, preserving the positions of all other glyphs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, Operator, Pdf, Rectangle, String

from reshelve.redaction.pdf.content_stream import get_text_operands, parse_instructions
from reshelve.redaction.pdf.glyph_matching import GlyphSelection
from reshelve.redaction.pdf.graph import ObjectKey, set_content
from reshelve.redaction.pdf.runs import Point, PositionedGlyph, Run, compute_bounds, is_singular

Instruction = tuple[list[Any], Operator]


@dataclass
class _StreamEdits:
    """The edits to one page or drawing, keyed by instruction index."""

    owner: Any
    #: By instruction and string index: the run, and the indexes of its glyphs to remove.
    removals: dict[int, dict[int, tuple[Run, set[int]]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    boxes: dict[int, set[tuple[Point, ...]]] = field(default_factory=lambda: defaultdict(set))
    properties: dict[int, Dictionary] = field(default_factory=dict)


class GlyphRemover:
    """Collects removals from all canvases before applying any, since a form may be shared."""

    def __init__(self) -> None:
        self.edits_by_owner: dict[ObjectKey, _StreamEdits] = {}

    def _get_edits(self, owner: Any) -> _StreamEdits:
        return self.edits_by_owner.setdefault(owner.objgen, _StreamEdits(owner))

    def add_selection(self, selection: GlyphSelection) -> None:
        replacement_texts: dict[Any, str | None] = {}
        for index in sorted(selection.selected_indexes):
            run, glyph_index = selection.glyphs[index][:2]
            self._get_edits(run.owner).removals[run.instruction_index].setdefault(
                run.string_index, (run, set())
            )[1].add(glyph_index)
            if run.replacement:
                replacement_texts[run.replacement] = None
        for replacement, text in (replacement_texts | selection.rewritten).items():
            entries = {
                key: value for key, value in replacement.properties.items() if key != "/ActualText"
            }
            # The operands of an instruction cannot refer to objects.
            direct_entries = {
                key: value
                for key, value in entries.items()
                if isinstance(value, int | Name | String)
            }
            properties = Dictionary(
                direct_entries if text is None else {**direct_entries, "/ActualText": text}
            )
            self._get_edits(replacement.owner).properties[replacement.instruction_index] = (
                properties
            )
        for first_glyph, box in compute_boxes(selection):
            xs, ys = (box.llx, box.urx, box.urx, box.llx), (box.lly, box.lly, box.ury, box.ury)
            corners = tuple(map(first_glyph.run.text_matrix.transform, zip(xs, ys, strict=True)))
            self._get_edits(first_glyph.run.owner).boxes[first_glyph.run.instruction_index].add(
                corners
            )

    def apply_edits(self, pdf: Pdf) -> None:
        for edits in self.edits_by_owner.values():
            set_content(
                pdf,
                edits.owner,
                pikepdf.unparse_content_stream(list(_iter_edited_instructions(edits))),
            )


def compute_boxes(selection: GlyphSelection) -> list[tuple[PositionedGlyph, Rectangle]]:
    """Return one box per contiguous range of a line, in the text space of its first glyph."""
    results: list[tuple[PositionedGlyph, Rectangle]] = []
    for index in sorted(selection.selected_indexes):
        glyph = selection.glyphs[index]
        if index - 1 in selection.selected_indexes and (
            extended_box := _extend_box(*results[-1], glyph)
        ):
            results[-1] = results[-1][0], extended_box
        else:
            results.append((glyph, glyph.get_text_box()))
    return results


def _extend_box(
    first_glyph: PositionedGlyph, box: Rectangle, glyph: PositionedGlyph
) -> Rectangle | None:
    """Return `box` extended to include `glyph`, or None if that is not adjacent on the line."""
    if first_glyph.run.owner is not glyph.run.owner or is_singular(first_glyph.matrix):
        return None
    glyph_box = (glyph.matrix @ first_glyph.matrix.inverse()).transform(glyph.get_text_box())
    union = compute_bounds(
        box.lower_left, box.upper_right, glyph_box.lower_left, glyph_box.upper_right
    )
    is_adjacent = (
        union.height < 1.3 * box.height and union.width < box.width + glyph_box.width + box.height
    )
    return union if is_adjacent else None


def _iter_edited_instructions(edits: _StreamEdits) -> Iterator[Any]:
    # A box is drawn after its text object, so that it has the same clip path and layer.
    pending_boxes: set[tuple[Point, ...]] = set()
    for index, instruction in enumerate(parse_instructions(edits.owner)):
        pending_boxes |= edits.boxes.get(index, set())
        if index in edits.removals:
            yield from _remove_glyphs(
                list(instruction.operands), str(instruction.operator), edits.removals[index]
            )
        elif index in edits.properties:
            yield [instruction.operands[0], edits.properties[index]], instruction.operator
        else:
            yield instruction
        if pending_boxes and instruction.operator == Operator("ET"):
            yield from _iter_box_instructions(pending_boxes)
            pending_boxes = set()
    yield from _iter_box_instructions(pending_boxes)


def _remove_glyphs(
    operands: list[Any], name: str, removals: dict[int, tuple[Run, set[int]]]
) -> Iterator[Instruction]:
    """Yield a rewritten text-showing instruction, with an adjustment for the removed glyphs."""
    if name == '"':
        yield operands[-3:-2], Operator("Tw")
        yield operands[-2:-1], Operator("Tc")
    if name in "'\"":
        yield [], Operator("T*")
    parts: list[bytes | float] = []
    for index, part in enumerate(get_text_operands(operands)):
        if index in removals:
            run, removed_indexes = removals[index]
            scale = -1000 / run.style.size if run.style.size else 0.0
            parts += [
                glyph.advance * scale
                if glyph.glyph_index in removed_indexes
                else glyph.font_glyph.code
                for glyph in run.iter_glyphs()
            ]
        elif isinstance(part, String | int | Decimal):
            parts.append(bytes(part) if isinstance(part, String) else float(part))
    # Merge the adjustments, since individual glyph widths would reveal the word.
    groups: Any = groupby(parts, lambda part: isinstance(part, bytes))
    merged_operands = [
        String(b"".join(group)) if is_text else _to_decimal(sum(group)) for is_text, group in groups
    ]
    yield [Array(merged_operands)], Operator("TJ")


def _iter_box_instructions(polygons: set[tuple[Point, ...]]) -> Iterator[Instruction]:
    for corners in sorted(polygons):
        yield from (([], Operator("q")), ([0], Operator("g")))
        for corner, name in zip(corners, "mlll", strict=True):
            yield [*map(_to_decimal, corner)], Operator(name)
        yield from (([], Operator("f")), ([], Operator("Q")))


def _to_decimal(value: float) -> Decimal:
    return Decimal(f"{value:.4f}")
