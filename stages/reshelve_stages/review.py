"""The stage that applies the decisions in the workbooks of `reshelve review`."""

import os
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar

import polars as pl
from pydantic import BeforeValidator, Field

from reshelve.errors import ErrorCode, Refused
from reshelve.options import LocalPath
from reshelve.options.base import ensure_list
from reshelve.paths.media_types import get_media_type
from reshelve.reviews import decisions, workbook_reader
from reshelve.reviews.snapshot import CHANGE_DETECTION_COLUMNS, Snapshot, get_directory_key
from reshelve.runtime.context import CONTENT_HASH, READ_COLUMNS
from reshelve.schema import UNWRITTEN
from reshelve.stage import FINDING, ROW, Action, Context, Rule, WholeSetStage
from reshelve.storage.spelling import encode_path
from reshelve.table import Table

DECISION, FILES = "reviewDecision", "reviewFile"
_OUTPUT_SCHEMA = {DECISION: pl.String(), FILES: pl.List(pl.String), FINDING: pl.String()}
_EXTENSION_PATTERN = r"(?s)^.+(\.[0-9]?[A-Za-z][A-Za-z0-9]{0,5})$"


class Review(Rule, WholeSetStage):
    """Skips, renames and moves documents as people decided. Adds reviewDecision and reviewFile.

    A skip lapses for a document that is new, or has changed, since the workbook was made.
    """

    #: A workbook from `reshelve review`, as xlsx, ods or CSV; a directory of them; or a list.
    file: Annotated[
        list[LocalPath],
        Field(min_length=1),
        BeforeValidator(ensure_list, json_schema_input_type=str | list[str]),
    ]
    #: The history in which the workbooks were made, if it is not this job's.
    history: LocalPath | None = None
    #: What happens to a document that people chose to skip.
    action: Action = "skip"

    allows_partial_result: ClassVar[bool] = True
    finding_code: ClassVar[str] = ErrorCode.REVIEW_SKIPPED

    @cached_property
    def _rows(self) -> pl.DataFrame:
        return workbook_reader.read_completed_rows(self.file)

    def needs(self, schema: pl.Schema) -> list[str]:
        if UNWRITTEN in schema:
            raise Refused(
                "the sub-files of a skipped document would be delivered; "
                "move review before subfiles"
            )
        return [*READ_COLUMNS, "kind", "source_path", "path", "name", *CHANGE_DETECTION_COLUMNS]

    def decide(self, documents: Table, context: Context) -> Table:
        rows, documents = self._rows, documents.filter(pl.col("kind") == "file")
        if not documents.height or not rows.height:
            if documents.height:
                context.warn("review: the workbooks contain no decisions")
            return documents.select([ROW]).filter(pl.lit(False)).with_nulls(_OUTPUT_SCHEMA)
        history_directory = self.history or _get_history_directory(context)
        resolved_decisions = decisions.resolve_decisions(rows, history_directory, context)
        matched_documents = _match_decisions(documents, resolved_decisions)
        _warn_if_unmatched(rows, matched_documents, context)
        valid_skips = _find_valid_skips(
            matched_documents, resolved_decisions, history_directory, context
        )
        matched_documents = matched_documents.with_membership_flag(
            "_has_valid_skip", valid_skips, [ROW]
        )
        is_lapsed = (pl.col("decision") == "skip") & ~pl.col("_has_valid_skip")
        if lapsed_count := matched_documents.count(is_lapsed):
            message_prefix = (
                "review: documents that are new or changed since their review, and not skipped"
            )
            context.warn(
                f"{message_prefix}: {lapsed_count:,}; their {DECISION} is lapsed", message_prefix
            )
        workbook_names = pl.col("files").list.join(", ")
        output_columns = {
            DECISION: pl.when(is_lapsed).then(pl.lit("lapsed")).otherwise("decision"),
            FILES: _union_lists("files", "movers"),
            FINDING: pl.when("_has_valid_skip").then("skipped by a reviewer in " + workbook_names),
        }
        if matched_documents.count(pl.col("new_name").is_not_null()):
            output_columns["name"] = _restore_extension(pl.col("new_name")).fill_null(
                pl.col("name")
            )
        if matched_documents.count(pl.col("new_folder").is_not_null()):
            output_columns["path"] = pl.coalesce("new_folder", "path")
        return matched_documents.with_columns(**output_columns).select([ROW, *output_columns])


def _get_history_directory(context: Context) -> str | None:
    """Return the run's history directory, or None (the default history) in a notebook."""
    return context.excluded_directory and os.fsdecode(encode_path(context.excluded_directory))


def _union_lists(*columns: str) -> pl.Expr:
    """Return the sorted distinct values of the list `columns`."""
    combined_list = pl.concat_list(pl.col(name).fill_null([]) for name in columns)
    return combined_list.list.unique().list.sort()


