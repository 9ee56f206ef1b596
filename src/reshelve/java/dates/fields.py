"""Tokenizes a SimpleDateFormat pattern into fields and literal text."""

import re
from typing import NamedTuple

from reshelve.java.regex.lexer import build_pattern_error

LETTERS = "GyYMLwWDdFEuaHkKhmsSzZX"
MAX_LENGTH = 200
MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_TOKEN = re.compile(r"''|'((?:[^']|'')++)'|([A-Za-z])\2*|.", re.DOTALL)


class Field(NamedTuple):
    """A run of `length` repetitions of the pattern letter `letter`, at index `position`."""

    letter: str
    length: int
    position: int

    @property
    def is_number(self) -> bool:
        return self.length < 3 if self.letter in "ML" else self.letter not in "GEazZX"


def tokenize_pattern(text: str) -> list[Field | str]:
    """Split the pattern `text` into fields and literals. Raise `Refused` if it is invalid."""
    if len(text) > MAX_LENGTH:
        message = f"the pattern exceeds the limit of {MAX_LENGTH} characters"
        raise build_pattern_error("date pattern", text, MAX_LENGTH, message)
    parts: list[Field | str] = []
    for token in _TOKEN.finditer(text):
        if error := _get_token_error(token[0], token[2]):
            raise build_pattern_error("date pattern", text, token.start(), error)
        if token[2]:
            parts.append(Field(token[2], len(token[0]), token.start()))
        else:
            parts.append((token[1] or token[0]).replace("''", "'"))
    return parts


def _get_token_error(token: str, letter: str | None) -> str | None:
    if token == "'":
        return "unterminated quote; add ', or write '' for an apostrophe"
    if letter and letter not in LETTERS:
        hint = f"write '{letter}' for literal text, or use one of {LETTERS}"
        return f"{letter} is not a pattern letter; {hint}"
    if letter == "X" and len(token) > 3:
        return "too many X letters; use X, XX or XXX"
    if re.search("[\ud800-\udfff]", token):
        return "unpaired surrogate; remove the character"
    return None
