"""Redact Word field codes, such as `REF name` and `HYPERLINK "target"`."""

import re
from dataclasses import dataclass, field

from reshelve.content.readers.office_package import Element, get_attribute, get_local_name
from reshelve.redaction.office.package import remove_element
from reshelve.redaction.office.schema_names import ValueKind
from reshelve.redaction.office.xml_values import ValueEditor

_TOKEN = re.compile(r'^\s*[A-Za-z]+|\\[*@#]\s*(?:"[^"]*"|\S+)|\\\w\b|"([^"]*)"|([^\s"]+)')
_LINK_FIELDS = re.compile(r"(?i)\s*(?:HYPERLINK|INCLUDE|LINK)")


@dataclass
class _Field:
    markers: list[Element] = field(default_factory=list)
    #: The elements of the field code. A nested field or a tracked change starts a new segment.
    segments: list[list[Element]] = field(default_factory=lambda: [[]])


def edit_fields(root: Element, values: ValueEditor) -> None:
    """Redact the field codes under `root`.

    A field whose code still contains a term, such as PAGE for "Page", is replaced by its result.
    """
    for simple_field in list(root.iter("{*}fldSimple")):
        for key in (key for key in simple_field.attrib if key.endswith("instr")):
            simple_field.set(key, _edit_code(simple_field.get(key), values))
        if _record_remaining_terms([get_attribute(simple_field, "instr")], values):
            for child in list(simple_field):
                if get_local_name(child) != "fldData":
                    simple_field.addprevious(child)
            remove_element(simple_field)
    for complex_field in _parse_fields(root):
        for segment in filter(None, complex_field.segments):
            if (new_code := _edit_code(code := _join_code(segment), values)) != code:
                for element in segment:
                    element.text, new_code = new_code, ""
                segment[0].set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        code_elements = [element for segment in complex_field.segments for element in segment]
        variants = [
            [node for node in code_elements if _get_change_type(node) != excluded_type]
            for excluded_type in ("del", "ins", None)
        ]
        if _record_remaining_terms(list(map(_join_code, variants)), values):
            for element in code_elements + complex_field.markers:
                remove_element(element)


def _parse_fields(root: Element) -> list[_Field]:
    fields = [_Field()]
    open_fields = fields[:]
    for element in root.iter("{*}fldChar", "{*}instrText", "{*}delInstrText"):
        current_field = open_fields[-1]
        if get_local_name(element) != "fldChar":
            if (last_segment := current_field.segments[-1]) and _get_change_type(
                last_segment[-1]
            ) != _get_change_type(element):
                current_field.segments.append([])
            current_field.segments[-1].append(element)
            continue
        current_field.segments.append([])
        marker_type = get_attribute(element, "fldCharType")
        if marker_type == "begin":
            fields.append(_Field())
            open_fields.append(fields[-1])
        open_fields[-1].markers.append(element)
        if marker_type == "end" and len(open_fields) > 1:
            open_fields.pop()
    return fields


def _get_change_type(element: Element) -> str:
    """Return "ins" or "del" if `element` is inside a tracked change, else an empty string."""
    change = next(element.iterancestors("{*}ins", "{*}del"), None)
    return "" if change is None else get_local_name(change)


def _join_code(elements: list[Element]) -> str:
    return "".join(element.text or "" for element in elements)


def _edit_code(code: str, values: ValueEditor) -> str:
    def edit_argument(match: re.Match[str]) -> str:
        if not (text := match[1] or match[2]):
            return match[0]
        is_link = _LINK_FIELDS.match(code) and not code[: match.start()].rstrip().endswith("\\l")
        return match[0].replace(
            text, values.edit_value(ValueKind.LINK if is_link else ValueKind.NAME, text)
        )

    return _TOKEN.sub(edit_argument, code) if values.contains_term(code) else code


def _record_remaining_terms(codes: list[str], values: ValueEditor) -> bool:
    """Return whether one of `codes` still contains a term; if so, record the field's removal."""
    code = next(filter(values.contains_term, codes), None)
    if code is not None:
        values.state.find_and_count(code)
        values.state.notes["fields made plain text"] += 1
        values.state.dropped_texts += codes
    return code is not None