def _restore_extension(name: pl.Expr) -> pl.Expr:
    """Append the original extension to `name` unless it has a known one (`J.Smith` does not).

    File managers hide extensions, so reviewers omit them.
    """
    extension = pl.col("name").str.extract(_EXTENSION_PATTERN).fill_null("")
    has_same_extension = name.str.to_lowercase().str.ends_with(extension.str.to_lowercase())
    return (
        pl.when(has_same_extension | get_media_type(name).is_not_null())
        .then(name)
        .otherwise(name + extension)
    )


def _match_decisions(documents: Table, resolved_decisions: pl.DataFrame) -> Table:
    """Return the `documents` that have a decision. A document's row overrides its directory's."""
    document_decisions = (
        resolved_decisions.filter(~pl.col("is_folder")).drop("is_folder").rename({"item": "id"})
    )
    directory_decisions, directory_key = (
        resolved_decisions.filter("is_folder"),
        ["_source_directory", "_depth"],
    )

    def find_inherited_decisions(frame: pl.DataFrame) -> pl.DataFrame:
        directories = frame.select(
            _source_directory=get_directory_key(pl.col("id"), pl.col("source_path")),
            _depth=pl.col("source_path").str.count_matches("/", literal=True),
        )
        inherited_decisions = decisions.resolve_directory_decisions(
            directories.unique() if directory_decisions.height else directories.clear(),
            directory_decisions,
        )
        inherited_decisions = directories.join(
            inherited_decisions, directory_key, how="left", maintain_order="left"
        )
        return inherited_decisions.select(pl.exclude(directory_key).name.prefix("_above_"))

    when_own_decision = pl.when(pl.col("decision").is_not_null())
    inherited_movers = pl.when(pl.col("new_folder").is_null()).then("_above_movers")
    documents_with_decisions = (
        documents.join(document_decisions, ["id"])
        .update(find_inherited_decisions, ["id", "source_path"])
        .with_columns(
            *(
                when_own_decision.then(name).otherwise(f"_above_{name}")
                for name in ("decision", "files", "reviews")
            ),
            pl.coalesce("new_folder", "_above_moved"),
            _above_movers=inherited_movers,
        )
        .with_columns(movers=_union_lists("movers", "_above_movers"))
    )
    return documents_with_decisions.filter(
        pl.any_horizontal(pl.col(name).is_not_null() for name in workbook_reader.DECISION_COLUMNS)
    )


def _warn_if_unmatched(rows: pl.DataFrame, matched_documents: Table, context: Context) -> None:
    if not matched_documents.height:
        context.warn(
            f"review: none of the {rows.height:,} completed rows matches an input document; "
            "check that the source is the reviewed directory"
        )


def _find_valid_skips(
    matched_documents: Table,
    resolved_decisions: pl.DataFrame,
    history_directory: Path | str | None,
    context: Context,
) -> Table:
    """Return the `ROW` of each document that is unchanged since a review that skips it."""
    valid_skips = Table.of([pl.Schema({ROW: pl.UInt32()}).to_frame()], context.scratch)
    same_size, same_modified, same_mtime, same_ctime, same_hash = (
        pl.col(name) == pl.col(f"_then{name}") for name in CHANGE_DETECTION_COLUMNS
    )
    for review_id in resolved_decisions["reviews"].explode().drop_nulls().unique().sort():
        snapshot = Snapshot(history_directory, review_id).load_documents(context.scratch)
        snapshot = snapshot.select(
            {"id": "id", **{f"_then{name}": name for name in CHANGE_DETECTION_COLUMNS}}
        )
        skipped_documents = matched_documents.filter(
            pl.col("reviews").list.contains(review_id), [*READ_COLUMNS, *CHANGE_DETECTION_COLUMNS]
        )
        unchanged_documents = skipped_documents.join(
            snapshot.with_columns(_listed=pl.lit(True)), ["id"]
        ).filter(
            pl.col("_listed")
            & same_size.fill_null(True)
            & pl.coalesce(same_mtime, same_modified, True)
        )
        # An edit with a restored mtime and a permission change both alter only ctime, so compare
        # hashes.
        needs_hash = ~same_ctime & pl.col("_thencontent_hash").is_not_null() & same_hash.is_null()
        if (unhashed_documents := unchanged_documents.filter(needs_hash, READ_COLUMNS)).height:
            hashes = context.read_documents(unhashed_documents, CONTENT_HASH, "hash").select(
                [ROW, "content_hash"]
            )
            unchanged_documents = unchanged_documents.update_from(hashes, [ROW])
        valid_skips = valid_skips.append(
            unchanged_documents.filter(pl.coalesce(same_hash, same_ctime, True), [ROW])
        )
    return valid_skips
