"""Detects dates and numbers that are personal data only with a context word."""

from collections.abc import Iterator

from reshelve.pii.context_words import ContextWords
from reshelve.pii.detectors.contact import NON_IDENTIFIER_NUMBER
from reshelve.pii.detectors.patterns import (
    WEAK_SCORE,
    PatternDetector,
    ValueFormat,
    build_mismatch_predicate,
)

#: A gap within one sentence. It may start with the period of an abbreviation.
_SAME_SENTENCE_GAP = r"\.?(?:[^0-9.!\x00]|\.[^0-9 \n\x00]){0,%d}"
_LABEL_WORDS = "no|nr|num|number|numbered|id|is|was|reads|being|ref|reference|details|code"
_LABEL_GAP = rf"(?i:[ \t\n:#.,=?(\x22'_>|*-]+|{_LABEL_WORDS}){{0,12}}"

_MONTH = (
    "(?i:(?:jan|feb|fev|mar|apr|avr|abr|ma[iy]|ju[nl]|jui|aug|aou|ago|sep|o[ck]t|nov|de[cz]|dic|ene)"
    "[a-z]{0,7})\\.?"
)
_DAY = "[0-3]?[0-9](?i:st|nd|rd|th|er)?"
_YEAR = "(?:1[89]|20)[0-9]{2}"
_DATE = (
    rf"{_YEAR}[-/.][01]?[0-9][-/.][0-3]?[0-9]|{_YEAR}[01][0-9][0-3][0-9]"
    rf"|[0-3][0-9][0-3][0-9]{_YEAR}"
    rf"|[0-3]?[0-9] ?[-/. ] ?[0-3]?[0-9] ?[-/. ] ?{_YEAR}"
    rf"|[0-3]?[0-9][-/.][0-3]?[0-9][-/.][0-9]{{2}}"
    rf"|{_DAY}\.?(?:[ \n/-]+(?:of|de|day of))?[ \n/-]*{_MONTH}"
    rf"(?:,?[ \n/-]*(?:de )?(?:{_YEAR}|'?[0-9]{{2}}))?"
    rf"|\b{_MONTH}[ \n/-]+(?:(?:the )?{_DAY}\b(?:,?[ \n/-]+{_YEAR})?|{_YEAR})"
)
_BIRTH_WORDS = (
    *("born", "birth", "birthday", "birthdate", "dateofbirth", "dob", "d o b", "do b", "bday"),
    *("came into the world", "geboren", "geburtsdatum", "geb", "naissance", "ne le", "nee le"),
    *("nacimiento", "nacido", "nacida", "nascita", "geboortedatum"),
)

_ACCOUNT = r"\b(?:[A-Z]{1,5}-?)?[0-9](?:[ -]?[0-9]){5,19}(?:-?[A-Z]{1,2}\b)?"
_ACCOUNT_WORDS = (
    *("account", "acct", "acc", "a/c", "sort code", "bsb", "routing", "transit number"),
    *("checking", "savings", "konto", "kontonummer", "compte", "cuenta", "rekeningnummer"),
    *("customer number", "customer no", "member number", "membership number", "policy number"),
    *("mrn", "medical record number", "patient id", "patient number", "patient no"),
    *("banks with", "banks at", "banking with", "banked to", "paid to", "paid into"),
)
_BANK_NAME_GAP = (
    rf"(?: (?:with|at|held|is held|in|[A-Z]){_SAME_SENTENCE_GAP % 45}"
    r"|(?:,| the| her| his| your| my)?)"
)


def build_detectors() -> Iterator[PatternDetector]:
    yield PatternDetector(
        kind="BirthDate",
        code="DOB",
        context=ContextWords(_BIRTH_WORDS, _SAME_SENTENCE_GAP % 50 + r"(?:\? )?"),
        formats=(ValueFormat(_DATE, WEAK_SCORE),),
        excluded_prefix=r"(?i:issued|died|death|hired|joined|party|\brate)[^0-9.\x00]{0,14}",
    )
    yield PatternDetector(
        kind="AccountNumber",
        code="ACCOUNT",
        context=ContextWords(_ACCOUNT_WORDS, _BANK_NAME_GAP + _LABEL_GAP),
        formats=(ValueFormat(_ACCOUNT, WEAK_SCORE),),
        is_plausible=build_mismatch_predicate(NON_IDENTIFIER_NUMBER),
    )
    yield PatternDetector(
        kind="Passport",
        code="ID",
        context=ContextWords(("passport",), _LABEL_GAP),
        formats=(ValueFormat(r"\b[A-Z]{0,3}[0-9][0-9A-Z]{4,7}[0-9][A-Z]?\b", 0.01),),
    )
