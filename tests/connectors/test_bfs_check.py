import os
from pathlib import Path

import pytest

import reshelve
from fixtures.support import (
    BFS,
    SUFFIX,
    XML_HEADER,
    build_sidecar_xml,
    get_column_by_path,
    require_public_data,
    run_cli,
    stat_tree,
)

MODEL = Path(__file__).with_name("invoices.xml")
SIDECAR_A = "a" + SUFFIX


def find_problems(share, **options):
    return (
        reshelve.check(share.source, **options).problems.select("path", "effect", "problem").rows()
    )


@pytest.mark.parametrize(
    ("files", "path", "alfresco_effect", "pmonks_effect", "expected_message"),
    [
        ({".profile": ""}, ".profile", "drop", "drop", "starts with a dot"),
        ({"d.v2/a": ""}, "d.v2", "drop", "drop", "ends with a version suffix"),
        ({f"d{SUFFIX}/a": ""}, "d" + SUFFIX, "drop", "drop", "ends with a sidecar suffix"),
        ({"plan.v2": ""}, "plan.v2", "drop", None, "no unsuffixed file"),
        (
            {"plan.v2": "", "plan.v2" + SUFFIX: build_sidecar_xml()},
            "plan.v2",
            "drop",
            "drop",
            "ends with a version suffix",
        ),
        ({"a": "", "A": ""}, "a", "drop", "drop", "collides with A"),
        ({"a": "", "A/b": ""}, "a", "drop", "drop", "collides with A"),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_name="B"), "b": ""},
            "b",
            "drop",
            "drop",
            "collides with a",
        ),
        ({"a?": ""}, "a?", "drop", "drop", "contains one of"),
        ({"a.": ""}, "a.", "drop", "drop", "ends with a dot"),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_name="x/y")},
            "a",
            "drop",
            "drop",
            "cm:name contains",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_name="n" * 256)},
            "a",
            "drop",
            "drop",
            "255 characters",
        ),
        ({"n" * 232: ""}, "n" * 232, "drop", "drop", "sidecar name would be too long"),
        ({"a": "", "a.v1.1": ""}, "a.v1.1", "misread", None, "separate document"),
        ({"a": "", "a.v" + "9" * 11: ""}, "a.v" + "9" * 11, "stop", None, "too large"),
        ({SIDECAR_A: build_sidecar_xml()}, SIDECAR_A, "drop", None, "metadata-only items"),
        (
            {"a/b": "", SIDECAR_A + ".v1": build_sidecar_xml()},
            SIDECAR_A + ".v1",
            "drop",
            None,
            "directory versions",
        ),
        ({"a": "", SIDECAR_A: "<properties"}, SIDECAR_A, "stop", "drop", "truncated"),
        ({"a": "", SIDECAR_A: build_sidecar_xml(head="")}, SIDECAR_A, "stop", "drop", "DOCTYPE"),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_title="🎉")},
            SIDECAR_A,
            "stop",
            "drop",
            "U+FFFF",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_title="@").replace("@", "&#x1F600;")},
            SIDECAR_A,
            "stop",
            "drop",
            "U+FFFF",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_title="@").replace("@", "&nbsp;")},
            SIDECAR_A,
            "misread",
            "misread",
            "&nbsp;",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(head=XML_HEADER.replace("8", "16"))},
            SIDECAR_A,
            "stop",
            "drop",
            "encoding",
        ),
        (
            {"a": "", "a.metadata.properties": ""},
            "a.metadata.properties",
            "drop",
            "drop",
            ".properties",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(type="")},
            SIDECAR_A,
            "stop",
            "stop",
            '"" is not a type',
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(type="document")},
            SIDECAR_A,
            "stop",
            "stop",
            "is not a type",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(type="cm:folder")},
            SIDECAR_A,
            "stop",
            "stop",
            "for a file",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(aspects="")},
            SIDECAR_A,
            "stop",
            "stop",
            "is not an aspect",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(aspects="cm:titled, cm:content")},
            SIDECAR_A,
            "stop",
            "stop",
            "not an aspect",
        ),
        ({"a": "", SIDECAR_A: build_sidecar_xml(title="t")}, SIDECAR_A, "drop", None, "no prefix"),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_Title="t")},
            SIDECAR_A,
            "drop",
            None,
            "no property",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml({"{urn:x}a": "t"})},
            SIDECAR_A,
            "stop",
            "stop",
            "unknown prefix",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(separator=";")},
            SIDECAR_A,
            "drop",
            None,
            "split at commas",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_autoVersion="Yes")},
            SIDECAR_A,
            "misread",
            "misread",
            "read as false",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_taggable="finance")},
            SIDECAR_A,
            "stop",
            "stop",
            "node reference",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(separator="|~|", type="cm:content")},
            SIDECAR_A,
            "drop",
            "misread",
            "separator",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_hits="12.0")},
            SIDECAR_A,
            "stop",
            "stop",
            "not an integer",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_created="31/12/2020")},
            SIDECAR_A,
            "stop",
            "stop",
            "ISO 8601",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_created="2020-02-30")},
            SIDECAR_A,
            "stop",
            "stop",
            "ISO 8601",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_created="NOW")},
            SIDECAR_A,
            "stop",
            None,
            "ISO 8601",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_created="2020-01-02T03:04")},
            SIDECAR_A,
            "misread",
            "misread",
            "zone",
        ),
        (
            {"a": "", SIDECAR_A: build_sidecar_xml(cm_addressees="x, y")},
            SIDECAR_A,
            "misread",
            "misread",
            "not trimmed",
        ),
    ],
)
def test_check_reports_each_problem_only_for_affected_profiles(
    share, files, path, alfresco_effect, pmonks_effect, expected_message
):
    share.put(files)
    for profile, effect in (("alfresco", alfresco_effect), ("pmonks", pmonks_effect)):
        problems = find_problems(share, profile=profile)
        assert [problem[:2] for problem in problems] == ([(path, effect)] if effect else [])
        assert all(expected_message in problem[2] for problem in problems)


