"""Formatting of numbers and dates according to spreadsheet format codes."""

import calendar
import math
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from fractions import Fraction
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne

Formatter = Callable[[float], str]

BUILT_IN_FORMATS = {
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    5: "$#,##0;($#,##0)",
    6: "$#,##0;($#,##0)",
    12: "# ?/?",
    13: "# ??/??",
    48: "##0.0E+0",
    7: "$#,##0.00;($#,##0.00)",
    8: "$#,##0.00;($#,##0.00)",
    14: "m/d/yy",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "m/d/yy h:mm",
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    **dict.fromkeys((37, 38, 41), "#,##0;(#,##0)"),
    **dict.fromkeys((39, 40, 43), "#,##0.00;(#,##0.00)"),
    42: "$#,##0;$(#,##0)",
    44: "$#,##0.00;$(#,##0.00)",
    **dict.fromkeys((*range(27, 32), 36, *range(50, 59)), "yyyy/m/d"),
}
#: A value of at least this may be a card or account number, so its digits are always output.
MIN_IDENTIFIER_VALUE = 1e11

_TOKEN = re.compile(
    r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.S
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_COMPARE = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "<>": ne}
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)
_DIGITS = ("0", "#", "?")


def format_general(value: float) -> str:
    """Format `value` with the General number format."""
    if value.is_integer():
        # Use the shortest decimal representation, to avoid floating-point noise after 17 digits.
        return f"{value:.0f}" if abs(value) < 1e16 else _format_large_integer(value)
    if 1e-10 < abs(value) < 1e4:
        return f"{value:.10f}".rstrip("0").rstrip(".")
    return f"{value:.15G}"


def _format_large_integer(value: float) -> str:
    from decimal import Decimal

    return f"{Decimal(repr(value)):f}" if abs(value) < 1e30 else f"{value:.15G}"


@lru_cache(maxsize=4096)
def build_formatter(code: str, uses_1904_epoch: bool = False) -> Formatter:
    """Return a function that formats a number with the format `code`."""
    if code.lower() in ("", "general", "@"):
        return format_general
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    sections = [section for section in sections[:3] if "@" not in section] or [["General"]]
    formatters = [_build_section_formatter(section, uses_1904_epoch) for section in sections]
    conditions = [
        next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections
    ]

    def select_formatter(value: float) -> tuple[Formatter, str]:
        sign = "-" if value < 0 else ""
        if any(conditions):
            for format_section, condition in zip(formatters, conditions, strict=True):
                if not condition or _COMPARE[condition[1]](value, float(condition[2])):
                    return format_section, sign
        elif value < 0 and len(formatters) > 1:
            return formatters[1], ""
        elif value == 0 and len(formatters) > 2:
            return formatters[2], ""
        return formatters[0], sign

    def format_value(value: float) -> str:
        format_section, sign = select_formatter(value)
        try:
            text = sign + format_section(abs(value))
        except OverflowError, ValueError:
            return format_general(value)
        if abs(value) >= MIN_IDENTIFIER_VALUE and (digits := format_general(value)) not in text:
            return f"{text} {digits}"
        # A format with empty output hides the cell, so fall back to General.
        return text if text.strip() else format_general(value)

    return format_value


def _get_literal_text(token: str) -> str:
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if len(token) > 1 and token[0] in '"\\_*':
        return {'"': token.strip('"'), "\\": token[1], "_": " ", "*": ""}[token[0]]
    return token


