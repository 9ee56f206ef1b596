"""Option types that may contain a password, which is never displayed or recorded."""

import os
import re
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import quote

from pydantic import PlainSerializer, PlainValidator

from reshelve.errors import Refused

_VARIABLE = re.compile(r"\$\{(\w+)\}")
SECRET_MASK = "***"
_SECRET_KEY = r"\s*[\w-]*(?:password|pwd|secret|token|key|sig|signature)\s*=\s*"
_URL_PASSWORD = re.compile(
    # After a port, an @ is part of a parameter value.
    r"(?i)(?:^[^/@]*://[^/:@;?]*:(?!\d+(?:/[^@?;]*)?[?;][^@]*=)|^jdbc:oracle:\w+:[^/@]*/)(.*)(?=@)"
    rf"|;{_SECRET_KEY}(\{{(?:[^}}]|\}}\}})*+\}}|[^;]*)|[?&]{_SECRET_KEY}([^&]*)"
)


class Secret:
    """A string in which `${NAME}` refers to an environment variable."""

    def __init__(self, template: str) -> None:
        self.template = template

    def reveal(self) -> str:
        """Return the value with its environment variables expanded."""
        return _VARIABLE.sub(lambda match: _get_environment_variable(match[1]), self.template)

    def mask_in(self, text: str) -> str:
        """Return `text`, such as a third-party error message, with the secret values masked."""
        return mask_secrets(self._get_secret_values(), text)

    def _get_secret_values(self) -> list[str]:
        return [self.reveal()]

    def __str__(self) -> str:
        return self.template if _VARIABLE.fullmatch(self.template) else SECRET_MASK

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other.template == self.template

    def __hash__(self) -> int:
        return hash(self.template)

    def __repr__(self) -> str:
        return repr(str(self))


class SecretUrl(Secret):
    """A URL in which only the variables and the password are secret."""

    def _get_secret_values(self) -> list[str]:
        passwords = map(_get_password, _URL_PASSWORD.finditer(self.reveal()))
        return [*map(_get_environment_variable, _VARIABLE.findall(self.template)), *passwords]

    def __str__(self) -> str:
        def mask_password(match: re.Match[str]) -> str:
            password = _get_password(match)
            return match[0].removesuffix(password) + str(Secret(password))

        return _URL_PASSWORD.sub(mask_password, self.template)

    def expand_with_placeholders(self) -> tuple[str, dict[str, str]]:
        """Return the URL with a placeholder for each variable in its password, and their values.

        The values may contain characters that would be parsed as URL syntax.
        """
        values_by_placeholder: dict[str, str] = {}

        def replace_variable(match: re.Match[str]) -> str:
            values_by_placeholder[placeholder := os.urandom(16).hex()] = _get_environment_variable(
                match[1]
            )
            return placeholder

        def replace_in_password(match: re.Match[str]) -> str:
            password = _get_password(match)
            return match[0].removesuffix(password) + _VARIABLE.sub(replace_variable, password)

        return Secret(
            _URL_PASSWORD.sub(replace_in_password, self.template)
        ).reveal(), values_by_placeholder


def mask_secrets(secrets: Iterable[str], text: str) -> str:
    """Return `text` with each of `secrets` masked, in plain and percent-encoded form."""
    for secret in sorted(filter(None, map(str.strip, secrets)), key=len, reverse=True):
        text = text.replace(secret, SECRET_MASK).replace(quote(secret, safe=""), SECRET_MASK)
    return text


def _get_password(match: re.Match[str]) -> str:
    return match[match.lastindex or 0]


def _get_environment_variable(name: str) -> str:
    if not os.environ.get(name):
        raise Refused(f"the environment variable {name} is not set; set it")
    return os.environ[name]


def _build_validator(secret_class: type[Secret], *, lazy: bool = False) -> PlainValidator:
    def parse_secret(value: object) -> Secret:
        if not isinstance(value, str | Secret):
            raise ValueError("should be a quoted string")
        secret = value if isinstance(value, Secret) else secret_class(value)
        try:
            if not lazy:
                secret.reveal()
        except Refused as error:
            raise ValueError(str(error)) from None
        return secret

    return PlainValidator(parse_secret, json_schema_input_type=str)


Credential = Annotated[Secret, _build_validator(Secret), PlainSerializer(str)]
Url = Annotated[SecretUrl, _build_validator(SecretUrl), PlainSerializer(str)]
#: Their variables are resolved only on use, since `verify` builds a source that it may never open.
LazyCredential = Annotated[Secret, _build_validator(Secret, lazy=True), PlainSerializer(str)]
LazyUrl = Annotated[SecretUrl, _build_validator(SecretUrl, lazy=True), PlainSerializer(str)]
