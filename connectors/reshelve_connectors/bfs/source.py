"""Reads a BFS tree written by reshelve or 3Sixty, or for Alfresco's or the pmonks importer."""

import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

import polars as pl

from reshelve.connector import IN_SCOPE
from reshelve.errors import ErrorCode, Failure, Refused
from reshelve.expressions import conversion
from reshelve.expressions.scope import Scope
from reshelve.options.base import Size, StringList
from reshelve.paths import globs
from reshelve.paths.media_types import get_media_type
from reshelve.runtime import permissions
from reshelve.runtime.context import Context
from reshelve.schema import (
    EMPTY,
    IS_DIRECTORY,
    IS_LATEST,
    LABEL,
    SERIES,
    set_outcome,
)
from reshelve.storage import Storage, is_remote
from reshelve.storage.spelling import decode_path, location_of
from reshelve.storage.zip import ZipStorage
from reshelve.table import Table
from reshelve.table.fields import get_column_name, get_original_value_column
from reshelve_connectors.bfs import separators, sidecar_reader, tree
from reshelve_connectors.bfs.profiles import PROFILES
from reshelve_connectors.filesystem.source import Filesystem, get_directory_error

_DATE_KEYS = {"created": "cm:created", "modified": "cm:modified"}
_SCALAR_KEYS = {
    "cm:name",
    *_DATE_KEYS.values(),
    *chain(*(p.special_keys for p in PROFILES.values())),
}
_KEYS_STATE_NAME = "bfs keys"


