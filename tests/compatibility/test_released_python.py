"""The import paths, signatures and result objects of version 0.1, and its notebooks' calls."""

import inspect
import pkgutil
import tomllib
from annotationlib import Format
from importlib import metadata

import polars as pl
import pytest

import reshelve
from compatibility.release_0_1.harness import (
    assert_contains,
    index_rows,
    list_files,
    load_data,
    write_files,
)

IMPORTS = {
    "reshelve": "History Job Mapping Refused Run Stopped check review scan",
    "reshelve.connector": "TITLE Layout NameRule Sidecars Source",
    "reshelve.options": "LocalPath",
    "reshelve.presets": "scan_job",
    "reshelve.reviews": "review",
    "reshelve.schema": "CTIME FILE IS_VERSION MODE MTIME NTH PRIVATE PUBLIC",
    "reshelve.stage": "FINDING ROW ColumnStage DocumentStage ExpandingStage Reader Rule "
    "WholeSetStage",
    "reshelve.storage": "Storage",
    "reshelve.storage.local": "LocalStorage",
    "reshelve.storage.spelling": "location_of",
    "reshelve.table": "Table",
    "reshelve_connectors.local_output": "LocalOutput",
    "reshelve_stages": "Duplicates ExtractText Obsolete Protect Trivial",
}
#: The parameters before `*` keep their order. All keep their names and defaults.
SIGNATURES = {
    "reshelve:Job": lambda source, output=None, *, stages=(), mappings=(), name="job", max_errors=None: 0,  # noqa: E501
    "reshelve:Job.load": lambda file: 0,
    "reshelve:Job.save": lambda self, file, *, overwrite=False: 0,
    "reshelve:Job.run": lambda self, *, dry_run=False, full=False, retry_failed=False, prune=False, allow_vanished=False, workers=None, cluster=None, history=None, progress=False: 0,  # noqa: E501
    "reshelve:Run.count": lambda self, outcome: 0,
    "reshelve:History": lambda folder=None: 0,
    "reshelve:History.sql": lambda self, text, parameters=None, *, run=None: 0,
    "reshelve:History.query": lambda self, name, /, *, run=None, unmasked=False: 0,
    "reshelve:History.runs": lambda self: 0,
    "reshelve:History.run": lambda self, name=None: 0,
    "reshelve:History.explain": lambda self, path: 0,
    "reshelve:History.verify": lambda self, run=None, *, source=False, manifest=None, workers=None, progress=False: 0,  # noqa: E501
    "reshelve:History.report": lambda self, run=None, *, out=None: 0,
    "reshelve:scan": lambda path, *, pii=False: 0,
    "reshelve:check": lambda folder, *, profile="alfresco", model=(), destination="", workers=None, progress=False: 0,  # noqa: E501
    "reshelve:review": lambda out, run=None, *, folders=None, flagged=False, split=False, unmasked=False, history=None: 0,  # noqa: E501
    "reshelve.presets:scan_job": lambda source, *, pii=False: 0,
}  # fmt: skip
EXTRAS = "7z cluster mysql notebooks oracle postgresql pst s3 sftp smb sqlserver"
STAGE_TYPES = [
    name.removeprefix("stage.")
    for name in load_data("job_options.toml")["tables"]
    if name.startswith("stage.")
]


