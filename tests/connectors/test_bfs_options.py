"""Tests the BFS output's profiles and sidecar options."""

import polars as pl
import pytest

import reshelve
from fixtures.support import (
    PMONKS,
    SKIP_DUPLICATES,
    build_assign_stage,
    get_column_by_path,
    load_with_java,
)


@pytest.mark.parametrize(
    ("profile", "name", "target"),
    [
        ("sharepoint", "~$draft.docx", "_$draft.docx"),
        ("sharepoint", " a_vti_b ", "a_vti-b"),
        ("sharepoint", "Desktop.ini", "_Desktop.ini"),
        ("sharepoint", "COM0", "_COM0"),
        ("sharepoint", "con.txt", "con.txt"),
        ("windows", "con.tar.gz", "_con.tar.gz"),
        ("windows", "NUL.", "_NUL"),
        ("windows", ".profile", ".profile"),
        ("alfresco", "CON", "CON"),
    ],
)
def test_each_profile_applies_its_name_rules(share, profile, name, target):
    assert get_column_by_path(
        share.put({name: "x"}).run(output={"profile": profile}), "target"
    ) == {name: target}


def test_overlong_path_fails_and_shorter_duplicate_is_delivered(share):
    max_length_path, overlong_path = "d" * 200 + "/" + "a" * 189, "d" * 200 + "/" + "b" * 190
    share.put({max_length_path: "1", overlong_path: "2"}, date=(2001, 1, 1)).put({"copy": "2"})
    output = {"profile": "sharepoint", "destination": "/sites/fin/"}
    for dry_run, outcome in ((True, "planned"), (False, "written")):
        run = share.run(SKIP_DUPLICATES, output=output, dry_run=dry_run)
        assert get_column_by_path(run) == {
            max_length_path: outcome,
            overlong_path: "failed",
            "copy": outcome,
        }
        assert (
            "400 characters that SharePoint allows"
            in get_column_by_path(run, "reason")[overlong_path]
        )


def test_3sixty_profile_writes_its_keys_in_properties_format(share):
    output = {"profile": "3sixty", "format": "properties", "separator": "|"}
    mappings = [{"source": "by", "target": "cm:author"}]
    share.put({"a/b/c": "x", "a/b/c.metadata.properties": "y"})
    share.run(build_assign_stage(by=pl.lit(["é, 1", "b"])), output=output, mappings=mappings)
    (loaded,) = load_with_java([share.out / "a/b/c.metadata.properties"], "p")
    assert (
        loaded.items()
        >= {
            "type": "document",
            "folderpath": "a/b",
            "separator": "|",
            "cm:author": "é, 1|b",
        }.items()
    )
    assert (share.out / "a/b/c.metadata_properties").read_text() == "y"
    assert share.verify().ok


def test_list_value_with_comma_fails_unless_another_separator_is_set(share):
    stage = build_assign_stage(by=pl.lit(["Example, Pat", "Sample, Lee"]), title="Costs, 2009")
    mappings = [{"source": "by", "target": "ex:authors"}, {"source": "title", "target": "cm:title"}]
    reason = get_column_by_path(share.put({"a": "x"}).run(stage, mappings=mappings), "reason")["a"]
    assert "ex:authors contains a comma" in reason
    assert "pmonks" in reason
    share.run(stage, mappings=mappings, output={**PMONKS, "separator": "|"})
    expected_entries = {
        "ex:authors": "Example, Pat|Sample, Lee",
        "cm:title": "Costs, 2009",
        "separator": r"\|",
    }
    assert share.sidecar("a").items() >= expected_entries.items()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"separator": "|"}, "always splits at commas"),
        ({"format": "properties"}, "only XML"),
        ({"profile": "windows", "model": "m.xml"}, "model requires the profile"),
        ({"aspect_remove": "{oops"}, "not valid JSON"),
        ({"date_format": "yyyy-QQ"}, "date_format"),
    ],
)
def test_options_incompatible_with_profile_are_refused(share, options, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message):
        share.job(output=options)


def read_aspects(share):
    return [share.sidecar(name).get("aspects") for name in "abc"]


