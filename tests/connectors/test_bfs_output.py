import os
import stat

import polars as pl
import pytest

from fixtures.support import (
    SUFFIX,
    TINY_LIMITS,
    build_assign_stage,
    get_column_by_path,
    hash_bytes,
    load_with_java,
    read_file_tree,
    require_public_data,
    run_cli,
)

TITLE_MAPPINGS = [{"source": "title", "target": "cm:title"}]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_real_documents_are_copied_exactly_and_java_loads_every_sidecar(share):
    documents = require_public_data("documents")
    assert run_cli("migrate", documents, share.out).status == 0
    originals = read_file_tree(documents)
    assert len(originals) == 422
    rows = share.sql("SELECT source_path, target, content_hash FROM latest WHERE kind = 'file'")
    delivered = share.delivered()
    assert len(delivered) == 422
    assert {source: delivered[target] for source, target, _ in rows} == originals
    assert all(digest == hash_bytes(originals[source]) for source, _, digest in rows)
    items = [path for path in share.out.rglob("*") if not path.name.endswith(SUFFIX)]
    for path, loaded in zip(items, load_with_java(f"{p}{SUFFIX}" for p in items), strict=True):
        assert set(loaded) == {"type", "cm:name", "cm:created", "cm:modified"}
        assert loaded["cm:name"] == path.name
        assert loaded["type"] == ("cm:folder" if path.is_dir() else "cm:content")


def test_java_loads_titles_with_special_characters_unchanged(share):
    titles = [
        "R&D <draft>",
        "a\x0bb",
        "party 🎉",
        "\r\n\t ]]> \"'",
        "𠮷\x00\x1f&amp;",
        "\ufeff\x85\u2028",
    ]
    share.put({str(n): "x" for n in range(len(titles))})
    title = pl.col("name").replace_strict({str(n): t for n, t in enumerate(titles)}, default=None)
    share.run(build_assign_stage(title=title), mappings=TITLE_MAPPINGS)
    loaded = load_with_java(share.out / f"{n}{SUFFIX}" for n in range(len(titles)))
    assert [entries["cm:title"] for entries in loaded] == titles
    assert share.sidecar("2")["cm:title"] == "party 🎉"


def test_value_that_java_cannot_load_fails_document(share):
    run = share.put({"a": "x"}).run(build_assign_stage(title="\uffff"), mappings=TITLE_MAPPINGS)
    assert "cm:title contains U+FFFF" in get_column_by_path(run, "reason")["a"]
    assert not share.out.exists()


def test_list_is_joined_unless_a_value_contains_the_separator(share):
    authors = (
        pl.when(pl.col("name") == "a")
        .then(pl.lit(["Pat", "Lee"]))
        .otherwise(pl.lit(["Example, Pat"]))
    )
    run = share.put({"a": "x", "b": "y"}).run(
        build_assign_stage(title=authors), mappings=TITLE_MAPPINGS
    )
    assert share.sidecar("a")["cm:title"] == "Pat,Lee"
    assert "cm:title contains a comma" in get_column_by_path(run, "reason")["b"]


def test_sidecars_contain_unmapped_fields_only_with_include_unmapped(share):
    share.put({"a": "x", "b": "x"}, date=(2020, 1, 2))
    mapped = [{"source": "isDuplicate", "target": "fin:duplicate"}]
    share.run({"type": "duplicates"}, mappings=mapped)
    assert share.sidecar("b").keys() == {
        "type",
        "cm:name",
        "cm:created",
        "cm:modified",
        "fin:duplicate",
    }
    assert [share.sidecar(name)["fin:duplicate"] for name in "ab"] == ["false", "true"]
    share.run({"type": "duplicates"}, output={"include_unmapped": True})
    assert share.sidecar("b")["baseParentID"] == str(share.source / "a")
    assert "baseParentID" not in share.sidecar("a")


def test_created_date_falls_back_to_modified_date(share):
    share.put({"a": "x"}, date=(2020, 1, 2)).run(
        build_assign_stage(created=pl.when(False).then("created"))
    )
    assert share.sidecar("a")["cm:created"] == "2020-01-02T00:00:00.000Z"


def test_copy_keeps_source_mtime_in_nanoseconds(share):
    share.put({"a": "x"})
    os.utime(share.source / "a", ns=(0, 1_234_567_890_123_456_789))
    share.run()
    assert (share.out / "a").stat().st_mtime_ns == (share.source / "a").stat().st_mtime_ns


def test_colliding_names_get_unique_stable_targets(share):
    names = [
        "Plan.txt",
        "PLAN.txt",
        "caf\u00e9.txt",
        "cafe\u0301.txt",
        "Legal/a",
        "legal/b",
        "LEGAL",
    ]
    first_targets = get_column_by_path(share.put({name: name for name in names}).run(), "target")
    assert {first_targets[name]: name.encode() for name in names} == share.delivered()
    assert first_targets["PLAN.txt"] == "PLAN.txt"
    assert first_targets["Plan.txt"] == "Plan (2).txt"
    assert (first_targets["Legal/a"], first_targets["legal/b"], first_targets["LEGAL"]) == (
        "Legal/a",
        "legal (2)/b",
        "LEGAL (3)",
    )
    # New files that would have sorted first get numbered names instead.
    second_run = share.put({"PLAN.TXT": "new", "LEGAl/c": "new", "Plan (2).txt": "new"}).run(
        sizes=TINY_LIMITS
    )
    assert first_targets.items() <= get_column_by_path(second_run, "target").items()
    assert len(share.delivered()) == len(names) + 3
    assert {get_column_by_path(second_run)[name] for name in names} == {"unchanged"}


