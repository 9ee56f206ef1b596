"""Provisional skips: a duplicate stays skipped only if a copy of it is delivered.

The stage skips every member of a group but the first. If that one is later skipped or fails, the
others are released and pass through the subsequent stages together. One of those that pass is kept,
and the others are skipped again.
"""

from dataclasses import dataclass

import polars as pl

from reshelve.engine.transform.apply_stage import apply_action
from reshelve.schema import (
    IS_SUBFILE,
    IS_UNDECIDED,
    PROTECTED,
    ROW,
    SERIES,
    UNPACKED,
)
from reshelve.stage import GROUP, PRIOR_DELIVERY, RANK, Stage
from reshelve.table import Table

#: True if the document is already in the output. Such a copy is preferred and not skipped early.
DELIVERED = "_delivered"
#: For a skipped duplicate, the `ROW` of the copy that is delivered instead.
DELIVERED_COPY_ROW = "_delivered_copy_row"


@dataclass
class DuplicateFallback:
    stage: Stage
    label: str
    stage_index: int
    #: The table after the stage, from which released copies resume.
    stage_result: Table
    released_groups: Table | None = None

    def _get_stage_column(self, column: str) -> str:
        return f"{column}{self.stage_index}"

    def skip_duplicates(self) -> Table:
        """Return `stage_result` with duplicates skipped, except in `released_groups`."""
        table, exempt = self.stage_result, pl.col(DELIVERED).fill_null(False)
        if self.released_groups is not None:
            table = table.with_membership_flag("_released", self.released_groups, [GROUP])
            exempt |= pl.col("_released")
        table = apply_action(table, self.stage, self.label, exempt).drop("_released")
        renamed_columns = {
            self._get_stage_column(name): name for name in (GROUP, RANK, PRIOR_DELIVERY)
        }
        return table.select(
            {
                **{
                    column_name: column_name
                    for column_name in table.schema
                    if column_name not in renamed_columns.values()
                },
                **renamed_columns,
            }
        )

    def _select_group_members(self, table: Table, *columns: str, **expressions: pl.Expr) -> Table:
        """Return `_is_undecided`, `_is_skipped`, `columns` and `expressions` of grouped rows."""
        stage_columns = {
            name: self._get_stage_column(name) for name in (GROUP, RANK, PRIOR_DELIVERY)
        }
        table = table.with_nulls({SERIES: pl.String(), UNPACKED: pl.Boolean()})
        is_skipped_by_stage = (pl.col("stage") == self.label) & (pl.col("outcome") == "skipped")
        table = table.select({name: name for name in table.schema} | stage_columns)
        return table.with_columns(
            _is_undecided=IS_UNDECIDED, _is_skipped=is_skipped_by_stage, **expressions
        ).filter(
            pl.col(GROUP).is_not_null(),
            [GROUP, PRIOR_DELIVERY, "_is_undecided", "_is_skipped", *columns, *expressions],
        )

    def release_groups(self, table: Table) -> bool:
        """Release the groups with skipped copies and no deliverable one; return whether any."""
        has_no_delivery = (
            ~(pl.col("_is_undecided") | pl.col(UNPACKED)).any()
            & pl.col("_is_skipped").any()
            & pl.col(PRIOR_DELIVERY).is_null().all()
        )
        groups = self._select_group_members(table, UNPACKED).across(
            [GROUP],
            lambda partition: (
                partition.group_by(GROUP)
                .agg(_has_no_delivery=has_no_delivery)
                .filter("_has_no_delivery")
                .select(GROUP)
            ),
        )
        if groups.height:
            self.released_groups = (
                groups if self.released_groups is None else self.released_groups.append(groups)
            )
        return groups.height > 0

    def finalize_groups(self, table: Table, copy_count: int) -> Table:
        """Keep the best `copy_count` undecided copies of each group, and skip the others.

        `copy_count` exceeds 1 only after many consecutive copies have failed in the writer.
        """
        required_copies = table.filter(
            pl.col(DELIVERED_COPY_ROW).is_not_null(), [DELIVERED_COPY_ROW]
        ).select({ROW: DELIVERED_COPY_ROW})
        # A member of a version series cannot be skipped individually.
        is_protected = pl.col(PROTECTED).fill_null(False) | pl.col(SERIES).is_not_null()
        is_delivered = pl.col(DELIVERED).fill_null(False) & ~is_protected & ~IS_SUBFILE
        members = self._select_group_members(
            table, ROW, RANK, "source_path", _is_protected=is_protected, _is_delivered=is_delivered
        )
        # A copy on which other duplicates depend cannot itself be skipped.
        members = members.with_membership_flag("_is_dependency", required_copies, [ROW])
        is_preferred, must_keep = (
            pl.col("_is_dependency") | pl.col(column_name)
            for column_name in ("_is_delivered", "_is_protected")
        )

        def select_skipped_rows(partition: pl.DataFrame) -> pl.DataFrame:
            candidates = (
                partition.filter("_is_undecided")
                .sort(GROUP, ~is_preferred, RANK)
                .with_columns(_rank_index=pl.int_range(pl.len()).over(GROUP))
            )
            best = candidates.filter(pl.col("_rank_index") == 0).select(
                GROUP,
                pl.col(ROW).alias(DELIVERED_COPY_ROW),
                reason="a duplicate of " + pl.col("source_path"),
            )
            redundant = candidates.filter(pl.col("_rank_index") >= copy_count, ~must_keep)
            skipped_rows = pl.concat(
                [partition.filter("_is_skipped"), redundant.drop("_rank_index")]
            )[ROW, GROUP, PRIOR_DELIVERY]
            return skipped_rows.join(best, on=GROUP, how="left").select(
                ROW,
                DELIVERED_COPY_ROW,
                "reason",
                reason_code=pl.lit(str(self.stage.finding_code)),
                outcome=pl.lit("skipped"),
                stage=pl.lit(self.label),
                delivered_as=pl.when(pl.col(DELIVERED_COPY_ROW).is_null()).then(PRIOR_DELIVERY),
            )

        return table.update_from(members.across([GROUP], select_skipped_rows), [ROW])
