"""`Job.save`, and the notebook HTML of runs and verifications."""

import shutil
import sqlite3
import tomllib
from contextlib import closing
from datetime import date, datetime, timedelta, timezone

import polars as pl
import pytest
from lxml import html

from fixtures.support import (
    SKIP_DUPLICATES,
    SKIP_TMP,
    build_assign_stage,
    get_column_by_path,
    read_file_tree,
)
from reshelve import Job, Mapping, Refused, Stopped, plugins
from reshelve.options.credentials import Secret
from reshelve_stages import Filter, Http, Obsolete, Trivial

pytestmark = pytest.mark.quick

URL = "http://127.0.0.1/api"
#: Options for each type that has required options, or options of an unusual type.
OPTIONS = {
    "ai_enrich": {"url": URL, "model": "m", "api_key": "${KEY}", "options": {"a": {"b": [1, 0.5]}}},
    "buffer": {"folder": "more"},
    "cleanse_name": {"regex": r"[\s\"']+", "replacement": "_"},
    "date_path": {"pattern": "yyyy/MM", "zone": -5},
    "duplicates": {"compare": "name, size", "prefer": "Finance/**", "action": "skip"},
    "extract_name": {"field": "name", "regex": r"(?<stem>\w+)", "group": "stem"},
    "filter": {"keep": "endsWith('#{rd.filename}', '.pdf')"},
    "hash": {"algorithm": "SHA-1", "name": "digest", "when": True},
    "http": {
        "url": URL + "?key=#{rd.filename}&token=${KEY}",
        "params": "a=1&a=#{rd.path}",
        "headers": {"Accept": "text/plain", "Authorization": "Bearer ${KEY}"},
        "user": "svc",
        "password": "${KEY}",
        "action": "continue",
    },
    "javascript": {"script": 'var a = "\\t";\r\nvar b = 2;\n'},
    "join_array": {"field": "name"},
    "lookup": {"field": "name", "values": {"a.b": "x", "é =": 2, "[stage]": True}},
    "lua": {"script": 'function handler(document)\n  return true -- """\nend\n'},
    "obsolete": {"before": datetime(2020, 1, 2, 3, 4, 5, 6, timezone(timedelta(hours=2)))},
    "override_name": {"pattern": "'x' + '#{rd.filename}'"},
    "override_path": {"pattern": "'/x' + '#{rd.path}'"},
    "pause": {"seconds": 0.25},
    "pii": {"countries": "us, de", "allow_file": "terms.txt"},
    "protect": {"paths": "Legal", "file": "terms.txt"},
    "redaction_terms": {"codes": ["EMAIL"], "terms": "terms.txt"},
    "remove_mappings": {"fields": "owner"},
    "review": {"file": "review.xlsx"},
    "set": {"field": "year", "expression": 2020},
    "sql": {
        "url": "sqlite:///rows.db",
        "query": "SELECT name\nFROM t",
        "key": "name",
        "key_column": "name",
    },
    "to_boolean": {"field": "name", "expected": "yes"},
    "to_utc": {"fields": "modified", "offset": "+02:00"},
    "trivial": {"below": "1.5 kB", "above": "2 GiB", "extensions": "tmp; bak", "match": "any"},
    "two_way_sync": {"other_job": "back"},
}
SOURCES = {
    "filesystem": {"path": ["share", "more"], "modified_after": date(2020, 1, 2)},
    "table": {"path": "rows.csv", "file_column": "file", "root": "share"},
    "bfs": {"path": "share", "modified_before": timedelta(days=3), "exclude": "*.bak"},
}
OUTPUTS = {"bfs": {"aspect_remove": '{"cm:titled": ["cm:title"]}', "include_unmapped": False}}


@pytest.fixture(autouse=True)
def _prepare_working_directory(share, monkeypatch):
    monkeypatch.chdir(share.folder)
    monkeypatch.setenv("KEY", "hunter2")
    share.put({"a.txt": "a", "b.txt": "a", "c.tmp": "c"})
    (share.folder / "more").mkdir()
    (share.folder / "terms.txt").write_text("a.txt\n")
    (share.folder / "rows.csv").write_text("file,title\na.txt,A\n")
    with closing(sqlite3.connect("rows.db")) as database:
        database.execute("CREATE TABLE t (name TEXT)")