def _build_section_formatter(tokens: list[str], uses_1904_epoch: bool) -> Formatter:
    lowercase_tokens = [token.lower() for token in tokens]
    texts = [_get_literal_text(token) for token in tokens]
    if "general" in lowercase_tokens:
        index = lowercase_tokens.index("general")
        return lambda value: "".join([*texts[:index], format_general(value), *texts[index + 1 :]])
    if any(token[0] in "ymdhs" or _ELAPSED.fullmatch(token) for token in lowercase_tokens):
        return _build_date_formatter(lowercase_tokens, texts, uses_1904_epoch)
    digit_indexes = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not digit_indexes:
        # A literal-only format masks the number, so append it unless it is a 0 or 1 flag.
        literal_text = "".join(texts)
        return lambda value: (
            f"{literal_text} {format_general(value)}"
            if value > 1 and literal_text.strip()
            else literal_text
        )
    start_index, end_index = digit_indexes[0], digit_indexes[-1] + 1
    if start_index and tokens[start_index - 1] == ".":
        start_index -= 1
    scale = 100.0 ** tokens.count("%")
    if "/" in tokens:
        end_index += len(re.findall(r"^/?\d*", "".join(tokens[end_index:]))[0])
    while tokens[end_index : end_index + 1] == [","]:
        scale, texts[end_index], end_index = scale / 1000, "", end_index + 1
    prefix, suffix = "".join(texts[:start_index]), "".join(texts[end_index:])
    body = lowercase_tokens[start_index:end_index]
    if "e+" in body or "e-" in body:
        format_value = _build_scientific_formatter("".join(body))
    elif "/" in body and "?" in body:
        format_value = _build_fraction_formatter("".join(body))
    else:
        format_value = _build_decimal_formatter(body, texts[start_index:end_index])
    return lambda value: prefix + format_value(value * scale) + suffix


def _bias_ties_up(value: float) -> float:
    """Increase `value` slightly so that ties round up, as in a spreadsheet, not to even."""
    return value * (1 + 1e-15) if value < MIN_IDENTIFIER_VALUE else value


def _build_decimal_formatter(tokens: list[str], texts: list[str]) -> Formatter:
    point_index = tokens.index(".") if "." in tokens else len(tokens)
    integer_tokens, fraction_tokens = tokens[:point_index], tokens[point_index + 1 :]
    max_decimals, min_decimals = (
        sum(token in _DIGITS for token in fraction_tokens),
        fraction_tokens.count("0"),
    )
    width, comma = integer_tokens.count("0"), "," if "," in integer_tokens else ""
    zero_text = " 0" if "?" in integer_tokens else "0"
    is_plain = all(token in (*_DIGITS, ",") for token in integer_tokens)

    def format_value(value: float) -> str:
        text = f"{_bias_ties_up(value):{comma if is_plain else ''}.{max_decimals}f}"
        integer_digits, _, fraction_digits = text.partition(".")
        integer_digits = integer_digits.lstrip("0").zfill(width)
        if not is_plain:
            integer_digits = _fill_placeholders(integer_digits, integer_tokens, texts)
        fraction_digits = fraction_digits.rstrip("0").ljust(min_decimals, "0")
        return (
            f"{integer_digits}.{fraction_digits}"
            if fraction_digits
            else integer_digits or zero_text
        )

    return format_value


def _fill_placeholders(digits: str, tokens: list[str], texts: list[str]) -> str:
    """Insert `digits` into the placeholders of a pattern such as `(000) 000-0000`."""
    result = ""
    for token, text in reversed(list(zip(tokens, texts, strict=False))):
        if token in _DIGITS:
            digits, result = digits[:-1], digits[-1:] + result
        elif token != ",":
            result = text + result
    return digits + result


def _build_scientific_formatter(pattern: str) -> Formatter:
    mantissa, _, exponent = pattern.partition("e")
    integer_pattern, _, decimals = mantissa.partition(".")
    step, width = max(len(integer_pattern), 1), exponent.count("0")

    def format_value(value: float) -> str:
        power = math.floor(math.log10(value)) // step * step if value else 0
        sign = "-" if power < 0 else "+"
        return f"{_bias_ties_up(value / 10**power):.{len(decimals)}f}E{sign}{abs(power):0{width}}"

    return format_value


