import os
import re
import subprocess
import zipfile
from datetime import UTC, datetime

import pytest

import reshelve
from fixtures.support import (
    BFS,
    PMONKS,
    SUFFIX,
    TINY_LIMITS,
    build_sidecar_xml,
    get_column_by_path,
    load_with_java,
    read_file_tree,
    require_program,
    require_public_data,
    run_cli,
    stat_tree,
)

TREES = [
    "CustomModelTests/import",
    "DuplicateName",
    "MetadataTests",
    "MultiPassTests/pass1",
    "MultiPassTests/pass2",
    "VersionTests",
]


def read_tree(directory):
    """Return the content files in `directory`, and its sidecars as Java parses them."""
    files = read_file_tree(directory)
    sidecars = [name for name in files if re.search(re.escape(SUFFIX) + r"(\.v[\d.]+)?$", name)]
    loaded = load_with_java([files.pop(name) for name in sidecars])
    return files, dict(zip(sidecars, loaded, strict=True))


@pytest.mark.parametrize("tree", TREES)
def test_public_trees_keep_content_versions_and_properties(share, tree):
    directory = require_public_data("bfs") / tree
    assert share.run(source={**BFS, "path": directory}, output=PMONKS).ok
    files, sidecars = read_tree(directory)
    new_files, new_sidecars = read_tree(share.out)
    if tree == "DuplicateName":
        # Two documents have the same cm:name, so the second gets a number.
        names = {"file1.txt": "conflictedFilename.txt", "file2.txt": "conflictedFilename (2).txt"}
        sidecars["file2.txt" + SUFFIX]["cm:name"] = names["file2.txt"]
    else:
        names = {"renamedFile.txt": "renamedFileWasRenamed.txt"}
    assert new_files == {names.get(name, name): data for name, data in files.items()}
    for name, entries in sidecars.items():
        owner = name.removesuffix(SUFFIX)
        assert (
            entries.items()
            <= new_sidecars[names[owner] + SUFFIX if owner in names else name].items()
        )
    assert reshelve.check(share.out, profile="pmonks").problems.rows() == []
    assert share.verify(source=True).problems.rows() == []
    rerun = share.run(source={**BFS, "path": directory}, output=PMONKS, sizes=TINY_LIMITS)
    assert set(rerun.record.outcomes) == {"unchanged"}


def test_alfresco_profile_renumbers_minor_versions_in_order(share):
    directory = require_public_data("bfs") / "VersionTests"
    run = share.run(source={**BFS, "path": directory})
    targets, labels = (
        get_column_by_path(run, "target", None),
        get_column_by_path(run, "version_id", None),
    )
    for n, label in enumerate(["0", "0.1", "0.2", "1.0", "1.1", "2.0", "2.999", "999.999"], 1):
        name = f"majorMinor.txt.v{label}"
        assert (targets[name], labels[name]) == (f"majorMinor.txt.v{n}", label)
        assert (share.out / targets[name]).read_bytes() == (directory / name).read_bytes()
    headless = [f"majorMinorNoHead.txt.v{n}" for n in ("0", "1", "1.05", "1.1", "1.12", "2")]
    assert [targets[n].removeprefix("majorMinorNoHead.txt") for n in headless] == [
        *(f".v{n}" for n in range(1, 6)),
        "",
    ]
    assert targets["fileWithSparseVersions.txt.v7"] == "fileWithSparseVersions.txt.v7"
    failed = {
        name.split(".")[0]
        for name, o in get_column_by_path(run, kind=None).items()
        if o == "failed"
    }
    assert failed == {
        "directoryWithMetadataVersions",
        "metadataOnly",
        "orphanMetadataVersion",
        "versionsOfMetadataOnly",
    }
    assert get_column_by_path(run, kind="folder")["directoryWithMetadataVersions"] == "written"
    assert reshelve.check(share.out).problems.rows() == []


