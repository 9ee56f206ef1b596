"""Parses Java's replacement strings into sequences of literals and group numbers."""

import re
from collections.abc import Mapping

from reshelve.errors import suggest_alternative
from reshelve.java.regex.lexer import build_pattern_error

Template = tuple[str | int, ...]

_TOKEN = re.compile(r"\\(.)|\$([0-9]+)|\$\{([A-Za-z0-9]+)\}|([^\\$]+)|.", re.DOTALL)


def parse_replacement(
    text: str,
    group_count: int,
    group_names: Mapping[str, int],
    unreliable_groups: Mapping[int, str],
) -> Template:
    """Parse the replacement `text`. Raise `Refused` for bad syntax or an unusable group."""
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise build_pattern_error(
            "replacement", text, surrogate.start(), "unpaired surrogate; remove the character"
        )
    parts: list[str | int] = []
    for token in _TOKEN.finditer(text):
        escaped, digits, name, literal = token.groups()
        if escaped or literal:
            parts.append(escaped or literal)
            continue
        group_number, remaining_digits, error = 0, "", None
        if digits:
            # A digit extends the group number only if the resulting group exists.
            group_number, remaining_digits = int(digits[0]), digits[1:]
            while remaining_digits and group_number * 10 + int(remaining_digits[0]) <= group_count:
                group_number, remaining_digits = (
                    group_number * 10 + int(remaining_digits[0]),
                    remaining_digits[1:],
                )
            error = (
                format_missing_group(group_number, group_count, group_names)
                if group_number > group_count
                else None
            )
        elif name:
            group_number = group_names.get(name, 0)
            error = None if group_number else format_missing_group(name, group_count, group_names)
        elif token[0] == "$":
            error = r"$ has no group reference; write $1 or ${name}, or \$ for a dollar sign"
        else:
            error = r"trailing backslash; write \\ for a literal backslash"
        if error := error or unreliable_groups.get(group_number):
            raise build_pattern_error("replacement", text, token.start(), error)
        parts += [group_number, remaining_digits] if remaining_digits else [group_number]
    return tuple(parts)


def format_missing_group(group: int | str, group_count: int, group_names: Mapping[str, int]) -> str:
    """Return the error message for a reference to the nonexistent `group`."""
    if isinstance(group, int):
        valid_groups = (
            f"0 to {group_count}" if group_count else "0 for the whole match, or add a group"
        )
        return f"the regex has no group {group}; use {valid_groups}"
    hint = suggest_alternative(group, group_names) if group_names else "name one as in (?<name>...)"
    return f'the regex has no group "{group}"; {hint}'


def to_rust_replacement(template: Template) -> str:
    """Return `template` in the replacement syntax of Rust's regex engine."""
    return "".join(
        f"${{{part}}}" if isinstance(part, int) else part.replace("$", "$$") for part in template
    )
