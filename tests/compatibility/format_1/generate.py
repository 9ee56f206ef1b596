"""Generate `history.tar.xz` and `expected.json` with reshelve 0.1.0, which writes format 1.

Both files are evidence of what that release stored. Never regenerate them to make a test pass, and
never with later code. To add a case, run this on Linux, from the root of the repository:

    git worktree add /tmp/reshelve-0.1.0 30f551c
    python3.14 -m venv /tmp/reshelve-0.1.0/.venv
    /tmp/reshelve-0.1.0/.venv/bin/pip install /tmp/reshelve-0.1.0
    /tmp/reshelve-0.1.0/.venv/bin/python tests/compatibility/format_1/generate.py

Root needs `setpriv`. The history records the name of the user who owns the source files.

The archive holds `history`, `sources`, `outputs`, `jobs` and `reviews`. All content is invented.
Each `create_*` function says which stored structures its jobs add.
"""

import io
import json
import os
import signal
import subprocess
import sys
import tarfile
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import tomli_w
from snapshot import (
    ARCHIVE_PATH,
    EXPECTED_PATH,
    HISTORY_DIRECTORY,
    ROOT,
    convert_to_json,
    create_root,
    extract_archive,
    read_workbook,
    run_cli,
    serialize_frame,
    serialize_verification,
)

import reshelve

SOURCES, OUTPUTS, JOBS = ROOT / "sources", ROOT / "outputs", ROOT / "jobs"
SIDECAR_SUFFIX = ".metadata.properties.xml"
#: Extraction resets creation times. With this stage, documents' metadata does not depend on them.
SET_CREATED = {"type": "set", "field": "created", "expression": "#{rd.modifieddate}"}
#: Runs a job, and sends itself a signal just before the nth rename into the output.
SIGNAL_SCRIPT = """
import os, sys
import reshelve

job_path, history, output, signal_number, rename_limit = sys.argv[1:]
renames = []

def count_rename(event, arguments):
    if event == "os.rename" and os.fsdecode(arguments[1]).startswith(output):
        renames.append(arguments)
        if len(renames) == int(rename_limit):
            os.kill(os.getpid(), int(signal_number))

sys.addaudithook(count_rename)
reshelve.Job.load(job_path).run(history=history)
"""


def write_files(directory, files, year=2024):
    """Write `files`, and set their modification time, and that of all directories, in `year`."""
    timestamp = datetime(year, 3, 4, 5, 6, 7, tzinfo=UTC).timestamp()
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(path, (timestamp, timestamp))
    for path, _, _ in directory.walk():
        os.utime(path, (timestamp, timestamp))


def write_job(name, *stages, source=None, output=None, **tables):
    """Write `jobs/NAME.toml`, by default from `sources/NAME` to BFS in `outputs/NAME`."""
    if not isinstance(output, list):
        output = {"type": "bfs", "path": f"../outputs/{name}", **(output or {})}
    source = {"type": "filesystem", "path": f"../sources/{name}", **(source or {})}
    job = {"source": source, "stage": list(stages), "output": output, **tables}
    JOBS.mkdir(exist_ok=True)
    (JOBS / f"{name}.toml").write_text(tomli_w.dumps(job))


def run_job(name, *options, **cli_options):
    run_cli("run", JOBS / f"{name}.toml", *options, **cli_options)


def build_sidecar(**properties):
    """Return an XML sidecar. An underscore in a key of `properties` stands for a colon."""
    properties = {"cm_created": "2020-01-02T03:04:05.000Z", **properties}
    entries = "".join(
        f'<entry key="{key.replace("_", ":")}">{value}</entry>' for key, value in properties.items()
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        '<!DOCTYPE properties SYSTEM "http://java.sun.com/dtd/properties.dtd">\n'
        f"<properties>{entries}</properties>\n"
    )


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name, (2020, 1, 2, 0, 0, 0)), content)
    return buffer.getvalue()


