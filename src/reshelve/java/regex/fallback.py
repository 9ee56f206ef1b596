"""The fallback engine: matches one value at a time with the `regex` module, under a timeout."""

from collections.abc import Callable, Iterable
from functools import cached_property
from threading import Lock
from time import process_time
from typing import Literal

import regex

from reshelve.java.regex import emitter
from reshelve.java.regex.ast import Node
from reshelve.java.regex.replacement import Template

#: Pairs of the number of timeouts so far and the CPU seconds then allowed per value.
TIMEOUT_SCHEDULE_SECONDS = ((0, 0.5), (5, 0.02), (100, 0.002))
#: A result stays cached for at least this many further values, which exceeds the batch size.
MIN_CACHE_ENTRIES = 1_250_000

MatchOperation = Literal["contains", "matches"] | int | Template
"""A Boolean test, the number of a group to extract, or the template for a replace-all."""
MatchResult = bool | str | None


class FallbackMatcher:
    """Caches results, so that `find_timed_out` neither repeats a match nor contradicts it."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._lock = Lock()
        self._timeout_count = 0
        self._timeout_seconds = TIMEOUT_SCHEDULE_SECONDS[0][1]
        self._timed_out_values: dict[MatchOperation, set[str]] = {}
        self._result_cache: dict[
            MatchOperation, tuple[dict[str, MatchResult], dict[str, MatchResult]]
        ] = {}

    @cached_property
    def compiled(self) -> regex.Pattern[str]:
        return regex.compile(
            emitter.emit_python(self._root), regex.V0 | regex.ASCII, cache_pattern=False
        )

    @cached_property
    def _full_match_regex(self) -> regex.Pattern[str]:
        text = rf"(?:{emitter.emit_python(self._root)})\Z"
        return regex.compile(text, regex.V0 | regex.ASCII, cache_pattern=False)

    def evaluate_values(
        self, operation: MatchOperation, values: Iterable[str]
    ) -> list[MatchResult]:
        """Return the result of `operation` for each of `values`, or None where it timed out."""
        with self._lock:
            evaluate = self._build_evaluator(operation)
            timed_out_values = self._timed_out_values.setdefault(operation, set())
            recent_results, older_results = self._result_cache.setdefault(operation, ({}, {}))
            if len(recent_results) > MIN_CACHE_ENTRIES:
                recent_results, older_results = self._result_cache[operation] = {}, recent_results
            results: list[MatchResult] = []
            for value in values:
                if value in recent_results:
                    result = recent_results[value]
                elif value in timed_out_values:
                    result = None
                else:
                    try:
                        result = recent_results[value] = (
                            older_results.pop(value) if value in older_results else evaluate(value)
                        )
                    except TimeoutError, MemoryError:
                        result = None
                        timed_out_values.add(value)
                        self._timeout_count += 1
                        self._timeout_seconds = min(
                            seconds
                            for min_timeout_count, seconds in TIMEOUT_SCHEDULE_SECONDS
                            if min_timeout_count <= self._timeout_count
                        )
                results.append(result)
            return results

    def find_timed_out(self, operation: MatchOperation, values: list[str]) -> list[str]:
        """Return the `values` for which `operation` times out."""
        self.evaluate_values(operation, values)
        return [value for value in values if value in self._timed_out_values[operation]]

    def _build_evaluator(self, operation: MatchOperation) -> Callable[[str], MatchResult]:
        # Holding the GIL keeps time spent waiting for other threads from counting toward the
        # timeout.
        if isinstance(operation, str):
            match_function = (
                self._full_match_regex.match if operation == "matches" else self.compiled.search
            )
            return lambda value: bool(
                match_function(value, concurrent=False, timeout=self._timeout_seconds)
            )
        search = self.compiled.search

        def extract_group(value: str, group_number: int) -> str | None:
            match = search(value, concurrent=False, timeout=self._timeout_seconds)
            return match[group_number] if match else None

        def replace_all(value: str, template: Template) -> str:
            # `sub` is unsuitable: after an empty match Python tries a longer one, but Java
            # advances.
            segments: list[str] = []
            copied_until = start = 0
            remaining_seconds = self._timeout_seconds
            deadline = process_time() + remaining_seconds
            while start <= len(value) and (
                match := search(value, start, concurrent=False, timeout=remaining_seconds)
            ):
                segments.append(value[copied_until : match.start()])
                segments += [
                    part if isinstance(part, str) else match[part] or "" for part in template
                ]
                copied_until = match.end()
                start = copied_until + (match.start() == copied_until)
                if (remaining_seconds := deadline - process_time()) <= 0:
                    raise TimeoutError
            return "".join(segments) + value[copied_until:]

        if isinstance(operation, int):
            return lambda value: extract_group(value, operation)
        return lambda value: replace_all(value, operation)
