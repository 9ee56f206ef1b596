"""Each named query, compared with values computed independently from the same file tree."""

import os
import pwd
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta

import pytest

import reshelve
import reshelve_queries
from fixtures.support import SKIP_DUPLICATES, Share, run_cli

SSN = "536-22-8174"
#: Maps each path to its content and its age in days.
TREE = {
    "Legal/2019/a.txt": ("contract " * 200, 3000),
    "Legal/2019/sub/b.TXT": ("annex " * 20, 3001),
    "Legal/2019/sub/empty.txt": ("", 10),
    "Backup/old/a.txt": ("contract " * 200, 2900),
    "Backup/old/sub/b.TXT": ("annex " * 20, 20),
    "Backup/old/sub/empty.txt": ("", 10),
    "Backup/x.tmp": ("scratch", 4000),
    f"HR/{SSN}.txt": ("mail pat@example.org", 400),
    "HR/held.txt": ("an old one under hold", 5000),
    "HR/scan.png": (b"\x89PNG\r\n\x1a\n" + bytes(40), 800),
    "HR/Plan": ("one", 1),
    "HR/PLAN": ("other", 366),
    "what?.txt": ("=1+1", 30),
    "CON": ("device", -400),
}
SIZE = {path: len(content) for path, (content, _) in TREE.items()} | {"HR/link.txt": 1800}
AGE = {path: days for path, (_, days) in TREE.items()} | {"HR/link.txt": 3000}
STAGES = (
    {"type": "protect", "paths": "HR/held.txt"},
    {"type": "duplicates", "prefer": "Legal/**"},
    {"type": "trivial", "below": 1, "extensions": "tmp", "match": "any"},
    {"type": "obsolete", "before": "7 years"},
    {"type": "extract_text", "fail_on_error": False},
    {"type": "pii"},
    {"type": "filter", "keep": "'#{name}' != 'CON'", "action": "fail"},
)


@pytest.fixture(scope="module")
def migrated_share(tmp_path_factory):
    share = Share(tmp_path_factory.mktemp("known").resolve())
    for path, (content, days) in TREE.items():
        share.put({path: content}, date=(datetime.now(UTC) - timedelta(days)).timetuple()[:6])
    os.link(share.source / "Legal/2019/a.txt", share.source / "HR/link.txt")
    share.first_run = share.run(*STAGES)
    share.run_query = lambda name, **parameters: reshelve.History(share.history).query(
        name, **parameters
    )
    return share


def compute_totals(key):
    totals = defaultdict(lambda: (0, 0))
    for path, size in SIZE.items():
        totals[key(path)] = (totals[key(path)][0] + 1, totals[key(path)][1] + size)
    return dict(totals)


def get_top_directory(path):
    return "/" + path.rpartition("/")[0].partition("/")[0]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("by_type", lambda path: os.path.splitext(path)[1][1:].lower()),
        ("by_age", lambda path: int(AGE[path] / 365.25) if AGE[path] > 0 else None),
        ("by_size", lambda path: SIZE[path] and 10 ** (len(str(SIZE[path])) - 1)),
        ("by_owner", lambda path: pwd.getpwuid(os.getuid()).pw_name),
        ("by_folder", get_top_directory),
    ],
)
def test_grouped_totals_match_expected(migrated_share, name, key):
    assert {row[0]: row[1:3] for row in migrated_share.run_query(name).rows()} == compute_totals(
        key
    )


def test_overview_reconciliation_and_throughput(migrated_share):
    assert migrated_share.run_query("overview").filter(kind="file").rows() == [
        ("failed", "file", 1, 6),
        ("written", "file", len(SIZE) - 1, sum(SIZE.values()) - 6),
    ]
    assert migrated_share.run_query("reconciliation").rows() == [
        ("found", None, len(SIZE), sum(SIZE.values())),
        ("written", None, len(SIZE) - 1, sum(SIZE.values()) - 6),
        ("failed", "filter", 1, 6),
        ("difference", None, 0, 0),
    ]
    steps = migrated_share.run_query("throughput")
    assert dict(steps["step", "seconds"].rows()) == migrated_share.first_run.record.seconds
    assert steps["percent"].sum() == pytest.approx(100, abs=1)
    assert migrated_share.run_query("errors")["source_path", "stage"].rows() == [("CON", "filter")]
    assert (
        dict(migrated_share.run_query("targets")["source_path", "target"].rows())["what?.txt"]
        == "what_.txt"
    )


def test_largest_and_duplicate_queries_count_no_waste_for_hard_link(migrated_share):
    assert (
        migrated_share.run_query("largest", limit=4)["size"].to_list()
        == sorted(SIZE.values())[::-1][:4]
    )
    assert migrated_share.run_query("duplicate_groups").rows() == [
        ("Backup/old/a.txt", 1800, 3, 1, 1800),
        ("Backup/old/sub/b.TXT", 120, 2, 0, 120),
    ]
    assert migrated_share.run_query("duplicate_folders").rows() == [
        ("Legal/2019", "Backup/old", 3, 1920)
    ]
    assert migrated_share.run_query("duplicates").height == 3