def create_finance():
    """A dry run, layers with drops, changes, a prune, left_out, clock fields and stage memory."""
    source = SOURCES / "finance"
    write_files(source, {"Archive/ledger-1999.txt": "Ledger of 1999"}, year=1999)
    write_files(
        source,
        {
            "Budget/plan.txt": "Budget plan, first draft",
            "Budget/forecast.txt": "Forecast: 12 widgets",
            "Budget/forecast copy.txt": "Forecast: 12 widgets",
            "Budget/memo-b.txt": "Memo B",
            "Budget/memo-c.txt": "Memo C",
            "Budget/plan.bak": "Excluded by the source",
            "adopted.txt": "Already in the output",
            "café: menu?.txt": "A name that the output must change",
            "hold.tmp": "On legal hold",
            "misfiled.txt": "Moves to the archive",
            "removed-first.txt": "Removed and pruned",
            "removed-last.txt": "Removed, and not pruned yet",
            "scratch.tmp": "Trivial",
            # With fewer unchanged rows, the last run would start a new list of layers.
            **{f"receipt-{number}.txt": f"Receipt {number}" for number in range(1, 5)},
        },
    )
    (source / "link").symlink_to("adopted.txt")
    os.utime(source / "link", (1_700_000_000, 1_700_000_000), follow_symlinks=False)
    (source / "Budget/forecast copy.txt").chmod(0o600)
    write_files(OUTPUTS / "finance", {"adopted.txt": "Already in the output"})
    is_memo = "startsWith('#{rd.filename}', 'memo-')"
    write_job(
        "finance",
        {"type": "protect", "paths": ["hold.tmp"]},
        SET_CREATED,
        {"type": "hash", "algorithm": "md5"},
        {"type": "duplicates", "action": "skip"},
        {"type": "trivial", "extensions": ["tmp"], "action": "skip"},
        {"type": "obsolete", "before": "20 years"},
        {"type": "set", "name": "clock", "field": "migratedAt", "expression": "now()"},
        {
            "type": "set",
            "name": "memo",
            "field": "name",
            "expression": "'memo.txt'",
            "when": is_memo,
        },
        {"type": "rename_duplicates"},
        source={"exclude": ["*.bak"]},
        mapping=[{"source": "md5", "target": "cm:description"}],
    )
    run_job("finance", "--dry-run")
    run_job("finance")
    (source / "misfiled.txt").rename(source / "Archive/misfiled.txt")
    (source / "removed-first.txt").unlink()
    write_files(source, {"Budget/plan.txt": "Budget plan, final", "added.txt": "Added later"})
    run_job("finance")
    run_job("finance", "--prune")
    (source / "removed-last.txt").unlink()
    write_files(source, {})
    run_job("finance")


def create_versions():
    """Version series from a BFS source, in zip batches, and the memory of both connectors."""
    write_files(
        SOURCES / "versions",
        {
            f"contracts{SIDECAR_SUFFIX}": build_sidecar(type="cm:folder", cm_name="Signed deals"),
            "contracts/lease.txt": "Lease, third version",
            f"contracts/lease.txt{SIDECAR_SUFFIX}": build_sidecar(cm_title="Lease"),
            "contracts/lease.txt.v1": "Lease, first version",
            f"contracts/lease.txt{SIDECAR_SUFFIX}.v1": build_sidecar(cm_title="Draft"),
            "contracts/lease.txt.v2": "Lease, second version",
            f"contracts/lease.txt{SIDECAR_SUFFIX}.v2": build_sidecar(cm_title="Revision"),
            "policy.txt": "Travel policy",
            f"policy.txt{SIDECAR_SUFFIX}": build_sidecar(cm_author="Example Author"),
            "terms.txt": "Terms of sale",
            f"terms.txt{SIDECAR_SUFFIX}": build_sidecar(cm_addressees="sales,legal"),
        },
    )
    write_job(
        "versions",
        source={"type": "bfs", "multi_valued": ["cm:addressees"]},
        output={"batch_size": 2, "zip": True},
        mapping=[{"source": "cm:author", "target": "cm:description"}],
    )
    run_job("versions")


def create_mailroom():
    """Sub-files, the text store and its index, PII masks, and a job with two outputs."""
    minutes = " ".join(f"Item {number} was approved." for number in range(30))
    write_files(
        SOURCES / "mailroom",
        {
            "bundle.zip": build_zip(
                {"inner/note.txt": "A note in a zip", "nested.zip": build_zip({"deep.txt": "Deep"})}
            ),
            "letter.html": "<html><body><p>Write to sam.sample@example.com</p></body></html>",
            "from sam.sample@example.com .txt": "The file name holds an address",
            "minutes.txt": minutes,
            "minutes revised.txt": minutes + " Closed.",
        },
    )
    write_job(
        "mailroom",
        {"type": "subfiles"},
        SET_CREATED,
        {"type": "extract_text"},
        {"type": "near_duplicates"},
        {"type": "pii"},
        output=[
            {"type": "bfs", "path": "../outputs/mailroom"},
            {"type": "idx", "path": "../outputs/mailroom-index", "include_unmapped": False},
        ],
    )
    run_job("mailroom")


