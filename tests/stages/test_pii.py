import io
import json
import socket
import zipfile

import polars as pl
import pytest

import reshelve
from fixtures.support import (
    SUFFIX,
    TINY_LIMITS,
    build_email,
    build_html_with_image,
    build_sidecar_xml,
    build_zip_bytes,
    get_column_by_path,
    read_file_tree,
    render_text_image,
    require_program,
    run_cli,
    skip_missing,
)
from reshelve.pii.detectors import names, user_patterns
from reshelve_stages import Pii, RedactionTerms

CARD, SSN = "4111 1111 1111 1111", "536-22-8174"
SKIP = {"type": "pii", "action": "skip"}
ENCRYPTED_PDF = (
    b"%PDF-1.4\n1 0 obj<</Filter/Standard/V 1/R 2/O(a)/U(b)/P -4>>endobj trailer<</Encrypt 1 0 R>>"
)


def read_history_bytes(share):
    parts = [pl.read_parquet(path).write_json() for path in share.history.rglob("*.parquet")]
    return "".join(parts).encode() + b"".join(read_file_tree(share.history).values())


def test_counts_are_stored_without_values_and_unread_files_are_unchecked(share):
    run = share.put(
        {
            "two.txt": f"Ring 212-555-0187 or (212) 555-0188. Card {CARD}.",
            "wide.txt": f"SSN {SSN}".encode("utf-16"),
            "far.txt": "word " * 699_999 + "pat@example.org " + "word " * 9,
            "link.txt": "See https://example.org/news of 12/05/2019.",
            "empty.txt": "",
            "scan.png": render_text_image(SSN),
            "pictured.html": build_html_with_image(SSN),
            "locked.pdf": ENCRYPTED_PDF,
            "partly.zip": build_zip_bytes({"a.txt": CARD, "b.png": render_text_image("x")}),
        }
    ).run({"type": "pii"})
    results = run.documents.filter(kind="file").select("name", "hasPii", "piiStatus", "pii")
    assert {name: rest for name, *rest in results.rows()} == {
        "two.txt": [True, "found", '{"CreditCard": 1, "PhoneNumber": 2}'],
        "wide.txt": [True, "found", '{"UsSsn": 1}'],
        "far.txt": [True, "found", '{"EmailAddress": 1}'],
        "link.txt": [False, "clean", '{"Link": 1}'],
        "empty.txt": [False, "clean", "{}"],
        **{name: [None, "unchecked", None] for name in ("scan.png", "pictured.html", "locked.pdf")},
        "partly.zip": [True, "unchecked", '{"CreditCard": 1}'],
    }
    assert get_column_by_path(run, "piiReason")["pictured.html"] == "embedded images were not read"
    assert run.count("failed") == 0
    history_bytes = read_history_bytes(share)
    assert not any(
        value.encode() in history_bytes for value in (CARD, SSN, "555-0187", "pat@example")
    )


@pytest.mark.parametrize(
    "preceding_stages",
    [
        [],
        [
            {"type": "subfiles"},
            {"type": "trivial", "extensions": "log", "action": "skip"},
            {"type": "extract_text"},
        ],
    ],
)
def test_pii_in_subfile_blocks_container(share, preceding_stages):
    message = build_email("Hello", [("in.zip", build_zip_bytes({"a.log": SSN}))]).replace(
        b"@example.org", b""
    )
    share.put(
        {
            "mail.eml": message,
            "named.zip": build_zip_bytes({f"{CARD}.txt": "plain"}),
            "locked.zip": build_zip_bytes({"b.pdf": ENCRYPTED_PDF}),
            "plain.zip": build_zip_bytes({"c.txt": "plain"}),
            "own.txt": SSN,
        }
    )
    run = share.run(*preceding_stages, SKIP, sizes=TINY_LIMITS)
    assert set(share.delivered()) == {
        "plain.zip",
        *(["plain.zip_files/c.txt"] if preceding_stages else []),
    }
    reasons = get_column_by_path(run, "reason")
    assert reasons["mail.eml"] == reasons["own.txt"] == "the document contains personal data: UsSsn"
    assert reasons["locked.zip"].startswith("the document could not be checked for personal data")


