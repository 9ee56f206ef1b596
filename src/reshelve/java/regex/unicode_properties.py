r"""The named character classes of Java 17, such as `\d`, `\p{Alpha}` and `\p{IsLatin}`."""

import re
from functools import cache

import polars as pl
import regex

from reshelve.java.regex import char_classes
from reshelve.java.regex.char_classes import Ranges, build_ranges, get_unicode_ranges, negate, union

_POSIX = {
    "ASCII": ("\0\x7f",),
    "Alnum": ("09", "AZ", "az"),
    "Alpha": ("AZ", "az"),
    "Blank": (" ", "\t"),
    "Cntrl": ("\0\x1f", "\x7f"),
    "Digit": ("09",),
    "Graph": ("!~",),
    "Lower": ("az",),
    "Print": (" ~",),
    "Punct": ("!/", ":@", "[`", "{~"),
    "Space": (" ", "\t\r"),
    "Upper": ("AZ",),
    "XDigit": ("09", "AF", "af"),
}
_CATEGORY = re.compile("L[ultmoC]?|M[nec]?|N[dlo]?|Z[slp]?|C[cfo]|P[dsecoif]?|S[mcko]?")
_CASED = r"\p{Lowercase}\p{Uppercase}\p{Lt}"
_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}"
_UNICODE_POSIX = {
    "ALNUM": r"\p{Alphabetic}\p{Nd}",
    "ALPHA": r"\p{Alphabetic}",
    "BLANK": r"\p{Zs}\t",
    "CNTRL": r"\p{Cc}",
    "DIGIT": r"\p{Nd}",
    "GRAPH": r"^\p{Z}\p{Cc}\p{Cn}",
    "LOWER": r"\p{Lowercase}",
    "PRINT": r"^\p{Zl}\p{Zp}\p{Cc}\p{Cn}",
    "PUNCT": r"\p{P}",
    "SPACE": r"\p{White_Space}",
    "UPPER": r"\p{Uppercase}",
    "XDIGIT": r"\p{Nd}\p{Hex_Digit}",
}
_BINARY_PROPERTIES = _UNICODE_POSIX | {
    "ALPHABETIC": r"\p{Alphabetic}",
    "ASSIGNED": r"^\p{Cn}",
    "CONTROL": r"\p{Cc}",
    "HEXDIGIT": r"\p{Nd}\p{Hex_Digit}",
    "HEX_DIGIT": r"\p{Nd}\p{Hex_Digit}",
    "IDEOGRAPHIC": r"\p{Ideographic}",
    "JOINCONTROL": r"\p{Join_Control}",
    "JOIN_CONTROL": r"\p{Join_Control}",
    "LETTER": r"\p{L}",
    "LOWERCASE": r"\p{Lowercase}",
    "PUNCTUATION": r"\p{P}",
    "TITLECASE": r"\p{Lt}",
    "UPPERCASE": r"\p{Uppercase}",
    "WHITESPACE": r"\p{White_Space}",
    "WHITE_SPACE": r"\p{White_Space}",
    "WORD": _WORD,
}
_JAVA_CLASSES = {
    "L1": r"\x00-\xff",
    "LD": r"\p{L}\p{Nd}",
    "javaAlphabetic": r"\p{Alphabetic}",
    "javaDefined": r"^\p{Cn}",
    "javaDigit": r"\p{Nd}",
    "javaISOControl": r"\p{Cc}",
    "javaIdeographic": r"\p{Ideographic}",
    "javaLetter": r"\p{L}",
    "javaLetterOrDigit": r"\p{L}\p{Nd}",
    "javaLowerCase": r"\p{Lowercase}",
    "javaSpaceChar": r"\p{Z}",
    "javaTitleCase": r"\p{Lt}",
    "javaUpperCase": r"\p{Uppercase}",
    "javaWhitespace": r"\t-\r\x1c-\x1f[\p{Z}--[\xa0\u2007\u202f]]",
}


def get_shorthand_class(letter: str, flags: frozenset[str]) -> Ranges:
    r"""Return the class `\d`, `\h`, `\s`, `\v` or `\w`, negated if `letter` is uppercase."""
    lowercase_letter = letter.lower()
    if lowercase_letter in "hv":
        ranges = char_classes.HORIZONTAL if lowercase_letter == "h" else char_classes.VERTICAL
    elif "U" in flags:
        ranges = get_unicode_ranges(
            {"d": r"\p{Nd}", "s": r"\p{White_Space}", "w": _WORD}[lowercase_letter]
        )
    else:
        ranges = build_ranges(
            *{"d": ("09",), "s": _POSIX["Space"], "w": (*_POSIX["Alnum"], "_")}[lowercase_letter]
        )
    return ranges if letter == lowercase_letter else negate(ranges)


@cache
def get_boundary_word_class(unicode_classes: bool) -> Ranges:
    r"""Return the word characters of `\b`. In Java 17, unlike `\w`, any letter or digit is one."""
    return get_unicode_ranges(_WORD if unicode_classes else r"\p{L}\p{Nd}_")


def get_named_class(name: str, flags: frozenset[str]) -> Ranges | None:
    r"""Return the class `\p{name}` under `flags`, or None if it is unknown."""
    ignore_case = "i" in flags
    key, separator, value = name.partition("=")
    if separator:
        if key.lower() in ("gc", "general_category"):
            return _get_basic_class(value, ignore_case)
        if key.lower() in ("sc", "script"):
            return _get_script_class(value)
        return _get_block_class(value) if key.lower() in ("blk", "block") else None
    if name.startswith("In"):
        return _get_block_class(name[2:])
    if name.startswith("Is"):
        if members := _BINARY_PROPERTIES.get(name[2:].upper()):
            return _resolve_with_case(members, ignore_case)
        return _get_basic_class(name[2:], ignore_case) or _get_script_class(name[2:])
    if "U" in flags and (members := _UNICODE_POSIX.get(name.upper())):
        return _resolve_with_case(members, ignore_case)
    return _get_basic_class(name, ignore_case)


def _resolve_with_case(members: str, ignore_case: bool) -> Ranges:
    is_single_case = members in (r"\p{Lowercase}", r"\p{Uppercase}", r"\p{Lt}")
    return get_unicode_ranges(_CASED if ignore_case and is_single_case else members)


def _get_basic_class(name: str, ignore_case: bool) -> Ranges | None:
    if name in _POSIX:
        return build_ranges(
            *_POSIX["Alpha" if ignore_case and name in ("Lower", "Upper") else name]
        )
    if name in _JAVA_CLASSES:
        return _resolve_with_case(_JAVA_CLASSES[name], ignore_case)
    if name in ("C", "Cn"):
        unassigned = negate(get_unicode_ranges(r"^\p{Cn}"))
        return union(unassigned, get_unicode_ranges(r"\p{C}")) if name == "C" else unassigned
    if _CATEGORY.fullmatch(name):
        return get_unicode_ranges(
            rf"\p{{{'LC' if ignore_case and name in ('Lu', 'Ll', 'Lt') else name}}}"
        )
    return char_classes.ANY if name == "all" else None


def _get_script_class(name: str) -> Ranges | None:
    if not re.fullmatch("[A-Za-z]+(_[A-Za-z]+)*", name):
        return None
    try:
        return get_unicode_ranges(rf"\p{{sc={name}}}") or None
    except pl.exceptions.ComputeError:
        return None


@cache
def _get_block_class(name: str) -> Ranges | None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_ -]*", name):
        return None
    try:
        return (
            build_ranges(*regex.findall(rf"\p{{Block={name}}}+", char_classes.get_all_characters()))
            or None
        )
    except regex.error:
        return None
