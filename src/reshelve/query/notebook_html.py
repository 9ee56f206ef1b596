"""HTML rendering for notebooks. All text is escaped, and masked as in the run's reports."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from reshelve.console.formatting import NumericText, escape_control_characters
from reshelve.console.progress import format_size
from reshelve.console.units import format_flag_label
from reshelve.history.run_records import Counts, RunRecord
from reshelve.query.masking import mask_pii

MAX_SHOWN_ROWS = 5


def render_run(
    record: RunRecord, failed_count: int, is_balanced: bool, failures: Sequence[tuple[Any, ...]]
) -> str:
    kinds = [
        item_kind
        for item_kind in ("files", "subfiles", "folders", "other")
        if record.found.get(item_kind)
    ]

    def build_row(label: str, counts: Counts) -> list[str]:
        return [
            label,
            *(format_count(counts[item_kind]) for item_kind in kinds),
            NumericText(format_size(counts["bytes"])),
        ]

    status_parts: list[str] = [record.status]
    if failed_count:
        status_parts.append(f"{failed_count:,} failed")
    if record.outcomes:
        status_parts.append("the totals balance" if is_balanced else "THE TOTALS DO NOT BALANCE")
    locations = " → ".join(filter(None, [", ".join(record.source), record.output]))
    outcomes = [build_row(outcome, counts) for outcome, counts in record.outcomes.items()]
    if outcomes:
        outcomes.append(build_row("found", record.found))
    flags = [
        (
            format_flag_label(flag),
            format_count(counts["files"]),
            NumericText(format_size(counts["bytes"])),
        )
        for flag, counts in record.flags.items()
    ]
    changes = [
        (change.replace("_", " "), format_count(item_count))
        for change, item_count in record.changes.items()
    ]
    notes = [record.message] if record.message else []
    if record.left_out:
        notes.append(f"Left out: {record.left_out:,} files or folders")
    notes += [f"Warning: {warning}" for warning in record.warnings]
    return "".join(
        [
            render_heading(
                record, "Dry run" if record.dry_run else "Run", ", ".join(status_parts), locations
            ),
            render_table(["outcome", *kinds, "size"], outcomes),
            render_table(["flag", "files", "size"], flags),
            render_table(["change", "items"], changes),
            render_table(
                ["why it failed", "items", "example"],
                [
                    (reason, format_count(item_count), example)
                    for reason, item_count, example in failures[:MAX_SHOWN_ROWS]
                ],
            ),
            render_more(len(failures), "failures()"),
            *(f"<p>{_escape_text(note)}</p>" for note in mask_pii(record, notes)),
        ]
    )


def render_heading(record: RunRecord, title: str, status_text: str, locations: str) -> str:
    job, locations = map(_escape_text, mask_pii(record, [record.job, locations]))
    return (
        f"<p><b>{title} of “{job}”: {status_text}</b><br>"
        f"<small>{locations}<br>{record.run_id}</small></p>"
    )


def render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    alignments = ["right" if isinstance(cell, NumericText) else "left" for cell in rows[0]]

    def render_row(tag: str, cells: Iterable[str]) -> str:
        pairs = zip(alignments, cells, strict=True)
        elements = (
            f'<{tag} style="text-align:{alignment}">{_escape_text(cell)}</{tag}>'
            for alignment, cell in pairs
        )
        return f"<tr>{''.join(elements)}</tr>"

    return (
        '<table style="display:inline-table;vertical-align:top;margin:0 2em 1em 0">'
        f"<thead>{render_row('th', header)}</thead>"
        f"<tbody>{''.join(render_row('td', row) for row in rows)}</tbody></table>"
    )


def render_more(row_count: int, attribute: str) -> str:
    """Return a note that `attribute` has the rows beyond `MAX_SHOWN_ROWS`, if there are any."""
    return (
        f"<p><code>.{attribute}</code> has {row_count - MAX_SHOWN_ROWS:,} more.</p>"
        if row_count > MAX_SHOWN_ROWS
        else ""
    )


def format_count(number: int) -> NumericText:
    return NumericText(f"{number:,}")


def _escape_text(text: str) -> str:
    # Jupyter typesets text between two dollar signs as math, unless they are in separate elements.
    return escape(escape_control_characters(text)).replace("$", "<span>$</span>")
