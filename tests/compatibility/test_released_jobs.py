"""The job-file options of version 0.1, and the job files of its examples/ and docs/."""

import json
import re
import shutil
import sqlite3
import tomllib
import zipfile
from contextlib import closing

import polars as pl
import pytest

import reshelve
from compatibility.release_0_1.harness import (
    DATA_DIRECTORY,
    assert_contains,
    format_chat_completion,
    format_sidecar,
    index_rows,
    list_files,
    load_data,
    run_cli,
    serve_http,
    write_files,
)

OPTIONS = load_data("job_options.toml")
#: The schema of 0.1 omits this default. `test_rename_duplicates_pattern` covers it.
DEFAULT_NOT_IN_SCHEMA = ("stage.rename_duplicates", "pattern")
#: The fields that the job fragments in the documentation assume.
FIELDS = {
    "Customer": "Alder Paper",
    "Department": "sales",
    "Due date": "2021-01-31",
    "Invoice date": "31/12/2020",
    "Reference": "2020-17",
    "fin:number": "17",
    "reviewDecision": "keep",
}
#: For each job in release_0_1/jobs that needs no server: an output file and text that it contains.
LOCAL_JOBS = {
    "bfs-1": ("out/Legal/a.pdf", "Terms"),
    "bfs-2": ("out/Invoices/7.pdf.metadata.properties.xml", ">Invoice 7<"),
    "expressions-1": ("out/Legal/a.pdf", "Terms"),
    "from-3sixty-1": ("out/archive/Legal/a.pdf.metadata.properties.xml", 'key="folderpath"'),
    "from-3sixty-2": ("index/Finance/Budget.txt.idx", "#DREDBNAME Finance"),
    "jobs-1": ("out/Legal/a.pdf.metadata.properties.xml", 'key="cm:owner"'),
    "jobs-2": ("out/Legal/a.pdf.metadata.properties.xml", 'key="fin:department">SALES<'),
    "jobs-3": ("index/Legal/a.pdf.idx", "#DREREFERENCE"),
    "pii-1": ("out/Finance/Budget.txt", "Figures"),
    "review-2": ("out/Legal/a.pdf", "Terms"),
    "scripts-1": ("out/2010/Legal/a.pdf", "Terms"),
    "systems-2": ("branch/Legal/a.pdf", "Terms"),
    "text-1": ("out/Finance/Budget.txt", "Figures"),
}


def list_alternatives(node, root):
    """Flatten `$ref`, `anyOf` and `oneOf`, so that the layout of the schema is free to change."""
    if "$ref" in node:
        target = root
        for key in node["$ref"].split("/")[1:]:
            target = target[key]
        return list_alternatives(target, root)
    children = node.get("anyOf", []) + node.get("oneOf", [])
    return [item for child in children for item in list_alternatives(child, root)] or [node]


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    return json.loads(run_cli(tmp_path_factory.mktemp("schema"), "reference", "--schema"))


def find_table_schema(schema, name):
    if name == "job":
        return schema
    role, _, type_name = name.partition(".")
    tables = [
        table
        for node in list_alternatives(schema["properties"][role], schema)
        for table in list_alternatives(node.get("items", node), schema)
        if not type_name or table["properties"]["type"]["const"] == type_name
    ]
    assert tables, f"the schema has no table {name}"
    return tables[0]


@pytest.mark.parametrize("name", OPTIONS["tables"])
def test_options_keep_their_types_defaults_and_values(schema, name):
    own_options = dict(OPTIONS["tables"][name])
    released = {}
    for group in own_options.pop("groups", []):
        released |= OPTIONS["groups"][group]
    released |= own_options
    table = find_table_schema(schema, name)

    required = {option for option, entry in released.items() if entry.get("required")}
    assert set(table.get("required", [])) - {"source" if name == "job" else "type"} <= required
    for option, entry in released.items():
        node = table["properties"][option]
        alternatives = list_alternatives(node, schema)
        types = {alternative.get("type") for alternative in alternatives}
        types |= {"integer"} if "number" in types else set()
        assert types >= set(entry["types"].split()), option
        values = {value for alternative in alternatives for value in alternative.get("enum", [])}
        assert values >= set(entry.get("values", [])), option
        if "default" not in entry:
            assert option in required or name == "job" or node.get("default") in (None, []), option
        elif (name, option) != DEFAULT_NOT_IN_SCHEMA:
            assert node["default"] == entry["default"], option


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """The working directory, with the files that the documented jobs refer to."""
    monkeypatch.chdir(tmp_path)
    documents = {"Finance/Budget.txt": "Figures for the year", "Legal/a.pdf": "Terms of the lease"}
    write_files(tmp_path / "share", documents)
    write_files(tmp_path / "office", documents)
    contents = {
        "export/Invoices/7.pdf": "invoice",
        "export/Invoices/7.pdf.metadata.properties.xml": format_sidecar({"cm:title": "Invoice 7"}),
        "staff.properties": r"Staff Number=\bE\d{5}\b",
    }
    return write_files(tmp_path, contents)


