import io
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from PIL import Image, ImageDraw, ImageFont

import reshelve
from fixtures.faults import FaultyExtractText, build_faulty_job
from fixtures.support import (
    PMONKS,
    SUFFIX,
    TINY_LIMITS,
    build_email,
    build_zip_bytes,
    get_column_by_path,
    read_file_tree,
    require_program,
    run_cli,
)
from reshelve.errors import DocumentError
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.table import text_columns
from reshelve.tasks import extract_text
from reshelve_stages import BadContent, ExtractText, Ocr

TEXT = {"type": "extract_text"}
DESCRIPTION_MAPPINGS = [{"source": "content", "target": "cm:description"}]


def read_texts(run, kind="file"):
    return {
        name: file and Path(file).read_text()
        for name, file in get_column_by_path(run, "content", kind).items()
    }


def get_stored_text_mtimes(share):
    return {path: path.stat().st_mtime_ns for path in (share.history / "text").glob("*/*.txt")}


def test_text_status_type_and_metadata_become_fields(share):
    share.put(
        {
            "m.dat": build_email("See the file", [("n.txt", b"attached words")]),
            "empty": "",
            "u": "żółw".encode("utf-16"),
        }
    )
    run = share.tag(TEXT, sizes=TINY_LIMITS)
    assert get_column_by_path(run, "textStatus") == {
        "m.dat": "complete",
        "empty": "empty",
        "u": "complete",
    }
    assert "attached words" in read_texts(run)["m.dat"]
    assert read_texts(run)["u"].strip() == "żółw"
    row = run.documents.filter(pl.col("name") == "m.dat").row(0, named=True)
    assert (row["detectedType"], row["mailSubject"]) == ("message/rfc822", "Figures")
    assert (row["mailFrom"], row["mailTo"]) == (
        "pat@example.org",
        ["lee@example.org", "kim@example.org"],
    )


def test_text_is_usable_in_rules_and_written_to_sidecar_only_if_mapped(share):
    share.put({"a": "Invoice 4711 <due>", "b": "Notes"})
    filter_stage = {"type": "filter", "keep": "indexOf('#{content}', 'Invoice') >= 0"}
    number_mapping = {"expression": "regexExtract('#{content}', '\\d+')", "target": "cm:title"}
    share.run(TEXT, filter_stage, mappings=[number_mapping], output={"include_unmapped": True})
    assert (set(share.delivered()), share.sidecar("a")["cm:title"]) == ({"a"}, "4711")
    assert b"due" not in read_file_tree(share.out)["a" + SUFFIX]
    share.run(TEXT, filter_stage, mappings=DESCRIPTION_MAPPINGS)
    assert share.sidecar("a")["cm:description"].strip() == "Invoice 4711 <due>"
    assert share.run(TEXT, filter_stage, mappings=DESCRIPTION_MAPPINGS).count("written") == 0
    non_text_files = (path for path in share.history.rglob("*.*") if path.suffix != ".txt")
    assert not any(b"<due>" in path.read_bytes() for path in non_text_files)


def test_identical_content_is_parsed_once_across_jobs(share):
    share.put({"a": "same", "b": "same", "c": "other"}).tag(TEXT)
    initial_mtimes = get_stored_text_mtimes(share)
    assert len(initial_mtimes) == 2
    (share.source / "c").rename(share.source / "d")
    share.put({"more/e": "same"}).tag({**TEXT, "field": "body", "max_bytes": 99})
    share.tag(TEXT, source={"path": share.source / "more"})
    assert get_stored_text_mtimes(share) == initial_mtimes
    assert run_cli("history", "purge", "--text").status == 0
    assert not get_stored_text_mtimes(share)
    assert read_texts(share.tag(TEXT))["d"].strip() == "other"


