import random
import re

import pytest

import reshelve
from fixtures.support import get_column_by_path, read_file_tree, run_cli


class SyncJobPair:
    """Two jobs that synchronize the subdirectories "a" and "b" of `directory`."""

    def __init__(self, directory, extra_options=""):
        self.directory, self.directory_a, self.directory_b = (
            directory,
            directory / "a",
            directory / "b",
        )
        self.job_files = []
        for source_name, target_name in ("ab", "ba"):
            (directory / source_name).mkdir()
            self.job_files.append(directory / f"from_{source_name}.toml")
            self.job_files[-1].write_text(
                f'[source]\ntype = "filesystem"\npath = "{source_name}"\n'
                f'[[stage]]\ntype = "two_way_sync"\nother_job = "from_{target_name}"\n'
                f"{extra_options}\n"
                f'[output]\ntype = "filesystem"\npath = "{target_name}"\n'
            )

    def write_files(self, side, **files):
        """Write `files` under `side`; "__" in a name is a path separator."""
        for name, text in files.items():
            path = side / name.replace("__", "/")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)

    def run_jobs(self, *job_indexes, **options):
        files = [self.job_files[n] for n in job_indexes or (0, 1)]
        return list(reshelve.Job.run_chain(files, history=self.directory / "history", **options))

    def assert_converged(self):
        """Assert that a rerun writes nothing and both sides are equal; return their contents."""
        assert [(run.count("written"), run.ok) for run in self.run_jobs()] == [(0, True)] * 2
        assert read_file_tree(self.directory_a) == read_file_tree(self.directory_b)
        for job in ("from_a", "from_b"):
            assert reshelve.History(self.directory / "history").verify(job).problems.rows() == []
        contents = read_file_tree(self.directory_a).items()
        return {
            re.sub(r"conflict [^)]*", "conflict", name): data.decode() for name, data in contents
        }


def test_edits_sync_both_ways_first_job_wins_and_deletions_do_not_propagate(tmp_path):
    pair = SyncJobPair(tmp_path)
    pair.write_files(pair.directory_a, x="1", d__y="1", same="s", gone="g", **{"both.txt": "of a"})
    pair.write_files(pair.directory_b, z="1", same="s", **{"both.txt": "of b"})
    pair.run_jobs(dry_run=True)
    assert len(read_file_tree(pair.directory_b)) == 3
    result = run_cli("run", *pair.job_files, "--history", tmp_path / "history", "--json")
    assert (result.status, [run["job"] for run in result.json]) == (0, ["from_a", "from_b"])
    initial_contents = {"x": "1", "d/y": "1", "z": "1", "same": "s", "gone": "g"}
    initial_contents |= {"both.txt": "of a", "both (conflict).txt": "of b"}
    assert pair.assert_converged() == initial_contents
    pair.write_files(pair.directory_b, x="2", same="by b", d__y="2b")
    pair.write_files(pair.directory_a, z="2", d__y="2a")
    (pair.directory_a / "gone").unlink()
    _, reverse_run = pair.run_jobs()
    assert (
        get_column_by_path(reverse_run, "reason")["z"]
        == "the file was delivered by the other job's last run"
    )
    edits = {"x": "2", "z": "2", "same": "by b", "d/y": "2a", "d/y (conflict)": "2b"}
    assert pair.assert_converged() == initial_contents | edits
    pair.write_files(pair.directory_a, x="1")
    pair.run_jobs()
    assert pair.assert_converged()["x"] == "1"


def test_chained_job_may_read_directory_created_by_earlier_job(tmp_path):
    pair = SyncJobPair(tmp_path)
    pair.write_files(pair.directory_a, x="1")
    pair.directory_b.rmdir()
    with pytest.raises(reshelve.Refused, match="does not exist"):
        pair.run_jobs(1, 0)
    pair.run_jobs()
    assert pair.assert_converged() == {"x": "1"}


def test_first_directory_may_start_empty(tmp_path):
    pair = SyncJobPair(tmp_path)
    pair.write_files(pair.directory_b, d__x="1")
    pair.run_jobs()
    assert pair.assert_converged() == {"d/x": "1"}


def test_second_job_alone_defers_conflict_to_first(tmp_path):
    pair = SyncJobPair(tmp_path)
    pair.write_files(pair.directory_a, x="1")
    pair.run_jobs()
    pair.write_files(pair.directory_a, x="a")
    pair.write_files(pair.directory_b, x="b")
    assert get_column_by_path(pair.run_jobs(1)[0], "reason")["x"].endswith(
        "the other job has priority"
    )
    pair.run_jobs()
    assert pair.assert_converged() == {"x": "a", "x (conflict)": "b"}


