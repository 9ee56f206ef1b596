import json
import re
import tomllib

import jsonschema
import polars as pl
import pytest

import reshelve
from fixtures.support import ROOT, build_assign_stage, get_column_by_path, run_cli
from reshelve.jobfile import reference


def map_value(share, value, **options):
    """Map `value` with `options`; return the sidecar's value, or the failure reason."""
    run = share.put({"a": "x"}).run(
        build_assign_stage(Given=value), mappings=[{"source": "given", "target": "ex:v", **options}]
    )
    return share.sidecar("a").get("ex:v") if run.ok else get_column_by_path(run, "reason")["a"]


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (True, {"type": "text"}, "true"),
        ("YES", {"type": "boolean"}, "true"),
        (False, {"type": "yes/no"}, "No"),
        (" 0042 ", {"type": "integer"}, "42"),
        (12.0, {"type": "integer"}, "12"),
        ("", {"type": "integer"}, None),
        ("12345678901234567890.10", {"type": "decimal"}, "12345678901234567890.10"),
        ("2020-01-02 23:30", {"type": "date"}, "2020-01-02T00:00:00.000Z"),
        ("2020-01-02T03:04:05.678+01:00", {"type": "datetime"}, "2020-01-02T02:04:05.678Z"),
        ("02/01/2020", {"type": "datetime", "format": "dd/MM/yyyy"}, "2020-01-02T00:00:00.000Z"),
        ("01; 2;", {"type": "integer", "multiple": True, "separator": ";"}, "1,2"),
        (pl.lit(["y", "0"]), {"type": "yes_no", "multiple": True}, "Yes,No"),
        ("n/a", {"type": "integer"}, 'given (for ex:v) is "n/a", which is not an integer'),
        ("1.000", {"type": "integer"}, 'given (for ex:v) is "1.000", which is not an integer'),
        ("1,5", {"type": "decimal"}, 'given (for ex:v) is "1,5", which is not a number'),
        (
            "01/02/2024",
            {"type": "date"},
            'given (for ex:v) is "01/02/2024", which is not an ISO 8601 date',
        ),
        (
            pl.lit(["1", "x"]),
            {"type": "integer", "multiple": True},
            'given (for ex:v) is "x", which is not an integer',
        ),
    ],
)
def test_mapping_converts_value_to_type(share, value, options, expected):
    assert map_value(share, value, **options) == expected


def test_one_run_reports_all_mapping_errors_of_document(share):
    mappings = [
        {"source": "name", "target": f"ex:{kind}", "type": kind} for kind in ("integer", "boolean")
    ]
    reason = get_column_by_path(
        share.put({"a": "x"}).run(mappings=mappings, dry_run=True), "reason"
    )["a"]
    assert "not an integer" in reason
    assert "not true or false" in reason


def test_type_and_aspect_mappings_are_written_to_sidecars(share):
    mappings = [
        {"kind": "type", "source": "application/pdf", "target": "ex:report"},
        {"kind": "type", "target": "ex:other", "when": "#{size} > 1"},
        {"kind": "aspect", "source": "document", "target": "cm:titled"},
        {"kind": "aspect", "source": "application/*", "target": "ex:printed"},
    ]
    share.put({"d/a.pdf": "xx", "b": "xx", "c": "x"}).run(mappings=mappings)
    assert [
        (share.sidecar(n)["type"], share.sidecar(n).get("aspects"))
        for n in ("d/a.pdf", "b", "c", "d")
    ] == [
        ("ex:report", "cm:titled,ex:printed"),
        ("ex:other", "cm:titled"),
        ("cm:content", "cm:titled"),
        ("cm:folder", None),
    ]


def test_stage_can_read_and_modify_mapping_target(share):
    mappings = [
        {"expression": "'#{ex:code}!'", "target": "ex:loud"},
        {"expression": "toUpperCase('#{rd.filename}')", "target": "ex:code"},
        {"expression": "'2020-07-01 12:00'", "target": "ex:due", "type": "datetime"},
        {"expression": "#{isTrivial}", "target": "ex:late"},
    ]
    share.put({"a": "x"}).run(
        {"type": "lookup", "field": "ex:code", "values": "A=Alpha"},
        {"type": "override_path", "pattern": "'#{ex:loud}'"},
        {"type": "to_utc", "offset": "Europe/Berlin"},
        {"type": "trivial", "below": 9},
        mappings=mappings,
    )
    sidecar = share.sidecar("Alpha!/a")
    assert [sidecar[mapping["target"]] for mapping in mappings] == [
        "Alpha!",
        "Alpha",
        "2020-07-01T10:00:00.000Z",
        "true",
    ]


def test_time_dependent_value_causes_no_rewrite(share):
    mappings = [{"expression": "now()", "target": "ex:migrated", "type": "datetime"}]
    first, second = (share.put({} if n else {"a": "x"}).run(mappings=mappings) for n in range(2))
    assert get_column_by_path(second) == {"a": "unchanged"}
    assert second.record.layers == first.record.layers
    assert (
        get_column_by_path(second, "ex:migrated")["a"]
        > get_column_by_path(first, "ex:migrated")["a"]
    )


def test_mapping_validation_reports_all_errors(share):
    mappings = [
        {"source": "ownr", "target": "ex:a"},
        {"expression": "'#{ex:b}'", "target": "ex:b"},
        {"source": "name", "target": "ex:c"},
        {"source": "name", "target": "ex:c"},
    ]
    with pytest.raises(reshelve.Refused) as refusal:
        share.job(mappings=mappings)
    assert [error.message.partition(":")[0] for error in refusal.value.errors] == [
        "mapping 1",
        "mapping 2",
        "mapping 4",
    ]


