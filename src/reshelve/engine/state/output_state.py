"""Lists the output, and compares the listing with the ledger."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from reshelve.connector import Output
from reshelve.engine.model.directories import FILE_NAME, PARENT
from reshelve.engine.transform.duplicate_fallback import DELIVERED
from reshelve.history.ledger import ENTRY_SCHEMA, Ledger
from reshelve.runtime.context import Context
from reshelve.runtime.crawler import batch_listings, build_name_frame, walk_directories
from reshelve.schema import IS_DIRECTORY, IS_METADATA_ONLY, STAT_COLUMNS, SUFFIX
from reshelve.table import Table
from reshelve.tasks.list_directory import DirectoryRequest, list_tree_names

#: The ledger columns that planning requires. On a document, each has the prefix `_was`.
_PLANNING_COLUMNS = (
    *(
        "kind",
        "path",
        "name",
        "target",
        "modified",
        "content_hash",
        *STAT_COLUMNS,
        "_mode",
        "_title",
    ),
    *("_file_name", SUFFIX, "_print"),
)
#: The ledger columns that are read only for entries to be replaced or deleted.
_DETAIL_COLUMNS = ("source_path", "_sidecar_hash", "run_id", "_adopted")
_OBSERVED_COLUMNS = ("_entry", "_has_content", "_has_sidecar")
PREVIOUS_COLUMNS = {
    f"_was_{name.lstrip('_')}": name for name in (*_PLANNING_COLUMNS, *_OBSERVED_COLUMNS)
}
HAS_SAME_STAT = pl.all_horizontal(
    pl.col(name).eq_missing(pl.col(f"_was_{name.lstrip('_')}")) for name in STAT_COLUMNS
)

#: A target without the per-run directory of a consumed output.
TARGET_WITHOUT_RUN_PREFIX = pl.col("target").str.replace(r"^run-\d+/", "")


@dataclass
class OutputListing:
    """The entries of an output. Directory paths have the format of `PARENT`."""

    directories: set[str]
    #: `PARENT` and `name` of each entry that is not a directory.
    files: Table
    #: The error message for each directory that could not be listed.
    errors: dict[str, str]


def list_output(
    output: Output, context: Context, prefix: str = "", staging_directory: str | None = None
) -> OutputListing:
    """List `output` under `prefix`, excluding `staging_directory`."""
    root, storage = output.location(), output.storage()
    directories: set[str] = set()
    errors: dict[str, str] = {}

    def iter_frames() -> Iterator[pl.DataFrame]:
        yield pl.DataFrame(schema={PARENT: pl.String, "name": pl.String})
        if storage.stamp(root + prefix) is None:
            return
        requests = [DirectoryRequest(root + prefix, prefix)]
        for batch in batch_listings(
            walk_directories(
                list_tree_names, storage, requests, context, "list output", None, staging_directory
            )
        ):
            parents = [request.relative for result in batch for request in result.directories]
            directories.update(parents)
            for result in batch:
                errors.update(
                    {
                        f"{location}/".removeprefix(root): error.message
                        for location, error in result.errors.items()
                    }
                )
            names = build_name_frame(batch)
            yield names.select(pl.Series(PARENT, parents, pl.String)[names["_folder"]], "name")

    files = Table.of(iter_frames(), context.scratch)
    return OutputListing(directories | set(errors), files, errors)


def _hash_path(parent: pl.Expr, name: pl.Expr) -> pl.Expr:
    return parent.hash(1) * 3 + name.hash(2)


@dataclass
class OutputState:
    ledger: Ledger
    listing: OutputListing
    #: The ledger's entries, with `_has_content` and `_has_sidecar`.
    entries: Table

    @classmethod
    def from_listing(
        cls, output: Output, ledger: Ledger, listing: OutputListing, context: Context
    ) -> OutputState:
        """Check each entry of `ledger` against `listing`. A consumed output is not checked."""
        columns = ["id", "_present", *_PLANNING_COLUMNS]
        entries = ledger.load_entries(context.scratch, columns).with_row_index("_entry")
        if output.consumed or not entries.height:
            trusted_entries = entries.with_columns(
                _has_content=pl.col("_present"), _has_sidecar=pl.lit(True)
            )
            return cls(ledger, listing, trusted_entries)
        # Paths are compared by hash, since there are millions. A missing file is reported as
        # present with a probability of about one in 10**12.
        name, target, suffix = pl.col(FILE_NAME), pl.col("target"), output.layout.sidecar_suffix
        sidecar = name + suffix
        if entries.count(pl.col(SUFFIX).is_not_null()):
            name, sidecar = (
                pl.concat_str(file_name, SUFFIX, ignore_nulls=True) for file_name in (name, sidecar)
            )
        existing_files = listing.files.with_columns(
            _path_hash=_hash_path(pl.col(PARENT), pl.col("name"))
        )
        is_content = ~pl.col("name").str.ends_with(suffix)
        is_sidecar = pl.col("name").str.contains(suffix, literal=True)
        parent = target.str.head(target.str.len_chars() - name.str.len_chars())
        path_hashes = entries.with_columns(
            _path_hash=_hash_path(parent, name), _sidecar=_hash_path(parent, sidecar)
        )
        observed_entries = (
            path_hashes.with_membership_flag(
                "_has_file", existing_files.filter(is_content, ["_path_hash"]), ["_path_hash"]
            )
            .with_columns(_path_hash=pl.col("_sidecar"))
            .with_membership_flag(
                "_has_sidecar", existing_files.filter(is_sidecar, ["_path_hash"]), ["_path_hash"]
            )
        )
        directories = entries.filter(IS_DIRECTORY, ["_entry", "target"]).collect()
        existing_directories = directories.filter((target + "/").is_in(list(listing.directories)))
        when_not_file = (
            pl.when(IS_DIRECTORY).then("_has_folder").when(IS_METADATA_ONLY).then("_has_sidecar")
        )
        observed_entries = observed_entries.with_membership_flag(
            "_has_folder", existing_directories, ["_entry"]
        )
        observed_entries = observed_entries.with_columns(
            _has_content=when_not_file.otherwise("_has_file")
        )
        return cls(ledger, listing, observed_entries.select([*entries.schema, *_OBSERVED_COLUMNS]))

    def join_ledger_details(self, rows: Table, *, prefixed: bool) -> Table:
        """Join `_DETAIL_COLUMNS` to `rows`. With `prefixed`, their names start with `_was`."""
        names = {
            f"_was_{column_name.lstrip('_')}" if prefixed else column_name: column_name
            for column_name in ("target", *_DETAIL_COLUMNS)
        }
        target = next(iter(names))
        if not rows.count(pl.col(target).is_not_null()):
            return rows.with_nulls(
                {new_name: ENTRY_SCHEMA[name] for new_name, name in names.items()}
            )
        details = self.ledger.load_entries(rows.scratch, list(names.values()))
        return rows.join(details.select(names), [target])

    @property
    def may_exist(self) -> pl.Expr:
        """Whether an entry's content or sidecar exists, or the listing is incomplete."""
        return pl.col("_has_content") | pl.col("_has_sidecar") | bool(self.listing.errors)

    def find_ledger_corrections(self, items: Table) -> Table:
        """Return the targets whose ledger entry is incorrect, with the correct `_present`.

        An entry that neither exists nor is in `items` gets null, which deletes it and frees its
        names.
        """
        incorrect_entries = self.entries.filter(
            (pl.col("_present") != pl.col("_has_content")) | ~self.may_exist
        )
        planned_entries = incorrect_entries.with_membership_flag(
            "_planned", items.select({"_entry": "_was_entry"}), ["_entry"]
        )
        corrected_entries = planned_entries.with_columns(
            _now=pl.when(pl.col("_planned") | self.may_exist).then("_has_content")
        )
        changed_entries = corrected_entries.filter(pl.col("_now").ne_missing(pl.col("_present")))
        return changed_entries.select({"target": "target", "_present": "_now"})

    def join_previous_entries(self, inventory: Table, *, reuse_hashes: bool) -> Table:
        """Join `inventory` with its latest entries.

        With `reuse_hashes`, a file with unchanged stat values gets its entry's `content_hash`.
        """
        previous_entries = self.entries.select({"id": "id", **PREVIOUS_COLUMNS})
        table = inventory.join(previous_entries, ["id"])
        if not previous_entries.height:
            return table
        previous_hash = pl.when(HAS_SAME_STAT & reuse_hashes).then("_was_content_hash")
        return table.with_columns(
            pl.col("_was_has_content").alias(DELIVERED),
            content_hash=pl.coalesce("content_hash", previous_hash),
        )