def load_documented_job(directory, name, *, url=None, first_stage=""):
    """Load release_0_1/jobs/`name`.toml, adding the tables that a fragment omits.

    `url` replaces the origin of each HTTPS address, and each JDBC URL.
    """
    text = (DATA_DIRECTORY / f"jobs/{name}.toml").read_text("utf-8")
    if url:
        text = re.sub(r'https://[\w.]+|jdbc:[^"]+', url, text)
        # SQLite takes no login.
        text = re.sub(r"(?m)^(user|password) = .*", "", text)
    tables = tomllib.loads(text)
    if "source" not in tables:
        stages = "".join(
            f"""[[stage]]\ntype = "set"\nfield = "{field}"\nexpression = "'{value}'"\n"""
            for field, value in FIELDS.items()
            if field in text
        )
        text = f'[source]\ntype = "filesystem"\npath = "share"\n{stages}{first_stage}\n{text}'
    if "output" not in tables:
        text += '\n[output]\ntype = "bfs"\npath = "out"\n'
    (directory / "job.toml").write_text(text, "utf-8")
    return reshelve.Job.load(directory / "job.toml")


@pytest.mark.parametrize("name", LOCAL_JOBS)
def test_documented_job_runs(directory, name):
    if name == "text-1" and not shutil.which("tesseract"):
        pytest.skip("tesseract is not installed")
    assert load_documented_job(directory, name).run().ok
    path, expected_text = LOCAL_JOBS[name]
    assert expected_text in (directory / path).read_text("utf-8")


def test_documented_http_stage(directory, monkeypatch):
    monkeypatch.setenv("RECORDS_TOKEN", "secret")
    with serve_http("accepted") as (url, requests):
        run = load_documented_job(directory, "systems-1", url=url).run()
    assert_contains(
        index_rows(run.documents)["Legal/a.pdf"], {"httpStatus": 200, "reply": "accepted"}
    )
    (request,) = (request for request in requests if request.path.startswith("/documents/a.pdf?"))
    assert (request.method, request.headers["authorization"]) == ("POST", "Bearer secret")
    assert request.path.endswith("&source=share")
    assert json.loads(request.body) == {"path": "/Legal", "size": 18}


def test_http_action_continue(directory):
    with serve_http(status=404) as (url, _):
        stage = {"type": "http", "url": url, "action": "continue"}
        run = reshelve.Job("share", stages=[stage]).run()
    assert_contains(
        index_rows(run.documents)["Legal/a.pdf"], {"httpStatus": 404, "outcome": "scanned"}
    )


def test_documented_ai_enrich_stage(directory, monkeypatch):
    monkeypatch.setenv("LLM_KEY", "secret")
    first_stage = '[[stage]]\ntype = "extract_text"'
    with serve_http(format_chat_completion({"topic": "leases"})) as (url, requests):
        job = load_documented_job(directory, "redaction-1", url=url, first_stage=first_stage)
        assert index_rows(job.run().documents)["Legal/a.pdf"]["topic"]
    assert any("Terms of the lease" in request.body for request in requests)
    assert requests[0].path == "/v1/chat/completions"
    assert requests[0].headers["authorization"] == "Bearer secret"


def test_documented_database_jobs(directory):
    with closing(sqlite3.connect("meta.db")) as connection:
        connection.executescript("""
            CREATE TABLE docs (ref TEXT, title TEXT, customer TEXT);
            INSERT INTO docs VALUES ('a.pdf', 'Lease', 'Alder');
            CREATE TABLE scans (id INTEGER, file_name TEXT, customer TEXT, body BLOB);
            INSERT INTO scans VALUES (1, 'scan.txt', 'Alder', x'616263');
        """)
    for name in ("databases-1", "databases-2"):
        assert load_documented_job(directory, name, url="jdbc:sqlite:meta.db").run().ok
    sidecar = (directory / "out/Legal/a.pdf.metadata.properties.xml").read_text("utf-8")
    assert 'key="cm:title">Lease<' in sidecar
    assert (directory / "out/scan.txt").read_text() == "abc"


def test_walkthrough_and_review_jobs(directory):
    contents = {
        "Legal/Depot dispute/Letter.txt": "On hold",
        "Legal/Contracts/Contract.txt": "Kept",
        "Old server/Backup/Plan.txt": "Skipped",
        "Projects/Shared/Q3: what next?.txt": "Moved",
    }
    write_files(directory / "share", contents)
    reshelve.scan("share")
    reshelve.review("review.xlsx", folders=2)
    rows = pl.read_excel(
        "review.xlsx", read_options={"header_row": 5}, columns=["Name", "Review id"]
    )
    answers = [
        {"Name": "Contracts", "Keep or skip": "keep", "New name": "Agreements"},
        {"Name": "Old server", "Keep or skip": "skip"},
        {"Name": "Shared", "Keep or skip": "k", "New folder": "Archive"},
    ]
    rows.join(pl.DataFrame(answers), on="Name").write_csv("returned.csv")
    write_files(directory / "share", {"Old server/new.txt": "Added after the review"})

    rows = index_rows(load_documented_job(directory, "walkthrough-1").run().documents)
    expected = {
        "Legal/Depot dispute/Letter.txt": {"outcome": "written", "isProtected": True},
        "Legal/Contracts/Contract.txt": {
            "target": "Legal/Agreements/Contract.txt",
            "reviewDecision": "keep",
        },
        "Old server/Backup/Plan.txt": {"stage": "review", "reviewDecision": "skip"},
        "Old server/new.txt": {"stage": "obsolete", "reviewDecision": "lapsed"},
        "Projects/Shared/Q3: what next?.txt": {"target": "Archive/Shared/Q3_ what next_.txt"},
    }
    for source_path, values in expected.items():
        assert_contains(rows[source_path], values)
    assert "returned.csv" in rows["Old server/Backup/Plan.txt"]["reviewFile"]

    (directory / "returned").mkdir()
    shutil.move("returned.csv", "returned")
    rows = index_rows(load_documented_job(directory, "review-1").run(dry_run=True).documents)
    assert rows["Old server/Backup/Plan.txt"]["outcome"] == "skipped"


