"""Detects e-mail addresses, telephone numbers and links."""

from collections.abc import Iterator
from functools import cache

import polars as pl

from reshelve.pii.context_words import DEFAULT_GAP, ContextWords
from reshelve.pii.detectors.patterns import (
    PRODUCT_NUMBER_LABEL,
    WEAK_SCORE,
    PatternDetector,
    SeriesPredicate,
    ValueFormat,
)
from reshelve.pii.detectors.presidio_loader import RECOGNIZERS_PACKAGE, load_attribute
from reshelve.pii.text_buffer import TextBuffer

_DOMAIN_LABEL = "[A-Za-z0-9]+(?:[-_]+[A-Za-z0-9]+)*"
_EMAIL = rf"[A-Za-z0-9_](?:[A-Za-z0-9_.%+'&-]*[A-Za-z0-9_+-])?@(?:{_DOMAIN_LABEL}\.)+[A-Za-z]{{2,}}"
_NON_EMAIL_PREFIX = (
    r"(?i:(?:(?:message|content)-id|in-reply-to): *<?|references: *<|cid:|://[^ \n/?\x00]*)"
)
_MAX_TRUNCATIONS = 4
_PRIVATE_DOMAINS = ("corp", "example", "internal", "invalid", "lan", "local", "test")

_LINK_CHARACTER = r"[!#-&*-;=?-\[\]_a-z~]"
_LINK_REMAINDER = (
    rf"(?:{_LINK_CHARACTER}|\({_LINK_CHARACTER}*\))*(?:[A-Za-z0-9/=_#&%+~-]|\({_LINK_CHARACTER}+\))"
)
_LINK = (
    rf"(?i:https?|s?ftps?)://{_LINK_REMAINDER}|(?i:www)\.{_LINK_REMAINDER}"
    rf"|(?:{_DOMAIN_LABEL}\.)+(?:com|org|net|edu|gov|io|co|me|ly|info|eu|uk|au|ca|de|fr|nz|ie|in)/{_LINK_REMAINDER}"
)

_EXTENSION = "(?: ?(?:x|ext\\.?|Ext\\.?|extension) ?[0-9]{1,6})?"
_CALLING_CODE = r"(?:\(\+[0-9]{1,3}\)|\+ ?[0-9]{1,3})[ .-]{0,3}"
_SUBSCRIBER = r"(?:\([0-9]{1,5}\) ?[ .-]?|[0-9]{2,5} ?/ ?)?[0-9](?:(?:[ .-]|- | - )?[0-9]){5,14}"
_INTERNATIONAL_NUMBER = _CALLING_CODE + _SUBSCRIBER
_PHONE = f"(?:{_CALLING_CODE}|[0-9]{{1,4}}[ .-]?)?{_SUBSCRIBER}{_EXTENSION}"
_AMERICAN_NUMBER = (
    r"(?:\+?(?:00)?1[ .-]?)?"
    r"(?:\([2-9][0-9]{2}\) ?-?[0-9]{3}[ .-]?|[2-9][0-9]{2}[-./] ?[0-9]{3}[ .-]) ?[0-9]{4}"
)
#: A national number with a trunk prefix and digit groups, the format of most countries.
_NATIONAL_NUMBER = (
    r"(?:\(0[1-9][0-9]{0,4}\) ?|0[1-9][0-9]{0,4}[ .-])[0-9]{2,8}(?:[ .-][0-9]{2,6}){0,4}"
)
_BRITISH_MOBILE = "07[1-57-9][0-9]{8}"
_NON_PHONE_PREFIX = (
    rf"{PRODUCT_NUMBER_LABEL}|(?i:\b(?:(?:invoice|order|company|charity|registered|message)"
    r"(?: no| number| id)|registered (?:charity|in [a-z &]+,?(?: no)?))[ .:#]{1,3})"
)
_DAY = "[0-3]?[0-9]"
_YEAR = "(?:19|20)[0-9]{2}"
#: Numbers that are not identifiers: dates, year ranges, decimals, thousands and ZIP codes.
NON_IDENTIFIER_NUMBER = (
    rf"^(?:{_YEAR}[ ./-]{_DAY}[ ./-]{_DAY}|{_DAY}[ ./-]{_DAY}[ ./-]{_YEAR})(?: [0-9 .]*)?$"
    rf"|^{_YEAR}(?: ?-? ?{_YEAR})+$|^[0-9]+\.[0-9]+$|^[1-9][0-9]{{0,2}}(?:[ .]000)+$"
    r"|^[1-9][0-9]{4}-[0-9]{4}$"
)
_PHONE_WORDS = (
    *("tel", "ph", "fax", "mob", "desk", "landline", "whatsapp", "sms", "pager", "hotline"),
    *("dial", "ring", "reach", "text", "contact", "answer", "message", "voicemail", "direct"),
    *("telefon", "telefono", "handy", "mobil", "portable", "phoned", "my number", "registered"),
    *("her number", "his number", "your number", "new number", "home number", "work number"),
)
_PHONE_LABELS = ("office", "fax", "mobile", "cell", "home", "work", "phone", "tel", "direct")


@cache
def _get_top_level_domains() -> pl.Series:
    from tldextract import TLDExtract

    # With no URLs and no cache directory, `TLDExtract` uses its bundled suffix list.
    public_suffixes = TLDExtract(suffix_list_urls=(), cache_dir=None).tlds
    return pl.Series(
        sorted({*(suffix.rpartition(".")[2] for suffix in public_suffixes), *_PRIVATE_DOMAINS})
    )


