"""Static analysis of a script's source."""

import re
from collections.abc import Collection

from reshelve.errors import suggest_alternative
from reshelve_stages.scripts.document_api import METHODS

_STRING_PATTERN = r"""'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"|`(?:\\.|[^\\`])*`"""
_FIELD_CALL_PATTERN = re.compile(
    r"""[.:]\s*(\w+)\s*\(\s*(['"`])((?:(?!\2|\$\{)[^\\\n])+)\2\s*[,)]"""
)


def strip_comments(source: str, comment_pattern: str) -> str:
    """Return `source` without the matches of `comment_pattern`, preserving line numbers."""
    # An escape outside a string is in a regex, where `\//` starts no comment.
    token_pattern = re.compile(rf"(?s)(?P<kept>{_STRING_PATTERN}|\\.)|{comment_pattern}")
    return token_pattern.sub(lambda match: match["kept"] or "\n" * match[0].count("\n"), source)


def find_field_names(code: str, operations: Collection[str]) -> list[str]:
    """Return the field names that `code` passes as literals to methods with these `operations`."""
    matches = _FIELD_CALL_PATTERN.findall(code)
    return [name for method, _, name in matches if METHODS.get(method, ("",))[0] in operations]


def has_method_call(code: str, method: str) -> bool:
    return re.search(rf"[.:]\s*{method}\s*\(", code) is not None


def find_unknown_method_errors(code: str, receiver: str) -> list[str]:
    """Return an error message for each call in `code` of an undefined method on `receiver`."""
    errors = []
    for match in re.finditer(rf"{_STRING_PATTERN}|(?<![\w.]){receiver}[.:](\w+)\s*\(", code):
        method = match[1]
        definition_pattern = rf"function\s+{receiver}[.:]{method}\b|{receiver}\.{method}\s*="
        if method and method not in METHODS and not re.search(definition_pattern, code):
            line = code.count("\n", 0, match.start()) + 1
            errors.append(
                f'line {line}: no method "{method}"; {suggest_alternative(method, METHODS)}'
            )
    return errors