def create_redacted():
    """Term lists with own and shared parts, term masks, and the redact output's memory."""
    write_files(
        SOURCES / "redacted",
        {
            "Jo Fictional/offer.txt": "Offer for Jo Fictional, at jo.fictional@example.com today",
            "kim@example.com/contact.txt": "Please write to kim@example.com about the order",
            "kim@example.com/agenda.txt": "An agenda with no personal data",
            "reply.txt": "Please reply to lou@example.com about the order",
            "notice.txt": "A notice with no personal data",
        },
    )
    write_job(
        "redacted",
        SET_CREATED,
        {"type": "redaction_terms", "codes": ["EMAIL"], "terms": ["Jo Fictional"]},
        output={"type": "redact"},
    )
    run_job("redacted")


def create_consumed():
    """Two consumed runs, the first deleted by its importer, and a duplicate of another job's."""
    source = SOURCES / "consumed"
    write_files(
        source,
        {
            "order-1.txt": "Order 1",
            "order-2.txt": "Order 2",
            "forecast.txt": "Forecast: 12 widgets",
        },
    )
    duplicates = {"type": "duplicates", "scope": "enterprise", "action": "skip"}
    write_job("consumed", SET_CREATED, duplicates, output={"consumed": True})
    run_job("consumed")
    for path in (OUTPUTS / "consumed/run-0001").iterdir():
        path.unlink()
    (OUTPUTS / "consumed/run-0001").rmdir()
    write_files(source, {"order-2.txt": "Order 2, amended", "order-3.txt": "Order 3"})
    run_job("consumed")


def create_sync():
    """A two-way sync pair with stage memory, after an edit on each side."""
    write_files(SOURCES / "office", {"rota.txt": "Rota", "prices.txt": "Prices"})
    write_files(SOURCES / "branch", {"stock.txt": "Stock", "stock copy.txt": "Stock"})
    for name, other in (("office", "branch"), ("branch", "office")):
        write_job(
            name,
            {"type": "duplicates"},
            {"type": "two_way_sync", "other_job": other},
            output={"type": "filesystem", "path": f"../sources/{other}"},
        )
    run_job("office", JOBS / "branch.toml")
    write_files(SOURCES / "branch", {"rota.txt": "Rota, edited at the branch"}, year=2025)
    write_files(SOURCES / "office", {"prices.txt": "Prices, edited at the office"}, year=2025)
    run_job("office", JOBS / "branch.toml")


def create_failures():
    """A failure in each step, and the inventory that is saved for --retry-failed."""
    source = SOURCES / "failures"
    write_files(
        source,
        {
            "good.txt": "Delivered",
            "unreadable/inside.txt": "In a directory that the crawl cannot list",
            "stage-error.txt": "The divisor is zero",
            "finding.exe": "Fails a rule",
            "mapping.txt": "Its date does not convert",
            "output.txt": "Its list holds the separator",
            "write.txt": "Another file is at its target",
            "filtered.txt": "Skipped by a filter",
        },
    )
    write_files(OUTPUTS / "failures", {"write.txt": "Not written by this job"})
    write_job(
        "failures",
        SET_CREATED,
        {"type": "hash", "algorithm": "sha1"},
        {"type": "filter", "keep": "'#{rd.filename}' != 'filtered.txt'"},
        {
            "type": "set",
            "name": "divide",
            "field": "ratio",
            "expression": "1 / (#{rd.filelength} - 19)",
            "when": "'#{rd.filename}' == 'stage-error.txt'",
        },
        {"type": "trivial", "extensions": ["exe"], "action": "fail"},
        mapping=[
            {
                "expression": "if('#{rd.filename}' == 'mapping.txt', 'soon', '2024-01-02')",
                "target": "cm:from",
                "type": "date",
            },
            {
                "expression": "if('#{rd.filename}' == 'output.txt', 'a,b;c', 'a;b')",
                "target": "cm:addressees",
                "multiple": True,
                "separator": ";",
            },
        ],
    )
    # Without its capabilities, root is subject to file permissions.
    prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--"]
    (source / "unreadable").chmod(0)
    try:
        run_job("failures", exit_status=1, prefix=prefix)
    finally:
        (source / "unreadable").chmod(0o755)


