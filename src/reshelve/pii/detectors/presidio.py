"""Builds detectors from the installed Presidio's patterns, context words and validators."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import regex

from reshelve.pii import ascii_folding
from reshelve.pii.context_words import ContextWords
from reshelve.pii.detector import RedactionCode
from reshelve.pii.detectors.patterns import (
    PRODUCT_NUMBER_LABEL,
    WEAK_SCORE,
    PatternDetector,
    ValueFormat,
    build_match_predicate,
    build_mismatch_predicate,
)
from reshelve.pii.detectors.presidio_loader import (
    PRESIDIO_PACKAGE,
    RECOGNIZERS_PACKAGE,
    iter_recognizer_names,
    load_attribute,
)

_CODES: dict[str, RedactionCode | None] = {
    **dict.fromkeys(("CreditCard", "IbanCode", "Crypto", "UsBankNumber"), "ACCOUNT"),
    **dict.fromkeys(("IpAddress", "MacAddress"), "IP"),
    "EmailAddress": "EMAIL",
    "DateTime": None,
}
#: Kinds that identify a business, location, vehicle or transaction, or match most serial numbers.
_OPT_IN_KINDS = re.compile(
    "Date|Uuid|Aba|Npi|Claim|MemberId|Prescription|Authorization|Provider|Referral|Post(al)?[Cc]ode"
    "|Plz|Vehicle|Plate|Kfz|Abn|Acn|Vat|Gstin|Uen|Brn|Organisation|Company|Handels|Bsnr"
)
#: Context words that occur far more often near unrelated numbers.
_AMBIGUOUS_CONTEXT_WORDS = {
    *("us", "united", "states", "travel", "document", "her majesty", "his majesty", "canada"),
    *("check", "save", "bank", "transaction", "association", "credit", "discover", "cms"),
    *("driver", "driving", "license", "permit", "identification", "social", "security", "ssid"),
    *("individual", "tax", "payer", "medical", "certificate", "beneficiary", "id", "pass"),
    *("lic", "lic#"),
}
_LICENCE_WORDS = tuple(
    f"{holder} {document}"
    for holder in ("driver", "drivers", "driver's", "driving")
    for document in ("license", "licence", "permit", "lic")
)
_EXTRA_CONTEXT_WORDS = {
    "UsSsn": ("social security", "soc sec", "ss", "s s n", "tax id", "taxpayer", "tin"),
    "UsItin": ("tax id",),
    "UsDriverLicense": (*_LICENCE_WORDS, "dl", "lic no"),
    "UkNino": ("ni", "nin"),
    "CreditCard": ("pan", "ccn", "creditcard", "cardnumber"),
    "IpAddress": ("host", "server", "dns", "gateway"),
}
_CARD_ISSUER_FORMATS = (
    r"^(?:4\d{15}(?:\d{3})?|4\d{12}|(?:5[1-5]|2[2-7])\d{14}|3[47]\d{13}|3(?:0[0-5]|[689]\d)\d{11}"
    r"|(?:35|6[0245])\d{14}(?:\d{3})?|(?:5018|5020|5038|5893|6304|67[56]\d)\d{12}(?:\d{3})?)$"
).replace(r"\d", "[0-9]")
_CARD_GROUPING = r"^(?:[0-9]+|[0-9]{4}(?:[ -]+[0-9]{4,6}){2,3}(?:[ -]+[0-9]{3})?)$"
_SEPARATOR = r"[\s.-]"
_CONTEXT_REQUIRED_SCORE = 0.1
_OCTET, _LONG_OCTET = "[0-9]+", "[0-9]{2,3}"
_VERSION_PREFIX = r"(?i:version|\bver|\bv|build|release|rev|section|clause|chrome/)[ .:=(\x22]{0,3}"

_CLASS = r"\[\^?\]?(?:\\.|[^\]])*\]"
_LOOK_AROUND = regex.compile(rf"\(\?<?[=!]((?:\\.|{_CLASS}|\((?1)\)|[^()])*)\)")


def entity_to_kind(entity: str) -> str:
    """Convert the Presidio `entity` name to a kind: `PHONE_NUMBER` becomes `PhoneNumber`."""
    return entity.title().replace("_", "")


def _convert_pattern(pattern: Any) -> ValueFormat:
    """Convert `pattern` for RE2. Look-arounds and back-references are checked by a second match."""
    folded_regex = ascii_folding.fold_to_ascii(pattern.regex).tobytes().decode()
    broadened_regex = re.sub(r"\\[1-9]", "[^0-9A-Za-z]?", _LOOK_AROUND.sub("", folded_regex))
    exact_regex = (
        regex.compile(folded_regex, regex.IGNORECASE | regex.ASCII)
        if broadened_regex != folded_regex
        else None
    )
    return ValueFormat(f"(?i:{broadened_regex})", pattern.score, exact_regex)


def _validate_value(recognizer: Any, value: str) -> bool | None:
    if recognizer.invalidate_result(value):
        return False
    result = recognizer.validate_result(value)
    return None if result is None else bool(result)


def _build_detector(recognizer: Any) -> PatternDetector:
    base_class = load_attribute(PRESIDIO_PACKAGE, "PatternRecognizer")
    kind, country = entity_to_kind(recognizer.supported_entities[0]), recognizer.COUNTRY_CODE
    words = {word.strip().lower() for word in recognizer.context or ()} - _AMBIGUOUS_CONTEXT_WORDS
    has_validator = any(
        getattr(type(recognizer), name) is not getattr(base_class, name)
        for name in ("validate_result", "invalidate_result")
    )
    return PatternDetector(
        kind=kind,
        code=_CODES.get(kind, "ID"),
        context=ContextWords((*sorted(words), *_EXTRA_CONTEXT_WORDS.get(kind, ()))),
        country=country,
        is_opt_in=bool(_OPT_IN_KINDS.search(kind)),
        formats=tuple(
            sorted(
                map(_convert_pattern, recognizer.patterns),
                key=lambda value_format: -value_format.score,
            )
        ),
        validate_value=partial(_validate_value, recognizer) if has_validator else None,
        # Presidio ignores case, so it matches "is 123456 a" as a National Insurance number.
        is_distinctive=build_mismatch_predicate("[a-z]") if country else None,
    )


def _strip_separators(values: Any) -> Any:
    return values.str.replace_many(list(" -.\n\t"), [""])


def _adjust_detector(detector: PatternDetector) -> PatternDetector:
    """Adjust `detector` where Presidio's rule misses real values or has many false positives."""
    validate = detector.validate_value
    match detector.kind:
        case "CreditCard":
            # Presidio's pattern matches neither the 2-series nor cards of 12 or 19 digits.
            # No card number starts with 20, so a preceding year is excluded.
            grouped_regex = "(?:[013-9][0-9]|2[1-9])[0-9]{2}(?:(?: {1,2}|-)[0-9]{3,6}){2,4}"
            loose_format = ValueFormat(
                f"[2-6][0-9]{{3}}(?:{_SEPARATOR}{{1,3}}[0-9]{{4}}){{3}}", _CONTEXT_REQUIRED_SCORE
            )

            def is_card_number(value: str) -> bool:
                digits = re.sub(_SEPARATOR, "", value)
                return bool(validate and 12 <= len(digits) <= 19 and validate(digits))

            return replace(
                detector,
                formats=(ValueFormat(f"[0-9]{{12,19}}|{grouped_regex}", WEAK_SCORE), loose_format),
                is_plausible=lambda value: (
                    _strip_separators(value).str.len_bytes().is_between(12, 24)
                ),
                is_distinctive=lambda value: (
                    value.str.contains(_CARD_GROUPING)
                    & _strip_separators(value).str.contains(_CARD_ISSUER_FORMATS)
                    | value.str.contains("^[2-6][0-9]{3}(?: [0-9]{4}){3} [0-9]+$")
                ),
                validate_value=is_card_number,
                max_dropped_groups=1,
            )
        case "IbanCode":
            formats = tuple(
                replace(value_format, exact_pattern=None) for value_format in detector.formats
            )
            multiline_regex = r"[A-Z]{2}[0-9]{2}(?:[ \n]{1,3}[A-Z0-9]{1,4}\b){3,8}"
            return replace(
                detector,
                formats=(*formats, ValueFormat(multiline_regex, _CONTEXT_REQUIRED_SCORE)),
                validate_value=lambda value: validate and validate(value.upper().replace("\n", "")),
                max_dropped_groups=4,
            )
        case "UsSsn":
            # Presidio's patterns allow no adjacent letter, not even from the label.
            formats = (
                ValueFormat("[0-9]{3}-[0-9]{2}-[0-9]{4}", detector.formats[0].score),
                *detector.formats,
                ValueFormat("[0-9]{3} - [0-9]{2} - [0-9]{4}|[0-9]{9}", detector.formats[-1].score),
            )
            return replace(
                detector,
                formats=formats,
                validate_value=lambda value: validate and validate(value.replace(" - ", "-")),
                is_distinctive=build_match_predicate("-"),
                excluded_prefix=PRODUCT_NUMBER_LABEL,
            )
        case "UsItin":
            return replace(
                detector,
                is_distinctive=build_match_predicate("-"),
                excluded_prefix=PRODUCT_NUMBER_LABEL,
            )
        case "UkNhs":
            # An NHS number has the format of a telephone number.
            return replace(
                detector,
                formats=tuple(
                    replace(value_format, score=0.1) for value_format in detector.formats
                ),
            )
        case "UsDriverLicense":
            grouped_format = ValueFormat(
                "(?i:[A-Z]{0,2}-?[0-9]{2,}(?:[ -][0-9]{2,}){1,4})", WEAK_SCORE
            )
            return replace(
                detector,
                formats=(grouped_format, *detector.formats),
                is_plausible=build_match_predicate(".{6}"),
            )
        case "IpAddress":
            two_long_octets = rf"{_LONG_OCTET}(?:\.{_OCTET})*\.{_LONG_OCTET}"
            return replace(
                detector,
                is_plausible=build_mismatch_predicate(r"^(?:0|127|255)\.|^[0:]*1?$"),
                is_distinctive=build_match_predicate(rf"^10\.|{two_long_octets}|:.*:.*:"),
                excluded_prefix=_VERSION_PREFIX,
            )
    return detector


def build_detectors() -> Iterator[PatternDetector]:
    for name in iter_recognizer_names():
        # Presidio's URL pattern truncates links, and its e-mail validator accesses the network.
        if name not in ("UrlRecognizer", "EmailRecognizer"):
            recognizer_class = load_attribute(RECOGNIZERS_PACKAGE, name)
            if isinstance(recognizer_class, type) and issubclass(
                recognizer_class, load_attribute(PRESIDIO_PACKAGE, "PatternRecognizer")
            ):
                yield _adjust_detector(_build_detector(recognizer_class()))
