import os
import pwd
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest

from fixtures.faults import build_faulty_job
from fixtures.support import TINY_LIMITS, get_column_by_path, require_program, run_cli, to_timestamp
from reshelve.storage import local, statx

TREE = {
    "a.pdf": "1",
    "b.TMP": "2",
    "Docs/c.pdf": "3",
    "Docs/Old/d.txt": "4",
    "Old/e.pdf": "5",
    "r[1].txt": "6",
}


def test_hidden_files_and_empty_directories_are_delivered(share):
    run = share.put({".hidden/.x": "x", "a/empty": None}).run()
    assert get_column_by_path(run, kind=None) == dict.fromkeys(
        [".hidden", ".hidden/.x", "a", "a/empty"], "written"
    )
    assert (share.out / "a/empty").is_dir()
    assert share.sidecar("a/empty")["type"] == "cm:folder"


def test_row_contains_file_metadata(share):
    share.put({"a/Report.DOCX": "12345"}, date=(2009, 2, 3, 4, 5, 6))
    row = share.tag().documents.row(1, named=True)
    assert row["id"] == str(share.source / "a/Report.DOCX")
    assert (row["source_path"], row["path"], row["name"]) == ("a/Report.DOCX", "/a", "Report.DOCX")
    assert (row["kind"], row["size"], row["outcome"]) == ("file", 5, "scanned")
    assert row["modified"] == datetime(2009, 2, 3, 4, 5, 6, tzinfo=UTC)
    assert row["mime_type"].endswith("wordprocessingml.document")
    assert row["owner"] == pwd.getpwuid(os.geteuid()).pw_name


def test_created_is_birth_time_not_ctime(share):
    path = share.put({"a": "x"}, date=(2001, 1, 1)).source / "a"
    time.sleep(0.05)
    path.chmod(0o600)
    birth_time = float(subprocess.check_output([require_program("stat"), "-c", "%.6W", path]))
    created = get_column_by_path(share.tag(), "created")["a"]
    assert created == (datetime.fromtimestamp(birth_time, UTC) if birth_time else None)


def test_rows_without_statx_differ_only_in_created(share, monkeypatch):
    share.put(TREE)
    (share.source / "link").symlink_to("a.pdf")
    expected = share.tag().documents.drop("created", "run_id")
    monkeypatch.setattr(statx, "_statx", None)
    without_statx = share.tag(name="job", source={"exclude": ["nothing"]}).documents
    assert without_statx.drop("created", "run_id").equals(expected)
    assert without_statx["created"].null_count() == without_statx.height


def test_links_and_special_files_are_recorded_and_not_followed(share, monkeypatch):
    (share.folder / "secret").write_text("outside")
    share.put({"a/file": "x"})
    (share.source / "a/up").symlink_to("..")
    (share.source / "escape").symlink_to(share.folder / "secret")
    (share.source / "dangling").symlink_to("nowhere")
    os.mkfifo(share.source / "pipe")
    monkeypatch.chdir(share.source)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    run = share.run()
    assert get_column_by_path(run, kind="link") == dict.fromkeys(
        ["a/up", "escape", "dangling"], "skipped"
    )
    assert get_column_by_path(run, kind="other") == dict.fromkeys(["pipe", "socket"], "skipped")
    assert "link to nowhere" in get_column_by_path(run, "reason", None)["dangling"]
    assert "named pipe" in get_column_by_path(run, "reason", None)["pipe"]
    assert share.delivered() == {"a/file": b"x"}
    assert run.ok


def test_unreadable_items_fail_and_others_are_delivered(share):
    share.put({"ok": "1", "secret": "2", "closed/x": "3", "blind/y": "4"})
    (share.source / "secret").chmod(0)
    (share.source / "closed").chmod(0)
    (share.source / "blind").chmod(0o444)
    result = run_cli("migrate", share.source, share.out, unprivileged=True)
    for name in ("closed", "blind"):
        (share.source / name).chmod(0o755)
    assert result.status == 1
    assert share.delivered() == {"ok": b"1"}
    assert dict(share.sql("SELECT source_path, reason FROM latest WHERE outcome = 'failed'")) == {
        "secret": "cannot copy the file: permission denied",
        "closed": "cannot list the directory: permission denied",
        "blind/y": "cannot stat the entry: permission denied",
    }
    assert "The totals balance." in result.out


def test_nested_root_is_ignored(share):
    share.put({"a": "1", "Sub/b": "2"})
    (share.folder / "alias").symlink_to(share.source)
    roots = [share.source / "Sub", share.source, share.folder / "alias"]
    assert share.tag(source={"path": roots}).documents["source_path"].to_list() == [
        "Sub",
        "Sub/b",
        "a",
    ]


