"""Redact the cells of an Excel workbook, by both stored and displayed value."""

import re
from datetime import datetime, timedelta

from lxml import etree

from reshelve.content.readers.number_formats import BUILT_IN_FORMATS, build_formatter
from reshelve.content.readers.office_package import (
    Element,
    get_attribute,
    get_local_name,
    parse_integer,
)
from reshelve.redaction.office import escapes, runs
from reshelve.redaction.office.package import qualify_name, remove_element
from reshelve.redaction.office.placeholders import DATE_PATTERN
from reshelve.redaction.office.relationships import RelationshipGraph
from reshelve.redaction.office.schema_names import ValueKind
from reshelve.redaction.office.text_segments import TextChunk, interleave_separator, mark_deletions
from reshelve.redaction.office.xml_values import ValueEditor
from reshelve.redaction.terms import MARK

_SHEET = re.compile(rb"<(?:\w+:)?(?:work|macro|dialog)sheet[\s>]|^\xff\xfe|^\xfe\xff")
#: Excel displays the built-in short date formats according to the user's locale.
_SHORT_DATE_FORMATS = (BUILT_IN_FORMATS[14], BUILT_IN_FORMATS[22])
_LOCALE_DATE_FORMATS = (
    "m/d/yyyy",
    "d/m/yyyy",
    "mm/dd/yyyy",
    "dd/mm/yyyy",
    "dd.mm.yyyy",
    "yyyy-mm-dd",
)