class BfsSource(Filesystem):
    """Files with sidecars, in directories or zips. Each key of a sidecar becomes a field."""

    #: Process documents. If false, only the directories are delivered.
    process_files: bool = True
    #: Process the directories' metadata. A retry then reads every directory again.
    process_folders: bool = True
    #: Make every key lower case, as 3Sixty does. Alfresco drops keys that are in the wrong case.
    lowercase_keys: bool = False
    #: Split values into lists at the sidecar's separator: true for all fields, or their names.
    multi_valued: bool | StringList = False
    #: The maximum sidecar size. A larger one is not read, and its document fails.
    largest_sidecar: Size = 8_000_000

    @cached_property
    def _zip_locations(self) -> list[str]:
        local_paths = (path for path in self.path if isinstance(path, Path))
        return [location_of(path)[:-1] for path in local_paths if os.path.isfile(path)]

    def _build_batch_pattern(self) -> str | None:
        """Return a regex for batch locations in the roots that contain only batches, or None."""
        roots, storage = [], super().storage()
        for root in self.locations():
            with suppress(OSError):
                names = [decode_path(name) for name in chain(*storage.names(root))]
                if all(
                    re.fullmatch(rf"\..*|run-[0-9]+|{tree.BATCH_PATTERN}(?:\.zip)?", name)
                    for name in names
                ):
                    if is_remote(storage) and any(name.endswith(".zip") for name in names):
                        raise Refused(
                            f"{root} contains zipped batches; copy them to a local directory"
                        )
                    roots.append(globs.escape_regex(root))
        return f"(?:{'|'.join(roots)}){tree.BATCH_PATTERN}" if roots else None

    def storage(self) -> Storage:
        if isinstance(self.path[0], str):
            return super().storage()
        archives = [re.escape(path) for path in self._zip_locations]
        if batch_pattern := self._build_batch_pattern():
            archives.append(batch_pattern + r"\.zip")
        return ZipStorage("|".join(archives)) if archives else super().storage()

    def check(self) -> None:
        super().check()
        if isinstance(self.path[0], str):
            self._build_batch_pattern()

    def _get_root_error(self, path: Path) -> str | Failure | None:
        if not os.path.isfile(path):
            return get_directory_error(path)
        return None if zipfile.is_zipfile(path) else f"{path} is not a directory or a valid zip"

    def fields(self) -> None:
        return None

    def file_of(self) -> pl.Expr:
        directory = pl.col("id").str.extract(r"(?s)^.*/", 0)
        return directory + pl.col("source_path").str.extract(r"[^/]*$", 0)

    def covers(self, context: Context) -> pl.Expr:
        return super().covers(context) & (IS_DIRECTORY | self.process_files)

    def read_items(
        self, context: Context, known_keys: Iterable[str] = ()
    ) -> tuple[Table, list[str]]:
        """Return every item with its sidecar entries as string columns, and their sorted keys."""
        entries = self._list_entries(context)
        items = tree.build_items(entries, context, self.lowercase_keys, self.largest_sidecar)
        keys = sorted({*tree.collect_keys(items), *known_keys})
        # Sidecar keys override the file permission fields of the same name.
        items = items.drop(*permissions.FIELDS.keys() & keys)
        location = pl.col("id")
        is_container = location.is_in(self._zip_locations)
        if batch_pattern := self._build_batch_pattern():
            is_container |= location.str.contains(rf"^{batch_pattern}(?:\.zip)?$")
        is_batch = IS_DIRECTORY & is_container
        return tree.apply_repository_names(
            tree.add_field_columns(items, keys), is_batch, context
        ), keys

    def crawl(self, context: Context, only: Table | None = None) -> Table:
        # Keys are persisted, so that a job stays valid after the last document with a key is gone.
        saved_keys = context.load_state(_KEYS_STATE_NAME)
        items, keys = self.read_items(context, saved_keys.collect()["key"] if saved_keys else ())
        key_frame = pl.DataFrame({"key": keys}, {"key": pl.String})
        context.save_state(_KEYS_STATE_NAME, Table.of([key_frame], context.scratch))
        context.source_properties.update(keys)
        if overridden_fields := [name for name in permissions.FIELDS if name in keys]:
            context.warn(
                f"the sidecars' {', '.join(overridden_fields)} override the files' own, "
                "in the queries permissions and access_widened too"
            )
        if duplicate_key_count := items.count(
            pl.col(tree.QUIRKS) & sidecar_reader.REPEATED_KEY != 0
        ):
            context.warn(
                f"sidecars with a duplicate key, of which the last value is used: "
                f"{duplicate_key_count:,}; `reshelve check` lists them"
            )
        items = self._apply_filters(
            self._split_lists(_apply_sidecar_metadata(items, context), keys, context), context
        )
        items = items.drop(tree.BASE_NAME, tree.SIDECAR_PATH, tree.QUIRKS, tree.SIDECAR_ERROR)
        return items if only is None else self._select_retry_items(items, only)

    def _split_lists(self, items: Table, keys: list[str], context: Context) -> Table:
        """Split the `multi_valued` fields among `keys` into lists at each sidecar's separator."""
        has_entry = "separator" in keys
        entry = pl.col("separator") if has_entry else pl.lit(None, pl.String)
        literal_separator = separators.to_literal(entry.fill_null(","))
        if has_entry and "folderpath" in keys:
            # `folderpath` marks a sidecar from 3Sixty, whose separator is always a literal.
            when_literal = pl.when(literal_separator.is_null() & pl.col("folderpath").is_not_null())
            items = items.with_columns(
                separator=when_literal.then(separators.to_regex(entry)).otherwise(entry)
            )
        texts = {key: pl.col(get_column_name(key)) for key in keys if key not in _SCALAR_KEYS}
        if not self.multi_valued:
            unsplit_keys = (
                pl.when(text.str.contains(literal_separator.fill_null(""), literal=True)).then(
                    pl.lit(key)
                )
                for key, text in texts.items()
            )
            first_unsplit_key = pl.when(literal_separator.ne_missing(",")).then(
                pl.coalesce(*unsplit_keys, pl.lit(None, pl.String))
            )
            return (
                items.with_columns(first_unsplit_key.alias(separators.UNSPLIT_FIELD))
                if has_entry
                else items
            )
        if self.multi_valued is not True:
            requested_keys = {name.lower() for name in self.multi_valued}
            for name in sorted(requested_keys - {key.lower() for key in texts}):
                context.warn(f'multi_valued: no sidecar has a field "{name}" that can be a list')
            texts = {key: text for key, text in texts.items() if key.lower() in requested_keys}
        regex_frames = (
            items.filter(literal_separator.is_null(), ["separator"]).iter_frames()
            if has_entry
            else ()
        )
        for regex in {regex for frame in regex_frames for regex in frame["separator"].unique()}:
            items = _split_by_regex(items, regex, list(texts.values()))
        lists = [
            text.str.split(literal_separator.fill_null(sidecar_reader.ENTRY_DELIMITER))
            for text in texts.values()
        ]
        # Drop a regex separator, since it cannot be used to join the lists again.
        separator_updates = (
            [pl.when(literal_separator.is_not_null()).then(entry).alias("separator")]
            if has_entry
            else []
        )
        return items.with_columns(*lists, *separator_updates)

    def _apply_filters(self, items: Table, context: Context) -> Table:
        """Apply `process_folders`, `process_files` and the scope options to `items`."""
        if not self.process_folders:
            skip_reason = pl.when(IS_DIRECTORY).then(pl.lit("process_folders is false"))
            items = items.with_columns(
                *set_outcome("skipped", "crawl", skip_reason, ErrorCode.DIRECTORIES_DISABLED)
            )
        # Patterns match a document's name on disk, and include or exclude a whole version series.
        base_path = pl.col("source_path").str.strip_suffix((".v" + pl.col(LABEL)).fill_null(""))
        scoped_items = self._mark_in_scope(
            items.with_columns(source_path=base_path, _found=pl.col("source_path")),
            context,
            is_full_crawl=True,
        )
        items = scoped_items.with_columns(source_path=pl.col("_found")).drop("_found")
        if not self.process_files:
            in_scope = pl.col(IN_SCOPE) if IN_SCOPE in items.schema else pl.lit(True)
            items = items.with_columns(
                (in_scope & IS_DIRECTORY).alias(IN_SCOPE), IS_DIRECTORY.alias(EMPTY)
            )
        if IN_SCOPE not in items.schema:
            return items
        latest_versions = items.filter(
            pl.col(SERIES).is_not_null() & pl.col(IS_LATEST), [SERIES, IN_SCOPE]
        )
        return items.update_from(latest_versions, [SERIES])

    def _select_retry_items(self, items: Table, failed_items: Table) -> Table:
        """Return the `items` to retry: those in `failed`, with their series and descendants."""
        ids = failed_items.collect(["id"])["id"]
        is_descendant = ("\0" + pl.col("id")).str.contains_any(("\0" + ids + "/").to_list())
        is_selected = (
            pl.col("id").is_in(ids.implode())
            | is_descendant
            | (IS_DIRECTORY & self.process_folders)
        )
        series = items.filter(is_selected & pl.col(SERIES).is_not_null(), [SERIES])
        return items.with_membership_flag("_is_matched", series, [SERIES]).filter(
            is_selected | pl.col("_is_matched"), items.schema
        )


