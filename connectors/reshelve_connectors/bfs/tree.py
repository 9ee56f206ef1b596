"""Builds the items of a BFS tree: pairs files with their sidecars, and groups versions."""

import polars as pl

from reshelve.connector import BATCH_NAME_PREFIX
from reshelve.errors import ErrorCode, Refused
from reshelve.runtime.context import ERROR, READ_COLUMNS, Context, Reader
from reshelve.schema import (
    EMPTY,
    FILE,
    IS_DIRECTORY,
    IS_DIRECTORY_VERSION,
    IS_LATEST,
    IS_MAJOR,
    IS_UNDECIDED,
    LABEL,
    METADATA,
    MODE,
    NTH,
    OUTCOME_COLUMNS,
    ROW,
    SERIES,
    VERSIONS,
    build_failure,
    build_full_path,
    get_message,
    set_outcome,
)
from reshelve.table import Table
from reshelve.table.fields import get_column_name
from reshelve_connectors.bfs.profiles import SIDECAR_SUFFIXES, VERSION_SUFFIX, XML_SUFFIX
from reshelve_connectors.bfs.sidecar_reader import ENTRY_DELIMITER, SidecarReader

#: An item's name on disk, without the suffix of a version.
BASE_NAME = "_base"
#: The sidecar's `source_path`, the results of `SidecarReader`, and its read error.
SIDECAR_PATH, KEYS, VALUES, QUIRKS, SIDECAR_ERROR = (
    "_sidecar_path",
    "_keys",
    "_values",
    "_quirks",
    "_unreadable",
)
#: Matches the location of a batch written by reshelve, relative to the root.
BATCH_PATTERN = rf"(?:run-[0-9]+/)?{BATCH_NAME_PREFIX}[0-9]{{5,7}}"
MAX_KEYS = 2_000

_READER_SCHEMA = {KEYS: pl.String(), VALUES: pl.String(), QUIRKS: pl.Int8(), METADATA: pl.Int64()}
_DIRECTORY_NAMES_STATE = "bfs folder names"
_DIRECTORY_TYPES = ("cm:folder", "cm:systemfolder", "folder")
_IS_XML = pl.col("_form") == XML_SUFFIX


def build_items(
    entries: Table, context: Context, lowercase_keys: bool, max_sidecar_bytes: int
) -> Table:
    """Return a row per content file, directory, link and sidecar without content in `entries`."""
    entries = _classify_entries(entries.with_row_index(ROW))
    candidates = entries.filter(pl.col("_form").is_not_null())
    candidates = _read_sidecars(candidates, context, lowercase_keys, max_sidecar_bytes)
    other_entries = entries.filter(pl.col("_form").is_null())
    sidecars, documents = _partition_sidecars(candidates, other_entries)
    other_entries = other_entries.append(documents.select(other_entries.schema))

    sidecar_columns = {name: name for name in (*_READER_SCHEMA, SIDECAR_ERROR)} | {
        SIDECAR_PATH: "source_path"
    }
    pairing_columns = {"id": "_described_path", "_content_label": LABEL, "_content_mode": MODE}
    paired_entries = other_entries.join(sidecars.select(sidecar_columns | pairing_columns), ["id"])
    # `plan.v2.metadata.properties.xml` implies that `plan.v2` is a name, not a version of `plan`.
    is_name = pl.col(SIDECAR_PATH).is_not_null() & pl.col("_content_label").is_null()
    paired_entries = _clear_version_label(paired_entries, is_name).with_columns(
        pl.col(MODE) & (pl.col("_content_mode") | 0o711).fill_null(0o777).cast(pl.UInt16)
    )
    if paired_entries.count(pl.col(SIDECAR_PATH).is_not_null()) < sidecars.height:
        paired_entries = paired_entries.append(
            _build_metadata_only_items(
                sidecars.anti_join(
                    other_entries.select({"_described_path": "id"}), ["_described_path"]
                )
            )
        )
    items = _group_versions(
        paired_entries.drop(
            "_content_label", "_content_mode", "_form", "_described_path"
        ).with_row_index(ROW)
    )
    reason = pl.format(
        "its sidecar {} cannot be read: {}",
        _get_base_name(pl.col(SIDECAR_PATH)),
        get_message(pl.col(SIDECAR_ERROR)),
    )
    # A link is normally skipped, but in a version series it must fail the series.
    is_invalid_version = pl.col(SERIES).is_not_null() & pl.col("kind").is_in(["link", "other"])
    outcome = pl.when(is_invalid_version).then(pl.lit("failed")).otherwise("outcome")
    return (
        items.with_columns(outcome=outcome)
        .with_columns(*set_outcome("failed", "crawl", reason, ErrorCode.INVALID_SIDECAR))
        .drop(ROW)
    )


