"""A history that release 0.1.0 wrote must open, verify and continue in every later release.

`format_1/generate.py` describes the jobs in it. These tests use only the command line and the
documented Python API. Results may gain columns and keys; recorded values must not change.

Extraction gives each source file a new inode, change time and creation time, as restoring a backup
does. A run therefore reads the sources again, and rewrites `cm:created` in directories' sidecars.
"""

import json
import os
import re
import shutil
import zipfile
from collections import Counter

import pytest

import reshelve
from compatibility.format_1.snapshot import (
    EXPECTED_PATH,
    HISTORY_DIRECTORY,
    ROOT,
    convert_to_json,
    extract_archive,
    read_files,
    read_workbook,
    run_cli,
    serialize_frame,
    serialize_verification,
)

EXPECTED = json.loads(EXPECTED_PATH.read_text("utf-8"))
SOURCES, OUTPUTS, JOBS = ROOT / "sources", ROOT / "outputs", ROOT / "jobs"
SIDECAR_SUFFIX = ".metadata.properties.xml"
#: Columns that a named query words or estimates itself, and that later releases may improve.
DERIVED_COLUMNS = {
    "access_widened": {"how", "readers", "readers_there"},
    "errors": {"cause", "documents"},
    "name_problems": {"problem"},
    "reconciliation": {"line"},
    "throughput": {"percent", "files_per_second", "mb_per_second"},
}
#: The libraries with which the stored term lists were made. Other versions invalidate the lists.
DETECTOR_VERSIONS = {
    "presidio-analyzer": "2.2.366",
    "phonenumbers": "9.0.46",
    "tldextract": "5.4.0",
}


@pytest.fixture(autouse=True)
def _extracted_archive():
    with extract_archive():
        yield


def open_history():
    return reshelve.History(HISTORY_DIRECTORY)


def run_job(name, **options):
    run = reshelve.Job.load(JOBS / f"{name}.toml").run(history=HISTORY_DIRECTORY, **options)
    assert (run.status, run.balanced) == ("complete", True)
    return run


def run_sync():
    return [run_job(name) for name in ("office", "branch")]


def get_column(run, column):
    """Return `column` by source path, for all rows of `run` except directories."""
    rows = run.documents.iter_rows(named=True)
    return {row["source_path"]: row[column] for row in rows if row["kind"] != "folder"}


def get_paths(run, outcome):
    return {path for path, value in get_column(run, "outcome").items() if value == outcome}


def get_changes(job_name):
    changes = open_history().query("changes", run=job_name)
    return set(changes.select("change", "source_path", "pruned").rows())


def read_output(name=""):
    """Return the files in `outputs/NAME`, without the creation times of directories."""
    files = read_files(OUTPUTS / name)
    for path, content in files.items():
        if (OUTPUTS / name / path.removesuffix(SIDECAR_SUFFIX)).is_dir():
            files[path] = re.sub(rb'(?<="cm:created">)[^<]*', b"", content)
    return files


def diff_files(before, after):
    """Return the paths that were added, removed or modified."""
    return {path for path in {*before, *after} if before.get(path) != after.get(path)}


def include_sidecars(*paths):
    return {path + suffix for path in paths for suffix in ("", SIDECAR_SUFFIX)}


def read_history_files():
    """Return the history's files, except lock files, which readers may create."""
    files = read_files(HISTORY_DIRECTORY)
    return {path: content for path, content in files.items() if not path.startswith("locks/")}


@pytest.fixture
def _unmodified_history(_extracted_archive):
    before = read_history_files()
    yield
    assert diff_files(before, read_history_files()) == set()


read_only = pytest.mark.usefixtures("_unmodified_history")


def count_rows(table, columns):
    rows = (dict(zip(table["columns"], row, strict=True)) for row in table["rows"])
    return Counter(
        json.dumps({name: row[name] for name in columns}, sort_keys=True) for row in rows
    )


def filter_rows(table, run_ids):
    index = table["columns"].index("run_id")
    return {**table, "rows": [row for row in table["rows"] if row[index] in run_ids]}


def assert_rows_equal(actual, expected, label, ignored_columns=()):
    """Compare two serialized tables in any row order, on the columns of `expected`."""
    columns = [name for name in expected["columns"] if name not in ignored_columns]
    assert expected["rows"], f"{label}: no rows were recorded"
    assert set(columns) - set(actual["columns"]) == set(), label
    assert count_rows(actual, columns) == count_rows(expected, columns), label


