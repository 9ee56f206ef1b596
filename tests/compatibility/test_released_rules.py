"""The expression language, script API, stage options and stage fields of version 0.1."""

import base64
import io
import json
import sqlite3
import zipfile
from contextlib import closing
from datetime import UTC, datetime
from pkgutil import resolve_name

import polars as pl
import pytest

import reshelve
from compatibility.release_0_1.harness import (
    MODIFIED,
    assert_contains,
    format_sidecar,
    index_rows,
    load_data,
    write_files,
)

EXPRESSIONS = load_data("expressions.toml")["examples"]
STAGE_EXAMPLES = load_data("stage_examples.toml")["examples"]
#: Calls on the document that `run_on_document` creates, with their results as text.
SCRIPT_GETTERS = {
    "getFileName()": "Budget.txt",
    "getPath()": "/Finance",
    "getParentPath()": "/Finance",
    "getMimeType()": "text/plain",
    "getObjectType()": "fin:budget",
    "getSourcePath()": "Finance/Budget.txt",
    "getKind()": "file",
    "getFileLength()": "7",
    "getSingleField('cm:title')": "Plan",
    "getFieldValue('CM:TITLE')": "Plan",
    "getMultiField('cm:title')": "Plan",
    "getFieldValues('cm:title')": "Plan",
    "hasField('cm:title')": "true",
    "countField('cm:title')": "1",
}
SCRIPT_SETTERS = [
    "setFileName('New.txt')",
    "setPath('/x')",
    "setParentPath(DOCUMENT.getPath() CONCAT '/y')",
    "setMimeType('text/csv')",
    "setObjectType('fin:plan')",
    "setCreatedDate('2001-02-03T00:00:00Z')",
    "setModifiedDate('2002-03-04T00:00:00Z')",
    "addSingleField('single', 'a')",
    "setFieldValue('replaced', 'a')",
    "setFieldValue('replaced', 'b')",
    "setFieldValues('items', ARRAY)",
    "addMultiField('items', ARRAY)",
    "addField('items', 'c')",
    "removeField('items', 'a')",
    "deleteField('cm:title')",
]
#: A PNG of one pixel.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def run_on_document(directory, stages):
    """Run `stages` on a BFS document with an earlier version. Return its row and the run."""
    properties = {"type": "fin:budget", "cm:title": "Plan", "cm:created": "2009-01-02T00:00:00Z"}
    contents = {
        "Budget.txt": "Figures",
        "Budget.txt.v1": "Draft",
        "Budget.txt.metadata.properties.xml": format_sidecar(properties),
    }
    write_files(directory / "share/Finance", contents)
    source = {"type": "bfs", "path": directory / "share"}
    stages = [{"when": "#{version.isLatest}", **stage} for stage in stages]
    run = reshelve.Job(source, stages=stages, name="finance").run(history=directory / "history")
    row = index_rows(run.documents)["Finance/Budget.txt"]
    assert row["outcome"] != "failed", row["reason"]
    return row, run