def test_markup_headers_comments_and_directory_names_are_scanned(share):
    with zipfile.ZipFile(
        commented_zip := io.BytesIO(build_zip_bytes({"a.txt": "plain"})), "a"
    ) as archive:
        archive.comment = SSN.encode()
    files = {
        "element.xml": '<?xml version="1.0"?><p><ssn>536228174</ssn></p>',
        "attribute.xml": '<?xml version="1.0"?><p dob="1980-04-03"/>',
        "script.html": "<html><script>send('pat@example.org')</script><p>Hi</p></html>",
        "reply.eml": b"Reply-To: kim@example.net\n"
        + build_email("Hi").replace(b"@example.org", b""),
        "comment.zip": commented_zip.getvalue(),
        "folder.zip": build_zip_bytes({"a.txt": "plain", f"{SSN}/": ""}),
    }
    run = share.put({**files, SSN: None, "Plain": None}).run(SKIP)
    assert get_column_by_path(run, "piiStatus") == dict.fromkeys(files, "found")
    assert [path.name for path in share.out.iterdir() if path.is_dir()] == ["Plain"]


def test_earlier_delivery_of_blocked_document_warns(share):
    share.put({"a.txt": SSN}).run()
    assert any(warning.startswith("earlier copies") for warning in share.run(SKIP).warnings)


def test_finding_in_one_version_blocks_series(share):
    share.put({"a.txt": "now clean", "a.txt.v1": SSN, "b.txt": "clean", "b.txt.v1": "too"})
    run = share.run(SKIP, source={"type": "bfs"})
    assert set(share.delivered()) == {"b.txt", "b.txt.v1"}
    assert get_column_by_path(run, "reason")["a.txt"].startswith(
        "it goes with a.txt.v1: the document contains personal"
    )


def test_names_paths_and_fields_are_scanned_with_field_name_as_context(share):
    share.put(
        {
            f"refund_{CARD.replace(' ', '')}.txt": "x",
            f"{SSN}/b.txt": "x",
            "c.txt": "x",
            "c.txt" + SUFFIX: build_sidecar_xml(
                {"hr:dateOfBirth": "1980-01-02", "hr:hired": "2010-01-02"}
            ),
            "d.txt": CARD,
        }
    )

    def find_kinds(check):
        run = share.tag({"type": "pii", "check": check}, source={"type": "bfs"})
        return {name: kinds for name, kinds in run.documents["name", "piiKinds"].rows() if kinds}

    assert find_kinds("ALL_PROPS") == {
        "refund_4111111111111111.txt": ["CreditCard"],
        "b.txt": ["UsSsn"],
        "c.txt": ["BirthDate"],
    }
    assert find_kinds("hr:hired, rd.path") == {"b.txt": ["UsSsn"]}


def test_split_fields_include_custom_patterns(share):
    (share.folder / "own.properties").write_text(
        "Staff Number = \\bE\\d{5}\\b\nPhoneNumber=x\\\\d{4}\n"
    )
    share.put({"a.txt": "é E12345, E54321, Eddddd; 212-555-0187 or x1234"})
    run = share.run({"type": "pii", "split": True, "patterns": share.folder / "own.properties"})
    assert "pii" not in run.documents
    row = run.documents.row(by_predicate=pl.col("kind") == "file", named=True)
    counts = {name: value for name, value in row.items() if name.startswith("pii.") and value}
    assert counts == {"pii.phonenumber": 2, "pii.staffnumber": 2}