def test_sidecar_sets_name_dates_type_and_fields(share):
    entries = build_sidecar_xml(
        type="ex:invoice",
        cm_name="Invoice: 7.pdf",
        cm_created="2001-02-03T04:05:06.789+01:00",
        cm_modified="2009-01-01",
        ex_InvoiceNo="0042",
    )
    share.put(
        {"d/x": "1", "d/x" + SUFFIX: entries, "d" + SUFFIX: build_sidecar_xml(cm_name="Bills")}
    )
    initial_state = stat_tree(share.source)
    row = share.run(source=BFS).documents.row(1, named=True)
    assert (row["source_path"], row["path"], row["name"]) == ("d/x", "/Bills", "Invoice: 7.pdf")
    assert row["created"] == datetime(2001, 2, 3, 3, 5, 6, 789000, UTC)
    assert (row["object_type"], row["mime_type"]) == ("ex:invoice", "application/pdf")
    assert row["ex:InvoiceNo"] == "0042"
    assert share.sidecar("Bills/Invoice_ 7.pdf")["cm:created"] == "2001-02-03T04:05:06.789+01:00"
    assert stat_tree(share.source) == initial_state


@pytest.mark.parametrize("suffix", [".metadata.properties", ".metadata.properties.properties"])
def test_3sixty_sidecars_are_read_in_both_formats(share, suffix):
    xml = build_sidecar_xml({"type": "document", "document.name": "é", "separator": ","}, head="")
    properties_text = b"type=document\ndocument.name=\\u00e9\nseparator=,\n"
    share.put({"a": "1", "a" + SUFFIX: xml, "b": "2", "b" + suffix: properties_text})
    run = share.run(source=BFS, mappings=[{"source": "document.name", "target": "cm:title"}])
    assert share.delivered() == {"a": b"1", "b": b"2"}
    for name in "ab":
        assert (share.sidecar(name)["type"], share.sidecar(name)["cm:title"]) == ("cm:content", "é")
    assert '"document.name"' in run.warnings[0]


def test_document_with_sidecar_suffix_is_delivered(share):
    files = {"a": "1", "a.metadata.properties": "x=1", "b.metadata.properties": "Notes"}
    share.put(
        {
            **files,
            "a" + SUFFIX: build_sidecar_xml(),
            "plan.v2": "3",
            "plan.v2" + SUFFIX: build_sidecar_xml(),
        }
    )
    run = share.run(source=BFS)
    assert get_column_by_path(run, "name") == {name: name for name in (*files, "plan.v2")}
    assert len(share.delivered()) == 4


@pytest.mark.parametrize("invalid_sidecar", ["", "<properties>", "not XML", None])
def test_unreadable_sidecar_fails_document_until_fixed(share, invalid_sidecar):
    share.put({"a": "1", "a.v1": "0", "b": "2"})
    if invalid_sidecar is None:
        os.symlink("b", share.source / ("a" + SUFFIX))
    else:
        share.put({"a" + SUFFIX: invalid_sidecar})
    run = share.run(source=BFS)
    assert get_column_by_path(run, kind=None) == {"a": "failed", "a.v1": "failed", "b": "written"}
    assert f"its sidecar a{SUFFIX} cannot be read" in get_column_by_path(run, "reason")["a"]
    (share.source / ("a" + SUFFIX)).unlink()
    share.put({"a" + SUFFIX: build_sidecar_xml(cm_title="t"), "c": "new"})
    rerun = share.run(source=BFS, retry_failed=True)
    assert get_column_by_path(rerun, kind=None) == {
        "a": "written",
        "a.v1": "written",
        "b": "unchanged",
    }
    assert share.sidecar("a")["cm:title"] == "t"


@pytest.mark.parametrize("process_folders", [True, False])
def test_retry_rereads_directories_only_with_process_folders(share, process_folders):
    source = {**BFS, "process_folders": process_folders}
    share.put(
        {"d/a": "1", "d" + SUFFIX: build_sidecar_xml(cm_title="old"), "b": "2", "b" + SUFFIX: "<"}
    )
    share.run(source=source)
    share.put({"d" + SUFFIX: build_sidecar_xml(cm_title="new")}).run(
        source=source, retry_failed=True
    )
    assert share.sidecar("d").get("cm:title") == ("new" if process_folders else None)
    assert share.delivered() == {"d/a": b"1"}


