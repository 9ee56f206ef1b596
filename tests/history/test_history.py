import json
import stat
from datetime import UTC, date, datetime

import polars as pl
import pytest

import reshelve
import reshelve_queries
from fixtures.support import (
    SKIP_DUPLICATES,
    build_assign_stage,
    get_column_by_path,
    read_file_tree,
    run_cli,
    stat_tree,
)
from reshelve.history import ledger, snapshots
from reshelve.schema import PUBLIC

FILES = {f"d/{n}": str(n % 18) for n in range(20)}


def measure_directory_size(directory):
    return sum(map(len, read_file_tree(directory).values()))


def test_empty_history_supports_all_views_and_queries(share):
    history = reshelve.History()
    for view in ("latest", "documents", "delivered", "runs", "run_changes"):
        assert history.sql(f"FROM {view}").is_empty()
    assert all(history.query(name).is_empty() for name in reshelve_queries.load_queries())
    assert not share.history.exists()


def test_sql_and_python_rows_match_for_any_layer_count(share, monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_LAYERS", 3)
    share.put(FILES)
    frames = []
    for step in range(7):
        share.put({f"d/{step}": f"edit {step}"})
        (share.source / f"d/{10 + step}").unlink()
        frames.append(share.run(SKIP_DUPLICATES, dry_run=step == 2).documents)
    history = reshelve.History()
    assert {len(history.run(frame["run_id"][0]).record.layers) for frame in frames} == {1, 2, 3}
    for frame in frames:
        stored = history.sql(
            "FROM documents WHERE run_id = $run ORDER BY source_path", {"run": frame["run_id"][0]}
        )
        assert stored.select(PUBLIC.names()).rows() == frame.select(PUBLIC.names()).rows()
    assert history.sql("FROM latest ORDER BY source_path").equals(stored)
    assert [(f["outcome"] == "written").sum() for f in frames[1:]] == [3, 0, 3, 2, 2, 2]


def test_unchanged_run_stores_no_rows(share):
    share.put(FILES).run(SKIP_DUPLICATES)
    initial_size = measure_directory_size(share.history)
    share.run(SKIP_DUPLICATES)
    assert measure_directory_size(share.history) - initial_size < 2_000


def test_fields_map_converts_all_types_to_string_lists(share):
    values = {
        "Name": "upper",
        "field.name": "lower",
        'it\'s "x"': 1.5,
        "flag": True,
        "day": date(2020, 1, 2),
        "time": datetime(2020, 1, 2, 3, tzinfo=UTC),
        "list": pl.lit(["a", "b"]),
        "none": pl.lit(None, pl.String),
    }
    share.put({"a": "x"}).tag(build_assign_stage(**values))
    share.tag(build_assign_stage(flag=pl.lit([1, 2])))
    first, second = (
        fields for (fields,) in share.sql("SELECT fields FROM documents ORDER BY run_id")
    )
    assert {
        key: value for key, value in first.items() if key not in ("owner", "group", "mode")
    } == {
        "Name": ["upper"],
        "name": ["lower"],
        'it\'s "x"': ["1.5"],
        "flag": ["true"],
        "day": ["2020-01-02"],
        "time": ["2020-01-02T03:00:00.000Z"],
        "list": ["a", "b"],
    }
    assert second["flag"] == ["1", "2"]


def test_dry_run_modifies_neither_output_nor_ledger(share):
    assert set(get_column_by_path(share.put(FILES).run(dry_run=True)).values()) == {"planned"}
    assert not share.out.exists()
    assert share.sql("FROM delivered") == []


def test_history_has_owner_only_permissions(share):
    share.history.mkdir(0o755)
    share.put(FILES).run(SKIP_DUPLICATES)
    assert {stat.S_IMODE(p.stat().st_mode) for p in [share.history, *share.history.rglob("*")]} == {
        0o600,
        0o700,
    }


def test_history_path_may_contain_special_characters(share):
    share.history = share.folder / "it's [a] x=1 *é"
    share.put(FILES).run()
    assert share.sql("SELECT count(*) FROM latest JOIN delivered USING (id)") == [(21,)]


def test_newer_format_is_refused_and_not_modified(share):
    share.put(FILES).run()
    (share.history / "format.json").write_text(json.dumps({"format": 99}))
    before = stat_tree(share.history)
    for arguments in (["runs"], ["scan", share.source], ["history", "compact"], ["verify"]):
        result = run_cli(*arguments)
        assert (result.status, "has format 99" in result.err) == (2, True)
    assert stat_tree(share.history) == before


def test_non_empty_directory_is_refused_as_history(share):
    share.put(FILES)
    with pytest.raises(reshelve.Refused, match="is not a history"):
        share.job().run(history=share.folder)


def test_compaction_preserves_query_results(share):
    share.put(FILES)
    for step in range(4):
        share.put({"d/0": "1" * step, "d/1": "2" * step}).run(SKIP_DUPLICATES)
    views = ["FROM documents ORDER BY run_id, id", "FROM delivered ORDER BY target"]
    expected_results, file_count = (
        [share.sql(view) for view in views],
        len(read_file_tree(share.history)),
    )
    assert run_cli("history", "compact").status == 0
    assert [share.sql(view) for view in views] == expected_results
    assert len(read_file_tree(share.history)) < file_count
    assert not share.run(SKIP_DUPLICATES).count("written")


def test_ledger_is_compacted_above_max_parts(share, monkeypatch):
    monkeypatch.setattr(ledger, "_MAX_PARTS", 2)
    for step in range(5):
        share.put({"a": str(step), f"new {step}": "x"}).run()
    assert len(list(share.history.glob("jobs/*/ledger/*.parquet"))) <= 2
    assert share.verify().counts["file"] == {"intact": 6}


def test_purge_keeps_data_for_deltas_and_duplicate_scopes(share):
    stage = {**SKIP_DUPLICATES, "scope": "job"}
    share.put({**FILES, "gone": "delivered once"}).run(stage)
    (share.source / "gone").unlink()
    for _ in range(2):
        share.run(stage)
    share.run(stage, dry_run=True)
    assert run_cli("history", "purge").status == 2
    assert run_cli("history", "purge", "--before", "1 day", "--json").json["purged"] == 0
    assert run_cli("history", "purge", "--keep", 0, "--json").json["purged"] == 3
    assert share.sql("SELECT count(*) FROM documents") == [(21,)]
    run = share.put({"back": "delivered once"}).run(stage)
    assert (run.count("written"), get_column_by_path(run, "delivered_as")["back"]) == (0, "gone")
    assert run_cli("history", "--json").json["runs"] == 2


def test_run_reads_only_previous_run_record(share):
    runs = [share.put(FILES).run() for _ in range(3)]
    for run in runs[:-1]:
        (share.history / "runs" / run.id / "run.json").write_text("would not parse")
    assert share.run().ok
