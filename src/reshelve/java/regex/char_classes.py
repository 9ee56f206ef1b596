r"""Character sets as sorted ranges of code points.

Every class is resolved here and passed to the engines as explicit ranges, so results do not
depend on an engine's definition of `\w`, its case folding or its Unicode version.
"""

import sys
from array import array
from bisect import bisect_right
from functools import cache, lru_cache
from itertools import chain

import polars as pl

Ranges = tuple[tuple[int, int], ...]

MAX_CODE_POINT = 0x10FFFF
ANY: Ranges = ((0, MAX_CODE_POINT),)
#: No string contains surrogates, and Rust rejects them in a class.
SCALARS: Ranges = ((0, 0xD7FF), (0xE000, MAX_CODE_POINT))


def union(*sets: Ranges) -> Ranges:
    merged_ranges: list[tuple[int, int]] = []
    for low, high in sorted(pair for ranges in sets for pair in ranges):
        if merged_ranges and low <= merged_ranges[-1][1] + 1:
            merged_ranges[-1] = (merged_ranges[-1][0], max(high, merged_ranges[-1][1]))
        else:
            merged_ranges.append((low, high))
    return tuple(merged_ranges)


def negate(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), MAX_CODE_POINT]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def intersect(*sets: Ranges) -> Ranges:
    return negate(union(*map(negate, sets)))


def contains_code_point(ranges: Ranges, code_point: int) -> bool:
    index = bisect_right(ranges, (code_point, MAX_CODE_POINT))
    return index > 0 and code_point <= ranges[index - 1][1]


def build_ranges(*spans: str) -> Ranges:
    """Build ranges from `spans`, each one character or the first and last of a range."""
    return union(tuple((ord(span[0]), ord(span[-1])) for span in spans))


TERMINATORS = build_ranges("\n", "\r", "\x85", "\u2028\u2029")
VERTICAL = build_ranges("\n\r", "\x85", "\u2028\u2029")
HORIZONTAL = build_ranges(*" \t\xa0\u1680\u180e\u202f\u205f\u3000", "\u2000\u200a")


@cache
def get_all_characters() -> str:
    code_points = array("I", chain(*(range(low, high + 1) for low, high in SCALARS)))
    return code_points.tobytes().decode(f"utf-32-{sys.byteorder[0]}e")


@cache
def get_unicode_ranges(members: str) -> Ranges:
    """Return the ranges of the Rust class body `members`, limited to Java 17's Unicode 13."""
    runs = pl.Series([get_all_characters()]).str.extract_all(rf"[[{members}]&&\p{{Age=13.0}}]+")
    return build_ranges(*runs[0])


def _to_upper(character: str) -> str:
    """Apply Java's one-to-one uppercase mapping. Python's can return several characters."""
    return next(
        candidate
        for candidate in (character.upper(), character.title(), character)
        if len(candidate) == 1
    )


@cache
def _get_case_mappings(unicode_case: bool) -> dict[int, tuple[int, int]]:
    """Map each cased code point to its uppercase form and the lowercase form of that."""
    cased_ranges = (
        get_unicode_ranges(r"\p{Changes_When_Casemapped}")
        if unicode_case
        else build_ranges("AZ", "az")
    )
    uppercase_forms = {
        code_point: _to_upper(chr(code_point))
        for low, high in cased_ranges
        for code_point in range(low, high + 1)
    }
    return {
        code_point: (ord(upper), ord(upper.lower()[0]))
        for code_point, upper in uppercase_forms.items()
        if contains_code_point(cased_ranges, ord(upper))
        and contains_code_point(cased_ranges, ord(upper.lower()[0]))
    }


@lru_cache(maxsize=4096)
def get_case_variants(code_point: int, unicode_case: bool, in_literal_run: bool = False) -> Ranges:
    """Return the characters that `code_point` matches case-insensitively.

    Java does not fold a standalone `ß`, but does fold it in a run of literals (`in_literal_run`).
    """
    case_mappings = _get_case_mappings(unicode_case)
    upper, lower = case_mappings.get(code_point, (code_point, code_point))
    if upper == lower and not in_literal_run:
        return ((code_point, code_point),)
    return union(
        ((lower, lower),),
        tuple(
            (variant, variant) for variant, mapping in case_mappings.items() if mapping[1] == lower
        ),
    )


def get_range_case_variants(low: int, high: int, unicode_case: bool) -> Ranges:
    case_mappings = _get_case_mappings(unicode_case).items()
    case_variants = tuple(
        (variant, variant)
        for variant, (upper, lower) in case_mappings
        if low <= upper <= high or low <= lower <= high
    )
    return union(((low, high),), case_variants)