@pytest.fixture
def share(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RESHELVE_HISTORY", str(tmp_path / "history"))
    contents = {
        "Finance/Budget.txt": "Figures " * 200,
        "Finance/Copy of Budget.txt": "Figures " * 200,
        "Finance/empty.tmp": "",
        "Legal/Lease.txt": "Terms of the lease",
    }
    return write_files(tmp_path / "share", contents)


@pytest.mark.parametrize(
    "name", [f"{module}:{name}" for module, names in IMPORTS.items() for name in names.split()]
)
def test_name_is_importable(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("stage_type", STAGE_TYPES)
def test_stage_class_is_importable(stage_type):
    class_name = stage_type.title().replace("_", "")
    entry_point = metadata.entry_points(group="reshelve.stages")[stage_type]
    assert pkgutil.resolve_name(f"reshelve_stages:{class_name}") is entry_point.load()


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_released_calls(name):
    actual = inspect.signature(pkgutil.resolve_name(name), annotation_format=Format.STRING)
    released = inspect.signature(SIGNATURES[name]).parameters.values()
    positional = [p for p in released if p.kind != p.KEYWORD_ONLY]
    # `bind` raises TypeError if a parameter has become required or keyword-only.
    actual.bind(*(p.name for p in positional if p.default is p.empty))
    bound = actual.bind(*(p.name for p in positional)).arguments
    for parameter in released:
        if parameter.kind == parameter.POSITIONAL_ONLY:
            continue
        assert actual.parameters[parameter.name].kind != parameter.POSITIONAL_ONLY
        assert actual.parameters[parameter.name].default == parameter.default
        if parameter in positional:
            assert bound[parameter.name] == parameter.name


def test_extras():
    assert set(metadata.metadata("reshelve").get_all("Provides-Extra")) >= set(EXTRAS.split())


def test_python_page(share):
    from reshelve.reviews import review
    from reshelve_stages import Duplicates, Obsolete, Trivial

    files = reshelve.scan("share")
    assert {"isDuplicate", "isTrivial", "isObsolete", "owner"} <= set(files.columns)
    assert files.pipe(Obsolete(before="10 years")).filter(pl.col("isObsolete")).height == 4

    job = reshelve.Job("share", "out", stages=[Duplicates(action="skip"), Trivial(below=1)])
    run = job.run(dry_run=True)
    assert isinstance(run, reshelve.Run)
    assert (run.ok, run.count("planned"), run.count("skipped")) == (True, 5, 1)
    assert run.documents.height == 6

    history = reshelve.History()
    large = history.sql("SELECT name FROM latest WHERE size > $least", {"least": 1000})
    assert set(large["name"]) == {"Budget.txt", "Copy of Budget.txt"}
    assert history.query("errors").is_empty()

    job.run()
    result = reshelve.check("out")
    assert (result.ok, result.problems.height, list(result.notes)) == (True, 0, [])
    assert {"path", "effect", "problem", "fix"} <= set(result.problems.columns)
    assert history.explain("Legal/Lease.txt")["outcome"].to_list()[-1] == "written"
    assert history.report("job", out="job.html").samefile("job.html")

    row_counts = review("sent/share.xlsx", folders=2, split=True)
    assert {path.name: count for path, count in row_counts.items()} == {
        "share - Finance.xlsx": 1,
        "share - Legal.xlsx": 1,
    }
    assert list(reshelve.review("all.xlsx").values()) == [4]


def test_job_takes_dicts_objects_and_polars_expressions(share):
    from reshelve_stages import Trivial

    job = reshelve.Job(
        {"type": "filesystem", "path": "share"},
        [{"type": "idx", "path": "index"}, {"type": "bfs", "path": "out"}],
        stages=[
            {"type": "duplicates", "action": "skip"},
            Trivial(above=0, action="skip", name="custom", when=pl.col("path") == "/Legal"),
        ],
        mappings=[
            reshelve.Mapping(source="source_path", target="cm:description"),
            {"expression": "'Q3'", "target": "cm:title"},
        ],
    )
    run = job.run(workers=1)
    assert index_rows(run.documents)["Legal/Lease.txt"]["stage"] == "custom"
    sidecar = (share.parent / "out/Finance/Budget.txt.metadata.properties.xml").read_text()
    assert '<entry key="cm:description">Finance/Budget.txt</entry>' in sidecar
    assert '<entry key="cm:title">Q3</entry>' in sidecar
    (index_run,) = run.beside
    assert index_rows(index_run.documents)["Finance/Budget.txt"]["outcome"] == "written"
    assert "Finance/Budget.txt.idx" in list_files(share.parent / "index")
    with pytest.raises(reshelve.Refused):
        job.save("job.toml")


def test_refused_stopped_and_run_modes(share):
    with pytest.raises(reshelve.Refused):
        reshelve.Job("share", stages=[{"type": "no_such_stage"}]).run()

    stage = {"type": "trivial", "below": 1, "action": "fail"}
    with pytest.raises(reshelve.Stopped) as error:
        reshelve.Job("share", stages=[stage], max_errors=0).run()
    assert (error.value.run.status, error.value.run.ok) == ("stopped", False)

    job = reshelve.Job("share", "out", stages=[stage])
    run = job.run()
    assert (run.ok, run.count("failed")) == (False, 1)
    write_files(share, {"Finance/empty.tmp": "No longer empty"})
    assert index_rows(job.run(retry_failed=True).documents)["Finance/empty.tmp"]["target"]
    assert job.run(full=True).count("written") == 6


def test_allow_vanished(share):
    job = reshelve.Job(write_files(share, {f"{index}.txt": "a" for index in range(9)}), "out")
    job.run()
    for path in share.glob("?.txt"):
        path.unlink()
    with pytest.raises(reshelve.Stopped):
        job.run()
    assert job.run(allow_vanished=True).ok


def test_rules_notebook(share, tmp_path):
    from reshelve_stages import Duplicates, Obsolete, Protect, Trivial

    history_directory = tmp_path / "notebook history"
    inventory = reshelve.Job(share, name="inventory").run(history=history_directory, progress=False)
    frame = inventory.documents.filter(kind="file")
    rules = [
        Protect(paths=["/Legal"]),
        Trivial(
            below=1, extensions=["tmp"], names=["Thumbs.db", "~$*"], match="any", action="skip"
        ),
        Obsolete(before="10 years", action="skip"),
    ]
    for rule in rules:
        frame = frame.pipe(rule)
    assert frame.filter(pl.col("reason").is_null())["source_path"].to_list() == ["Legal/Lease.txt"]

    job = reshelve.Job(
        share, tmp_path / "out", stages=[*rules, Duplicates(action="skip")], name="a"
    )
    plan = job.run(dry_run=True, history=history_directory, progress=True)
    lines = reshelve.History(history_directory).query("reconciliation", run=plan.id)["line"]
    assert set(lines) == {"found", "planned", "skipped", "difference"}

    job.save("archive.toml")
    saved = tomllib.loads((tmp_path / "archive.toml").read_text("utf-8"))
    assert [stage["type"] for stage in saved["stage"]][-2:] == ["obsolete", "duplicates"]
    assert reshelve.Job.load("archive.toml").run().count("skipped") == plan.count("skipped")
    with pytest.raises(reshelve.Refused):
        reshelve.Job(share).save("archive.toml")
    reshelve.Job(share).save("archive.toml", overwrite=True)
    assert reshelve.Job.load("archive.toml").run().count("scanned") == 6


def test_audit_notebook(share, tmp_path):
    from reshelve.presets import scan_job
    from reshelve_stages import Trivial

    rule = Trivial(below=1, extensions="tmp", names="Thumbs.db, ~$*", match="any", action="skip")
    reshelve.Job(share, tmp_path / "out", stages=[rule], name="archive").run()
    scan = scan_job(share, pii=False).run(history=tmp_path / "history", progress=False)
    history = reshelve.History(tmp_path / "history")
    assert history.run().id == scan.id
    migrations = history.runs().filter(pl.col("output").is_not_null(), ~pl.col("dry_run"))
    run = history.run(migrations["run_id"].max())
    assert history.run("archive").id == run.id != scan.id
    assert (run.status, run.balanced, run.count("failed")) == ("complete", True, 0)
    assert history.verify(run.id, source=True, progress=False).ok

    (tmp_path / "out/Finance/Budget.txt").write_text("Withdrawn")
    (tmp_path / "out/Legal/Lease.txt").unlink()
    verification = history.verify(run.id, source=True, progress=False)
    assert not verification.ok
    assert_contains(verification.counts["file"], {"intact": 1, "changed": 1, "missing": 1})
    assert set(verification.problems.select("status", "part", "path").rows()) == {
        ("changed", "file", "Finance/Budget.txt"),
        ("missing", "file", "Legal/Lease.txt"),
    }
    # Jupyter displays the last value of a cell through `_repr_html_`.
    assert "skipped" in run._repr_html_()
    assert "Legal/Lease.txt" in verification._repr_html_()


def test_pipe_extracts_the_text_itself(share):
    from reshelve_stages import ExtractText

    frame = reshelve.Job(share).run().documents.filter(name="Lease.txt").pipe(ExtractText())
    assert frame["content"].item().strip() == "Terms of the lease"
