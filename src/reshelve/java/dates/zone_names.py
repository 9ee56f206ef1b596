"""Java's display names of common time zones, for the pattern letter `z`."""

from typing import NamedTuple

from reshelve.java.dates.time_zones import get_fixed_offset_minutes


class ZoneNames(NamedTuple):
    """The standard-time name, then the daylight-time name, whose offset is one hour greater."""

    offset_minutes: int
    short: tuple[str, ...]
    long: tuple[str, ...]


def _build_names(
    offset_minutes: int, abbreviations: str, region: str, dst_word: str = "Daylight"
) -> ZoneNames:
    long_names = (f"{region} Standard Time", f"{region} {dst_word} Time")
    return ZoneNames(offset_minutes, tuple(abbreviations.split()), long_names)


_UTC = ZoneNames(0, ("UTC",), ("Coordinated Universal Time",))
_ZONES_BY_NAMES = {
    ZoneNames(0, ("GMT", "BST"), ("Greenwich Mean Time", "British Summer Time")): "Europe/London",
    _build_names(0, "WET WEST", "Western European", "Summer"): "Europe/Lisbon",
    _build_names(60, "CET CEST", "Central European", "Summer"): (
        "Europe/Amsterdam Europe/Belgrade Europe/Berlin Europe/Brussels Europe/Budapest "
        "Europe/Copenhagen Europe/Luxembourg Europe/Madrid Europe/Oslo Europe/Paris Europe/Prague "
        "Europe/Rome Europe/Stockholm Europe/Vienna Europe/Warsaw Europe/Zurich"
    ),
    _build_names(120, "EET EEST", "Eastern European", "Summer"): (
        "Europe/Athens Europe/Bucharest Europe/Helsinki Europe/Sofia"
    ),
    _build_names(-300, "EST EDT", "Eastern"): "America/New_York America/Toronto US/Eastern",
    _build_names(-360, "CST CDT", "Central"): "America/Chicago America/Winnipeg US/Central",
    _build_names(-420, "MST MDT", "Mountain"): (
        "America/Denver America/Edmonton America/Phoenix US/Mountain"
    ),
    _build_names(-480, "PST PDT", "Pacific"): "America/Los_Angeles America/Vancouver US/Pacific",
    _build_names(540, "JST JDT", "Japan"): "Asia/Tokyo",
    _build_names(600, "AEST AEDT", "Australian Eastern"): (
        "Australia/Brisbane Australia/Melbourne Australia/Sydney"
    ),
    _build_names(720, "NZST NZDT", "New Zealand"): "Pacific/Auckland",
}
NAMES_BY_ZONE = {zone: names for names, zones in _ZONES_BY_NAMES.items() for zone in zones.split()}
#: Unlisted zones also use these abbreviations, and Java tries the configured zone first.
_AMBIGUOUS_ABBREVIATIONS = ("BST", "CDT", "CST", "PDT", "PST")


def get_zone_names(zone: str) -> ZoneNames | None:
    if offset_minutes := get_fixed_offset_minutes(zone):
        return ZoneNames(offset_minutes, (f"GMT{zone}",), (f"GMT{zone}",))
    return _UTC if zone == "UTC" else NAMES_BY_ZONE.get(zone)


def get_offsets_by_name(zone: str) -> dict[str, int]:
    """Map each uppercase zone name that is unambiguous in `zone` to its UTC offset in minutes."""
    offsets_by_name = {
        name.upper(): names.offset_minutes + 60 * is_dst
        for names in (_UTC, *_ZONES_BY_NAMES)
        for name_variants in (names.short, names.long)
        for is_dst, name in enumerate(name_variants)
    }
    ambiguous_names = (
        _AMBIGUOUS_ABBREVIATIONS
        if get_zone_names(zone) is None
        else ()
        if zone == "Europe/London"
        else ("BST",)
    )
    return {
        name: offset_minutes
        for name, offset_minutes in offsets_by_name.items()
        if name not in (*ambiguous_names, "JDT")
    }
