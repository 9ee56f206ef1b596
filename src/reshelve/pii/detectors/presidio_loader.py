"""Loads classes of the installed Presidio without importing the whole package.

Importing any of its modules runs its packages' `__init__`, which import spaCy and cloud clients
and take seconds in each worker. Those files are therefore only parsed, to locate each class.
Loaded modules stay out of `sys.modules`, so a program's own Presidio import is unaffected.
"""

import ast
import builtins
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec, module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

PRESIDIO_PACKAGE = "presidio_analyzer"
RECOGNIZERS_PACKAGE = f"{PRESIDIO_PACKAGE}.predefined_recognizers"
_MODEL_BASED_PACKAGES = tuple(
    f"{RECOGNIZERS_PACKAGE}.{name}." for name in ("ner", "nlp_engine_recognizers", "third_party")
)


def iter_recognizer_names() -> Iterator[str]:
    """Yield the class names of the recognizers that need no model and no service."""
    return (
        name
        for name, module in sorted(_get_export_modules(RECOGNIZERS_PACKAGE).items())
        if not module.startswith(_MODEL_BASED_PACKAGES)
    )


def load_attribute(module: str, name: str) -> Any:
    """Return the object that `from module import name` would bind."""
    if name == "NlpArtifacts":
        return object  # It represents spaCy's results, and is used only in annotations.
    if _get_module_path(module).is_dir():
        return load_attribute(_get_export_modules(module)[name], name)
    return getattr(_load_module(module), name)


def _get_module_path(module: str) -> Path:
    spec = find_spec(PRESIDIO_PACKAGE)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent.joinpath(*module.split(".")[1:])


@cache
def _get_export_modules(package: str) -> dict[str, str]:
    """Map each name that `package` re-exports to the module that it is imported from."""
    return {
        alias.name: resolve_name("." * statement.level + (statement.module or ""), package)
        for statement in ast.parse((_get_module_path(package) / "__init__.py").read_bytes()).body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }


@cache
def _load_module(name: str) -> ModuleType:
    spec = spec_from_file_location(name, _get_module_path(name).with_suffix(".py"))
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_isolated}
    spec.loader.exec_module(module)
    return module


def _import_isolated(
    name: str, module_globals: Any, module_locals: Any, from_list: Sequence[str] | None, level: int
) -> Any:
    """Replace `__import__`, resolving imports from Presidio with `load_attribute`."""
    module = resolve_name("." * level + name, module_globals["__package__"])
    if from_list and module.partition(".")[0] == PRESIDIO_PACKAGE:
        return SimpleNamespace(
            **{imported_name: load_attribute(module, imported_name) for imported_name in from_list}
        )
    return __import__(name, module_globals, module_locals, from_list or (), level)
