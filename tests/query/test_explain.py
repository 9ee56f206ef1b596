import pytest

import reshelve
from fixtures.support import SKIP_DUPLICATES, SUFFIX, hash_bytes, run_cli


@pytest.fixture
def history(share):
    share.put(
        {
            "Old/.it's": "same",
            "Old/copy": "same",
            "Old/.it": "own",
            "Plan": "1",
            "PLAN": "2",
            "gone": "3",
        },
        date=(2020, 1, 1),
    )
    (share.source / "link").symlink_to("Old")
    share.run(SKIP_DUPLICATES, {"type": "hash"})
    (share.source / "gone").rename(share.source / "went")
    for _ in range(3):
        share.run(SKIP_DUPLICATES, {"type": "hash"})
    return reshelve.History()


def test_document_is_found_by_source_or_target_path(share, history):
    path_variants = ("Old/.it", "/Old/.it", "old\\.IT", "Old/_it")
    for path in (*path_variants, share.source / "Old/.it", share.out / f"Old/_it{SUFFIX}"):
        assert history.explain(path)["source_path"].to_list() == ["Old/.it"] * 4


def test_exact_match_is_preferred(history):
    assert set(history.explain("Plan")["target"]) == {"Plan (2)"}
    assert set(history.explain("plan")["source_path"]) == {"Plan", "PLAN"}


def test_duplicate_explanation_includes_delivered_copy(history):
    result = run_cli("explain", "Old/.it's")
    assert result.status == 0
    for fragment in (
        "and 3 more",
        "skipped",
        "duplicates",
        "a duplicate of Old/copy",
        "delivered as Old/copy",
        hash_bytes(b"same"),
    ):
        assert fragment in result.out


def test_moved_document_reports_new_path(history):
    rows = run_cli("explain", "gone", "--json").json
    assert [(row["outcome"], row["change"], row["moved_to"]) for row in rows[:2]] == [
        ("written", None, None),
        (None, "moved", "went"),
    ]
    assert rows[-1]["left_in_output"] == "gone"


def test_path_under_symlink_returns_symlink_rows(history):
    assert set(history.explain("link/copy")["source_path"]) == {"link"}


def test_delivery_is_explained_after_run_is_purged(history):
    assert run_cli("history", "purge", "--keep", 1).status == 0
    assert history.explain("gone").row(0, named=True)["target"] == "gone"


def test_unknown_path_exits_with_status_1(history):
    result = run_cli("explain", "Old/never")
    assert (result.status, result.out) == (1, "")
    assert 'no run has recorded "Old/never"' in result.err


def test_explain_includes_flags_and_duplicate_original(share):
    share.put({"a": "same", "b": "same"}, date=(2020, 1, 1)).tag({"type": "duplicates"})
    (row,) = reshelve.History(share.history).explain("b").rows(named=True)
    assert (row["flags"], row["duplicate_of"]) == ("isDuplicate, isRot", f"{share.source}/a")
