"""--quiet, --verbose and --log-file, and what a log must never hold."""

import io
import logging
import os
import re
import signal
import sys
import time
import warnings

import pikepdf
import polars as pl
import pytest
from hypothesis import given, strategies

import reshelve
from fixtures.faults import FaultySource
from fixtures.support import ROOT, TINY_LIMITS, build_zip_bytes, run_cli
from reshelve.console import progress
from reshelve.logs.sanitizer import sanitize_output_line
from reshelve.stage import ColumnStage, DocumentStage, Reader

RECORD = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d [A-Z]+ \[\d+\] [\w.]+: ")
SECRET = "Quillfeather"
CARD_NUMBER = "4111111111111111"


def read_noisily(storage, location, expect):
    """Quote the document through every channel that a library has."""
    text = b"".join(storage.read(location, expect)).decode()
    library_logger = logging.getLogger("some_parser")
    library_logger.warning("unknown token %s in the header", text)
    library_logger.error(f"cannot decode {text} as a number")
    warnings.warn(f"suspicious value {text}", stacklevel=1)
    print(text, flush=True)
    os.write(
        2, f"java.io.IOException: {text}\n\tat org.example.Parser.parse(Parser.java:7)\n".encode()
    )
    if location.endswith("crash"):
        os.write(2, f"java.lang.OutOfMemoryError: {text}\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)
    return (int(text),)


class Noisy(DocumentStage):
    def reader(self, schema):
        return Reader("noisy", {"number": pl.Int64()}, read_noisily)


class Broken(ColumnStage):
    def columns(self, scope):
        if scope.context.run_label:
            raise EOFError(f"ran out of input after {os.environ['DOCUMENT_TEXT']}")
        return {}


class Exiting(ColumnStage):
    status: int

    def columns(self, scope):
        if scope.context.run_label:
            sys.exit(self.status)
        return {}


class Warner(ColumnStage):
    def columns(self, scope):
        scope.context.warn(f"no table has the value {os.environ['DOCUMENT_TEXT']}")
        return {}


@pytest.fixture
def plugin_environment(tmp_path):
    """Environment variables that register this module's stages as plug-ins."""
    distribution = tmp_path / "plugins" / "noisy-1.dist-info"
    distribution.mkdir(parents=True)
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: noisy\nVersion: 1\n")
    entry_points = "[reshelve.stages]\n" + "".join(
        f"{stage.__name__.lower()} = test_logging:{stage.__name__}\n"
        for stage in (Noisy, Broken, Exiting, Warner)
    )
    (distribution / "entry_points.txt").write_text(entry_points)
    paths = (distribution.parent, ROOT / "tests", ROOT / "tests" / "cli")
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DOCUMENT_TEXT": SECRET}


def test_log_file_describes_the_run_and_is_private(share, tmp_path):
    share.put({"a": "same", "b": "same", "c": "other"})
    job = share.job_file('[[stage]]\ntype = "duplicates"\naction = "skip"')
    log_file = tmp_path / "run.log"
    summary = run_cli("run", job, "--log-file", log_file, "--json").json
    log = log_file.read_text()
    assert all(map(RECORD.match, log.splitlines()))
    for expected in (
        f'run {summary["run_id"]} of job "job" started: source={share.source}/',
        'step "duplicates" finished in',
        "write: 2 of 2",
        '1 skipped in stage "duplicates": duplicate',
        "written: files=2",
        "exit status 0",
    ):
        assert expected in log
    assert "DEBUG" not in log
    assert log_file.stat().st_mode & 0o777 == 0o600

    run_cli("--log-file", log_file, "run", job, "--verbose", "--full")
    assert log_file.read_text().startswith(log)
    assert "DEBUG" in log_file.read_text()


def test_verbose_logs_to_standard_error_and_leaves_json_intact(share):
    result = run_cli("migrate", share.put({"a": "x"}).source, share.out, "--verbose", "--json")
    assert result.json["status"] == "complete"
    assert "committed 1 items" in result.err
    assert all(map(RECORD.match, result.err.splitlines()))


def test_quiet_prints_only_results_and_problems(share, tmp_path):
    share.put({"a": "x"})
    for arguments in (
        ("migrate", share.source, share.out),
        ("verify", "--source"),
        ("check", share.out),
        ("report", "--out", tmp_path / "report.html"),
        ("history", "compact"),
    ):
        result = run_cli(*arguments, "--quiet")
        assert (result.status, result.out, result.err) == (0, "", "")
    assert "complete" in run_cli("--quiet", "runs").out
    (share.put({"b": "new"}).out / "b").write_text("foreign")
    result = run_cli("migrate", share.source, share.out, "--quiet")
    assert (result.status, result.err) == (1, "")
    assert "Failed: 1" in result.out


def test_library_output_is_logged_without_document_text(share, tmp_path, plugin_environment):
    job = share.put({"a": SECRET, "crash": SECRET}).job_file('[[stage]]\ntype = "noisy"')
    log_file = tmp_path / "run.log"
    result = run_cli(
        "run", job, "--verbose", "--log-file", log_file, "--json", env=plugin_environment
    )
    assert result.json["outcomes"]["failed"]["files"] == 2
    assert re.fullmatch(r"((crawl|noisy): .*\n)+", result.err)
    log = log_file.read_text()
    assert SECRET not in log
    for expected in (
        "some_parser: unknown token … in the header (test_logging.py:",
        "some_parser: cannot decode … as a number",
        "py.warnings.UserWarning: suspicious value …",
        "java.io.IOException …",
        "at org.example.Parser.parse(Parser.java:7)",
        "java.lang.OutOfMemoryError …",
        "SIGKILL(-9)",
        "in read_noisily\n  ValueError: …",
        '1 failed in stage "noisy": stage_error',
        '1 failed in stage "noisy": worker_crashed',
    ):
        assert expected in log


def test_tika_stack_traces_and_pdfium_advice_go_to_the_log(share, tmp_path):
    with pikepdf.new() as pdf:
        pdf.add_blank_page()
        pdf.Root.AcroForm = pikepdf.Dictionary(Fields=[], XFA=pdf.make_stream(b"<xdp/>"))
        pdf.save(form := io.BytesIO())
    relationship_types = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    word_type = "application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"
    damaged_word_file = build_zip_bytes(
        {
            "[Content_Types].xml": (
                '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
                '<Default Extension="xml" ContentType="application/xml"/><Default Extension="rels" '
                'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
                f'<Override PartName="/word/document.xml" ContentType="{word_type}"/></Types>'
            ),
            "_rels/.rels": (
                '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/'
                f'relationships"><Relationship Id="a" Type="{relationship_types}/officeDocument" '
                'Target="word/document.xml"/><Relationship Id="b" '
                f'Type="{relationship_types}/extended-properties" Target="app.xml"/>'
                "</Relationships>"
            ),
            "word/document.xml": "<document/>",
            "app.xml": f"<{SECRET}></mismatch>",
        }
    )
    share.put({"form.pdf": form.getvalue(), "damaged.docx": damaged_word_file})
    stages = '[[stage]]\ntype = "extract_text"\nfail_on_error = false\n'
    job = share.job_file(f'{stages}{stages}engine = "tika"\nfield = "tikaText"')
    result = run_cli("run", job, "--quiet", "--log-file", tmp_path / "run.log")
    assert (result.status, result.out, result.err) == (0, "", "")
    log = (tmp_path / "run.log").read_text()
    assert "compiled without XFA support" in log
    assert "at org.apache.tika.parser" in log
    assert SECRET not in log


def test_personal_data_and_terms_in_names_stay_out_of_the_log(share, tmp_path):
    name = f"{SECRET} {CARD_NUMBER}.txt"
    stages = (
        '[[stage]]\ntype = "trivial"\nextensions = ["txt"]\naction = "fail_job"\n'
        '[[stage]]\ntype = "pii"\n'
    )
    job = share.put({name: CARD_NUMBER}).job_file(stages)
    assert run_cli("run", job, "--verbose", "--log-file", tmp_path / "run.log").status == 3
    log = (tmp_path / "run.log").read_text()
    assert "ended early (stopped_by_rule)" in log
    assert SECRET not in log
    assert CARD_NUMBER not in log


def test_refusal_is_logged_without_the_value_that_it_quotes(share, tmp_path):
    job = share.job_file(f'[[stage]]\ntype = "redaction_terms"\nterms = "{SECRET}"')
    assert SECRET in run_cli("run", job, "--log-file", tmp_path / "run.log").err
    log = (tmp_path / "run.log").read_text()
    assert "refused (invalid_input)" in log
    assert SECRET not in log


def test_warning_is_logged_without_its_values(share, tmp_path, plugin_environment):
    job = share.put({"a": "x"}).job_file('[[stage]]\ntype = "warner"')
    result = run_cli("run", job, "--log-file", tmp_path / "run.log", env=plugin_environment)
    assert f"no table has the value {SECRET}" in result.out + result.err
    log = (tmp_path / "run.log").read_text()
    assert "no table has the value …" in log
    assert SECRET not in log


@pytest.mark.parametrize("status", [0, 1, 2])
def test_sys_exit_in_a_plugin_exits_with_3(share, plugin_environment, status):
    job = share.put({"a": "x"}).job_file(f'[[stage]]\ntype = "exiting"\nstatus = {status}')
    result = run_cli("run", job, "--log-file", share.folder / "run.log", env=plugin_environment)
    assert (result.status, "unexpected SystemExit" in result.err) == (3, True)


def test_unexpected_exception_exits_with_3_and_a_sanitized_traceback(
    share, tmp_path, plugin_environment
):
    job = share.put({"a": "x"}).job_file('[[stage]]\ntype = "broken"')
    result = run_cli("run", job, "--log-file", tmp_path / "run.log", env=plugin_environment)
    assert result.status == 3
    assert "unexpected EOFError" in result.err
    log = (tmp_path / "run.log").read_text()
    assert "in columns\n  EOFError: ran out of input after …" in log
    assert SECRET not in log + result.err
    assert reshelve.History().runs()["reason_code"].to_list() == ["internal_error"]


def test_log_file_that_cannot_be_opened_is_refused_and_a_full_one_is_survived(share):
    arguments = ("migrate", share.put({"a": "x"}).source, share.out, "--quiet", "--log-file")
    refused = run_cli(*arguments, share.folder / "missing" / "run.log")
    assert (refused.status, share.out.exists()) == (2, False)
    assert "--log-file" in refused.err
    result = run_cli(*arguments, "/dev/full")
    assert result.status == 0
    assert result.err == "cannot write to the log /dev/full: no space left on device\n"
    assert share.delivered() == {"a": b"x"}


def test_control_characters_cannot_forge_a_record(share, tmp_path):
    job = share.put({"a": "x"}).job_file(top='name = "a\\u001b[2J\\nforged"')
    assert run_cli("run", job, "--log-file", tmp_path / "run.log").status == 0
    log = (tmp_path / "run.log").read_text()
    assert 'job "a\\x1b[2J\n  forged"' in log


def test_python_callers_get_records_from_workers(share, caplog):
    share.put({f"{index}": "x" for index in range(6)})
    fault = ("read", "/share/3", "ETIMEDOUT", share.folder / "counter", 1)
    with caplog.at_level(logging.INFO, "reshelve"):
        reshelve.Job(FaultySource(path=share.source, fault=fault), share.out).run(sizes=TINY_LIMITS)
    (retry,) = (record for record in caplog.records if "ETIMEDOUT" in record.getMessage())
    assert (retry.levelname, retry.process != os.getpid()) == ("WARNING", True)


def test_stalled_step_keeps_logging_its_count(caplog, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.01)
    with (
        caplog.at_level(logging.INFO, "reshelve"),
        progress.Progress().track_step("write", 9) as step,
    ):
        step.advance(4)
        deadline = time.monotonic() + 10
        while len(caplog.messages) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert caplog.messages[2].startswith("write: 4 of 9")


@given(
    strategies.lists(
        strategies.sampled_from(
            ["at", "ERROR", "File", "\t", "(", ")", ".", '"', ":", " ", SECRET, CARD_NUMBER]
        )
    )
)
def test_sanitized_line_has_no_free_text(tokens):
    line = sanitize_output_line(" ".join(tokens))
    assert SECRET not in line
    assert CARD_NUMBER not in line
