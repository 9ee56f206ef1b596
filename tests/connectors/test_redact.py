"""End-to-end tests of the redact output. Each format's editor is tested in `redaction`."""

import json
import shutil
import zipfile

import polars as pl
import pytest

import reshelve
import reshelve.redaction.terms
from fixtures.http_server import build_term_list
from fixtures.support import (
    BFS,
    SKIP_DUPLICATES,
    SUFFIX,
    TINY_LIMITS,
    build_assign_stage,
    build_sidecar_xml,
    build_zip_bytes,
    get_column_by_path,
    hash_bytes,
    read_file_tree,
    run_cli,
)
from reshelve.pii.terms import DESCRIPTIONS
from reshelve.redaction.term_lists import serialize_terms
from reshelve.redaction.terms import Term
from reshelve_connectors.redact import term_propagation

REDACT = {"type": "redact"}
NAME = "Ines Okoye"


def build_terms_stage(term_lists, default=None):
    """Return a stage that sets `redaction` from `term_lists`, by source path, or to `default`."""

    def to_json(terms_or_json):
        return (
            terms_or_json
            if isinstance(terms_or_json, str | None)
            else json.dumps(build_term_list(*terms_or_json))
        )

    texts = {path: to_json(terms_or_json) for path, terms_or_json in term_lists.items()}
    by_path = pl.col("source_path").replace_strict(
        texts, default=to_json(default), return_dtype=pl.String
    )
    return build_assign_stage(redaction=by_path)


def read_all_output(share):
    names = "\n".join(path.as_posix() for path in share.out.rglob("*"))
    return (names + b"".join(read_file_tree(share.out).values()).decode(errors="replace")).lower()


def test_only_explicit_empty_list_delivers_document_unchanged(share):
    term_lists = {
        "empty.bin": [],
        "terms.txt": [NAME],
        "absent.txt": [NAME],
        "old.rtf": [NAME],
        "blank.txt": "",
        "cut.txt": '{"terms": [',
        "other.txt": "{}",
        "spaces.txt": [" "],
    }
    share.put({name: f"{name}: {NAME}" for name in [*term_lists, "none.txt"]})
    share.put({"old.rtf": r"{\rtf1 Ines}", "absent.txt": "nobody", "empty.bin": b"\0\1\2"})
    plan = share.run(build_terms_stage(term_lists), output=REDACT, dry_run=True)
    run = share.run(build_terms_stage(term_lists), output=REDACT)
    assert share.delivered() == {
        "empty.bin": b"\0\1\2",
        "terms.txt": b"terms.txt: ***",
        "absent.txt": b"nobody",
    }
    assert get_column_by_path(plan, "reason") == get_column_by_path(run, "reason")
    reasons = {path: reason for path, reason in get_column_by_path(run, "reason").items() if reason}
    assert reasons == {
        "old.rtf": "the format (application/rtf) cannot be redacted; convert the document to PDF",
        "blank.txt": 'the document has no term list in "redaction"',
        "none.txt": 'the document has no term list in "redaction"',
        "cut.txt": "the term list is not valid JSON",
        "other.txt": 'the term list has no "terms" array',
        "spaces.txt": "the term list contains only blank terms",
    }
    log = reshelve.History(share.history).query("redactions").select("target", "code", "places")
    assert log.rows() == [
        ("absent.txt", None, 0),
        ("empty.bin", None, 0),
        ("terms.txt", "PERSON", 1),
    ]


def test_term_flags_accept_booleans_and_strings(share):
    terms = [
        {"target_text": "Ann", "case_sensitive": "true", "wholeword": True},
        {"target_text": 4021, "case_sensitive": False, "wholeword": "False"},
    ]
    share.put({"a.txt": "Ann ann Annual 140217"})
    share.run(build_terms_stage({}, json.dumps({"terms": terms})), output=REDACT)
    assert share.delivered() == {"a.txt": b"*** ann Annual 1***7"}


