"""Resolution of completed workbook rows into a decision for each item."""

from pathlib import Path

import polars as pl

from reshelve.expressions.conversion import normalize_path_expr
from reshelve.history.store import Store
from reshelve.reviews.snapshot import Snapshot
from reshelve.reviews.workbook_reader import (
    DECISION_COLUMNS,
    build_invalid_id_message,
    reject_invalid_rows,
)
from reshelve.runtime.context import Context

_ITEM_KEY = ["is_folder", "item"]
_NEW_NAME, _NEW_DIRECTORY, _DECISION = pl.col("new_name"), pl.col("new_folder"), pl.col("decision")


def resolve_decisions(
    rows: pl.DataFrame, history_directory: Path | str | None, context: Context
) -> pl.DataFrame:
    """Return one row per `item`: `DECISION_COLUMNS`, their `files`, and the `reviews` that skip
    it.
    """
    rows = _join_snapshot_rows(rows, Store(history_directory)).with_columns(
        new_folder=normalize_path_expr(_NEW_DIRECTORY.str.replace_all(r"\s*[\\/]\s*", "/"))
    )
    for column in ("new_name", "new_folder"):
        non_null_rows = rows.drop_nulls(column).with_columns(
            pl.col(column, "where").first().over(_ITEM_KEY).name.prefix("first_")
        )
        conflict_message = pl.format(
            f'the {column.replace("_", " ")} is "{{}}", but "{{}}" in {{}}; keep one',
            *(column, f"first_{column}", "first_where"),
        )
        reject_invalid_rows(
            non_null_rows,
            pl.when(pl.col(column) != pl.col(f"first_{column}")).then(conflict_message),
        )
    is_keep, is_skip = _DECISION == "keep", _DECISION == "skip"
    rows = rows.with_columns(_kept=is_keep.any().over(_ITEM_KEY))
    if (overridden_skips := rows.filter(is_skip, "_kept")).height:
        example_skip = overridden_skips.head(1)
        example_keep = rows.filter(is_keep).join(
            example_skip, _ITEM_KEY, how="semi", maintain_order="left"
        )
        context.warn(
            f"review: skip decisions overridden by a keep decision: "
            f"{overridden_skips.height:,}, such as {example_skip['where'][0]} "
            f"overridden by {example_keep['where'][0]}"
        )
    rows = rows.with_columns(decision=pl.when(~(is_skip & pl.col("_kept"))).then(_DECISION))
    return rows.group_by(_ITEM_KEY).agg(
        pl.col(DECISION_COLUMNS).drop_nulls().first(),
        files=pl.col("file").filter(_DECISION.is_not_null()).unique().sort(),
        movers=pl.col("file")
        .filter(_NEW_NAME.is_not_null() | _NEW_DIRECTORY.is_not_null())
        .unique()
        .sort(),
        reviews=pl.col("review").filter(is_skip).unique(),
    )


def _join_snapshot_rows(rows: pl.DataFrame, store: Store) -> pl.DataFrame:
    """Join `rows` to their review snapshots by `row_id`; raise `Refused` on a mismatch."""
    snapshots = [Snapshot(store.directory, review) for review in rows["review"].unique()]
    is_snapshot_missing = pl.col("review").is_in(
        [snapshot.id for snapshot in snapshots if not snapshot.exists]
    )
    missing_message = (
        f"the history at {store.directory} has no such review; "
        "set the stage's history option to the history that created the workbook"
    )
    reject_invalid_rows(
        rows.filter(is_snapshot_missing).unique("file", keep="first"), pl.lit(missing_message)
    )
    matched_frames, matched_names = [], []
    for snapshot in snapshots:
        for frame in snapshot.iter_row_frames():
            matched_frames.append(frame.join(rows, "row_id", how="semi"))
            matched_names.append(
                frame.join(rows, left_on="shown", right_on="name", how="semi")["shown"]
            )
    rows = rows.join(pl.concat(matched_frames), "row_id", how="left", maintain_order="left")
    # Spreadsheets reformat names that look numeric, so only names with letters are compared.
    name = pl.col("name")
    is_known_name = name.is_in(pl.concat(matched_names).unique().implode()) & name.str.contains(
        r"\p{L}"
    )
    reject_invalid_rows(
        rows,
        pl.when(pl.col("item").is_null()).then(build_invalid_id_message()),
        pl.when(is_known_name & (name != pl.col("shown").str.strip_chars())).then(
            pl.lit(
                "the name and the id belong to different rows; "
                "columns may have been sorted separately"
            )
        ),
    )
    return rows


def resolve_directory_decisions(directories: pl.DataFrame, decisions: pl.DataFrame) -> pl.DataFrame:
    """Return the effective decision for each `_source_directory`, `_depth` levels below the root.

    That is the decision of the nearest ancestor, and a `moved` path if any ancestor is renamed or
    moved.
    """
    directory_key = ["_source_directory", "_depth"]
    index, component = pl.int_range(pl.len()).over(directory_key), pl.col("step")
    components = (
        directories.with_columns(step=pl.col("_source_directory").str.split("/"))
        .explode("step")
        .with_columns(
            item=pl.col("_source_directory").str.slice(
                0, (component.str.len_chars() + 1).cum_sum().over(directory_key) - 1
            ),
            place=index,
            top=pl.len().over(directory_key).cast(pl.Int64) - pl.col("_depth"),
        )
        .join(decisions, "item", how="left", maintain_order="left")
    )
    last_move_index = pl.col("place").filter(_NEW_DIRECTORY.is_not_null()).max()
    relative_path = _NEW_NAME.str.replace_all(r"[\\/]", "_").fill_null(component)
    relative_path = relative_path.filter(
        pl.col("place") >= last_move_index.fill_null(pl.col("top").first())
    ).str.join("/")
    return (
        components.group_by(directory_key)
        .agg(
            pl.col("decision", "files", "reviews").filter(_DECISION.is_not_null()).last(),
            pl.col("movers").explode().drop_nulls().unique(),
            moved=_NEW_DIRECTORY.drop_nulls().last().fill_null("") + "/" + relative_path,
        )
        .with_columns(
            moved=pl.when(pl.col("movers").list.len() > 0).then(
                normalize_path_expr(pl.col("moved"))
            )
        )
    )
