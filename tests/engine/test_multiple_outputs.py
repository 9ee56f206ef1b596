"""A job's outputs share one crawl."""

import tempfile
from pathlib import Path

import polars as pl
import pytest

import reshelve
from fixtures.support import SUFFIX, build_sidecar_xml, get_column_by_path, read_file_tree
from reshelve.table import Table
from reshelve_connectors.filesystem.source import Filesystem

pytestmark = pytest.mark.quick


class GrowingSource(Filesystem):
    """Gains a file after each crawl."""

    def crawl(self, context, only=None):
        table = super().crawl(context, only)
        (self.path[0] / f"late-{len(list(self.path[0].iterdir()))}").write_text("late")
        return table


def build_job(share, source=None, **options):
    outputs = [{"type": "bfs", "path": share.folder / name} for name in ("main", "second")]
    return reshelve.Job(source or share.source, outputs, **options)


def test_file_created_during_a_run_reaches_all_outputs_or_none(share):
    job = build_job(share, GrowingSource(path=share.put({"a": "x"}).source))
    for expected in ({"a"}, {"a", "late-1"}):
        run = job.run()
        (other,) = run.beside
        assert get_column_by_path(run).keys() == get_column_by_path(other).keys() == expected
        assert read_file_tree(share.folder / "main") == read_file_tree(share.folder / "second")
        assert (run.ok, run.record.started) == (True, other.record.started)
    assert reshelve.History().run().id == run.id


def test_source_properties_reach_every_output(share):
    share.put({"a": "x", f"a{SUFFIX}": build_sidecar_xml(cm_title="Minutes")})
    assert build_job(share, {"type": "bfs", "path": share.source}).run().ok
    for name in ("main", "second"):
        assert "Minutes" in (share.folder / name / f"a{SUFFIX}").read_text()


@pytest.mark.parametrize("blocked_output", ["main", "second"])
def test_retry_completes_whichever_output_had_failures(share, blocked_output):
    job = build_job(share.put({"a": "x", "b": "y"}))
    (share.folder / blocked_output).mkdir()
    (obstacle := share.folder / blocked_output / "a").write_text("foreign")
    assert not job.run().ok
    obstacle.unlink()
    run = job.run(retry_failed=True)
    assert run.ok
    assert run.count("written") + run.beside[0].count("written") == 1
    assert read_file_tree(share.folder / "main") == read_file_tree(share.folder / "second")
    assert share.verify(source=True).ok


def test_retry_after_separate_crawls_misses_no_document(share):
    job = build_job(share.put({"a": "x"}))
    (share.folder / "main").mkdir()
    (obstacle := share.folder / "main" / "a").write_text("foreign")
    assert not job.run().ok
    obstacle.unlink()
    share.put({"late": "y"})
    assert reshelve.Job(share.source, {"type": "bfs", "path": share.folder / "second"}).run().ok
    run = job.run(retry_failed=True)
    assert run.ok
    assert get_column_by_path(run.beside[0]) == {"a": "unchanged", "late": "unchanged"}
    for name in ("main", "second"):
        assert {"a", "late"} <= set(read_file_tree(share.folder / name))


@pytest.mark.parametrize("private_index", [0, 1])
def test_private_ancestor_of_one_output_keeps_the_other_private(private_index):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (root := Path(name)).chmod(0o755)
        (private := root / "private").mkdir(0o700)
        (private / "source").mkdir(0o755)
        (private / "source" / "a").write_text("x")
        outputs = [{"type": "bfs", "path": root / "public"}]
        outputs.insert(private_index, {"type": "bfs", "path": private / "copy"})
        assert reshelve.Job(private / "source", outputs).run().ok
        assert (root / "public" / "a").stat().st_mode & 0o077 == 0


class StatefulSource(Filesystem):
    """Warns with the number of its earlier crawls, which it keeps as saved state."""

    def crawl(self, context, only=None):
        state = context.load_state("crawls")
        count = state.height if state else 0
        context.save_state(
            "crawls", Table.of([pl.DataFrame({"n": range(count + 1)})], context.scratch)
        )
        context.warn(f"earlier crawls: {count}")
        return super().crawl(context, only)


@pytest.mark.parametrize("existing_output", ["main", "second"])
def test_added_output_keeps_the_saved_state_of_the_source(share, existing_output):
    source = StatefulSource(path=share.put({"a": "x"}).source)
    reshelve.Job(source, {"type": "bfs", "path": share.folder / existing_output}).run()
    for count in (1, 2):
        assert f"earlier crawls: {count}" in build_job(share, source).run().record.warnings


def test_refusal_by_the_last_output_precedes_any_write(share):
    share.put({"a": "x"})
    outputs = [{"type": "bfs", "path": share.folder / name} for name in ("main", "second")]
    reshelve.Job(share.source, outputs[0] | {"consumed": True}).run()
    with pytest.raises(reshelve.Refused, match="were consumed"):
        reshelve.Job(share.source, outputs).run()
    assert not (share.folder / "second").exists()


def test_stopped_output_is_the_latest_run(share):
    job = build_job(share.put({"a": "x"}), max_errors=0)
    (share.folder / "second").mkdir()
    (share.folder / "second" / "a").write_text("foreign")
    with pytest.raises(reshelve.Stopped, match="max_errors"):
        job.run()
    assert reshelve.History().runs()["status"].to_list() == ["stopped"]
    assert reshelve.History().query("errors")["source_path"].to_list() == ["a"]