def _get_base_name(path: pl.Expr) -> pl.Expr:
    return path.str.extract(r"[^/]*$", 0)


def _classify_entries(entries: Table) -> Table:
    """Add each entry's base name, version label and sidecar suffix (`_form`)."""
    name = pl.col("name")
    version_suffix = pl.when(~IS_DIRECTORY).then(name.str.extract(VERSION_SUFFIX + "$", 0))
    entries = entries.with_columns(
        _version_suffix=pl.when(version_suffix != name).then(version_suffix).otherwise(pl.lit(""))
    )
    stem = name.str.strip_suffix(pl.col("_version_suffix"))
    entries = entries.with_columns(stem.alias(BASE_NAME))
    stem = pl.col(BASE_NAME)
    sidecar_suffixes = (
        pl.when(~IS_DIRECTORY & stem.str.ends_with(suffix) & (stem != suffix)).then(pl.lit(suffix))
        for suffix in SIDECAR_SUFFIXES
    )
    label = pl.when(pl.col("_version_suffix") != "").then(pl.col("_version_suffix").str.slice(2))
    return entries.with_columns(label.alias(LABEL), _form=pl.coalesce(sidecar_suffixes)).drop(
        "_version_suffix"
    )


def _build_version_suffix() -> pl.Expr:
    return (".v" + pl.col(LABEL)).fill_null("")


def _get_described_path(column: str) -> pl.Expr:
    """Return the path of the item that the sidecar path in `column` describes."""
    return (
        pl.col(column).str.strip_suffix(pl.col("_form") + _build_version_suffix())
        + _build_version_suffix()
    )


def _clear_version_label(items: Table, condition: pl.Expr) -> Table:
    """Treat the version suffix as part of the name, in the `items` that match `condition`."""
    return items.with_columns(
        pl.when(condition).then("name").otherwise(BASE_NAME).alias(BASE_NAME),
        pl.when(~condition).then(LABEL).alias(LABEL),
    )


def _read_sidecars(
    candidates: Table, context: Context, lowercase_keys: bool, max_sidecar_bytes: int
) -> Table:
    cache_key = f"sidecar 1 {lowercase_keys}"
    reader = Reader(
        cache_key, _READER_SCHEMA, SidecarReader(lowercase_keys), ["_is_xml"], run_in_process=True
    )
    is_too_large = pl.col("size") > max_sidecar_bytes
    candidates = candidates.with_columns(_is_xml=_IS_XML, _described_path=_get_described_path("id"))
    readable_sidecars = candidates.filter(IS_UNDECIDED & ~is_too_large, [*READ_COLUMNS, "_is_xml"])
    size_message = f"the file is larger than {max_sidecar_bytes:,} bytes; increase largest_sidecar"
    error = pl.coalesce(
        build_failure(pl.col("reason_code"), pl.col("reason")),
        build_failure(ErrorCode.SIZE_LIMIT, pl.when(is_too_large).then(pl.lit(size_message))),
        ERROR,
    )
    results = candidates.join(
        context.read_documents(readable_sidecars, reader, "read sidecars"), [ROW]
    )
    return results.with_columns(error.alias(SIDECAR_ERROR)).drop(ERROR, "_is_xml")


def _partition_sidecars(candidates: Table, other_entries: Table) -> tuple[Table, Table]:
    """Split `candidates` into sidecars, one per item, and documents with a sidecar suffix."""
    is_ambiguous = ~_IS_XML | pl.col("_described_path").str.contains(VERSION_SUFFIX + "$")
    if not candidates.count(is_ambiguous):
        return candidates, candidates.filter(pl.lit(False))
    candidates = candidates.with_membership_flag(
        "_described", candidates.select({"id": "_described_path"}), ["id"]
    )
    candidates = candidates.with_membership_flag(
        "_has_sibling", other_entries.select({"_described_path": "id"}), ["_described_path"]
    )
    has_bfs_keys = (
        pl.col(KEYS)
        .str.contains(f"[:.]|(?:^|{ENTRY_DELIMITER})type(?:{ENTRY_DELIMITER}|$)")
        .fill_null(False)
    )
    is_sidecar = _IS_XML | (~pl.col("_described") & (pl.col("_has_sibling") | has_bfs_keys))

    def rank_sidecars(partition: pl.DataFrame) -> pl.DataFrame:
        order = pl.col("_form").replace_strict(
            {suffix: rank for rank, suffix in enumerate(SIDECAR_SUFFIXES)}
        )
        sorted_sidecars = partition.sort(order, pl.col(LABEL).is_null())
        return sorted_sidecars.select(ROW, _first=pl.col("_described_path").is_first_distinct())

    ranks = candidates.filter(is_sidecar, [ROW, "_described_path", "_form", LABEL]).across(
        ["_described_path"], rank_sidecars
    )
    candidates = candidates.join(ranks, [ROW]).drop("_described", "_has_sibling")
    is_first = pl.col("_first").fill_null(False)
    # An XML sidecar that is outranked by another becomes a metadata-only item with its own ID.
    sidecars = candidates.filter(is_first | _IS_XML).with_columns(
        _described_path=pl.when(is_first)
        .then("_described_path")
        .otherwise(pl.col("_described_path") + "//")
    )
    return sidecars.drop("_first"), candidates.filter(~is_first & ~_IS_XML)


