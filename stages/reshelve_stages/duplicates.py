"""Detection of duplicate documents, by content or by any fields."""

import re
from typing import Annotated, ClassVar, Literal

import polars as pl
from pydantic import Field

from reshelve.errors import ErrorCode
from reshelve.options.base import Globs, StringList
from reshelve.paths import globs
from reshelve.runtime.context import CONTENT_HASH, ERROR, READ_COLUMNS
from reshelve.schema import (
    DOC_TYPE,
    FAILURE,
    MTIME,
)
from reshelve.stage import (
    FINDING,
    GROUP,
    ORPHAN,
    PRIOR_DELIVERY,
    RANK,
    ROW,
    Context,
    Reader,
    Rule,
    WholeSetStage,
)
from reshelve.table import Table, fields
from reshelve.table.table import get_referenced_columns
from reshelve.tasks.read_content import read_head_checksum

_CRITERIA = {
    "content_hash": pl.col("content_hash"),
    "doc_type": DOC_TYPE,
    "source_id": pl.col("id"),
    "uri": pl.col("id"),
    "version_id": pl.col("version_id"),
    "series_id": pl.col("series_id"),
}
_ALIASES = {
    "content_hash": ("hash", "content", "filecontenthash"),
    "doc_type": ("documenttype",),
    "source_id": ("documentsourceid",),
    "uri": ("documenturi",),
    "series_id": ("versionseriesid",),
}
_SORT_KEYS = {
    "oldest": pl.col("modified").to_physical(),
    "newest": -pl.col("modified").to_physical(),
    "shortest_path": pl.col("source_path").str.len_chars(),
    "first": pl.col("source_path"),
}
_HEAD_READER = Reader("head", {"_head": pl.Int64()}, read_head_checksum, run_in_process=True)
#: Below this size, reading a whole file costs little more than reading its start.
_LARGE_FILE_BYTES = 16_000
_MAX_LISTED_PARENTS = 5
_RANKING_COLUMNS = (
    ROW,
    "_key",
    "kind",
    "_role",
    "_preferred",
    "series_id",
    "modified",
    "source_path",
    "id",
)
# A document's role in the previous run. Ranking by role keeps the choice of originals stable.
_ORIGINAL, _EDITED_ORIGINAL, _COPY, _OTHER = range(4)


