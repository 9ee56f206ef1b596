"""The plug-in interface of version 0.1.

Apart from shelf_prose.py, the files in release_0_1/plugin are those of its docs/extending.md.
"""

import inspect
import json
import os
import shutil
from annotationlib import Format
from datetime import UTC, datetime

import polars as pl
import pytest

import reshelve
from compatibility.release_0_1.harness import (
    DATA_DIRECTORY,
    assert_contains,
    index_rows,
    list_files,
    load_data,
    run_cli,
    write_files,
)

INDEX = [
    {"file": "1.txt", "folder": "/Minutes", "title": "March"},
    {"file": "2.txt", "folder": "/Minutes", "title": "April, with matters arising"},
]


@pytest.fixture
def export(tmp_path):
    contents = {"1.txt": "Agreed.\n", "2.txt": "Agreed.\n", "index.json": json.dumps(INDEX)}
    return write_files(tmp_path / "export", contents)


@pytest.fixture
def shelf():
    """The plug-in's classes. A broken import fails the tests that use it, not the collection."""
    from compatibility.release_0_1.plugin import shelf_prose

    return shelf_prose


def install_plugin(directory):
    """Create what pip would install, and return the environment that puts it on `sys.path`."""
    shutil.copytree(DATA_DIRECTORY / "plugin", directory)
    groups = load_data("plugin/pyproject.toml")["project"]["entry-points"]
    module = "compatibility.release_0_1.plugin.shelf_prose"
    groups["reshelve.sources"]["custom"] = f"{module}:CustomExport"
    groups["reshelve.outputs"]["custom"] = f"{module}:CustomOutput"
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    contents = {
        "METADATA": "Metadata-Version: 2.1\nName: shelf\nVersion: 1.0\n",
        "entry_points.txt": "\n".join(lines),
    }
    write_files(directory / "shelf-1.0.dist-info", contents)
    paths = [str(directory), str(DATA_DIRECTORY.parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def test_plugin_runs_through_its_entry_points(export, tmp_path):
    environment = install_plugin(tmp_path / "site-packages")
    shutil.copy(DATA_DIRECTORY / "plugin/shelf.toml", tmp_path)

    run_cli(tmp_path, "run", "shelf.toml", environment=environment)
    assert (tmp_path / "out/Minutes/1.txt").read_text() == "Agreed.\n"
    sidecar = (tmp_path / "out/Minutes/1.txt.meta.json").read_text()
    assert sidecar == '{"name":"1.txt","newest":true,"lines":1}'
    (row,) = json.loads(run_cli(tmp_path, "explain", "2.txt", "--json", environment=environment))
    assert_contains(row, {"outcome": "skipped", "stage": "too_long", "reason": "it is too long"})
    run_cli(tmp_path, "verify", "--source", environment=environment)

    reference = run_cli(tmp_path, "reference", environment=environment)
    assert "Adds `isTooLong`." in reference
    assert "The most characters that it may have." in reference


def test_stage_instances_work_in_a_job_and_in_pipe(export):
    from compatibility.release_0_1.plugin.shelf_columns import TooLong
    from compatibility.release_0_1.plugin.shelf_documents import Lines
    from compatibility.release_0_1.plugin.shelf_sets import Newest

    frame = reshelve.Job(export, stages=[TooLong(limit=5)]).run().documents
    assert frame.filter("isTooLong")["name"].to_list() == ["index.json"]
    frame = frame.filter(name="1.txt").pipe(TooLong()).pipe(Newest()).pipe(Lines())
    assert frame.select("isTooLong", "isNewest", "lines").rows() == [(False, True, 1)]


def test_scope_and_context(export, shelf):
    source = shelf.Export(path=export)
    stages = [shelf.FailTitle(title="March", name="titles"), shelf.RecordContext()]
    start_time = datetime.now(UTC).replace(microsecond=0)
    run = reshelve.Job(source, stages=stages).run(dry_run=True)
    rows = index_rows(run.documents)
    expected = {"outcome": "failed", "stage": "titles", "reason": "the title is reserved"}
    assert_contains(rows["1.txt"], expected)
    assert_contains(rows["2.txt"], {"isChecked": True, "isDryRun": True})
    assert start_time <= rows["2.txt"]["runTime"] <= datetime.now(UTC)
    assert any("a warning from the plug-in" in warning for warning in run.warnings)


def test_refused_from_a_stage_a_source_and_an_unknown_field(export, shelf, tmp_path):
    with pytest.raises(reshelve.Refused, match="title must not be empty"):
        reshelve.Job(shelf.Export(path=export), stages=[shelf.FailTitle(title="")]).run()
    with pytest.raises(reshelve.Refused, match=r"has no index\.json"):
        reshelve.Job(shelf.Export(path=tmp_path / "missing")).run()
    with pytest.raises(reshelve.Refused):
        reshelve.Job(export, stages=[shelf.FailTitle(title="March")]).run()


def test_custom_storage_supports_delta_prune_and_verify(export, tmp_path):
    environment = install_plugin(tmp_path / "site-packages")
    job = '[source]\ntype = "custom"\npath = "export"\n[output]\ntype = "custom"\npath = "out"'
    write_files(tmp_path, {"custom.toml": job})
    run_cli(tmp_path, "run", "custom.toml", environment=environment)
    write_files(export, {"1.txt": "Amended.\n", "index.json": json.dumps(INDEX[:1])})
    run_cli(tmp_path, "run", "custom.toml", "--prune", environment=environment)
    assert (tmp_path / "out/Minutes/1.txt").read_text() == "Amended.\n"
    assert "Minutes/2.txt" not in list_files(tmp_path / "out")
    result = run_cli(tmp_path, "verify", "--source", "--json", environment=environment)
    assert json.loads(result)["counts"]["source"]["intact"] == 1


def test_storage_and_crawl_errors(export, shelf, tmp_path):
    missing = {"file": "3.txt", "folder": "/Minutes", "title": "May"}
    write_files(export, {"index.json": json.dumps([*INDEX, missing])})
    output = shelf.CustomOutput(path=tmp_path / "out")
    with pytest.raises(reshelve.Stopped) as error:
        reshelve.Job(shelf.CustomExport(path=export, disconnected=True), output).run()
    assert index_rows(error.value.run.documents)["1.txt"]["outcome"] == "pending"

    job = reshelve.Job(shelf.CustomExport(path=export, unreadable="2.txt"), output)
    rows = index_rows(job.run().documents)
    assert [rows[f"{n}.txt"]["outcome"] for n in (1, 2, 3)] == ["written", "failed", "failed"]
    assert_contains(rows["3.txt"], {"stage": "crawl", "reason": "its file is missing"})

    write_files(export, {"3.txt": "Found.\n"})
    assert index_rows(job.run(retry_failed=True).documents)["3.txt"]["outcome"] == "written"


def test_storage_protocol_keeps_its_methods_and_parameters(shelf):
    from reshelve.storage import Storage
    from reshelve.storage.local import LocalStorage

    methods = {name: f for name, f in vars(shelf.CustomStorage).items() if not name.startswith("_")}
    assert len(methods) == 12
    for name, method in methods.items():
        expected = list(inspect.signature(method).parameters)
        for storage_class in (Storage, LocalStorage):
            function = getattr(storage_class, name)
            actual = list(inspect.signature(function, annotation_format=Format.STRING).parameters)
            assert actual[: len(expected)] == expected, (storage_class, name)


def test_expanding_stage_keeps_its_one_abstract_method():
    from reshelve.stage import ExpandingStage
    from reshelve_stages import Subfiles

    assert ExpandingStage.__abstractmethods__ == {"expand"}
    assert issubclass(Subfiles, ExpandingStage)


def test_output_version_suffix_and_sidecar_fault(shelf, tmp_path):
    from reshelve.connector import Sidecars

    class FaultyOutput(shelf.JsonOutput):
        def sidecars(self, schema, mapped, carried):
            sidecars = super().sidecars(schema, mapped, carried)
            return Sidecars(
                inputs=sidecars.inputs,
                signature=sidecars.signature,
                fault=pl.when(pl.col("name") == "bad.txt").then(pl.lit("a reserved name")),
                render=sidecars.render,
            )

    contents = {"a.txt": "new", "a.txt.v7": "old", "bad.txt": "b", "c.meta.json": "c"}
    source = {"type": "bfs", "path": write_files(tmp_path / "share", contents)}
    rows = index_rows(reshelve.Job(source, FaultyOutput(path=tmp_path / "out")).run().documents)
    assert_contains(rows["a.txt.v7"], {"kind": "version", "target": "a.txt.v1"})
    assert_contains(rows["bad.txt"], {"outcome": "failed", "reason": "a reserved name"})
    assert rows["c.meta.json"]["target"] == "c_meta.json"