class WorkbookEditor:
    def __init__(self, values: ValueEditor, relations: RelationshipGraph) -> None:
        self._values, self._relations = values, relations
        self._package, self._state = values.package, values.state
        self._uses_1904_epoch = False
        self._formats: list[str] = []
        self._strings: list[str] = []
        self._edited_strings: set[int] = set()
        self._used_strings: set[int] = set()
        self._released_strings: set[int] = set()
        self._format_cache: dict[tuple[str, str], tuple[str, str | None]] = {}
        #: Charts and pivot tables cache these numbers, in other formats.
        self._redacted_numbers: set[float] = set()

    def edit_sheets(self, names: list[str]) -> None:
        """Redact the number formats, the shared strings and the sheets among the parts `names`."""
        package, relations = self._package, self._relations
        for workbook_part in relations.find_targets("officeDocument", ""):
            if b"sheets" not in package.parts[workbook_part].replace(b"\0", b""):
                return
            date1904 = get_attribute(
                package.parse_part(workbook_part).find("{*}workbookPr"), "date1904"
            )
            self._uses_1904_epoch = date1904 in ("1", "true")
        for name in relations.find_targets("styles")[:1]:
            self._read_formats(name)
        string_tables = relations.find_targets("sharedStrings")[:1]
        for name in string_tables:
            with package.edit_part(name) as root:
                original_strings = [_get_string_text(item) for item in root.iter("{*}si")]
                changed_runs = runs.edit_ooxml_text(root, self._state)
                self._strings = (
                    [_get_string_text(entry) for entry in root.iter("{*}si")]
                    if changed_runs
                    else original_strings
                )
            self._edited_strings = {
                index for index, text in enumerate(original_strings) if text != self._strings[index]
            }
        for name in names:
            if _SHEET.search(package.parts.get(name, b"")):
                with package.edit_part(name) as root:
                    self._edit_sheet(name, root)
        for name in string_tables:
            self._clear_unused_strings(name)

    def _read_formats(self, name: str) -> None:
        """Redact and load the number formats of the part `name`.

        Formats are redacted before cells, so that a term in a unit suffix does not remove the
        number.
        """
        with self._package.edit_part(name) as root:
            codes = dict(BUILT_IN_FORMATS)
            for number_format in root.iterfind("{*}numFmts/{*}numFmt"):
                code = self._values.edit_value(
                    ValueKind.NUMBER_FORMAT, number_format.get("formatCode", "")
                )
                number_format.set("formatCode", code)
                codes[parse_integer(number_format.get("numFmtId", ""))] = code
            styles = root.iterfind("{*}cellXfs/{*}xf")
            self._formats = [
                codes.get(parse_integer(style.get("numFmtId", "")), "") for style in styles
            ]

    def _format_number(self, value: str, code: str) -> tuple[str, str | None]:
        """Return `value` as formatted by `code`, and any other rendering that contains a term."""
        if (result := self._format_cache.get((value, code))) is None:
            try:
                codes = (code, *_LOCALE_DATE_FORMATS) if code in _SHORT_DATE_FORMATS else (code,)
                displayed_text, *variants = (
                    build_formatter(format_code, self._uses_1904_epoch)(float(value))
                    for format_code in codes
                )
            except ValueError:
                displayed_text, variants = value, []
            variants = [variant for variant in (value, *variants) if variant != displayed_text]
            matching_variant = next(filter(self._state.terms.find_spans, variants), None)
            result = self._format_cache[value, code] = displayed_text, matching_variant
        return result

    def _edit_sheet(self, name: str, root: Element) -> None:
        state = self._state
        inline_cells = {
            next(run.iterancestors("{*}c"), None) for run in runs.edit_ooxml_text(root, state)
        }
        cells: list[tuple[Element, TextChunk, int | None]] = []
        for cell in root.iter("{*}c"):
            if not len(cell):
                continue
            cell_type, text, index, matching_variant = (
                cell.get("t", "n"),
                cell.findtext("{*}v"),
                None,
                None,
            )
            if not text:
                text = _get_string_text(cell)
            elif cell_type == "s":
                index = parse_integer(text.strip())
                text = "".join(self._strings[index : index + 1])
            elif cell_type == "b":
                text = "FALSE" if text == "0" else "TRUE"
            elif cell_type == "n":
                style_index = parse_integer(cell.get("s", ""))
                text, matching_variant = self._format_number(
                    text, "".join(self._formats[style_index : style_index + 1])
                )
            if matching_variant and not state.terms.find_spans(text):
                state.dropped_texts.append(text)
                state.find_and_count(matching_variant)
                chunk = TextChunk("|")
                chunk.deletions = ((0, 1, True),)
            else:
                chunk = TextChunk(text)
            cells.append((cell, chunk, index))
        mark_deletions([interleave_separator(chunk for _, chunk, _ in cells)], state)
        edited_cells, rewritten_cells = inline_cells - {None}, []
        for cell, chunk, index in cells:
            if chunk.deletions or index in self._edited_strings:
                edited_cells.add(cell)
            if index is not None:
                (self._released_strings if chunk.deletions else self._used_strings).add(index)
            if chunk.deletions:
                rewritten_cells.append((cell, chunk.apply_deletions()))
        self._drop_formulas(root, edited_cells)
        for cell, text in rewritten_cells:
            if cell.get("t", "n") == "n":
                self._redacted_numbers.add(_parse_float(cell.findtext("{*}v")))
            _write_inline_string(cell, text)
        for table in self._relations.find_targets("table", name):
            self._sync_table_headers(self._package.parse_part(table), root, edited_cells)

    def _drop_formulas(self, root: Element, cells: set[Element]) -> None:
        """Remove the formulas of `cells`, which would recompute the term.

        Cells that share one of these formulas also lose it, and keep their cached values.
        """
        formulas = [formula for cell in cells for formula in cell.iterchildren("{*}f")]
        if shared_indexes := {formula.get("si") for formula in formulas} - {None}:
            formulas = list(
                {
                    *formulas,
                    *(node for node in root.iter("{*}f") if node.get("si") in shared_indexes),
                }
            )
        for formula in formulas:
            self._state.notes["formulas removed"] += 1
            self._state.dropped_texts.append(formula.text or "")
            formula.getparent().attrib.pop("cm", None)
            remove_element(formula)
        for chain in self._relations.find_targets("calcChain") if formulas else ():
            self._relations.remove_part(chain)

    def _sync_table_headers(
        self, table: Element, sheet: Element, edited_cells: set[Element]
    ) -> None:
        """Keep the column names of `table` equal to its header cells, as Excel requires."""
        top_left = re.match(r"([A-Z]+)(\d+)", table.get("ref", ""))
        if top_left is None or table.get("headerRowCount") == "0":
            return
        row = sheet.find(f"{{*}}sheetData/{{*}}row[@r='{top_left[2]}']")
        cells, column_number = {}, 0
        for cell in () if row is None else row.iterchildren("{*}c"):
            column_number = _parse_column_number(cell.get("r", "")) or column_number + 1
            cells[column_number] = cell
        placeholders = self._values.placeholders
        for column_number, column in enumerate(
            table.iter("{*}tableColumn"), _parse_column_number(top_left[1])
        ):
            name, cell = column.get("name", ""), cells.get(column_number)
            if cell in edited_cells and placeholders.replace_name(name) == name:
                placeholders.forced_names.add(escapes.unescape_text(name).casefold())
            if cell is not None and (new_name := placeholders.replace_name(name)) != name:
                _write_inline_string(cell, new_name)

    def _clear_unused_strings(self, name: str) -> None:
        """Clear the unreferenced shared strings that contain a term or were in a redacted cell.

        A string from a redacted cell may be one half of a term.
        """
        unused_indexes = [
            string_index
            for string_index in range(len(self._strings))
            if string_index not in self._used_strings
        ]
        chunks = {
            string_index: TextChunk(self._strings[string_index])
            for string_index in unused_indexes
            if string_index not in self._released_strings
        }
        mark_deletions([interleave_separator(chunks.values())], self._state)
        if cleared_indexes := {
            string_index
            for string_index in unused_indexes
            if string_index in self._released_strings or chunks[string_index].deletions
        }:
            with self._package.edit_part(name) as root:
                for index, item in enumerate(root.findall("{*}si")):
                    if index in cleared_indexes:
                        self._state.dropped_texts.append(self._strings[index])
                        item[:] = [item.makeelement(qualify_name(item, "t"))]

    def edit_caches(self, root: Element) -> None:
        """Redact the cell values that charts, pivot tables, external links and revisions cache."""
        placeholders, state = self._values.placeholders, self._state
        for cache in root.iter("{*}numCache", "{*}numLit", "{*}numDim"):
            for point in list(cache.iter("{*}pt")):
                code = point.get("formatCode") or cache.findtext("{*}formatCode") or ""
                value = "".join(point.itertext()).strip()
                displayed_text, matching_variant = self._format_number(value, code)
                if (
                    state.find_and_count(matching_variant or displayed_text)
                    or _parse_float(value) in self._redacted_numbers
                ):
                    state.dropped_texts.append(value)
                    remove_element(point)
        if "spreadsheetml" not in root.tag:
            return
        for item in root.iter("{*}n", "{*}d", "{*}sharedItems") if self._redacted_numbers else ():
            for key in ("v", "minValue", "maxValue", "minDate", "maxDate"):
                if DATE_PATTERN.fullmatch(value := item.get(key, "")):
                    if self._to_serial_date(value) in self._redacted_numbers:
                        item.set(key, placeholders.replace_date(value))
                elif _parse_float(value) in self._redacted_numbers:
                    item.set(key, placeholders.replace_number(value))
        for cell in root.iter("{*}cell", "{*}nc", "{*}oc"):
            value = cell.find("{*}v")
            is_number = value is not None and cell.get("t", "n") == "n"
            if is_number and (
                state.find_and_count(value.text or "")
                or _parse_float(value.text) in self._redacted_numbers
            ):
                value.text = MARK
                cell.set("t", "str")

    def _to_serial_date(self, date: str) -> float:
        epoch = datetime.fromisoformat("1904-01-01" if self._uses_1904_epoch else "1899-12-30")
        return (datetime.fromisoformat(date[:19]) - epoch) / timedelta(days=1)


def _parse_float(text: str | None) -> float:
    """Return `text` as a float, or NaN if it is not a number."""
    try:
        return float(text or "")
    except ValueError:
        return float("nan")


def _parse_column_number(reference: str) -> int:
    letters = reference.rstrip("0123456789")[::-1]
    return sum((ord(letter) - 64) * 26**position for position, letter in enumerate(letters))


def _get_string_text(item: Element) -> str:
    """Return the text of the string `item`, without phonetic runs."""
    return "".join(
        run.text or "" for run in item.iter("{*}t") if get_local_name(run.getparent()) != "rPh"
    )


def _write_inline_string(cell: Element, text: str) -> None:
    cell.set("t", "inlineStr")
    cell.attrib.pop("vm", None)
    cell[:] = [string := cell.makeelement(qualify_name(cell, "is"))]
    run = etree.SubElement(string, qualify_name(cell, "t"))
    run.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    run.text = text
