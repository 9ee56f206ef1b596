"""The result of the crawl, and the classification of items that are absent from it."""

from dataclasses import dataclass

import polars as pl

from reshelve.connector import IN_SCOPE, Source
from reshelve.engine.transform.pipeline import add_missing_columns
from reshelve.history import snapshots
from reshelve.runtime.context import Context
from reshelve.schema import (
    EXCLUDED_COLUMNS,
    IS_DIRECTORY,
    IS_SUBFILE,
    OUTCOME_COLUMNS,
    ROOT_CONTAINER_ID,
)
from reshelve.table import Table


@dataclass
class Inventory:
    #: The table that `Source.crawl` returned.
    crawled: Table
    documents: Table
    excluded: Table
    is_in_scope: pl.Expr

    @classmethod
    def from_crawl(cls, crawled: Table, source: Source, context: Context) -> Inventory:
        crawled = crawled.with_nulls(dict.fromkeys(OUTCOME_COLUMNS, pl.String()))
        in_scope = pl.col(IN_SCOPE) if IN_SCOPE in crawled.schema else pl.lit(True)
        documents = snapshots.add_identity_hash(
            add_missing_columns(crawled.filter(in_scope).drop(IN_SCOPE))
        )
        return cls(
            crawled, documents, crawled.filter(~in_scope, EXCLUDED_COLUMNS), source.covers(context)
        )

    def classify_absent(self, rows: Table) -> Table:
        """Add `change` to absent `rows` of an earlier run: removed, unknown or out_of_scope."""
        if not rows.height:
            return rows.with_columns(change=pl.lit(None, pl.String))
        crawl_rejections = self.documents.filter(pl.col("stage") == "crawl", ["id", "outcome"])
        is_unknown = _is_descendant_of(crawl_rejections.filter(pl.col("outcome") == "failed"))
        is_out_of_scope = (
            pl.col("_is_excluded")
            | (~self.is_in_scope & ~IS_SUBFILE)
            | _is_descendant_of(self.excluded.filter(IS_DIRECTORY))
        )
        change = (
            pl.when(is_out_of_scope)
            .then(pl.lit("out_of_scope"))
            .when(is_unknown)
            .then(pl.lit("unknown"))
        )
        excluded_ids = self.excluded.select({"_root_container_id": "id"})
        flagged_rows = (
            rows.with_columns(_root_container_id=ROOT_CONTAINER_ID)
            .with_membership_flag("_is_excluded", excluded_ids, ["_root_container_id"])
            .drop("_root_container_id")
        )
        return flagged_rows.with_columns(change=change.otherwise(pl.lit("removed"))).drop(
            "_is_excluded"
        )


def _is_descendant_of(directories: Table) -> pl.Expr:
    if not directories.height:
        return pl.lit(False)
    prefixes = ("\0" + directories.collect(["id"])["id"] + "/").to_list()
    return ("\0" + pl.col("id")).str.contains_any(prefixes)