def _build_fraction_formatter(pattern: str) -> Formatter:
    numerator_code, _, denominator_code = pattern.partition("/")
    is_mixed = " " in numerator_code.strip()
    fixed_denominator = int(denominator_code) if denominator_code.isdecimal() else 0

    def format_value(value: float) -> str:
        approximation = Fraction(value).limit_denominator(10 ** min(len(denominator_code), 6) - 1)
        numerator, denominator = (
            (round(value * fixed_denominator), fixed_denominator)
            if fixed_denominator
            else approximation.as_integer_ratio()
        )
        integer, numerator = divmod(numerator, denominator) if is_mixed else (0, numerator)
        return f"{integer or ''} {numerator}/{denominator}".strip() if numerator else str(integer)

    return format_value


def _build_date_formatter(tokens: list[str], texts: list[str], uses_1904_epoch: bool) -> Formatter:
    is_12_hour = "am/pm" in tokens or "a/p" in tokens
    unit_indexes = [
        index
        for index, token in enumerate(tokens)
        if token[0] in "ymdhs" or _ELAPSED.fullmatch(token)
    ]
    letters = " " + "".join(tokens[index].lstrip("[")[0] for index in unit_indexes) + " "
    fields = [text.replace("{", "{{").replace("}", "}}") for text in texts]
    for position, index in enumerate(unit_indexes):
        is_minute = letters[position] == "h" or letters[position + 2] == "s"
        fields[index] = _build_date_field(tokens[index], is_minute, is_12_hour)
    decimals = 0
    for index, token in enumerate(tokens):
        if token in ("am/pm", "a/p"):
            fields[index] = "{am_pm}" if token == "am/pm" else "{am_pm[0]}"
        elif token == "0" and decimals < 3:
            fields[index], decimals = f"{{fraction[{decimals}]}}", decimals + 1
    template = "".join(fields)
    months, days = list(calendar.month_name), list(calendar.day_name)

    def format_value(value: float) -> str:
        seconds = round(value * 86400, 3)
        # Excel treats 1900 as a leap year.
        epoch = (1904, 1, 1) if uses_1904_epoch else (1899, 12, 31 if value < 61 else 30)
        timestamp = datetime(*epoch) + timedelta(seconds=seconds)  # noqa: DTZ001
        return template.format(
            timestamp=timestamp,
            year=timestamp.year % 100,
            month=months[timestamp.month],
            day=days[timestamp.weekday()],
            hour=timestamp.hour % 12 or 12,
            am_pm="AM" if timestamp.hour < 12 else "PM",
            fraction=f"{timestamp.microsecond:06}",
            h=int(seconds // 3600),
            m=int(seconds // 60),
            s=int(seconds),
        )

    return format_value


def _build_date_field(token: str, is_minute: bool, is_12_hour: bool) -> str:
    """Return the `str.format` field for the date or time `token`."""
    if token[0] == "[":
        return f"{{{token[1]}:0{len(token) - 2}}}"
    letter, token_length = token[0], len(token)
    if letter == "y":
        return "{timestamp.year}" if token_length > 2 else "{year:02}"
    if letter in "md" and token_length > 2:
        precision = {3: ":.3", 5: ":.1" if letter == "m" else ""}.get(token_length, "")
        return f"{{{'month' if letter == 'm' else 'day'}{precision}}}"
    name = {
        "m": "timestamp.minute" if is_minute else "timestamp.month",
        "d": "timestamp.day",
        "h": "hour" if is_12_hour else "timestamp.hour",
        "s": "timestamp.second",
    }[letter]
    return f"{{{name}:0{min(token_length, 2)}}}"


def strip_header_codes(code: str) -> str:
    """Return the sheet header or footer `code` without its layout codes."""
    pattern = r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|.)'
    replacements = {"&&": "&", "&L": "\n", "&C": "\n", "&R": "\n", "&P": " ", "&N": " "}
    return re.sub(pattern, lambda match: replacements.get(match[0], ""), code)
