"""Stores findings in the redaction JSON format of 3Sixty's Redact Export."""

from collections.abc import Iterable

from reshelve.pii import registry
from reshelve.redaction import term_lists
from reshelve.redaction import terms as matching
from reshelve.storage import text_store

MAX_TERM_COUNT = 200_000
TOO_MANY_TERMS_REASON = f"the document has more than {MAX_TERM_COUNT:,} distinct terms"
#: The code of user-defined terms and patterns.
CUSTOM_CODE = "CUSTOM"
DESCRIPTIONS = {
    "ADDRESS": "A street or postal address",
    "PERSON": "A person's name",
    "ACCOUNT": "An account or card number",
    "GROUP": "An organisation's name",
    "EMAIL": "An e-mail address",
    "LINK": "A link",
    "DOB": "A date of birth",
    "FINANCE": "What a person is paid",
    "HEALTH": "A person's medical condition",
    "LOCATION": "The name of a place",
    "PHONE": "A telephone number",
    "ID": "A government identifier",
    "IP": "A network address",
    CUSTOM_CODE: "A term that the job gives",
}
#: These occur inside other words too often, such as "Ann" in "planning".
_WHOLE_WORD_CODES = ("PERSON", "GROUP", "LOCATION", "HEALTH")

#: A redaction code and the text to remove.
Term = tuple[str, str]


def to_terms(findings: Iterable[tuple[str, str]]) -> list[Term]:
    """Convert `findings`, which are (kind, value) pairs, to terms."""
    codes = registry.get_redaction_codes()
    return [(codes.get(kind) or CUSTOM_CODE, value) for kind, value in findings]


def store_terms(
    terms: Iterable[Term], directory: str | None, spill_directory: str | None
) -> tuple[str, int]:
    """Store `terms` as JSON in `directory`. Return the path and size of the stored text."""
    entries = (
        matching.Term(text, code, whole_word=code in _WHOLE_WORD_CODES) for code, text in terms
    )
    return text_store.store_text(
        term_lists.serialize_terms(entries, DESCRIPTIONS), directory, spill_directory
    )


def join_term_lists(
    document_list: tuple[str, int], shared_list: tuple[str, int]
) -> tuple[str, int]:
    """Return one reference to two disjoint stored lists, and its size. Nothing is written."""
    return text_store.join_part_names(
        document_list[0], [shared_list[0]]
    ), term_lists.compute_merged_size(document_list[1], shared_list[1])


def load_terms(path: str) -> list[Term]:
    return [(term.code, term.text) for term in term_lists.load_terms(path)]