def create_zip(members, *, encrypt_first=False):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    data = bytearray(buffer.getvalue())
    if encrypt_first:
        # Bit 0 of the flags, in the local header and in the central directory.
        data[6] |= 1
        data[data.index(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


@pytest.fixture(scope="module")
def expression_values(tmp_path_factory):
    stages = [
        {"type": "set", "field": f"value{index}", "expression": f"'' + ({expression})"}
        for index, (expression, _) in enumerate(EXPRESSIONS)
    ]
    row, _ = run_on_document(tmp_path_factory.mktemp("expressions"), [{"type": "hash"}, *stages])
    return {expression: row[f"value{index}"] for index, (expression, _) in enumerate(EXPRESSIONS)}


def test_expressions(expression_values):
    assert expression_values == dict(EXPRESSIONS)


@pytest.mark.parametrize("language", ["javascript", "lua"])
def test_script_api(language, tmp_path):
    if language == "javascript":
        template = "{}\nresult = false;"
        receiver, concat, array, to_text = "rd.", "+", "['a', 'b']", "String({})"
        seconds, field_names = "rd.{}().getTime() / 1000", "rd.getFieldNames().join(',')"
    else:
        template = "function handler(document)\n{}\nreturn false\nend"
        receiver, concat, array, to_text = "document:", "..", "{'a', 'b'}", "tostring({})"
        seconds = "math.floor(document:{}())"
        field_names = "table.concat({document:getFieldNames()}, ',')"
    expressions = {call: receiver + call for call in SCRIPT_GETTERS}
    expressions |= {name: f"{receiver}{name}()" for name in ("getId", "getReference", "getContent")}
    expressions |= {name: seconds.format(name) for name in ("getCreatedDate", "getModifiedDate")}
    expressions |= {"getFieldNames": field_names, "jobId": "jobId", "jobRunId": "jobRunId"}
    statements = [
        f"addSingleField('value{index}', {to_text.format(expression)})"
        for index, expression in enumerate(expressions.values())
    ]
    statements += [
        setter.replace("DOCUMENT.", receiver).replace("CONCAT", concat).replace("ARRAY", array)
        for setter in SCRIPT_SETTERS
    ]
    script = template.format("\n".join(f"{receiver}{statement};" for statement in statements))
    stages = [{"type": "extract_text"}, {"type": language, "script": script}]

    row, run = run_on_document(tmp_path, stages)
    values = {name: row[f"value{index}"] for index, name in enumerate(expressions)}
    assert "cm:title" in values.pop("getFieldNames").split(",")
    assert values.pop("getContent").strip() == "Figures"
    assert values == SCRIPT_GETTERS | {
        "getId": row["id"],
        "getReference": row["id"],
        "getCreatedDate": "1230854400",
        "getModifiedDate": f"{MODIFIED.timestamp():.0f}",
        "jobId": "finance",
        "jobRunId": run.id,
    }
    expected = {
        "outcome": "skipped",
        "stage": language,
        "name": "New.txt",
        "path": "/x/y",
        "mime_type": "text/csv",
        "object_type": "fin:plan",
        "created": datetime(2001, 2, 3, tzinfo=UTC),
        "modified": datetime(2002, 3, 4, tzinfo=UTC),
        "single": "a",
        "replaced": "b",
        "items": ["b", "b", "c"],
        "cm:title": None,
    }
    assert_contains(row, expected)


@pytest.fixture(scope="module")
def document_frame(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    share = write_files(directory / "share", {"Finance/Q3 plan!.txt": "a"})
    return reshelve.Job(share).run(history=directory / "history").documents.filter(kind="file")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("example", STAGE_EXAMPLES, ids=lambda example: example["stage"]["type"])
def test_stage_example(example, document_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"customers.csv": "firm,number\nAlder Paper,123456\n"}))
    fields = {"Customer": "123456", "Tags": ["a", "b"], "Paid": "Yes", "Due": "2019-11-05T11:00:00"}
    frame = document_frame.with_columns(pl.lit(value).alias(name) for name, value in fields.items())
    options = dict(example["stage"])
    stage_class = resolve_name(f"reshelve_stages:{options.pop('type').title().replace('_', '')}")
    assert_contains(frame.pipe(stage_class(**options)).row(0, named=True), example["expected"])


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    """The rows of one run of the stages that read content, by source path."""
    directory = tmp_path_factory.mktemp("fields")
    prose = " ".join(f"word{index}" for index in range(60))
    contents = {
        "a.txt": prose,
        "copy.txt": prose,
        "personal.txt": "Write to pat@example.org or telephone 020 7946 0018. Staff E12345.",
        "mail.eml": "From: a@example.org\nTo: b@example.org\nSubject: Lease\n\nAgreed.\n",
        "page.html": "<html><head><title>Minutes</title></head><body>Agreed.</body></html>",
        "empty.txt": "",
        "scan.png": PNG,
        "large.txt": "many words " * 1000,
        "archive.zip": create_zip({"member.txt": "A member"}),
        "damaged.gz": b"\x1f\x8b\x08\0\0\0\0\0\0\3truncated",
        "encrypted.zip": create_zip({"locked.txt": "x" * 20}, encrypt_first=True),
        "partial.zip": create_zip({"locked.txt": "x" * 20, "b.txt": "Open"}, encrypt_first=True),
        "AUTN_NO_EXTRACT.zip": create_zip({"member.txt": "Unlisted"}),
        "AUTN_NO_FILTER.txt": "Not read",
        "AUTN_FILTER_META_ONLY.html": "<html><title>Only</title><body>Not read</body></html>",
    }
    share = write_files(directory / "share", contents)
    (share / "a.txt").chmod(0o640)
    write_files(directory, {"staff.properties": r"Staff Number=\bE\d{5}\b"})
    control_stages = [
        {
            "type": "set",
            "field": name,
            "expression": "true",
            "when": f"startsWith('#{{name}}', '{name}')",
        }
        for name in ("AUTN_NO_EXTRACT", "AUTN_NO_FILTER", "AUTN_FILTER_META_ONLY")
    ]
    stages = [
        *control_stages,
        {"type": "buffer", "timeout": 60},
        {"type": "subfiles", "when": "'#{name}' != 'damaged.gz' && '#{name}' != 'encrypted.zip'"},
        {"type": "duplicates"},
        {
            "type": "trivial",
            "below": 1,
            "above": 1000,
            "extensions": "tmp",
            "doc_types": "image/*",
            "match": "any",
        },
        {"type": "obsolete", "before": "2018-01-01"},
        {"type": "extract_text", "max_bytes": 5000, "fail_on_error": False},
        {"type": "bad_content", "checks": ["binary", "symbolic", "word_length", "import_error"]},
        {"type": "near_duplicates"},
        {"type": "pii", "check": "BINARY, ALL_PROPS", "patterns": directory / "staff.properties"},
        {
            "type": "pii",
            "split": True,
            "kinds": ["PhoneNumber"],
            "when": "'#{name}' == 'personal.txt'",
        },
        {"type": "redaction_terms", "codes": ["EMAIL"], "terms": ["Okafor"]},
        {"type": "set", "field": "redactionJson", "expression": "trim('#{redaction}')"},
    ]
    return index_rows(
        reshelve.Job(share, stages=stages).run(history=directory / "history").documents
    )


def test_detection_fields(analysis):
    original_id = analysis["a.txt"]["id"]
    expected = {
        "isDuplicate": True,
        "baseParentID": original_id,
        "duplicationScope": "run",
        "duplicationCriteria": "content_hash",
        "obsoleteBefore": "2018-01-01",
        "isRot": True,
    }
    assert_contains(analysis["copy.txt"], expected)
    assert original_id in analysis["copy.txt"]["duplicationParentID"]
    assert "tmp" in analysis["empty.txt"]["ignoreExtensions"]
    assert "image/*" in analysis["empty.txt"]["ignoreDocTypes"]
    leader, member = sorted(
        [analysis["a.txt"], analysis["copy.txt"]], key=lambda row: row["isNearDuplicate"]
    )
    expected = {
        "isNearDuplicate": True,
        "nearDuplicateGroup": leader["id"],
        "nearDuplicateSimilarity": 1,
    }
    assert_contains(member, expected)


def test_permission_fields(analysis):
    assert analysis["a.txt"]["mode"] == "0640"
    assert analysis["a.txt"].keys() >= {"owner", "group", "acl", "inheritedAcl"}


def test_text_fields(analysis):
    expected = {"mailFrom": "a@example.org", "mailTo": ["b@example.org"], "mailSubject": "Lease"}
    assert_contains(analysis["mail.eml"], expected)
    expected = {"docTitle": "Minutes", "detectedType": "text/html", "hasUnreadPictures": False}
    assert_contains(analysis["page.html"], expected)
    names = {"content", "docAuthor", "docCreated", "docModified", "pageCount"}
    assert analysis["page.html"].keys() >= names
    assert analysis["large.txt"]["textReason"]
    assert analysis["damaged.gz"]["isBadContent"]
    assert analysis["damaged.gz"]["badContentReason"]
    assert_contains(analysis["AUTN_FILTER_META_ONLY.html"], {"docTitle": "Only", "content": None})


def test_text_statuses(analysis):
    expected = {
        "a.txt": "complete",
        "partial.zip": "partial",
        "empty.txt": "empty",
        "scan.png": "needs_ocr",
        "AUTN_NO_FILTER.txt": "unsupported",
        "large.txt": "too_large",
        "encrypted.zip": "encrypted",
        "damaged.gz": "failed",
    }
    assert {name: analysis[name]["textStatus"] for name in expected} == expected


def test_subfile_fields(analysis):
    container = analysis["archive.zip"]
    assert_contains(container, {"DRECHILDCOUNT": 1, "subfilesStatus": "complete"})
    names = ["parent_id", "DREPARENTREFERENCE", "DREROOTPARENTREFERENCE"]
    assert_contains(analysis["archive.zip/member.txt"], dict.fromkeys(names, container["id"]))
    assert analysis["partial.zip"]["subfilesStatus"] == "partial"
    assert analysis["partial.zip"]["subfilesReason"]
    assert "AUTN_NO_EXTRACT.zip/member.txt" not in analysis


def test_pii_and_redaction_fields(analysis):
    row = analysis["personal.txt"]
    assert_contains(row, {"hasPii": True, "piiStatus": "found", "pii.phonenumber": 1})
    assert "PhoneNumber" in row["piiKinds"]
    assert_contains(json.loads(row["pii"]), {"EmailAddress": 1, "Staff Number": 1})
    assert_contains(analysis["a.txt"], {"hasPii": False, "piiStatus": "clean"})
    assert_contains(analysis["scan.png"], {"hasPii": None, "piiStatus": "unchecked"})
    assert analysis["scan.png"]["piiReason"]
    assert analysis["scan.png"]["redactionReason"]
    terms = {term["target_text"]: term for term in json.loads(row["redactionJson"])["terms"]}
    assert terms["pat@example.org"]["code"] == "EMAIL"
    assert terms["pat@example.org"].keys() >= {"case_sensitive", "wholeword"}


@pytest.mark.parametrize(
    "options",
    [
        {"kinds": "EmailAddress PhoneNumber CreditCard IbanCode Crypto AccountNumber Passport"},
        {"kinds": "BirthDate Salary HealthCondition StreetAddress IpAddress MacAddress Link"},
        {"kinds": "UsSsn UkNino UkNhs"},
        {"also": "UkPostcode UsNpi DateTime Uuid"},
        {"count_only": "Person Location Organization"},
        {"countries": "us uk au ca de es fi in it kr ng ph pl se sg th tr za"},
        {"countries": "all"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_pii_kinds_and_countries_are_accepted(options, tmp_path):
    ((option, names),) = options.items()
    reshelve.Job(tmp_path, stages=[{"type": "pii", option: names.split()}])
    with pytest.raises(reshelve.Refused):
        reshelve.Job(tmp_path, stages=[{"type": "pii", option: ["NoSuchName"]}])


def test_rename_duplicates_pattern(tmp_path):
    share = write_files(
        tmp_path / "share", {f"{n}/{name}": n for n in "12" for name in ("a.txt", "b.txt")}
    )
    stages = [
        {"type": "override_path", "pattern": "'/'"},
        {"type": "rename_duplicates", "when": "'#{name}' == 'a.txt'"},
        {"type": "rename_duplicates", "pattern": "'#{stem}_#{counter}#{suffix}'"},
    ]
    frame = reshelve.Job(share, stages=stages).run().documents.filter(kind="file")
    assert set(frame["name"]) == {"a.txt", "a (1).txt", "b.txt", "b_1.txt"}


@pytest.mark.parametrize("url_prefix", ["sqlite:///", "jdbc:sqlite:"])
def test_sql_stage_and_query_source(url_prefix, tmp_path):
    with closing(sqlite3.connect(tmp_path / "meta.db")) as connection, connection:
        connection.execute("CREATE TABLE docs (ref TEXT, title TEXT, body BLOB)")
        connection.execute("INSERT INTO docs VALUES ('a.txt', 'Lease', x'616263')")
    url = f"{url_prefix}{tmp_path / 'meta.db'}"
    source = {"type": "table", "url": url, "query": "SELECT ref, body FROM docs", "id_field": "ref"}
    stage = {"type": "sql", "url": url}
    keyed = {"key": "name", "key_column": "ref", "table": "keyed", "multiple": True}
    stages = [
        stage | {"query": "SELECT title FROM docs WHERE ref = '#{rd.filename}'"},
        stage | {"query": "SELECT ref, title FROM docs", **keyed},
    ]
    (row,) = reshelve.Job(source, stages=stages).run().documents.filter(kind="file").to_dicts()
    assert_contains(
        row, {"name": "a.txt", "size": 3, "docs.title": "Lease", "keyed.title": ["Lease"]}
    )
