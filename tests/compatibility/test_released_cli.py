"""The commands, options, exit statuses and `--json` keys of version 0.1."""

import csv
import hashlib
import json
import shlex
import sys
import tomllib
import zipfile
from types import SimpleNamespace

import polars as pl
import pytest

import reshelve
from compatibility.release_0_1.harness import (
    DATA_DIRECTORY,
    assert_contains,
    format_sidecar,
    list_files,
    load_data,
    run_cli,
    write_files,
)

SHAPES = load_data("json_keys.toml")
JSON_TYPES = {
    "array": {list},
    "boolean": {bool},
    "integer": {int},
    "number": {int, float},
    "object": {dict},
    "string": {str},
}
RUN_OPTIONS = "--dry-run --full --retry-failed --prune --allow-vanished --workers 2"
HISTORY_OPTIONS = "--history h --json"
COMMAND_LINES = [
    f"scan share --pii --allow-vanished --workers 2 {HISTORY_OPTIONS}",
    f"migrate share out {RUN_OPTIONS} {HISTORY_OPTIONS}",
    f"run a.toml b.toml {RUN_OPTIONS} --cluster tcp://127.0.0.1:8786 {HISTORY_OPTIONS}",
    f"verify job --source --manifest m.sha256 --workers 2 {HISTORY_OPTIONS}",
    "check out --profile pmonks --model a.xml --model b.xml --destination d --workers 2 --json",
    f"explain a.txt {HISTORY_OPTIONS}",
    f"query rot a=1 --run job --unmasked --format json --out a.json {HISTORY_OPTIONS}",
    f"runs {HISTORY_OPTIONS}",
    "report job --out a.html --history h",
    "review job --out a.xlsx --folders 2 --flagged --split --unmasked --history h",
    "init a.toml --source share --output out --from-3sixty mappings.json",
    "fields share --bfs --workers 2 --json",
    "reference --schema",
    f"history {HISTORY_OPTIONS}",
    f"history size {HISTORY_OPTIONS}",
    f"history compact {HISTORY_OPTIONS}",
    f"history purge --before '90 days' --keep 10 --text {HISTORY_OPTIONS}",
]
SOURCE_TABLE = '[source]\ntype = "filesystem"\npath = "share"\n'


def assert_shape(value, shape, location="$"):
    """Assert that `value` has the keys and types of `shape`; see json_keys.toml."""
    if isinstance(shape, dict):
        for key, child_shape in shape.items():
            assert key in value, f"{location}.{key} is missing"
            assert_shape(value[key], child_shape, f"{location}.{key}")
    elif isinstance(shape, list):
        assert isinstance(value, list), location
        assert value, f"{location} is empty, so its item shape cannot be checked"
        for item in value:
            assert_shape(item, shape[0], f"{location}[]")
    elif shape.startswith("$"):
        assert_shape(value, SHAPES[shape[1:]], location)
    elif value is not None or not shape.endswith("?"):
        assert type(value) in JSON_TYPES[shape.removesuffix("?")], location


def run_json(directory, *arguments, **options):
    return json.loads(run_cli(directory, *arguments, "--json", **options))


@pytest.fixture(scope="module")
def migration(tmp_path_factory):
    """A scan, a dry run, a migration, a verification of the edited source, and a delta."""
    directory = tmp_path_factory.mktemp("cli")
    contents = {
        "Sales/a.txt": "Write to pat@example.org",
        "Sales/copy.txt": "Write to pat@example.org",
        "Sales/lee@example.org.txt": "A personal file name",
        "Legal/.profile": "Hidden",
        "Legal/edited.txt": "Before",
        "Legal/removed.txt": "Withdrawn",
    }
    share = write_files(directory / "share", contents)
    result = SimpleNamespace(directory=directory)
    result.scan = run_json(directory, "scan", "share", "--pii")
    result.dry_run = run_json(directory, "migrate", "share", "out", "--dry-run")
    reshelve.Job(share, directory / "out", name="migrate").run(history=directory / "history")
    write_files(share, {"Legal/edited.txt": "After the edit", "Legal/added.txt": "New"})
    (share / "Legal/removed.txt").unlink()
    result.verify = run_json(directory, "verify", "migrate", "--source", status=1)
    result.prune = run_json(directory, "migrate", "share", "out", "--prune")
    return result


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_command_accepts_its_options(command_line, tmp_path):
    # An unknown option exits with status 2 before `--help` is handled.
    assert run_cli(tmp_path, *shlex.split(command_line), "--help")


def test_unknown_option_exits_with_2_despite_help(tmp_path):
    run_cli(tmp_path, "scan", "share", "--no-such-option", "--help", status=2)


