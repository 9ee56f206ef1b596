"""Builds the string expressions for the entries of each sidecar."""

from collections.abc import Collection, Mapping

import polars as pl

from reshelve.connector import TITLE
from reshelve.errors import Refused
from reshelve.runtime.permissions import ACL, INHERITED_ACL
from reshelve.schema import IS_DIRECTORY, IS_METADATA_ONLY, MOVED, TIME
from reshelve.table import fields, text_columns
from reshelve.table.fields import cast_to_text, get_column_name, get_original_value_column
from reshelve_connectors.bfs import separators
from reshelve_connectors.bfs.model import Model
from reshelve_connectors.bfs.options import BfsOptions
from reshelve_connectors.bfs.profiles import PROFILES
from reshelve_connectors.bfs.sidecar_reader import ENTRY_DELIMITER

_NULL_STRING = pl.lit(None, pl.String)
_DATE_COLUMNS = {"cm:created": "created", "cm:modified": "modified"}
_RESERVED_KEYS = ("type", "aspects", "separator", "cm:name", *_DATE_COLUMNS)


class SidecarEntries:
    """The sidecar values, errors and warnings for documents with `schema`."""

    def __init__(
        self,
        output: BfsOptions,
        model: Model,
        schema: pl.Schema,
        mapped: Mapping[str, str],
        source_properties: Collection[str],
    ) -> None:
        self._output, self._model, self._schema, self._mapped = output, model, schema, mapped
        self._profile = PROFILES[output.profile]
        #: The column of each source property that is kept.
        self._source_columns = {
            key: get_original_value_column(get_column_name(key))
            if key in mapped
            else get_column_name(key)
            for key in sorted(source_properties)
            if output.include_unmapped is not False
        }
        #: The string value of each key; null where a document has none.
        self.values: dict[str, pl.Expr] = {}
        #: Keys with generated values, which need neither escaping nor validation.
        self.trusted_keys: set[str] = set()
        #: Each evaluates to the reason a document's sidecar cannot be written, or to null.
        self.errors: list[pl.Expr] = []
        self.warnings: list[str] = []

        self._source_separator = (
            pl.col("separator")
            if "separator" in source_properties and "separator" not in mapped
            else None
        )
        self._list_separator, entry = self._resolve_separator()
        self._add_type()
        self.values["cm:name"] = pl.col(TITLE)
        self._add_dates()
        for key, column in self._get_unmapped_columns().items():
            self.values[key] = self._format_column(key, column)
        for key in mapped:
            if key not in _RESERVED_KEYS:
                self.values[key] = self._get_value(key)
        if "folderpath" in self._profile.special_keys and "folderpath" not in mapped:
            source_directory = self.values.get("folderpath") if MOVED not in schema else None
            self.values["folderpath"] = pl.coalesce(source_directory, pl.col("path").str.slice(1))
        self._add_aspects()
        if entry is not None:
            self.values["separator"] = entry

    def _get_unmapped_columns(self) -> dict[str, str]:
        field_columns = fields.get_field_columns(self._schema)
        columns = dict(self._source_columns)
        if self._output.include_unmapped:
            columns = {
                key: column
                for key, column in field_columns.items()
                if key != INHERITED_ACL and self._schema[column] != text_columns.TEXT
            } | columns
        if not self._profile.keeps_unknown_keys:
            # These keys are directives for another importer, not properties.
            special_keys = {key for profile in PROFILES.values() for key in profile.special_keys}
            for key in sorted(
                special_keys & self._source_columns.keys() - {*_RESERVED_KEYS, *self._mapped}
            ):
                del columns[key]
                self.warnings.append(
                    f'"{key}" is omitted from the sidecars, as {self._profile.display_name} '
                    "does not support the key; the value is kept in the history"
                )
        if self._output.inherit_acls:
            columns |= {
                key: field_columns[key] for key in (ACL, INHERITED_ACL) if key in field_columns
            }
        return {
            field_name: column_name
            for field_name, column_name in columns.items()
            if field_name not in self._mapped and field_name not in _RESERVED_KEYS
        }

    def _get_value(self, key: str) -> pl.Expr:
        """Return the mapped value of `key`, falling back to the source property."""
        columns = (
            columns_by_key[key]
            for columns_by_key in (self._mapped, self._source_columns)
            if key in columns_by_key
        )
        return pl.coalesce(*(self._format_column(key, column) for column in columns), _NULL_STRING)

    def _resolve_separator(self) -> tuple[pl.Expr, pl.Expr | None]:
        """Return the separator of a document's lists, and its `separator` entry, if any."""
        if "separator" in self._mapped:
            raise Refused('a mapping cannot set "separator"; use the output option "separator"')
        separator_option, source_separator, separator_syntax = (
            self._output.separator,
            self._source_separator,
            self._profile.separator,
        )
        separator: pl.Expr = pl.lit(separator_option or ",")
        entry = (
            separator if separator_option or "folderpath" in self._profile.special_keys else None
        )
        if source_separator is not None and separator_syntax and not separator_option:
            separator = separators.to_literal(source_separator.fill_null(","))
            if separator_syntax == "text":
                separator = separator.fill_null(",")
            entry = (
                separator
                if entry is not None
                else pl.when(source_separator.is_not_null()).then(separator)
            )
        if separator_syntax == "regex" and entry is not None:
            entry = separators.to_regex(entry)
            if source_separator is not None and not separator_option:
                is_valid_regex = source_separator.ne_missing(
                    separator
                ) | ~separators.is_misread_as_regex(source_separator)
                entry = pl.when(is_valid_regex).then(source_separator).otherwise(entry)
        if (
            source_separator is not None
            and self._source_columns
            and separators.UNSPLIT_FIELD in self._schema
        ):
            separator_differs = separators.to_literal(source_separator).ne_missing(separator)
            message = pl.format(
                '{} may be a list, with the separator "{}", which differs from the output\'s; '
                "add the list fields to the source's multi_valued",
                separators.UNSPLIT_FIELD,
                source_separator,
            )
            self.errors.append(pl.when(separator_differs).then(message))
        return separator, entry if separator_syntax else None

    def _add_type(self) -> None:
        document_type, directory_type = map(pl.lit, self._profile.default_types)
        default_type = pl.when(IS_DIRECTORY).then(directory_type).otherwise(document_type)
        if get_original_value_column("created") in self._schema:
            # A metadata-only sidecar may update an existing item of unknown type, so omit `type`.
            default_type = pl.when(~IS_METADATA_ONLY).then(default_type)
        if "type" not in self._mapped and "type" not in self._source_columns:
            self.trusted_keys.add("type")
            self.values["type"] = default_type
            return
        provided_type = self._get_value("type")
        type_replacements = dict(
            zip(PROFILES["3sixty"].default_types, self._profile.default_types, strict=True)
        )
        # An empty type would stop the import.
        self.values["type"] = pl.coalesce(
            pl.when(provided_type != "").then(provided_type.replace(type_replacements)),
            default_type,
        )

    def _add_dates(self) -> None:
        schema = self._schema
        # Without `cm:created`, Alfresco would use the date of the output file.
        fallback_time = (
            pl.when(~IS_METADATA_ONLY).then("modified")
            if get_original_value_column("created") in schema
            else pl.col("modified")
        )
        times = {
            "cm:created": pl.coalesce("created", fallback_time),
            "cm:modified": pl.col("modified"),
        }
        for key, column in _DATE_COLUMNS.items():
            candidates = []
            if key in self._mapped:
                if not schema[self._mapped[key]].is_temporal():
                    raise Refused(
                        f"the mapping to {key} does not return a date; add type = 'datetime'"
                    )
                candidates.append(self._format_column(key, self._mapped[key]))
            if key in self._source_columns:
                is_unchanged = pl.col(column).eq_missing(pl.col(get_original_value_column(column)))
                candidates.append(
                    pl.when(is_unchanged).then(self._format_column(key, self._source_columns[key]))
                )
            if not candidates:
                self.trusted_keys.add(key)
            self.values[key] = pl.coalesce(*candidates, cast_to_text(times[key], TIME))

    def _add_aspects(self) -> None:
        if "aspects" not in self._mapped and "aspects" not in self._source_columns:
            return
        empty_list = pl.lit([], pl.List(pl.String))
        text = (
            pl.col(self._source_columns["aspects"])
            if "aspects" in self._source_columns
            else _NULL_STRING
        )
        source_aspects = text.str.extract_all(r"[\w.-]+(?::[\w.-]+)?").fill_null(empty_list)
        mapped_aspects = (
            pl.col(self._mapped["aspects"]).fill_null(empty_list)
            if "aspects" in self._mapped
            else empty_list
        )
        if not self._output.include_aspects_without_fields:
            mapped_aspects = self._filter_populated_aspects(mapped_aspects)
        aspects = pl.concat_list(source_aspects, mapped_aspects).list.unique(maintain_order=True)
        removed_aspects = [
            pl.when(~pl.all_horizontal(True, *map(self._is_present, required_fields))).then(
                pl.lit(aspect)
            )
            for aspect, required_fields in self._output.aspect_remove.items()
        ]
        if removed_aspects:
            aspects = aspects.list.set_difference(pl.concat_list(removed_aspects))
        source_separator = (
            pl.lit(",")
            if self._source_separator is None
            else separators.to_literal(self._source_separator.fill_null(","))
        )
        is_unchanged = (aspects == source_aspects) & source_separator.eq_missing(
            self._list_separator
        )
        # An empty list of aspects would stop the import.
        aspects_text = (
            pl.when(is_unchanged).then(text).otherwise(self._join_list("aspects", aspects))
        )
        self.values["aspects"] = pl.when(aspects.list.len() > 0).then(aspects_text)

    def _filter_populated_aspects(self, aspects: pl.Expr) -> pl.Expr:
        """Return the `aspects` that have a property with a value.

        An aspect that is not in the model is matched to its properties by prefix.
        """
        model, populated_names = self._model, []
        for key in self.values.keys() - set(_RESERVED_KEYS):
            owner = model.properties[key].owner if key in model.properties else None
            names = [name for name in model.classes if owner in model.get_ancestors(name)]
            when_present = pl.when(self._is_present(key))
            populated_names += [
                when_present.then(pl.lit(name)) for name in (*names, key.partition(":")[0])
            ]
        name = pl.element()
        lookup_keys = aspects.list.eval(
            pl.when(name.is_in(list(model.classes)))
            .then(name)
            .otherwise(name.str.extract("^[^:]*", 0))
        )
        inputs = pl.struct(
            aspect=aspects, sign=lookup_keys, filled=pl.concat_list(*populated_names, _NULL_STRING)
        )

        def filter_rows(rows: pl.Series) -> pl.Series:
            aspect_rows = (
                rows.struct.unnest().with_row_index().explode("aspect", "sign", empty_as_null=True)
            )
            is_populated = (
                pl.col("filled").list.contains(pl.col("sign")) & pl.col("sign").is_not_null()
            )
            populated_aspects = pl.col("aspect").filter(is_populated)
            return aspect_rows.group_by("index", maintain_order=True).agg(populated_aspects)[
                "aspect"
            ]

        return inputs.map_batches(filter_rows, pl.List(pl.String), is_elementwise=True)

    def _is_present(self, name: str) -> pl.Expr:
        """Return whether a document has a non-blank value for the sidecar key or field `name`."""
        if name == "cm:name":
            return pl.lit(True)
        if name in self.values:
            text = self.values[name]
        else:
            try:
                column = fields.resolve_field(name, self._schema)
            except fields.UnknownFieldError as error:
                self.warnings.append(f"aspect_remove: {error}")
                return pl.lit(False)
            text = fields.to_comparison_key(pl.col(column), self._schema[column])
        return (text.str.strip_chars() != "").fill_null(False)

    def _format_column(self, key: str, column: str) -> pl.Expr:
        """Return `column` as the string value of `key`, and record its checks in `errors`."""
        value, dtype = pl.col(column), self._schema[column]
        if isinstance(dtype, pl.List):
            items = value.list.eval(self._format_scalar(pl.element(), dtype.inner))  # type: ignore[arg-type]
            text = self._join_list(
                key, items.list.drop_nulls(), is_source_property=key in self._source_columns
            )
        else:
            text = self._format_scalar(value, dtype)
            definition = self._model.properties.get(key)
            if definition and definition.multiple and column == self._mapped.get(key):
                message = f"{key} is multi-valued, and the value contains the separator; to split, "
                message += (
                    "set multiple and separator on the mapping; otherwise change the separator"
                )
                contains_separator = text.str.contains(self._list_separator, literal=True)
                self.errors.append(pl.when(contains_separator).then(pl.lit(message)))
        if dtype == text_columns.TEXT:
            is_too_long = text_columns.get_text_size(value) > text_columns.MAX_TEXT_BYTES
            self.errors.append(
                pl.when(is_too_long).then(pl.lit(f"{key} {text_columns.TOO_LONG_MESSAGE}"))
            )
        if dtype in (pl.String, pl.List(pl.String)):
            contains_delimiter = text.str.contains(ENTRY_DELIMITER, literal=True) | (
                ENTRY_DELIMITER in key and text.is_not_null()
            )
            reason = f"{key} contains U+FFFF, which Alfresco cannot read; remove the character"
            self.errors.append(pl.when(contains_delimiter).then(pl.lit(reason)))
        return text

    def _format_scalar(self, value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if dtype != pl.Date and not isinstance(dtype, pl.Datetime):
            return cast_to_text(value, dtype)
        pattern = self._output.date_format if dtype == pl.Date else self._output.datetime_format
        if pattern is None:
            # Without a time of day, Alfresco would use midnight in the server's time zone.
            return cast_to_text(value.cast(TIME), TIME)
        from reshelve.java.dates.pattern import DatePattern

        return DatePattern(pattern).format(value.cast(TIME))

    def _join_list(self, key: str, items: pl.Expr, *, is_source_property: bool = False) -> pl.Expr:
        """Return `items` joined by the separator, and record in `errors` if that is ambiguous."""
        separator = self._list_separator
        text = items.list.join(separator.fill_null(ENTRY_DELIMITER))
        if self._profile.separator is None:
            message = (
                f"a value of {key} contains a comma, Alfresco's separator; replace it with lookup, "
            )
            message += "or use the pmonks profile with another separator"
        else:
            message = f"a value of {key} contains the separator; change the output's separator"
        round_trips = text.str.split(separator.fill_null(ENTRY_DELIMITER)) == items
        self.errors.append(pl.when((items.list.len() > 0) & ~round_trips).then(pl.lit(message)))
        definition = self._model.properties.get(key)
        if (
            self._model.is_complete
            and definition
            and not definition.multiple
            and not is_source_property
        ):
            message = f"{key} has several values, and the model allows one; use join_array"
            self.errors.append(pl.when(items.list.len() > 1).then(pl.lit(message)))
        return pl.when(items.list.len() > 0).then(text)
