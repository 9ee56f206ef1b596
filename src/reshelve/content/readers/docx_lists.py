"""List numbering for Word documents in Office Open XML."""

from functools import cached_property

from reshelve.content.readers.list_numbers import ListCounters, ListLevel
from reshelve.content.readers.office_package import Element, Package, get_attribute, parse_integer


def _get_value(parent: Element, path: str) -> str:
    return get_attribute(parent.find("{*}" + path.replace("/", "/{*}")), "val")


def _parse_level(element: Element) -> ListLevel:
    restart = _get_value(element, "lvlRestart")
    return ListLevel(
        parse_integer(_get_value(element, "start")),
        _get_value(element, "numFmt"),
        _get_value(element, "lvlText"),
        element.find("{*}isLgl") is not None,
        parse_integer(restart) if restart else None,
    )


class ListNumbering:
    def __init__(self, package: Package, numbering: str, styles: str | None) -> None:
        self._package, self._numbering, self._styles = package, numbering, styles
        self._counters = ListCounters()
        self._instances: dict[str, tuple[str, dict[int, ListLevel]]] = {}
        self._by_style: dict[str, tuple[str, str]] = {}

    def format_next_number(self, properties: Element) -> str:
        """Return the list number for a paragraph with `properties`; empty if it is not a list
        item.
        """
        numbering_id, depth = (
            _get_value(properties, "numPr/numId"),
            _get_value(properties, "numPr/ilvl"),
        )
        if not numbering_id and (style := _get_value(properties, "pStyle")):
            if style not in self._by_style:
                self._by_style[style] = self._resolve_style_numbering(style)
            numbering_id, depth = self._by_style[style][0], depth or self._by_style[style][1]
        if numbering_id in ("", "0"):
            return ""
        if numbering_id not in self._instances:
            self._instances[numbering_id] = self._load_instance(numbering_id)
        return self._counters.format_next_number(
            *self._instances[numbering_id], parse_integer(depth)
        )

    @cached_property
    def _definitions(self) -> dict[tuple[str, str], Element]:
        root = self._package.parse_part(self._numbering)
        return {
            (tag, get_attribute(element, f"{tag}Id")): element
            for tag in ("num", "abstractNum")
            for element in root.iterchildren(f"{{*}}{tag}")
        }

    @cached_property
    def _style_elements(self) -> dict[str, Element]:
        styles = (
            self._package.parse_part(self._styles).iterchildren("{*}style") if self._styles else ()
        )
        return {get_attribute(style, "styleId"): style for style in styles}

    def _resolve_style_numbering(self, style_id: str) -> tuple[str, str]:
        depth = ""
        for _ in range(16):
            if (style := self._style_elements.get(style_id)) is None:
                break
            depth = depth or _get_value(style, "pPr/numPr/ilvl")
            if numbering_id := _get_value(style, "pPr/numPr/numId"):
                return numbering_id, depth
            style_id = _get_value(style, "basedOn")
        return "", ""

    def _load_instance(self, numbering_id: str) -> tuple[str, dict[int, ListLevel]]:
        if (instance := self._definitions.get(("num", numbering_id))) is None:
            return "", {}
        list_id = _get_value(instance, "abstractNumId")
        levels = {
            parse_integer(get_attribute(element, "ilvl")): _parse_level(element)
            for definition in (self._definitions.get(("abstractNum", list_id)), instance)
            if definition is not None
            for element in definition.iter("{*}lvl")
        }
        for override in instance.iter("{*}startOverride"):
            if (depth := parse_integer(get_attribute(override.getparent(), "ilvl"))) in levels:
                levels[depth] = levels[depth]._replace(
                    start=parse_integer(get_attribute(override, "val"))
                )
                self._counters.restart_level(list_id, depth)
        return list_id, levels