class Duplicates(Rule, WholeSetStage):
    """Adds isDuplicate, baseParentID, duplicationParentID, duplicationScope, duplicationCriteria.

    Empty files, and documents with no value to compare, duplicate nothing.
    """

    #: What must be equal: content_hash, doc_type, source_id, uri, version_id, series_id, or fields.
    compare: Annotated[StringList, Field(min_length=1)] = ["content_hash"]
    #: Compare within this run, also with what this job has delivered, or with what any job has.
    scope: Literal["run", "job", "enterprise"] = "run"
    #: Which copy is the original: by modified date, by length of path, or by path in order.
    keep: Literal["oldest", "newest", "shortest_path", "first"] = "oldest"
    #: Path patterns, in priority order. A copy that matches one is the original, overriding `keep`.
    prefer: Globs = []

    flag: ClassVar[str | None] = "isDuplicate"
    requires_every_version: ClassVar[bool] = True
    finding_code: ClassVar[str] = ErrorCode.DUPLICATE

    def _resolve_criteria(self, schema: pl.Schema) -> dict[str, pl.Expr]:
        """Return the expression for each name in `compare`, by criterion name."""
        criteria = {}
        for name in self.compare:
            normalized_name = re.sub(r"[ _-]", "", name.lower())
            matches = (
                candidate
                for candidate in _CRITERIA
                if normalized_name in (candidate.replace("_", ""), *_ALIASES.get(candidate, ()))
            )
            if name not in fields.get_field_columns(schema) and (criterion := next(matches, None)):
                criteria[criterion] = _CRITERIA[criterion]
            else:
                criteria[fields.unwrap_field_name(name)] = pl.col(
                    fields.resolve_field(name, schema)
                )
        return criteria

    def needs(self, schema: pl.Schema) -> list[str]:
        compared_columns = get_referenced_columns(*self._resolve_criteria(schema).values())
        return [
            *READ_COLUMNS,
            "kind",
            "series_id",
            "source_path",
            "modified",
            "content_hash",
            *compared_columns,
        ]

    def decide(self, documents: Table, context: Context) -> Table:
        criteria = self._resolve_criteria(documents.schema)
        compared_columns = get_referenced_columns(*criteria.values())
        deliveries = (
            None if self.scope == "run" else context.find_deliveries(self.scope, compared_columns)
        )
        documents = documents.with_nulls({ERROR: FAILURE})
        if "content_hash" in compared_columns:
            documents = _hash_candidates(documents, deliveries, context)
        documents = _add_comparison_keys(documents, criteria)
        for pattern in self.prefer:
            if documents.height and not documents.count(_build_path_predicate(pattern)):
                context.warn(globs.format_unmatched_warning("prefer", pattern))
        has_key = pl.col("_key").is_not_null()
        if (
            "content_hash" not in compared_columns
            and documents.height
            and not documents.count(has_key)
        ):
            context.warn(f"duplicates: no document has a value for {', '.join(criteria)}")
        keyed_documents = documents.filter(has_key)
        if deliveries is not None:
            deliveries = _add_comparison_keys(deliveries, criteria).with_membership_flag(
                "_is_required", keyed_documents, ["_key"]
            )
            deliveries = context.filter_verified_deliveries(
                deliveries.filter(pl.col("_is_required"))
            )
        else:
            keyed_documents = keyed_documents.filter_duplicate_keys(pl.col("_key"))
        state_key = self.model_dump_json(include={"name", "compare", "scope", "keep", "prefer"})
        keyed_documents = _add_previous_roles(
            keyed_documents, context.load_state(state_key)
        ).with_columns(_preferred=self._build_preference_rank())
        extra_tables = [] if deliveries is None else [deliveries]
        groups = keyed_documents.select(_RANKING_COLUMNS).across(
            ["_key"], self._rank_groups, *extra_tables
        )
        results = documents.join(groups, [ROW])
        is_duplicate = pl.col("baseParentID").is_not_null()
        role = (
            pl.when(~is_duplicate)
            .then(_ORIGINAL)
            .when(pl.col(PRIOR_DELIVERY).is_null())
            .then(_COPY)
        )
        state = results.with_columns(_role=role.otherwise(_OTHER).cast(pl.UInt8))
        context.save_state(
            state_key, state.select({"id": "id", "_role": "_role", "_size": "size", "_date": MTIME})
        )
        return results.with_columns(
            isDuplicate=is_duplicate,
            duplicationScope=pl.when(is_duplicate).then(pl.lit(self.scope)),
            duplicationCriteria=pl.when(is_duplicate).then(pl.lit(",".join(criteria))),
        ).select(
            [
                "content_hash",
                ERROR,
                "isDuplicate",
                *groups.schema,
                "duplicationScope",
                "duplicationCriteria",
            ]
        )

    def _build_preference_rank(self) -> pl.Expr:
        """Return the index of the first `prefer` pattern that matches, or else `len(prefer)`."""
        indexes = (
            pl.when(_build_path_predicate(pattern)).then(index)
            for index, pattern in enumerate(self.prefer)
        )
        return pl.coalesce(*indexes, pl.lit(len(self.prefer)))

    def _rank_groups(
        self, partition: pl.DataFrame, deliveries: pl.DataFrame | None = None
    ) -> pl.DataFrame:
        """Return each duplicate group's members in `partition`, with their rank and their
        original.
        """
        is_duplicate = pl.col("_key").is_duplicated()
        if deliveries is not None:
            is_duplicate |= pl.col("_key").is_in(deliveries["_key"].implode())
        path = pl.col("source_path")
        members = partition.filter(is_duplicate).with_columns(
            pl.col(ROW).min().over("_key").alias(GROUP)
        )
        delivered_originals = _find_delivered_originals(members, deliveries)
        members = members.sort(
            GROUP,
            pl.col("kind").is_in(["version", "subfile"]),
            pl.col("_role").clip(upper_bound=_COPY),
            "_preferred",
            # Prefer a document that has versions, since they require its delivery anyway.
            pl.col("series_id").is_null(),
            _SORT_KEYS[self.keep],
            path.str.len_chars(),
            path,
            "id",
            nulls_last=True,
        ).with_columns(pl.int_range(pl.len(), dtype=pl.UInt32).over(GROUP).alias(RANK))
        # Members ranked after `_MAX_LISTED_PARENTS` reuse the result of the last top-ranked member.
        rank, is_top_ranked = pl.col(RANK), members[RANK] <= _MAX_LISTED_PARENTS
        top_members = (
            members.filter(is_top_ranked)
            .with_row_index("_row_index")
            .with_columns(_start=pl.col("_row_index") - rank)
            .join(delivered_originals, on="_key", how="left", maintain_order="left")
        )
        parent_ids = (
            pl.when(rank > offset).then(
                pl.col("id").gather(
                    (pl.col("_start") + offset).clip(upper_bound=pl.col("_row_index"))
                )
            )
            for offset in range(_MAX_LISTED_PARENTS)
        )
        is_copy = pl.when((rank > 0) | pl.col(PRIOR_DELIVERY).is_not_null())
        original = pl.coalesce(
            pl.col(PRIOR_DELIVERY) + ", which was delivered earlier", path.gather("_start")
        )
        results = top_members.select(
            PRIOR_DELIVERY,
            is_copy.then("a duplicate of " + original).alias(FINDING),
            baseParentID=is_copy.then(pl.coalesce("_base", pl.col("id").gather("_start"))),
            duplicationParentID=is_copy.then(
                pl.concat_str("_base", *parent_ids, separator=",", ignore_nulls=True)
            ),
        )
        return members.select(ROW, GROUP, RANK).hstack(results[is_top_ranked.cum_sum() - 1])