def test_unreadable_copy_does_not_fail_identical_document(share):
    share.put({"a": "same", "b": "same"}).tag({"type": "duplicates"})
    # The first read fails, whichever file it is for.
    job = build_faulty_job(
        share, "source", "read", "/share/", "EACCES", TEXT, times=1, output=False
    )
    assert sorted(get_column_by_path(job.run(), "textStatus").values()) == ["complete", "failed"]


def test_unextracted_documents_have_status_and_reason(share):
    def build_control_stage(field, name):
        return {
            "type": "set",
            "field": field,
            "expression": "''",
            "when": f"'#{{name}}' == '{name}'",
        }

    share.put(
        {
            "big.txt": "x" * 999,
            "a.log": "x",
            "no.txt": "x",
            "meta.eml": build_email("Hidden"),
            "b.TXT": "x",
        }
    )
    stages = (
        build_control_stage("AUTN_NO_FILTER", "no.txt"),
        build_control_stage("AUTN_FILTER_META_ONLY", "meta.eml"),
    )
    run = share.tag(*stages, {**TEXT, "max_bytes": 900, "extensions": "txt, .eml"})
    assert get_column_by_path(run, "textStatus") == {
        **dict.fromkeys(("a.log", "no.txt", "meta.eml"), "unsupported"),
        "big.txt": "too_large",
        "b.TXT": "complete",
    }
    assert [
        name for name, reason in get_column_by_path(run, "textReason").items() if not reason
    ] == ["b.TXT"]
    assert [name for name, text in read_texts(run).items() if text] == ["b.TXT"]
    assert get_column_by_path(run, "mailSubject")["meta.eml"] == "Figures"


@pytest.mark.parametrize("fail_on_error", [True, False])
def test_hang_crash_or_memory_overrun_fails_only_that_document(share, monkeypatch, fail_on_error):
    monkeypatch.setattr(extract_text, "ExtractText", FaultyExtractText)
    share.put({name: name for name in ("a", "hangs", "dies", "swells", "z")})
    run = share.tag({**TEXT, "timeout": 4, "fail_on_error": fail_on_error})
    reasons = get_column_by_path(run, "textReason")
    assert [
        name
        for name, status in get_column_by_path(run, "textStatus").items()
        if status == "complete"
    ] == [
        "a",
        "z",
    ]
    assert "took over 4 s" in reasons["hangs"]
    assert "worker process terminated" in reasons["dies"]
    assert "memory" in reasons["swells"]
    assert run.count("failed") == (3 if fail_on_error else 0)
    assert reshelve.History(share.history).query("errors").height == 3
    monkeypatch.undo()
    assert set(
        get_column_by_path(share.tag(TEXT, retry_failed=fail_on_error), "textStatus").values()
    ) == {"complete"}


