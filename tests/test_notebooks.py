"""The notebooks in a real kernel, with their defaults and with a user's directories."""

import json
import re

import nbformat
import pytest
from lxml import html
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

import reshelve
from fixtures.support import ROOT, SKIP_DUPLICATES, stat_tree

NOTEBOOKS = ROOT / "notebooks"


def run_notebook(name, directory=NOTEBOOKS, **settings):
    """Execute notebook `name` with `settings`; return its text output and each chart's rows."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    parameter_cell = notebook.cells[0]
    for setting, value in settings.items():
        assert re.search(f"(?m)^{setting} = ", parameter_cell.source)
        parameter_cell.source += (
            f"\n{setting} = {value if isinstance(value, bool) else str(value)!r}"
        )
    parameter_cell.source += "\nimport altair\n_ = altair.renderers.enable('json')"
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": directory}}).execute()
    texts, charts = [], []
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        data = output.get("data", {})
        if "application/json" in data:
            charts += data["application/json"]["datasets"].values()
        elif "text/html" in data:
            texts += html.fromstring(data["text/html"]).itertext()
        else:
            texts.append(output.get("text", ""))
    assert not [text for text in texts if re.search(r"\wWarning: ", text)]
    return " ".join(texts), charts


@pytest.fixture
def user_share(share):
    share.put({"A/new.txt": "same", "B/copy.txt": "same", "A/pat@example.org .txt": "same"})
    return share.put({"A/old.txt": "old"}, date=(2001, 1, 1))


def test_notebooks_have_no_stored_outputs():
    files = list(NOTEBOOKS.glob("*.ipynb"))
    cells = [cell for file in files for cell in json.loads(file.read_bytes())["cells"]]
    assert len(files) == 3
    assert not [cell for cell in cells if cell.get("outputs") or cell.get("execution_count")]


def test_explore_finds_duplicate_directory_and_card_numbers():
    text, charts = run_notebook("1-explore")
    assert "Old server/Projects backup/Delta" in text
    assert re.search(r'/Marketing/Trade fair \d+" 3 "CreditCard', text)
    assert [bool(rows) for rows in charts] == [True] * 4


def test_explore_leaves_share_unchanged_and_masks_names(user_share):
    before = stat_tree(user_share.source)
    text, charts = run_notebook("1-explore", user_share.folder, SHARE=user_share.source)
    assert "scanned 4 2" in text
    assert "pat@" not in text + json.dumps(charts)
    assert stat_tree(user_share.source) == before


def test_longer_age_limit_skips_fewer_files():
    text, (curve,) = run_notebook("2-try-rules")
    skipped_fraction = {row["years"]: row["value"] for row in curve if row["variable"] == "files"}
    assert 0.5 > skipped_fraction[7] > skipped_fraction[10] > 0.1
    assert 'before = "10 years"' in text


def test_try_rules_copies_nothing_until_saved_job_runs(user_share):
    user_share.put({"Legal/deed.txt": "deed"}, date=(2001, 1, 1))
    before, file = stat_tree(user_share.source), user_share.folder / "mine.toml"
    run_notebook(
        "2-try-rules",
        user_share.folder,
        SHARE=user_share.source,
        OUTPUT=user_share.out,
        JOB_FILE=file,
    )
    assert stat_tree(user_share.source) == before
    assert not user_share.out.exists()
    assert reshelve.Job.load(file).run().ok
    assert sorted(user_share.delivered().values()) == [b"deed", b"same"]


def test_job_file_inside_share_is_refused(user_share):
    before = stat_tree(user_share.source)
    with pytest.raises(CellExecutionError, match=r"job\.toml is inside the share"):
        run_notebook(
            "2-try-rules", user_share.source, SHARE=".", OUTPUT=user_share.out, JOB_FILE="job.toml"
        )
    assert stat_tree(user_share.source) == before


def test_audit_finds_changed_and_missing_files():
    text, _ = run_notebook("3-audit")
    assert "changed file Sales/Quotes/Quote 101.pdf" in text
    assert "missing file Legal/Depot dispute/Letter 6.pdf" in text
    assert "yes The totals balance" in text
    assert "NO  The files match the history" in text


def test_audit_passes_for_intact_migration_followed_by_scan(user_share):
    user_share.run(SKIP_DUPLICATES)
    user_share.tag(name="later")
    before = stat_tree(user_share.source), stat_tree(user_share.out)
    text, _ = run_notebook("3-audit", user_share.folder, HISTORY=user_share.history)
    assert "Skipped: 2. With a delivered copy: 2." in text
    assert "yes The files match the history" in text
    assert "NO " not in text
    assert (stat_tree(user_share.source), stat_tree(user_share.out)) == before