def assert_frame_equal(frame, expected, label, ignored_columns=()):
    assert_rows_equal(serialize_frame(frame), expected, label, ignored_columns)


def select_keys(actual, expected):
    """Return `actual` without the keys that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_keys(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_keys, actual, expected, strict=True))
    return actual


def assert_history_views_match():
    history = open_history()
    for view, expected in EXPECTED["history_views"].items():
        assert_frame_equal(history.sql(f"FROM {view}"), expected, view)


def assert_verification_matches(job_name):
    actual = serialize_verification(open_history().verify(job_name, source=True))
    expected = EXPECTED["verify"][job_name]
    assert (actual["ok"], actual["counts"]) == (expected["ok"], expected["counts"]), job_name
    assert sorted(actual["problems"]["rows"]) == sorted(expected["problems"]["rows"]), job_name


def assert_output_verifies(job_name):
    verification = open_history().verify(job_name, source=True)
    assert verification.ok, verification.problems.rows()


# Reading


@read_only
def test_views_return_the_recorded_rows():
    assert_history_views_match()
    history = open_history()
    for view, tables in EXPECTED["run_views"].items():
        for job_name, expected in tables.items():
            frame = history.sql(f"FROM {view}", run=job_name)
            assert_frame_equal(frame, expected, f"{view} of {job_name}")


@read_only
def test_runs_have_the_recorded_summaries_and_documents():
    history = open_history()
    assert_frame_equal(history.runs(), EXPECTED["history_views"]["runs"], "runs")
    for run_id, expected in EXPECTED["summaries"].items():
        assert select_keys(convert_to_json(history.run(run_id).summary()), expected) == expected
    for job_name, expected in EXPECTED["documents"].items():
        assert_frame_equal(history.run(job_name).documents, expected, job_name)


@read_only
def test_commands_list_the_recorded_runs():
    expected = EXPECTED["runs_command"]
    assert select_keys(json.loads(run_cli("runs", "--json")), expected) == expected
    sizes = json.loads(run_cli("history", "--json"))
    assert (sizes["runs"], sizes["jobs"]) == (21, 13)


@read_only
def test_named_queries_return_the_recorded_rows():
    history = open_history()
    for query, tables in EXPECTED["queries"].items():
        for job_name, expected in tables.items():
            frame = history.query(query, run=job_name)
            label = f"{query} of {job_name}"
            assert_frame_equal(frame, expected, label, DERIVED_COLUMNS.get(query, ()))


@read_only
def test_explain_returns_the_recorded_rows():
    history = open_history()
    for path, expected in EXPECTED["explain"].items():
        assert_frame_equal(history.explain(path), expected, path)


@read_only
def test_content_field_names_the_stored_text():
    history = open_history()
    paths = history.sql("SELECT source_path, fields['content'][1] FROM latest", run="mailroom")
    texts = {name: (ROOT / path).read_text("utf-8") for name, path in paths.rows() if path}
    assert texts == dict(EXPECTED["texts"]["rows"])


@read_only
@pytest.mark.parametrize(
    ("job_name", "visible_text", "masked_text"),
    [
        ("mailroom", "minutes revised.txt", "sam.sample@example.com"),
        ("redacted", "offer.txt", "Jo Fictional"),
    ],
)
def test_report_applies_the_stored_masks(job_name, visible_text, masked_text, tmp_path):
    history = open_history()
    assert masked_text in str(history.query("largest", run=job_name, unmasked=True).rows())
    page = history.report(job_name, out=tmp_path / "report.html").read_text("utf-8")
    assert visible_text in page
    assert masked_text not in page


@read_only
def test_report_has_the_stored_clock_field(tmp_path):
    history = open_history()
    table = EXPECTED["documents"]["scan"]
    index = table["columns"].index("obsoleteBefore")
    (cutoff,) = {row[index] for row in table["rows"]} - {None}
    assert cutoff in history.report("scan", out=tmp_path / "report.html").read_text("utf-8")


def test_review_lists_the_recorded_documents(tmp_path):
    reshelve.review(tmp_path / "review.xlsx", "scan", history=HISTORY_DIRECTORY)
    assert_frame_equal(read_workbook(tmp_path / "review.xlsx"), EXPECTED["review"], "review")


# Verifying


@read_only
def test_verify_returns_the_recorded_counts():
    for job_name in EXPECTED["verify"]:
        assert_verification_matches(job_name)


def test_verify_command_detects_modified_files():
    (OUTPUTS / "finance/added.txt").write_text("Added LATER")
    (SOURCES / "finance/receipt-1.txt").write_text("Receipt 9")
    result = json.loads(run_cli("verify", "finance", "--source", "--json", exit_status=1))
    assert {(item["status"], item["part"], item["path"]) for item in result["problems"]} == {
        ("changed", "file", "added.txt"),
        ("changed", "source", "receipt-1.txt"),
    }


# Continuing


@pytest.mark.parametrize("job_name", ["finance", "mailroom", "redacted", "consumed", "reviewed"])
def test_rerun_writes_no_document(job_name):
    targets, output = get_column(open_history().run(job_name), "target"), read_output()
    run = run_job(job_name)
    assert run.ok
    assert len(run.beside) == (1 if job_name == "mailroom" else 0)
    for output_run in (run, *run.beside):
        assert get_paths(output_run, "written") == set()
    assert get_column(run, "target") == targets
    assert diff_files(output, read_output()) == set()
    # A duplicated job or ledger entry would add rows. Directories' sidecars have new hashes.
    delivered = open_history().sql("FROM delivered")
    expected = EXPECTED["history_views"]["delivered"]
    assert_frame_equal(delivered, expected, "delivered", {"run_id", "sidecar_hash"})


def test_rerun_keeps_the_zip_batches():
    # A zip is built again, with the same members, once its sources have new change times.
    output = read_output("versions")
    assert run_job("versions").ok
    assert diff_files(output, read_output("versions")) == set()
    assert run_job("versions").count("written") == 0
    assert_verification_matches("versions")


def test_delta_writes_only_the_edits_and_keeps_earlier_runs():
    output = read_output("finance")
    (SOURCES / "finance/receipt-1.txt").write_text("Receipt 1, corrected")
    (SOURCES / "finance/new.txt").write_text("New")
    run = run_job("finance")
    assert get_paths(run, "written") == {"receipt-1.txt", "new.txt"}
    assert diff_files(output, read_output("finance")) == include_sidecars(
        "receipt-1.txt", "new.txt"
    )
    # The link has no hash, so its new inode counts as a change.
    assert get_changes("finance") - {("changed", "link", False)} == {
        ("changed", "receipt-1.txt", False),
        ("added", "new.txt", False),
        ("removed", "removed-last.txt", False),
    }
    assert_output_verifies("finance")
    for view in ("runs", "documents", "run_changes"):
        table = serialize_frame(open_history().sql(f"FROM {view}"))
        earlier_rows = filter_rows(table, EXPECTED["summaries"])
        assert_rows_equal(earlier_rows, EXPECTED["history_views"][view], view)


def test_stages_keep_their_earlier_decisions():
    # Without stage memory, the shorter path would be the original, and memo-a.txt be memo.txt.
    budget = SOURCES / "finance/Budget"
    shutil.copy2(budget / "forecast.txt", budget / "f.txt")
    (budget / "memo-a.txt").write_text("Memo A")
    run = run_job("finance")
    assert get_column(run, "baseParentID")["Budget/f.txt"] == str(budget / "forecast.txt")
    targets = get_column(run, "target")
    assert [targets[f"Budget/memo-{letter}.txt"] for letter in "abc"] == [
        "Budget/memo (2).txt",
        "Budget/memo.txt",
        "Budget/memo (1).txt",
    ]


def test_prune_deletes_only_files_that_the_job_wrote():
    output = read_output("finance")
    (SOURCES / "finance/adopted.txt").unlink()
    (SOURCES / "finance/receipt-1.txt").unlink()
    run_job("finance", prune=True)
    deleted = output.keys() - read_output("finance").keys()
    assert deleted == include_sidecars("removed-last.txt", "receipt-1.txt")
    assert ("removed", "adopted.txt", False) in get_changes("finance")


def test_new_version_joins_its_series_and_new_document_starts_a_batch():
    source = SOURCES / "versions"
    for suffix in ("", SIDECAR_SUFFIX):
        shutil.copy2(
            source / f"contracts/lease.txt{suffix}", source / f"contracts/lease.txt{suffix}.v3"
        )
    (source / "contracts/lease.txt").write_text("Lease, fourth version")
    (source / "agenda.txt").write_text("Sorts before all other documents")
    targets = get_column(open_history().run("versions"), "target")
    batch = targets["contracts/lease.txt"].partition("/")[0]
    assert get_column(run_job("versions"), "target") == {
        **targets,
        "contracts/lease.txt.v3": f"{batch}/Signed deals/lease.txt.v3",
        "agenda.txt": "batch-00003.zip/agenda.txt",
    }
    with zipfile.ZipFile(OUTPUTS / "versions" / batch) as archive:
        assert [archive.read(f"Signed deals/lease.txt{s}") for s in (".v1", ".v3", "")] == [
            b"Lease, first version",
            b"Lease, third version",
            b"Lease, fourth version",
        ]
    assert_output_verifies("versions")


def test_bfs_source_keeps_known_fields_and_directory_names():
    # The job maps cm:author, which only this sidecar has.
    (SOURCES / f"versions/policy.txt{SIDECAR_SUFFIX}").unlink()
    (SOURCES / f"versions/contracts{SIDECAR_SUFFIX}").write_text("<malformed")
    assert get_column(run_job("versions"), "path")["contracts/lease.txt"] == "/Signed deals"


@pytest.mark.parametrize(
    ("job_name", "pending_pages"),
    # The killed run had renamed pages 4 and 5 into place, but not confirmed them in the ledger.
    [("killed", "678"), ("cancelled", "45678")],
)
def test_interrupted_run_resumes_to_the_result_of_an_uninterrupted_one(
    job_name, pending_pages, tmp_path
):
    reference_job = JOBS / "reference.toml"
    job_text = (JOBS / f"{job_name}.toml").read_text()
    reference_job.write_text(job_text.replace(f"outputs/{job_name}", "outputs/reference"))
    assert (
        reshelve.Job.load(reference_job).run(history=tmp_path / "reference").count("written") == 8
    )

    run = run_job(job_name)
    assert get_paths(run, "written") == {f"page-{number}.txt" for number in pending_pages}
    assert read_output(job_name) == read_output("reference")
    assert list((OUTPUTS / job_name).glob(".*")) == []
    delivered = open_history().sql(
        "SELECT adopted FROM delivered WHERE job = $job", {"job": job_name}
    )
    assert delivered["adopted"].to_list() == [False] * 8
    assert_output_verifies(job_name)


def test_stopped_job_completes_once_the_cause_is_removed():
    (SOURCES / "stopped/forbidden.exe").unlink()
    run_job("stopped")
    assert read_output("stopped").keys() == include_sidecars("report.txt")
    statuses = open_history().sql("SELECT status FROM runs WHERE job = 'stopped' ORDER BY run_id")
    assert statuses["status"].to_list() == ["stopped", "complete"]


def test_consumed_job_writes_the_next_run_directory():
    shutil.rmtree(OUTPUTS / "consumed/run-0002")
    (SOURCES / "consumed/order-1.txt").write_text("Order 1, amended")
    run = run_job("consumed")
    assert read_output("consumed").keys() == include_sidecars("run-0003/order-1.txt")
    assert get_column(run, "delivered_as")["forecast.txt"] == str(
        OUTPUTS / "finance/Budget/forecast.txt"
    )


def test_sync_rerun_writes_nothing():
    sources = read_files(SOURCES)
    assert [(run.ok, run.count("written")) for run in run_sync()] == [(True, 0), (True, 0)]
    assert diff_files(sources, read_files(SOURCES)) == set()


def test_sync_copies_edits_without_a_conflict():
    # Each file is edited on the side to which it was last copied.
    edits = {"office/rota.txt": b"Rota, third edition", "branch/prices.txt": b"Prices, reduced"}
    expected = read_files(SOURCES / "office")
    for path, content in edits.items():
        (SOURCES / path).write_bytes(content)
        expected[path.partition("/")[2]] = content
    runs = run_sync()
    assert [get_paths(run, "written") for run in runs] == [{"rota.txt"}, {"prices.txt"}]
    assert not any(run.documents["hasConflict"].any() for run in runs)
    assert read_files(SOURCES / "office") == read_files(SOURCES / "branch") == expected


def test_retry_failed_uses_the_saved_inventory_and_the_cache():
    (OUTPUTS / "failures/write.txt").unlink()
    (SOURCES / "failures/stage-error.txt").write_text("Corrected")
    (SOURCES / "failures/new.txt").write_text("Not in the saved inventory")
    # The hash stage can get the hashes of these two only from the cache.
    (SOURCES / "failures/good.txt").unlink()
    (SOURCES / "failures/filtered.txt").unlink()
    assert get_column(run_job("failures", retry_failed=True), "outcome") == {
        "good.txt": "unchanged",
        "filtered.txt": "skipped",
        "stage-error.txt": "written",
        "unreadable/inside.txt": "written",
        "write.txt": "written",
        "finding.exe": "failed",
        "mapping.txt": "failed",
        "output.txt": "failed",
    }


def test_rerun_fails_the_same_documents():
    stages = get_column(open_history().run("failures"), "stage")
    output = read_output("failures")
    # The archive has the directory `unreadable` with its permissions corrected.
    assert get_column(run_job("failures"), "stage") == {**stages, "unreadable/inside.txt": None}
    assert diff_files(output, read_output("failures")) == {
        f"unreadable{SIDECAR_SUFFIX}",
        *include_sidecars("unreadable/inside.txt"),
    }


def replace_in_history(old, new):
    """Replace `old` with `new` in stored texts and term lists, to detect their reuse."""
    paths = [path for path in HISTORY_DIRECTORY.rglob("*.txt") if old in path.read_bytes()]
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes().replace(old, new))


def test_stored_text_is_reused():
    replace_in_history(b"Write to", b"Reply to")
    shutil.copy(SOURCES / "mailroom/letter.html", SOURCES / "mailroom/copy.html")
    run_job("mailroom")
    assert b"Reply to sam.sample" in read_output("mailroom-index")["copy.html.idx"]


def test_stored_term_list_is_reused(tmp_path, monkeypatch):
    # Package metadata on PYTHONPATH makes the subprocess report DETECTOR_VERSIONS as installed.
    for name, version in DETECTOR_VERSIONS.items():
        metadata_directory = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    # Both terms have the same length, since the history records the size of each list.
    replace_in_history(b'"lou@example.com"', b'"about the order"')
    source = SOURCES / "redacted"
    shutil.copy(source / "reply.txt", source / "copy.txt")
    # In a subprocess, since a process caches the term lists that it has read.
    run_cli("run", JOBS / "redacted.toml")
    content = read_output("redacted")["copy.txt"]
    assert content.startswith(b"Please reply to ")
    assert b"about the order" not in content


def test_redacted_directory_keeps_its_name():
    # These are the only document with the term, and the directory that took the unnumbered name.
    (SOURCES / "redacted/kim@example.com/contact.txt").unlink()
    shutil.rmtree(SOURCES / "redacted/Jo Fictional")
    targets = get_column(run_job("redacted"), "target")
    assert targets["kim@example.com/agenda.txt"] == "███ (2)/agenda.txt"


def test_review_skip_lapses_only_for_an_edited_document():
    (SOURCES / "reviewed/Final/guide copy.txt").write_text("Edited after the review")
    run = run_job("reviewed")
    decisions = get_column(run, "reviewDecision")
    assert {path: value for path, value in decisions.items() if value} == {
        "Drafts/sketch.txt": "skip",
        "Final/guide copy.txt": "lapsed",
    }
    assert get_paths(run, "written") == {"Final/guide copy.txt"}


def test_scan_continues_its_job():
    (SOURCES / "reviewed/Final/new.txt").write_text("New")
    run_cli("scan", SOURCES / "reviewed", "--pii")
    assert get_changes("scan") == {("added", "Final/new.txt", False)}


# Maintenance


def test_compact_keeps_all_rows():
    before = read_history_files()
    run_cli("history", "compact")
    assert diff_files(before, read_history_files())
    assert_history_views_match()
    assert_verification_matches("finance")
    assert get_paths(run_job("killed"), "written") == {"page-6.txt", "page-7.txt", "page-8.txt"}


def test_purge_keeps_the_last_run_of_each_job():
    run_cli("history", "purge", "--keep", 1)
    history = open_history()
    last_run_ids = {
        (summary["job"], summary["output"]): run_id
        for run_id, summary in EXPECTED["summaries"].items()
    }
    for view, expected in EXPECTED["history_views"].items():
        if view != "delivered":
            expected = filter_rows(expected, set(last_run_ids.values()))
        assert_frame_equal(history.sql(f"FROM {view}"), expected, view)
    assert_verification_matches("finance")
    assert get_paths(run_job("finance"), "written") == set()
