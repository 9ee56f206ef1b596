"""Folds text to ASCII, one byte per character.

Patterns then need no Unicode classes, which are several times slower, and a byte offset equals
the character offset in the original.
"""

import re
import unicodedata
from functools import cache

import numpy as np
from numpy.typing import NDArray

AsciiCodes = NDArray[np.uint8]

#: Replaces a caseless letter or any other symbol. It is not a letter, because Chinese has no space
#: before a number.
OTHER_CHARACTER = "\x7f"
#: A block of this size fits in the CPU cache.
_BLOCK_CHARACTERS = 1 << 16
_PATH_SEPARATOR = re.compile(rb"/|\.(?=(?:[a-z][a-z0-9]{1,3}|[A-Z]{3,4})\b(?! ?[0-9]))")
_CASE_BIT = np.uint8(32)
_FOLDS_BY_CATEGORY = {"Lu": "X", "Ll": "x", "Mn": "x", "Pd": "-", "Sc": "$", "Zs": " ", "Cf": " "}
_SPECIAL_FOLDS = dict(
    zip(
        "\0\t\n\v\f\x85\u2028\u2029‘’ʼ“”„−ØøŁłĐđÐðÞþÆæŒœßıİº°№",
        "\0\t\n\n\n\n\n\n'''\"\"\"-OoLlDdDdTtAaOosiIoo#",
        strict=True,
    )
)


def _fold_character(character: str) -> str:
    if character in _SPECIAL_FOLDS:
        return _SPECIAL_FOLDS[character]
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category == "Cc":
        return " "
    base_character = unicodedata.normalize("NFKD", character)[0]
    if " " < base_character <= "~" and category not in ("No", "So", "Sc"):
        return base_character
    return _FOLDS_BY_CATEGORY.get(category, OTHER_CHARACTER)


@cache
def _build_fold_table() -> AsciiCodes:
    return np.frombuffer("".join(map(_fold_character, map(chr, range(0x10000)))).encode(), np.uint8)


def fold_to_ascii(text: str) -> AsciiCodes:
    """Fold `text`: `é` to `e`, `Ж` to `X`, any digit to 0-9, `€` to `$`, any dash to `-`."""
    codes = np.empty(len(text), np.uint8)
    for start in range(0, len(text), _BLOCK_CHARACTERS):
        code_points = np.frombuffer(
            text[start : start + _BLOCK_CHARACTERS].encode("utf-32-le", "replace"), "<u4"
        )
        needs_lookup = np.flatnonzero(code_points - np.uint32(32) > 94)
        codes[start : start + _BLOCK_CHARACTERS] = code_points
        codes[start + needs_lookup] = _build_fold_table().take(
            code_points[needs_lookup], mode="clip"
        )
    return codes


def is_digit(codes: AsciiCodes) -> NDArray[np.bool_]:
    return codes - np.uint8(48) < 10


def is_lower(codes: AsciiCodes) -> NDArray[np.bool_]:
    return codes - np.uint8(97) < 26


def is_letter(codes: AsciiCodes) -> NDArray[np.bool_]:
    return is_lower(codes | _CASE_BIT)


def to_title_case(codes: AsciiCodes) -> AsciiCodes:
    """Capitalize only word starts: `DATE_OF` becomes `Date Of`, and `dateOf2` `DateOf `."""
    result = np.empty_like(codes)
    for start in range(0, len(codes), _BLOCK_CHARACTERS):
        block = np.append(codes[start - 1], codes[start : start + _BLOCK_CHARACTERS])
        letter_mask, lowercase_mask = is_letter(block), is_lower(block)
        continues_word = (
            letter_mask[1:] & letter_mask[:-1] & (lowercase_mask[1:] | ~lowercase_mask[:-1])
        )
        recased_codes = (
            block[1:]
            + (continues_word.view(np.uint8) - lowercase_mask[1:].view(np.uint8)) * _CASE_BIT
        )
        becomes_space = (is_digit(recased_codes) | (recased_codes == ord("_"))).view(np.uint8)
        result[start : start + _BLOCK_CHARACTERS] = recased_codes - becomes_space * (
            recased_codes - np.uint8(32)
        )
    return result


def replace_underscores(codes: AsciiCodes) -> AsciiCodes:
    """Replace the underscores in `codes`, as used in file names, with spaces."""
    return np.frombuffer(codes.tobytes().replace(b"_", b" "), np.uint8)


def replace_path_separators(codes: AsciiCodes) -> AsciiCodes:
    """Replace each slash and extension dot in `codes` with `(`, which joins no words."""
    return np.frombuffer(_PATH_SEPARATOR.sub(b"(", codes.tobytes()), np.uint8)
