import string
import unicodedata

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from reshelve.content import ExtractionOptions
from reshelve.redaction import RedactionState
from reshelve.redaction.office.text_segments import TextChunk, mark_deletions
from reshelve.redaction.terms import MARK, Term, TermMatcher, to_skeleton

pytestmark = pytest.mark.quick

property_settings = settings(max_examples=150)
words = st.text(string.ascii_letters + "éÖñßжЩλς", min_size=3, max_size=8)
names = st.lists(words, min_size=2, max_size=3)
edge_case_text = st.text("abAB1 .-_\n\t\xad\u200b\u0301\u3099ßﬁİıéか½’…") | st.text()


def build_matcher(text, **options):
    return TermMatcher([Term(text, "name", **options)])


@seed(1)
@property_settings
@given(edge_case_text, edge_case_text, edge_case_text, st.booleans())
def test_literal_term_matches_in_any_context(before, term, after, case_sensitive):
    if to_skeleton(term):
        assert build_matcher(term, case_sensitive=case_sensitive).find_spans(before + term + after)


@seed(2)
@property_settings
@given(edge_case_text, edge_case_text, edge_case_text)
def test_whole_word_matches_between_spaces(before, term, after):
    if to_skeleton(term):
        assert build_matcher(term, whole_word=True).find_spans(f"{before} {term} {after}")


@seed(3)
@property_settings
@given(
    names,
    st.sampled_from([" ", "\r\n", "\xa0", "_", ".", "-\n", "", "\u200b"]),
    st.sampled_from([str.upper, str.lower, str.title]),
    st.sampled_from(["NFC", "NFD"]),
)
def test_matching_ignores_spacing_case_and_accents(name, separator, case, form):
    variant = unicodedata.normalize(form, case(separator.join(name)))
    assert build_matcher(" ".join(name)).redact_text(f"({variant})").replace("\r", "").replace(
        "\n", ""
    ) == (f"({MARK})")


@seed(4)
@property_settings
@given(st.lists(edge_case_text, max_size=4), st.data())
def test_redaction_removes_terms_and_preserves_line_breaks_and_tabs(texts, data):
    terms = TermMatcher(Term(text, "name") for text in texts if MARK[0] not in text)
    text = "".join(data.draw(st.lists(st.sampled_from([*texts, " ", "\n", "x"]))))
    offsets = [offset for start, end, _ in terms.find_spans(text) for offset in (start, end)]
    assert offsets == sorted(offsets)
    copy = terms.redact_text(text)
    assert not any(term in copy for term in texts if to_skeleton(term) and MARK[0] not in term)
    assert [copy.count(character) for character in "\t\r\n"] == [
        text.count(character) for character in "\t\r\n"
    ]


@pytest.mark.parametrize(
    ("terms", "text"),
    [
        (build_matcher("Ann"), "you can not"),
        (build_matcher("Ann", whole_word=True), "annual"),
        (build_matcher("Ann", case_sensitive=True), "ANN"),
        (build_matcher(" - "), "a - b"),
    ],
)
def test_non_matching_text_is_unchanged(terms, text):
    assert terms.redact_text(text) == text


def test_chunk_with_many_matches_is_redacted_in_one_pass():
    chunk, state = (
        TextChunk("Ann, " * 30_000),
        RedactionState(TermMatcher([Term("Ann", "A")]), ExtractionOptions(), bytes),
    )
    mark_deletions([[chunk], [chunk]], state)
    assert (chunk.apply_deletions("*"), state.counts) == ("*, " * 30_000, {"A": 30_000})


@seed(1)
@property_settings
@given(
    st.lists(st.tuples(edge_case_text, st.sampled_from("AB"), st.booleans()), max_size=6),
    edge_case_text,
)
def test_shared_and_unshared_terms_match_identically(term_specs, separator):
    terms = [Term(text, code, whole_word=whole_word) for text, code, whole_word in term_specs]
    text = separator.join(term.text for term in terms)
    flat_matcher, split_matcher = (
        TermMatcher(terms),
        TermMatcher(terms[::2], [TermMatcher(terms[1::2])]),
    )
    assert (bool(split_matcher), split_matcher.find_spans(text)) == (
        bool(flat_matcher),
        flat_matcher.find_spans(text),
    )