def create_stopped():
    """A run that a finding stops before it writes."""
    write_files(SOURCES / "stopped", {"report.txt": "Report", "forbidden.exe": "Stops the job"})
    write_job("stopped", {"type": "trivial", "extensions": ["exe"], "action": "fail_job"})
    run_job("stopped", exit_status=3)


def create_interrupted():
    """A run ended by SIGINT, and one killed between announcing and confirming ledger entries."""
    for name in ("cancelled", "killed"):
        write_files(SOURCES / name, {f"page-{n}.txt": f"Page {n}" for n in range(1, 9)})
    # A paused document ends a commit, so the commits hold pages 1-3, 4-6 and 7-8. Each page takes
    # two renames, so the 12th is the last of the second commit.
    pause = {"type": "pause", "seconds": 0.001, "when": "matches('#{rd.filename}', '.*[36].txt')"}
    for name, signal_number, rename_limit in (
        ("cancelled", signal.SIGINT, 7),
        ("killed", signal.SIGKILL, 12),
    ):
        write_job(name, SET_CREATED, pause)
        arguments = (
            JOBS / f"{name}.toml",
            HISTORY_DIRECTORY,
            OUTPUTS,
            signal_number.value,
            rename_limit,
        )
        command = [sys.executable, "-c", SIGNAL_SCRIPT, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, timeout=120)
        assert result.returncode == -signal_number, result.stderr


def create_reviewed():
    """A scan, review snapshots of documents and of directories, and a job that applies both."""
    source = SOURCES / "reviewed"
    write_files(
        source,
        {
            "Backup/sketch.txt": "A sketch",
            "Drafts/sketch.txt": "A sketch",
            "Final/guide.txt": "A guide",
            "Final/guide copy.txt": "A guide",
            "Final/contacts.txt": "Write to lee.placeholder@example.com",
            "empty.txt": "",
        },
    )
    run_cli("scan", source, "--pii")
    returned_directory = ROOT / "reviews/returned"
    returned_directory.mkdir(parents=True)
    for name, options, decisions, new_names in (
        ("documents", [], {"guide copy.txt": "skip"}, {"guide.txt": "handbook"}),
        ("directories", ["--folders", 1], {"Drafts": "skip"}, {}),
    ):
        workbook = ROOT / f"reviews/{name}.xlsx"
        run_cli("review", "--out", workbook, *options)
        read_workbook(workbook).with_columns(
            pl.col("Name").replace_strict(values, default="").alias(column)
            for column, values in (("Keep or skip", decisions), ("New name", new_names))
        ).write_csv(returned_directory / f"{name}.csv")
    write_job("reviewed", SET_CREATED, {"type": "review", "file": "../reviews/returned"})
    run_job("reviewed")


def check_structures():
    """Fail unless the history has each kind of file that format 1 stores."""
    for pattern in (
        "runs/*/changes-*.parquet",
        "runs/*/progress-*.parquet",
        "layers/*/drops-*.parquet",
        "layers/*-plan/rows-*.parquet",
        "jobs/*/inventory/*.parquet",
        "jobs/*/left_out/*.parquet",
        "jobs/*/memory/*/*.parquet",
        "cache/*/*/*.parquet",
        "text/index/*/*.parquet",
        "text/??/*.txt",
        "reviews/*/documents-*.parquet",
        "reviews/*/rows-*.parquet",
        "../outputs/killed/.reshelve-*/*/*/page-*",
    ):
        assert any(HISTORY_DIRECTORY.glob(pattern)), f"no file matches {pattern}"
    records = [json.loads(path.read_text()) for path in HISTORY_DIRECTORY.glob("runs/*/run.json")]
    assert any(len(record["layers"]) >= 3 for record in records)
    indexes = HISTORY_DIRECTORY.glob("jobs/*/ledger/index.json")
    assert any(json.loads(path.read_text())["unconfirmed"] for path in indexes)


def write_archive():
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(ARCHIVE_PATH, "w:xz", preset=9) as archive:
        for path in sorted(ROOT.iterdir()):
            archive.add(path, path.name, filter=remove_owner)