def test_job_without_terms_field_is_refused(share):
    with pytest.raises(reshelve.Refused, match='no field "redaction"'):
        share.job(output=REDACT)


def test_terms_are_redacted_from_names_directories_sidecars_and_versions(share):
    share.put(
        {
            f"{NAME}/2019/CV_InesOkoye.txt": "now",
            f"{NAME}/2019/CV_InesOkoye.txt.v1": f"by {NAME}, Lagos",
            f"{NAME}/2019/CV_InesOkoye.txt{SUFFIX}": build_sidecar_xml(
                cm_title=f"On {NAME}", cm_author="Lagos"
            ),
            f"{NAME}/other.txt": "plain",
            f"{NAME}{SUFFIX}": build_sidecar_xml(cm_description=f"Files of {NAME} in Lagos"),
            "Tom Abara/a.txt": "Tom Abara",
            "Okoye, Ines": None,
        }
    )
    term_lists = {
        f"{NAME}/2019/CV_InesOkoye.txt.v1": [NAME, "Lagos"],
        "Tom Abara/a.txt": ["Tom Abara"],
    }
    mappings = [
        {"source": "source_path", "target": "ex:from"},
        {"source": "redaction", "target": "ex:terms"},
        {"source": "content", "target": "ex:text"},
    ]
    stages = ({"type": "extract_text"}, build_terms_stage(term_lists, []))
    output = {**REDACT, "include_unmapped": True}
    assert share.run(*stages, source=BFS, output=output, mappings=mappings, sizes=TINY_LIMITS).ok
    assert share.delivered() == {
        "███/2019/CV_███.txt": b"now",
        "███/2019/CV_███.txt.v1": b"by ***, ***",
        "███/other.txt": b"plain",
        "███ (2)/a.txt": b"***",
    }
    assert share.sidecar("███/2019/CV_███.txt")["cm:title"] == "On ███"
    assert share.sidecar("███")["cm:description"] == "Files of ███ in ███"
    output_text = read_all_output(share)
    assert not [word for word in ("ines", "okoye", "lagos", "abara") if word in output_text]
    term_lists["Abe Cole/a.txt"] = ["Abe Cole"]
    later_run = share.put({"Abe Cole/a.txt": "x"}).run(
        build_terms_stage(term_lists, []), source=BFS, output=output
    )
    targets = get_column_by_path(later_run, "target")
    assert (targets["Tom Abara/a.txt"], targets["Abe Cole/a.txt"]) == (
        "███ (2)/a.txt",
        "███ (3)/a.txt",
    )


def test_numbers_and_dates_matching_terms_are_removed_from_sidecars(share):
    share.put({"a.txt": "x"})
    mappings = [
        {"expression": "77889933", "target": "ex:account", "type": "integer"},
        {"expression": "'1982-05-12'", "target": "ex:born", "type": "date"},
        {"expression": "7", "target": "ex:grade", "type": "integer"},
    ]
    share.run(build_terms_stage({}, ["77889933", "12/05/1982"]), output=REDACT, mappings=mappings)
    assert [key for key in share.sidecar("a.txt") if key.startswith("ex:")] == ["ex:grade"]


@pytest.mark.parametrize("skip_stages", [[], [SKIP_DUPLICATES]])
def test_terms_propagate_to_containers_and_duplicates(share, skip_stages):
    text = f"Dear {NAME}"
    inner = build_zip_bytes({"a.txt": text})
    share.put({"out.zip": build_zip_bytes({"in.zip": inner, "b.txt": "Lagos"}), "copy.txt": text})
    term_lists = {"out.zip/in.zip/a.txt": [NAME], "out.zip": ["Lagos"]}
    assert share.run(
        {"type": "subfiles"}, build_terms_stage(term_lists, []), *skip_stages, output=REDACT
    ).ok
    assert share.delivered()["copy.txt"] == b"Dear ***"
    assert share.delivered()["out.zip_files/b.txt"] == b"***"
    with (
        zipfile.ZipFile(share.out / "out.zip") as outer,
        zipfile.ZipFile(outer.open("in.zip")) as z,
    ):
        assert (z.read("a.txt"), outer.read("b.txt")) == (b"Dear ***", b"***")