def _apply_sidecar_metadata(items: Table, context: Context) -> Table:
    """Return `items` with dates, `name`, `mime_type` and `object_type` set from the sidecars."""
    scope = Scope(items.schema, context)
    has_content = pl.when(pl.col("size").is_not_null())
    updates: dict[str, pl.Expr] = {"mime_type": has_content.then(get_media_type(pl.col("name")))}
    for column, key in _DATE_KEYS.items():
        if key in items.schema:
            parsed_time = conversion.parse_time(scope, conversion.Value(pl.col(key), "text"))
            updates[column] = pl.coalesce(
                pl.when(parsed_time.dt.year() > 1).then(parsed_time), column
            )
    # The date is unknown if the sidecar is unreadable, and for a directory in a zip.
    is_date_unknown = pl.col(tree.SIDECAR_ERROR).is_not_null() | (
        IS_DIRECTORY & pl.col("id").str.contains(".zip/", literal=True)
    )
    items = items.with_columns(pl.when(~is_date_unknown).then("modified"))
    directory_name = pl.col("name").str.replace_all("/", "_", literal=True)
    updates["name"] = pl.when(IS_DIRECTORY).then(directory_name).otherwise("name")
    if "type" in items.schema:
        updates["object_type"] = pl.when(pl.col("type") != "").then("type")
    items = scope.apply(items, updates)
    # The original values, used to detect whether a stage changed the column or the field.
    original_columns = {
        get_original_value_column(name): name
        for name in (*_DATE_KEYS, "cm:name")
        if name in items.schema
    }
    return items.select({name: name for name in items.schema} | original_columns)


def _split_by_regex(items: Table, regex: str, texts: list[pl.Expr]) -> Table:
    """Replace matches of `regex` in `texts` by `ENTRY_DELIMITER`, where it is the separator."""
    from reshelve.java.regex.pattern import Pattern

    has_separator = pl.col("separator") == regex
    try:
        pattern = Pattern(regex)
    except Refused as error:
        reason = pl.when(has_separator).then(pl.lit(f"invalid separator in the sidecar: {error}"))
        return items.with_columns(
            *set_outcome("failed", "crawl", reason, ErrorCode.INVALID_SIDECAR)
        )
    return items.with_columns(
        *(
            pl.coalesce(
                pattern.replace_all(
                    pl.when(has_separator).then(text), sidecar_reader.ENTRY_DELIMITER
                ),
                text,
            ).alias(text.meta.output_name())
            for text in texts
        )
    )
