"""Writes a record per document, with its text, fields and parent references."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import ClassVar

import polars as pl

from reshelve.connector import Layout, NameRule, SidecarBody, Sidecars
from reshelve.errors import Refused
from reshelve.options.base import NonEmptyStr
from reshelve.runtime.context import Context
from reshelve.schema import IS_VERSION, NTH, SOURCE_SIZE, TIME
from reshelve.table import Table, fields, text_columns
from reshelve.table.table import get_referenced_columns
from reshelve.tasks.stage_files import BODY_PLACEHOLDER
from reshelve_connectors.bfs.profiles import PROFILES, XML_SUFFIX
from reshelve_connectors.idol import escaping
from reshelve_connectors.local_output import LocalOutput

_HIERARCHY_FIELDS = ("DREPARENTREFERENCE", "DREROOTPARENTREFERENCE", "DRECHILDCOUNT")
_COMMANDS = ("DREREFERENCE", "DREDATE", "DREDBNAME", "DRETITLE", "DRECONTENT")
_EXTRACTED_TEXT = "_extracted_text"
_BUILT_IN_FIELDS = {
    "FileName": ("name", pl.String()),
    "FolderPath": ("path", pl.String()),
    "FileSize": (SOURCE_SIZE, pl.Int64()),
    "MimeType": ("mime_type", pl.String()),
    "Created": ("created", TIME),
    "Modified": ("modified", TIME),
}


class _RecordOutput(LocalOutput):
    #: The IDOL database that each record names.
    database: NonEmptyStr | None = None
    #: The field whose text is the content. By default, that of `extract_text` or `ocr`.
    content: NonEmptyStr | None = None
    #: Write every field under its own name, in addition to the mapped ones.
    include_unmapped: bool = True

    extension: ClassVar[str]

    @cached_property
    def layout(self) -> Layout:
        profile = PROFILES["alfresco"]
        base_rule = profile.build_file_name_rule(XML_SUFFIX)
        # A directory name must not collide with a sibling document's record file.
        repairs = [*base_rule.repairs, (rf"(?i)\.({self.extension})$", "_${1}")]
        name_rule = NameRule(repairs, base_rule.limit, base_rule.encoding)
        return Layout(
            profile.build_title_rule(), name_rule, f".{self.extension}", 10**9, records_only=True
        )

    def version_suffix(self) -> pl.Expr:
        return pl.when(IS_VERSION).then(".v" + pl.col(NTH).cast(pl.String))

    def prepare(self, table: Table, mapped: Mapping[str, str], context: Context) -> Table:
        # Redaction terms and model replies have the same type as extracted text, so the schema does
        # not identify the text column.
        text_column = context.text_column
        return (
            table.with_columns(pl.col(text_column).alias(_EXTRACTED_TEXT)) if text_column else table
        )

    def sidecars(
        self, schema: pl.Schema, mapped: Mapping[str, str], carried: Collection[str]
    ) -> Sidecars:
        mapped = {
            field_name.upper() if field_name.upper() in _COMMANDS else field_name: column_name
            for field_name, column_name in mapped.items()
        }
        stored_text_columns = text_columns.get_text_columns(schema)
        text_column = _EXTRACTED_TEXT if _EXTRACTED_TEXT in schema else None
        text_column = fields.resolve_field(self.content, schema) if self.content else text_column
        text_column = mapped.pop("DRECONTENT", text_column)
        if "DREDATE" in mapped and not schema[mapped["DREDATE"]].is_temporal():
            raise Refused("the mapping to DREDATE does not return a date; add type = 'date'")
        # A source field must not be mistaken for a reserved IDOL field.
        unmapped_fields = [
            (
                "_" + field_name
                if field_name.upper().startswith("DRE") and field_name not in _HIERARCHY_FIELDS
                else field_name,
                column_name,
            )
            for field_name, column_name in fields.get_field_columns(schema).items()
            if (self.include_unmapped or field_name in _HIERARCHY_FIELDS)
            and field_name not in mapped
            and column_name not in stored_text_columns
        ]
        values = [
            (name, fields.cast_to_text(pl.col(column), dtype), False)
            for name, (column, dtype) in _BUILT_IN_FIELDS.items()
            if name not in mapped
        ]
        values += [
            (
                _sanitize_field_name(name),
                fields.cast_to_text(pl.col(column), schema[column]),
                isinstance(schema[column], pl.List),
            )
            for name, column in (*unmapped_fields, *mapped.items())
            if name not in _COMMANDS
        ]
        errors = [
            pl.when(
                text_columns.get_text_size(pl.col(column_name)) > text_columns.MAX_TEXT_BYTES
            ).then(pl.lit(f"{field_name} {text_columns.TOO_LONG_MESSAGE}"))
            for field_name, column_name in mapped.items()
            if column_name in stored_text_columns
        ]

        def get_mapped_values(key: str) -> list[pl.Expr]:
            return [_to_scalar_text(mapped[key], schema)] if key in mapped else []

        titles = (
            pl.col(name) for name in ("docTitle", "mailSubject") if schema.get(name) == pl.String
        )
        commands = {
            "DREREFERENCE": pl.coalesce(*get_mapped_values("DREREFERENCE"), "id"),
            "DREDATE": pl.col(mapped.get("DREDATE", "modified")).dt.to_string("%Y/%m/%d"),
            "DREDBNAME": pl.coalesce(
                *get_mapped_values("DREDBNAME"), pl.lit(self.database, pl.String)
            ),
            "DRETITLE": pl.coalesce(*get_mapped_values("DRETITLE"), *titles, "name"),
        }
        lines = [
            value.list.eval(self._format_field(name, pl.element())).list.join("")
            if is_list
            else self._format_field(name, value)
            for name, value, is_list in values
        ]
        body = None
        content: pl.Expr = pl.lit(BODY_PLACEHOLDER.decode())
        if text_column in stored_text_columns and text_column is not None:
            body = SidecarBody(text_column, self._escape_function)
        else:
            inline_text = (
                _to_scalar_text(text_column, schema) if text_column else pl.lit(None, pl.String)
            )
            content = self._escape_column(inline_text)
        record = pl.concat_str(self._format_record(commands, lines, content), ignore_nulls=True)
        return Sidecars(
            inputs=[*get_referenced_columns(record), *([body.column] if body else [])],
            signature=repr(
                (self.extension, self.database, text_column, [v[0] for v in values], mapped)
            ),
            fault=pl.coalesce(*errors, pl.lit(None, pl.String)),
            render=lambda frame: frame.select(record).to_series().cast(pl.Binary),
            warnings=["no stage extracts text, so the records have no content; add extract_text"]
            if text_column is None
            else [],
            body=body,
        )

    @property
    @abstractmethod
    def _escape_function(self) -> Callable[[str], str]: ...

    @abstractmethod
    def _escape_column(self, text: pl.Expr) -> pl.Expr: ...

    @abstractmethod
    def _format_field(self, name: str, value: pl.Expr) -> pl.Expr: ...

    @abstractmethod
    def _format_record(
        self, commands: Mapping[str, pl.Expr], lines: list[pl.Expr], content: pl.Expr
    ) -> list[pl.Expr]: ...


def _to_scalar_text(column: str, schema: pl.Schema) -> pl.Expr:
    """Return `column` as one string, with lists joined by spaces; null if it is empty."""
    text = fields.cast_to_text(pl.col(column), schema[column])
    text = text.list.join(" ") if isinstance(schema[column], pl.List) else text
    return text.replace("", None)


def _sanitize_field_name(name: str) -> str:
    """Return `name` as a field name that is valid in both IDOL and XML."""
    name = re.sub(r"[^A-Za-z0-9_.À-ÖØ-öø-˿Ͱ-ͽͿ-\u1fff\u3041-\ud7a3-]", "_", name)
    return name if name[:1].isalpha() or name[:1] == "_" else f"_{name}"


class IdxOutput(_RecordOutput):
    """An IDX file for each document, for IDOL. No binaries are written."""

    extension: ClassVar[str] = "idx"

    @property
    def _escape_function(self) -> Callable[[str], str]:
        return escaping.escape_idx

    def _escape_column(self, text: pl.Expr) -> pl.Expr:
        return text.str.replace_all(escaping.IDX_COMMAND, "# ${1}").str.replace_all(r"\x00", " ")

    def _format_line(self, value: pl.Expr) -> pl.Expr:
        return self._escape_column(value).str.replace_all(r"[\x00-\x1f\x85\x{2028}\x{2029}]+", " ")

    def _format_field(self, name: str, value: pl.Expr) -> pl.Expr:
        return f'#DREFIELD {name}="' + self._format_line(value) + '"\n'

    def _format_record(
        self, commands: Mapping[str, pl.Expr], lines: list[pl.Expr], content: pl.Expr
    ) -> list[pl.Expr]:
        # The title, like the content, is on the line after its command.
        prefixes = (f"#{name}" + " \n"[name == "DRETITLE"] for name in commands)
        reference_line, *command_lines = (
            prefix + self._format_line(value) + "\n"
            for prefix, value in zip(prefixes, commands.values(), strict=True)
        )
        return [
            reference_line,
            *lines,
            *command_lines,
            pl.lit("#DRECONTENT\n"),
            content,
            pl.lit("\n#DREENDDOC\n"),
        ]


class XmlOutput(_RecordOutput):
    """An IDOL XML file for each document. No binaries are written."""

    extension: ClassVar[str] = "xml"

    @property
    def _escape_function(self) -> Callable[[str], str]:
        return escaping.escape_xml

    def _escape_column(self, text: pl.Expr) -> pl.Expr:
        return text.str.replace_many(escaping.XML_ESCAPES).str.replace_all(
            escaping.INVALID_XML_CHARACTERS, " "
        )

    def _format_field(self, name: str, value: pl.Expr) -> pl.Expr:
        return f"<{name}>" + self._escape_column(value) + f"</{name}>\n"

    def _format_record(
        self, commands: Mapping[str, pl.Expr], lines: list[pl.Expr], content: pl.Expr
    ) -> list[pl.Expr]:
        return [
            pl.lit('<?xml version="1.0" encoding="UTF-8"?>\n<DOCUMENTS>\n<DOCUMENT>\n'),
            *(self._format_field(name, value) for name, value in commands.items()),
            *lines,
            pl.lit("<DRECONTENT>"),
            content,
            pl.lit("</DRECONTENT>\n</DOCUMENT>\n</DOCUMENTS>\n"),
        ]