@pytest.mark.parametrize(
    "options", ["", "compare_hashes = false", "compare_hashes = false\ncheck_last_run = false"]
)
def test_random_edits_converge_without_loss(tmp_path, options):
    pair, rng = SyncJobPair(tmp_path, options), random.Random(options)
    pair.write_files(pair.directory_a, start="0")
    for round_index in range(4):
        edits_by_side = {}
        for side in (pair.directory_a, pair.directory_b):
            edits = {f"d__{n}": f"{side.name}{round_index}{n}" for n in rng.sample(range(6), 3)}
            pair.write_files(side, **edits)
            edits_by_side[side.name] = edits
        assert all(run.ok for run in pair.run_jobs())
        contents = read_file_tree(pair.directory_a)
        assert {
            text.encode() for edits in edits_by_side.values() for text in edits.values()
        } <= set(contents.values())
        assert all(
            contents[name.replace("__", "/")] == text.encode()
            for name, text in edits_by_side["a"].items()
        )
    pair.assert_converged()


def test_names_differing_only_in_case_fail_without_creating_files(tmp_path):
    pair = SyncJobPair(tmp_path)
    pair.write_files(pair.directory_a, plan="a", legal__x="a")
    pair.write_files(pair.directory_b, Plan="b", Legal__y="b")
    paths_before = sorted(pair.directory_a.rglob("*")), sorted(pair.directory_b.rglob("*"))
    for _ in range(2):
        assert [set(get_column_by_path(run).values()) for run in pair.run_jobs()] == [
            {"failed"}
        ] * 2
    assert (
        sorted(pair.directory_a.rglob("*")),
        sorted(pair.directory_b.rglob("*")),
    ) == paths_before


def test_edit_to_protected_document_is_not_overwritten(tmp_path):
    pair = SyncJobPair(tmp_path)
    for file in pair.job_files:
        protect_stage = '[[stage]]\ntype = "protect"\npaths = "**"\n[[stage]]'
        file.write_text(file.read_text().replace("[[stage]]", protect_stage))
    pair.write_files(pair.directory_a, x="1", y="1")
    pair.run_jobs()
    pair.write_files(pair.directory_a, y="a")
    pair.write_files(pair.directory_b, x="2", y="b")
    pair.run_jobs(1, 0, dry_run=True)
    pair.run_jobs()
    assert pair.assert_converged() == {"x": "2", "y": "a", "y (conflict)": "b"}


def test_conflicts_resolve_for_long_and_dotted_names(tmp_path):
    pair = SyncJobPair(tmp_path)
    names = ["é" * 120 + "1.txt", "é" * 120 + "2.txt", "v1.2__.rc"]
    for side in (pair.directory_a, pair.directory_b):
        pair.write_files(side, **{name: f"{side.name}{n}" for n, name in enumerate(names)})
    assert all(run.ok for run in pair.run_jobs())
    contents = pair.assert_converged()
    assert sorted(contents.values()) == ["a0", "a1", "a2", "b0", "b1", "b2"]
    assert contents["v1.2/.rc (conflict)"] == "b2"


@pytest.mark.parametrize("options", ["", 'when = "#{size} > 1"'])
def test_staging_files_of_interrupted_job_are_not_synced(tmp_path, options):
    pair, staging = SyncJobPair(tmp_path, options), ".reshelve-0123456789abcdef"
    pair.write_files(pair.directory_a, x="1", **{f"{staging}__half": "h"})
    (pair.directory_a / staging / "empty").mkdir()
    (run,) = pair.run_jobs(0)
    assert (run.ok, set(run.record.outcomes)) == (True, {"written", "skipped"})
    assert [path.name for path in pair.directory_b.iterdir()] == ["x"]


def test_prune_and_other_outputs_are_refused(tmp_path, share):
    with pytest.raises(reshelve.Refused, match="does not propagate deletions"):
        SyncJobPair(tmp_path).run_jobs(prune=True)
    with pytest.raises(reshelve.Refused, match="one filesystem output"):
        share.run({"type": "two_way_sync", "other_job": "x"})


def test_filesystem_output_keeps_names_and_writes_no_extra_files(share):
    files = {".hid": b"1", "d./a?.v2": b"2", "x.metadata.properties.xml": b"3"}
    share.put({**files, "empty": None})
    assert share.run(output={"type": "filesystem"}).ok
    assert (read_file_tree(share.out), (share.out / "empty").is_dir()) == (files, True)
    assert set(share.run(output={"type": "filesystem"}).record.outcomes) == {"unchanged"}
    assert share.verify(source=True).problems.rows() == []
