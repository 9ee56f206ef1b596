"""Placeholders for terms where the redaction mark would be invalid or not unique.

Placeholders are numbered in order of occurrence, since a value derived from a term could leak it.
"""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cached_property

from reshelve.redaction import RedactionError
from reshelve.redaction.office import escapes
from reshelve.redaction.office.package import Package
from reshelve.redaction.terms import replace_spans

DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(T\d\d:\d\d[\d:.]*(?:Z|[+-]\d\d:\d\d)?)?")
#: The limit for sheet names, which is the lowest of all name limits.
_MAX_NAME_LENGTH = 31
_MAX_ATTEMPTS = 1000
_FIRST_DATE = datetime.fromisoformat("1901-01-01")
_DATE_STEP = timedelta(days=33, hours=1, minutes=1, seconds=1)
_AUTHORITY = re.compile(r"(?i)mailto:[^?]*|[a-z][a-z0-9+.-]+:(?://[^/?#]*)?|[\\/]{2}[^\\/]*|")


class PlaceholderGenerator:
    """Maps equal texts to equal placeholders within a package, so that references stay valid."""

    def __init__(self, package: Package) -> None:
        self._package, self._terms = package, package.state.terms
        self._assigned: dict[tuple[str, str], str] = {}
        self._last_numbers: dict[str, int] = {}
        #: Names that must be replaced although they contain no term.
        self.forced_names: set[str] = set()

    def _assign_placeholder(
        self, category: str, text: str, build_candidate: Callable[[int], str]
    ) -> str:
        """Return the placeholder of `text` in `category`, assigning the next one free of terms."""
        key = category, escapes.unescape_text(text).casefold()
        if key not in self._assigned:
            first_number = self._last_numbers.get(category, 0) + 1
            for number in range(first_number, first_number + _MAX_ATTEMPTS):
                if not self._terms.find_spans(candidate := build_candidate(number)):
                    break
            else:
                raise RedactionError(f"every candidate placeholder {category} also contains a term")
            self._assigned[key], self._last_numbers[category] = candidate, number
        return self._assigned[key]

    @cached_property
    def _name_prefix(self) -> tuple[str, int]:
        """The prefix of generated names, and the highest number that an earlier redaction used.

        Both prefixes sort after the last sheet column, so a name is never a cell reference.
        """
        prefix = "zzz" if self._terms.find_spans("xxx") else "xxx"
        pattern = re.compile(prefix.encode() + rb"(\d{1,9})")
        sources = [*self._package.parts.values(), " ".join(self._package.parts).encode()]
        return prefix, max(
            (int(digits) for data in sources for digits in pattern.findall(data)), default=0
        )

    def _generate_name(self, text: str) -> str:
        prefix, last_number = self._name_prefix
        return self._assign_placeholder(
            "name", text, lambda number: f"{prefix}{last_number + number}"
        )

    def replace_name(self, name: str) -> str:
        """Return `name` with its terms replaced, in a form that is valid wherever `name` was."""
        spans = escapes.find_escaped_spans(self._terms, name)
        is_forced = escapes.unescape_text(name).casefold() in self.forced_names
        if not spans and not is_forced:
            return name
        self._package.state.dropped_texts.append(name)
        new_name, offset = "", 0
        for start, end, _ in spans:
            new_name += name[offset:start] + self._generate_name(name[start:end])
            new_name += "_" if name[end : end + 1].isdigit() else ""
            offset = end
        new_name += name[offset:]
        is_within_limit = (
            len(new_name) <= len(name) or len(escapes.unescape_text(new_name)) <= _MAX_NAME_LENGTH
        )
        is_valid = (
            is_within_limit
            and not is_forced
            and not escapes.find_escaped_spans(self._terms, new_name)
        )
        return new_name if is_valid else self._generate_name(name)

    def replace_number(self, text: str) -> str:
        return self._assign_placeholder("number", text, lambda number: f"-{number}")

    def replace_date(self, text: str) -> str:
        self._package.state.dropped_texts.append(text)
        date_format = (
            "%Y-%m-%d" + ("T%H:%M:%S" if "T" in text else "") + ("Z" if text.endswith("Z") else "")
        )
        return self._assign_placeholder(
            "date", text, lambda number: (_FIRST_DATE + number * _DATE_STEP).strftime(date_format)
        )

    def replace_link(self, link: str) -> str:
        """Redact `link`. A term in its authority yields a null URL, never a different host."""
        spans = escapes.find_escaped_spans(self._terms, link)
        authority = _AUTHORITY.match(link)
        self._package.state.dropped_texts += link, escapes.unescape_text(link)
        if spans and authority and spans[0].start < authority.end():
            return "x:y" if self._terms.find_spans("about:blank") else "about:blank"
        return replace_spans(link, spans, "~~~")
