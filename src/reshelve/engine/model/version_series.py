"""Keeps a version series consistent: one outcome, one directory and one file name.

The latest member has the kind `file` or `folder`. Every other member has the kind `version`.
"""

import polars as pl

from reshelve.connector import TITLE, Output
from reshelve.engine.model.directories import FILE_NAME
from reshelve.errors import ErrorCode
from reshelve.paths import unique_names
from reshelve.schema import (
    IS_DIRECTORY_VERSION,
    IS_UNDECIDED,
    IS_VERSION,
    SERIES,
    set_outcome,
)
from reshelve.stage import FINDING, Stage
from reshelve.table import Table

IN_SERIES = pl.col(SERIES).is_not_null()


def has_series(table: Table) -> bool:
    return SERIES in table.schema and table.count(IN_SERIES) > 0


def filter_series_findings(table: Table, stage: Stage) -> Table:
    """Clear each `FINDING` that does not apply to its whole series under the rules of `stage`."""
    if FINDING not in table.schema or stage.is_blocking_filter or not has_series(table):
        return table
    finding = pl.col(FINDING)
    if not stage.requires_every_version:
        return table.with_columns(pl.when(~IS_VERSION).then(finding).alias(FINDING))
    without_finding = table.filter(IN_SERIES & finding.is_null(), [SERIES])
    flagged_table = table.with_membership_flag("_has_unflagged_version", without_finding, [SERIES])
    return flagged_table.with_columns(
        pl.when(~pl.col("_has_unflagged_version")).then(finding).alias(FINDING)
    ).drop("_has_unflagged_version")


def propagate_series_outcomes(table: Table) -> Table:
    """Propagate a skip or failure to the whole series, except from a directory's version."""
    if SERIES not in table.schema:
        return table
    columns = [SERIES, "source_path", "outcome", "stage", "reason"]
    decided_versions = table.filter(
        IN_SERIES & ~IS_UNDECIDED & ~pl.col(IS_DIRECTORY_VERSION), columns
    )
    if not decided_versions.height:
        return table

    def select_series_outcome(partition: pl.DataFrame) -> pl.DataFrame:
        primary = partition.sort(pl.col("outcome") != "failed", "source_path").unique(
            SERIES, keep="first"
        )
        reason = pl.format("it goes with {}: {}", "source_path", "reason")
        return primary.select(SERIES, _outcome="outcome", _stage="stage", _reason=reason)

    joined_table = table.join(decided_versions.across([SERIES], select_series_outcome), [SERIES])
    outcome_columns = set_outcome(
        pl.col("_outcome"), pl.col("_stage"), pl.col("_reason"), ErrorCode.VERSION_SERIES
    )
    return joined_table.with_columns(*outcome_columns).drop("_outcome", "_stage", "_reason")


def align_version_paths(documents: Table) -> Table:
    """Set the `path` of each version to that of the latest member of its series."""
    if not has_series(documents):
        return documents
    return documents.update_from(
        documents.filter(IN_SERIES & ~IS_VERSION, [SERIES, "path"]), [SERIES]
    )


def name_versions(versions: Table, named_items: Table, output: Output) -> Table:
    """Give `versions` the latest member's file name, and their own title if it is unused."""
    latest = named_items.filter(IN_SERIES, [SERIES, FILE_NAME, TITLE, "name"])
    versions = versions.join(
        latest.select({SERIES: SERIES, FILE_NAME: FILE_NAME, TITLE: TITLE, "_shared": "name"}),
        [SERIES],
    )

    def build_titles(frame: pl.DataFrame) -> pl.DataFrame:
        titles = unique_names.sanitize_names(frame["name"], output.layout.titles)
        return pl.DataFrame({"_own": titles, "_key": unique_names.fold_names(titles)})

    sibling_titles = named_items.update(
        lambda f: unique_names.fold_names(f[TITLE]).to_frame("_key"), [TITLE]
    )
    versions = versions.update(build_titles, ["name"]).join(
        sibling_titles.select({"path": "path", "_key": "_key", "_title_owner": FILE_NAME}),
        ["path", "_key"],
    )
    is_available = pl.col("_title_owner").is_null() | (pl.col("_title_owner") == pl.col(FILE_NAME))
    title = (
        pl.when(is_available & (pl.col("name") != pl.col("_shared"))).then("_own").otherwise(TITLE)
    )
    return versions.with_columns(title.alias(TITLE)).drop("_own", "_key", "_title_owner", "_shared")