ASPECTS = [
    {"kind": "aspect", "target": name} for name in ("myaspect:one", "cm:titled", "other:two")
]
FIELDS = build_assign_stage(
    field1=pl.when(pl.col("name") != "c").then(pl.lit("1")),
    field2=pl.when(pl.col("name") == "a").then(pl.lit("2")).otherwise(pl.lit(" ")),
)


def test_aspect_is_removed_if_any_required_field_is_missing(share):
    rules = '{"myaspect:one":["field1","field2"],"cm:titled":["cm:title"],"other:two":["nowhere"]}'
    mappings = [*ASPECTS, {"source": "field1", "target": "cm:title"}]
    run = share.put(dict.fromkeys("abc", "x")).run(
        FIELDS, mappings=mappings, output={"aspect_remove": rules}
    )
    assert read_aspects(share) == ["myaspect:one,cm:titled", "cm:titled", None]
    assert 'no field "nowhere"' in run.warnings[0]


def test_aspects_without_fields_are_kept_by_default(share):
    mappings = [
        *ASPECTS,
        {"source": "field1", "target": "cm:title"},
        {"source": "field2", "target": "myaspect:n"},
    ]
    share.put(dict.fromkeys("abc", "x")).run(FIELDS, mappings=mappings)
    assert read_aspects(share) == ["myaspect:one,cm:titled,other:two"] * 3
    share.run(FIELDS, mappings=mappings, output={"include_aspects_without_fields": False})
    assert read_aspects(share) == ["myaspect:one,cm:titled", "cm:titled", None]


def test_aspect_is_written_only_for_documents_matching_its_mapping(share):
    mappings = [
        {"kind": "aspect", "target": "cm:titled", "when": "'#{name}' == 'b'"},
        {"source": "name", "target": "cm:title"},
    ]
    share.put({"a": "x", "b": "x", "c/d": "x"})
    share.run(mappings=mappings, output={"include_aspects_without_fields": False})
    assert read_aspects(share) == [None, "cm:titled", None]


@pytest.mark.parametrize("profile", ["3sixty", "pmonks"])
@pytest.mark.parametrize("separator", ["|~|", "$$", "**", ";|,", "[SEP]", "]", "\\"])
def test_separator_round_trips(share, profile, separator):
    mappings = [{"source": "to", "target": "cm:addressees"}]
    output = {"profile": profile, "separator": separator}
    share.put({"a": "x"}).run(
        build_assign_stage(to=pl.lit(["ab", "cd"])), mappings=mappings, output=output
    )
    round_trip_run = share.tag(source={"type": "bfs", "path": share.out, "multi_valued": True})
    assert get_column_by_path(round_trip_run, "cm:addressees") == {"a": ["ab", "cd"]}


def test_scalar_containing_separator_fails_and_ambiguous_value_warns(share):
    mappings = [
        {"source": "name", "target": "cm:addressees"},
        {"source": "at", "target": "cm:from"},
    ]
    run = share.put({"Example, Pat": "x", "b": "y"}).run(
        build_assign_stage(at="2020-01-02T03:04"), mappings=mappings
    )
    assert "is multi-valued" in get_column_by_path(run, "reason")["Example, Pat"]
    assert "an ambiguous value: 1, such as b: cm:from" in run.warnings[0]


def test_date_and_datetime_formats_are_applied(share):
    mappings = [
        {"source": "modified", "target": "ex:day", "type": "date"},
        {"source": "modified", "target": "ex:times", "type": "datetime", "multiple": True},
    ]
    share.put({"a": "x"}, date=(2020, 1, 2, 3)).run(mappings=mappings)
    formats = {"date_format": "yyyy-MM-dd", "datetime_format": "dd/MM/yyyy HH:mm"}
    (warning,) = share.run(mappings=mappings, output=formats).warnings
    assert "datetime_format is not ISO 8601" in warning
    assert [share.sidecar("a")[key] for key in ("ex:day", "ex:times", "cm:modified")] == [
        "2020-01-02",
        "02/01/2020 03:00",
        "2020-01-02T03:00:00.000Z",
    ]
