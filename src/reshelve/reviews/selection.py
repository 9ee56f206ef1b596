"""Selection of a review's rows, and their partitioning into workbooks."""

import os
from collections.abc import Sequence
from importlib.resources import files as package_files
from pathlib import Path

import duckdb
import polars as pl

from reshelve.errors import Refused, format_error
from reshelve.history.run_records import RunRecord
from reshelve.paths.unique_names import fold_names
from reshelve.query.export import MAX_SHEET_ROWS
from reshelve.query.masking import mask_pii
from reshelve.query.session import Session
from reshelve.reviews import workbook_writer
from reshelve.reviews.snapshot import Snapshot, get_directory_key

MAX_ROWS = MAX_SHEET_ROWS - workbook_writer.HEADER_ROW
_FLAG_COLUMN_PREFIX = "flag "


def review(
    out: str | os.PathLike[str],
    run: str | None = None,
    *,
    folders: int | None = None,
    flagged: bool = False,
    split: bool = False,
    unmasked: bool = False,
    history: str | os.PathLike[str] | None = None,
) -> dict[Path, int]:
    """Write the documents of `run`, or its directories to depth `folders`, to the workbook
    `out`.

    With `split`, each top-level directory gets a workbook named after `out`. Returns the row count
    of each workbook.
    """
    out, session = Path(out), Session(history)
    if out.suffix.lower() != ".xlsx":
        raise Refused(f"{out} is not a workbook path; use a name that ends in .xlsx")
    if folders is not None and folders < 1:
        raise Refused(f"folders = {folders}: should be a depth of 1 or more")
    record, snapshot = session.run(run).record, Snapshot(session.store.directory)
    parameters = {
        "depth": folders or 0,
        "flagged": flagged,
        "split": split,
        "review": snapshot.id,
        # Without a salt, a masked name could be recovered by hashing guesses against the row ID.
        "salt": os.urandom(16).hex(),
    }
    sql = (package_files("reshelve.reviews") / "selection.sql").read_text("utf-8")
    with session.open_relation(sql, parameters, run=record.run_id) as relation:
        assert relation is not None
        counts = dict(relation.aggregate("top, count(*)").order("top").fetchall())
        if not counts:
            raise Refused(
                f"run {record.run_id} has no {'flagged ' if flagged else ''}documents to review"
            )
        top_directories = list(counts)
        paths = (
            _build_workbook_paths(
                out, top_directories if unmasked else mask_pii(record, top_directories)
            )
            if split
            else [out]
        )
        row_counts = dict(zip(paths, counts.values(), strict=True))
        _validate_workbooks(row_counts)
        created_paths: list[Path] = []
        try:
            snapshot.save_documents(record)
            out.parent.mkdir(parents=True, exist_ok=True)
            for index, (top_directory, path) in enumerate(zip(top_directories, paths, strict=True)):
                partition = relation.filter(
                    duckdb.ColumnExpression("top") == duckdb.ConstantExpression(top_directory)
                )
                rows = _build_display_rows(partition.pl(), None if unmasked else record)
                snapshot.save_rows(index, rows)
                with path.open("xb") as file:
                    created_paths.append(path)
                    workbook_writer.write_workbook(
                        rows, record, file, lists_directories=folders is not None
                    )
        except BaseException as error:
            snapshot.discard()
            for path in created_paths:
                path.unlink()
            if isinstance(error, OSError):
                raise Refused(
                    f"cannot write {error.filename or out}: {format_error(error)}"
                ) from None
            raise
    return row_counts


def _build_workbook_paths(base_path: Path, top_directories: Sequence[str]) -> list[Path]:
    """Return a workbook path for each of `top_directories`, valid and unique on any filesystem."""
    # Parentheses are replaced too, so that a numbered name cannot collide with another name.
    names = pl.Series(top_directories).str.replace_all(r'[<>:"/\\|?*()\x00-\x1f]', "_").str.head(40)
    names = names.replace("", "top level")
    occurrence = pl.int_range(1, pl.len() + 1).over("key")
    unique_names = pl.DataFrame({"name": names, "key": fold_names(names)}).select(
        pl.when(occurrence > 1).then(pl.format("{} ({})", "name", occurrence)).otherwise("name")
    )
    return [base_path.with_stem(f"{base_path.stem} - {name}") for name in unique_names.to_series()]


def _validate_workbooks(row_counts: dict[Path, int]) -> None:
    errors = [
        f"{path} exists and may contain review decisions; choose another name"
        for path in row_counts
        if os.path.lexists(path)
    ] + [
        f"{path} would have {row_count:,} rows, over the sheet limit of {MAX_ROWS:,}; "
        "list fewer with --folders, --flagged or --split"
        for path, row_count in row_counts.items()
        if row_count > MAX_ROWS
    ]
    if errors:
        raise Refused(*errors)


def _build_display_rows(rows: pl.DataFrame, mask_record: RunRecord | None) -> pl.DataFrame:
    """Return `rows` in tree order with the sheet and snapshot columns, masked for `mask_record`."""
    path, is_folder = pl.col("place"), pl.col("is_folder")
    parent = pl.when(is_folder).then(path).otherwise(path.str.replace(r"/?[^/]*$", ""))
    tree_order = parent.str.to_lowercase().str.replace_all("/", "\0", literal=True)
    rows = rows.sort(tree_order, path.str.to_lowercase(), path, "id")
    # A directory's key is that of one of its documents, without the components below the directory.
    directory_key = get_directory_key(pl.col("id"), pl.col("source_path"))
    suffix_length = (
        pl.col("source_path").str.replace(r"/[^/]*$", "").str.len_chars() - path.str.len_chars()
    )
    item = (
        pl.when(is_folder)
        .then(directory_key.str.slice(0, directory_key.str.len_chars() - suffix_length))
        .otherwise("id")
    )
    rows = rows.with_columns(item=item)
    if mask_record is not None:
        owners = rows["owner"].drop_nulls().unique().to_list()
        rows = rows.with_columns(
            pl.col("owner").replace(owners, mask_pii(mask_record, owners)),
            place=pl.Series(mask_pii(mask_record, rows["place"].to_list())),
        )
    flags = (
        pl.when(pl.col(name) > 0).then(
            pl.when(is_folder).then(pl.col(name).cast(pl.String) + " ").otherwise(pl.lit(""))
            + name.removeprefix(_FLAG_COLUMN_PREFIX)
        )
        for name in rows.columns
        if name.startswith(_FLAG_COLUMN_PREFIX)
    )
    return rows.with_columns(
        folder="/" + path.str.replace(r"/?[^/]*$", ""),
        shown=path.str.extract(r"[^/]*$", 0),
        what=pl.when(is_folder).then(pl.lit("folder")).otherwise(pl.lit("document")),
        flags=pl.concat_str(flags, separator=", ", ignore_nulls=True),
    )
