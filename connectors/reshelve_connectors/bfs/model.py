"""Alfresco content models: their types, aspects, properties and constraints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from reshelve.errors import Refused, format_error

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_MAX_MODEL_BYTES = 16_000_000
_DICTIONARY_URI = "http://www.alfresco.org/model/dictionary/1.0"
_STANDARD_PREFIXES = {_DICTIONARY_URI: "d", "http://www.alfresco.org/model/content/1.0": "cm"}
#: The prefixes of Alfresco's other built-in models. Their names are not checked.
_BUILT_IN_PREFIXES = (
    "app audio blg bpm cd cmm d dc dl download dp exif fm ia imap Iptc4xmpCore Iptc4xmpExt iptcxmp "
    "lnk photoshop plus qshare rn smf st stcp surf sys webdav wf xmpRights"
)
_CONSTRAINT_CLASSES = {
    "ListOfValuesConstraint": "LIST",
    "RegexConstraint": "REGEX",
    "StringLengthConstraint": "LENGTH",
    "NumericRangeConstraint": "MINMAX",
}


@dataclass(frozen=True)
class Constraint:
    #: LIST, REGEX, LENGTH or MINMAX. Any other is Java code, and cannot be checked.
    kind: str
    parameters: dict[str, list[str]]

    def get_parameter(self, name: str, default: str) -> str:
        return next(iter(self.parameters.get(name, ())), default)


@dataclass(frozen=True)
class Property:
    """A property, as one type or aspect declares or overrides it."""

    name: str
    owner: str
    #: The data type without its prefix, such as `int`. None in an override.
    data_type: str | None
    multiple: bool = False
    mandatory: bool = False
    #: If true, Alfresco rejects an item without the property; else it marks it incomplete.
    enforced: bool = False
    has_default: bool = False
    constraints: Sequence[Constraint] = ()


@dataclass(frozen=True)
class ModelClass:
    kind: Literal["type", "aspect"]
    parent: str | None
    mandatory_aspects: Sequence[str] = ()


@dataclass
class Model:
    classes: dict[str, ModelClass] = field(default_factory=dict)
    properties: dict[str, Property] = field(default_factory=dict)
    overrides: list[Property] = field(default_factory=list)
    #: The prefixes whose names are all known, and those whose model is not loaded.
    defined_prefixes: set[str] = field(default_factory=lambda: {"cm"})
    unchecked_prefixes: set[str] = field(default_factory=lambda: set(_BUILT_IN_PREFIXES.split()))
    #: The user provided the repository's models, so any other prefix is invalid.
    is_complete: bool = False

    def iter_missing_model_warnings(self) -> Iterator[str]:
        if missing_prefixes := sorted(
            self.unchecked_prefixes - self.defined_prefixes - set(_BUILT_IN_PREFIXES.split())
        ):
            yield f"the prefix {', '.join(missing_prefixes)} is not checked: no model defines it"

    def get_ancestors(self, name: str) -> list[str]:
        """Return class `name` followed by its known ancestors."""
        lineage = [name]
        while (
            (model_class := self.classes.get(lineage[-1]))
            and model_class.parent
            and model_class.parent not in lineage
        ):
            lineage.append(model_class.parent)
        return lineage

    def get_implied_classes(self, name: str) -> set[str]:
        """Return class `name`, its ancestors and their mandatory aspects, transitively."""
        implied_classes: set[str] = set()
        pending_classes = [name]
        while pending_classes:
            for class_name in set(self.get_ancestors(pending_classes.pop())) - implied_classes:
                implied_classes.add(class_name)
                pending_classes += (
                    self.classes[class_name].mandatory_aspects if class_name in self.classes else ()
                )
        return implied_classes


def load_model(paths: Sequence[Path]) -> Model:
    """Return Alfresco's standard content model, extended with the model files at `paths`."""
    model = _load_standard_model()
    model.is_complete = bool(paths)
    readers = {}
    for path in paths:
        try:
            readers[path] = _ModelReader(_parse_model_file(path))
        except Refused as error:
            raise error.with_origin(f"model {path}") from None
    named_constraints = {
        name: constraint
        for reader in readers.values()
        for name, constraint in reader.iter_named_constraints()
    }
    for path, reader in readers.items():
        try:
            reader.add_to_model(model, named_constraints)
        except Refused as error:
            raise error.with_origin(f"model {path}") from None
    return model


def _load_standard_model() -> Model:
    model = Model()
    for line in (files(__package__) / "content_model.txt").read_text("utf-8").splitlines():
        if line and not line.startswith("#"):
            class_kind, name, parent, *properties = line.split()
            parent_name = None if parent == "-" else parent if ":" in parent else f"cm:{parent}"
            model.classes[f"cm:{name}"] = ModelClass(
                "type" if class_kind == "type" else "aspect", parent_name
            )
            for entry in properties:
                key, _, type_spec = f"cm:{entry}".partition("=")
                data_type = type_spec.removesuffix("[]") or "text"
                model.properties[key] = Property(
                    key, f"cm:{name}", data_type, type_spec.endswith("[]")
                )
    return model


