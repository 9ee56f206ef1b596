"""Resolves user-supplied field names to columns, and converts field values to text."""

import re
from collections.abc import Collection

import polars as pl

from reshelve.errors import ErrorCode, Failure, Refused, suggest_alternative
from reshelve.schema import IS_LATEST, IS_MAJOR, PUBLIC, VERSIONS
from reshelve.table import text_columns

BUILT_IN_FIELDS = {
    "rd.id": "id",
    "rd.filename": "name",
    "rd.path": "path",
    "rd.filelength": "size",
    "rd.mimetype": "mime_type",
    "rd.objecttype": "object_type",
    "rd.createddate": "created",
    "rd.modifieddate": "modified",
    "version.label": "version_id",
    "version.seriesid": "series_id",
}
_VERSION_SERIES_FIELDS = {
    "version.totalVersions": VERSIONS,
    "version.isLatest": IS_LATEST,
    "version.isMajor": IS_MAJOR,
}
RUN_COLUMNS = {
    "run_id",
    "job",
    "outcome",
    "stage",
    "reason",
    "reason_code",
    "target",
    "delivered_as",
}
_FIELD_PREFIX = "field."


class UnknownFieldError(Refused):
    """No field has the name `field`."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(Failure(ErrorCode.UNKNOWN_FIELD, message))
        self.field = field


def get_column_name(field: str) -> str:
    """Return the column name for `field`, prefixed if it is reserved or a Polars selector."""
    is_reserved = (
        field in PUBLIC or field in RUN_COLUMNS or field.startswith(("_", "^", "*", _FIELD_PREFIX))
    )
    return _FIELD_PREFIX + field if is_reserved or not field else field


def get_field_columns(schema: pl.Schema) -> dict[str, str]:
    """Return `{field: column}` for each field in `schema` that is not a fixed column."""
    return {
        column.removeprefix(_FIELD_PREFIX): column
        for column in schema
        if column not in PUBLIC and column not in ("run_id", "job") and not column.startswith("_")
    }


def unwrap_field_name(name: str) -> str:
    """Return `name` without its `#{...}` or `'#{...}'` wrapper."""
    wrapper_match = re.fullmatch(r"""\s*(['"]?)#\{(.*)\}\1\s*""", name, re.DOTALL)
    return (wrapper_match[2] if wrapper_match else name).strip()


def validate_new_field(name: str, reserved_names: Collection[str | None], example: str) -> str:
    """Return the column for a stage's `field` option; raise `Refused` if `name` is reserved."""
    name = unwrap_field_name(name)
    if (name in PUBLIC and name not in RUN_COLUMNS) or name in reserved_names:
        raise Refused(
            f'field: "{name}" is reserved or already in use; choose a name such as "{example}"'
        )
    return get_column_name(name)


def resolve_field(name: str, schema: pl.Schema) -> str:
    """Return the column in `schema` for the field `name`, ignoring case where unambiguous."""
    field = unwrap_field_name(name)
    fields = get_field_columns(schema)
    if field.lower().startswith(_FIELD_PREFIX):
        field, known_fields = field[len(_FIELD_PREFIX) :], fields
    else:
        known_fields = (
            {
                public_column: public_column
                for public_column in PUBLIC
                if public_column not in RUN_COLUMNS
            }
            | fields
            | BUILT_IN_FIELDS
        )
        known_fields |= {
            name: column for name, column in _VERSION_SERIES_FIELDS.items() if column in schema
        }
    for candidates in (fields, known_fields):
        if field in candidates:
            return candidates[field]
        matches = [candidate for candidate in candidates if candidate.lower() == field.lower()]
        if len(matches) == 1:
            return candidates[matches[0]]
        if matches:
            raise Refused(
                f'"{field}" is ambiguous: {" or ".join(matches)}; match the letter case of one'
            )
    raise UnknownFieldError(
        field, f'no field "{field}"; {suggest_alternative(field, known_fields)}'
    )


def cast_to_text(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return `value` formatted for sidecars and comparisons. A list becomes a list of strings."""
    if dtype == pl.List(pl.String):
        return value
    if isinstance(dtype, pl.List):
        return value.list.eval(cast_to_text(pl.element(), dtype.inner))  # type: ignore[arg-type]
    if isinstance(dtype, pl.Datetime):
        utc_time = value.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return utc_time.dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    if dtype == text_columns.TEXT:
        return text_columns.load_text_column(value)
    if isinstance(dtype, pl.Struct):
        return pl.when(value.is_not_null()).then(value.struct.json_encode())
    text = value.cast(pl.String)
    return text.str.strip_suffix(".0") if dtype.is_float() else text


def to_comparison_key(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return `value` as a single string for comparison, or null if it is empty."""
    text = (
        text_columns.get_text_file(value)
        if dtype == text_columns.TEXT
        else cast_to_text(value, dtype)
    )
    if isinstance(dtype, pl.List):
        text = text.list.join("\x1f")
    return pl.when(text != "").then(text)


def get_original_value_column(column: str) -> str:
    """Return the name of the column that keeps the value of `column` from before its mapping."""
    return f"_carried {column}"


def get_missing_ocr_flag_column(column: str) -> str:
    """Return the name of the flag column: `column` derives from text whose images had no OCR."""
    return f"_unseen {column}"


def get_formatted_flag_column(column: str) -> str:
    """Return the name of the flag column: `column` contains already formatted dates."""
    return f"_formatted {column}"
