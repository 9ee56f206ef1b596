"""Try, install, test or lint reshelve. Each command first sets up the environment that it needs.

python3 dev.py demo                           migrate an example share and show the result
python3 dev.py install DIRECTORY [EXTRA...]   install reshelve in a new virtual environment
python3 dev.py test [ARGS]                    run the tests; ARGS go to pytest
python3 dev.py quick [ARGS]                   run the quick subset of the tests
python3 dev.py coverage [ARGS]                run the tests with branch coverage
python3 dev.py lint                           run ruff, strict mypy and the import rules
python3 dev.py hooks                          make git run the linters before each commit
python3 dev.py pin                            pin the latest releases in constraints.txt
"""

# Any installed Python starts this script, so it avoids syntax that is newer than Python 3.9.

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
DEVELOPMENT_ENVIRONMENT = ROOT / ".venv"
UV_ENVIRONMENT = ROOT / ".uv"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
SETUP_INPUTS = ("pyproject.toml", "constraints.txt", ".python-version")
ALL_DEPENDENCIES = ("pyproject.toml", "--all-extras", "--group", "dev")


def get_program(name, environment=DEVELOPMENT_ENVIRONMENT):
    """Return the path of the program `name` in the virtual `environment`."""
    if os.name == "nt":
        return environment / "Scripts" / f"{name}.exe"
    return environment / "bin" / name


def run_command(*command):
    """Run `command` in the checkout, and exit with its status if it fails."""
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def find_uv():
    """Return the uv on PATH, or else a private copy that pip installs on first use."""
    uv = shutil.which("uv") or get_program("uv", UV_ENVIRONMENT)
    if not os.path.exists(uv):
        print(f"Installing uv in {UV_ENVIRONMENT.name}", flush=True)
        run_command(sys.executable, "-m", "venv", "--clear", UV_ENVIRONMENT)
        pip = (get_program("python", UV_ENVIRONMENT), "-m", "pip", "--disable-pip-version-check")
        run_command(*pip, "install", "--quiet", "--constraint", "constraints.txt", "uv")
    return uv


def find_python(uv):
    """Return the path of the pinned Python, or its version if `uv` has to download it."""
    command = (uv, "python", "find", "--system", PYTHON_VERSION)
    path = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    # A version manager's symlink is in a home directory, which other users cannot enter.
    return os.path.realpath(path) if path else PYTHON_VERSION


def create_environment(environment, *requirements):
    """Create the virtual `environment` with the pinned Python, and install `requirements`."""
    print(f"Installing reshelve with Python {PYTHON_VERSION} in {environment}", flush=True)
    uv = find_uv()
    run_command(uv, "venv", "--quiet", "--seed", "--python", find_python(uv), environment)
    options = ("--quiet", "--compile-bytecode", "--constraint", "constraints.txt")
    python = get_program("python", environment)
    run_command(uv, "pip", "install", "--python", python, *options, *requirements)


def set_up_development_environment():
    """Create .venv, unless it was made from the same `SETUP_INPUTS` in the same directory."""
    inputs = b"".join((ROOT / name).read_bytes() for name in SETUP_INPUTS) + bytes(ROOT)
    marker = DEVELOPMENT_ENVIRONMENT / f"setup-{hashlib.sha256(inputs).hexdigest()[:12]}"
    if not (marker.exists() and get_program("python").exists()):
        shutil.rmtree(DEVELOPMENT_ENVIRONMENT, ignore_errors=True)
        create_environment(DEVELOPMENT_ENVIRONMENT, "--editable", ".", "-r", *ALL_DEPENDENCIES)
        marker.touch()


def run_tool(name, *arguments):
    """Run the program `name` of the development environment."""
    set_up_development_environment()
    run_command(get_program(name), *arguments)


def run_demo():
    shutil.rmtree(ROOT / "demo", ignore_errors=True)
    run_tool("python", "examples/make_share.py", "demo/share")
    os.environ["RESHELVE_HISTORY"] = str(ROOT / "demo" / "history")
    for arguments in ("run examples/finance.toml", "query reconciliation", "verify --source"):
        print("\n$ reshelve", arguments, flush=True)
        run_tool("reshelve", *arguments.split())
    print("\nThe files and their sidecars are in demo/out.")


def install_package(directory, *extras):
    environment = Path(directory).expanduser().absolute()
    if environment.exists() and (not environment.is_dir() or any(environment.iterdir())):
        sys.exit(f"{environment} exists and is not an empty directory; choose a new directory")
    create_environment(environment, f".[{','.join(extras)}]" if extras else ".")
    activation_script = get_program("python", environment).with_name("activate")
    print("To use it, run:", activation_script if os.name == "nt" else f". {activation_script}")


def run_tests(*arguments):
    run_tool("pytest", "--numprocesses", "auto", *arguments)


def run_quick_tests(*arguments):
    run_tests("-m", "quick", *arguments)


def measure_coverage(*arguments):
    run_tests("--cov", "--cov-report", "term:skip-covered", "--cov-report", "html", *arguments)


def run_linters():
    run_tool("ruff", "check")
    run_tool("ruff", "format", "--check")
    run_tool("mypy")
    run_tool("lint-imports", "--no-cache")


def install_hooks():
    run_tool("pre-commit", "install")


def pin_versions():
    resolution = ("--upgrade", "--universal", "--python-version", PYTHON_VERSION)
    output = ("--quiet", "--no-annotate", "--custom-compile-command", "python3 dev.py pin")
    arguments = (*ALL_DEPENDENCIES, *resolution, *output, "--output-file", "constraints.txt")
    run_command(find_uv(), "pip", "compile", *arguments)


#: Each command's function, and the minimum and maximum number of its arguments.
COMMANDS = {
    "demo": (run_demo, 0, 0),
    "install": (install_package, 1, sys.maxsize),
    "test": (run_tests, 0, sys.maxsize),
    "quick": (run_quick_tests, 0, sys.maxsize),
    "coverage": (measure_coverage, 0, sys.maxsize),
    "lint": (run_linters, 0, 0),
    "hooks": (install_hooks, 0, 0),
    "pin": (pin_versions, 0, 0),
}


def main():
    name, *arguments = sys.argv[1:] or [""]
    function, min_count, max_count = COMMANDS.get(name, (None, 0, 0))
    if function is None or not min_count <= len(arguments) <= max_count:
        sys.exit(__doc__)
    function(*arguments)


if __name__ == "__main__":
    main()
