import runpy
import shutil
import subprocess
import sys

import pytest

from fixtures.http_server import build_chat_response, build_term_list, serve_http
from fixtures.support import ROOT, read_file_tree, run_cli, stat_tree


@pytest.fixture
def examples(tmp_path):
    runpy.run_path(ROOT / "examples/make_share.py")["make_share"](tmp_path / "demo/share")
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


@pytest.mark.parametrize(
    ("job", "redacted_terms"),
    [("redact", [b"Okafor", b"40318827", b"Harbour", b"64,800"]), ("redact_with_llm", [b"Okafor"])],
)
def test_redaction_examples_remove_terms(examples, job, redacted_terms):
    def handle_request(request):
        return build_chat_response(
            build_term_list(*["Maria Okafor", "Okafor"] * ("Okafor" in request.body))
        )

    with serve_http(handle_request) as server:
        arguments = ("run", examples / f"{job}.toml", "--history", examples / "history")
        assert run_cli(*arguments, env={"LLM_URL": server.url}).status == 0
    (output_directory,) = (examples.parent / "demo").glob("redacted*")
    delivered = read_file_tree(output_directory)
    assert b"is offered a" in delivered["███/Offer to ███.txt"]
    assert not [word for word in redacted_terms if word in b"".join(delivered.values())]


def test_example_share_is_deterministic_and_refuses_nonempty_directory(examples):
    first, second = (examples.parent / "demo" / name for name in ("share", "again"))
    arguments = [sys.executable, examples / "make_share.py", second]
    subprocess.run(arguments, check=True)
    assert read_file_tree(first) == read_file_tree(second)
    before = stat_tree(second)
    assert (
        "not an empty directory" in subprocess.run(arguments, capture_output=True, text=True).stderr
    )
    assert stat_tree(second) == before


def test_demo_runs_with_under_50_output_lines(examples, monkeypatch, capfd):
    shutil.copy(ROOT / ".python-version", examples.parent)
    (examples.parent / ".venv").symlink_to(sys.prefix)
    run_demo = runpy.run_path(shutil.copy(ROOT / "dev.py", examples.parent))["run_demo"]
    monkeypatch.setitem(run_demo.__globals__, "set_up_development_environment", lambda: None)
    run_demo()
    lines = capfd.readouterr().out.splitlines()
    assert "The totals balance." in lines
    assert len(lines) < 50
