"""Interpret the content stream of a page or drawing, including the forms that it draws."""

import warnings
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name, Stream, String

from reshelve.redaction.pdf.fonts import FontCache
from reshelve.redaction.pdf.graph import ObjectKey, get_entry, is_drawing, is_image
from reshelve.redaction.pdf.runs import ActualText, Run, TextState

TEXT_SHOWING_OPERATORS = {"Tj", "TJ", "'", '"'}
#: A filled path with fewer segments is a rule, a box or a dot, not a glyph outline.
_MIN_GLYPH_SEGMENTS = 9
_PATH_OPERATORS = {"m", "l", "c", "v", "y", "re"}
_FILL_OPERATORS, _STROKE_OPERATORS = (
    {"f", "F", "f*", "B", "B*", "b", "b*", "W", "W*"},
    {"S", "s", "n"},
)
_TEXT_STATE_OPERATORS = {
    "Tc": "letter_spacing",
    "Tw": "word_spacing",
    "TL": "leading",
    "Ts": "rise",
    "Tr": "mode",
}
_INLINE_IMAGE = "INLINE IMAGE"


class Placement(NamedTuple):
    image: Stream
    #: Maps the unit square to the image's position on the canvas.
    matrix: Matrix


@dataclass
class Trace:
    """The text runs, image placements and forms that a content stream draws."""

    runs: list[Run] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    forms: dict[ObjectKey, Stream] = field(default_factory=dict)
    has_paths: bool = False
    #: The number of segments in filled paths that could be glyph outlines.
    outline_segment_count: int = 0


def parse_instructions(owner: Any, operators: str = "") -> list[Any]:
    """Return the parsed instructions of `owner`, restricted to `operators` if that is not empty."""
    # pikepdf warns about trailing operands, which draw nothing.
    with warnings.catch_warnings(action="ignore"):
        return list(pikepdf.parse_content_stream(owner, operators))


def trace_content(owner: Any, resources: Any, fonts: FontCache) -> Trace:
    """Interpret the content of `owner` with `resources`, and return what it draws."""
    trace = Trace()
    _Interpreter(
        trace, fonts, owner, resources, Matrix(), TextState(fonts.get(None)), [None], ()
    ).interpret_content()
    return trace


def _parse_numbers(operands: Any, operand_count: int) -> list[float]:
    """Return the last `operand_count` `operands` as floats, zero-padded, as viewers do."""
    values = [
        float(operand) if isinstance(operand, int | Decimal) else 0.0 for operand in operands
    ][-operand_count:]
    return [0.0] * (operand_count - len(values)) + values


def _externalize_inline_images(owner: Any, resources: Any) -> None:
    """Convert the inline images of `owner` to XObjects, so they are edited like other images."""
    owner.Resources = Dictionary(
        dict(resources.items()) if isinstance(resources, Dictionary) else {}
    )
    if isinstance(owner, Stream):
        owner.Subtype = Name.Form
    pikepdf.Page(owner).externalize_inline_images(min_size=0, shallow=True)
    if "/PatternType" in owner:
        del owner.Subtype


