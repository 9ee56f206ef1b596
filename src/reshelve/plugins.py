"""Looks up stages and connectors by `type`. Only those that a job names are imported."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from reshelve.errors import Refused, suggest_alternative

Role = Literal["source", "stage", "output"]


@cache
def get_entry_points(role: Role) -> dict[str, EntryPoint]:
    """Return the installed entry points for `role`, by `type` name."""
    return {entry.name: entry for entry in _load_entry_points().select(group=f"reshelve.{role}s")}


@cache
def _load_entry_points() -> Any:
    return entry_points()


def build_plugin(role: Role, table: Mapping[str, Any]) -> Any:
    """Build the stage or connector from the job-file `table`."""
    options = dict(table)
    type_name, plugins_by_type = options.pop("type", None), get_entry_points(role)
    if not isinstance(type_name, str):
        raise Refused(f'the key "type" is missing; {suggest_alternative("", plugins_by_type)}')
    if type_name not in plugins_by_type:
        raise Refused(
            f'no {role} of type "{type_name}"; {suggest_alternative(type_name, plugins_by_type)}'
        )
    return plugins_by_type[type_name].load()(**options)


def get_plugin_type(role: Role, plugin: object) -> str:
    """Return the `type` of the exact class of `plugin`. A subclass does not inherit one."""
    cls = type(plugin)
    for name, entry in get_entry_points(role).items():
        if entry.attr.rpartition(".")[2] == cls.__name__ and entry.load() is cls:
            return name
    raise Refused(
        f"{cls.__name__} is not installed as a plug-in, so a job file cannot name it; "
        f"add it to the entry point group reshelve.{role}s"
    )


def to_options_table(role: Role, connector: Any) -> dict[str, Any]:
    """Return the job-file table for `connector`. `type` is None if it is not a plug-in."""
    classes = [f"{cls.__module__}:{cls.__qualname__}" for cls in type(connector).__mro__]
    type_names = {entry.value: name for name, entry in get_entry_points(role).items()}
    type_name = next((type_names[cls] for cls in classes if cls in type_names), None)
    option_names = set(get_entry_points(role)[type_name].load().model_fields) if type_name else None
    options = connector.model_dump(include=option_names, exclude_defaults=True)
    return {"type": type_name, **json.loads(json.dumps(options, default=str))}
