"""The stage that replaces a field's values using a lookup table."""

import re
from functools import cached_property

import polars as pl
from pydantic import model_validator

from reshelve.errors import Refused
from reshelve.expressions import conversion
from reshelve.options import LocalPath
from reshelve.options.base import NonEmptyStr
from reshelve.options.table_file import LINE, read_table, require_column
from reshelve.stage import ColumnStage, Scope
from reshelve.table import fields

_COMMON_HEADERS = {"key", "from", "old", "find", "source", "id", "code"}


class Lookup(ColumnStage):
    """Replaces a field's value using a lookup table. Keys are case-sensitive text.

    Values that match no key are unchanged. They are counted in a warning, and stored in the field
    `unmatched.FIELD`.
    """

    #: `path`, `name` or any other field.
    field: NonEmptyStr
    #: A table of keys and values, or text with one `key=value` on each line.
    values: dict[str, str | int | float | bool] | str | None = None
    #: What separates the pairs in `values`, besides line ends.
    delimiter: NonEmptyStr | None = None
    #: A CSV, xlsx or Parquet file, in place of `values`.
    file: LocalPath | None = None
    #: The file's column of keys. Needed if it has more than two columns.
    key_column: NonEmptyStr | None = None
    #: The file's column of values.
    value_column: NonEmptyStr | None = None
    #: Whether the file's first row is a header. Required only if that cannot be detected.
    header: bool | None = None
    #: The workbook's sheet. Required if several sheets have data.
    sheet: NonEmptyStr | None = None
    #: Match whole values. If false, each key is replaced wherever it occurs, the longest first.
    exact: bool = True

    @model_validator(mode="after")
    def _validate_options(self) -> Lookup:
        if (self.values is None) == (self.file is None):
            raise ValueError("set either values or file")
        if (self.key_column is None) != (self.value_column is None):
            raise ValueError("set both key_column and value_column, or neither")
        return self

    @cached_property
    def _pairs(self) -> pl.DataFrame:
        """The validated `key` and `value` pairs, longest key first."""
        try:
            pairs = self._read_file() if self.file else self._parse_values()
            pairs = pairs.with_columns(pl.col("value").fill_null("")).unique(
                ["key", "value"], keep="first", maintain_order=True
            )
            for row in pairs.filter(pl.col("key").fill_null("") == "").head(1).to_dicts():
                raise Refused(f'{row[LINE]} has the value "{row["value"]}" but no key; add a key')
            duplicates = pairs.filter(pl.col("key").is_duplicated()).sort(
                "key", maintain_order=True
            )
            if duplicates.height:
                first_pair, second_pair = duplicates.head(2).to_dicts()
                raise Refused(
                    f'the key "{first_pair["key"]}" maps to "{first_pair["value"]}" '
                    f'in {first_pair[LINE]} and "{second_pair["value"]}" '
                    f"in {second_pair[LINE]}; keep one"
                )
            if pairs.is_empty():
                raise Refused("the lookup table is empty; add at least one key")
        except Refused as error:
            raise error.with_origin(f"file {self.file}" if self.file else "values") from None
        return pairs.sort(pl.col("key").str.len_bytes(), descending=True)

    def _parse_values(self) -> pl.DataFrame:
        if isinstance(self.values, dict):
            pairs = [
                (key, str(value).lower() if isinstance(value, bool) else str(value))
                for key, value in self.values.items()
            ]
        else:
            separator_pattern = (
                "\n" if self.delimiter is None else f"\n|{re.escape(self.delimiter)}"
            )
            entries = [
                entry for entry in re.split(separator_pattern, self.values or "") if entry.strip()
            ]
            for entry in entries:
                if "=" not in entry:
                    raise Refused(f'"{entry.strip()}" is not of the form key=value')
                if self.delimiter is None and re.search("=.*[,;|].*=", entry):
                    raise Refused(f'"{entry.strip()[:60]}" contains multiple pairs; set delimiter')
            pairs = [
                (key.strip(), value.strip())
                for key, _, value in (entry.partition("=") for entry in entries)
            ]
        rows = [(*pair, f"pair {pair_number}") for pair_number, pair in enumerate(pairs, 1)]
        return pl.DataFrame(rows, dict.fromkeys(("key", "value", LINE), pl.String), orient="row")

    def _read_file(self) -> pl.DataFrame:
        assert self.file is not None
        column_names = [name for name in (self.key_column, self.value_column) if name]
        table = read_table(self.file, self.sheet, column_names[:1], keep_header=not column_names)
        if column_names:
            key_column, value_column = (require_column(name, table) for name in column_names)
        elif table.width == 3:
            key_column, value_column = table.columns[:2]
            table = table.slice(self._has_header(table, key_column))
        else:
            raise Refused(
                f"the file has {table.width - 1} columns; set key_column and value_column"
            )
        texts = {
            alias: fields.cast_to_text(pl.col(column), table.schema[column])
            for alias, column in (("key", key_column), ("value", value_column))
        }
        return table.select(**texts, **{LINE: "row " + pl.col(LINE).cast(pl.String)})

    def _has_header(self, table: pl.DataFrame, key_column: str) -> bool:
        """Return whether the first row of `table` is a header; raise `Refused` if ambiguous."""
        if key_column != "1":  # Parquet stores column names in its schema.
            return False
        if self.header is not None:
            return self.header
        first_key = str(table[key_column][0]).lower()
        if first_key in (*_COMMON_HEADERS, fields.unwrap_field_name(self.field).lower()):
            return True
        # With `exact`, a header matches no value, so it is safe to treat it as a pair.
        if self.exact or re.search(r"\d", first_key):
            return False
        raise Refused(
            f'"{table[key_column][0]}" may be a header or a key; set header = true or false'
        )

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        column, pairs = conversion.require_writable(scope.resolve_target(self.field)), self._pairs
        keys, replacements = pairs["key"], pairs["value"]
        scope.allows_streaming = False
        if column == "path" and self.exact:
            keys = pl.select(
                conversion.normalize_path_expr(
                    pl.lit(keys.str.replace_all("\\", "/", literal=True))
                )
            ).to_series()
            if keys.is_duplicated().any():
                raise Refused(
                    f"the path {keys.filter(keys.is_duplicated())[0]} is a duplicate key; keep one"
                )
        identity_keys = keys.filter(keys == replacements).to_list()

        def replace_keys(text: pl.Expr) -> pl.Expr:
            """Return `text` with its keys replaced. With `exact`, null if no key matches."""
            if self.exact:
                return text.replace_strict(keys, replacements, default=None)
            return text.str.replace_many(
                pl.lit(keys).implode(), pl.lit(replacements).implode(), leftmost=True
            )

        def is_unmatched(text: pl.Expr, result: pl.Expr) -> pl.Expr:
            if self.exact:
                return result.is_null()
            return (
                (result == text) & ~text.str.contains_any(identity_keys)
                if identity_keys
                else result == text
            )

        dtype = scope.schema[column]
        text, item = scope.let(fields.cast_to_text(pl.col(column), dtype)), pl.element()
        if isinstance(dtype, pl.List):
            result = text.list.eval(replace_keys(item).fill_null(item))
            unmatched = (
                text.list.drop_nulls()
                .list.filter(is_unmatched(item, replace_keys(item)))
                .list.first()
            )
        else:
            replaced_text = scope.let(replace_keys(text))
            unmatched = pl.when(is_unmatched(text, replaced_text)).then(text)
            result = conversion.convert_for_column(
                scope,
                column,
                conversion.Value(scope.let(replaced_text.fill_null(text)), "text", self.field),
            )
        unmatched, name = scope.let(unmatched), fields.unwrap_field_name(self.field)
        scope.add_warning(unmatched, f"lookup: documents whose {name} matches no key")
        return {column: result, f"unmatched.{name}": unmatched}
