"""The stages that change names, paths and fields, with the worked examples of 3Sixty's tasks."""

import os
from datetime import UTC, datetime

import polars as pl
import pytest

import reshelve
import reshelve_stages as stages
from fixtures.support import TINY_LIMITS, get_column_by_path, require_program, to_timestamp
from reshelve import plugins

EXAMPLE = {"document.Culture": "en-US", "document.CustomerId": "123", "document.Category": "legal"}


def apply_stage(stage, output_column, **columns):
    """Apply `stage` to an example frame with `columns`, and return `output_column` as a list."""
    frame = pl.DataFrame({"name": "file.txt", "path": "/Partners", **EXAMPLE, **columns})
    return frame.pipe(stage)[output_column].to_list()


@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        ({}, "Q1_報告 (é)!.pdf", "Q1報告 é.pdf"),
        ({"regex": "[^a-zA-Z0-9]"}, "a b_1.txt", "ab1txt"),
        ({"regex": r"[^\w]"}, "a b_1.é", "ab_1"),
        ({"regex": r"\s*"}, "a \tb .txt", "ab.txt"),
        ({"regex": r"(\d+)-", "replacement": "$1_"}, "12-3.pdf", "12_3.pdf"),
        (
            {"regex": r"(?<!\d)\d{9}(?!\d)", "replacement": "#"},
            "123456789 1234567890",
            "# 1234567890",
        ),
    ],
)
def test_cleanse_name_and_path_replace_regex_matches(options, name, expected):
    assert apply_stage(stages.CleanseName(**options), "name", name=name) == [expected]
    assert apply_stage(stages.CleansePath(**options), "path", path=f"/{name}/{name}") == [
        f"/{expected}/{expected}"
    ]


def test_regex_timeout_fails_only_its_document():
    names = ["a" * 60 + "!", "aa"]
    assert apply_stage(stages.CleanseName(regex=r"^(a|aa)+\1$"), "outcome", name=names) == [
        "failed",
        None,
    ]
    assert apply_stage(
        stages.CleansePath(regex=r"^(a|aa)+\1$"), "outcome", path=["/" + n for n in names]
    ) == ["failed", None]


def test_regex_results_do_not_depend_on_row_count():
    names = [f"a{n % 999}a" for n in range(60_000)] + ["a" * 60 + "!"]
    stage = stages.CleanseName(regex=r"^(a|aa)+\1$|(?<=a)\d", replacement="#")
    frame = pl.DataFrame({"name": names})
    assert frame.pipe(stage).tail(5).equals(frame.tail(5).pipe(stage))
    assert frame.pipe(stage)["outcome"].count() == 1


def test_extract_name_renames_only_on_match():
    titles = ["see INV-7.pdf", "nothing", None]
    assert apply_stage(
        stages.ExtractName(field="Title", regex=r"INV-\d+\.pdf"), "name", title=titles
    ) == ["INV-7.pdf", "file.txt", "file.txt"]
    assert (
        apply_stage(
            stages.ExtractName(field="title", regex=r"-(\d)", group=1), "name", title=titles
        )[0]
        == "7"
    )


def test_override_path_and_name_evaluate_pattern():
    assert apply_stage(
        stages.OverridePath(pattern="'/' + '#{rd.filename}' + '/simflofy'"), "path"
    ) == ["/file.txt/simflofy"]
    pattern = """'/' + '#{rd.path}' + '/' + '#{document.Culture}'+'/' +
        '#{document.Category}'+'/' + '#{document.CustomerId}'"""
    assert apply_stage(stages.OverridePath(pattern=pattern), "path") == [
        "/Partners/en-US/legal/123"
    ]
    assert apply_stage(
        stages.OverridePath(pattern="'#{rd.path}/#{x}/y'"), "path", x=[None, "q"]
    ) == [
        "/Partners/y",
        "/Partners/q/y",
    ]
    assert apply_stage(stages.OverrideName(pattern="'#{x}'"), "reason", x=[None, "q"]) == [
        "the new name is empty",
        None,
    ]


@pytest.mark.parametrize(
    ("deep", "expected_version_name"), [(False, "file.txt"), (True, "123 file.txt")]
)
def test_versions_are_renamed_only_with_deep(deep, expected_version_name):
    stage = stages.OverrideName(pattern="'#{document.CustomerId} #{rd.filename}'", deep=deep)
    assert apply_stage(stage, "name", kind=["file", "version"]) == [
        "123 file.txt",
        expected_version_name,
    ]


