import csv
import os
import shutil
import subprocess
import zipfile

import fastexcel
import polars as pl
import pytest
import xlsxwriter

import reshelve
from fixtures.support import (
    BFS,
    SKIP_DUPLICATES,
    build_assign_stage,
    build_zip_bytes,
    get_column_by_path,
    require_program,
    run_cli,
)
from reshelve import review
from reshelve.reviews import selection
from reshelve.runtime.context import BatchLimits
from reshelve_stages import Review

DECISION, NEW_NAME, NEW_FOLDER, ID = "Keep or skip", "New name", "New folder", "Review id"
FILES = {
    "top.txt": "top",
    "Finance/a.txt": "a",
    "Finance/Old/b.txt": "bb",
    "Finance/Old/Tax/c.txt": "ccc",
    "Finance 2/d.txt": "dddd",
    "HR/e.txt": "a",
}


def read_workbook_rows(path):
    """Return the rows of the workbook at `path`, keyed by document path."""
    rows = fastexcel.read_excel(path).load_sheet(0, header_row=5, dtypes="string").to_polars()
    return {f"{row['Folder']}/{row['Name']}".lstrip("/"): row for row in rows.to_dicts()}


def export_review(share, name="sent.xlsx", **options):
    review(share.folder / name, history=share.history, **options)
    return read_workbook_rows(share.folder / name)


def scan_and_export_review(share, files=FILES, **options):
    reshelve.scan(share.put(files).source, history=share.history)
    return export_review(share, **options)


def write_decisions(share, rows, decisions, name="back.csv"):
    """Write `rows` as CSV with `decisions` (a decision or cell values, by path); return its
    path.
    """
    path = share.folder / name
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(next(iter(rows.values()))))
        writer.writeheader()
        for key, row in rows.items():
            cells = decisions.get(key, {})
            writer.writerow(row | (cells if isinstance(cells, dict) else {DECISION: cells}))
    return path


def get_skipped_paths(run):
    return {path for path, outcome in get_column_by_path(run).items() if outcome == "skipped"}


def test_workbook_lists_documents_with_metadata(share):
    share.put({"HR/old.tmp": "12345"}, date=(2001, 2, 3))
    rows = scan_and_export_review(share)
    assert list(rows) == [*list(FILES)[:5], "HR/e.txt", "HR/old.tmp"]
    old_row = rows["HR/old.tmp"]
    assert (old_row["Size"], old_row["Last modified"][:10]) == ("5", "2001-02-03")
    assert old_row["Flags"] == "obsolete, trivial"
    assert old_row["Owner"] == (share.source / "HR/old.tmp").owner()
    assert len(export_review(share, "flagged.xlsx", flagged=True)) == 2
    sheet = zipfile.ZipFile(share.folder / "sent.xlsx").read("xl/worksheets/sheet1.xml").decode()
    for part in ('state="frozen"', '<autoFilter ref="A6:J13"', 'sqref="C7:C13"', '"keep,skip"'):
        assert part in sheet


def test_directory_rows_aggregate_subtree_to_depth(share):
    rows = scan_and_export_review(share, FILES | {"Finance/Old/Tax/x.tmp": "tmp"}, folders=2)
    assert [(path, row["Documents"], row["Size"]) for path, row in rows.items()] == [
        ("top.txt", "1", "3"),
        ("Finance", "4", "9"),
        ("Finance/Old", "3", "8"),
        ("Finance 2", "1", "4"),
        ("HR", "1", "1"),
    ]
    assert rows["Finance/Old"]["Flags"] == "1 trivial"


def test_names_stay_text_and_personal_data_is_masked(share):
    names = ["=1+1", "{=A1}", "0042", "mailto:x", "a\x01b", "pat@example.org/pat@example.org.txt"]
    share.put(dict.fromkeys(names, "x")).tag({"type": "pii", "check": "ALL_PROPS"})
    assert set(export_review(share, "plain.xlsx", unmasked=True)) == set(names)
    written = review(share.folder / "new" / "r.xlsx", split=True, history=share.history)
    for path in written:
        workbook = zipfile.ZipFile(path)
        workbook_text = path.name + "".join(
            workbook.read(name).decode() for name in workbook.namelist()
        )
        assert "example.org" not in workbook_text
        assert (
            "<f" not in workbook.read("xl/worksheets/sheet1.xml").decode().split("</sheetData>")[0]
        )
    (masked_rows,) = (read_workbook_rows(path) for path, rows in written.items() if rows == 1)
    decisions_file = write_decisions(share, masked_rows, dict.fromkeys(masked_rows, "skip"))
    assert get_skipped_paths(share.tag(Review(file=decisions_file))) == {names[-1]}