@pytest.mark.parametrize("options", [{}, {"zip": True, "batch_size": 5}, {"consumed": True}])
def test_delta_run_and_verify_use_source_and_copy_hashes(share, options):
    output = REDACT | options
    share.put({"a.txt": f"{NAME} of Lagos", "b.txt": NAME})
    first_run = share.run({"type": "hash"}, build_terms_stage({}, [NAME]), output=output)
    assert get_column_by_path(first_run, "content_hash")["b.txt"] == hash_bytes(NAME.encode())
    rerun = share.run({"type": "hash"}, build_terms_stage({}, [NAME]), output=output)
    assert set(get_column_by_path(rerun).values()) == {"unchanged"}
    assert get_column_by_path(rerun, "content_hash") == get_column_by_path(
        first_run, "content_hash"
    )
    extended_run = share.run(
        {"type": "hash"}, build_terms_stage({"a.txt": [NAME, "Lagos"]}, [NAME]), output=output
    )
    assert get_column_by_path(extended_run) == {"a.txt": "written", "b.txt": "unchanged"}
    assert share.verify(source=True).problems.rows() == []


def test_regenerated_copy_equals_verified_copy(share):
    share.put({"a.zip": build_zip_bytes({"a.txt": NAME})}).run(
        build_terms_stage({}, [NAME]), output=REDACT
    )
    first_delivery = share.delivered()
    shutil.rmtree(share.out)
    assert share.run(build_terms_stage({}, [NAME]), output=REDACT).ok
    assert share.delivered() == first_delivery


def test_earlier_copy_containing_new_term_causes_warning(share):
    share.put({f"{NAME}.txt": "x", "b.rtf": r"{\rtf1 Ines}"}).run(
        build_terms_stage({}, []), output=REDACT
    )
    run = share.run(build_terms_stage({}, [NAME]), output=REDACT)
    assert [w for w in run.warnings if w.startswith("earlier copies")] == [
        "earlier copies that may contain now blocked content, and are still in the output: 2; "
        "`reshelve query changes` lists them, and --prune deletes them"
    ]
    share.run(build_terms_stage({}, [NAME]), output=REDACT, prune=True)
    assert set(share.delivered()) == {"███.txt"}


def test_console_output_masks_terms(share):
    share.put({f"{NAME}.rtf": r"{\rtf1 x}"})
    job = share.job_file(f'[[stage]]\ntype = "redaction_terms"\ncodes = []\nterms = ["{NAME}"]')
    job.write_text(job.read_text().replace('"bfs"', '"redact"'))
    result = run_cli("run", job, "--history", share.history)
    assert (result.status, "•••.rtf" in result.out, "Okoye" in result.out + result.err) == (
        1,
        True,
        False,
    )


def test_directory_stays_redacted_after_term_source_is_deleted(share):
    a, b = f"{NAME}/a.txt", f"{NAME}/b.txt"
    share.put({a: NAME, b: "plain"}).run(build_terms_stage({a: [NAME]}, []), output=REDACT)
    assert (
        get_column_by_path(share.run(build_terms_stage({b: []}), output=REDACT), "target")[b]
        == "███/b.txt"
    )
    corrected = share.run(build_terms_stage({}, []), output=REDACT, dry_run=True)
    assert get_column_by_path(corrected, "target")[b] == b
    (share.source / a).unlink()
    for _ in range(2):
        assert (
            get_column_by_path(share.run(build_terms_stage({}, []), output=REDACT), "target")[b]
            == "███/b.txt"
        )
    assert "okoye" not in read_all_output(share)


