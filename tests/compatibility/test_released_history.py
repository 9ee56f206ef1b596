"""The views, named queries and stored values of version 0.1."""

import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import polars as pl
import pytest

import reshelve
from compatibility.release_0_1.harness import (
    assert_contains,
    index_rows,
    load_data,
    write_files,
)

VIEWS = load_data("views.toml")
QUERIES = load_data("queries.toml")
TYPE_PREDICATES = {
    "boolean": lambda dtype: dtype == pl.Boolean,
    "decimal": lambda dtype: dtype.is_numeric(),
    "integer": lambda dtype: dtype.is_integer(),
    "text": lambda dtype: dtype == pl.String,
    "time": lambda dtype: dtype == pl.Datetime,
}


def get_view_columns(view):
    columns = dict(VIEWS[view])
    parent = columns.pop("extends", None)
    return (get_view_columns(parent) if parent else {}) | columns


def assert_in_order(actual, expected):
    assert [name for name in actual if name in expected] == list(expected)


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    """Two runs of one job, between which the source and the rules change."""
    directory = tmp_path_factory.mktemp("history")
    names = ["changed", "moved", "removed", "now_skipped", "retargeted", "out_of_scope", "same"]
    contents = {f"a/{name}.txt": f"The content of {name}" for name in names}
    share = write_files(directory / "share", contents | {"b/c/same.txt": "The content of same"})
    with zipfile.ZipFile(share / "archive.zip", "w") as archive:
        archive.writestr("d/member.txt", "A member")
    (share / "link").symlink_to("a")
    os.mkfifo(share / "fifo")

    def run_job(stages, **source_options):
        source = {"type": "filesystem", "path": share, **source_options}
        stages = [{"type": "subfiles"}, {"type": "duplicates", "action": "skip"}, *stages]
        job = reshelve.Job(source, directory / "out", stages=stages, name="finance")
        return job.run(history=directory / "history")

    first_run = run_job([])
    write_files(share, {"a/changed.txt": "Edited", "a/added.txt": "New"})
    (share / "a/moved.txt").rename(share / "b/moved.txt")
    (share / "a/removed.txt").unlink()
    stages = [
        {"type": "trivial", "names": "now_skipped.txt", "action": "skip"},
        {"type": "override_path", "when": "'#{name}' == 'retargeted.txt'", "pattern": "'/new'"},
    ]
    second_run = run_job(stages, exclude=["out_of_scope.txt"])
    history = reshelve.History(directory / "history")
    return SimpleNamespace(
        directory=directory, history=history, first_run=first_run, second_run=second_run
    )


@pytest.mark.parametrize("view", VIEWS)
def test_view_columns_and_types(delta, view):
    rows = delta.history.sql(f"SELECT column_name, column_type FROM (DESCRIBE {view})").rows()
    actual = {name: t.replace("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ") for name, t in rows}
    assert_contains(actual, get_view_columns(view))
    assert_in_order(actual, get_view_columns(view))


def test_views_select_the_documented_rows(delta):
    first, second = {delta.first_run.id}, {delta.second_run.id}
    expected = {
        **dict.fromkeys(["latest", "inventory", "files", "this_run"], second),
        **dict.fromkeys(["left_out", "run_changes"], second),
        **dict.fromkeys(["documents", "delivered", "runs", "steps"], first | second),
        "earlier_inventory": first,
    }
    run_ids = {
        view: set(delta.history.sql(f"SELECT run_id FROM {view}")["run_id"]) for view in VIEWS
    }
    assert run_ids == expected
    assert delta.first_run.id < delta.second_run.id


def test_since_and_run_select_a_run(delta):
    sql = "SELECT DISTINCT run_id FROM earlier_inventory WHERE $since IS NOT NULL"
    assert delta.history.sql(sql, {"since": delta.second_run.id}).item() == delta.second_run.id
    sql = "SELECT DISTINCT run_id FROM files"
    assert delta.history.sql(sql, run=delta.first_run.id).item() == delta.first_run.id


