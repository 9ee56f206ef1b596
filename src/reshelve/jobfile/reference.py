"""The job file JSON Schema and the reference page, both generated from the option models."""

import inspect
import json
import re
from contextlib import suppress
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from reshelve import plugins
from reshelve.expressions.mapping import Mapping
from reshelve.jobfile.reader import JobFile
from reshelve.options.base import Options
from reshelve.stage import Stage

_COMMENTED_FIELD = re.compile(r"((?:^ +#:.*\n)+) +(\w+):", re.MULTILINE)


def _extract_descriptions(model: type[Options]) -> dict[str, str]:
    """Return the `#:` comment of each option of `model`, by option name."""
    descriptions = {}
    for cls in reversed(model.__mro__):
        with suppress(OSError, TypeError):
            for comment, name in _COMMENTED_FIELD.findall(
                inspect.getsource(cls) if issubclass(cls, Options) else ""
            ):
                descriptions[name] = " ".join(comment.replace("#:", "").split())
    return descriptions


def _build_table_schema(model: type[Options], plugin_type: str | None = None) -> dict[str, Any]:
    schema = model.model_json_schema(schema_generator=_SchemaGenerator)
    descriptions = _extract_descriptions(model)
    for name, option in schema["properties"].items():
        option.pop("title", None)
        option["description"] = descriptions.get(name, "")
    if plugin_type is not None:
        schema["properties"] = {"type": {"const": plugin_type}, **schema["properties"]}
        schema["required"] = ["type", *schema.get("required", [])]
    return schema


def build_job_schema() -> dict[str, Any]:
    def build_role_schema(role: plugins.Role) -> dict[str, Any]:
        return {
            "oneOf": [
                _build_table_schema(entry.load(), name)
                for name, entry in sorted(plugins.get_entry_points(role).items())
            ]
        }

    schema = _build_table_schema(JobFile)
    schema["properties"] |= {
        "source": build_role_schema("source"),
        "stage": {"type": "array", "items": build_role_schema("stage")},
        "mapping": {"type": "array", "items": _build_table_schema(Mapping)},
        "output": {
            "anyOf": [
                build_role_schema("output"),
                {"type": "array", "items": build_role_schema("output")},
            ]
        },
    }
    dialect = "http://json-schema.org/draft-07/schema#"
    return {"$schema": dialect, **schema, "title": "reshelve job", "required": ["source"]}


def render_reference_page() -> str:
    lines = [
        "# Reference",
        "",
        "Every option of a job file. `reshelve reference` prints this page.",
    ]
    roles: tuple[plugins.Role, ...] = ("source", "stage", "output")
    for role in roles:
        lines += ["", f"## {role.title()}s"]
        if role == "stage":
            lines += ["", "Every stage has these options:", *_render_options_table(Stage, set())]
        for name, entry in sorted(plugins.get_entry_points(role).items()):
            shared_options = set(Stage.model_fields) if role == "stage" else set()
            lines += [
                "",
                f"### {name}",
                "",
                inspect.getdoc(entry.load()) or "",
                *_render_options_table(entry.load(), shared_options),
            ]
    lines += [
        "",
        "## Mappings",
        "",
        inspect.getdoc(Mapping) or "",
        *_render_options_table(Mapping, set()),
    ]
    return "\n".join(lines) + "\n"


def _render_options_table(model: type[Options], omitted: set[str]) -> list[str]:
    lines = ["", "| Option | Default | Meaning |", "|---|---|---|"]
    for name, option in _build_table_schema(model)["properties"].items():
        field = model.model_fields[name]
        value = getattr(field.default, "source", field.default)
        default = (
            "required"
            if field.is_required()
            else ""
            if value in (None, [])
            else f"`{json.dumps(value)}`"
        )
        choices = [
            choice
            for variant in option.get("anyOf", [option])
            for choice in variant.get("enum", [])
        ]
        description = option["description"] + (
            f" One of `{'`, `'.join(choices)}`." if choices else ""
        )
        if name not in omitted:
            lines.append(f"| `{name}` | {default} | {description} |".replace("\\\\", "\\"))
    return lines


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = {"non-serializable-default"}
