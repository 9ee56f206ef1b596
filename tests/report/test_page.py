import json
import os
import stat

import pytest
from selectolax.lexbor import LexborHTMLParser

import reshelve
from fixtures.support import render_text_image, run_cli
from reshelve.console import units
from reshelve.errors import Refused, Stopped

CARD_NUMBER, EMAIL_ADDRESS = "4111 1111 1111 1111", "pat.lee99@example.org"
TRIVIAL = {"type": "trivial", "extensions": "tmp"}


class ReportPage:
    def __init__(self, share, run=None):
        path = reshelve.History(share.history).report(run, out=share.folder / "page.html")
        self.html = path.read_text("utf-8")
        self.tree = LexborHTMLParser(self.html)

    def get_text(self, selector):
        return " ".join(" ".join(node.text() for node in self.tree.css(selector)).split())

    def get_rows(self, table):
        rows = self.tree.css(f"#{table} tbody tr")
        return [[cell.text().strip() for cell in row.css("th, td")] for row in rows]

    @property
    def treemap(self):
        return json.loads(self.tree.css_first("#treemap script").text())


@pytest.fixture
def sample_share(share):
    """Five files of 1,000 bytes in total; b/copy.tmp is duplicate, trivial and obsolete."""
    share.put({"a/first.txt": "x" * 100}, date=(2001, 1, 1))
    share.put({"b/copy.tmp": "x" * 100}, date=(2002, 1, 1))
    return share.put({"b/c/junk.tmp": "y" * 50, "b/new.txt": "z" * 700, "aux": "w" * 50})


def test_scan_report_headline_and_tables_count_overlap_once(sample_share):
    reshelve.scan(sample_share.source)
    page = ReportPage(sample_share)
    assert page.get_text("h1") == "Of 1.0 kB in 5 files, 25% can stay behind."
    assert "3 files (250 B) are duplicate, trivial or obsolete" in page.get_text("#staying")
    assert "leaves 2 files (750 B)" in page.get_text("#staying")
    assert [[row[0], *row[2:]] for row in page.get_rows("reasons")] == [
        ["Duplicates", "1", "100 B", "10%", "1"],
        ["Trivial", "1", "50 B", "5%", "2"],
        ["Obsolete", "1", "100 B", "10%", "2"],
        ["Worth moving", "2", "750 B", "75%", ""],
    ]
    assert [row[:4] for row in page.get_rows("top-folders")] == [
        ["b", "3", "850 B", "18%"],
        ["a", "1", "100 B", "100%"],
        ["Loose files and any other folders", "1", "50 B", "0%"],
    ]
    children = page.treemap["children"][0]["children"]
    assert [(node["name"], node["bytes"]) for node in children] == [("c", 50), ("Other files", 800)]
    assert page.get_rows("names") == [["Windows reserves the name", "1", "aux"]]
    assert page.get_text("#totals .figure").startswith("Yes")


def test_scan_summary_matches_report_and_prints_valid_command(sample_share):
    history = sample_share.folder / "my history"
    lines = run_cli("scan", sample_share.source, "--history", history).out.splitlines()
    assert [" ".join(line.split()) for line in lines[-6:]] == [
        "Found: 5 files (1.0 kB) in 3 folders",
        "Can stay behind: 3 files (250 B, 25% of the size)",
        "1 duplicate, 2 trivial, 2 obsolete; some are more than one",
        "Personal data: not looked for; add --pii",
        "",
        f"For a page with charts and tables, run: reshelve report --history '{history}'",
    ]
    assert run_cli("report", "--history", history, cwd=sample_share.folder).status == 0
    assert stat.S_IMODE((sample_share.folder / "report.html").stat().st_mode) == 0o600


def test_unchecked_categories_show_no_counts(sample_share):
    sample_share.tag(TRIVIAL, name="some")
    sample_share.tag(name="none")
    page = ReportPage(sample_share)
    assert page.get_text("#staying .figure").startswith("Not assessed")
    assert page.get_text("#danger .figure") == "Not checked for personal data"
    assert "stay behind" not in page.get_text("#top-folders")
    assert "ersonal" not in page.get_text("#top-folders")
    page = ReportPage(sample_share, "some")
    assert "did not look for duplicate or obsolete files" in page.get_text("#staying")
    assert [row[2] for row in page.get_rows("reasons")] == [
        "Not looked for",
        "2",
        "Not looked for",
        "3",
    ]


