"""Data rows for the report's charts."""

from reshelve.console.progress import format_size
from reshelve.console.units import format_display_text, format_percentage
from reshelve.report.data import Row, find_common_ancestors

_MAX_AGE_YEARS = 15
_SUMMED_COLUMNS = ("files", "bytes", "rot_files", "rot_bytes", "pii_files")


def _sum_rows(label: str, rows: list[Row]) -> Row:
    return {"label": label, **{name: sum(row[name] for row in rows) for name in ("files", "bytes")}}


def build_age_rows(rows: list[Row]) -> list[Row]:
    """Return one row per year of age, including years with no files."""
    dated_rows = [row for row in rows if row["years"] is not None]
    max_age = min(max((row["years"] for row in dated_rows), default=-1), _MAX_AGE_YEARS)
    return [
        _sum_rows(
            f"{age}+" if age == _MAX_AGE_YEARS else str(age),
            [
                dated_row
                for dated_row in dated_rows
                if min(dated_row["years"], _MAX_AGE_YEARS) == age
            ],
        )
        for age in range(max_age + 1)
    ]


def build_size_rows(rows: list[Row]) -> list[Row]:
    def format_size_range(min_bytes: int | None) -> str:
        if not min_bytes:
            return "Unknown" if min_bytes is None else "Empty"
        if min_bytes < 1000:
            return "Under 1 kB"
        return f"{format_size(min_bytes)} to {format_size(min_bytes * 10)}".replace(".0 ", " ")

    labels = dict.fromkeys(format_size_range(row["from_bytes"]) for row in rows)
    return [
        _sum_rows(
            range_label,
            [
                size_row
                for size_row in rows
                if format_size_range(size_row["from_bytes"]) == range_label
            ],
        )
        for range_label in labels
    ]


def append_remainder_row(
    rows: list[Row], totals: Row, label: str, columns: tuple[str, ...]
) -> list[Row]:
    """Append a row named `label` with the remainder, so that `columns` sum to `totals`."""
    remainder = {name: totals[name] - sum(row[name] for row in rows) for name in columns}
    return [*rows, {"rest": label, **remainder}] if remainder["files"] > 0 else list(rows)


def build_top_directory_rows(tree: list[Row], totals: Row) -> list[Row]:
    """Return the directories at the first level where `tree` branches, and a remainder row."""
    ancestors = find_common_ancestors(tree, totals["files"])
    rows = [row for row in tree if row["parent"] == (ancestors[-1]["key"] if ancestors else "")]
    return append_remainder_row(rows, totals, "Loose files and any other folders", _SUMMED_COLUMNS)


def build_treemap(tree: list[Row], totals: Row) -> Row:
    """Return `tree` as nested nodes for treemap.js, with a remainder node in each directory."""
    rows = {"": {**totals, "folder": "All folders", "children": []}}
    for row in tree:
        if row["parent"] in rows:
            rows[row["key"]] = {**row, "children": []}
            rows[row["parent"]]["children"].append(rows[row["key"]])

    def build_node(row: Row) -> Row:
        children = row.get("children")
        children = (
            append_remainder_row(children, row, "Other files", _SUMMED_COLUMNS) if children else []
        )
        return {
            "name": row.get("rest") or format_display_text(row["folder"].rpartition("/")[2], 60),
            "size": format_size(row["bytes"]),
            "behind": {
                metric: format_percentage(row[f"rot_{metric}"], row[metric])
                for metric in ("bytes", "files")
            },
            **{name: row[name] for name in _SUMMED_COLUMNS},
            "children": [build_node(child) for child in children],
        }

    return build_node(rows[""])
