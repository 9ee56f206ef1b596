import csv
import io
import os
import pty
import subprocess
import sys
import tomllib
import zipfile

import polars as pl
import pytest

import reshelve_queries
from fixtures.support import build_cli_command, run_cli

NAMES = ["=cmd|x.txt", "-1", "<script>", 'a,"b"\n\x1b[2J', "http:x"]
QUERY = "SELECT name, -size AS size, modified, fields FROM latest ORDER BY name"


@pytest.fixture
def scanned_share(share):
    assert (
        run_cli("scan", share.put(dict.fromkeys(NAMES, "x"), date=(2010, 1, 2)).source).status == 0
    )
    return share


def test_help_does_not_import_dataframe_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *build_cli_command("--help")[1:]],
        capture_output=True,
        text=True,
    )
    assert "migrate" in process.stdout
    assert not {"polars", "duckdb", "pyarrow"} & {
        line.split()[-1] for line in process.stderr.splitlines()
    }


def test_scan_reports_flags_and_totals(share):
    share.put({"a": "same", "b": "same", "Thumbs.db": "x", "empty": ""}).put(
        {"d/old": "old"}, date=(2001, 1, 1)
    )
    summary = run_cli("scan", share.source, "--json").json
    assert summary["found"] == {
        "items": 6,
        "files": 5,
        "folders": 1,
        "subfiles": 0,
        "other": 0,
        "bytes": 12,
    }
    assert summary["outcomes"] == {"scanned": summary["found"]}
    flags = {flag: counts["files"] for flag, counts in summary["flags"].items()}
    assert flags == {
        "isDuplicate": 1,
        "isTrivial": 2,
        "isObsolete": 1,
        "hasDoubtfulDate": 0,
        "isRot": 4,
    }
    assert run_cli("query", "duplicates", "--json").json[0]["original"] == "a"


def test_progress_uses_lines_when_redirected_and_bars_on_terminal(share):
    share.put({"a": "x"})
    result = run_cli("migrate", share.source, share.out)
    assert "write: 1 of 1" in result.err
    assert "\x1b" not in result.err + result.out
    master_fd, terminal_fd = pty.openpty()
    arguments = build_cli_command("migrate", share.source, share.out, "--full")
    subprocess.run(
        arguments,
        stderr=terminal_fd,
        stdout=subprocess.DEVNULL,
        env={**os.environ, "TERM": "xterm"},
        check=True,
    )
    assert "━" in os.read(master_fd, 65536).decode()


def test_fail_job_action_exits_with_status_3(share):
    job = share.put({"a": ""}).job_file(
        '[[stage]]\ntype = "trivial"\nbelow = 1\naction = "fail_job"'
    )
    result = run_cli("run", job, "--json")
    assert (result.status, result.json["status"]) == (3, "stopped")
    assert "trivial stopped the job" in result.err
    assert [run["status"] for run in run_cli("runs", "--json").json] == ["stopped"]


def test_table_output_escapes_control_characters(scanned_share):
    output = run_cli("query", QUERY).out
    assert len(output.splitlines()) == len(NAMES) + 1
    assert "\\n\\x1b[2J" in output


def test_csv_escapes_formulas_but_not_negative_numbers(scanned_share):
    rows = list(csv.DictReader(io.StringIO(run_cli("query", QUERY, "--format", "csv").out)))
    assert [row["name"] for row in rows] == ["'-1", "<script>", "'=cmd|x.txt", NAMES[3], "http:x"]
    assert (rows[0]["size"], rows[0]["modified"]) == ("-1", "2010-01-02T00:00:00.000000Z")


def test_json_output_is_array_of_objects(scanned_share):
    rows = run_cli("query", QUERY, "--format", "json").json
    assert [row["name"] for row in rows] == sorted(NAMES)
    assert rows[0]["fields"]["isObsolete"] == ["true"]
    assert run_cli("query", "errors", "--format", "json").json == []


def test_output_format_is_inferred_from_extension(scanned_share):
    for name in ("r.parquet", "r.xlsx"):
        assert run_cli("query", QUERY, "--out", scanned_share.folder / name).status == 0
    assert pl.read_parquet(scanned_share.folder / "r.parquet")["name"].to_list() == sorted(NAMES)
    sheet = (
        zipfile.ZipFile(scanned_share.folder / "r.xlsx").read("xl/worksheets/sheet1.xml").decode()
    )
    assert "<t>=cmd|x.txt</t>" in sheet
    assert "<f>" not in sheet


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["overveiw"], 'did you mean "overview"?'),
        (["SELECT * FROM nothing"], "the views are"),
        (["SELEC 1"], "syntax error"),
        (["SELECT name::INT FROM latest"], "Conversion"),
        (["overview", "--format", "xlsx"], "specify a file with --out"),
        (["overview", "--out", "no/such/directory.csv"], "cannot write"),
        (["SELECT repeat('x', 40000)", "--out", "long.xlsx"], "use csv or parquet"),
    ],
)
def test_invalid_query_is_refused(scanned_share, arguments, message):
    result = run_cli("query", *arguments, cwd=scanned_share.folder)
    assert (result.status, message in result.err) == (2, True), result.err
    assert {path.name for path in scanned_share.folder.iterdir()} == {"share", "history"}


def test_queries_are_listed_with_their_descriptions():
    lines = [line for line in run_cli("query").out.splitlines() if not line.startswith(" ")]
    assert [line.split()[0] for line in lines] == list(reshelve_queries.load_queries())


def test_output_file_keeps_permissions_of_replaced_file(scanned_share):
    output_path = scanned_share.folder / "names.csv"
    output_path.touch(0o600)
    assert run_cli("query", QUERY, "--out", output_path, umask=0o022).status == 0
    assert (output_path.stat().st_mode & 0o777, output_path.read_text()[:5]) == (0o600, "name,")


def test_init_preserves_urls_and_variables(share):
    file, locations = share.folder / "job.toml", ["sftp://127.0.0.1/a/b", "${OUT}/new"]
    assert run_cli("init", file, "--source", locations[0], "--output", locations[1]).status == 0
    job = tomllib.loads(file.read_text())
    assert [job["source"]["path"], job["output"]["path"]] == locations


def test_fields_parses_source_as_url():
    result = run_cli("fields", "ftp://127.0.0.1/a")
    assert result.status == 2
    assert "has an unsupported URL scheme" in result.err


def test_fields_omits_text_samples_and_masks_pii(share):
    share.put({"pat@example.org .txt": "words"})
    job = share.job_file('[[stage]]\ntype = "extract_text"\n[[stage]]\ntype = "pii"')
    samples = {field["field"]: field["samples"] for field in run_cli("fields", job, "--json").json}
    assert (samples["content"], samples["source_path"]) == ([], ["•" * 15 + " .txt"])


def test_summary_labels_built_in_flags_and_keeps_other_flag_names(share):
    job = share.put({"a": "same", "b": "same"}).job_file(
        '[[stage]]\ntype = "duplicates"\n'
        '[[stage]]\ntype = "set"\nfield = "isCustom"\nexpression = true'
    )
    lines = run_cli("run", job).out.splitlines()
    assert {"Duplicates: 1 (4 B)", "Can stay behind: 1 (4 B)", "isCustom: 2 (8 B)"} <= set(lines)
    assert set(run_cli("run", job, "--json").json["flags"]) == {"isDuplicate", "isRot", "isCustom"}