def test_date_path_formats_date_field():
    dates = [datetime(1999, 4, 20, 12, 1, 23, tzinfo=UTC), datetime(2000, 1, 1, tzinfo=UTC), None]
    stage = stages.DatePath(field="'#{rd.modifieddate}'")
    assert apply_stage(stage, "path", modified=dates) == [
        "/1999/4/20/12/01/23",
        "/2000/1/01/24/00/00",
        "/Partners",
    ]
    zoned_stage = stages.DatePath(pattern="yyyy", zone="America/New_York")
    assert apply_stage(zoned_stage, "path", modified=dates)[1] == "/1999"
    assert apply_stage(stages.DatePath(field="due"), "outcome", due=["2020-01-02", "soon"]) == [
        None,
        "failed",
    ]


def test_join_array_to_boolean_and_remove_mappings_convert_values():
    assert apply_stage(stages.JoinArray(field="x"), "x", x=[["a", "b"], None]) == ["a b", None]
    assert apply_stage(stages.JoinArray(field="x", delimiter="; "), "x", x=[[1, 2]]) == ["1; 2"]
    columns = {"dc:availability": ["available", "AvailAble", "gone", None]}
    for case_sensitive in (False, True):
        stage = stages.ToBoolean(
            field="dc:availability", expected="available", case_sensitive=case_sensitive
        )
        assert apply_stage(stage, "dc:availability", **columns) == [
            True,
            not case_sensitive,
            False,
            False,
        ]
    assert apply_stage(stages.RemoveMappings(fields="x"), "x", x=["a", " ", None]) == [
        "a",
        None,
        None,
    ]


def test_later_filter_preserves_earlier_flag(share):
    filters = [stages.Filter(keep=f"'#{{name}}' != '{name}'", action="audit") for name in "ab"]
    run = share.put({"a": "1", "b": "2", "c": "3"}).tag(stages.Filter(keep="true"), *filters)
    assert get_column_by_path(run, "isFilteredOut") == {"a": True, "b": True, "c": False}