def test_directory_with_corrupted_sidecar_keeps_name_and_metadata(share):
    share.put({"d/a": "1", "d" + SUFFIX: build_sidecar_xml(cm_name="A/B", cm_title="t")}).run(
        source=BFS
    )
    initial_state = read_file_tree(share.out)
    assert share.sidecar("A_B")["cm:title"] == "t"
    for _ in range(2):
        run = share.put({"d" + SUFFIX: "<"}).run(source=BFS, prune=True)
        assert (get_column_by_path(run, kind=None), read_file_tree(share.out)) == (
            {"d": "failed", "d/a": "unchanged"},
            initial_state,
        )


def test_batch_names_among_other_files_are_ordinary_items(share):
    files = {"batch-00001/a": "1", "batch-00002.zip": "2", "notes": "3"}
    share.put(files).run(source=BFS)
    assert set(share.delivered()) == set(files)


def test_zip_from_zip_command_keeps_non_ascii_names(share):
    share.put({"Müller/Übersicht": "1"})
    subprocess.run([require_program("zip"), "-qr", "../a.zip", "."], cwd=share.source, check=True)
    share.run(source={**BFS, "path": share.folder / "a.zip"})
    assert set(share.delivered()) == {"Müller/Übersicht"}


def test_process_files_false_delivers_only_directories(share):
    share.put({"d/e/a": "1", "d/e/a.v1": "0", "d" + SUFFIX: build_sidecar_xml(cm_title="t")})
    run = share.run(source={**BFS, "process_files": False})
    assert set(read_file_tree(share.out)) == {"d" + SUFFIX, "d/e" + SUFFIX}
    assert run.record.left_out == 2


def test_patterns_select_whole_version_series(share):
    share.put({"a.pdf": "1", "a.pdf.v1": "0", "b.pdf.v1": "2", "c.txt": "3", "c.txt.v1": "4"})
    share.run(source={**BFS, "include": "*.pdf"})
    assert set(share.delivered()) == {"a.pdf", "a.pdf.v1", "b.pdf"}
    assert share.verify(source=True).ok


def test_keys_keep_case_unless_lowercase_keys_is_set(share):
    share.put({"a": "1", "a" + SUFFIX: build_sidecar_xml(ex_No="7"), "b": "2"})
    share.put({"b" + SUFFIX: build_sidecar_xml(ex_No="7", ex_no="8")})
    assert share.run(source=BFS).ok
    assert (share.sidecar("b")["ex:No"], share.sidecar("b")["ex:no"]) == ("7", "8")
    run = share.run(source={**BFS, "lowercase_keys": True})
    assert (share.sidecar("a")["ex:no"], "ex:No" in share.sidecar("a")) == ("7", False)
    assert "differ only in case" in get_column_by_path(run, "reason")["b"]


@pytest.mark.parametrize("separator", ["|", r"\|", r"\s*[|;]\s*"])
def test_lists_are_split_at_declared_separator(share, separator):
    entries = build_sidecar_xml(
        separator=separator, ex_by="Example, Pat|Sample, Lee", cm_title="Costs, 2009"
    )
    share.put({"a": "1", "a" + SUFFIX: entries})
    multi_valued_source = {**BFS, "multi_valued": ["ex:by"]}
    assert get_column_by_path(share.tag(source=multi_valued_source), "ex:by") == {
        "a": ["Example, Pat", "Sample, Lee"]
    }
    assert "multi_valued" in get_column_by_path(share.run(source=BFS), "reason")["a"]
    assert (
        "ex:by contains a comma"
        in get_column_by_path(share.run(source=multi_valued_source), "reason")["a"]
    )
    share.run(source=BFS, output=PMONKS)
    assert share.sidecar("a")["separator"] == separator.replace("|", r"\|", separator == "|")
    share.run(source=multi_valued_source, output={**PMONKS, "separator": ";"})
    assert share.sidecar("a")["ex:by"] == "Example, Pat;Sample, Lee"
    assert share.sidecar("a")["cm:title"] == "Costs, 2009"


