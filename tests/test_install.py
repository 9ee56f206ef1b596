"""The package as users get it, away from the checkout."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures.support import ROOT, SUFFIX, read_file_tree, require_program, require_public_data

UV = Path(sys.executable).with_name("uv")


def run_command(directory, *command):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_command_migrates_and_verifies(tmp_path, origin):
    documents = require_public_data("documents")
    require_program("git")
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run_command(tmp_path, UV, "build", "--out-dir", "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    programs = tmp_path / "environment" / "bin"
    run_command(tmp_path, UV, "venv", "--python", sys.executable, programs.parent)
    constraints = ("--constraint", ROOT / "constraints.txt")
    run_command(
        tmp_path, UV, "pip", "install", "--python", programs / "python", *constraints, requirement
    )

    def run_reshelve(*arguments):
        return run_command(tmp_path, programs / "reshelve", *arguments)

    run_reshelve("migrate", documents, "out")
    run_reshelve("verify", "--source")
    run_reshelve("query", "overview")
    output = read_file_tree(tmp_path / "out")
    assert {p: data for p, data in output.items() if not p.endswith(SUFFIX)} == read_file_tree(
        documents
    )

    def get_extra():
        components = json.loads(run_reshelve("doctor", "--json"))["components"]
        return next(component for component in components if component["name"] == "extra mysql")

    extra = get_extra()
    assert not extra["is_available"]
    installer, *arguments = shlex.split(extra["install_command"])
    assert installer == "uv"
    run_command(tmp_path, UV, *arguments)
    assert get_extra()["is_available"]