def _build_path_predicate(pattern: str) -> pl.Expr:
    """Return whether `source_path` matches the glob `pattern`; with a slash, `id` may match too."""
    matches_relative_path = pl.col("source_path").str.contains(globs.to_regex([pattern]))
    if "/" not in globs.normalize_pattern(pattern):
        return matches_relative_path
    return matches_relative_path | pl.col("id").str.contains(globs.to_regex([pattern], root="^/*"))


def _find_delivered_originals(
    members: pl.DataFrame, deliveries: pl.DataFrame | None
) -> pl.DataFrame:
    """Return, for each key in `members`, the entry of `deliveries` that is its original, if any."""
    if deliveries is None:
        return pl.DataFrame(schema=dict.fromkeys(("_key", "_base", PRIOR_DELIVERY), pl.String))
    role = pl.col("_role")
    group_roles = members.group_by("_key").agg(
        _own=(role == _ORIGINAL).any(), _has_copies=(role == _COPY).any()
    )
    # An original keeps its role. If it is removed from the source, one of its copies replaces it.
    is_eligible = ~pl.col("_own") & ~(pl.col(ORPHAN) & pl.col("_has_copies"))
    eligible_deliveries = (
        deliveries.join(group_roles, on="_key").filter(is_eligible).sort("id", PRIOR_DELIVERY)
    )
    return eligible_deliveries.unique("_key", keep="first").select(
        "_key", PRIOR_DELIVERY, _base="id"
    )


def _add_comparison_keys(table: Table, criteria: dict[str, pl.Expr]) -> Table:
    """Add `_key`, which concatenates the values of `criteria`. It is null for empty files."""
    dtypes = table.schema.to_frame().select(**criteria).schema
    texts = [fields.to_comparison_key(value, dtypes[name]) for name, value in criteria.items()]
    # Length prefixes distinguish ("a,b", "c") from ("a", "b,c").
    prefixed_texts = [pl.format("{}:{}", text.str.len_bytes(), text) for text in texts[:-1]]
    key = pl.concat_str(*prefixed_texts, texts[-1]) if prefixed_texts else texts[0]
    return table.with_columns(_key=pl.when(pl.col("size").ne_missing(0)).then(key))


def _add_previous_roles(table: Table, previous_state: Table | None) -> Table:
    """Add each document's `_role` from `previous_state`, demoted if the document has changed."""
    if previous_state is None:
        return table.with_columns(_role=pl.lit(_OTHER))
    is_modified = pl.col("size").ne_missing(pl.col("_size")) | pl.col(MTIME).ne_missing(
        pl.col("_date")
    )
    role = pl.col("_role").fill_null(_OTHER)
    role_if_modified = pl.when(role == _ORIGINAL).then(_EDITED_ORIGINAL).otherwise(_OTHER)
    return table.join(previous_state, ["id"]).with_columns(
        _role=pl.when(is_modified).then(role_if_modified).otherwise(role)
    )


def _hash_candidates(documents: Table, deliveries: Table | None, context: Context) -> Table:
    """Hash only the files that share a size and, if they are large, a head checksum."""
    is_unhashed = pl.col("content_hash").is_null()
    if documents.height and not documents.count(is_unhashed & (pl.col("size") > 0)):
        return documents
    non_empty_files = documents.filter(pl.col("size") > 0, [*READ_COLUMNS, "content_hash"])
    if deliveries is None:
        non_empty_files = non_empty_files.with_columns(_delivered=pl.lit(False))
    else:
        non_empty_files = non_empty_files.with_membership_flag("_delivered", deliveries, ["size"])

    def filter_candidates(table: Table, keys: list[str]) -> Table:
        has_collision = (pl.len() > 1) | pl.col("_delivered").any()
        return table.across(
            ["size"],
            lambda partition: partition.filter((has_collision & is_unhashed.any()).over(keys)),
        )

    candidates = filter_candidates(non_empty_files, ["size"])
    large_files = candidates.filter((pl.col("size") > _LARGE_FILE_BYTES) & ~pl.col("_delivered"))
    if large_files.height:
        head_checksums = context.read_documents(large_files, _HEAD_READER, "sample")
        candidates = candidates.join(head_checksums, [ROW])
        documents = documents.update_from(
            head_checksums.filter(pl.col(ERROR).is_not_null(), [ROW, ERROR]), [ROW]
        )
        candidates = filter_candidates(
            candidates.filter(pl.col(ERROR).is_null()), ["size", "_head"]
        )
    return documents.update_from(
        context.read_documents(candidates.filter(is_unhashed), CONTENT_HASH, "hash"), [ROW]
    )
