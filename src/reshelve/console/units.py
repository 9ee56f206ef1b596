"""Human-readable formatting of counts, percentages and labels."""

import re

from reshelve.console.formatting import escape_control_characters

_ACRONYMS = re.compile(r"(?i)\b(us|uk|ip|mac|iban|nhs|ssn|itin|npi|nino|mbi|id|uuid)\b")
_PII_KIND_LABELS = {
    "UsSsn": "US social security number",
    "UkNino": "UK national insurance number",
    "UkNhs": "UK NHS number",
    "IbanCode": "Bank account (IBAN)",
    "Crypto": "Cryptocurrency wallet",
    "Person": "Person's name",
}
_FLAG_LABELS = {
    "hasConflict": "Sync conflicts",
    "hasDoubtfulDate": "Doubtful dates",
    "hasPii": "Personal data",
    "hasUnreadPictures": "Unread pictures",
    "isBadContent": "Bad content",
    "isDuplicate": "Duplicates",
    "isFilteredOut": "Filtered out",
    "isNearDuplicate": "Near duplicates",
    "isObsolete": "Obsolete",
    "isProtected": "Protected",
    "isRot": "Can stay behind",
    "isTrivial": "Trivial",
}


def format_quantity(count: int, singular: str = "file", plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_percentage(part: float, total: float) -> str:
    """Format `part` as a percentage of `total`; "0%" and "100%" are used only when exact."""
    percent = round(100 * part / total) if total else 0
    if percent == 0 and part:
        return "<1%"
    return ">99%" if percent == 100 and part != total else f"{percent}%"


def format_display_text(text: str, max_length: int = 200) -> str:
    """Escape control characters in `text`, and elide its middle beyond `max_length`."""
    text = escape_control_characters(text)
    half_length = max_length // 2
    return text if len(text) <= max_length else f"{text[:half_length]}…{text[1 - half_length :]}"


def format_pii_kind(kind: str) -> str:
    """Return the display label of the PII `kind`, such as "Email address" for "EmailAddress"."""
    if kind in _PII_KIND_LABELS or not re.fullmatch(r"(?:[A-Z][a-z]+)+", kind):
        return _PII_KIND_LABELS.get(kind, kind)
    words = re.sub(r"\B(?=[A-Z])", " ", kind).capitalize()
    return _ACRONYMS.sub(lambda word: word[0].upper(), words)


def format_flag_label(flag: str) -> str:
    """Return the display label of a built-in `flag`, or the field name of any other flag."""
    return _FLAG_LABELS.get(flag, flag)
