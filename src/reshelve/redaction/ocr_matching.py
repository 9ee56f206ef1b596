"""Match terms in Tesseract's output, tolerating recognition errors."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import regex

from reshelve.content.readers.ocr import Word
from reshelve.redaction.terms import Span, Term, TermMatcher, to_skeleton

#: The minimum term lengths for matching confusable characters, and at edit distance 1.
_MIN_CONFUSABLE_LENGTH, _MIN_FUZZY_LENGTH = 5, 8
#: A word with at least this confidence is assumed to have no recognition error.
_HIGH_CONFIDENCE = 90
# The zero-width space preserves the text's length, and matching ignores it.
_CONFUSABLES = {"rn": "m\u200b", "vv": "w\u200b", "5": "S", "$": "S", "8": "B", "0": "o", "O": "o"}
_CONFUSABLES |= dict.fromkeys("1Ii|!", "l") | {",": "."}
_CONFUSABLE_PATTERN = re.compile("|".join(map(re.escape, _CONFUSABLES)))


def _fold_confusables(text: str) -> str:
    return _CONFUSABLE_PATTERN.sub(lambda match: _CONFUSABLES[match[0]], text)


@lru_cache(4)
def _build_fuzzy_matchers(terms: TermMatcher) -> tuple[TermMatcher, dict[str, Term]]:
    """Return a matcher of `terms` with confusables folded, and the first term per long skeleton."""
    shared_matchers = [_build_fuzzy_matchers(part) for part in terms.shared]
    folded_terms: list[Term] = []
    long_terms = [
        pair for _, shared_long_terms in shared_matchers for pair in shared_long_terms.items()
    ]
    for term_skeleton, spellings in terms.by_skeleton.items():
        if len(term_skeleton) >= _MIN_CONFUSABLE_LENGTH:
            folded_terms += [term._replace(text=_fold_confusables(term.text)) for term in spellings]
        if len(term_skeleton) >= _MIN_FUZZY_LENGTH:
            long_terms.append((term_skeleton, spellings[0]))
    term_by_skeleton: dict[str, Term] = {}
    for term_skeleton, term in sorted(long_terms, key=lambda pair: pair[1]):
        term_by_skeleton.setdefault(term_skeleton, term)
    return TermMatcher(folded_terms, [part for part, _ in shared_matchers]), term_by_skeleton


def find_word_spans(words: Sequence[Word], terms: TermMatcher) -> Iterator[Span]:
    """Yield the matches of `terms` as spans of indexes into `words`.

    Spans may overlap. Exact matches come first.
    """
    folded_matcher, long_terms = _build_fuzzy_matchers(terms)
    word_texts = [word.text + word.separator for word in words]
    text = "".join(word_texts)
    yield from _to_word_spans(
        [*terms.find_spans(text), *folded_matcher.find_spans(_fold_confusables(text))], word_texts
    )
    word_texts = [to_skeleton(word.text) for word in words]
    for span in _to_word_spans(_find_fuzzy_spans("".join(word_texts), long_terms), word_texts):
        if any(word.confidence < _HIGH_CONFIDENCE for word in words[span.start : span.end]):
            yield span


def _find_fuzzy_spans(text: str, long_terms: dict[str, Term]) -> Iterator[Span]:
    """Yield the spans of `text` at edit distance 1 from a key of `long_terms`."""
    for term_skeleton, term in long_terms.items():
        # One edit leaves one half intact, and a substring search for that is much faster.
        if (
            term_skeleton[: len(term_skeleton) // 2] in text
            or term_skeleton[len(term_skeleton) // 2 :] in text
        ):
            for match in regex.finditer(f"(?e)(?:{regex.escape(term_skeleton)}){{e<=1}}", text):
                if match[0] != term_skeleton:
                    yield Span(*match.span(), term.code)


def _to_word_spans(spans: Iterable[Span], word_texts: list[str]) -> Iterator[Span]:
    """Convert `spans` from character offsets to indexes into `word_texts`."""
    ends = list(accumulate(map(len, word_texts)))
    for start, end, code in spans:
        yield Span(bisect_right(ends, start), bisect_right(ends, end - 1) + 1, code)