def test_mappings_merge_with_source_properties(share):
    source_sidecar = build_sidecar_xml(
        type="ex:memo", aspects="cm:titled, cm:author", cm_title="old", ex_t="new"
    )
    share.put(
        {
            "d/a.pdf": "1",
            "d/b": "2",
            "d/a.pdf" + SUFFIX: source_sidecar,
            "d/b" + SUFFIX: source_sidecar,
        }
    )
    share.put({"d" + SUFFIX: build_sidecar_xml(cm_title="folder")})
    is_pdf = "endsWith('#{name}', '.pdf')"
    mappings = [
        {"source": "ex:t", "target": "cm:title", "when": is_pdf},
        {"kind": "type", "target": "ex:report", "when": is_pdf},
        {"kind": "aspect", "target": "ex:seen", "when": is_pdf},
    ]
    share.run(source=BFS, mappings=mappings)
    keys = ("type", "aspects", "cm:title")
    assert [[share.sidecar(name).get(key) for key in keys] for name in ("d/a.pdf", "d/b", "d")] == [
        ["ex:report", "cm:titled,cm:author,ex:seen", "new"],
        ["ex:memo", "cm:titled, cm:author", "old"],
        ["cm:folder", None, "folder"],
    ]
    share.run(source=BFS, mappings=mappings, output={"include_unmapped": False})
    assert share.sidecar("d/b").keys() == {"type", "cm:name", "cm:created", "cm:modified"}


def test_stages_can_change_name_or_date_by_property_or_column(share):
    share.put({"a": "1", "a" + SUFFIX: build_sidecar_xml(cm_name="a", cm_modified="2001-01-01")})
    rename = {"type": "set", "field": "cm:name", "expression": "'b'"}
    share.run(
        rename, {"type": "set", "field": "modified", "expression": "'2002-02-02'"}, source=BFS
    )
    assert share.sidecar("b")["cm:modified"] == "2002-02-02T00:00:00.000Z"


def test_misspelt_field_is_refused_before_writing(share):
    share.put({"a": "1", "a" + SUFFIX: build_sidecar_xml(ex_Customer="7")})
    job = share.job_file('[[mapping]]\nsource = "ex:Custmer"\ntarget = "cm:title"')
    job.write_text(job.read_text().replace("filesystem", "bfs"))
    result = run_cli("run", job)
    assert (result.status, share.out.exists()) == (2, False)
    assert 'did you mean "ex:Customer"' in result.err


def test_edited_sidecar_is_detected_and_removed_key_stays_known(share):
    mappings = [{"source": "ex:t", "target": "cm:title"}]
    share.put({"a": "1", "a" + SUFFIX: build_sidecar_xml(ex_t="old"), "b": "2"})
    share.run(source=BFS, mappings=mappings)
    share.put({"a" + SUFFIX: build_sidecar_xml()})
    assert share.verify(source=True).problems["path"].to_list() == ["a"]
    assert get_column_by_path(share.run(source=BFS, mappings=mappings)) == {
        "a": "written",
        "b": "unchanged",
    }
    assert share.changes() == [("changed", "a")]
    assert "cm:title" not in share.sidecar("a")


def test_private_sidecar_creates_private_copy(share):
    share.put({"a": "1", "a" + SUFFIX: build_sidecar_xml()})
    (share.source / ("a" + SUFFIX)).chmod(0o600)
    share.run(source=BFS)
    assert (share.out / ("a" + SUFFIX)).stat().st_mode & 0o77 == 0


def test_too_many_keys_are_refused(share):
    share.put({"a": "1", "a" + SUFFIX: build_sidecar_xml({f"k{n}": "" for n in range(2001)})})
    with pytest.raises(reshelve.Refused, match="2,001 distinct keys"):
        share.run(source=BFS)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zip_with_unsafe_duplicate_or_corrupt_members_reports_each(share):
    path = share.folder / "export.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("../up", "/abs", "d/é", "twice", "twice", "bad"):
            archive.writestr(name, name.upper() * 9, zipfile.ZIP_STORED if name == "bad" else None)
        archive.writestr("d/é" + SUFFIX, build_sidecar_xml(cm_title="t"))
    path.write_bytes(path.read_bytes().replace(b"BADBAD", b"BADBAT", 1))
    run = share.run(source={**BFS, "path": path})
    assert set(share.delivered()) == {"_/up", "abs", "d/é"}
    assert share.sidecar("d/é")["cm:title"] == "t"
    assert "two members" in get_column_by_path(run, "reason")["twice"]
    assert "corrupt" in get_column_by_path(run, "reason")["bad"]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(reshelve.Refused, match="not a directory or a valid zip"):
        share.run(source={**BFS, "path": path})
