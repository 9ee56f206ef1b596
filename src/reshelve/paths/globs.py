"""Translates glob patterns to a regex that is valid in both Python and Polars.

Case and Unicode normalization are ignored. A pattern with no slash matches a name at any depth; one
with a slash is relative to the source root. A pattern that matches a directory also matches its
descendants.
"""

import re
import unicodedata
from collections.abc import Iterable

_TOKEN_PATTERN = re.compile(
    r"\*\*/|/\*\*$|\*\*|\*|\?|\[!?[^\]/]+\]|\{[^{}/]*,[^{}/]*\}|.", re.DOTALL
)
_WILDCARDS = {"**/": "(?:.*/)?", "/**": "", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_METACHARACTERS = re.compile(r"[\\.+*?()|\[\]{}^$#&~-]")


def escape_regex(text: str) -> str:
    return _METACHARACTERS.sub(r"\\\g<0>", text)


def format_unmatched_warning(option: str, pattern: str) -> str:
    """Return the warning for a `pattern` of `option` that matched nothing."""
    hint = (
        '; use a list for multiple patterns, such as ["a", "b"]'
        if re.search("[,;]", pattern)
        else ""
    )
    return f'{option}: nothing matches "{pattern}"{hint}'


def is_glob(pattern: str) -> bool:
    return any(wildcard in pattern for wildcard in "*?[{")


def normalize_pattern(pattern: str) -> str:
    """Return `pattern` with forward slashes, no trailing slash, and a leading `./` as `/`."""
    return re.sub(r"^\./", "/", pattern.replace("\\", "/")).rstrip("/")


def to_regex(patterns: Iterable[str], root: str = "^") -> str:
    """Return a regex for the paths, in `source_path` format, that match any of `patterns`."""
    return (
        "(?is)(?:"
        + "|".join(_translate_anchored(normalize_pattern(pattern), root) for pattern in patterns)
        + ")(?:/|$)"
    )


def to_full_match_regex(patterns: Iterable[str]) -> str:
    """Return a regex for the strings that match any of `patterns` in full."""
    return f"(?is)^(?:{'|'.join(map(_translate_pattern, patterns))})$"


def _translate_anchored(pattern: str, root: str) -> str:
    start = root if "/" in pattern else "(?:^|/)"
    return start + _translate_pattern(pattern.lstrip("/"))


def _translate_pattern(pattern: str) -> str:
    variants = dict.fromkeys(unicodedata.normalize(form, pattern) for form in ("NFC", "NFD"))
    regexes = ("".join(map(_translate_token, _TOKEN_PATTERN.findall(form))) for form in variants)
    return f"(?:{'|'.join(regexes)})"


def _translate_token(token: str) -> str:
    if token in _WILDCARDS:
        return _WILDCARDS[token]
    if len(token) == 1:
        return escape_regex(token)
    members = token[1:-1]
    if token.startswith("{"):
        return f"(?:{'|'.join(map(_translate_pattern, members.split(',')))}|{escape_regex(token)})"
    negated = members.startswith("!") and len(members) > 1
    ranges = "".join(
        f"{escape_regex(min(low, high))}-{escape_regex(max(low, high))}"
        if high
        else escape_regex(low)
        for low, high in re.findall(r"(?s)(.)(?:-(.))?", members[negated:])
    )
    # `report[1].txt` is a common file name as well as a pattern, so match both interpretations.
    return f"(?:[{'^/' if negated else ''}{ranges}]|{escape_regex(token)})"