@pytest.mark.parametrize("name", QUERIES)
def test_query_columns_and_parameters(delta, name):
    parameters = {
        key: delta.first_run.id if value == "FIRST_RUN_ID" else value
        for key, value in QUERIES[name].get("parameters", {}).items()
    }
    frame = delta.history.query(name, **parameters)
    assert_in_order(frame.columns, QUERIES[name]["columns"])
    for column, type_name in QUERIES[name]["columns"].items():
        assert TYPE_PREDICATES[type_name](frame.schema[column]), column
    if "limit" in parameters:
        assert frame.height <= parameters["limit"]


def test_query_parameters_take_effect(delta):
    query = delta.history.query
    assert "/b/c" in query("by_folder", depth=2)["folder"]
    assert "/b/c" not in query("by_folder")["folder"]
    assert query("name_problems", longest_path=5).height > query("name_problems").height
    assert query("compare_runs", since=delta.second_run.id).is_empty()


def test_query_row_labels(delta):
    query = delta.history.query
    lines = {"found", "written", "unchanged", "skipped", "difference"}
    assert set(query("reconciliation")["line"]) >= lines
    categories = {"redundant", "trivial", "obsolete", "protected", "the rest"}
    assert set(query("rot")["category"]) >= categories
    changes = {"added", "removed", "edited", "other outcome", "other target"}
    assert set(query("compare_runs")["change"]) >= changes


def test_stored_column_values(delta):
    rows = index_rows(delta.history.sql("SELECT * EXCLUDE (fields) FROM inventory"))
    share = delta.directory / "share"
    expected = {
        "a": {"kind": "folder"},
        "link": {"kind": "link", "outcome": "skipped", "stage": "crawl"},
        "fifo": {"kind": "other", "outcome": "skipped", "stage": "crawl"},
        "a/added.txt": {
            "id": f"{share}/a/added.txt",
            "job": "finance",
            "kind": "file",
            "path": "/a",
            "name": "added.txt",
            "folder": "a",
            "file_name": "added.txt",
            "extension": "txt",
            "mime_type": "text/plain",
            "outcome": "written",
            "target": "a/added.txt",
        },
        "a/same.txt": {"outcome": "unchanged"},
        "b/c/same.txt": {"outcome": "skipped", "stage": "duplicates", "delivered_as": "a/same.txt"},
        "archive.zip/d/member.txt": {
            "kind": "subfile",
            "parent_id": f"{share}/archive.zip",
            "target": "archive.zip_files/d/member.txt",
        },
    }
    for source_path, values in expected.items():
        assert_contains(rows[source_path], values)
    sql = "SELECT fields['isDuplicate'][1] FROM latest WHERE source_path = 'b/c/same.txt'"
    assert delta.history.sql(sql).item() == "true"


def test_change_values(delta):
    rows = index_rows(delta.history.query("changes"))
    changes = ["added", "changed", "moved", "removed", "now_skipped", "retargeted", "out_of_scope"]
    assert [rows[f"a/{change}.txt"]["change"] for change in changes] == changes
    assert rows["a/moved.txt"]["moved_to"] == "b/moved.txt"
    assert_contains(rows["a/removed.txt"], {"left_in_output": "a/removed.txt", "pruned": False})


def test_change_is_unknown_below_an_unlisted_directory(tmp_path):
    from compatibility.release_0_1.plugin.shelf_source import Export

    class UnlistedExport(Export):
        def _row(self, entry):
            if entry["file"] != "a":
                return super()._row(entry) | {"name": "1.txt"}
            row = {"id": f"{self.path}/a", "kind": "folder", "source_path": "a", "name": "a"}
            return row | {"path": "/", "outcome": "failed", "stage": "crawl", "reason": "denied"}

    index = '[{{"file": "{}", "folder": "/a", "title": "March"}}]'
    for name in ("a/1.txt", "a"):
        export = write_files(
            tmp_path / "export", {"a/1.txt": "1", "index.json": index.format(name)}
        )
        reshelve.Job(UnlistedExport(path=export), tmp_path / "out").run()
    assert index_rows(reshelve.History().query("changes"))["a/1.txt"]["change"] == "unknown"