def test_container_list_is_not_stored_again_per_member(share, monkeypatch):
    people = [f"Person {n:03}" for n in range(20)]
    share.put({"a.zip": build_zip_bytes({f"{n}.txt": person for n, person in enumerate(people)})})
    term_lists = {
        "a.zip": people,
        **{f"a.zip/{n}.txt": [person] for n, person in enumerate(people)},
    }
    sizes, store = [], term_propagation.store_terms
    monkeypatch.setattr(
        term_propagation, "store_terms", lambda t, c: sizes.append(len(t := [*t])) or store(t, c)
    )
    assert share.run({"type": "subfiles"}, build_terms_stage(term_lists), output=REDACT).ok
    assert share.delivered()["a.zip_files/7.txt"] == b"***"
    assert sum(sizes) < 5 * len(people)


def build_custom_terms_stage(*terms, **options):
    return {"type": "redaction_terms", "codes": "EMAIL,PHONE", "terms": list(terms), **options}


def test_custom_terms_are_stored_and_compiled_once(share, monkeypatch):
    compiled, compile_ = [], reshelve.redaction.terms.AhoCorasick
    monkeypatch.setattr(
        reshelve.redaction.terms, "AhoCorasick", lambda t: compiled.append(len(t)) or compile_(t)
    )
    share.put({f"Falcon7x/{n}.txt": f"p{n}@example.org on Falcon{n}x" for n in range(30)})
    share.put({"Falcon7x/0.txt.v1": "old@example.org on Falcon999x"})
    stage = build_custom_terms_stage(*(f"Falcon{n}x" for n in range(1000)))
    assert share.run(stage, source=BFS, output=REDACT, workers=1).ok
    assert share.delivered() == {
        f"███/{name}": b"*** on ***" for name in ["0.txt.v1", *(f"{n}.txt" for n in range(30))]
    }
    sizes = sorted(path.stat().st_size for path in share.history.glob("text/*/*.txt"))
    assert 100_000 < sizes[-1] < 160_000
    assert sum(sizes[:-1]) < 31 * 400
    assert [count for count in compiled if count > 10] == [1000]


@pytest.mark.parametrize("text", ["", "Ring 212-555-0187 or a@example.org of E20000 and E30000"])
def test_expression_and_sidecar_get_complete_list_in_order(share, text):
    (patterns := share.folder / "staff.properties").write_text(r"Staff=E\d{5}")
    stage = build_custom_terms_stage("Zoë", "E30000", "E10000", "--", patterns=patterns)
    mappings = [
        {"source": "redaction", "target": "ex:terms"},
        {"expression": "'(' + '#{redaction}' + ')'", "target": "ex:read"},
    ]
    assert share.put({"a.txt": text}).run(stage, mappings=mappings).ok
    terms = [Term(term, "CUSTOM") for term in stage["terms"]]
    if text:
        terms += Term("E20000", "CUSTOM"), Term("a@example.org", "EMAIL")
        terms.append(Term("212-555-0187", "PHONE"))
    expected_json, entries = serialize_terms(terms, DESCRIPTIONS), share.sidecar("a.txt")
    assert (entries["ex:terms"], entries["ex:read"]) == (expected_json, f"({expected_json})")


def test_copies_of_list_with_custom_terms_are_not_delivered(share):
    mappings = [
        {"source": "redaction", "target": "ex:terms"},
        {"expression": "'#{redaction}' + ''", "target": "ex:copy"},
        {"source": "name", "target": "ex:name"},
    ]
    share.put({"Falcon.txt": "Falcon, a@example.org"})
    assert share.run(build_custom_terms_stage("Falcon"), mappings=mappings, output=REDACT).ok
    entries = share.sidecar("███.txt")
    assert entries["ex:name"] == "███.txt"
    assert not {"ex:terms", "ex:copy"} & set(entries)
    assert "falcon" not in read_all_output(share)


def test_custom_terms_that_cannot_match_are_refused(share):
    with pytest.raises(reshelve.Refused, match="only dots, dashes and spaces"):
        share.job(build_custom_terms_stage("--", "..."), output=REDACT)