def test_rot_counts_overlap_once(migrated_share):
    categories = {
        "protected": {"HR/held.txt"},
        "redundant": {"Backup/old/a.txt", "Backup/old/sub/b.TXT", "HR/link.txt"},
        "trivial": {path for path in SIZE if not SIZE[path] or path.endswith(".tmp")},
        "obsolete": {path for path in SIZE if AGE[path] > 7 * 366},
    }
    # The original is obsolete and this copy is not, so this copy is kept.
    successor = "Backup/old/sub/b.TXT"
    expected_totals = compute_totals(
        lambda file_path: next(
            (
                category
                for category in categories
                if file_path in categories[category] - {successor}
            ),
            "the rest",
        )
    )
    rows = {row[0]: row[1:] for row in migrated_share.run_query("rot").rows()}
    assert {name: row[2:] for name, row in rows.items()} == expected_totals
    for name, paths in categories.items():
        assert rows[name][:2] == (len(paths), sum(SIZE[path] for path in paths))
    rot_paths = set.union(*categories.values()) - categories["protected"] - {successor}
    counts_by_directory = Counter(map(get_top_directory, rot_paths))
    assert dict(migrated_share.run_query("by_folder")["folder", "rot_files"].rows()) == {
        "/": 0,
        **counts_by_directory,
    }


def test_one_recent_copy_of_obsolete_file_is_kept(share):
    share.put({"old": "same", "held old": "other"}, date=(2001, 1, 1))
    share.put({"a": "same", "b": "same", "c": "other", "held": "other"})
    protect_stage = {"type": "protect", "paths": "held"}
    documents = share.tag(protect_stage, STAGES[1] | {"prefer": []}, STAGES[3]).documents
    assert documents.filter("isRot")["name"].to_list() == ["b", "c", "held old", "old"]


def test_card_number_in_extension_is_masked(share):
    share.put({"card.4111111111111111": "text"}).tag({"type": "pii"})
    types = reshelve.History(share.history).query("by_type")
    assert (types.height, "4111111111111111" in types.write_json()) == (1, False)


def test_pii_text_coverage_and_name_problem_queries(migrated_share):
    kinds = migrated_share.run_query("pii_by_kind")
    assert kinds["status", "files"].rows() == [("found", 1), ("found", 1), ("unchecked", 1)]
    assert kinds["kind"].to_list()[:2] == ["EmailAddress", "UsSsn"]
    assert migrated_share.run_query("pii_by_folder", limit=1).rows() == [
        ("/HR", 6, 1, 4, 1, "EmailAddress, UsSsn")
    ]
    coverage = migrated_share.run_query("text_coverage").filter(extension="txt")
    assert dict(coverage["status", "files"].rows()) == {"complete": 8, "empty": 2}
    assert sorted(migrated_share.run_query("name_problems")["source_path"]) == [
        "CON",
        "HR/PLAN",
        "HR/Plan",
        "what?.txt",
    ]
    long_paths = migrated_share.run_query("name_problems", longest_path=23).filter(
        problem="the path is too long"
    )
    assert set(long_paths["source_path"]) == {path for path in SIZE if len(path) > 23}


def test_queries_mask_pii_in_paths_unless_unmasked(migrated_share):
    for name in reshelve_queries.load_queries():
        assert SSN not in migrated_share.run_query(name).write_json(), name
    assert SSN in migrated_share.run_query("largest", unmasked=True).write_json()


def test_compare_runs_lists_changes(share):
    first_run = share.put({"gone": "1", "edited": "2", "same": "3", "kept": "4", "twin": "4"}).run()
    (share.source / "gone").unlink()
    share.put({"edited": "22", "new": "5"}).run()
    share.run({"type": "filter", "keep": "'#{name}' != 'twin'"}, SKIP_DUPLICATES)
    history = reshelve.History(share.history)
    assert history.query("compare_runs")["change", "source_path"].rows() == [
        ("other outcome", "twin")
    ]
    assert history.query("compare_runs", since=first_run.id)["change", "source_path"].rows() == [
        ("added", "new"),
        ("edited", "edited"),
        ("other outcome", "twin"),
        ("removed", "gone"),
    ]
    assert history.query("overview", run=first_run.id).rows() == [("written", "file", 5, 5)]


def test_sql_file_binds_typed_parameters_without_injection(migrated_share):
    (file := migrated_share.folder / "my report.sql").write_text(
        "-- Mine.\r\n-- $least BIGINT = 100: Bytes.\r\n-- $named VARCHAR\r\n"
        "SELECT count(*) AS n, $named AS given, '$least' AS plain FROM files WHERE size >= $least;",
        "utf-8-sig",
    )
    arguments = ("query", file, "--history", migrated_share.history, "--json")
    assert run_cli(*arguments, "named=x'; --", "least=1000").json == [
        {"n": 3, "given": "x'; --", "plain": "$least"}
    ]
    result = run_cli(*arguments, "least=many", "lest=1")
    assert result.status == 2
    assert result.err.splitlines() == [
        'no parameter "lest"; did you mean "least"?',
        "least = many: should be of type BIGINT",
        'the parameter "named" has no default; pass named=...',
    ]
    assert "depth=INTEGER" in run_cli("query").out