@dataclass
class _Interpreter:
    result: Trace
    fonts: FontCache
    owner: Any
    resources: Any
    ctm: Matrix
    style: TextState
    replacements: list[ActualText | None]
    ancestor_forms: tuple[ObjectKey, ...]
    line_matrix: Matrix = field(default_factory=Matrix)
    text_matrix: Matrix = field(default_factory=Matrix)

    def interpret_content(self) -> None:
        instructions = parse_instructions(self.owner)
        names = [instruction.operator.unparse().decode("latin-1") for instruction in instructions]
        if _INLINE_IMAGE in names:
            _externalize_inline_images(self.owner, self.resources)
            self.resources, instructions = self.owner.Resources, parse_instructions(self.owner)
            names = [
                instruction.operator.unparse().decode("latin-1") for instruction in instructions
            ]
            if _INLINE_IMAGE in names:
                raise ValueError("an inline image could not be converted to an XObject")
        state_stack, segment_count = [], 0
        for index, (name, instruction) in enumerate(zip(names, instructions, strict=True)):
            if name in _PATH_OPERATORS:
                segment_count += name != "re"
                self.result.has_paths = True
            elif name in _FILL_OPERATORS or name in _STROKE_OPERATORS:
                self.result.outline_segment_count += (
                    segment_count
                    if name in _FILL_OPERATORS and segment_count >= _MIN_GLYPH_SEGMENTS
                    else 0
                )
                segment_count = 0
            elif name in TEXT_SHOWING_OPERATORS:
                self._show_text(index, name, list(instruction.operands))
            elif name == "q":
                state_stack.append((self.ctm, self.style))
            elif name == "Q" and state_stack:
                self.ctm, self.style = state_stack.pop()
            elif name == "cm":
                self.ctm = Matrix(*_parse_numbers(instruction.operands, 6)) @ self.ctm
            elif name == "Do":
                self._draw_xobject(self._get_resource("/XObject", instruction.operands, -1))
            elif name in ("BDC", "BMC", "EMC"):
                self._track_marked_content(index, name, instruction.operands)
            elif name == "gs":
                font = get_entry(
                    self._get_resource("/ExtGState", instruction.operands, -1), "/Font"
                )
                if isinstance(font, Array):
                    self._set_font(font[0], font)
            elif name[0] == "T" or name == "BT":
                self._apply_text_operator(name, instruction.operands)

    def _get_resource(self, category: str, operands: Any, index: int) -> Any:
        """Return the `category` resource named by `operands[index]`, or a direct operand."""
        name = operands[index] if len(operands) >= -index else None
        return get_entry(self.resources, category, name) if isinstance(name, Name) else name

    def _set_font(self, font: Any, operands: Any) -> None:
        self.style = self.style._replace(
            font=self.fonts.get(font), size=_parse_numbers(operands, 1)[0]
        )

    def _apply_text_operator(self, name: str, operands: Any) -> None:
        if name in ("Td", "TD"):
            x, y = _parse_numbers(operands, 2)
            self.text_matrix = self.line_matrix = self.line_matrix.translated(x, y)
            if name == "TD":
                self.style = self.style._replace(leading=-y)
        elif name == "T*":
            self.text_matrix = self.line_matrix = self.line_matrix.translated(
                0, -self.style.leading
            )
        elif name in ("BT", "Tm"):
            self.text_matrix = self.line_matrix = (
                Matrix(*_parse_numbers(operands, 6)) if name == "Tm" else Matrix()
            )
        elif name == "Tf":
            self._set_font(self._get_resource("/Font", operands, -2), operands)
        elif name == "Tz":
            self.style = self.style._replace(horizontal_scale=_parse_numbers(operands, 1)[0] / 100)
        elif name in _TEXT_STATE_OPERATORS:
            change: dict[str, Any] = {_TEXT_STATE_OPERATORS[name]: _parse_numbers(operands, 1)[0]}
            self.style = self.style._replace(**change)

    def _show_text(self, instruction_index: int, name: str, operands: list[Any]) -> None:
        if name == '"':
            word_spacing, letter_spacing = _parse_numbers(operands[:-1], 2)
            self.style = self.style._replace(
                word_spacing=word_spacing, letter_spacing=letter_spacing
            )
        if name in "'\"":
            self._apply_text_operator("T*", ())
        style, offset, runs = self.style, 0.0, self.result.runs
        context = self.replacements[-1], len(self.result.placements)
        for index, part in enumerate(get_text_operands(operands)):
            if isinstance(part, int | Decimal):
                offset -= float(part) * style.size / 1000
            elif isinstance(part, String) and (raw_bytes := bytes(part)):
                decoded_string, start = style.font.decode_string(raw_bytes), offset
                offset += (
                    decoded_string.width * style.size
                    + decoded_string.space_count * style.word_spacing
                )
                offset += len(decoded_string.glyphs) * style.letter_spacing
                position = self.text_matrix, self.ctm, start, offset
                runs.append(
                    Run(
                        self.owner,
                        instruction_index,
                        index,
                        decoded_string,
                        style,
                        *position,
                        *context,
                    )
                )
        self.text_matrix = self.text_matrix.translated(
            *((0, offset) if style.font.is_vertical else (offset * style.horizontal_scale, 0))
        )

    def _track_marked_content(self, instruction_index: int, name: str, operands: Any) -> None:
        if name == "EMC":
            del self.replacements[max(len(self.replacements) - 1, 1) :]
            return
        properties = self._get_resource("/Properties", operands, -1) if name == "BDC" else None
        text, actual_text = get_entry(properties, "/ActualText"), self.replacements[-1]
        if actual_text is None and isinstance(text, String):
            actual_text = ActualText(self.owner, instruction_index, properties, str(text))
        self.replacements.append(actual_text)

    def _draw_xobject(self, xobject: Any) -> None:
        if is_image(xobject):
            self.result.placements.append(Placement(xobject, self.ctm))
        elif is_drawing(xobject) and xobject.objgen not in self.ancestor_forms:
            self.result.forms[xobject.objgen] = xobject
            ctm = Matrix(*_parse_numbers(xobject.get("/Matrix", (1, 0, 0, 1, 0, 0)), 6)) @ self.ctm
            resources, ancestor_forms = (
                xobject.get("/Resources", self.resources),
                (*self.ancestor_forms, xobject.objgen),
            )
            state = ctm, self.style, self.replacements[-1:], ancestor_forms
            _Interpreter(self.result, self.fonts, xobject, resources, *state).interpret_content()


def get_text_operands(operands: list[Any]) -> list[Any]:
    """Return the strings and position adjustments in the `operands` of a text-showing operator."""
    return list(operands[-1]) if operands and isinstance(operands[-1], Array) else operands[-1:]