def test_split_writes_workbook_per_top_directory_without_overwriting(share):
    reshelve.scan(share.put(FILES | {"hr/f": "f", "a:b/g": "g"}).source)
    arguments = ("review", "--split", "--out", share.folder / "new" / "r.xlsx")
    assert "r - Finance.xlsx: 3 rows" in run_cli(*arguments).out
    workbooks = {path.stem[4:]: path for path in (share.folder / "new").iterdir()}
    assert set(workbooks) == {"Finance", "Finance 2", "HR", "hr (2)", "a_b", "top level"}
    for name in workbooks.keys() - {"HR"}:
        workbooks[name].unlink()
    workbooks["HR"].write_text("decisions")
    second_result = run_cli(*arguments)
    assert (second_result.status, "r - HR.xlsx exists" in second_result.err) == (2, True)
    assert [path.read_text() for path in (share.folder / "new").iterdir()] == ["decisions"]


def test_invalid_workbook_request_is_refused_and_writes_nothing(share, monkeypatch):
    share.put(FILES).tag()
    monkeypatch.setattr(selection, "MAX_ROWS", 5)
    for name, options, message in [
        ("r.xlsx", {}, "would have 6 rows"),
        ("r.csv", {}, "ends in .xlsx"),
        ("r.xlsx", {"flagged": True}, "no flagged documents"),
        ("share/top.txt/r.xlsx", {"folders": 1}, "cannot write"),
    ]:
        with pytest.raises(reshelve.Refused, match=message):
            export_review(share, name, **options)
    assert not [*share.folder.glob("r.*"), *share.history.glob("reviews/*")]


