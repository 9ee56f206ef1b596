"""Assigns the file name suffixes that distinguish the members of a version series.

`Output.version_suffix` numbers a series from the start. If that would overwrite a delivered version
that is not written again, or duplicate one, the series keeps its existing suffixes.
"""

import polars as pl

from reshelve.connector import Output
from reshelve.engine.model.version_series import IN_SERIES, has_series
from reshelve.engine.state.output_state import OutputState
from reshelve.schema import LABEL, NTH, ROW, SERIES, SUFFIX
from reshelve.table import Table

#: True for a new version that belongs between delivered ones, where no suffix is free.
NO_FREE_SUFFIX = "_no_free_suffix"


def add_version_suffixes(items: Table, output: Output, output_state: OutputState) -> Table:
    """Add `SUFFIX` to `items`, and `NO_FREE_SUFFIX` if there is any version series."""
    if not has_series(items):
        return items.with_nulls({SUFFIX: pl.String()})
    members = items.filter(IN_SERIES, [ROW, SERIES, "path", "kind", LABEL, NTH])
    existing_entries = output_state.entries.filter(
        pl.col("_has_content") & pl.col(SUFFIX).is_not_null() & (not output.consumed)
    )
    labels = output_state.ledger.load_entries(items.scratch, ["target", "series_id", "version_id"])
    existing_entries = existing_entries.join(labels, ["target"]).select(
        {SERIES: "series_id", "path": "path", LABEL: "version_id", SUFFIX: SUFFIX}
    )

    def assign_suffixes(partition: pl.DataFrame, delivered: pl.DataFrame) -> pl.DataFrame:
        renumbered_versions = partition.with_columns(
            output.version_suffix().alias(SUFFIX), pl.lit(False).alias(NO_FREE_SUFFIX)
        )
        suffixed_versions = renumbered_versions.drop_nulls(SUFFIX)
        conflicts = (
            suffixed_versions.join(delivered, on=[SERIES, "path", key_column]).filter(
                pl.col(value_column) != pl.col(f"{value_column}_right")
            )
            for key_column, value_column in ((LABEL, SUFFIX), (SUFFIX, LABEL))
        )
        conflicting_series = pl.concat(
            conflict.select(SERIES, "path") for conflict in conflicts
        ).unique()
        delivered_by_series = delivered.join(conflicting_series, on=[SERIES, "path"]).partition_by(
            SERIES, as_dict=True
        )
        current_by_series = suffixed_versions.join(
            conflicting_series, on=[SERIES, "path"]
        ).partition_by(SERIES, as_dict=True)
        preserved_suffixes = (
            _extend_existing_suffixes(current_by_series[key].sort(NTH), delivered_by_series[key])
            for key in current_by_series
        )
        return (
            pl.concat([renumbered_versions, *preserved_suffixes])
            .unique(ROW, keep="last")
            .select(ROW, SUFFIX, NO_FREE_SUFFIX)
        )

    return items.join(members.across([SERIES], assign_suffixes, existing_entries), [ROW])


def _extend_existing_suffixes(members: pl.DataFrame, delivered: pl.DataFrame) -> pl.DataFrame:
    """Return the `members` of a series with their `delivered` suffixes, or higher ones if new."""
    if all(set(delivered[name]) <= set(members[name]) for name in (LABEL, SUFFIX)):
        return members  # Renumbering overwrites every existing suffix.
    suffix_by_label = dict(delivered.select(LABEL, SUFFIX).rows())
    max_number = max(int(suffix[2:].partition(".")[0]) for suffix in delivered[SUFFIX])
    existing_suffix = pl.col(LABEL).replace_strict(
        suffix_by_label, default=None, return_dtype=pl.String
    )
    is_new = existing_suffix.is_null()
    return members.with_columns(
        pl.coalesce(existing_suffix, ".v" + (max_number + is_new.cum_sum()).cast(pl.String)).alias(
            SUFFIX
        ),
        (is_new & (is_new.cum_sum().filter(~is_new).max() > 0))
        .fill_null(False)
        .alias(NO_FREE_SUFFIX),
    )
