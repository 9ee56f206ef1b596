"""Computes each document's terms: its own, and those of documents that share its content."""

from collections.abc import Iterable
from functools import lru_cache

import polars as pl

from reshelve.errors import DocumentError
from reshelve.redaction import term_lists
from reshelve.redaction.terms import Term
from reshelve.runtime.context import Context
from reshelve.schema import IS_SUBFILE, ROW, SERIES, SUBFILE_SEPARATOR
from reshelve.storage import text_store
from reshelve.table import Table, fields, text_columns

#: The stored list of all terms to redact from a document; null if its own list is not valid.
TERM_LIST = "_list"
#: Whether the document's own list has any terms, and whether `TERM_LIST` has.
HAS_OWN_TERMS, HAS_TERMS = "_has_own_terms", "_has_terms"
#: The reason why the document's own list is invalid.
TERM_LIST_ERROR = "_term_list_error"
#: Whether a member of the container has no term list.
HAS_MEMBER_WITHOUT_LIST = "_has_member_without_list"
_OWN_LIST_SCHEMA = pl.Schema(
    {TERM_LIST: pl.String(), HAS_OWN_TERMS: pl.Boolean(), TERM_LIST_ERROR: pl.String()}
)


def add_own_term_lists(table: Table, column: str, context: Context) -> Table:
    """Add `TERM_LIST`, `HAS_OWN_TERMS` and `TERM_LIST_ERROR`, from the field in `column`."""
    dtype = table.schema[column]
    is_stored = dtype == text_columns.TEXT
    value = (
        text_columns.get_text_file(pl.col(column))
        if is_stored
        else fields.cast_to_text(pl.col(column), dtype)
    )
    if isinstance(dtype, pl.List):
        # A source that splits values at commas has split the JSON too.
        value = value.list.join(",")

    @lru_cache(1_000)
    def read_term_list(field_value: str | None) -> tuple[str | None, bool | None, str | None]:
        if not field_value or field_value.isspace():
            return None, None, None
        try:
            if is_stored:
                return field_value, term_lists.has_terms(field_value), None
            terms = term_lists.parse_terms(field_value)
        except DocumentError as error:
            return None, None, str(error)
        return store_terms(terms, context), bool(terms), None

    def read_batch(frame: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame(
            list(map(read_term_list, frame.select(value).to_series())),
            _OWN_LIST_SCHEMA,
            orient="row",
        )

    return table.update(read_batch, [column])


def store_terms(terms: Iterable[Term], context: Context) -> str:
    return text_store.store_text(
        term_lists.serialize_terms(terms), context.text_directory, context.spill_directory
    )[0]


def propagate_terms(table: Table, context: Context) -> Table:
    """Extend `TERM_LIST`, and add `HAS_TERMS` and `HAS_MEMBER_WITHOUT_LIST`.

    Documents with equal content, and the versions of a series, share their terms. A container gets
    the terms of its members, and each member gets its containers' own terms.
    """
    rows = table.with_nulls({SERIES: pl.String()}).with_columns(
        _content=pl.when(pl.col("size") > 0).then("content_hash"), _own=pl.col(TERM_LIST)
    )
    rows = rows.select([ROW, "id", "kind", "size", SERIES, "_content", "_own", TERM_LIST])

    def extend_lists(rows: Table, key: str, source_rows: Table) -> Table:
        """Merge the `TERM_LIST` of `source_rows` into the `rows` that have the same `key`."""
        source_rows = source_rows.filter(
            pl.col(key).is_not_null() & pl.col(TERM_LIST).is_not_null(), [key, TERM_LIST]
        )
        lists_by_key = source_rows.across(
            [key],
            lambda partition: (
                partition.group_by(key)
                .agg(pl.col(TERM_LIST).unique())
                .select(key, _merge_lists(pl.col(TERM_LIST), context).alias("_additional_terms"))
            ),
        )
        combined_lists = (
            pl.concat_list(TERM_LIST, "_additional_terms").list.drop_nulls().list.unique()
        )
        return (
            rows.join(lists_by_key, [key])
            .with_columns(_merge_lists(combined_lists, context).alias(TERM_LIST))
            .drop("_additional_terms")
        )

    rows = extend_lists(rows, "_content", rows)
    memberships = Table.of(
        map(_expand_containers, rows.filter(IS_SUBFILE).iter_frames()), context.scratch
    )
    members_without_list = memberships.filter(
        pl.col(TERM_LIST).is_null() & pl.col("size").ne_missing(0)
    )
    rows = rows.with_membership_flag(
        HAS_MEMBER_WITHOUT_LIST, members_without_list.select({"id": "_container"}), ["id"]
    )
    if memberships.height:
        rows = extend_lists(
            rows, "id", memberships.select({"id": "_container", TERM_LIST: TERM_LIST})
        )
        rows = extend_lists(rows, "_content", rows)
        container_lists = rows.select({"_container": "id", TERM_LIST: "_own"})
        rows = extend_lists(
            rows,
            "id",
            memberships.select(["id", "_container"]).join(container_lists, ["_container"]),
        )
    rows = extend_lists(rows, SERIES, rows)
    effective_list = pl.when(pl.col("_own").is_not_null()).then(TERM_LIST)
    has_terms = effective_list.map_batches(
        lambda files: pl.Series(
            [list_file and term_lists.has_terms(list_file) for list_file in files], dtype=pl.Boolean
        ),
        pl.Boolean,
    )
    rows = rows.with_columns(effective_list.alias(TERM_LIST), has_terms.alias(HAS_TERMS))
    return table.join(rows.select([ROW, TERM_LIST, HAS_TERMS, HAS_MEMBER_WITHOUT_LIST]), [ROW])


def _expand_containers(members: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each of `members` and each `_container` of it, at any depth."""
    segments = pl.col("id").str.split(SUBFILE_SEPARATOR)
    return (
        members.with_columns(_depth=pl.int_ranges(1, segments.list.len()))
        .explode("_depth")
        .select(
            "id",
            "size",
            TERM_LIST,
            _container=segments.list.head(pl.col("_depth")).list.join(SUBFILE_SEPARATOR),
        )
    )


def _merge_lists(files: pl.Expr, context: Context) -> pl.Expr:
    """Merge each list of stored term lists in `files` into one. Shared parts stay separate."""

    load_terms = lru_cache(16)(lambda file: frozenset(term_lists.load_terms(file)))

    @lru_cache(1_000)
    def merge_files(*list_names: str) -> str:
        parts = [text_store.split_part_names(name) for name in list_names]
        term_sets = {file: load_terms(file) for file, _ in parts}
        # A container's list often already includes the terms of its thousands of members.
        largest_file = max(term_sets, key=lambda file: len(term_sets[file]))
        extra_terms = [
            term
            for file in term_sets
            if file != largest_file
            for term in term_sets[file] - term_sets[largest_file]
        ]
        merged_file = (
            store_terms([*term_sets[largest_file], *extra_terms], context)
            if extra_terms
            else largest_file
        )
        return text_store.join_part_names(
            merged_file, (file for _, shared_parts in parts for file in shared_parts)
        )

    def merge_batch(column: pl.Series) -> pl.Series:
        multiple_indexes = (column.list.len() > 1).arg_true()
        merged_files = [
            merge_files(*list_names)
            for list_names in column.gather(multiple_indexes).list.sort().to_list()
        ]
        return column.list.first().scatter(
            multiple_indexes, pl.Series(merged_files, dtype=pl.String)
        )

    return files.map_batches(merge_batch, pl.String)