def test_change_is_held_back_if_redaction_fails(tmp_path):
    share = write_files(tmp_path / "share", {"a.txt": "An offer to Maria Okafor"})
    output = {"type": "redact", "path": tmp_path / "out"}
    term = '{"target_text": "okafor", "code": "PERSON", "case_sensitive": false, "wholeword": true}'

    def run_job(redaction):
        stage = {"type": "set", "field": "redaction", "expression": f"'{redaction}'"}
        return reshelve.Job(share, output, stages=[stage]).run()

    assert run_job(f'{{"terms": [{term}]}}').ok
    assert "Okafor" not in (tmp_path / "out/a.txt").read_text("utf-8")
    assert reshelve.History().query("redactions").select("code", "places").rows() == [("PERSON", 1)]
    assert run_job("not JSON").documents.select("outcome", "stage").rows() == [("failed", "redact")]
    assert reshelve.History().query("changes")["change"].to_list() == ["held_back"]


def test_running_and_interrupted_statuses(tmp_path):
    script = """if True:
        import os, sys
        import reshelve
        from reshelve.stage import ROW, WholeSetStage

        class Exit(WholeSetStage):
            def decide(self, documents, context):
                return documents.across(["path"], exit_unless_empty)

        def exit_unless_empty(frame):
            if frame.height:
                print(reshelve.History().runs()["status"].item(), flush=True)
                os._exit(0)
            return frame.select(ROW)

        reshelve.Job(sys.argv[1], stages=[Exit()]).run()
    """
    share = write_files(tmp_path / "share", {"a.txt": "a"})
    output = subprocess.check_output([sys.executable, "-c", script, share], text=True, timeout=120)
    assert output.strip() == "running"
    assert reshelve.History().sql("SELECT status FROM runs").item() == "interrupted"


def test_verify_statuses(tmp_path):
    names = ["intact", "changed", "missing", "left_over", "unreadable"]
    share = write_files(tmp_path / "share", {name: name for name in names})
    output_directory = tmp_path / "out"
    job = reshelve.Job(share, {"type": "filesystem", "path": output_directory})
    job.run()
    (share / "left_over").unlink()
    job.run()
    write_files(output_directory, {"changed": "edited", "unexpected": "new"})
    (output_directory / "missing").unlink()
    (output_directory / "unreadable").unlink()
    (output_directory / "unreadable").symlink_to("intact")
    counts = reshelve.History().verify().counts["file"]
    assert counts == dict.fromkeys([*names, "unexpected"], 1)


def test_consumed_status(tmp_path):
    share = write_files(tmp_path / "share", {"a.txt": "a"})
    reshelve.Job(share, {"type": "filesystem", "path": tmp_path / "out", "consumed": True}).run()
    (tmp_path / "out/run-0001/a.txt").unlink()
    assert reshelve.History().verify().counts["file"] == {"consumed": 1}


def test_access_widened_values(tmp_path):
    contents = {"a.txt": "same", "private copy.txt": "same", "private.txt": "other"}
    share = write_files(tmp_path / "share", contents)
    share.chmod(0o755)
    for path in share.iterdir():
        path.chmod(0o600 if path.name.startswith("private") else 0o644)
    reshelve.Job(share, tmp_path / "out", stages=[{"type": "duplicates", "action": "skip"}]).run()
    rows = reshelve.History().query("access_widened").select("source_path", "how").rows()
    assert dict(rows) == {"private copy.txt": "replaced by", "private.txt": "placed with"}