def to_comparable(value):
    if isinstance(value, Secret):
        return str(value), value.reveal()
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    return value


def get_options(component):
    return type(component), to_comparable(
        {name: getattr(component, name) for name in type(component).model_fields}
    )


@pytest.mark.parametrize(
    ("role", "plugin_type"),
    [
        (role, plugin_type)
        for role in ("source", "stage", "output")
        for plugin_type in plugins.get_entry_points(role)
    ],
)
def test_each_installed_plugin_round_trips(share, role, plugin_type):
    options = {"source": SOURCES, "stage": OPTIONS, "output": OUTPUTS}[role].get(plugin_type, {})
    component = plugins.build_plugin(
        role, {"type": plugin_type, **options, **({"path": "out"} if role == "output" else {})}
    )
    job = Job("share", "out")
    # Assigned after construction, since not every component forms a valid job by itself.
    setattr(job, *(("stages", [component]) if role == "stage" else (role, component)))
    job.save("job.toml")
    text = (share.folder / "job.toml").read_text(encoding="utf-8")
    assert "hunter2" not in text
    table = tomllib.loads(text)[role]
    reloaded = plugins.build_plugin(role, table[0] if role == "stage" else table)
    assert get_options(reloaded) == get_options(component)


def test_saved_job_is_equal_and_continues_same_history(share, monkeypatch):
    job = Job(
        "share",
        [{"type": "idx", "path": "index"}, {"type": "bfs", "path": "out"}],
        stages=[SKIP_DUPLICATES, SKIP_TMP, Obsolete(before="7 years", when="#{rd.filename} != ''")],
        mappings=[Mapping(expression="toUpperCase('#{rd.filename}')", target="cm:title")],
        max_errors=0,
    )
    job.run()
    job.save("more/other name.toml")
    monkeypatch.chdir(share.source)
    loaded = Job.load("../more/other name.toml")
    assert set(get_column_by_path(loaded.run()).values()) == {"unchanged", "skipped"}
    loaded.save(share.folder / "job.toml")
    assert Job.load(share.folder / "job.toml") == job
    job.mappings = [Mapping(expression="'other'", target="cm:title")]
    assert Job.load(share.folder / "job.toml") != job


def test_saved_file_uses_relative_paths(share):
    Job("share", "out", stages=[Obsolete(before="7 years")], name="old").save("job.toml")
    assert (share.folder / "job.toml").read_text() == (
        'name = "old"\n\n[source]\ntype = "filesystem"\npath = [\n    "share",\n]\n\n'
        '[[stage]]\ntype = "obsolete"\nbefore = "7 years"\n\n[output]\ntype = "bfs"\npath = "out"\n'
    )
    shutil.move("job.toml", "more")
    shutil.move("share", "more")
    Job.load("more/job.toml").run()
    assert "a.txt" in read_file_tree(share.folder / "more/out")


@pytest.mark.parametrize("file", ["more/deep/er/job.toml", "link/job.toml", "job.toml"])
def test_paths_round_trip_with_deep_directory_symlink_and_tilde(share, file):
    (share.folder / "more/deep/er").mkdir(parents=True)
    (share.folder / "link").symlink_to("more/deep")
    job = Job("share", share.folder / "~")
    job.save(file)
    assert Job.load(file) == job


@pytest.mark.parametrize(
    "options",
    [
        {"path": "sftp://${HOST}:2/${KEY}/in"},
        {"path": "${SERVER}/in"},
        {"path": "s3://${KEY}/in", "endpoint": "http://${HOST}:2"},
    ],
)
def test_variables_in_remote_location_are_not_expanded(share, monkeypatch, options):
    monkeypatch.setenv("HOST", "127.0.0.1")
    monkeypatch.setenv("SERVER", "smb://127.0.0.1/hunter2")
    job = Job("share", "out")
    # Assigned after construction, since `Job` would connect to them.
    job.source = plugins.build_plugin("source", {"type": "filesystem", **options})
    job.output = plugins.build_plugin("output", {"type": "bfs", **options})
    job.save("job.toml")
    saved = tomllib.loads((share.folder / "job.toml").read_text())
    assert saved["source"] == {"type": "filesystem", **options, "path": [options["path"]]}
    assert saved["output"] == {"type": "bfs", **options}
    assert "hunter2" in plugins.to_options_table("output", job.output)["path"]


