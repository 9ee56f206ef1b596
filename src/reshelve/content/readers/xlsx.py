"""The cells of an Excel workbook in Office Open XML."""

import re
from functools import lru_cache

from reshelve.content.readers.number_formats import (
    BUILT_IN_FORMATS,
    Formatter,
    build_formatter,
    format_general,
    strip_header_codes,
)
from reshelve.content.readers.office_package import Element, Package, get_local_name, parse_integer
from reshelve.content.readers.tables import TableWriter, format_dense_row, format_sparse_row

#: Shared strings beyond this total size are written immediately instead of being cached for cells.
MAX_SHARED_STRING_BYTES = 200 << 20
HEADER_TAGS = [f"{page}{end}" for page in ("odd", "even", "first") for end in ("Header", "Footer")]
PROMPT_ATTRIBUTES = ("promptTitle", "prompt", "errorTitle", "error", "display", "tooltip")
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")


def _get_string(item: Element) -> str:
    if len(item) == 1 and not len(item[0]):
        text: str = item[0].text or ""
    else:
        text = "".join(
            f" {part.text or ''}" if get_local_name(part.getparent()) == "rPh" else part.text or ""
            for part in item.iter("{*}t")
        )
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text) if "_x" in text else text


@lru_cache(maxsize=1 << 14)
def _parse_column_letters(letters: str) -> int | None:
    if not re.fullmatch("[A-Z]{1,3}", letters):
        return None
    return (
        sum((ord(letter) - 64) * 26**position for position, letter in enumerate(letters[::-1])) - 1
    )


def _get_column_index(cell: Element) -> int | None:
    return _parse_column_letters(cell.get("r", "").rstrip("0123456789"))


class Workbook:
    def __init__(self, package: Package, uses_1904_epoch: bool) -> None:
        self._package, self._uses_1904_epoch = package, uses_1904_epoch
        self.has_sheets = False
        self._strings: list[str] = []
        self._unused_indexes: set[int] = set()
        self._formats: dict[str | None, str] = {}
        self._formatters: dict[str | None, Formatter] = {}

    def read_strings(self, name: str) -> None:
        size = 0
        for item in self._package.iter_elements(name, "si"):
            text = _get_string(item)
            size += len(text) + 150
            if size > MAX_SHARED_STRING_BYTES:
                self._package.state.write_line(text)
            else:
                self._unused_indexes.add(len(self._strings))
                self._strings.append(text)

    def read_styles(self, name: str) -> None:
        root = self._package.parse_part(name)
        format_codes = dict(BUILT_IN_FORMATS)
        for number_format in root.iterfind("{*}numFmts/{*}numFmt"):
            format_codes[parse_integer(number_format.get("numFmtId", ""))] = number_format.get(
                "formatCode", ""
            )
        for index, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
            self._formats[str(index)] = format_codes.get(
                parse_integer(style.get("numFmtId", "")), ""
            )

    def read_sheet(self, name: str) -> None:
        state, self.has_sheets = self._package.state, True
        with TableWriter(state, state.write_text) as tables:
            tables.start_table()
            for element in self._package.iter_elements(
                name, "row", "dataValidation", "hyperlink", *HEADER_TAGS
            ):
                tag = get_local_name(element)
                if tag == "row":
                    tables.write_row(self._format_row(element))
                elif tag in HEADER_TAGS:
                    tables.write_after_table(strip_header_codes(element.text or "") + "\n")
                else:
                    choices = [text for text in element.itertext() if text.startswith('"')]
                    state.write_label(
                        "\n".join([*filter(None, map(element.get, PROMPT_ATTRIBUTES)), *choices])
                    )

    def read_comments(self, name: str) -> None:
        authors: dict[str, str] = {}
        for element in self._package.iter_elements(name, "comment", "author"):
            if get_local_name(element) == "author":
                authors[str(len(authors))] = element.text or ""
            else:
                text = "".join(part.text or "" for part in element.iter("{*}t"))
                self._package.state.write_line(
                    f"{authors.get(element.get('authorId'), '')}: {text}"
                )

    def write_unused_strings(self) -> None:
        """Write shared strings that no cell referenced, from deleted cells or unreadable sheets."""
        for index in sorted(self._unused_indexes):
            self._package.state.write_line(self._strings[index])

    def _format_row(self, row: Element) -> str:
        # Most rows are dense, which the column index of the last cell is enough to confirm.
        if not len(row) or _get_column_index(row[-1]) == len(row) - 1:
            return format_dense_row([self._format_cell(cell) if len(cell) else "" for cell in row])
        cells: dict[int, str] = {}
        column = -1
        for cell in row.iterchildren("{*}c"):
            declared_column = _get_column_index(cell)
            column = column + 1 if declared_column is None else declared_column
            if len(cell):
                text = self._format_cell(cell)
                cells[column] = f"{cells[column]} {text}" if column in cells else text
        return format_sparse_row(self._package.state, cells)

    def _format_cell(self, cell: Element) -> str:
        cell_type, value, formula = cell.get("t"), "", ""
        for child in cell:
            tag = str(child.tag)
            if tag.endswith("}v"):
                value = child.text or ""
            elif tag.endswith("}is"):
                return _get_string(child)
            elif tag.endswith("}f"):
                formula = child.text or ""
        if formula and (not value or "HYPERLINK" in formula):
            self._package.state.write_label("\n".join(re.findall(r'"([^"]+)"', formula)))
        if not value:
            return ""
        if cell_type == "s":
            self._unused_indexes.discard(index := int(value))
            return self._strings[index] if index < len(self._strings) else ""
        if cell_type is None or cell_type == "n":
            return self._format_number(value, cell.get("s", "0"))
        if cell_type == "b":
            return "FALSE" if value == "0" else "TRUE"
        return value

    def _format_number(self, value: str, style: str) -> str:
        format_value = self._formatters.get(style)
        if format_value is None:
            format_value = self._formatters[style] = build_formatter(
                self._formats.get(style, ""), self._uses_1904_epoch
            )
        if value.isdecimal() and (format_value is format_general or len(value) > 15):
            return (
                value if format_value is format_general else f"{format_value(float(value))} {value}"
            )
        try:
            return format_value(float(value))
        except ValueError:
            return value