def _build_metadata_only_items(sidecars: Table) -> Table:
    """Return a metadata-only item per sidecar, with its stat values but no file dates."""
    sidecars_with_lists = sidecars.with_columns(
        _key_list=pl.col(KEYS).str.split(ENTRY_DELIMITER),
        _value_list=pl.col(VALUES).str.split(ENTRY_DELIMITER),
    )
    type_index = pl.col("_key_list").list.eval((pl.element() == "type").arg_true()).list.first()
    is_directory = (
        pl.col("_value_list").list.get(type_index).is_in(_DIRECTORY_TYPES) & pl.col(LABEL).is_null()
    ).fill_null(False)
    null_columns = ("size", "created", "modified", FILE, *OUTCOME_COLUMNS)
    return sidecars_with_lists.with_columns(
        *(pl.lit(None, sidecars.schema[name]).alias(name) for name in null_columns),
        pl.col("source_path").alias(SIDECAR_PATH),
        pl.col(BASE_NAME).str.strip_suffix(pl.col("_form")),
        is_directory.alias(EMPTY),
        pl.when(is_directory & (pl.col(MODE) & 0o4 != 0))
        .then(pl.col(MODE) | 0o111)
        .otherwise(MODE)
        .alias(MODE),
        id=pl.col("_described_path"),
        source_path=_get_described_path("source_path"),
        name=_get_described_path("name"),
        kind=pl.when(is_directory).then(pl.lit("folder")).otherwise(pl.lit("file")),
    ).drop("_key_list", "_value_list")


def build_label_sort_keys() -> list[pl.Expr]:
    """Return keys that sort labels as decimals of any length; equal decimals compare equal."""
    parts = pl.col(LABEL).str.splitn(".", 2).struct
    integer_part = parts[0].str.strip_chars_start("0")
    fraction = parts[1].fill_null("").str.strip_chars_end("0")
    return [
        integer_part.str.len_bytes().alias("_digits"),
        integer_part.alias("_integer_part"),
        fraction.alias("_part"),
    ]


def _group_versions(items: Table) -> Table:
    """Group `items` into version series. The latest gets the unsuffixed ID, even with no such
    file.
    """
    has_label, head_id = (
        pl.col(LABEL).is_not_null(),
        pl.col("id").str.strip_suffix(_build_version_suffix()),
    )
    items = items.with_columns(_head=head_id)
    if items.count(has_label):
        # A directory's earlier versions are metadata only.
        directories = items.filter(IS_DIRECTORY, ["_head"])
        items = items.with_membership_flag(IS_DIRECTORY_VERSION, directories, ["_head"])
        is_false_version = pl.col(IS_DIRECTORY_VERSION) & has_label & pl.col(FILE).is_not_null()
        items = _clear_version_label(items, is_false_version).with_columns(_head=head_id)
    members = items.with_membership_flag(
        "_is_matched", items.filter(has_label, ["_head"]), ["_head"]
    )

    def number_versions(partition: pl.DataFrame) -> pl.DataFrame:
        ordinal, version_count = pl.int_range(1, pl.len() + 1).over("_head"), pl.len().over("_head")
        is_earlier = (ordinal < version_count) & (pl.col("kind") == "file")
        return partition.sort(*build_label_sort_keys(), LABEL, nulls_last=True).select(
            ROW,
            pl.col("_head").alias(SERIES),
            ordinal.alias(NTH),
            version_count.cast(pl.Int64).alias(VERSIONS),
            (IS_DIRECTORY.any().over("_head") & ~IS_DIRECTORY).alias(IS_DIRECTORY_VERSION),
            id=pl.when(ordinal == version_count).then("_head").otherwise("id"),
            kind=pl.when(is_earlier).then(pl.lit("version")).otherwise("kind"),
        )

    series = members.filter(pl.col("_is_matched"), [ROW, "id", "kind", "_head", LABEL]).across(
        ["_head"], number_versions
    )
    return (
        items.drop("_head", IS_DIRECTORY_VERSION)
        .update_from(series, [ROW])
        .with_columns(
            pl.col(VERSIONS).fill_null(1),
            pl.col(IS_DIRECTORY_VERSION).fill_null(False),
            (pl.col("kind") != "version").alias(IS_LATEST),
            (~pl.col(LABEL).str.contains(r"\.0*[1-9]")).fill_null(True).alias(IS_MAJOR),
            version_id=pl.col(LABEL),
            series_id=pl.col(SERIES),
        )
    )