def test_all_secret_and_unserializable_values_are_reported(share):
    class UnregisteredStage(Trivial):
        pass

    stages = [
        Filter(keep=pl.col("size") > 1),
        Http(url=URL, user="svc", password="hunter2", headers={"X-Pass": "hunter2${KEY}"}),
        Http(url="http://svc:hunter2@127.0.0.1/"),
        Http(url=URL + "?api_key=hunter2"),
        build_assign_stage(a=1),
        UnregisteredStage(below=1),
    ]
    with pytest.raises(Refused) as error_info:
        Job("share", stages=stages).save("job.toml")
    expected_prefixes = [
        "stage 1 (filter): keep: cannot serialize a Polars expression",
        "stage 2 (http): headers: X-Pass: may contain a secret",
        "stage 2 (http): password: may contain a secret",
        "stage 3 (http): url: may contain a secret",
        "stage 4 (http): url: may contain a secret",
        "stage 5: Assign is not installed",
        "stage 6: UnregisteredStage is not installed",
    ]
    for error, prefix in zip(error_info.value.errors, expected_prefixes, strict=True):
        assert error.message.startswith(f"job.toml: {prefix}")
    assert "hunter2" not in str(error_info.value)
    assert not (share.folder / "job.toml").exists()


def test_file_with_different_content_requires_overwrite(share):
    file, job = share.folder / "job.toml", Job("share")
    job.save(file)
    file.write_text(commented := "# Agreed in May.\n" + file.read_text())
    job.save(file)
    with pytest.raises(Refused, match="overwrite=True"):
        Job("more").save(file)
    with pytest.raises(Refused, match="Polars"):
        Job("more", stages=[Filter(keep=pl.lit(True))]).save(file, overwrite=True)
    assert file.read_text() == commented
    Job("more").save(file, overwrite=True)
    assert Job.load(file) == Job("more")
    with pytest.raises(Refused, match="overwrite=True"):
        job.save("rows.db")
    with pytest.raises(Refused, match="cannot write"):
        job.save("nowhere/job.toml")


def parse_table_rows(page):
    return [[cell.text_content() for cell in row] for row in html.fromstring(page).iter("tr")]


def test_run_html_shows_outcomes_with_escaped_and_masked_names(share):
    share.put({"<img src=x> pat@example.org .bak": "12345"})
    failing_stage = {"type": "trivial", "extensions": "bak", "action": "fail"}
    page = share.run({"type": "pii"}, SKIP_DUPLICATES, failing_stage, name="<i>")._repr_html_()
    assert (
        "Run of “<i>”: complete, 1 failed, the totals balance"
        in html.fromstring(page).text_content()
    )
    counts = {row[0]: row[1] for row in parse_table_rows(page)}
    assert [counts[line] for line in ("written", "skipped", "failed", "found")] == list("2114")
    assert "&lt;img src=x&gt; •" in page
    assert "pat@" not in page


def test_stopped_run_html_shows_message(share):
    with pytest.raises(Stopped) as error_info:
        share.run({**SKIP_TMP, "action": "fail_job"})
    page = html.fromstring(error_info.value.run._repr_html_()).text_content()
    assert "stopped" in page
    assert error_info.value.run.record.message in page


def test_verification_html_escapes_and_masks_problems(share):
    share.put({"R&D pat@example.org .txt": "a"}).run({"type": "pii"})
    assert "the output matches" in share.verify()._repr_html_()
    (share.out / "R&D pat@example.org .txt").unlink()
    page = share.verify()._repr_html_()
    assert "problems: 1" in page
    assert "R&amp;D •" in page
    assert "pat@" not in page


def test_run_html_labels_built_in_flags_and_keeps_other_flag_names(share):
    page = share.tag({"type": "duplicates"}, build_assign_stage(isCustom=True))._repr_html_()
    counts = {row[0]: row[1] for row in parse_table_rows(page)}
    assert [counts[label] for label in ("Duplicates", "Can stay behind", "isCustom")] == list("113")
    assert "isDuplicate" not in page
