"""The report's data for one run: tables of bounded size, with personal data masked."""

import re
from importlib.resources import files
from typing import Any

from reshelve.history.run_records import RunRecord
from reshelve.query.masking import mask_pii
from reshelve.query.session import Session, load_query_sql

Row = dict[str, Any]
Tables = dict[str, list[Row]]

MAX_ROWS = 50
_TREE_DEPTH = 5
_MAX_CATEGORIES = 12
#: Columns that are not masked: labels that reshelve generates, and keys that are never displayed.
_LABEL_COLUMNS = ("category", "line", "status", "outcome", "problem", "kinds")
_HIDDEN_COLUMNS = ("key", "parent", "content_hash")
# Any other text after a name's last dot may be a fragment of a PII value, which masking would not
# detect.
_EXTENSION = re.compile(r"|(?=.*[a-z])[a-z0-9]{1,10}")


def load_report_tables(session: Session, record: RunRecord) -> Tables:
    def run_named_query(name: str, **parameters: Any) -> list[Row]:
        return session.query(name, run=record.run_id, unmasked=True, **parameters).to_dicts()

    def run_report_query(name: str, **parameters: Any) -> list[Row]:
        return session.sql(_load_report_sql(name), parameters, run=record.run_id).to_dicts()

    tables = {
        name: run_named_query(name) for name in ("reconciliation", "rot", "by_age", "by_size")
    }
    tables |= {name: run_report_query(name) for name in ("causes", "names")}
    tables["tree"] = run_report_query("tree", depth=_TREE_DEPTH)
    tables["largest"] = run_named_query("largest", limit=MAX_ROWS)
    tables["by_owner"] = run_named_query("by_owner", limit=_MAX_CATEGORIES)
    type_rows = run_named_query("by_type", limit=MAX_ROWS)
    tables["by_type"] = [
        type_row for type_row in type_rows if _EXTENSION.fullmatch(type_row["extension"])
    ][:_MAX_CATEGORIES]
    if record.flags.get("isDuplicate", {}).get("files"):
        for name in ("duplicate_groups", "duplicate_folders"):
            tables[name] = run_named_query(name, limit=MAX_ROWS)
    if "hasPii" in record.flags:
        pii_rows = run_named_query("pii_by_kind")
        tables["pii_found"] = [
            {"kinds": row.pop("kind"), **row} for row in pii_rows if row["status"] == "found"
        ]
        tables["pii_unchecked"] = [row for row in pii_rows if row["status"] == "unchecked"]
        depth = len(find_common_ancestors(tables["tree"], record.found.get("files", 0))) + 1
        tables["pii_by_folder"] = run_named_query("pii_by_folder", depth=depth, limit=MAX_ROWS)
        tables["pii_delivered"] = run_report_query("pii_delivered") if record.output else []
    tables["texts"] = [
        *({"source": source} for source in record.source),
        *({"warning": warning} for warning in record.warnings[:MAX_ROWS]),
        {"job": record.job, "output": record.output, "message": record.message},
    ]
    _mask_tables(record, tables)
    return tables


def find_common_ancestors(tree: list[Row], file_count: int) -> list[Row]:
    """Return the chain of directories in `tree` that contain all `file_count` files, root first."""
    parents = {row["parent"] for row in tree}
    return [
        directory
        for directory in tree
        if directory["files"] == file_count and directory["key"] in parents
    ]


def _load_report_sql(name: str) -> str:
    """Return the SQL in sql/`name`.sql, with each `@query` replaced by that named query."""
    text = (files(__package__) / "sql" / f"{name}.sql").read_text("utf-8")
    return re.sub(r"@(\w+)", lambda match: f"\n{load_query_sql(match[1])}\n", text)


def _mask_tables(record: RunRecord, tables: Tables) -> None:
    """Mask the strings in `tables` in place, in one `mask_pii` call since each has a fixed cost."""
    cells = [
        (row, column)
        for rows in tables.values()
        for row in rows
        for column, value in row.items()
        if isinstance(value, str) and column not in _LABEL_COLUMNS + _HIDDEN_COLUMNS
    ]
    texts = list({row[column]: None for row, column in cells})
    masked_texts = dict(zip(texts, mask_pii(record, texts), strict=True))
    for row, column in cells:
        row[column] = masked_texts[row[column]]
