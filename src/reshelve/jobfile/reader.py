"""Parsing of a job file's tables into job components, reporting all errors together."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from reshelve import plugins
from reshelve.connector import Output, Source
from reshelve.engine import validation
from reshelve.errors import Failure, Refused
from reshelve.expressions.mapping import Mapping
from reshelve.options.base import NonEmptyStr, Options
from reshelve.options.text_file import read_text
from reshelve.stage import Stage

_ROLE_CLASSES: dict[str, type] = {
    "source": Source,
    "stage": Stage,
    "mapping": Mapping,
    "output": Output,
}


class JobFile(Options):
    #: Together with the source and the output, identifies the job in the history.
    name: NonEmptyStr = "job"
    #: Stop the run once more items than this have failed.
    max_errors: Annotated[int, Field(ge=0, strict=True)] | None = None
    source: Any = None
    stage: Any = None
    mapping: Any = None
    output: Any = None


class JobComponents(NamedTuple):
    name: str
    max_errors: int | None
    source: Source
    stages: list[Stage]
    mappings: list[Mapping]
    outputs: list[Output]


def read_job_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line_match = re.search(r"at line (\d+)", str(error))
        line = (
            text.split("\n")[int(line_match[1]) - 1]
            if line_match
            else text.rstrip().rpartition("\n")[2]
        )
        hint = "correct that line"
        if "\\" in line:
            hint = "use single quotes for a string that contains backslashes"
        elif re.search("[“”‘’]", line):
            hint = "use straight quotes"
        elif re.search(r"[^\S \t]", line):
            hint = "replace the non-ASCII whitespace with spaces"
        raise Refused(f"not valid TOML: {error}; {hint}") from None


def build_job_components(tables: dict[str, Any]) -> JobComponents:
    errors: list[Failure] = []
    top_level = JobFile()
    try:
        top_level = JobFile(**tables)
    except Refused as validation_error:
        errors += validation_error.errors

    def build_component(role: Any, location: str, table: Any) -> Any:
        try:
            if isinstance(table, _ROLE_CLASSES[role]):
                return table
            if isinstance(table, type):
                raise Refused(f"is a class; pass an instance, as in {table.__name__}(...)")
            if not isinstance(table, dict):
                header = f"[[{role}]]" if role in ("stage", "mapping") else f"[{role}]"
                raise Refused(f"should be a table; write its keys under {header}")
            if role == "stage" and isinstance(label := table.get("name", table.get("type")), str):
                location += f" ({label})"
            return Mapping(**table) if role == "mapping" else plugins.build_plugin(role, table)
        except Refused as validation_error:
            errors.extend(validation_error.with_origin(location).errors)
            return None

    def build_components(role: str) -> list[Any]:
        value = tables.get(role, [])
        role_tables = value if isinstance(value, list | tuple) else [value]
        return [
            build_component(role, f"{role} {number}", table)
            for number, table in enumerate(role_tables, 1)
        ]

    source, outputs = None, []
    if "source" in tables:
        source = build_component("source", "source", tables["source"])
    else:
        errors += Refused(
            "the source is missing; add a [source] table with its type and path"
        ).errors
    stages, mappings = build_components("stage"), build_components("mapping")
    if isinstance(tables.get("output"), list | tuple):
        outputs = build_components("output")
    elif tables.get("output") is not None:
        outputs = [build_component("output", "output", tables["output"])]
    for output in outputs or [None]:
        job_errors = validation.validate_job(source, stages, mappings, output)
        errors += [error for error in job_errors if error not in errors]
    errors += Refused(
        *validation.validate_output_overlap([output for output in outputs if output])
    ).errors
    if errors or source is None:
        raise Refused(*errors)
    return JobComponents(top_level.name, top_level.max_errors, source, stages, mappings, outputs)
