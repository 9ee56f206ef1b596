"""List item numbers, which Word computes at display time and does not store."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

ROMAN_NUMERALS = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l")),
    *((40, "xl"), (10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)


class ListLevel(NamedTuple):
    start: int
    #: The Office Open XML number format name, such as `lowerRoman`.
    style: str
    #: Such as `%1.%2)`.
    pattern: str
    #: If True, every number in `pattern` is formatted as decimal.
    legal: bool = False
    #: An item at a depth below this value restarts the level. If None, any outer level does.
    restart: int | None = None


class ListCounters:
    def __init__(self) -> None:
        self._counts: dict[Hashable, dict[int, int]] = defaultdict(dict)

    def restart_level(self, list_id: Hashable, depth: int) -> None:
        self._counts[list_id].pop(depth, None)

    def format_next_number(
        self, list_id: Hashable, levels: Mapping[int, ListLevel], depth: int
    ) -> str:
        """Increment the counter at `depth` and return the item's number with a trailing space."""
        if (level := levels.get(depth)) is None:
            return ""
        counts = self._counts[list_id]
        counts[depth] = counts.get(depth, level.start - 1) + 1
        for other_depth, definition in levels.items():
            if other_depth < depth:
                counts.setdefault(other_depth, definition.start)
            elif other_depth > depth and (definition.restart is None or depth < definition.restart):
                counts.pop(other_depth, None)

        def replace_placeholder(match: re.Match[str]) -> str:
            referenced_level = levels.get(int(match[1]) - 1, level)
            item_number = counts.get(int(match[1]) - 1, referenced_level.start)
            return _format_number(item_number, "decimal" if level.legal else referenced_level.style)

        return (
            ""
            if level.style == "bullet"
            else re.sub(r"%(\d)", replace_placeholder, level.pattern) + " "
        )


def _format_number(number: int, style: str) -> str:
    if style in ("none", "bullet"):
        return ""
    if style == "ordinal":
        last_digit = 0 if 10 < number % 100 < 14 else number % 10
        return f"{number}{ {1: 'st', 2: 'nd', 3: 'rd'}.get(last_digit, 'th') }"
    if not 0 < number < 4000 or not style.endswith(("Letter", "Roman")):
        return f"{number:02}" if style == "decimalZero" else str(number)
    text = ""
    if style.endswith("Letter"):
        text = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    else:
        for value, letters in ROMAN_NUMERALS:
            repeat_count, number = divmod(number, value)
            text += letters * repeat_count
    return text.upper() if style.startswith("upper") else text
