"""Property tests of the guarantees, for any share and rules, with several batches and workers."""

import os
import unicodedata
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from fixtures.support import (
    SKIP_DUPLICATES,
    SKIP_TMP,
    SUFFIX,
    TINY_LIMITS,
    build_assign_stage,
    create_temporary_share,
    get_column_by_path,
    read_file_tree,
    stat_tree,
)

PATH_SEGMENT = st.sampled_from(
    [
        "a",
        "A",
        "a (2)",
        "é",
        "e\u0301",
        ".a",
        "_a",
        "a.",
        "b.tmp",
        "B.TMP",
        "c.v1",
        "a" + SUFFIX,
        "\udce9",
    ]
)
CONTENT = st.sampled_from([b"", b"one", b"one", b"two", b"three", "folder", "link"])
TREE = st.dictionaries(
    st.lists(PATH_SEGMENT, min_size=1, max_size=3).map("/".join), CONTENT, min_size=5, max_size=16
)
RULES = st.lists(
    st.sampled_from(
        [
            SKIP_DUPLICATES,
            {**SKIP_DUPLICATES, "keep": "shortest_path", "scope": "enterprise"},
            SKIP_TMP,
            {"type": "trivial", "names": ["a"], "action": "fail"},
            {"type": "hash", "algorithm": "md5"},
            build_assign_stage(path="/../flat"),
        ]
    ),
    max_size=3,
)


def create_tree(share, tree):
    for name, content in tree.items():
        if any(other.startswith(name + "/") for other in tree) or content == "folder":
            share.put({name: None})
        elif content == "link":
            share.put({os.path.dirname(name): None})
            (share.source / name).symlink_to(share.folder)
        else:
            share.put({name: content}, date=(2020, 1, 1))


def read_source_bytes(row):
    with open(row["id"].replace("\ufffdE9", "\udce9"), "rb") as file:
        return file.read()


@given(TREE, RULES, st.integers(1, 3))
def test_every_item_has_a_row_and_every_copy_matches_its_source(tree, rules, workers):
    with create_temporary_share() as share:
        create_tree(share, tree)
        before = stat_tree(share.source)
        rows = share.run(*rules, sizes=TINY_LIMITS, workers=workers).documents.to_dicts()

        assert stat_tree(share.source) == before
        assert set(os.listdir(share.folder)) <= {"share", "out", "history"}
        assert len({row["id"] for row in rows}) == len(rows) == len(before) - 1
        assert sum(row["size"] or 0 for row in rows) == sum(
            map(len, read_file_tree(share.source).values())
        )

        delivered = share.delivered()
        files = [row for row in rows if row["kind"] == "file"]
        assert sorted(delivered) == sorted(
            row["target"] for row in files if row["outcome"] == "written"
        )
        for row in files:
            if row["outcome"] == "written":
                assert delivered[row["target"]] == read_source_bytes(row)
            elif row["stage"].startswith("duplicates"):
                assert delivered[row["delivered_as"]] == read_source_bytes(row) != b""
            else:
                assert row["stage"].startswith("trivial")
        if SKIP_DUPLICATES in rules:
            contents = [content for content in delivered.values() if content]
            assert len(set(contents)) == len(contents)

        targets = [
            p.relative_to(share.out) for p in share.out.rglob("*") if not p.name.endswith(SUFFIX)
        ]
        for get_name in (lambda p: p.name, lambda p: share.sidecar(str(p))["cm:name"]):
            assert len(
                {(p.parent, unicodedata.normalize("NFC", get_name(p)).casefold()) for p in targets}
            ) == len(targets)


@given(TREE, RULES, st.randoms())
def test_plan_is_independent_of_batching_and_worker_count(tree, rules, random):
    def get_plan(run):
        rows = run.documents.select(
            "source_path", "outcome", "stage", "reason", "target", "delivered_as"
        )
        return [
            (path, outcome.replace("planned", "written"), *rest)
            for path, outcome, *rest in rows.rows()
        ]

    with create_temporary_share() as first_share, create_temporary_share() as other:
        create_tree(first_share, tree)
        create_tree(other, dict(random.sample(list(tree.items()), len(tree))))
        planned = get_plan(first_share.run(*rules, dry_run=True))
        sizes = replace(TINY_LIMITS, batch_rows=random.randint(2, 9))
        actual = get_plan(other.run(*rules, sizes=sizes, workers=3))
        assert actual == [
            tuple(v and v.replace(str(first_share.folder), str(other.folder)) for v in row)
            for row in planned
        ]


@given(
    TREE,
    RULES,
    st.dictionaries(
        st.sampled_from(["a", "A", "é", "_a", "c_v1", "a (2)" + SUFFIX]),
        st.sampled_from([b"one", b"x"]),
    ),
)
def test_foreign_files_in_the_output_are_not_modified(tree, rules, foreign_files):
    with create_temporary_share() as share:
        create_tree(share, tree)
        share.out.mkdir()
        for name, content in foreign_files.items():
            (share.out / name).write_bytes(content)
        before = stat_tree(share.out)
        for _ in range(2):
            run = share.run(*rules, sizes=TINY_LIMITS, prune=True)
            assert {p: s for p, s in before.items() if p != share.out}.items() <= stat_tree(
                share.out
            ).items()
            for row in run.documents.filter(kind="file").to_dicts():
                if delivered_path := row["target"] or row["delivered_as"]:
                    assert (share.out / delivered_path).read_bytes() == read_source_bytes(row)
                else:
                    assert row["outcome"] == "failed" or row["stage"].startswith("trivial")
        assert "written" not in get_column_by_path(run).values()
