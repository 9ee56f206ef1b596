import tempfile
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from reshelve.table import Table, spill
from reshelve.table.spill import SpillStore

pytestmark = pytest.mark.quick

KEYS = st.lists(st.sampled_from(["a", "b", "c", "d", "e", None]), max_size=14)


def build_frame(keys, name):
    return pl.DataFrame({"key": keys}, {"key": pl.String}).with_row_index(name)


@settings(max_examples=60)
@given(KEYS, KEYS, st.integers(1, 6))
def test_results_are_independent_of_batch_size(left_keys, right_keys, batch_rows):
    left, right = build_frame(left_keys, "l"), build_frame(right_keys, "r")
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(SpillStore(Path(directory), batch_rows)) as scratch,
    ):
        left_table, right_table = Table.of([left], scratch), Table.of([right], scratch)
        last_row_by_key = {key: row for row, key in right.rows() if key is not None}
        assert left_table.join(right_table, ["key"]).collect().rows() == [
            (n, k, last_row_by_key.get(k)) for n, k in left.rows()
        ]
        assert left_table.anti_join(right_table, ["key"]).collect().rows() == [
            r for r in left.rows() if r[1] not in last_row_by_key
        ]
        counts = left_table.across(["key"], lambda part: part.group_by("key").len()).collect()
        assert dict(counts.rows()) == {key: left_keys.count(key) for key in left_keys}
        assert left_table.count(pl.col("key") != "a") == sum(
            key not in ("a", None) for key in left_keys
        )
        assert left_table.append(right_table).with_row_index("n").collect()["n"].to_list() == list(
            range(left.height + right.height)
        )


ROW_INDICES = st.lists(st.none() | st.integers(0, 12) | st.just(2**32 - 1), max_size=12)


@settings(max_examples=60)
@given(ROW_INDICES, ROW_INDICES, st.integers(1, 13))
def test_join_on_row_index_matches_generic_join(left_keys, right_keys, batch_rows):
    left, right = (pl.Series("key", k, pl.UInt32).to_frame() for k in (left_keys, right_keys))
    tables = (Table.of([f], SpillStore(None, batch_rows)) for f in (left, right.with_row_index()))
    last_row_by_key = {key: row for row, key in enumerate(right_keys) if key is not None}
    assert Table.join(*tables, ["key"]).collect().rows() == [
        (k, last_row_by_key.get(k)) for k in left_keys
    ]


def test_wide_table_has_fewer_rows_per_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_MAX_BATCH_CELLS", 100_000)
    wide_frame = pl.select(**{f"c{n}": pl.int_range(3_000) for n in range(50)})
    assert [f.height for f in Table.of([wide_frame], SpillStore(tmp_path)).iter_frames()] == [
        1_000
    ] * 3
    assert [
        f.height for f in Table.of([wide_frame[:, :5]], SpillStore(tmp_path)).iter_frames()
    ] == [3_000]


def test_spill_files_are_deleted_with_last_referencing_table(tmp_path):
    table = Table.of([build_frame(list("abcde"), "n")], SpillStore(tmp_path, 2))
    table.scratch.close()
    key_table = table.select(["key"])
    del table
    assert len(list(tmp_path.iterdir())) == 3
    del key_table
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("empty_rows", [0, 100])
def test_every_dtype_round_trips_through_spill_files(tmp_path, empty_rows):
    frame = pl.DataFrame({"n": [1, None, 3], "text": ["a" * 40, "é", None]}).with_columns(
        *(pl.col("n").cast(t).alias(str(t)) for t in (pl.UInt16, pl.Date, pl.Boolean, pl.Time)),
        time=pl.col("n").cast(pl.Datetime("us", "UTC")),
        money=pl.col("n").cast(pl.Decimal(20, 2)),
        raw=pl.col("text").cast(pl.Binary),
        choice=pl.lit("a", pl.Enum(["b", "a"])),
        both=pl.struct("n", "text"),
        many=pl.concat_list("text", "text"),
        nothing=None,
        wide=pl.col("n").cast(pl.Int128),
        wides=pl.concat_list(pl.col("n").cast(pl.UInt128)),
        label=pl.col("text").cast(pl.Categorical),
        pair=pl.concat_arr("n", "n"),
    )
    frame = pl.concat([frame.clear(empty_rows), frame])
    table = Table.of([frame], SpillStore(tmp_path, max(2, empty_rows * 3 // 5)))
    table.scratch.close()
    assert list(tmp_path.iterdir())
    assert_frame_equal(table.collect(), frame)


@pytest.mark.parametrize("name", ["_place", "_batch", "_part", "_there", "_again", "_key_hash"])
def test_caller_columns_do_not_collide_with_temporary_columns(tmp_path, name):
    frame = pl.DataFrame({name: list("abcdeaf")})
    scratch = SpillStore(tmp_path, 2)
    table, other = Table.of([frame], scratch), Table.of([frame[1:5]], scratch)
    assert table.anti_join(other, [name]).collect()[name].to_list() == ["a", "a", "f"]
    assert table.filter_duplicate_keys(pl.col(name)).collect()[name].to_list() == ["a", "a"]


def test_python_objects_stay_in_memory(tmp_path):
    objects = [object() for _ in range(200)]
    table = Table.of([pl.DataFrame({"thing": objects})], SpillStore(tmp_path, 2))
    assert table.collect()["thing"].to_list() == objects


def test_update_rejects_changed_row_count():
    with pytest.raises(ValueError, match="from 2 to 1"):
        Table.of([build_frame(list("ab"), "n")], SpillStore()).update(
            lambda frame: frame.head(1), ["key"]
        )