def test_version_option(tmp_path):
    assert reshelve.__version__ in run_cli(tmp_path, "--version")


@pytest.mark.parametrize("name", ["scan", "dry_run", "prune"])
def test_run_summary_keys(migration, name):
    summary = getattr(migration, name)
    assert_shape(summary, "$run")
    assert_shape(summary, f"${name}")
    job_name = "scan" if name == "scan" else "migrate"
    expected = {"job": job_name, "status": "complete", "dry_run": name == "dry_run"}
    assert_contains(summary, expected)
    assert_contains(summary["found"], {"items": 8, "files": 6, "folders": 2})


def test_prune_deletes_the_removed_file(migration):
    assert_contains(migration.prune["changes"], {"added": 1, "removed": 1, "pruned": 1})
    assert not (migration.directory / "out/Legal/removed.txt").exists()


def test_verify_keys(migration):
    assert_shape(migration.verify, "$verify")
    assert {problem["path"]: problem["status"] for problem in migration.verify["problems"]} == {
        "Legal/added.txt": "unexpected",
        "Legal/edited.txt": "changed",
        "Legal/removed.txt": "missing",
    }


def test_verify_writes_a_sha256sum_manifest(migration):
    directory = migration.directory
    run_cli(directory, "verify", "--manifest", "hashes.sha256")
    lines = (directory / "hashes.sha256").read_text().splitlines()
    assert len(lines) == len(list_files(directory / "out"))
    for digest, name in (line.split("  ", 1) for line in lines):
        assert hashlib.sha256((directory / "out" / name).read_bytes()).hexdigest() == digest


def test_explain_keys(migration):
    rows = run_json(migration.directory, "explain", "Sales/copy.txt")
    assert_shape(rows, ["$explain"])
    assert [row["outcome"] for row in rows] == ["scanned", "planned", "written", "unchanged"]


def test_runs_keys_and_history_option(migration, tmp_path):
    rows = run_json(tmp_path, "runs", "--history", migration.directory / "history")
    assert_shape(rows, ["$runs"])
    assert rows[0]["run_id"] == migration.scan["run_id"]


def test_query_lists_the_named_queries(tmp_path):
    assert load_data("queries.toml").keys() <= set(run_cli(tmp_path, "query").split())


def test_query_takes_parameters_and_run(migration):
    arguments = ["by_folder", "depth=2", "limit=1", "--run", "scan"]
    (row,) = run_json(migration.directory, "query", *arguments)
    assert row.keys() >= load_data("queries.toml")["by_folder"]["columns"].keys()
    assert_contains(row, {"folder": "/Sales", "pii_files": 3})


def test_query_unmasked_csv(migration):
    arguments = ["targets", "--run", "scan", "--unmasked", "--format", "csv"]
    rows = csv.DictReader(run_cli(migration.directory, "query", *arguments).splitlines())
    assert "Sales/lee@example.org.txt" in {row["source_path"] for row in rows}


@pytest.mark.parametrize(
    ("arguments", "read_frame"),
    [
        ("--out rows.xlsx", pl.read_excel),
        ("--out rows.data --format parquet", pl.read_parquet),
    ],
    ids=["xlsx", "parquet"],
)
def test_query_file_formats(migration, arguments, read_frame):
    directory, arguments = migration.directory, arguments.split()
    query = "-- Large files.\n-- $least BIGINT = 1000000: The least size.\n"
    write_files(directory, {"mine.sql": query + "SELECT name FROM files WHERE size >= $least"})
    run_cli(directory, "query", "mine.sql", "least=21", *arguments)
    assert set(read_frame(directory / arguments[1])["name"]) == {"a.txt", "copy.txt"}


def test_query_takes_sql(migration):
    sql = "SELECT sum(size) * 1000 + 7 FROM latest WHERE name = 'added.txt'"
    output = run_cli(migration.directory, "query", sql, "--format", "table")
    assert "3007" in output.replace(",", "")


def test_report_defaults_to_report_html(migration):
    run_cli(migration.directory, "report", "scan")
    assert "<html" in (migration.directory / "report.html").read_text("utf-8")


def test_review_writes_a_workbook_for_each_top_directory(migration):
    arguments = ["scan", "--out", "sent/share.xlsx", "--folders", "2", "--split", "--flagged"]
    run_cli(migration.directory, "review", *arguments)
    assert zipfile.is_zipfile(migration.directory / "sent/share - Sales.xlsx")