def test_init_template_runs_and_dry_run_prints_plan(share):
    share.put({"d/.x": "1", "d/y": "2"})
    assert run_cli("init", cwd=share.folder).status == 0
    assert run_cli("init", cwd=share.folder).status == 2
    job = share.folder / "job.toml"
    stdout = run_cli("run", job, "--dry-run").out
    assert "d/.x  ->  d/_x" in stdout
    assert "2  /d" in stdout
    job.write_text(re.sub(r"(?m)^# (\[\[|\w+ = )", r"\1", job.read_text()))
    assert run_cli("run", job).status == 0
    jsonschema.validate(tomllib.loads(job.read_text()), run_cli("reference", "--schema").json)


def test_init_imports_3sixty_mappings(share):
    def build_entry(position, kind, source, target, target_type="TEXT"):
        return {
            "mappingType": kind,
            "source": source,
            "target": target,
            "targetType": target_type,
            "position": position,
        }

    exported = [
        build_entry(3, "FIELD_MAPPING", "isDuplicate", "ex:copy", "CHECKBOX"),
        build_entry(2, "FIELD_MAPPING", "'\"' + '#{rd.filename}'", "cm:title"),
        build_entry(1, "ASPECT_MAPPING", "document", "cm:titled"),
        build_entry(0, "TYPE_MAPPING", "document", "ex:doc"),
    ]
    (share.put({"a": "x"}).folder / "m.json").write_text(
        json.dumps({"mappings": exported}), "utf-8-sig"
    )
    assert run_cli("init", "--from-3sixty", "m.json", cwd=share.folder).status == 0
    assert run_cli("run", share.folder / "job.toml").status == 0
    expected = {"type": "ex:doc", "aspects": "cm:titled", "cm:title": '"a', "ex:copy": "false"}
    assert expected.items() <= share.sidecar("a").items()


def test_fields_command_shows_fill_rate_and_samples_without_history(share):
    share.put({"a.pdf": "1", "b": "1"})
    job = share.job_file('[[stage]]\ntype = "duplicates"')
    fields_by_name = {field.pop("field"): field for field in run_cli("fields", job, "--json").json}
    assert fields_by_name["rd.mimetype"] == {
        "type": "text",
        "filled": 1,
        "documents": 2,
        "samples": ["application/pdf"],
    }
    assert fields_by_name["isDuplicate"]["type"] == "boolean"
    assert "50%" in run_cli("fields", share.source).out
    assert not share.history.exists()


def test_reference_is_current_and_describes_every_option():
    assert (ROOT / "docs" / "reference.md").read_text() == reference.render_reference_page()
    assert "|  |\n" not in reference.render_reference_page()
    invalid_job = {
        "source": {"type": "filesystem", "path": "x"},
        "stage": [{"type": "trivial", "belwo": 1}],
    }
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(invalid_job, reference.build_job_schema())


def test_stage_reads_target_set_by_any_of_its_mappings(share):
    mappings = [
        {"expression": "'open'", "target": "ex:t", "when": "'#{name}' == 'a'"},
        {"source": "name", "target": "ex:t"},
    ]
    share.put(dict.fromkeys(["a", "b", "secret"], "x")).run(
        {"type": "set", "field": "ex:t", "expression": "'set'", "when": "'#{name}' == 'b'"},
        {"type": "filter", "keep": "'#{ex:t}' != 'secret'"},
        mappings=mappings,
    )
    assert {name: share.sidecar(name)["ex:t"] for name in share.delivered()} == {
        "a": "open",
        "b": "set",
    }


def test_to_utc_uses_mapping_type_and_format(share):
    mappings = [
        {"expression": "'2020-03-01'", "target": "ex:day", "type": "date"},
        {
            "expression": "'01/03/2020 10:00'",
            "target": "ex:time",
            "type": "datetime",
            "format": "dd/MM/yyyy HH:mm",
        },
    ]
    share.put({"a": "x"}).run({"type": "to_utc", "offset": 2}, mappings=mappings)
    assert [share.sidecar("a")[mapping["target"]] for mapping in mappings] == [
        "2020-03-01T00:00:00.000Z",
        "2020-03-01T08:00:00.000Z",
    ]


def test_only_stage_formatted_dates_bypass_conversion(share):
    format_stage = {"type": "to_utc", "fields": "D", "format": "d.M.yy", "when": "#{size} == 1"}
    run = share.put({"2020-01-02": "x", "garbage": "xx"}).run(
        build_assign_stage(D=pl.col("name")),
        format_stage,
        mappings=[{"source": "D", "target": "ex:d", "type": "date"}],
    )
    assert (share.sidecar("2020-01-02")["ex:d"], get_column_by_path(run)["garbage"]) == (
        "2.1.20",
        "failed",
    )


@pytest.mark.parametrize("set_by", ["stage", "mapping"])
def test_partly_time_dependent_column_is_still_updated(share, set_by):
    time_dependent_options = {"expression": "'#{job.lastrundate}'", "when": "#{size} > 1"}
    stages = (
        [{"type": "set", "field": "Given", **time_dependent_options}] if set_by == "stage" else []
    )
    mappings = [{"target": "ex:v", **time_dependent_options}] if set_by == "mapping" else []
    share.put({"a": "x"})
    for value in ("old", "new"):
        field_mapping = {"source": "Given", "target": "ex:v"}
        share.run(build_assign_stage(Given=value), *stages, mappings=[*mappings, field_mapping])
        assert share.sidecar("a")["ex:v"] == value
