"""Serialization of job components to a TOML job file."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl
import tomli_w
from pydantic import BaseModel, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from reshelve import plugins
from reshelve.errors import Failure, Refused, format_error
from reshelve.expressions import Expression
from reshelve.jobfile import reader
from reshelve.options.credentials import Secret, SecretUrl
from reshelve.options.locations import ExpandedUrl
from reshelve.storage.urls import is_url

_VARIABLE_REFERENCE = re.compile(r"(?i)(?:(?:basic|bearer|token) |[\w-]+=)?(?:\$\{\w+\})+")
#: Options and headers that have the `Secret` type but are known not to be secret.
_NON_SECRET_KEY = re.compile(r"(?i)user|accept(-\w+)?|content-\w+|cache-control|user-agent")
_LITERAL_SECRET_MESSAGE = (
    "may contain a secret; move it to an environment variable and write ${NAME}"
)


def save_job_file(components: reader.JobComponents, file: Path, overwrite: bool) -> None:
    try:
        text = "\n".join(_iter_sections(components, file.absolute().parent))
        data = text.encode()
        with open(file, "wb" if overwrite else "xb") as stream:
            stream.write(data)
    except Refused as validation_error:
        raise validation_error.with_origin(str(file)) from None
    except UnicodeEncodeError:
        raise Refused(f"{file}: a name in the job is not valid Unicode; rename it") from None
    except FileExistsError:
        with suppress(Refused):
            if reader.read_job_file(file) == tomllib.loads(text):
                return
        raise Refused(
            f"{file} exists with different content; choose another path, or pass overwrite=True"
        ) from None
    except OSError as error:
        raise Refused(f"cannot write {file}: {format_error(error)}") from None


def _iter_sections(components: reader.JobComponents, job_directory: Path) -> Iterator[str]:
    top_level = {"name": components.name, "max_errors": components.max_errors}
    yield _dump_toml({key: value for key, value in top_level.items() if value is not None})
    errors: list[Failure] = []
    roles: dict[Any, list[Any]] = {
        "source": [components.source],
        "stage": components.stages,
        "mapping": components.mappings,
        "output": components.outputs,
    }
    for role, models in roles.items():
        is_array = role in ("stage", "mapping") or len(models) > 1
        for number, model in enumerate(models, 1):
            location, table = f"{role} {number}" if is_array else role, {}
            try:
                if role != "mapping":
                    table["type"] = plugins.get_plugin_type(role, model)
                    location += f" ({table['type']})"
                table |= _serialize_options(model, job_directory)
            except Refused as error:
                errors += error.with_origin(location).errors
            # Dump each table separately: tomli_w would write a list of short tables inline.
            text = _dump_toml({role: table})
            yield text.replace(f"[{role}]", f"[[{role}]]", 1) if is_array else text
    if errors:
        raise Refused(*errors)


def _dump_toml(table: dict[str, Any]) -> str:
    # Multiline strings are more readable for scripts and queries, but lose carriage returns.
    multiline_text = tomli_w.dumps(table, multiline_strings=True)
    return multiline_text if tomllib.loads(multiline_text) == table else tomli_w.dumps(table)


def _serialize_options(model: BaseModel, job_directory: Path) -> dict[str, Any]:
    """Serialize the options that were explicitly set on `model`, even those at their defaults."""
    values = {
        field.alias or name: getattr(model, name)
        for name, field in type(model).model_fields.items()
        if name in model.model_fields_set
        and not (getattr(model, name) is None and field.default is None)
    }
    return _serialize_table(values, job_directory)


def _serialize_table(values: dict[Any, Any], job_directory: Path) -> dict[str, Any]:
    table, errors = {}, list[Failure]()
    for key, value in values.items():
        try:
            table[str(key)] = _serialize_value(str(key), value, job_directory)
        except Refused as error:
            errors += error.with_origin(str(key)).errors
    if errors:
        raise Refused(*errors)
    return table


def _serialize_value(key: str, value: object, job_directory: Path) -> object:
    match value:
        case Expression():
            return _serialize_value(key, value.source, job_directory)
        case pl.Expr():
            raise Refused("cannot serialize a Polars expression; use the expression language")
        case SecretUrl() | ExpandedUrl():
            return _serialize_url(value.template)
        case Secret() if _NON_SECRET_KEY.fullmatch(key) or _VARIABLE_REFERENCE.fullmatch(
            value.template
        ):
            return value.template
        case Secret() | SecretStr() | SecretBytes():
            raise Refused(_LITERAL_SECRET_MESSAGE)
        case str() if is_url(value):
            return _serialize_url(value)
        case Path():
            return _serialize_path(value, job_directory)
        case BaseModel():
            return _serialize_options(value, job_directory)
        case dict():
            return _serialize_table(value, job_directory)
        case list() | tuple():
            return [_serialize_value(key, item, job_directory) for item in value]
        case date():
            return value
    with suppress(ValueError):
        if (json_value := to_jsonable_python(value)) is not None:
            return json_value
    raise Refused(f"cannot serialize a value of type {type(value).__name__}; omit the option")


def _serialize_url(url: str) -> str:
    """Return `url`, or raise `Refused` if it contains a literal credential."""
    # A field reference, as in ?key=#{id}, is not a literal secret, so treat it as a variable.
    normalized_url = re.sub(r"#\{[^}]*\}", "${VALUE}", url)
    if str(SecretUrl(normalized_url)) != normalized_url:
        raise Refused(_LITERAL_SECRET_MESSAGE)
    return url


def _serialize_path(path: Path, job_directory: Path) -> str:
    """Return `path` relative to `job_directory` if it is under that directory's parent.

    The job file and its directories can then be moved together.
    """
    if ".." in path.parts:
        prefix_length = len(path.parts) - path.parts[::-1].index("..")
        path = Path(*path.parts[:prefix_length]).resolve().joinpath(*path.parts[prefix_length:])
    base_directory = Path(os.path.abspath(job_directory))
    if path.is_relative_to(
        base_directory.parent if len(base_directory.parts) > 2 else base_directory
    ):
        relative_path = Path(os.path.relpath(path, base_directory)).as_posix()
        # After a symlink, .. resolves to a different directory; a leading ~ or $ would be expanded.
        if (
            relative_path[0] not in "~$"
            and (job_directory / relative_path).resolve() == path.resolve()
        ):
            return relative_path
    return str(path)