def test_pii_is_counted_and_masked_and_unread_files_are_unchecked(share):
    share.source = share.source / EMAIL_ADDRESS
    share.put(
        {
            f"{CARD_NUMBER}/{EMAIL_ADDRESS}?": "a",
            f"{CARD_NUMBER}/b.{CARD_NUMBER}": "a",
            "scan.png": render_text_image("hello"),
        }
    )
    output = run_cli("scan", "--pii", share.source).out
    assert "in 2 files; 1 file could not be checked in full" in output
    page = ReportPage(share)
    assert "2 files hold personal data, and 1 could not be fully checked" in page.get_text("h1")
    assert page.get_rows("unchecked") == [["The document is an image and requires OCR", "1"]]
    assert [row[1:4] for row in page.get_rows("pii-folders")] == [["2", "0", "0"], ["0", "1", "0"]]
    assert page.treemap["children"][0]["name"] == "•" * len(CARD_NUMBER)
    assert "1111 1111" not in page.html
    assert "lee99" not in page.html


def test_migration_report_shows_whether_pii_was_delivered(share):
    share.put({"a.txt": EMAIL_ADDRESS, "b.txt": "hello"})
    share.run({"type": "pii"}, dry_run=True)
    assert "To be delivered: 1 with personal data found" in ReportPage(share).get_text("#danger")
    share.run({"type": "pii", "action": "skip"})
    assert "Delivered: none with personal data found" in ReportPage(share).get_text("#danger")


def test_migration_report_reconciles_all_files(sample_share):
    stages = ({"type": "duplicates", "action": "skip"}, {**TRIVIAL, "action": "fail"})
    sample_share.run(*stages, dry_run=True)
    page = ReportPage(sample_share)
    assert (
        page.get_text("h1") == "3 of 5 files would be delivered. 1 would be skipped. 1 would fail."
    )
    assert "nothing was written" in page.get_text(".notice")
    sample_share.run(*stages)
    page = ReportPage(sample_share)
    assert page.get_text("h1") == "3 of 5 files were delivered. 1 was skipped. 1 failed."
    assert page.get_rows("account") == [
        ["Found at the source", "5", "1,000"],
        ["Delivered by this run", "3", "850"],
        ["Skipped (duplicates)", "1", "100"],
        ["Failed (trivial)", "1", "50"],
        ["Unaccounted for", "0", "0"],
    ]
    assert page.get_rows("failures") == [["Trivial: listed extension", "1", "b/c/junk.tmp"]]


def test_unlistable_directory_marks_totals_incomplete(sample_share):
    (sample_share.source / "b/c").chmod(0)
    assert run_cli("scan", sample_share.source, unprivileged=True).status == 1
    (sample_share.source / "b/c").chmod(0o700)
    page = ReportPage(sample_share)
    assert "There may be more: 1 folder failed" in page.get_text("#amount")
    assert page.get_rows("failures")[0][1:] == ["1", "b/c"]


def test_stopped_run_shows_notice(sample_share):
    with pytest.raises(Stopped):
        sample_share.run({**TRIVIAL, "action": "fail_job"})
    page = ReportPage(sample_share)
    assert "did not finish" in page.get_text(".notice")
    assert page.get_text("h1").startswith("0 of 5 files were delivered.")
    assert "still waiting" in page.get_text("#totals")


def edit_record(share, run, **changes):
    file = share.history / "runs" / run.id / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_run_killed_during_crawl_shows_no_totals(sample_share):
    empty_fields = {"found": {}, "outcomes": {}, "layers": [], "fields": [], "finished": None}
    edit_record(sample_share, sample_share.tag(), status="running", **empty_fields)
    page = ReportPage(sample_share)
    assert page.get_text("h1") == "This run has no figures to show."
    assert "killed" in page.get_text(".notice")
    assert not page.tree.css(".card, table")


