"""Match terms in text regardless of spacing, hyphenation, case and accents.

Text and terms are compared as skeletons: strings without case, accents, ligatures and
separators.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from ahocorasick_rs import AhoCorasick

#: The replacement for a term of any length.
MARK = "███"
#: The replacement where only ASCII is allowed.
ASCII_MARK = "***"
#: A shorter skeleton matches only if its separators are at the same offsets as in the term.
_MIN_LOOSE_MATCH_LENGTH = 5
_QUOTES = dict(zip("‘’ʼ´`“”„", "'''''\"\"\"", strict=True))
_INVISIBLE_CHARACTERS = re.compile(
    "[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2064\ufe00-\ufe0f\ufeff\ufffe\x02\u0300-\u036f]"
)
_HYPHENATION = re.compile(r"[-\u2010][ \t]*[\r\n]+\s*")
#: Scripts that are mostly written without spaces between words.
_UNSPACED_SCRIPTS = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\ud7ff]"
)


class Term(NamedTuple):
    text: str
    code: str
    case_sensitive: bool = False
    whole_word: bool = False


class Span(NamedTuple):
    start: int
    end: int
    code: str


def _normalize_character(character: str) -> str:
    """Return the skeleton form of `character`, but with its case preserved."""
    parts = (_QUOTES.get(character) or unicodedata.normalize("NFKD", character)).replace("ı", "i")
    return "".join(
        str(unicodedata.decimal(part, part))
        for part in parts
        if not _INVISIBLE_CHARACTERS.match(part)
        and part not in "._'\u2212"
        and unicodedata.category(part) not in ("Zs", "Zl", "Zp", "Cc", "Cf", "Cs", "Pd")
    )


class _SkeletonTable(dict[int, str | None]):
    """A lazy `str.translate` table from a code point to its skeleton."""

    def __missing__(self, code_point: int) -> str | None:
        return self.setdefault(code_point, _normalize_character(chr(code_point)).casefold() or None)


class _LengthTable(dict[int, int]):
    """A lazy `str.translate` table from a code point to the length of its skeleton."""

    def __missing__(self, code_point: int) -> int:
        return self.setdefault(code_point, len(_SKELETONS[code_point] or ""))


_SKELETONS, _LENGTHS = _SkeletonTable(), _LengthTable()


def to_skeleton(text: str) -> str:
    """Return `text` without case, accents, ligatures and separators."""
    return text.translate(_SKELETONS)


@lru_cache(100_000)
def _find_separator_offsets(text: str) -> frozenset[int]:
    """Return the offsets in the skeleton of `text` at which `text` has separators."""
    offsets, offset = set(), 0
    for character in _INVISIBLE_CHARACTERS.sub("", text):
        if not (length := _LENGTHS[ord(character)]):
            offsets.add(offset)
        offset += length
    return frozenset(offsets - {0, offset})


def _is_word_boundary(text: str, offset: int) -> bool:
    """Return whether a word starts or ends at `offset`, as at 2, 5 and 8 in `CVAnnLee2019`."""
    previous_character = _INVISIBLE_CHARACTERS.sub("", text[max(offset - 4, 0) : offset])[-1:]
    next_character, second_character, *_ = list(
        _INVISIBLE_CHARACTERS.sub("", text[offset : offset + 5]).ljust(2)
    )
    if not (previous_character.isalnum() and next_character.isalnum()) or _UNSPACED_SCRIPTS.search(
        previous_character + next_character
    ):
        return True
    is_case_boundary = next_character.isupper() and (
        previous_character.islower() or second_character.islower()
    )
    return previous_character.isdigit() != next_character.isdigit() or is_case_boundary


class TermMatcher:
    """A compiled set of terms."""

    def __init__(self, terms: Iterable[Term], shared: Sequence[TermMatcher] = ()) -> None:
        #: Additional matchers, each compiled once for all the term lists that include it.
        self.shared = shared
        #: Excludes the terms of `shared`.
        self.by_skeleton: dict[str, list[Term]] = {}
        for term in sorted(set(terms)):
            if term_skeleton := to_skeleton(term.text):
                self.by_skeleton.setdefault(term_skeleton, []).append(term)
        self._term_groups = list(self.by_skeleton.values())

    def __bool__(self) -> bool:
        return bool(self._term_groups) or any(self.shared)

    @cached_property
    def _automaton(self) -> AhoCorasick:
        return AhoCorasick(self.by_skeleton)

    def find_matches(self, text: str) -> list[tuple[int, int, Term]]:
        """Return `(start, end, term)` for every match in `text`, including overlapping ones."""
        matchers = [matcher for matcher in (self, *self.shared) if matcher._term_groups]
        text_skeleton = to_skeleton(text) if matchers else ""
        return [
            match
            for matcher in matchers
            for match in matcher._find_own_matches(text, text_skeleton)
        ]

    def _find_own_matches(self, text: str, text_skeleton: str) -> list[tuple[int, int, Term]]:
        """Return the matches in `text` of the terms that are not shared."""
        hits = self._automaton.find_matches_as_indexes(text_skeleton, overlapping=True)
        if not hits:
            return []
        ends = np.frombuffer(text.translate(_LENGTHS).encode("latin-1"), np.uint8).cumsum(dtype=int)
        group_indexes, skeleton_starts, skeleton_ends = np.array(hits).T
        bounds = np.stack(
            [
                group_indexes,
                ends.searchsorted(skeleton_starts, "right"),
                ends.searchsorted(skeleton_ends) + 1,
            ]
        )
        matches = []
        for group_index, start, end in bounds.T.tolist():
            while "\u0300" <= text[end : end + 1] <= "\u036f":
                end += 1
            matches += [
                (start, end, term)
                for term in self._term_groups[group_index]
                if _is_valid_match(term, text, start, end)
            ]
        return matches

    def find_spans(self, text: str) -> list[Span]:
        """Return the sorted spans in `text`. Overlapping matches merge and keep the first code."""
        spans: list[Span] = []
        for start, end, term in sorted(
            self.find_matches(text), key=lambda match: (match[0], -match[1], match[2])
        ):
            if spans and start < spans[-1].end:
                spans[-1] = spans[-1]._replace(end=max(end, spans[-1].end))
            else:
                spans.append(Span(start, end, term.code))
        return spans

    def redact_text(self, text: str, mark: str = MARK) -> str:
        """Return `text` with each term replaced by `mark`."""
        return replace_spans(text, self.find_spans(text), mark)


def _is_valid_match(term: Term, text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` satisfies the case and word boundary rules of `term`."""
    matched_text = text[start:end]
    if term.case_sensitive and "".join(map(_normalize_character, term.text)) not in "".join(
        map(_normalize_character, matched_text)
    ):
        return False
    is_whole_word = _is_word_boundary(text, start) and _is_word_boundary(text, end)
    if _find_separator_offsets(term.text) in (
        _find_separator_offsets(matched_text),
        _find_separator_offsets(_HYPHENATION.sub("", matched_text)),
    ):
        return is_whole_word or not term.whole_word
    # "7788 9933" matches 77889933, but "can not" does not match Ann.
    return is_whole_word and (
        len(to_skeleton(matched_text)) >= _MIN_LOOSE_MATCH_LENGTH
        or bool(_UNSPACED_SCRIPTS.search(matched_text))
    )


def replace_spans(text: str, spans: Sequence[Span], mark: str = MARK) -> str:
    """Replace each of `spans` in `text` by `mark`. Line breaks and tabs stay, to preserve rows."""
    parts: list[str] = []
    offset = 0
    for start, end, _ in spans:
        parts += text[offset:start], mark, *re.findall("[\t\r\n]", text[start:end])
        offset = end
    return "".join([*parts, text[offset:]])
