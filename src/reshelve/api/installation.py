"""Which optional parts are installed, and the commands that install the others."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.request import url2pathname

from reshelve.console.progress import format_size
from reshelve.content.readers import ocr
from reshelve.errors import Refused, Stopped, format_error
from reshelve.execution.pool import WorkerPool
from reshelve.history.store import Store
from reshelve.pii.detectors import names

_EXTRA_REQUIREMENT = re.compile(r"""([\w.-]+).*; *extra == ['"]([\w-]+)['"]""")
_SYSTEM_INSTALL_COMMANDS = {
    "tesseract": {
        "linux": "apt install tesseract-ocr",
        "darwin": "brew install tesseract",
        "win32": "winget install UB-Mannheim.TesseractOCR",
    },
    "language": {
        "linux": "apt install tesseract-ocr-LANGUAGE",
        "darwin": "brew install tesseract-lang",
        "win32": "winget install --interactive UB-Mannheim.TesseractOCR",
    },
    "libreoffice": {
        "linux": "apt install libreoffice",
        "darwin": "brew install --cask libreoffice",
        "win32": "winget install TheDocumentFoundation.LibreOffice",
    },
}


@dataclass(frozen=True)
class Component:
    name: str
    is_available: bool
    #: The version or location; or why the component is not available.
    detail: str
    install_command: str | None = None
    #: Whether every job needs it.
    is_required: bool = False


def list_components(history_directory: Path | None = None) -> list[Component]:
    """Return the state of everything that a job may need."""
    python_install = f"uv python install {sys.version_info.major}.{sys.version_info.minor}"
    python = f"{platform.python_version()} at {sys.executable}"
    return [
        Component("Python", True, python, python_install, is_required=True),
        _check_history(history_directory),
        _check_temporary_directory(),
        _check_workers(),
        *_check_extras(),
        *_check_ocr(),
        *_check_name_models(),
        _check_libreoffice(),
    ]


def format_extra_install_command(extra: str) -> str:
    """Return the command that installs `extra` from where this reshelve was installed from."""
    origin = json.loads(metadata.distribution("reshelve").read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        arguments = [f"reshelve[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    else:
        path = url2pathname(url, require_scheme=True) if url.startswith("file:") else ""
        is_editable = origin.get("dir_info", {}).get("editable")
        arguments = [
            *(["-e"] if is_editable else []),
            f"{path if os.path.exists(path) else '.'}[{extra}]",
        ]
    if find_spec("pip") is None:
        return _join_command("uv", "pip", "install", "--python", sys.executable, *arguments)
    return _join_command(sys.executable, "-m", "pip", "install", *arguments)


def _join_command(*words: str) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _get_system_install_command(package: str) -> str:
    commands = _SYSTEM_INSTALL_COMMANDS[package]
    return commands.get(sys.platform, commands["linux"])


def _check_history(directory: Path | None) -> Component:
    try:
        path = Store(directory).directory
    except Refused as refusal:
        return Component("history", False, str(refusal), is_required=True)
    existing_path = next(parent for parent in (path, *path.parents) if parent.exists())
    if not os.access(existing_path, os.W_OK):
        detail = f"{existing_path} is not writable; pass --history or set RESHELVE_HISTORY"
        return Component("history", False, detail, is_required=True)
    free_space = format_size(shutil.disk_usage(existing_path).free)
    return Component("history", True, f"{path}, {free_space} free", is_required=True)


def _check_temporary_directory() -> Component:
    try:
        path = tempfile.gettempdir()
    except OSError as error:
        return Component("temporary directory", False, f"{format_error(error)}; set TMPDIR")
    free_space = format_size(shutil.disk_usage(path).free)
    return Component("temporary directory", True, f"{path}, {free_space} free")


def _check_workers() -> Component:
    tasks = iter([(0, None)])
    with closing(WorkerPool()) as workers:
        try:
            list(workers.run(abs, lambda: next(tasks, None), needs_process=True))
        except Stopped as stop:
            return Component("workers", False, str(stop))
        return Component("workers", True, f"{workers.count} processes")


def _check_extras() -> Iterator[Component]:
    packages_by_extra: dict[str, list[str]] = {}
    for requirement in metadata.requires("reshelve") or ():
        if match := _EXTRA_REQUIREMENT.fullmatch(requirement):
            packages_by_extra.setdefault(match[2], []).append(match[1])
    for extra, packages in packages_by_extra.items():
        command = format_extra_install_command(extra)
        try:
            versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
        except metadata.PackageNotFoundError as error:
            yield Component(f"extra {extra}", False, f"needs {error.name}", command)
        else:
            yield Component(f"extra {extra}", True, versions, command)


def _check_ocr() -> Iterator[Component]:
    is_installed = shutil.which("tesseract") is not None
    version = next(iter(ocr.query_tesseract("--version")), "") if is_installed else "needed for OCR"
    yield Component("Tesseract", is_installed, version, _get_system_install_command("tesseract"))
    languages = ocr.query_tesseract("--list-langs")[1:] if is_installed else []
    command = _get_system_install_command("language")
    yield Component("OCR languages", bool(languages), ", ".join(languages) or "none", command)


def _check_name_models() -> Iterator[Component]:
    installed = {entry.name for entry in metadata.entry_points(group="spacy_models")}
    for model in sorted({names.DEFAULT_MODEL, *installed}):
        is_usable = names.get_model_error(model) is None
        detail = names.get_model_version(model) if is_usable else "needed to find names"
        command = _join_command(sys.executable, "-m", "spacy", "download", model)
        yield Component(f"name model {model}", is_usable, detail, command)


def _check_libreoffice() -> Component:
    path = shutil.which("soffice") or shutil.which("libreoffice")
    detail = path or "opens review workbooks and redacted copies"
    command = _get_system_install_command("libreoffice")
    return Component("LibreOffice", path is not None, detail, command)