def test_when_condition_leaves_other_rows_unchanged():
    stage = stages.ToBoolean(field="x", expected="a", when="'#{x}' != 'keep'")
    assert apply_stage(stage, "x", x=["a", "keep"]) == ["true", "keep"]
    assert apply_stage(
        stages.JoinArray(field="x", when="'#{x}' != 'c,d'"), "x", x=[["a", "b"], ["c", "d"]]
    ) == [["a b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("options", "value", "expected"),
    [
        ({"offset": "-05:00"}, "2019-11-05 11:00", "2019-11-05T16:00:00Z"),
        ({"offset": "Europe/Berlin"}, "2019-07-05T18:00:00", "2019-07-05T16:00:00Z"),
        ({"offset": 9}, "2019-11-05T17:30:00.5+01:30", "2019-11-05T16:00:00Z"),
        (
            {"offset": 1, "input_format": "dd.MM.yyyy HH:mm", "format": "d MMM yy kk"},
            "05.11.2019 01:00",
            "5 Nov 19 24",
        ),
        ({"offset": -5}, datetime.fromisoformat("2019-11-05T11:00"), "2019-11-05T16:00:00Z"),
        ({"offset": -5}, ["2019-11-05T11:00"], ["2019-11-05T16:00:00Z"]),
    ],
)
def test_to_utc_converts_local_times(options, value, expected):
    assert apply_stage(stages.ToUtc(fields="x", **options), "x", x=[value, None]) == [
        expected,
        None,
    ]


def test_renamed_duplicates_keep_their_numbers(share):
    flatten_stages = (
        stages.OverridePath(pattern="'/'"),
        stages.RenameDuplicates(pattern="'#{stem}_#{counter}#{suffix}'"),
    )
    first_targets = get_column_by_path(
        share.put({"b/x.pdf": "1", "c/X.pdf": "2", "d/x.pdf": "3", "x_1.pdf": "4"}).run(
            *flatten_stages
        ),
        "target",
    )
    assert first_targets == {
        "b/x.pdf": "x.pdf",
        "x_1.pdf": "x_1.pdf",
        "c/X.pdf": "X_3.pdf",
        "d/x.pdf": "x_2.pdf",
    }
    second_targets = get_column_by_path(
        share.put({"a/x.pdf": "5"}).run(*flatten_stages, sizes=TINY_LIMITS), "target"
    )
    assert second_targets == {**first_targets, "a/x.pdf": "x_4.pdf"}
    with pytest.raises(reshelve.Refused, match="pattern: must contain"):
        share.job(stages.RenameDuplicates(pattern="'copy'"))


@pytest.mark.parametrize(("scope", "name"), [("job", "x"), ("enterprise", "x (1)")])
def test_enterprise_scope_reserves_names_delivered_by_other_jobs(share, scope, name):
    share.put({"one/x": "1", "two/x": "2"})
    share.run(source={"path": share.source / "one"}, output={"path": share.folder / "first"})
    for _ in range(2):
        share.run(stages.RenameDuplicates(scope=scope), source={"path": share.source / "two"})
        assert set(share.delivered()) == {name}


def list_output_directories(share):
    return {
        path.relative_to(share.out).as_posix() for path in share.out.rglob("*") if path.is_dir()
    }


@pytest.mark.parametrize(
    ("stage", "expected_directory", "other_directories"),
    [
        (stages.CleansePath(), "A1/b", {"A1", "A1/empty"}),
        (
            stages.OverridePath(pattern="'/new' + '#{rd.path}'"),
            "new/A-1/b",
            {"new", "new/A-1", "new/A-1/empty"},
        ),
        (
            stages.OverridePath(pattern="'/' + extension('#{name}') + '#{path}'"),
            "pdf/A-1/b",
            {"pdf", "pdf/A-1", "pdf/A-1/empty"},
        ),
        (
            stages.Lookup(field="path", values={"-1": "+2"}, exact=False),
            "A+2/b",
            {"A+2", "A+2/empty"},
        ),
    ],
)
def test_directories_and_metadata_move_with_documents(
    share, stage, expected_directory, other_directories
):
    share.put({"A-1/b/x.pdf": "1", "A-1/empty": None})
    os.utime(share.source / "A-1/b", (0, to_timestamp(2003, 1, 1)))
    run = share.run(stage, sizes=TINY_LIMITS)
    assert list_output_directories(share) == {expected_directory, *other_directories}
    assert share.sidecar(expected_directory)["cm:modified"].startswith("2003")
    assert set(get_column_by_path(run, kind="folder").values()) == {"written"}
    assert not share.run(stage).count("written")


def test_merged_directory_reason_names_metadata_source(share):
    run = share.put({"a-b/1": "1", "ab/2": "2"}).run(stages.CleansePath())
    assert set(share.delivered()) == {"ab/1", "ab/2"}
    assert get_column_by_path(run, "reason", "folder") == {
        "a-b": "merged with the directory ab, whose metadata is kept",
        "ab": None,
    }


def test_date_path_omits_source_directories(share):
    share.put({"a/b/1": "1"}, date=(2001, 1, 1)).put({"a/b/2": "2"}, date=(2002, 1, 1))
    share.run(stages.DatePath(pattern="yyyy"))
    assert list_output_directories(share) == {"2001", "2002"}


OPTIONS = {
    "ai_enrich": {"url": "http://127.0.0.1", "model": "m", "user_prompt": "'x'", "when": "false"},
    "bad_content": {"field": "name"},
    "extract_name": {"field": "owner", "regex": "."},
    "sql": {"query": "SELECT 1 AS n", "table": "t"},
    "filter": {"keep": "#{isTrivial}"},
    "http": {"url": "http://127.0.0.1", "when": "false"},
    "javascript": {"script": "result = true"},
    "lua": {"script": "function handler(document) end"},
    "pause": {"seconds": 1},
    "two_way_sync": {"other_job": "back"},
    "join_array": {"field": "owner"},
    "lookup": {"field": "name", "values": "a=b"},
    "obsolete": {"before": "1 day"},
    "override_name": {"pattern": "'n'"},
    "override_path": {"pattern": "'/p'"},
    "protect": {"paths": "a"},
    "redaction_terms": {"codes": "EMAIL"},
    "remove_mappings": {"fields": "owner"},
    "set": {"field": "x", "expression": "'#{content_hash}'"},
    "to_boolean": {"field": "owner", "expected": "x"},
    "to_utc": {"fields": "obsoleteBefore"},
    "trivial": {"below": 1},
}


@pytest.mark.parametrize("stage_type", plugins.get_entry_points("stage"))
def test_every_stage_accepts_scanned_frame(share, stage_type):
    if stage_type == "ocr":
        require_program("tesseract")
    frame = reshelve.scan(share.put({"d/a": "1"}).source)
    (decisions := share.folder / "decisions.csv").write_text("Review id,Keep or skip\n")
    (database := share.folder / "empty.db").touch()
    files = {"review": {"file": decisions}, "sql": {"url": f"sqlite:///{database}"}}
    options = OPTIONS.get(stage_type, {}) | files.get(stage_type, {})
    result = frame.pipe(
        plugins.build_plugin("stage", {"type": stage_type, "when": "#{size} > 0", **options})
    )
    assert result.columns[: frame.width] == frame.columns
    assert result["outcome"].to_list() == [
        "scanned",
        "skipped" if stage_type == "filter" else "scanned",
    ]


def test_empty_directory_moves_with_looked_up_parent(share):
    share.put({"B/2": "x", "B/E": None}).run(stages.Lookup(field="path", values={"B": "NewB"}))
    assert list_output_directories(share) == {"NewB", "NewB/E"}