@pytest.mark.parametrize(
    ("name", "output_name", "is_redacted"),
    [
        ("finance", "out/Personnel/Recruitment", False),
        ("redact", "redacted", True),
        ("redact_with_llm", "redacted-with-llm", True),
    ],
)
def test_example_job_runs(name, output_name, is_redacted, tmp_path, monkeypatch):
    shutil.copytree(DATA_DIRECTORY / "examples", tmp_path / "examples")
    write_files(
        tmp_path / "demo/share/Personnel/Recruitment", {"Offer.txt": "An offer to Maria Okafor"}
    )
    reply = format_chat_completion({"terms": [{"target_text": "Maria Okafor", "code": "PERSON"}]})
    with serve_http(reply) as (url, _):
        monkeypatch.setenv("LLM_URL", url)
        assert reshelve.Job.load(tmp_path / f"examples/{name}.toml").run().ok
    text = (tmp_path / "demo" / output_name / "Offer.txt").read_text("utf-8")
    assert text.startswith("An offer to")
    assert ("Okafor" not in text) == is_redacted


def test_mapping_types_and_kinds(directory):
    conversions = {
        "text": ("007", "007"),
        "integer": ("007", "7"),
        "decimal": (" 1.5", "1.5"),
        "boolean": ("on", "true"),
        "yes_no": ("true", "Yes"),
        "date": ("2020-12-31", "2020-12-31T00:00:00.000Z"),
        "datetime": ("2020-12-31T18:00:00+01:00", "2020-12-31T17:00:00.000Z"),
    }
    mappings = [
        {"expression": f"'{text}'", "target": f"fin:{name}", "type": name}
        for name, (text, _) in conversions.items()
    ]
    mappings += [
        {"expression": "'a;b'", "target": "fin:tags", "multiple": True, "separator": ";"},
        {"expression": "' '", "target": "fin:blank"},
        {"kind": "type", "source": "application/pdf", "target": "fin:invoice"},
        {"kind": "aspect", "source": "document", "target": "fin:filed"},
    ]
    stages = [
        {"type": "remove_mappings", "fields": "fin:blank"},
        {"type": "pause", "seconds": 0.001},
    ]
    assert reshelve.Job("share", "out", stages=stages, mappings=mappings).run().ok
    sidecar = (directory / "out/Legal/a.pdf.metadata.properties.xml").read_text("utf-8")
    entries = dict(re.findall('<entry key="(.*?)">(.*?)</entry>', sidecar))
    assert_contains(entries, {f"fin:{name}": text for name, (_, text) in conversions.items()})
    expected = {
        "type": "fin:invoice",
        "aspects": "fin:filed",
        "cm:name": "a.pdf",
        "fin:tags": "a,b",
    }
    assert_contains(entries, expected | {"cm:modified": "2010-03-04T05:06:07.000Z"})
    assert "fin:blank" not in entries


def test_table_source_and_output_file_names(directory):
    write_files(directory, {"list.csv": "document,Customer\nLegal/a.pdf,0042\n"})
    source = {"type": "table", "path": "list.csv", "file_column": "document", "root": "share"}
    outputs = [
        {"type": "bfs", "path": "out/zip", "zip": True, "batch_size": 1000},
        {"type": "bfs", "path": "out/plain", "profile": "3sixty", "format": "properties"},
        {"type": "xml", "path": "out/xml", "database": "Finance"},
    ]
    assert reshelve.Job(source, outputs, stages=[{"type": "extract_text"}]).run().ok
    assert "Legal/a.pdf.metadata.properties" in list_files(directory / "out/plain")
    with zipfile.ZipFile(directory / "out/zip/batch-00001.zip") as archive:
        assert "Legal/a.pdf.metadata.properties.xml" in archive.namelist()
    record = (directory / "out/xml/Legal/a.pdf.xml").read_text("utf-8")
    names = {"DREREFERENCE", "DRETITLE", "DREDATE", "DREDBNAME", "DRECONTENT", "FileName"}
    assert set(re.findall(r"<(\w+)>", record)) >= names
    assert "<Customer>0042<" in record
