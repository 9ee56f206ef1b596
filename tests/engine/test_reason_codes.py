"""The stable `reason_code` that accompanies each `reason`."""

import os
import re

import polars as pl
import pytest

import reshelve
from fixtures.faults import FaultySource
from fixtures.support import (
    ROOT,
    SKIP_DUPLICATES,
    SKIP_TMP,
    SUFFIX,
    TINY_LIMITS,
    build_sidecar_xml,
    build_zip_bytes,
    get_column_by_path,
    run_cli,
)
from reshelve.errors import ErrorCode
from reshelve.runtime.context import Context
from reshelve.stage import FINDING, ColumnStage, Rule

pytestmark = pytest.mark.quick


class RejectAll(Rule, ColumnStage):
    def columns(self, scope):
        return {FINDING: pl.lit("no")}


def get_codes(share, run):
    """Return each item's code, after checking that Python and SQL agree on it."""
    codes = {
        path: code for path, code in get_column_by_path(run, "reason_code", None).items() if code
    }
    query = "SELECT source_path, reason_code FROM latest WHERE reason IS NOT NULL"
    assert dict(share.sql(query)) == codes
    return codes


def test_documentation_defines_exactly_the_codes():
    documented = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs" / "errors.md").read_text())
    assert sorted(documented) == sorted(ErrorCode)


@pytest.mark.parametrize("sizes", [None, TINY_LIMITS])
def test_each_step_of_a_run_records_its_code(share, sizes):
    share.put(
        {"a": "same", "b": "same", "d/x.tmp": "1", "taken": "2", "number": "3", "held.tmp": "4"}
    )
    (share.source / "link").symlink_to("a")
    os.mkfifo(share.source / "pipe")
    share.out.mkdir()
    (share.out / "taken").write_text("foreign")
    mapping = {
        "source": "name",
        "target": "count",
        "type": "integer",
        "when": "#{name} == 'number'",
    }
    protect = {"type": "protect", "paths": ["held.tmp"]}
    run = share.run(protect, SKIP_DUPLICATES, SKIP_TMP, mappings=[mapping], sizes=sizes)
    assert get_codes(share, run) == {
        "b": "duplicate",
        "d": "directory_unused",
        "d/x.tmp": "trivial",
        "link": "link",
        "number": "invalid_value",
        "pipe": "special_file",
        "taken": "target_conflict",
    }
    errors = reshelve.History().query("errors")
    assert set(errors["reason_code"]) == {"invalid_value", "target_conflict"}
    assert re.search(r"reason code +target_conflict", run_cli("explain", "taken").out)


@pytest.mark.parametrize(
    ("operation", "stages", "expected"),
    [
        ("list", [], {"d": "list_failed"}),
        ("read", [], {"d/a": "copy_failed"}),
        ("read", [{"type": "hash"}], {"d/a": "read_failed", "d": "directory_unused"}),
    ],
)
def test_io_error_has_the_code_of_its_operation(share, operation, stages, expected):
    share.put({"d/a": "x", "b": "y"})
    fault = (operation, "/share/d/", "EACCES", share.folder / "counter", 99)
    run = reshelve.Job(FaultySource(path=share.source, fault=fault), share.out, stages=stages).run()
    assert get_codes(share, run) == expected


def test_series_and_sidecar_errors_have_codes(share):
    share.put(
        {"a": "2", "a.v1": "1", f"a{SUFFIX}": build_sidecar_xml(), f"a{SUFFIX}.v1": "<broken"}
    )
    run = share.run(source={"type": "bfs"})
    assert get_codes(share, run) == {"a": "version_series", "a.v1": "invalid_sidecar"}


def test_container_and_plugin_findings_have_codes(share):
    share.put({"a.zip": build_zip_bytes({"x.txt": "x"})})
    run = share.tag({"type": "subfiles", "keep_container": False}, RejectAll(action="fail"))
    assert get_codes(share, run) == {"a.zip": "container_unpacked", "a.zip/x.txt": "rule_matched"}


def test_stopped_run_has_a_code(share):
    with pytest.raises(reshelve.Stopped) as stop:
        share.put({"a": "x"}).job(RejectAll(action="fail"), max_errors=0).run()
    assert stop.value.code == stop.value.run.summary()["reason_code"] == "max_errors"


def test_refusal_has_a_code_for_each_error(share):
    stages = [{"type": "set", "field": "a", "expression": "#{nothing}"}]
    with pytest.raises(reshelve.Refused) as refusal:
        share.job(*stages)
    assert [error.code for error in refusal.value.errors] == ["unknown_field"]
    with pytest.raises(reshelve.Refused) as refusal:
        reshelve.Job(share.source / "missing")
    assert [error.code for error in refusal.value.errors] == ["directory_not_found"]


def test_error_with_message_resembling_unknown_field_is_reported(share):
    class RefusingStage(ColumnStage):
        def columns(self, scope):
            raise reshelve.Refused("no field may be blank")

    with pytest.raises(reshelve.Refused, match="no field may be blank"):
        reshelve.Job(share.source / "missing", stages=[RefusingStage()])


def test_warning_is_replaced_by_key_and_not_by_prefix():
    context = Context()
    for message, key in [("late: 1", "late"), ("late files", None), ("2 are late", "late")]:
        context.warn(message, key)
    assert context.warnings == ["late files", "2 are late"]


def test_field_named_reason_code_does_not_overwrite_column(share):
    stage = {"type": "set", "field": "reason_code", "expression": "'R7'"}
    run = share.put({"a": "x"}).run(stage, mappings=[{"source": "reason_code", "target": "x:why"}])
    assert share.sidecar("a")["x:why"] == "R7"
    assert run.documents["field.reason_code", "reason_code"].rows() == [("R7", None)]
    assert share.sql("SELECT fields['reason_code'][1] FROM latest") == [("R7",)]