def collect_keys(items: Table) -> list[str]:
    """Return the sorted distinct sidecar keys of `items`; raise `Refused` above `MAX_KEYS`."""
    distinct_keys = pl.col(KEYS).unique().str.split(ENTRY_DELIMITER).explode().drop_nulls().unique()
    keys = sorted(
        {
            key
            for frame in items.iter_frames([KEYS])
            for key in frame.select(distinct_keys).to_series()
        }
    )
    if len(keys) > MAX_KEYS:
        raise Refused(
            f"source: the sidecars have {len(keys):,} distinct keys, and the limit is "
            f"{MAX_KEYS:,}; split the source directories among several jobs"
        )
    return keys


def add_field_columns(items: Table, keys: list[str]) -> Table:
    """Return `items` with a string column for each of `keys`."""

    def pivot_entries(frame: pl.DataFrame) -> pl.DataFrame:
        entries = frame.with_row_index().drop_nulls(KEYS)
        entries = entries.with_columns(pl.col(KEYS, VALUES).str.split(ENTRY_DELIMITER)).explode(
            KEYS, VALUES
        )
        null_column = pl.repeat(None, frame.height, dtype=pl.String, eager=True)
        entries_by_key = entries.partition_by(KEYS, as_dict=True, include_key=False)
        return pl.DataFrame(
            {
                get_column_name(key): null_column
                if (partition := entries_by_key.get((key,))) is None
                else partition[VALUES]
                if partition.height == frame.height
                else null_column.clone().scatter(partition["index"], partition[VALUES])
                for key in keys
            }
        )

    return items.update(pivot_entries, [KEYS, VALUES]).drop(KEYS, VALUES)


def apply_repository_names(items: Table, is_batch: pl.Expr, context: Context) -> Table:
    """Set `name` and `path` to their repository values: from `cm:name`, and without batches."""
    sidecar_name = pl.col("cm:name") if "cm:name" in items.schema else pl.lit(None, pl.String)
    items = items.with_columns(
        _disk_path=pl.when(IS_DIRECTORY).then(build_full_path()),
        name=pl.when(sidecar_name != "").then(sidecar_name),
    )
    if saved_names := context.load_state(_DIRECTORY_NAMES_STATE):
        # A directory whose sidecar became unreadable keeps its last name, so its contents do not
        # move.
        saved_name = pl.when(pl.col(SIDECAR_ERROR).is_not_null()).then("_last")
        items = (
            items.join(saved_names, ["id"])
            .with_columns(pl.coalesce("name", saved_name))
            .drop("_last")
        )
    renamed_directories = items.filter(
        IS_DIRECTORY & (pl.col("name") != pl.col(BASE_NAME)), ["id", "name"]
    )
    context.save_state(
        _DIRECTORY_NAMES_STATE, renamed_directories.select({"id": "id", "_last": "name"})
    )
    latest_versions = items.filter(
        pl.col(SERIES).is_not_null() & pl.col(IS_LATEST), [SERIES, "name"]
    )
    items = items.join(latest_versions.select({SERIES: SERIES, "_newest": "name"}), [SERIES])
    items = items.with_columns(name=pl.coalesce("name", "_newest", BASE_NAME), _is_batch=is_batch)
    directories = items.filter(
        IS_DIRECTORY, ["_disk_path", "path", "name", BASE_NAME, "_is_batch"]
    ).collect()
    if directories.filter(pl.col("_is_batch") | (pl.col("name") != pl.col(BASE_NAME))).height:
        segment = "/" + pl.col("name").str.replace_all("/", "_", literal=True)
        repository_path = pl.col("_repository_path") + pl.when("_is_batch").then(
            pl.lit("")
        ).otherwise(segment)
        # In a source with several roots, their parent directories have no rows.
        level = directories.join(directories, left_on="path", right_on="_disk_path", how="anti")
        level = level.select("path", _repository_path=pl.col("path").str.strip_suffix("/")).unique()
        levels = [level]
        while level.height:
            level = directories.join(level, on="path").select(
                path="_disk_path", _repository_path=repository_path
            )
            levels.append(level)
        paths = pl.concat(levels).select(
            "path", _repository_path="/" + pl.col("_repository_path").str.slice(1)
        )
        items = items.join(paths, ["path"]).with_columns(
            path=pl.coalesce("_repository_path", "path")
        )
    reason = pl.when("_is_batch").then(pl.lit("batch directory; contents are merged into the tree"))
    items = items.with_columns(*set_outcome("skipped", "crawl", reason, ErrorCode.BATCH_DIRECTORY))
    return items.drop("_disk_path", "_newest", "_is_batch", "_repository_path")