def test_check_reports_links_duplicate_keys_duplicate_labels_and_regex_separator(share):
    duplicate_key_sidecar = build_sidecar_xml(cm_title="1", cm_author="2").replace(
        "author", "title"
    )
    share.put(
        {
            "a": "",
            SIDECAR_A: duplicate_key_sidecar,
            "b": "",
            "b.v1": "",
            "b.v01": "",
            "c": "",
            "c" + SUFFIX: build_sidecar_xml(separator="|"),
        }
    )
    os.symlink("a", share.source / "link")
    paths = [path for path, *_ in find_problems(share, profile="pmonks")]
    assert paths == [SIDECAR_A, "b.v01", "b.v1", "c" + SUFFIX, "link"]


INVOICE = {"type": "ex:invoice", "ex:number": "12"}
INVALID_ENTRIES = [
    ({"type": "ex:invoce"}, "stop", "is not a type"),
    ({"type": "ex:facts"}, "stop", "is not a type"),
    ({"aspects": "ex:fact"}, "stop", "is not an aspect"),
    ({"fin:year": "1"}, "stop", 'unknown prefix "fin"'),
    ({"ex:yaer": "2020"}, "drop", 'no property "ex:yaer"'),
    ({"ex:year": "1800"}, "drop", "outside the range 1990 to 2100"),
    ({"ex:amount": "1,5"}, "stop", "not a number"),
    ({"ex:final": "1"}, "misread", "read as false"),
    ({"ex:due": "soon"}, "stop", "ISO 8601"),
    ({"ex:states": "open,Paid"}, "drop", '"Paid", which is not one of open, paid'),
    ({"ex:codes": "a,b!"}, "drop", '"b!", which must not match'),
    ({**INVOICE, "ex:number": "012"}, "drop", "does not match"),
    ({**INVOICE, "ex:number": "12345"}, "drop", "length"),
    ({"type": "ex:invoice"}, "stop", "ex:number is mandatory"),
    ({"type": "ex:signed"}, "misread", "ex:reviewer is mandatory"),
    ({"ex:remark": "fine"}, "misread", "ex:reviewer is mandatory"),
    ({"ex:number": "1"}, "misread", "belongs to ex:record"),
]
VALID_ENTRIES = [
    {
        **INVOICE,
        "ex:year": "2020",
        "ex:amount": "-1.5e3",
        "ex:final": "TRUE",
        "ex:due": "2020-01-02",
    },
    {"type": "ex:record", "ex:number": "12345", "ex:states": "open,paid", "ex:codes": "a,b"},
    {"aspects": "cm:versionable,,"},
    {"aspects": "cm:versionable,ex:facts,exif:exif", "exif:model": "x", "cm:title": "Costs, 2009"},
]