def _select_link_lines(buffer: TextBuffer) -> TextBuffer:
    current_codes, next_codes = buffer.codes[:-1], buffer.codes[1:]
    return buffer.select_lines(
        (current_codes == ord("/")) | ((current_codes | 32 == ord("w")) & (next_codes == ord(".")))
    )


def _has_known_domain(values: pl.Series) -> pl.Series:
    return (
        values.str.split(".")
        .list.last()
        .str.to_lowercase()
        .is_in(_get_top_level_domains().implode())
    )


def _truncate_until(is_valid: SeriesPredicate, suffix_regex: str, values: pl.Series) -> pl.Series:
    """Strip `suffix_regex` from each value until `is_valid`. On failure, keep the original."""
    results, truncated_values, is_resolved = values, values, is_valid(values)
    for _ in range(_MAX_TRUNCATIONS):
        if is_resolved.all():
            break
        truncated_values = truncated_values.str.replace(suffix_regex, "${1}")
        is_newly_valid = ~is_resolved & is_valid(truncated_values)
        results, is_resolved = (
            truncated_values.zip_with(is_newly_valid, results),
            is_resolved | is_newly_valid,
        )
    return results


def _trim_email_addresses(values: pl.Series) -> pl.Series:
    """Strip trailing text from `values`: `pat@example.org_cv.pdf` becomes `pat@example.org`."""
    return _truncate_until(_has_known_domain, r"(@[^.]+\..+)[._-][^._-]*$", values)


@cache
def _build_international_regex() -> str:
    """Build a regex of each calling code with the number lengths from libphonenumber."""
    import phonenumbers

    lengths: dict[int, set[int]] = {}
    for region in phonenumbers.SUPPORTED_REGIONS:
        metadata = phonenumbers.PhoneMetadata.metadata_for_region(region)
        if metadata and metadata.country_code and metadata.general_desc:
            lengths.setdefault(metadata.country_code, set()).update(
                metadata.general_desc.possible_length
            )
    groups: dict[tuple[int, int], list[str]] = {}
    for code, known_lengths in sorted(lengths.items()):
        groups.setdefault((max(min(known_lengths), 7), max(*known_lengths, 7)), []).append(
            str(code)
        )
    alternatives = (
        f"(?:{'|'.join(codes)})0?[0-9]{{{min_length},{max_length}}}"
        for (min_length, max_length), codes in groups.items()
    )
    return rf"^\+(?:{'|'.join(alternatives)})(?:[xeE]|$)"


def _strip_separators(values: pl.Series) -> pl.Series:
    return values.str.replace_many(list(" .-()/"), [""])


def _is_possible_phone_number(values: pl.Series) -> pl.Series:
    return _strip_separators(values).str.contains(
        r"^\+?[0-9]{7,15}(?:[xeE]|$)"
    ) & ~values.str.contains(NON_IDENTIFIER_NUMBER)


def _is_distinctive_phone_number(values: pl.Series) -> pl.Series:
    distinctive_regex = rf"{_build_international_regex()}|^0[1-9][0-9]{{8,9}}(?:[xeE]|$)"
    return _strip_separators(values).str.contains(distinctive_regex) | values.str.contains(
        f"^{_AMERICAN_NUMBER}{_EXTENSION}$"
    )


def _trim_phone_numbers(values: pl.Series) -> pl.Series:
    """Strip a trailing time, year or second number from `values` too long for one number."""
    overlong_indices = values.str.contains(
        r"^\+.{11,} [0-9]+$|^0[0-9]+(?: [0-9]{3,}){1,2} 0[1-9]"
    ).arg_true()
    if overlong_indices.is_empty():
        return values
    return values.clone().scatter(
        overlong_indices,
        _truncate_until(_is_distinctive_phone_number, "() [0-9]+$", values[overlong_indices]),
    )


def build_detectors() -> Iterator[PatternDetector]:
    phone_recognizer = load_attribute(RECOGNIZERS_PACKAGE, "PhoneRecognizer")
    yield PatternDetector(
        kind="EmailAddress",
        code="EMAIL",
        formats=(ValueFormat(_EMAIL, 1.0),),
        select_regions=lambda buffer: buffer.select_lines(buffer.codes == ord("@")),
        trim_values=_trim_email_addresses,
        is_plausible=_has_known_domain,
        excluded_prefix=_NON_EMAIL_PREFIX,
    )
    yield PatternDetector(
        kind="Link",
        code="LINK",
        formats=(ValueFormat(_LINK, 0.6),),
        select_regions=_select_link_lines,
    )
    words = (*(word for word in phone_recognizer.CONTEXT if word != "number"), *_PHONE_WORDS)
    common_formats = (
        f"{_AMERICAN_NUMBER}|{_INTERNATIONAL_NUMBER}|{_NATIONAL_NUMBER}|{_BRITISH_MOBILE}"
    )
    yield PatternDetector(
        kind="PhoneNumber",
        code="PHONE",
        context=ContextWords(words, DEFAULT_GAP.replace("{0,50}", "{0,30}"), _PHONE_LABELS),
        formats=(
            ValueFormat(f"(?:{common_formats}){_EXTENSION}", phone_recognizer.SCORE),
            ValueFormat(_PHONE, WEAK_SCORE),
        ),
        trim_values=_trim_phone_numbers,
        is_plausible=_is_possible_phone_number,
        is_distinctive=_is_distinctive_phone_number,
        excluded_prefix=_NON_PHONE_PREFIX,
    )
