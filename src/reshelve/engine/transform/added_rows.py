"""Appends the rows that an expanding stage returns to the document table."""

import polars as pl

from reshelve.history import snapshots
from reshelve.runtime.context import Context
from reshelve.schema import METADATA, PRIVATE, ROW
from reshelve.table import Table


def append_subfile_rows(documents: Table, added_rows: Table, context: Context) -> Table:
    """Append `added_rows` to `documents`. Each keeps its `ROW` when the stages are rerun."""
    if not added_rows.height:
        return documents
    known_ids = context.row_ids or documents.select(["id", ROW])
    new_ids = added_rows.select(["id"]).anti_join(known_ids, ["id"]).with_row_index(ROW)
    context.row_ids = known_ids.append(new_ids.with_columns(pl.col(ROW) + known_ids.height))
    added_rows = added_rows.join(context.row_ids, ["id"]).with_nulls({METADATA: PRIVATE[METADATA]})
    return documents.append(
        context.join_previous_deliveries(snapshots.add_identity_hash(added_rows))
    )
