"""Conformance tests for every output, and for every server type as both source and output.

Each document's content is plain text, so a target's content identifies its source.
"""

import pytest

import reshelve
from fixtures.remote_shares import SERVERS, create_remote_share, get_non_owner_permissions
from fixtures.support import (
    SKIP_DUPLICATES,
    TINY_LIMITS,
    Share,
    get_column_by_path,
    read_file_tree,
    stat_tree,
)

EXTRACT_TEXT = {"type": "extract_text"}


@pytest.fixture(params=["bfs", "idx", "xml", *SERVERS])
def kind(request):
    return request.param


@pytest.fixture
def output(kind):
    return {"type": "bfs" if kind in SERVERS else kind}


@pytest.fixture
def share(kind, request, tmp_path):
    return (
        create_remote_share(request.getfixturevalue(kind), tmp_path)
        if kind in SERVERS
        else Share(tmp_path)
    )


def contains_text(share, target, text):
    return text in (share.out / target).read_text()


def test_special_names_are_delivered_to_planned_stable_targets(share, output, kind):
    names = [
        "Plan",
        "PLAN",
        f"Plan.{output['type']}/x",
        "Legal/a",
        "legal/b",
        ".hid",
        "a b" if kind == "samba" else "a?.",
        "name[1] 100%+é.txt",
        "p.v2",
        "n" * 250,
    ]
    share.put({name: f"number {n}" for n, name in enumerate(names)}).put({"empty": ""})
    initial_state = stat_tree(share.source)
    plan = share.run(EXTRACT_TEXT, output=output, dry_run=True)
    assert not share.out.exists()
    first_run = share.run(EXTRACT_TEXT, output=output, sizes=TINY_LIMITS)
    targets = get_column_by_path(first_run, "target")
    assert (get_column_by_path(plan, "target"), set(first_run.record.outcomes)) == (
        targets,
        {"written"},
    )
    assert all(contains_text(share, targets[name], f"number {n}") for n, name in enumerate(names))
    assert stat_tree(share.source) == initial_state
    assert set(share.run(EXTRACT_TEXT, output=output).record.outcomes) == {"unchanged"}
    later_run = share.put({"LEGAl/c": "c", "PLAn": "d"}).run(EXTRACT_TEXT, output=output)
    assert targets.items() < get_column_by_path(later_run, "target").items()
    assert share.verify(source=True).problems.rows() == []


def test_delta_run_rewrites_restores_and_prunes_only_affected_files(share, output):
    share.put({"lost": "1", "edited": "2", "d/gone": "3", "same": "4"})
    targets = get_column_by_path(share.run(EXTRACT_TEXT, output=output), "target")
    (share.out / targets["lost"]).unlink()
    assert share.verify().problems.select("status", "path").rows() == [("missing", targets["lost"])]
    (share.source / "d/gone").unlink()
    (share.source / "d").rmdir()
    run = share.put({"edited": "anew"}).run(EXTRACT_TEXT, output=output)
    assert get_column_by_path(run) == {"edited": "written", "lost": "written", "same": "unchanged"}
    assert (contains_text(share, targets["edited"], "anew"), (share.out / "d").exists()) == (
        True,
        True,
    )
    share.run(EXTRACT_TEXT, output=output, prune=True)
    assert (share.verify().ok, (share.out / "d").exists()) == (True, False)


def test_foreign_file_is_not_overwritten_and_duplicate_is_delivered(share, output):
    share.put({"a": "same"}, date=(2001, 1, 1)).put({"b": "same"}).out.mkdir()
    target = get_column_by_path(share.run(EXTRACT_TEXT, output=output, dry_run=True), "target")["a"]
    (share.out / target).write_text("theirs")
    assert get_column_by_path(share.run(SKIP_DUPLICATES, EXTRACT_TEXT, output=output)) == {
        "a": "failed",
        "b": "written",
    }
    assert (share.out / target).read_text() == "theirs"


def test_output_permissions_are_no_wider_than_source(share, output):
    share.put({"private": "x"})
    (share.source / "private").chmod(0o600)
    share.run(EXTRACT_TEXT, output=output)
    assert set(map(get_non_owner_permissions, share.out.iterdir())) == {0}


def test_consumed_output_receives_only_changes(share, output):
    output |= {"consumed": True}
    share.put({"d/a": "1", "e/b": "2"}).run(EXTRACT_TEXT, output=output)
    run = share.put({"d/a": "edited"}).run(EXTRACT_TEXT, output=output)
    assert set(share.run(EXTRACT_TEXT, output=output).record.outcomes) == {"unchanged"}
    assert get_column_by_path(run, "target")["d/a"].startswith("run-0002/d/a")
    assert not (share.out / "run-0002/e").exists()
    assert (share.verify().ok, len(list(share.out.iterdir()))) == (True, 2)


@pytest.mark.parametrize("step", ["prepare_entries", "commit_entries"])
def test_rerun_completes_interrupted_run(share, output, monkeypatch, step):
    from reshelve.history.ledger import Ledger

    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    share.put({f"{n % 3}/{n}": str(n) for n in range(9)})
    with monkeypatch.context() as patch, pytest.raises(reshelve.Stopped):
        patch.setattr(Ledger, step, raise_disk_full) or share.run(
            EXTRACT_TEXT, output=output, sizes=TINY_LIMITS
        )
    assert share.run(EXTRACT_TEXT, output=output).ok
    assert share.verify().ok
    share.run(EXTRACT_TEXT, output={**output, "path": share.folder / "unbroken"})
    assert read_file_tree(share.out) == read_file_tree(share.folder / "unbroken")