def test_multiple_roots_get_distinct_prefixes(share):
    share.put({"x/docs/a": "1", "y/docs/a": "2", "hr/a": "3", "hr/old/b": "4"})
    roots = [share.source / name for name in ("x/docs", "y/docs", "hr")]
    share.run(source={"path": roots, "exclude": ["/old"]})
    assert share.delivered() == {"x/docs/a": b"1", "y/docs/a": b"2", "hr/a": b"3"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "*.pdf"}, {"a.pdf", "Docs/c.pdf", "Old/e.pdf"}),
        ({"include": ["**/*.pdf"], "exclude": ["old"]}, {"a.pdf", "Docs/c.pdf"}),
        ({"include": ["/*.pdf", "*.tmp"]}, {"a.pdf", "b.TMP"}),
        ({"include": ["Docs"]}, {"Docs/c.pdf", "Docs/Old/d.txt"}),
        ({"include": ["Docs\\Old\\**"]}, {"Docs/Old/d.txt"}),
        ({"include": ["Docs/*.*"]}, {"Docs/c.pdf"}),
        ({"include": ["r[1].txt", "[a-b].???"]}, {"r[1].txt", "a.pdf", "b.TMP"}),
        ({"exclude": ["./Old/", "*.txt", "[!a]*.tmp"]}, {"a.pdf", "Docs/c.pdf"}),
    ],
)
def test_globs_select_files(share, options, expected):
    run = share.put(TREE).run(source=options)
    assert set(share.delivered()) == set(get_column_by_path(run)) == expected
    assert run.record.left_out


def test_excluded_directory_is_not_listed(share):
    share.put(TREE)
    job = build_faulty_job(share, "source", "list", "/Old/", "EACCES", source={"exclude": ["Old"]})
    assert job.run().ok


def test_date_range_includes_start_and_excludes_end(share):
    for year in (2019, 2020, 2021):
        share.put({str(year): "x"}, date=(year, 1, 1))
    share.put({"new": "x"})
    date_range = {"modified_after": "2020-01-01", "modified_before": "2021-01-01"}
    assert set(get_column_by_path(share.tag(source=date_range))) == {"2020"}
    assert set(get_column_by_path(share.tag(source={"modified_after": timedelta(days=2)}))) == {
        "new"
    }


@pytest.mark.parametrize(
    "locale", [{}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}]
)
def test_non_utf8_names_get_distinct_targets(share, locale):
    names = [
        b"caf\xe9.txt",
        b"caf\xe8.txt",
        "caf\ufffdE9.txt".encode(),
        "café.txt".encode(),
        b"d\xff/x",
    ]
    share.put({os.fsdecode(name): name for name in names})
    assert run_cli("migrate", share.source, share.out, env=locale).status == 0
    delivered = share.delivered()
    assert sorted(delivered.values()) == sorted(names)
    assert delivered["café.txt"] == "café.txt".encode()
    assert all(name.encode("utf-8", "strict") for name in delivered)
    assert run_cli("verify", "--source", env=locale).status == 0
    assert run_cli("query", "targets", env=locale).status == 0


@pytest.mark.parametrize(
    "date", [(1965, 3, 1), (1970, 1, 1), (1980, 1, 1), (2099, 1, 1), (2400, 1, 1)]
)
def test_extreme_dates_are_preserved(share, date):
    share.put({"a": "x"}, date=date).run()
    assert (share.out / "a").stat().st_mtime == to_timestamp(*date)
    assert share.sidecar("a")["cm:modified"] == f"{date[0]}-{date[1]:02}-01T00:00:00.000Z"
    assert get_column_by_path(share.run()) == {"a": "unchanged"}


def test_large_directory_is_listed_in_batches(share, monkeypatch):
    monkeypatch.setattr(local, "_NAMES_PER_CALL", 7)
    files = {f"f{n}": str(n).encode() for n in range(40)}
    share.put(files).run(sizes=TINY_LIMITS)
    assert share.delivered() == files


def test_history_directory_is_never_crawled(share):
    share.history = share.source / "data" / "history"
    share.put({"a": "x"}).run()
    run = share.run()
    assert set(get_column_by_path(run)) == {"a"}
    assert "history" in get_column_by_path(run, "reason", "folder")["data/history"]


def test_reading_preserves_atime(share):
    share.put({"a": "x"}, date=(2001, 1, 1)).run()
    assert (share.source / "a").stat().st_atime == to_timestamp(2001, 1, 1)


@pytest.mark.parametrize(
    "pattern", ["{source}/Geh\u00e4lter", "GEH\u00c4LTER", "{{x,Geh*}}", "{source}/G*/"]
)
def test_pattern_matches_absolute_path_case_and_normalization_variants(share, pattern):
    share.put({"Geha\u0308lter/pay": "1", "b": "2"})
    run = share.run(source={"exclude": pattern.format(source=share.source)})
    assert (set(share.delivered()), run.warnings) == ({"b"}, [])
    assert run_cli("query", "left_out", "--json").json[0]["source_path"] == "Geha\u0308lter"


def test_unmatched_pattern_warns(share):
    (warning,) = share.put(TREE).tag(source={"exclude": "Docs, Old"}).warnings
    assert warning.startswith('exclude: nothing matches "Docs, Old"; use a list for multiple')


def test_private_roots_and_ancestors_create_private_output(share):
    share.put({"home/docs/a": "1", "hr/b": "2", "pub/c": "3"})
    for name in ("home", "hr"):
        (share.source / name).chmod(0o700)
    run = share.run(source={"path": [share.source / n for n in ("home/docs", "hr", "pub")]})
    assert set(get_column_by_path(run, kind="folder")) == {"docs", "hr", "pub"}
    paths = [p for p in share.out.rglob("*") if p.stat().st_mode & 0o077 and p.suffix != ".xml"]
    assert {path.name for path in paths} == {"pub", "c"}


def test_dry_run_detects_unreadable_file(share):
    (share.put({"a": "1"}).source / "a").chmod(0)
    assert run_cli("migrate", share.source, share.out, "--dry-run", unprivileged=True).status == 1