def test_decisions_survive_reordering_and_libreoffice_conversion(share):
    rows = scan_and_export_review(share, FILES | {"0042": "n", "1-2": "m"})
    decisions = {"0042": " SKIP\xa0", "1-2": "s", "HR/e.txt": "Skip.", "top.txt": "Keep"}
    row_keys = [key for key in reversed(rows) if key != "Finance/a.txt"]
    with xlsxwriter.Workbook(share.folder / "edited.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(2, 1, [ID, "Who", "keep or  SKIP", "Name"])
        for row_index, key in enumerate(row_keys, 3):
            sheet.write_row(
                row_index, 1, [rows[key][ID], "Pat", decisions.get(key), rows[key]["Name"], "?"]
            )
        sheet.set_row(4, options={"hidden": True})
        sheet.write(20, 2, "checked on Monday")
        workbook.add_worksheet().write_row(0, 0, [DECISION, "Count"])
        workbook.add_worksheet()
    # When a CSV file is opened, LibreOffice converts names to numbers and dates.
    write_decisions(share, rows, decisions | {"0042": "skip"}, "typed.csv")
    profile = f"-env:UserInstallation={(share.folder / 'profile').as_uri()}"
    for output_format in ("xlsx", "ods", "csv:Text - txt - csv (StarCalc):59,34,76"):
        arguments = [
            require_program("soffice"),
            profile,
            "--headless",
            "--convert-to",
            output_format,
            "--outdir",
            "re",
        ]
        names = ["edited.xlsx", "typed.csv", "sent.xlsx"]
        subprocess.run([*arguments, *names], cwd=share.folder, capture_output=True, check=True)
    frame, converted_files = reshelve.scan(share.source), sorted((share.folder / "re").iterdir())
    assert len(converted_files) == 9
    for path in converted_files:
        if path.stem == "sent":
            with pytest.warns(UserWarning, match="no decisions"):
                frame.pipe(Review(file=path))
        else:
            actual_decisions = get_column_by_path(frame.pipe(Review(file=path)), "reviewDecision")
            assert {key: decision for key, decision in actual_decisions.items() if decision} == {
                **dict.fromkeys(decisions, "skip"),
                "top.txt": "keep",
            }, path


def test_most_specific_decision_applies_and_its_file_is_recorded(share):
    directory_rows, document_rows = (
        scan_and_export_review(share, folders=3),
        export_review(share, "documents.xlsx"),
    )
    decisions = {"Finance": "skip", "Finance/Old": "keep", "Finance/Old/Tax": "skip", "HR": "skip"}
    write_decisions(share, directory_rows, decisions, "back/folders.csv")
    write_decisions(
        share, document_rows, {"HR/e.txt": "keep", "top.txt": "skip"}, "back/documents.csv"
    )
    for name in ("~$folders.xlsx", ".~lock.folders.csv#", "._folders.csv", "note.txt"):
        (share.folder / "back" / name).write_text("lock")
    run = share.run(Review(file=share.folder / "back"), sizes=BatchLimits(batch_rows=2))
    assert set(share.delivered()) == {"Finance/Old/b.txt", "Finance 2/d.txt", "HR/e.txt"}
    files = get_column_by_path(run, "reviewFile")
    assert files["Finance/a.txt"] == files["Finance/Old/b.txt"] == ["folders.csv"]
    assert (files["HR/e.txt"], files["Finance 2/d.txt"]) == (["documents.csv"], None)
    assert get_column_by_path(run, "reason")["top.txt"] == "skipped by a reviewer in documents.csv"
    assert not run.warnings


def test_conflicting_decisions_keep_document_and_warn(share):
    rows = scan_and_export_review(share)
    first_file = write_decisions(share, rows, {"top.txt": "skip", "HR/e.txt": "skip"}, "one.csv")
    second_file = write_decisions(
        share, export_review(share, "again.xlsx"), {"top.txt": "keep"}, "two.csv"
    )
    for files in ([first_file, second_file], [second_file, first_file]):
        run = share.tag(Review(file=files))
        assert get_skipped_paths(run) == {"HR/e.txt"}
        assert get_column_by_path(run, "reviewFile")["top.txt"] == ["two.csv"]
        assert f"{first_file}, row 2 overridden by {second_file}, row 2" in run.warnings[0]


@pytest.mark.parametrize("options", [{}, {"folders": 1}])
def test_skip_lapses_for_new_or_changed_documents(share, options):
    files = {f"A/{name}": name for name in ("same", "edited", "disguised", "touched")}
    share.put(files | {"A/locked": "twin", "A/twin": "twin", "B/Sub/old": "x"}, date=(2009, 1, 1))
    rows = scan_and_export_review(share, {}, **options)
    decisions_file = write_decisions(
        share, rows, {key: "skip" for key in rows if key.startswith("A")}
    )
    share.put({"A/edited": "more", "A/new": "new", "A/disguised": "DISGUISED"}, date=(2009, 1, 1))
    os.utime(share.source / "A/touched")
    (share.source / "A/locked").chmod(0o444)
    (share.source / "B/Sub").rename(share.source / "A/Sub")
    run = share.run(Review(file=decisions_file))
    assert get_skipped_paths(run) == {"A/same", "A/locked", "A/twin"}
    lapsed = [
        path
        for path, decision in get_column_by_path(run, "reviewDecision").items()
        if decision == "lapsed"
    ]
    assert len(lapsed) == (5 if options else 3)
    assert f"not skipped: {len(lapsed)};" in run.warnings[0]


def test_new_names_and_directories_are_sanitized_and_deduplicated(share):
    directory_rows, document_rows = (
        scan_and_export_review(share, folders=3),
        export_review(share, "documents.xlsx"),
    )
    directory_changes = {
        "Finance": {NEW_NAME: "Money"},
        "Finance/Old": {NEW_FOLDER: "Archive \\ 2009\\"},
        "Finance/Old/Tax": {NEW_NAME: "Duty"},
    }
    document_changes = {
        "top.txt": {NEW_NAME: "a", NEW_FOLDER: "Money"},
        "Finance 2/d.txt": {NEW_NAME: "what?.md", NEW_FOLDER: "../.."},
        "HR/e.txt": {NEW_NAME: "Plan 1.2", NEW_FOLDER: "/"},
    }
    files = [
        write_decisions(share, directory_rows, directory_changes, "f.csv"),
        write_decisions(share, document_rows, document_changes, "d.csv"),
    ]
    run = share.put({"Finance/New/n.txt": "n"}).run(Review(file=files))
    targets = get_column_by_path(run, "target")
    sanitized_target = targets.pop("Finance 2/d.txt")
    assert (
        sanitized_target.endswith(".md"),
        "?" in sanitized_target,
        ".." in sanitized_target.split("/"),
    ) == (True, False, False)
    assert targets == {
        "Finance/a.txt": "Money/a.txt",
        "top.txt": "Money/a (2).txt",
        "Finance/New/n.txt": "Money/New/n.txt",
        "Finance/Old/b.txt": "Archive/2009/Old/b.txt",
        "Finance/Old/Tax/c.txt": "Archive/2009/Old/Duty/c.txt",
        "HR/e.txt": "Plan 1.2.txt",
    }
    assert get_column_by_path(run, "reviewFile")["Finance/Old/b.txt"] == ["f.csv"]


def test_invalid_rows_are_refused_with_file_and_row(share):
    rows = scan_and_export_review(share)
    top_row, other_row = rows["top.txt"], rows["HR/e.txt"]
    for decisions, message in [
        ({"top.txt": "maybe", "HR/e.txt": "yes"}, r'(?s)back.csv, row 2: "maybe".*row 7: "yes"'),
        ({"top.txt": {DECISION: "skip", ID: None}}, "row 2: the row has no Review id"),
        ({"top.txt": {DECISION: "skip", ID: "1.2E+11"}}, "row 2: .* is not a review id"),
        (
            {"top.txt": {DECISION: "skip", ID: top_row[ID][:10] + "0" * 20}},
            "row 2: .* is not a review id",
        ),
        ({"top.txt": {DECISION: "skip", ID: other_row[ID]}}, "row 2: .* sorted separately"),
        (
            {"top.txt": {NEW_NAME: "x"}, "HR/e.txt": top_row | {NEW_NAME: "y"}},
            'row 7: the new name is "y", but "x" in .*row 2',
        ),
    ]:
        with pytest.raises(reshelve.Refused, match=message):
            share.run(Review(file=write_decisions(share, rows, decisions)))
    for text, message in [(f"Name,{DECISION}\na,skip", ID), (f"Name,{ID}\na,b", DECISION)]:
        (share.folder / "back.csv").write_text(text)
        with pytest.raises(reshelve.Refused, match=f'back.csv: missing column "{message}"'):
            share.run(Review(file=share.folder / "back.csv"))
    assert not share.delivered()


def test_review_ids_work_for_subdirectory_source_and_other_history(share):
    rows = scan_and_export_review(share, folders=2)
    decisions_file = write_decisions(
        share, rows, {"Finance": "skip", "Finance/Old": {NEW_NAME: "Past"}}
    )
    shutil.move(share.history, original_history := share.folder / "first")
    with pytest.raises(reshelve.Refused, match="has no such review"):
        share.tag(Review(file=decisions_file))
    stage = Review(file=decisions_file, history=original_history)
    run = share.tag(stage, source={"path": share.source / "Finance"})
    assert get_skipped_paths(run) == {"a.txt", "Old/b.txt", "Old/Tax/c.txt"}
    assert set(get_column_by_path(run, "path").values()) == {"/", "/Past", "/Past/Tax"}
    run = share.tag(stage, source={"path": share.source / "HR"})
    assert "check that the source is the reviewed directory" in run.warnings[0]


def test_versions_follow_document_decision(share):
    share.put(
        {f"A/{name}{suffix}": name + suffix for name in "ab" for suffix in ("", ".v1", ".v2")}
    )
    share.tag(source=BFS)
    rows = export_review(share)
    assert list(rows) == ["A/a", "A/b"]
    decisions_file = write_decisions(
        share, rows, {"A/a": "skip", "A/b": {NEW_NAME: "c", NEW_FOLDER: "B"}}
    )
    share.run(Review(file=decisions_file), source=BFS)
    assert set(share.delivered()) == {"B/c", "B/c.v1", "B/c.v2"}


def test_review_combines_with_protect_duplicates_and_later_stages(share):
    share.put(dict.fromkeys(("kept.txt", "stale.txt"), ""), date=(2001, 1, 1))
    rows = scan_and_export_review(share, FILES | {"z.zip": build_zip_bytes({"in.txt": "inside"})})
    decisions = dict.fromkeys(("top.txt", "HR/e.txt", "z.zip"), "skip") | {"kept.txt": "keep"}
    stage = Review(file=write_decisions(share, rows, decisions))
    not_kept_condition = "'#{reviewDecision}' != 'keep'"
    run = share.run(
        {"type": "protect", "paths": "top.txt"},
        SKIP_DUPLICATES | {"prefer": "HR/**"},
        stage,
        {"type": "obsolete", "before": "7 years", "action": "skip", "when": not_kept_condition},
        {"type": "subfiles"},
    )
    assert get_skipped_paths(run) == {"HR/e.txt", "z.zip", "stale.txt"}
    assert {"Finance/a.txt", "top.txt", "kept.txt"} <= set(share.delivered())
    assert run.documents.filter(pl.col("kind") == "subfile").is_empty()
    with pytest.raises(reshelve.Refused, match="move review before subfiles"):
        share.run({"type": "subfiles"}, stage)


def test_owner_containing_pii_is_masked(share):
    share.put({"a.txt": "a"}).tag(build_assign_stage(owner="pat@example.org"), {"type": "pii"})
    assert export_review(share)["a.txt"]["Owner"] == "•" * 15
    assert export_review(share, "plain.xlsx", unmasked=True)["a.txt"]["Owner"] == "pat@example.org"


def test_new_name_containing_dot_keeps_extension(share):
    new_names = {
        "a.docx": "Letter J.Smith",
        "b.xyz": "Plan.XYZ",
        "c.txt": "St.Ives",
        "d.txt": "d.pdf",
    }
    rows = scan_and_export_review(share, {name: name for name in new_names})
    decisions_file = write_decisions(
        share, rows, {old_name: {NEW_NAME: name} for old_name, name in new_names.items()}
    )
    assert get_column_by_path(share.tag(Review(file=decisions_file)), "name") == new_names | {
        "a.docx": "Letter J.Smith.docx",
        "c.txt": "St.Ives.txt",
    }