def test_check_and_output_report_the_same_model_violations(share):
    all_entries = [entries for entries, *_ in INVALID_ENTRIES] + VALID_ENTRIES
    for n, entries in enumerate(all_entries):
        share.put({f"{n:02}": "x", f"{n:02}{SUFFIX}": build_sidecar_xml(entries)})
    problems = find_problems(share, model=MODEL)
    assert [p[:2] for p in problems] == [
        (f"{n:02}{SUFFIX}", m[1]) for n, m in enumerate(INVALID_ENTRIES)
    ]
    reasons = list(
        get_column_by_path(share.run(source=BFS, output={"model": MODEL}), "reason").values()
    )
    for (_, _, expected_message), (_, _, problem), reason in zip(
        INVALID_ENTRIES, problems, reasons, strict=False
    ):
        assert expected_message in problem
        assert reason.startswith(problem)
    assert len(share.delivered()) == len(VALID_ENTRIES)
    assert reshelve.check(share.out, model=MODEL).ok


def test_dry_run_reports_unknown_target_invalid_value_and_missing_value(share):
    mappings = [
        {"source": "size", "target": "ex:yaer"},
        {"expression": "'n/a'", "target": "ex:year", "type": "integer"},
        {"kind": "type", "target": "ex:invoice"},
    ]
    run = share.put({"a": "x"}).run(mappings=mappings, output={"model": MODEL}, dry_run=True)
    for expected_message in ('did you mean "ex:year"', '"n/a"', "ex:number is mandatory"):
        assert expected_message in get_column_by_path(run, "reason")["a"]


def test_public_tree_conforms_to_its_model():
    directory = require_public_data("bfs") / "CustomModelTests"
    assert reshelve.check(directory / "import", model=directory / "model/bitContentModel.xml").ok
    assert (
        reshelve.check(directory / "import", model=MODEL).problems["effect"].to_list()
        == ["stop"] * 3
    )


@pytest.mark.parametrize("profile", ["alfresco", "pmonks", "3sixty", "sharepoint", "windows"])
def test_bfs_output_passes_check(share, profile):
    names = [
        ".a",
        "b.v2",
        "c" + SUFFIX,
        "D",
        "d",
        "e?.",
        "n" * 250,
        "🎉",
        "CON.txt",
        "nul",
        "~$x",
        " y_vti_",
    ]
    share.put({f"{name[:9]}/{name}": "x" for name in names})
    run = share.run(output={"profile": profile})
    assert run.count("failed") == (profile == "windows")
    assert reshelve.check(share.out, profile=profile).problems.rows() == []
    assert not reshelve.check(share.source, profile=profile).ok


def test_check_command_lists_problems_by_file_and_writes_nothing(share):
    share.put({"a": "", SIDECAR_A: build_sidecar_xml(ex_yaer="1", cm_hits="\x1b[2J")})
    initial_state = stat_tree(share.source)
    result = run_cli("check", share.source)
    assert (result.status, "\x1b" in result.out) == (1, False)
    assert result.out.startswith(f"{SIDECAR_A}\n  stop: cm:hits is ")
    assert "prefix ex were not checked" in result.out
    assert "without cm:created" in result.out
    assert len(run_cli("check", share.source, "--model", MODEL, "--json").json["problems"]) == 2
    assert run_cli("check", share.source, "--profile", "windows").status == 0
    assert run_cli("check", share.source / "missing").status == 2
    assert run_cli("check", share.source, "--profile", "other").status == 2
    assert (stat_tree(share.source), share.history.exists()) == (initial_state, False)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('<!DOCTYPE m [<!ENTITY e SYSTEM "secret">]><model>&e;</model>', "entity declarations"),
        (
            '<!DOCTYPE m [<!ENTITY e "x"><!ENTITY f "&e;&e;">]><model name="&f;"/>',
            "entity declarations",
        ),
        ("<model>", "not well-formed"),
        ("<beans/>", "not a content model"),
        (MODEL.read_text().replace("1990", "early"), "invalid constraint on ex:year"),
    ],
)
def test_invalid_model_is_refused(share, text, expected_message):
    (share.folder / "model.xml").write_text(text)
    with pytest.raises(reshelve.Refused, match=f"model.xml: .*{expected_message}"):
        share.job(output={"model": share.folder / "model.xml"})
