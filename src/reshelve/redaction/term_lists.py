"""Parse and serialize term lists in the redaction JSON format of 3Sixty's Redact Export."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from reshelve.errors import DocumentError, ErrorCode
from reshelve.redaction.terms import Term, TermMatcher, to_skeleton
from reshelve.storage import text_store

_BOOLEAN_VALUES = {"true": True, "yes": True, "1": True}
_BOOLEAN_VALUES |= dict.fromkeys(("false", "no", "0", "none", ""), False)


def parse_json_verbatim(text: str) -> Any:
    """Parse the JSON `text` with numbers kept as strings: 1200.50 is not the term 1200.5."""
    return json.loads(
        text.lstrip("\ufeff"), parse_int=str, parse_float=str, object_pairs_hook=_build_object
    )


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from `pairs`; raise `DocumentError` if a duplicate key would drop a term."""
    result = dict(pairs)
    if len(result) < len(pairs) and any(
        key in ("terms", "target_text") and value != result[key] for key, value in pairs
    ):
        raise DocumentError(
            "the term list has a duplicate key, so a term would be lost",
            ErrorCode.INVALID_TERM_LIST,
        )
    return result


def parse_terms(text: str) -> list[Term]:
    """Return the non-blank terms in the JSON `text`. Error messages never quote `text`."""
    try:
        document = parse_json_verbatim(text)
    except ValueError, RecursionError:
        raise DocumentError(
            "the term list is not valid JSON", ErrorCode.INVALID_TERM_LIST
        ) from None
    entries = document.get("terms") if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise DocumentError('the term list has no "terms" array', ErrorCode.INVALID_TERM_LIST)
    terms = [term for term in map(_parse_term, entries) if to_skeleton(term.text)]
    if entries and not terms:
        raise DocumentError("the term list contains only blank terms", ErrorCode.INVALID_TERM_LIST)
    return terms


def _parse_term(entry: Any) -> Term:
    if not isinstance(entry, dict) or not isinstance(entry.get("target_text"), str):
        raise DocumentError('a term list entry has no "target_text"', ErrorCode.INVALID_TERM_LIST)
    flags = [
        _BOOLEAN_VALUES.get(str(entry.get(key)).strip().lower())
        for key in ("case_sensitive", "wholeword")
    ]
    if None in flags:
        raise DocumentError(
            "a term's case_sensitive or wholeword must be true or false",
            ErrorCode.INVALID_TERM_LIST,
        )
    # Codes are logged, so they may not be free text.
    code = re.sub("[ -]", "_", str(entry.get("code") or "").strip().upper())
    code = code if re.fullmatch("[A-Z][A-Z_]{0,29}[0-9]?", code) else "OTHER"
    return Term(entry["target_text"], code, *map(bool, flags))


def serialize_terms(terms: Iterable[Term], descriptions: Mapping[str, str] = {}) -> str:
    """Return `terms` as JSON, sorted and deduplicated. `descriptions` is keyed by term code."""
    entries = [
        {
            "target_text": term.text,
            "code": term.code,
            "code_description": descriptions.get(term.code, ""),
            "case_sensitive": str(term.case_sensitive).lower(),
            "wholeword": str(term.whole_word).lower(),
        }
        for term in sorted(set(terms), key=lambda term: (term.code, term))
    ]
    return json.dumps({"terms": entries}, ensure_ascii=False)


def compute_merged_size(own_size: int, shared_size: int) -> int:
    """Return the size in bytes of two merged lists. The shared list must not be empty."""
    empty_size = len(serialize_terms([]))
    return (
        shared_size if own_size == empty_size else own_size + len(", ") + shared_size - empty_size
    )


@lru_cache(64)
def load_terms(path: str) -> list[Term]:
    """Read the term list or list part at `path`, which is content-addressed and immutable."""
    try:
        return parse_terms(Path(path).read_text("utf-8"))
    except FileNotFoundError:
        raise DocumentError(text_store.TEXT_MISSING_MESSAGE, ErrorCode.STORED_TEXT_LOST) from None


def has_terms(name: str) -> bool:
    """Return whether the stored list `name` has any term.

    Every part is read, so a missing or invalid part raises `DocumentError`.
    """
    own_path, shared_paths = text_store.split_part_names(name)
    return sum(len(load_terms(path)) for path in (own_path, *shared_paths)) > 0


@lru_cache(16)
def load_matcher(name: str) -> TermMatcher:
    """Return the cached matcher for the stored list `name`, including its shared parts."""
    own_path, shared_paths = text_store.split_part_names(name)
    return TermMatcher(load_terms(own_path), [load_matcher(path) for path in shared_paths])