@pytest.mark.parametrize(
    ("name", "file_name", "repository_name"),
    [
        (".profile", "_profile", ".profile"),
        ("plan.v2", "plan_v2", "plan.v2"),
        ("plan.v1.1", "plan_v1.1", "plan.v1.1"),
        ("x.metadata.properties.xml", "x.metadata_properties.xml", "x.metadata.properties.xml"),
        ("Example Ltd.", "Example Ltd", "Example Ltd"),
        ('Plan: "B"?.txt', "Plan_ _B__.txt", "Plan_ _B__.txt"),
        ("two\nlines ", "two_lines", "two_lines"),
        ("...", "_", "_"),
        ("n" * 246 + ".txt", "n" * 226 + "~.txt", "n" * 246 + ".txt"),
        ("é" * 125, "é" * 115 + "~", "é" * 125),
    ],
)
def test_file_and_directory_names_are_sanitized_for_importer(
    share, name, file_name, repository_name
):
    run = share.put({f"{name}/{name}": "x"}).run()
    assert share.delivered() == {f"{file_name}/{file_name}": b"x"}
    assert share.sidecar(file_name)["cm:name"] == repository_name
    assert share.sidecar(f"{file_name}/{file_name}")["cm:name"] == repository_name
    assert get_column_by_path(run, "name") == {f"{name}/{name}": name}


def test_sanitized_name_is_numbered_on_collision_and_keeps_cm_name(share):
    share.put({".profile": "1", "_profile": "2", "x": "3", "x" + SUFFIX: "4"}).run()
    assert share.delivered() == {
        "_profile (2)": b"1",
        "_profile": b"2",
        "x": b"3",
        "x.metadata_properties.xml": b"4",
    }
    assert share.sidecar("_profile (2)")["cm:name"] == ".profile"


def test_names_are_sanitized_after_last_rename(share):
    share.put({"1-23.pdf": "a", "12-3.pdf": "b", "c": "c"})
    cleansed = pl.col("name").str.replace_all("-", "").replace("c", 'Plan: "B".txt')
    share.run(build_assign_stage(name=cleansed))
    assert share.delivered() == {"123.pdf": b"a", "123 (2).pdf": b"b", "Plan_ _B_.txt": b"c"}


@pytest.mark.parametrize("path", ["../../x", "/../x", "..\\..\\x", "//x//", "", ".", "/x/\0"])
def test_path_traversal_stays_inside_output_directory(share, path):
    share.put({"a/b": "content"}).run(build_assign_stage(path=path, name="../" + path))
    assert list(share.delivered().values()) == [b"content"]
    assert {entry.name for entry in share.folder.iterdir()} == {"share", "out", "history"}
    assert share.verify().ok


def test_mapped_name_is_sanitized_and_made_unique(share):
    share.put({"a": "1", "b": "2"}).run(
        build_assign_stage(title="same?"), mappings=[{"source": "title", "target": "cm:name"}]
    )
    assert [share.sidecar(name)["cm:name"] for name in sorted(share.delivered())] == [
        "same_",
        "same_ (2)",
    ]


def test_dry_run_warns_of_large_directory(share):
    share.put({f"{n % 10}/{n}": "" for n in range(3000)})
    assert not share.run(dry_run=True).warnings
    (warning,) = share.run(build_assign_stage(path="/2020/1"), dry_run=True).warnings
    assert "/2020/1 contains 3,000 items" in warning


def test_directory_without_deliverable_files_is_not_created(share):
    run = share.put({"junk/a.tmp": "x", "b": "y"}).run(
        {"type": "trivial", "extensions": "tmp", "action": "skip"}
    )
    assert get_column_by_path(run, kind="folder") == {"junk": "skipped"}
    assert not (share.out / "junk").exists()


def test_output_permissions_are_no_wider_than_source(share):
    modes = {
        "own": 0o600,
        "team": 0o640,
        "all": 0o644,
        "setuid": 0o4755,
        "hr/pay": 0o644,
        "hr": 0o750,
    }
    share.put(dict.fromkeys(list(modes)[:-1], "x"))
    for name, mode in modes.items():
        (share.source / name).chmod(mode)
    share.run()
    expected = {
        "own": 0o600,
        "team": 0o600,
        "all": 0o644,
        "setuid": 0o755,
        "hr/pay": 0o600,
        "hr": 0o700,
    }
    assert {name: get_mode(share.out / name) for name in modes} == expected
    assert get_mode(share.out / f"team{SUFFIX}") == 0o600


def test_permissions_revoked_in_source_are_revoked_in_output(share):
    share.put({"hr/pay": "x"}).run()
    (share.source / "hr").chmod(0o700)
    assert set(get_column_by_path(share.run(), kind=None).values()) == {"unchanged"}
    assert [get_mode(share.out / name) for name in ("hr", "hr/pay", f"hr/pay{SUFFIX}")] == [
        0o700,
        0o600,
        0o600,
    ]


def test_private_source_root_creates_private_output_root(share):
    share.put({"a": "x"}).source.chmod(0o700)
    share.run()
    assert (get_mode(share.out), get_mode(share.out / "a")) == (0o700, 0o600)