def test_fields_keys(tmp_path):
    sidecar = format_sidecar({"cm:title": "Lease"})
    write_files(tmp_path / "export", {"a.txt": "a", "a.txt.metadata.properties.xml": sidecar})
    rows = run_json(tmp_path, "fields", "export", "--bfs")
    assert_shape(rows, ["$fields"])
    fields = {row["field"]: row for row in rows}
    assert_contains(fields["cm:title"], {"type": "text", "filled": 1, "samples": ["Lease"]})
    assert_contains(fields["rd.filelength"], {"type": "integer", "documents": 1})


def test_check_keys_and_effects(tmp_path):
    suffix = ".metadata.properties.xml"
    contents = {
        ".notes": "hidden",
        "7.pdf": "invoice",
        f"7.pdf{suffix}": format_sidecar({"type": "fin:invoice", "fin:year": "12.0"}),
        "8.pdf": "invoice",
        f"8.pdf{suffix}": format_sidecar({"cm:autoVersion": "Yes"}),
    }
    write_files(tmp_path / "export", contents)
    model = DATA_DIRECTORY / "finance-model.xml"
    result = run_json(tmp_path, "check", "export", "--model", model, status=1)
    assert_shape(result, "$check")
    assert {(problem["path"], problem["effect"]) for problem in result["problems"]} >= {
        (".notes", "drop"),
        (f"7.pdf{suffix}", "stop"),
        (f"8.pdf{suffix}", "misread"),
    }


def test_history_keys(tmp_path):
    job = reshelve.Job(write_files(tmp_path / "share", {"a.txt": "a"}))
    for _ in range(2):
        job.run(history=tmp_path / "history")
    assert_shape(run_json(tmp_path, "history", "compact"), "$history")
    result = run_json(tmp_path, "history", "purge", "--keep", "1", "--text")
    assert_shape(result, SHAPES["history"] | SHAPES["purge"])
    assert_contains(result, {"folder": str(tmp_path / "history"), "runs": 1, "purged": 1})


@pytest.mark.skipif(sys.platform != "linux", reason="the documented default is for Linux")
def test_default_history_directory(tmp_path):
    environment = {"HOME": tmp_path, "RESHELVE_HISTORY": None, "XDG_DATA_HOME": None}
    result = json.loads(run_cli(tmp_path, "history", "--json", environment=environment))
    assert_shape(result, "$history")
    assert result["folder"] == str(tmp_path / ".local/share/reshelve/history")


def test_init_converts_3sixty_mappings(tmp_path):
    mapping = {"source": "owner", "target": "cm:author", "mappingType": "FIELD_MAPPING"}
    write_files(tmp_path, {"share/a.txt": "a", "m.json": json.dumps({"mappings": [mapping]})})
    run_cli(tmp_path, "init", "--from-3sixty", "m.json")
    (converted,) = tomllib.loads((tmp_path / "job.toml").read_text("utf-8"))["mapping"]
    assert_contains(converted, {"source": "owner", "target": "cm:author"})
    assert reshelve.Job.load(tmp_path / "job.toml").run(dry_run=True).ok


def test_chain_prints_an_array_and_failed_documents_exit_with_1(tmp_path):
    outputs = '[[output]]\ntype = "bfs"\npath = "out"\n[[output]]\ntype = "idx"\npath = "index"'
    stages = """
        [[stage]]
        type = "protect"
        paths = ["matches nothing, and so causes a warning"]
        [[stage]]
        type = "trivial"
        below = 1
        action = "skip"
        [[stage]]
        type = "filter"
        keep = "false"
        action = "fail"
    """
    jobs = {"first.toml": SOURCE_TABLE + outputs, "second.toml": SOURCE_TABLE + stages}
    write_files(tmp_path, {"share/a.txt": "a", "share/empty.txt": "", **jobs})
    summaries = run_json(tmp_path, "run", *jobs, status=1)
    assert_shape(summaries, ["$run"])
    assert [summary["job"] for summary in summaries] == ["first", "second"]
    assert_shape(summaries[0], "$several_outputs")
    assert_shape(summaries[1], "$failures")


def test_invalid_job_exits_with_2(tmp_path):
    write_files(tmp_path, {"share/a.txt": "a", "job.toml": SOURCE_TABLE + "no_such_option = 1"})
    assert run_cli(tmp_path, "run", "job.toml", status=2) == ""


def test_stopped_run_exits_with_3(tmp_path):
    stage = '[[stage]]\ntype = "trivial"\nbelow = 1\naction = "fail_job"'
    write_files(tmp_path, {"share/empty.txt": "", "job.toml": SOURCE_TABLE + stage})
    summary = json.loads(run_cli(tmp_path, "run", "job.toml", "--json", status=3))
    assert_shape(summary, SHAPES["run"] | {"message": "string"})
    assert summary["status"] == "stopped"
