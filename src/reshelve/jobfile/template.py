"""The job file that `reshelve init` writes, optionally with mappings exported from 3Sixty."""

import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from reshelve.errors import Refused
from reshelve.expressions.mapping import Mapping
from reshelve.options.text_file import read_text

_MAPPING_KINDS = {"FIELD": "field", "CALCULATED": "field", "TYPE": "type", "ASPECT": "aspect"}
_TARGET_TYPES = {
    **dict.fromkeys(("TEXT", "TEXTAREA", "STRING", "URI"), "text"),
    **dict.fromkeys(("INTEGER", "LONG"), "integer"),
    **dict.fromkeys(("DECIMAL", "DOUBLE"), "decimal"),
    **dict.fromkeys(("CHECKBOX", "BOOLEAN"), "boolean"),
    **dict.fromkeys(("ANY", "READONLY", "")),
    "DATE": "date",
    "DATETIME": "datetime",
}
_EXAMPLE_MAPPING = """\
# [[mapping]]
# source = "owner"           # a field; or expression = "toUpperCase('#{owner}')"
# target = "cm:author"
# type = "text"              # integer, decimal, boolean, yes_no, date or datetime
"""


def render_job_template(name: str, source: str, output: str, mappings_file: Path | None) -> str:
    template = Template((files(__package__) / "template.toml").read_text("utf-8"))
    mappings = (
        _EXAMPLE_MAPPING
        if mappings_file is None
        else "\n".join(map(_format_mapping, load_3sixty_mappings(mappings_file)))
    )
    return template.substitute(
        name=_quote_toml_string(name),
        source=_quote_toml_string(source),
        output=_quote_toml_string(output),
        mappings=mappings,
    )


def load_3sixty_mappings(path: Path) -> list[dict[str, str]]:
    """Return the mappings of the 3Sixty JSON export at `path`, sorted by position."""
    try:
        entries = _parse_export(read_text(path))
        errors, mappings = [], []
        for number, entry in enumerate(entries, 1):
            try:
                mappings.append((float(entry.get("position") or 0), _convert_mapping(entry)))
            except (Refused, ValueError, TypeError) as error:
                errors.append(f"mapping {number}: {error}")
        if errors:
            raise Refused(*errors)
    except Refused as export_error:
        raise export_error.with_origin(str(path)) from None
    return [mapping for _, mapping in sorted(mappings, key=lambda pair: pair[0])]


def _parse_export(text: str) -> list[dict[str, Any]]:
    try:
        export_data = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise Refused(f"not valid JSON: {error}; export the mappings again") from None
    entries = export_data.get("mappings") if isinstance(export_data, dict) else export_data
    if (
        not entries
        or not isinstance(entries, list)
        or not all(isinstance(entry, dict) for entry in entries)
    ):
        raise Refused('the file contains no "mappings" list; export them from the Job Mapping page')
    return entries


def _convert_mapping(entry: dict[str, Any]) -> dict[str, str]:
    source, target, target_type = (
        str(entry.get(key) or "").strip() for key in ("source", "target", "targetType")
    )
    mapping_type = str(entry.get("mappingType") or "FIELD_MAPPING").upper()
    family = mapping_type.partition("_")[0]
    if family not in _MAPPING_KINDS:
        raise Refused(f"unsupported mappingType {mapping_type}; remove the mapping")
    if _MAPPING_KINDS[family] != "field":
        mapping = {"kind": _MAPPING_KINDS[family], "source": source or "*", "target": target}
    else:
        if target_type.upper() not in _TARGET_TYPES:
            raise Refused(f"unsupported targetType {target_type}; change it")
        is_calculated = family == "CALCULATED" or "#{" in source or source.startswith("'")
        mapping = {"expression" if is_calculated else "source": source, "target": target}
        if value_type := _TARGET_TYPES[target_type.upper()]:
            mapping["type"] = value_type
    Mapping.model_validate(mapping)
    return mapping


def _format_mapping(mapping: dict[str, str]) -> str:
    return "[[mapping]]\n" + "".join(
        f"{key} = {_quote_toml_string(value)}\n" for key, value in mapping.items()
    )


def _quote_toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