@pytest.mark.parametrize(
    "signal_setup",
    [
        "",
        "signal(SIGALRM, SIG_IGN)",
        "signal(SIGALRM, id)",
        "pthread_sigmask(SIG_BLOCK, [SIGALRM])",
    ],
)
def test_timeout_fires_regardless_of_sigalrm_handling_and_is_reset(tmp_path, signal_setup):
    script = f"""
import sys, time
from signal import *
from reshelve.execution.resource_limits import ResourceLimits
{signal_setup}
with ResourceLimits(0.1, 10**9, sys.argv[1]).enforce("a", 0):
    time.sleep(5)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode in (
        1,
        -signal.SIGALRM,
    )
    with (
        pytest.raises(DocumentError, match="took over"),
        ResourceLimits(0.1, 10**9, tmp_path).enforce("a", 0),
    ):
        pass
    with ResourceLimits(60, 10**9, tmp_path).enforce("a", 0):
        pass


def test_remove_content_requires_complete_mapped_text(share):
    remove_content_stage = {**TEXT, "remove_content": True}
    share.put({"a": "words", "b": bytes(range(256))})
    with pytest.raises(reshelve.Refused, match="does not support metadata-only items"):
        share.job(remove_content_stage, mappings=DESCRIPTION_MAPPINGS)
    with pytest.raises(reshelve.Refused, match="neither text nor binary"):
        share.job(remove_content_stage, output=PMONKS)
    share.run(remove_content_stage, mappings=DESCRIPTION_MAPPINGS, output=PMONKS)
    assert set(read_file_tree(share.out)) == {"a" + SUFFIX, "b", "b" + SUFFIX}
    assert share.verify(source=True).ok
    assert (
        share.run(remove_content_stage, mappings=DESCRIPTION_MAPPINGS, output=PMONKS).count(
            "written"
        )
        == 0
    )


def test_binary_is_kept_if_unmapped_protected_or_already_delivered(share):
    remove_content_stage = {**TEXT, "remove_content": True}
    mappings = [{**DESCRIPTION_MAPPINGS[0], "when": "'#{name}' != 'unmapped'"}]
    share.put({"early": "words"}).run(TEXT, mappings=mappings, output=PMONKS)
    share.put({"unmapped": "words", "held": "words", "new": "words"})
    stages = {"type": "protect", "paths": "held"}, remove_content_stage
    share.run(*stages, mappings=mappings, output=PMONKS)
    assert set(share.delivered()) == {"early", "unmapped", "held"}
    assert (
        get_column_by_path(share.run(*stages, mappings=mappings, output=PMONKS, prune=True))[
            "early"
        ]
        == "written"
    )
    assert set(share.delivered()) == {"unmapped", "held"}


@pytest.mark.parametrize(
    "mapping",
    [
        {"source": "content", "type": "date"},
        {"source": "content", "type": "integer", "multiple": True, "separator": " "},
        {"expression": "trim('#{content}')", "type": "integer"},
        {"expression": "#{content} + 1"},
    ],
)
def test_failure_reason_does_not_quote_text(share, mapping):
    run = share.put({"a": "Classified words"}).run(TEXT, mappings=[{**mapping, "target": "ex:n"}])
    assert get_column_by_path(run) == {"a": "failed"}
    assert "Classified" not in get_column_by_path(run, "reason")["a"]


def test_other_stages_cannot_write_text_field(share):
    overwriting_stages = [
        {"type": "set", "field": "content", "expression": "'x'", "when": "#{size} > 9"},
        {"type": "lookup", "field": "content", "values": "a=b"},
    ]
    for stages in (*([TEXT, stage] for stage in overwriting_stages), [overwriting_stages[0], TEXT]):
        with pytest.raises(reshelve.Refused, match="extracted text"):
            share.job(*stages)


def test_container_text_excludes_expanded_subfiles(share):
    share.put(
        {"m.eml": build_email("Body", [("a.txt", b"attached"), ("b.png", render_text_image("x"))])}
    )
    run = share.tag({"type": "subfiles"}, TEXT)
    assert ("Body" in read_texts(run)["m.eml"], "attached" in read_texts(run)["m.eml"]) == (
        True,
        False,
    )
    assert read_texts(run, "subfile")["m.eml/a.txt"].strip() == "attached"
    assert get_column_by_path(run, "textStatus") == {"m.eml": "partial"}


def test_oversized_text_fails_without_truncation(share, monkeypatch):
    monkeypatch.setattr(text_columns, "MAX_TEXT_BYTES", 100)
    share.put({"long": "word " * 99, **{f"s{n}": f"short {n}" * 5 for n in range(9)}})
    rule_run = share.tag(
        TEXT, {"type": "set", "field": "n", "expression": "length(trim('#{content}'))"}
    )
    assert [get_column_by_path(rule_run, "n")[f"s{n}"] for n in range(9)] == [35] * 9
    for run in (rule_run, share.run(TEXT, mappings=DESCRIPTION_MAPPINGS)):
        assert "MB, the limit for a rule or a sidecar" in get_column_by_path(run, "reason")["long"]


def render_text_image(text):
    image = Image.new("L", (900, 150), 255)
    ImageDraw.Draw(image).text((30, 40), text, font=ImageFont.load_default(48))
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@pytest.mark.parametrize("preceding_stages", [[], [TEXT]])
def test_ocr_processes_only_documents_with_images(share, preceding_stages):
    require_program("tesseract")
    scan = render_text_image("Quarterly figures")
    share.put(
        {"scan.png": scan, "a.zip": build_zip_bytes({"s.png": scan, "t": "typed"}), "b": "plain"}
    )
    assert list(get_column_by_path(share.tag(TEXT), "textStatus").values()) == [
        "partial",
        "complete",
        "needs_ocr",
    ]
    run = share.tag(*preceding_stages, {"type": "ocr"})
    assert set(get_column_by_path(run, "textStatus").values()) == {"complete"}
    assert ["Quarterly figures" in text for text in read_texts(run).values()] == [True, False, True]
    assert read_texts(run)["b"].strip() == "plain"


def test_ocr_updates_custom_text_field(share):
    require_program("tesseract")
    share.put({"scan.png": render_text_image("Quarterly figures")})
    run = share.tag({**TEXT, "field": "body"}, {"type": "ocr"})
    assert "Quarterly" in Path(get_column_by_path(run, "body")["scan.png"]).read_text()
    assert "Quarterly" in reshelve.scan(share.source).pipe(ExtractText()).pipe(Ocr())["content"][0]
    with pytest.raises(reshelve.Refused, match="overwrite the OCR text"):
        share.job({"type": "ocr"}, TEXT)


def test_ocr_without_tesseract_or_language_is_refused(share):
    job = share.job_file('[[stage]]\ntype = "ocr"')
    result = run_cli("run", job, env={"PATH": ""})
    assert (result.status, "install" in result.err.lower()) == (2, True)
    require_program("tesseract")
    with pytest.raises(reshelve.Refused, match="xyz"):
        share.job({"type": "ocr", "language": "xyz"})


def test_notebook_frame_contains_inline_text(share):
    frame = reshelve.scan(share.put({"a": "some words"}).source).pipe(ExtractText())
    assert frame["content"][0].strip() == "some words"


@pytest.mark.parametrize(
    ("text", "expected_reason"),
    [
        ("The committee met on Tuesday and approved the budget. " * 9, None),
        ("委員会は火曜日に会合を開き、予算を承認した。" * 30 + " a b c" * 9, None),
        ("คณะกรรมการประชุมเมื่อวันอังคาร" * 30, None),
        ("1\t22.5\t3\tA\n" * 99, None),
        ("OK", None),
        (None, None),
        ("ab\ufffd cd\x01 " * 99, "undecodable"),
        ("words ■■ more ☃ " * 99, "symbol characters"),
        ("a b c d e " * 99, "mean word length"),
        ("x" * 999, "mean word length"),
    ],
)
def test_bad_content_reports_reason(text, expected_reason):
    frame = pl.DataFrame(
        {"name": ["a"], "content": [text]}, {"name": pl.String, "content": pl.String}
    )
    row = frame.pipe(BadContent()).row(0, named=True)
    assert row["isBadContent"] == (expected_reason is not None)
    assert (expected_reason or "") in (row["badContentReason"] or "")


def test_errors_query_groups_failed_and_rejected_documents_by_cause(share):
    share.put(
        {"a": "a b " * 99, "b": "c d " * 99, "fine": "Plain words", "x1": "x", "x2": "y", "x3": "z"}
    )
    failing_stage = {
        "type": "set",
        "field": "n",
        "expression": "#{name} + 1",
        "when": "#{size} == 1",
    }
    share.tag(TEXT, {"type": "bad_content", "action": "skip"}, failing_stage)
    errors = reshelve.History(share.history).query("errors")
    assert errors.select("documents", "source_path", "outcome").rows() == [
        *((3, f"x{n}", "failed") for n in (1, 2, 3)),
        *((2, name, "skipped") for name in "ab"),
    ]
    assert errors["cause"].n_unique() == 2