def _parse_model_file(path: Path) -> Element:
    from lxml import etree

    try:
        if path.stat().st_size > _MAX_MODEL_BYTES:
            raise Refused(
                f"the file exceeds the limit of {_MAX_MODEL_BYTES // 10**6} MB; check the path"
            )
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
        root = etree.fromstring(path.read_bytes(), parser)
    except OSError as error:
        raise Refused(f"cannot read the file: {format_error(error)}; check the path") from None
    except etree.XMLSyntaxError as error:
        raise Refused(f"the file is not well-formed XML: {error.msg}") from None
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():  # type: ignore[union-attr]
        raise Refused("entity declarations are not supported; inline the entity values")
    if etree.QName(root).localname != "model":
        raise Refused("the file is not a content model; the root element must be <model>")
    return root


def _get_child_text(element: Element, child: str) -> str:
    return (element.findtext("{*}" + child) or "").strip()


class _ModelReader:
    def __init__(self, root: Element) -> None:
        self._root = root
        # A model may import Alfresco's standard namespaces under other prefixes.
        self._prefix_map = {
            element.get("prefix", ""): _STANDARD_PREFIXES.get(
                element.get("uri", ""), element.get("prefix", "")
            )
            for element in root.iterfind("{*}imports/{*}import")
        }

    def _normalize_name(self, qualified_name: str | None) -> str:
        prefix, colon, local_name = (qualified_name or "").strip().partition(":")
        return self._prefix_map.get(prefix, prefix) + colon + local_name

    def iter_named_constraints(self) -> Iterator[tuple[str, Constraint]]:
        for element in self._root.iter("{*}constraint"):
            if element.get("name") and not element.get("ref"):
                yield self._normalize_name(element.get("name")), _parse_constraint(element)

    def add_to_model(self, model: Model, named_constraints: dict[str, Constraint]) -> None:
        root = self._root
        model.defined_prefixes |= {
            namespace.get("prefix", "") for namespace in root.iterfind("{*}namespaces/{*}namespace")
        }
        model.unchecked_prefixes |= set(self._prefix_map.values())
        class_kind: Literal["type", "aspect"]
        for class_kind in ("type", "aspect"):
            for element in root.iterfind(f"{{*}}{class_kind}s/{{*}}{class_kind}"):
                name = self._normalize_name(element.get("name"))
                aspects = element.iterfind("{*}mandatory-aspects/{*}aspect")
                parent = self._normalize_name(_get_child_text(element, "parent")) or None
                model.classes[name] = ModelClass(
                    class_kind, parent, [self._normalize_name(aspect.text) for aspect in aspects]
                )
                for child in element.iterfind("{*}properties/{*}property"):
                    definition = self._parse_property(child, name, named_constraints)
                    model.properties[definition.name] = definition
                overrides = element.iterfind("{*}overrides/{*}property")
                model.overrides += (
                    self._parse_property(child, name, named_constraints) for child in overrides
                )

    def _parse_property(
        self, element: Element, owner: str, named_constraints: dict[str, Constraint]
    ) -> Property:
        mandatory_element = element.find("{*}mandatory")
        constraints = []
        for child in element.iterfind("{*}constraints/{*}constraint"):
            if (reference := child.get("ref")) is None:
                constraints.append(_parse_constraint(child))
            else:
                constraints.append(
                    named_constraints.get(
                        self._normalize_name(reference), Constraint(reference, {})
                    )
                )
        name = self._normalize_name(element.get("name"))
        for constraint in constraints:
            _validate_constraint(constraint, name)
        return Property(
            name,
            owner,
            self._normalize_name(_get_child_text(element, "type")).removeprefix("d:") or None,
            multiple=_get_child_text(element, "multiple") == "true",
            mandatory=_get_child_text(element, "mandatory") == "true",
            enforced=mandatory_element is not None and mandatory_element.get("enforced") == "true",
            has_default=bool(_get_child_text(element, "default")),
            constraints=constraints,
        )


def _parse_constraint(element: Element) -> Constraint:
    constraint_type = element.get("type", "")
    parameters = {
        parameter.get("name", ""): [value.text or "" for value in parameter.iter("{*}value")]
        for parameter in element.iterfind("{*}parameter")
    }
    return Constraint(
        _CONSTRAINT_CLASSES.get(constraint_type.rpartition(".")[2], constraint_type), parameters
    )


def _validate_constraint(constraint: Constraint, name: str) -> None:
    """Raise `Refused` if `constraint` of property `name` has an invalid regex or bound."""
    from reshelve.java.regex.pattern import Pattern

    try:
        if constraint.kind == "REGEX":
            Pattern(constraint.get_parameter("expression", ""))
        for bound in ("minLength", "maxLength", "minValue", "maxValue"):
            float(constraint.get_parameter(bound, "0"))
    except (Refused, ValueError) as error:
        raise Refused(f"invalid constraint on {name}: {error}") from None
