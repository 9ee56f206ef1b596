import json
import shlex
from importlib import metadata

import pytest

from fixtures.support import ROOT, require_program, run_cli
from reshelve.api import installation


def get_components(result):
    return {component["name"]: component for component in result.json["components"]}


def test_doctor_finds_what_is_installed():
    require_program("tesseract")
    result = run_cli("doctor", "--json")
    components = get_components(result)
    assert (result.status, result.json["ok"]) == (0, True)
    assert "eng" in components["OCR languages"]["detail"].split(", ")
    assert components["extra smb"]["detail"] == f"smbprotocol {metadata.version('smbprotocol')}"
    assert shlex.split(components["extra smb"]["install_command"])[-1] == f"{ROOT}[smb]"
    extras = metadata.metadata("reshelve").get_all("Provides-Extra")
    assert {f"extra {extra}" for extra in extras} < components.keys()


def test_doctor_gives_install_commands_for_what_is_missing():
    lines = run_cli("doctor", env={"PATH": "", "PYTHONPATH": ""}).out.splitlines()
    for name, package in [("Tesseract", "tesseract"), ("LibreOffice", "libreoffice")]:
        index = next(index for index, line in enumerate(lines) if line.startswith(name))
        assert lines[index].split()[1] == "missing"
        assert f"install {package}" in lines[index + 1].replace(" --cask", "")
    assert any(line.endswith("-m spacy download en_core_web_lg") for line in lines)


def test_doctor_fails_for_an_unusable_history(tmp_path):
    (tmp_path / "notes.txt").write_text("not a history")
    result = run_cli("doctor", "--history", tmp_path, "--json")
    assert (result.status, get_components(result)["history"]["is_available"]) == (1, False)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (
            {"url": "https://example.org/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "reshelve[s3] @ git+https://example.org/r.git@abc",
        ),
        ({"url": ROOT.as_uri(), "dir_info": {}}, f"{ROOT}[s3]"),
        ({"url": "file:///deleted/reshelve.whl", "archive_info": {}}, ".[s3]"),
        ({}, ".[s3]"),
    ],
)
def test_extra_is_installed_from_the_same_origin(monkeypatch, origin, expected):
    monkeypatch.setattr(metadata.PathDistribution, "read_text", lambda *_: json.dumps(origin))
    assert shlex.split(installation.format_extra_install_command("s3"))[-1] == expected