@pytest.mark.parametrize(
    ("line", "regex"),
    [
        (r"Id=\d{3}\.\d", r"\d{3}\.\d"),
        (r"Id = \\d{3}\\.\\d  ", r"\d{3}\.\d"),
        (r"Id: (?<!\d)\u00e9\t(?:a\:b)", r"(?<!\d)\u00e9\t(?:a:b)"),
        (r"Id=CORP\\\\\\w+", r"CORP\\\w+"),
        ("# \\user's\nId=\\d+|\\\n   x\n", r"\d+|x"),
    ],
)
def test_pattern_file_backslashes_are_unescaped(tmp_path, line, regex):
    (tmp_path / "p").write_text(line, "utf-8-sig")
    assert user_patterns.read_patterns(tmp_path / "p") == {"Id": regex}


def test_every_pattern_error_is_reported(tmp_path):
    (tmp_path / "p").write_text('A=(\nB=\\d\\\\d\n\nC=x\nc=y\nD\nE="e+"\n')
    with pytest.raises(reshelve.Refused) as exception_info:
        Pii(patterns=tmp_path / "p")
    lines = [error.message.partition(": line ")[2][0] for error in exception_info.value.errors]
    assert lines == ["1", "2", "5", "6", "7"]


def test_pattern_timeout_leaves_document_unchecked(share):
    (share.folder / "p").write_text(r"Slow=(?<!x)(a|aa)+\1b")
    run = share.put({"a.txt": "a" * 60 + " b", "b.txt": "fine"}).tag(
        {"type": "pii", "kinds": [], "patterns": share.folder / "p"}
    )
    assert get_column_by_path(run, "piiStatus") == {"a.txt": "unchecked", "b.txt": "clean"}


@pytest.mark.parametrize(
    ("stage", "options", "expected_message"),
    [
        (Pii, {"kinds": ["PhoneNumbr"]}, 'did you mean "PhoneNumber"'),
        (Pii, {"countries": "zz"}, "choose from au, ca"),
        (Pii, {"kinds": ["Link"]}, "no selected kind can set hasPii"),
        (Pii, {"names": True, "model": "de_core_news_lg"}, "spacy download de_core_news_lg"),
        (RedactionTerms, {"model": "de_core_news_lg"}, "spacy download de_core_news_lg"),
        (RedactionTerms, {"codes": "EMALE"}, 'did you mean "EMAIL"'),
        (RedactionTerms, {"codes": []}, "every term list would be empty"),
        (RedactionTerms, {"codes": [], "terms": "absent.txt"}, "absent.txt: cannot read the file"),
    ],
)
def test_invalid_options_are_refused(stage, options, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message):
        stage(**options)


def test_ocr_enables_scanning_of_images_in_containers(share):
    require_program("tesseract")
    share.put(
        {
            "a.zip": build_zip_bytes({"a.png": render_text_image(f"SSN {SSN}")}),
            "b.html": build_html_with_image("Hello"),
        }
    )
    run = share.tag({"type": "subfiles"}, {"type": "ocr"}, {"type": "pii"})
    statuses = get_column_by_path(run, "piiStatus", None)
    assert (statuses["a.zip"], statuses["a.zip/a.png"], statuses["b.html"]) == (
        "found",
        "found",
        "clean",
    )


def test_later_field_scan_preserves_unchecked_status(share):
    run = share.put({"a.pdf": ENCRYPTED_PDF}).tag({"type": "pii"}, {"type": "pii", "check": "name"})
    assert run.documents.filter(kind="file")["hasPii", "piiStatus"].row(0) == (None, "unchecked")


class OverwriteFileStage(reshelve.stage.WholeSetStage):
    path: str

    def decide(self, documents, context):
        if documents.height:
            with open(self.path, "w") as file:
                file.write(SSN)
        return documents.select([reshelve.stage.ROW])


def test_file_modified_after_scan_is_not_delivered(share):
    run = share.put({"a.txt": "clean words"}).run(
        SKIP, OverwriteFileStage(path=str(share.source / "a.txt"))
    )
    assert get_column_by_path(run) == {"a.txt": "failed"}
    assert not share.delivered()


def test_cli_output_masks_pii_in_names(share):
    share.put({f"{CARD}.txt": "x"})
    for action in ("fail", "fail_job"):
        result = run_cli(
            "run",
            share.job_file(f'[[stage]]\ntype = "pii"\naction = "{action}"'),
            "--history",
            share.history,
        )
        assert "•" * len(CARD) + ".txt" in result.out + result.err
        assert "4111" not in result.out + result.err


