"""Dry-run previews: the fields of a run's rows, and their target paths."""

from typing import Any

import polars as pl

from reshelve.history import atomic_files, snapshots
from reshelve.history.run_records import RunRecord
from reshelve.history.store import Store
from reshelve.query.masking import mask_pii
from reshelve.schema import IS_DIRECTORY
from reshelve.table import fields

_BUILT_IN_FIELD_NAMES = {column: name for name, column in fields.BUILT_IN_FIELDS.items()} | {
    "source_path": "source_path"
}
_MAX_SAMPLES, _MAX_EXAMPLES = 3, 10


def describe_fields(store: Store, record: RunRecord) -> list[dict[str, Any]]:
    """Return each field's type, non-null count and most frequent values."""
    names = _BUILT_IN_FIELD_NAMES | {
        stored_name: atomic_files.parse_column_name(stored_name).removeprefix("field.")
        for stored_name in record.fields
    }
    descriptions, text_directory = [], str(store.text_directory)
    for column, name in names.items():
        document_count, non_null_count, counts, dtype = 0, 0, [], pl.String()
        for frame in snapshots.iter_stored_frames(store, record, ["kind", column]):
            frame, dtype = frame.filter(~IS_DIRECTORY), frame.schema[column]  # type: ignore[assignment]
            values = frame.select(
                value=fields.to_comparison_key(pl.col(column), dtype)
            ).drop_nulls()
            document_count, non_null_count = (
                document_count + frame.height,
                non_null_count + values.height,
            )
            counts.append(_select_most_frequent(values.group_by("value").len(), 100))
        if non_null_count or column not in _BUILT_IN_FIELD_NAMES:
            frequent_values = _select_most_frequent(
                pl.concat(counts).group_by("value").sum(), _MAX_SAMPLES
            )["value"]
            # The value of a stored text is only its file path, and the text must not be displayed.
            samples = [
                sample.replace("\x1f", ", ")
                for sample in frequent_values
                if not sample.startswith(text_directory)
            ]
            description = {
                "field": name,
                "type": _get_type_name(dtype),
                "filled": non_null_count,
                "documents": document_count,
            }
            descriptions.append({**description, "samples": mask_pii(record, samples)})
    return descriptions


def _select_most_frequent(counts: pl.DataFrame, limit: int) -> pl.DataFrame:
    sort_columns = counts.columns[::-1]
    return counts.top_k(limit, by=sort_columns, reverse=[False, True]).sort(
        sort_columns, descending=[True, False]
    )


def _get_type_name(dtype: Any) -> str:
    if isinstance(dtype, pl.List):
        return f"list of {_get_type_name(dtype.inner)}"
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "decimal"
    return "date" if dtype.is_temporal() else "boolean" if dtype == pl.Boolean else "text"


def build_preview(store: Store, record: RunRecord) -> dict[str, Any]:
    """Return the count of changed paths, examples of them, and the largest directories."""
    moved_count, samples, counts = 0, [], []
    for frame in snapshots.iter_stored_frames(store, record, ["kind", "source_path", "target"]):
        planned_rows = frame.drop_nulls("target")
        renamed_rows = planned_rows.filter(
            ~IS_DIRECTORY, pl.col("source_path") != pl.col("target")
        ).drop("kind")
        moved_count += renamed_rows.height
        samples.append(renamed_rows.gather_every(renamed_rows.height // _MAX_EXAMPLES + 1))
        directory = "/" + pl.col("target").str.extract(r"(?s)^.*/", 0).str.strip_suffix(
            "/"
        ).fill_null("")
        counts.append(planned_rows.group_by(directory.alias("folder")).len("items"))
    sorted_samples = pl.concat(samples).sort("source_path")
    largest_directories = _select_most_frequent(
        pl.concat(counts).group_by("folder").sum(), _MAX_EXAMPLES // 2
    )
    examples = (
        sorted_samples.gather_every((sorted_samples.height - 1) // _MAX_EXAMPLES + 1)
        if sorted_samples.height
        else sorted_samples
    )
    examples, largest_directories = (
        frame.with_columns(
            pl.Series(column.name, mask_pii(record, column.to_list()), pl.String)
            for column in frame.select(pl.col(pl.String))
        )
        for frame in (examples, largest_directories)
    )
    return {
        "moved": moved_count,
        "examples": examples.to_dicts(),
        "fullest_folders": largest_directories.to_dicts(),
    }
