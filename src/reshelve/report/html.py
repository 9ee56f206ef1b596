"""Rendering of the report's Jinja templates."""

import base64
import hashlib
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

import reshelve
from reshelve.console import units
from reshelve.console.progress import format_size
from reshelve.history.run_records import OUTCOMES
from reshelve.query.run import Run
from reshelve.query.session import Session
from reshelve.report import charts
from reshelve.report.data import MAX_ROWS, Row, Tables, load_report_tables

_ROT_FLAGS = {"redundant": "isDuplicate", "trivial": "isTrivial", "obsolete": "isObsolete"}
_ZERO_COUNTS = dict.fromkeys(("files", "folders", "subfiles", "other", "bytes"), 0)


def render_report(session: Session, run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters |= {
        "bytes": format_size,
        "number": "{:,}".format,
        "counted": units.format_quantity,
        "share": units.format_percentage,
        "plain": units.format_display_text,
        "kind": units.format_pii_kind,
        "name": _render_path,
    }
    tables = load_report_tables(session, run.record)
    run_context = _build_run_context(run, tables)
    return environment.get_template("page.html").render(
        **run_context,
        **_build_chart_context(tables, run_context["totals"]),
        style=_load_inline_asset("style.css"),
        script=_load_inline_asset("tables.js", "treemap.js"),
    )


def _render_path(path: str) -> Markup:
    """Return `path` as HTML that can wrap after a slash and isolates its text direction."""
    components = Markup("/<wbr>").join(units.format_display_text(path).split("/"))
    return Markup("<bdi>{}</bdi>").format(components)


def _load_inline_asset(*names: str) -> dict[str, str]:
    """Return the concatenated files `names` and their hash for the Content Security Policy."""
    text = "".join((files(__package__) / "templates" / name).read_text("utf-8") for name in names)
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return {"text": Markup(text), "hash": digest}


def _build_run_context(run: Run, tables: Tables) -> dict[str, Any]:
    record = run.record
    rot = {row["category"]: row for row in tables["rot"]}
    checked_categories = [
        name for name, flag in _ROT_FLAGS.items() if flag in record.flags or rot[name]["files"]
    ]
    totals: Row = {
        "files": sum(row["files_once"] for row in rot.values()),
        "bytes": sum(row["bytes_once"] for row in rot.values()),
        "rot_files": sum(rot[name]["files_once"] for name in _ROT_FLAGS),
        "rot_bytes": sum(rot[name]["bytes_once"] for name in _ROT_FLAGS),
        "pii_files": record.flags.get("hasPii", _ZERO_COUNTS)["files"],
    }
    difference = tables["reconciliation"][-1]
    texts = tables["texts"]
    cutoffs = [day for field, day in record.clock.items() if field.startswith("obsoleteBefore#")]
    return {
        "run": run,
        "version": reshelve.__version__,
        "started": datetime.fromisoformat(record.started),
        "sources": [row["source"].rstrip("/\\") or "/" for row in texts if "source" in row],
        "warnings": [row["warning"] for row in texts if "warning" in row],
        **texts[-1],
        "tables": tables,
        "max_rows": MAX_ROWS,
        "found": _ZERO_COUNTS | record.found,
        "outcome_counts": {
            outcome: record.outcomes.get(outcome, _ZERO_COUNTS) for outcome in OUTCOMES
        },
        "recorded": bool(record.layers),
        "balanced": run.balanced and not difference["files"] and not difference["bytes"],
        "totals": totals,
        "rot": rot,
        "checked_categories": checked_categories,
        "cutoff": cutoffs[0][:10] if cutoffs else None,
        "has_pii_scan": "pii_found" in tables,
        "redacts": any(field.startswith("redactionCounts#") for field in record.fields),
        "unchecked": sum(row["files"] for row in tables.get("pii_unchecked", ())),
        "invalid_name_count": tables["names"][0]["items"],
    }


def _build_chart_context(tables: Tables, totals: Row) -> dict[str, Any]:
    summed_columns = ("files", "bytes")
    return {
        "ages": charts.build_age_rows(tables["by_age"]),
        "undated": sum(row["files"] for row in tables["by_age"] if row["years"] is None),
        "sizes": charts.build_size_rows(tables["by_size"]),
        "types": charts.append_remainder_row(
            tables["by_type"], totals, "All others", summed_columns
        ),
        "owners": charts.append_remainder_row(
            tables["by_owner"], totals, "All others", summed_columns
        ),
        "folders": charts.build_top_directory_rows(tables["tree"], totals),
        "treemap": charts.build_treemap(tables["tree"], totals),
    }