def test_unbalanced_totals_are_reported(sample_share):
    run = sample_share.tag()
    edit_record(sample_share, run, found=run.record.found | {"bytes": 1001})
    page = ReportPage(sample_share)
    assert page.get_text("#totals .figure").startswith("No ")
    assert page.get_rows("account")[-1] == ["Unaccounted for", "0", "1"]


@pytest.mark.parametrize(
    ("files", "headline"),
    [({"d": None}, "No files were found."), ({"d/e": ""}, "The scan found 0 B in 1 file.")],
)
def test_report_renders_for_zero_byte_source(share, files, headline):
    assert run_cli("scan", share.put(files).source).status == 0
    assert ReportPage(share).get_text("h1") == headline


def test_top_directories_skip_common_ancestors(share):
    share.put({"data/all/a/1": "xx", "data/all/b/2": "y"}).tag()
    assert [row[0] for row in ReportPage(share).get_rows("top-folders")] == [
        "data/all/a",
        "data/all/b",
    ]


def test_report_size_is_bounded_and_totals_match(share):
    long_name = "<" * 200
    share.put(
        {f"{n % 120}{long_name}/{n}{long_name}/f": "x" * (1 + n % 7) for n in range(2500)}
    ).tag()
    page = ReportPage(share)
    assert len(page.html.encode()) < 1_500_000
    assert sum(int(row[1]) for row in page.get_rows("top-folders")) == 2500
    assert len(page.get_rows("top-folders")) == 101


def test_report_does_not_overwrite_unrelated_file(sample_share, monkeypatch):
    monkeypatch.chdir(sample_share.folder)
    history = reshelve.History(sample_share.history)
    with pytest.raises(Refused, match="has no runs"):
        history.report()
    sample_share.tag()
    assert history.report() == history.report()
    (sample_share.folder / "report.html").write_text("mine")
    for output_path, message in [
        (None, "already exists"),
        (".", "not a regular file"),
        ("no/x", "cannot write"),
    ]:
        with pytest.raises(Refused, match=message):
            history.report(out=output_path)
    assert (sample_share.folder / "report.html").read_text() == "mine"
    assert sorted(os.listdir()) == ["history", "report.html", "share"]


def test_percentage_is_not_rounded_to_0_or_100():
    assert [units.format_percentage(part, 1000) for part in (0, 1, 999, 1000)] == [
        "0%",
        "<1%",
        ">99%",
        "100%",
    ]


def test_street_addresses_in_names_are_detected_and_masked(share):
    share.put({"Lets/2024/12 High Street/a.txt": "a", "Lets/7 Mill Road.txt": "b"})
    share.put({"Lets/2024 Annual Drive/Road map.txt": "c"})
    reshelve.scan(share.source, pii=True)
    page = ReportPage(share)
    assert "2 files hold personal data" in page.get_text("h1")
    assert "High Street" not in page.html
    assert "Mill Road" not in page.html


@pytest.mark.parametrize("output", [False, {}, {"type": "redact"}])
def test_redaction_terms_are_masked_for_any_output(share, output):
    share.put({"Falcon/plan.tmp": "a", "falcon notes.tmp": "b", "kept.txt": "c"})
    terms = {"type": "redaction_terms", "codes": "EMAIL", "terms": ["Falcon"]}
    share.run({**TRIVIAL, "action": "skip"}, terms, output=output)
    page = ReportPage(share)
    assert "kept.txt" in page.html
    assert "falcon" not in page.html.lower()


def test_partially_listed_directory_is_not_duplicate(share):
    share.put({f"{directory}/a.txt": "same" for directory in "abc"}).put(
        {"b/locked/only.txt": "only"}
    )
    (share.source / "b/locked").chmod(0)
    assert run_cli("scan", share.source, unprivileged=True).status == 1
    (share.source / "b/locked").chmod(0o700)
    assert ReportPage(share).get_rows("duplicate-folders") == [["c", "a", "1", "4 B"]]
