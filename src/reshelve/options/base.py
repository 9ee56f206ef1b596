"""The options base class. A subclass defines a job file table, a constructor and its reference."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator

from reshelve.errors import Refused, suggest_alternative
from reshelve.storage.urls import is_url, mask_url_credentials

_base_directory: ContextVar[Path] = ContextVar("base", default=Path())


@contextmanager
def use_base_directory(directory: Path) -> Iterator[None]:
    """Within this context, resolve relative paths in options against `directory`."""
    token = _base_directory.set(directory)
    try:
        yield
    finally:
        _base_directory.reset(token)


class Options(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=False,
        defer_build=True,
    )

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except pydantic.ValidationError as error:
            errors = (_format_validation_error(detail, type(self)) for detail in error.errors())
            raise Refused(*dict.fromkeys(errors)) from None


def _format_validation_error(detail: Mapping[str, Any], model: type[Options]) -> str:
    key = detail["loc"][0] if detail["loc"] else None
    if detail["type"] == "extra_forbidden":
        return f'unknown key "{key}"; {suggest_alternative(str(key), model.model_fields)}'
    if detail["type"] == "missing":
        return f'the key "{key}" is missing; add it'
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if key is None:
        return str(message)
    field = model.model_fields.get(str(key))
    is_secret = field is not None and "credentials." in repr(field.annotation)
    value = "" if is_secret else f" = {_format_value(detail['input'])}"
    return f"{key}{value}: {message[0].lower()}{message[1:]}"


_MAX_DISPLAY_CHARS = 200


def _format_value(value: object) -> str:
    """Format `value` for an error message, truncated and without URL credentials."""
    text = mask_url_credentials(str(value))
    if isinstance(value, str):
        text = text if len(text) <= _MAX_DISPLAY_CHARS else text[:_MAX_DISPLAY_CHARS] + "…"
        return f'"{text}"' if text.isprintable() else repr(text)
    return text.lower() if isinstance(value, bool) else text[:80]


def validate_local_path(value: object) -> str | os.PathLike[str]:
    """Return `value` if it is a valid local path; otherwise raise `ValueError`."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise ValueError("should be a path, in quotes")
    if isinstance(value, str) and re.search(r"[\x00-\x1f]", value):
        raise ValueError("contains a control character; write a Windows path in single quotes")
    if is_url(value):
        raise ValueError("is a URL; use a local path")
    return value


def resolve_option_path(path: Path) -> Path:
    """Return `path` as an absolute path, resolved against the current base directory."""
    return (_base_directory.get() / os.path.expanduser(path)).absolute()


def _resolve_model_name(value: str | Path) -> str:
    return str(directory if (directory := resolve_option_path(Path(value))).is_dir() else value)


def ensure_list(value: object) -> object:
    """Return `value` if it is a list, tuple or set; otherwise wrap it in a list."""
    return value if isinstance(value, list | tuple | set) else [value]


def _split_list(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in re.split("[,;]", value) if item.strip()]
    return ensure_list(value)


def _parse_size(value: object) -> int:
    try:
        if isinstance(value, bool):
            raise ValueError
        text = re.sub(r"(?i)bytes?$", "b", value.strip()) if isinstance(value, str) else value
        # Pydantic stops parsing at a comma, and would read "1,5 MB" as one byte.
        if isinstance(text, str) and not re.fullmatch(r"\d*\.?\d+\s*[A-Za-z]*", text):
            raise ValueError
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except ValueError:
        raise ValueError('should be a number of bytes, or a size such as "1.5 MB"') from None


LocalPath = Annotated[
    Path, BeforeValidator(validate_local_path), AfterValidator(resolve_option_path)
]
#: A model directory, or the name of an installed package.
ModelName = Annotated[str, BeforeValidator(_resolve_model_name)]
NonEmptyStr = Annotated[str, pydantic.Field(min_length=1)]
#: A list, or a comma-separated string.
StringList = Annotated[
    list[NonEmptyStr], BeforeValidator(_split_list, json_schema_input_type=str | list[str])
]
#: A list of glob patterns, or a single pattern.
Globs = Annotated[
    list[NonEmptyStr], BeforeValidator(ensure_list, json_schema_input_type=str | list[str])
]
Size = Annotated[
    int,
    pydantic.Field(ge=0, lt=2**63),
    BeforeValidator(_parse_size, json_schema_input_type=int | str),
]
