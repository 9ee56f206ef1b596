"""The registry of finding kinds and their detectors."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import polars as pl

from reshelve.errors import Refused, suggest_alternative
from reshelve.pii import ascii_folding
from reshelve.pii.detector import Detector, RedactionCode, ScanInput
from reshelve.pii.detectors import addresses, contact, dates_and_ids, health, presidio, salary

#: The kinds that the named-entity model detects, with their redaction codes.
NAMED_ENTITY_CODES: dict[str, RedactionCode] = {
    "Person": "PERSON",
    "Location": "LOCATION",
    "Organization": "GROUP",
}
#: Kinds that are not personal data on their own.
IMPERSONAL_KINDS = ("Link", "Location", "Organization", "DateTime", "Uuid")


@dataclass(frozen=True, kw_only=True)
class _AddressDetector(Detector):
    def find_spans(self, scan: ScanInput) -> pl.DataFrame:
        buffer = (
            scan.buffer.map_codes(ascii_folding.replace_path_separators)
            if scan.has_paths
            else scan.buffer
        )
        return addresses.find_addresses(buffer).with_columns(score=0.6)


@cache
def get_detectors() -> tuple[Detector, ...]:
    """Return all detectors. For equal spans and scores, the earlier one takes precedence."""
    return (
        *presidio.build_detectors(),
        *contact.build_detectors(),
        *dates_and_ids.build_detectors(),
        *salary.build_detectors(),
        health.CONDITION_DETECTOR,
        _AddressDetector(kind="StreetAddress", code="ADDRESS"),
    )


def get_redaction_codes() -> dict[str, RedactionCode | None]:
    """Map each kind to its redaction code."""
    return {detector.kind: detector.code for detector in get_detectors()} | NAMED_ENTITY_CODES


def list_countries() -> list[str]:
    return sorted({detector.country for detector in get_detectors() if detector.country})


def get_default_kinds(selected_countries: Iterable[str]) -> list[str]:
    """Return the kinds that are enabled by default for `selected_countries`."""
    enabled_countries = {None, *selected_countries}
    return [
        detector.kind
        for detector in get_detectors()
        if detector.country in enabled_countries and not detector.is_opt_in
    ]


def normalize_kind(name: str) -> str:
    """Normalize `name`, so that `PHONE_NUMBER`, `phone number` and `PhoneNumber` are equal."""
    return "".join(filter(str.isalnum, name.lower()))


def resolve_kind(name: str, option: str, extra_kinds: Iterable[str] = ()) -> str:
    """Return the canonical spelling of the kind `name`, or raise `Refused` for `option`."""
    known_kinds = [*get_redaction_codes(), *extra_kinds]
    for kind in known_kinds:
        if normalize_kind(kind) == normalize_kind(name):
            return kind
    raise Refused(f'{option}: unknown kind "{name}"; {suggest_alternative(name, known_kinds)}')