def record_expected():
    """Return what this release reads from the extracted archive."""
    history = reshelve.History(HISTORY_DIRECTORY)
    runs = history.runs()
    job_names = runs["job"].unique(maintain_order=True)

    def select_view(view, run=None):
        frame = history.sql(f"FROM {view}", run=run)
        # These undocumented columns are hashes that depend on the version of DuckDB.
        return serialize_frame(frame.drop("file_key", "row_key", strict=False))

    # The runs on which each named query has something to report.
    query_jobs = {
        "access_widened": ["finance"],
        "by_age": ["finance"],
        "by_folder": ["finance", "redacted"],
        "by_owner": ["finance"],
        "by_size": ["finance"],
        "by_type": ["finance", "versions"],
        "changes": ["finance", "consumed"],
        "compare_runs": ["finance", "consumed"],
        "duplicate_folders": ["scan"],
        "duplicate_groups": ["finance", "scan"],
        "duplicates": ["finance", "consumed"],
        "errors": ["failures"],
        "largest": ["mailroom"],
        "left_out": ["finance"],
        "name_problems": ["finance"],
        "overview": ["mailroom", "failures", "killed"],
        "permissions": ["consumed"],
        "pii_by_folder": ["scan"],
        "pii_by_kind": ["mailroom"],
        "reconciliation": ["finance", "killed"],
        "redactions": ["redacted"],
        "rot": ["finance", "scan"],
        "targets": ["versions", "mailroom", "redacted"],
        "text_coverage": ["mailroom"],
        "throughput": ["finance"],
    }
    explained_paths = (
        "Budget/forecast copy.txt",
        "misfiled.txt",
        "removed-first.txt",
        "contracts/lease.txt.v1",
        "bundle.zip_files/inner/note.txt",
        "run-0001/order-2.txt",
        "page-5.txt",
    )
    expected = {
        "history_views": {
            view: select_view(view)
            for view in ("runs", "steps", "documents", "delivered", "run_changes", "left_out")
        },
        "run_views": {
            view: {name: select_view(view, name) for name in names}
            for view, names in {
                "latest": ["finance", "killed"],
                "inventory": ["finance", "mailroom", "redacted", "scan"],
                "files": ["versions"],
                "earlier_inventory": ["finance"],
                "this_run": ["stopped", "killed"],
            }.items()
        },
        "summaries": {run_id: history.run(run_id).summary() for run_id in runs["run_id"]},
        "documents": {name: serialize_frame(history.run(name).documents) for name in job_names},
        "queries": {
            query: {name: serialize_frame(history.query(query, run=name)) for name in names}
            for query, names in query_jobs.items()
        },
        "explain": {path: serialize_frame(history.explain(path)) for path in explained_paths},
        "texts": serialize_frame(
            history.sql(
                "SELECT source_path, fields['content'][1] AS text FROM latest "
                "WHERE fields['content'] IS NOT NULL",
                run="mailroom",
            ).with_columns(pl.col("text").map_elements(read_text, pl.String))
        ),
        "runs_command": json.loads(run_cli("runs", "--json")),
        "review": serialize_frame(read_workbook(ROOT / "reviews/documents.xlsx").drop("Review id")),
        "verify": {
            name: serialize_verification(history.verify(name, source=True))
            for name in job_names
            if name not in ("scan", "stopped")
        },
    }
    return convert_to_json(expected)


def read_text(path):
    return Path(path).read_text("utf-8")


def format_json(value, depth=0):
    """Return JSON with one line for each table row or run summary."""
    if isinstance(value, dict) and value and "run_id" not in value:
        lines = [
            f"{json.dumps(key)}: {format_json(item, depth + 1)}" for key, item in value.items()
        ]
        opening, closing = "{}"
    elif isinstance(value, list) and value and isinstance(value[0], list | dict):
        lines = [json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    body = ",\n".join(" " * (depth + 1) + line for line in lines)
    return f"{opening}\n{body}\n{' ' * depth}{closing}"


def main():
    if reshelve.__version__ != "0.1.0":
        sys.exit(f"reshelve 0.1.0 is required, but {reshelve.__version__} is installed")
    with create_root():
        create_finance()
        create_versions()
        create_mailroom()
        create_redacted()
        create_consumed()
        create_sync()
        create_failures()
        create_stopped()
        create_reviewed()
        create_interrupted()
        check_structures()
        write_archive()
    with extract_archive():
        EXPECTED_PATH.write_text(format_json(record_expected()) + "\n", "utf-8")


if __name__ == "__main__":
    main()
