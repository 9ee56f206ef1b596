"""The stage that tags drafts of one text, and the same text in several formats."""

from dataclasses import replace
from typing import Annotated

import polars as pl
from pydantic import Field

from reshelve.runtime.context import READ_COLUMNS
from reshelve.schema import FILE
from reshelve.stage import ROW, Context, Reader, WholeSetStage
from reshelve.stage_support.parser_options import PARSE_COST, ParsingStage, build_cache_key
from reshelve.table import Table, text_columns
from reshelve_stages import extract_text, subfiles
from reshelve_stages.near_duplicates import clustering, minhash

FLAG, GROUP, SIMILARITY = "isNearDuplicate", "nearDuplicateGroup", "nearDuplicateSimilarity"
_IS_COMPLETE, _SIGNATURE, _DIGEST = "_whole", "signature", "_digest"
_RESULT_SCHEMA = {_IS_COMPLETE: pl.Boolean(), _SIGNATURE: pl.Binary(), _DIGEST: pl.Int64()}
_CACHE_KEY = f"minhash {minhash.VERSION}"


class NearDuplicates(ParsingStage, WholeSetStage):
    """Adds isNearDuplicate, nearDuplicateGroup and nearDuplicateSimilarity. It only tags.

    The newest document of a group is its leader: the group has its id, and the others are flagged.
    """

    #: The minimum Jaccard similarity of a document and its leader, over three-word shingles.
    threshold: Annotated[float, Field(ge=0.5, le=1)] = 0.8

    def needs(self, schema: pl.Schema) -> list[str]:
        optional_columns = (
            extract_text.STATUS,
            subfiles.CHILD_COUNT,
            *text_columns.get_text_columns(schema),
        )
        return [
            *READ_COLUMNS,
            "kind",
            "modified",
            "content_hash",
            *(name for name in optional_columns if name in schema),
        ]

    def decide(self, documents: Table, context: Context) -> Table:
        # Earlier versions are excluded: they are always drafts, and share their document's outcome.
        documents = documents.filter(pl.col("kind") != "version")
        signatures = self._compute_signatures(documents, context)
        results = documents.select([ROW, "id", "modified"]).join(signatures, [ROW])
        if incomplete_count := results.count(pl.col(_IS_COMPLETE).ne_missing(True)):
            message_prefix = (
                "documents not compared for near-duplicates, as text extraction was incomplete"
            )
            context.warn(f"{message_prefix}: {incomplete_count:,}", message_prefix)
        results = results.drop(_SIGNATURE).join(
            self._cluster_signatures(results, context), [_DIGEST]
        )
        is_follower = pl.col(GROUP) != pl.col("id")
        when_grouped = pl.when("_has_members")
        return (
            results.with_membership_flag(
                "_has_members", results.filter(is_follower, [GROUP]), [GROUP]
            )
            .with_columns(
                pl.when(_IS_COMPLETE).then(is_follower.fill_null(False)).alias(FLAG),
                when_grouped.then(GROUP),
                when_grouped.then(pl.col("similarity").round(2)).alias(SIMILARITY),
            )
            .select([ROW, "content_hash", FLAG, GROUP, SIMILARITY])
        )

    def _compute_signatures(self, documents: Table, context: Context) -> Table:
        """Return `ROW`, `content_hash` and `_RESULT_SCHEMA`, using stored text where it exists."""
        schema = pl.Schema({ROW: pl.UInt32(), "content_hash": pl.String(), **_RESULT_SCHEMA})
        results = Table.of([schema.to_frame()], context.scratch)
        if (column := context.text_column or "") in documents.schema and not context.texts_inline:
            status = pl.col(extract_text.STATUS)
            results = results.append(
                _hash_stored_texts(documents.filter(status.is_not_null()), column, context)
            )
            documents = documents.filter(status.is_null())
        for is_expanded in (False, True):
            extraction_options = replace(
                self.build_extraction_options(context), member_text=not is_expanded
            )
            hasher = minhash.DocumentHasher(extraction_options, self.build_resource_limits(context))
            reader = Reader(
                build_cache_key(_CACHE_KEY, extraction_options),
                _RESULT_SCHEMA,
                hasher,
                relative_cost=PARSE_COST,
            )
            selected_documents = documents.filter(
                extract_text.has_subfile_rows(documents.schema) == is_expanded
            )
            results = results.append(
                context.read_distinct_contents(selected_documents, reader, "compare texts")
            )
        return results.select(schema)

    def _cluster_signatures(self, results: Table, context: Context) -> Table:
        """Return the leader's id and the similarity for each distinct signature in `results`."""
        signatures = results.filter(
            pl.col(_DIGEST).is_not_null(), [_DIGEST, "modified", "id", _SIGNATURE]
        )
        distinct_signatures = signatures.across([_DIGEST], _select_newest_per_digest)
        order = distinct_signatures.collect(["modified", _DIGEST])
        order = order.sort(order.columns, descending=True, nulls_last=True).select(_DIGEST)
        if order.height:
            ranked_signatures = distinct_signatures.join(order.with_row_index("rank"), [_DIGEST])
            frames = ranked_signatures.iter_frames(["rank", _SIGNATURE])
            assignments = clustering.assign_leaders(
                frames, order.height, self.threshold, context.spill_directory
            )
            order = order.with_columns(
                assignments["similarity"], _leader=order[_DIGEST][assignments["leader"]]
            )
        else:
            order = order.with_columns(similarity=1.0, _leader=_DIGEST)
        leader_ids = distinct_signatures.select({"_leader": _DIGEST, GROUP: "id"})
        return Table.of([order], context.scratch).join(leader_ids, ["_leader"])


def _select_newest_per_digest(partition: pl.DataFrame) -> pl.DataFrame:
    newest_first = partition.sort("modified", "id", descending=[True, False], nulls_last=True)
    return newest_first.unique(_DIGEST, keep="first")


def _hash_stored_texts(documents: Table, column: str, context: Context) -> Table:
    """Compute one signature per distinct text in `column`, reading its file as content."""
    file, size = (
        text_columns.get_text_file(pl.col(column)),
        text_columns.get_text_size(pl.col(column)),
    )
    status = pl.col(extract_text.STATUS)
    stored_texts = documents.filter((status == "complete") & file.is_not_null())
    stored_texts = stored_texts.with_columns(file.alias(FILE), content_hash=file, size=size)
    reader = Reader(
        _CACHE_KEY,
        _RESULT_SCHEMA,
        minhash.hash_stored_text,
        run_in_process=True,
        relative_cost=PARSE_COST // 5,
    )
    results = context.read_distinct_contents(stored_texts, reader, "compare texts").select(
        [ROW, *_RESULT_SCHEMA]
    )
    results_with_status = documents.select([ROW, extract_text.STATUS]).join(results, [ROW])
    return results_with_status.with_columns(pl.col(_IS_COMPLETE) | (status == "empty")).drop(
        extract_text.STATUS
    )