def test_pii_scan_uses_no_network_and_counts_unchecked_documents(share, monkeypatch):
    share.put({"a.txt": "pat@example.org", "b.pdf": ENCRYPTED_PDF})
    result = run_cli("scan", share.source, "--pii", "--history", share.history)
    assert "in 1 file;" in result.out
    assert "not checked for personal data: 1" in result.out
    for method_name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, method_name, None)
    monkeypatch.setattr(socket, "getaddrinfo", None)
    frame = reshelve.scan(share.put({"kim@example.org": "x"}).source, history=share.history)
    assert get_column_by_path(frame.pipe(Pii(check="name")), "hasPii")["kim@example.org"]


def test_custom_terms_are_not_written_to_working_directory(share, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(working_directory := tmp_path_factory.mktemp("here"))
    share.put({"a.txt": "x"}).tag({"type": "redaction_terms", "codes": "ID", "terms": ["Falcon"]})
    assert not list(working_directory.iterdir())


def read_sidecar_terms(share, target):
    terms = json.loads(share.sidecar(target)["terms"])["terms"]
    return {(term["code"], term["target_text"]) for term in terms}


def test_terms_come_from_text_names_and_options_and_are_written_only_if_mapped(share):
    (share.folder / "terms.txt").write_text('Falcon\r\n"Ode, Pat"\r\n', "utf-16")
    share.put(
        {f"{SSN}.txt": f"{CARD}, {CARD}; a@example.org", "b.txt": "none", "c.pdf": ENCRYPTED_PDF}
    )
    stage = {"type": "redaction_terms", "codes": "ACCOUNT, ID"}
    share.run(stage)
    assert CARD.encode() not in b"".join(
        data for n, data in read_file_tree(share.out).items() if SUFFIX in n
    )
    mappings = [{"source": "redaction", "target": "terms"}]
    run = share.run(stage, mappings=mappings)
    assert read_sidecar_terms(share, f"{SSN}.txt") == {("ACCOUNT", CARD), ("ID", SSN)}
    assert read_sidecar_terms(share, "b.txt") == set()
    assert "terms" not in share.sidecar("c.pdf")
    assert get_column_by_path(run, "redactionReason")["c.pdf"]
    share.run({**stage, "terms": share.folder / "terms.txt"}, mappings=mappings)
    assert read_sidecar_terms(share, "b.txt") == {("CUSTOM", "Falcon"), ("CUSTOM", "Ode, Pat")}


def test_sample_paragraph_yields_expected_term_codes(share):
    if names.get_model_error(names.DEFAULT_MODEL):
        skip_missing(f"the model {names.DEFAULT_MODEL}")
    text = (
        "Our tenant Maria Okafor (date of birth 3 July 1979) has moved to 18 Harbour Road, Cairns, "
        "QLD 4870. She is treated for asthma, takes home $5,400 each month into account 40318827, "
        "and chairs the Lions Club of Cairns. Write to m.okafor@example.net or see "
        "http://files.example.net/okafor. In June she walked around Lake Eacham."
    )
    mappings = [{"source": "redaction", "target": "terms"}]
    share.put({"a.txt": text}).run(
        {"type": "redaction_terms", "check": "BINARY"}, mappings=mappings
    )
    assert read_sidecar_terms(share, "a.txt") == {
        ("PERSON", "Maria Okafor"),
        ("DOB", "3 July 1979"),
        ("ADDRESS", "18 Harbour Road, Cairns, QLD 4870"),
        ("HEALTH", "asthma"),
        ("FINANCE", "$5,400"),
        ("ACCOUNT", "40318827"),
        ("GROUP", "Lions Club of Cairns"),
        ("EMAIL", "m.okafor@example.net"),
        ("LINK", "http://files.example.net/okafor"),
        ("LOCATION", "Lake Eacham"),
    }
