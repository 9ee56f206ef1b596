"""Validates sidecar entries against an importer's rules, for the output and for `check`."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from reshelve.errors import suggest_alternative
from reshelve.paths.unique_names import get_utf16_length
from reshelve.schema import IS_DIRECTORY, IS_VERSION
from reshelve_connectors.bfs import separators
from reshelve_connectors.bfs.model import Constraint, Model, Property
from reshelve_connectors.bfs.profiles import Effect, Profile

_PREFIX_PATTERN = r"[^\W\d][\w.-]*"
_TIME_PATTERN = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9](?::[0-5][0-9])?)?(?:[.,][0-9]+)?"
_ZONE_PATTERN = r"(?:[Zz]|[+-](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)"
_ISO_DATE_PATTERN = (
    rf"^[0-9]{{4}}(?:-[0-9]{{2}}(?:-[0-9]{{2}}(?:[Tt]{_TIME_PATTERN}{_ZONE_PATTERN}?)?)?)?$"
)
_DECIMAL_PATTERN = (
    r"^\s*[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?[fFdD]?|NaN|Infinity)\s*$"
)
_MAX_QUOTED_LENGTH, _MAX_LISTED_VALUES = 60, 8


class Problem(NamedTuple):
    effect: Effect
    #: The problem description for each item; null where it does not apply.
    message: pl.Expr
    fix: str
    #: False for a value that may be intended, which the output writes unchanged.
    fails_document: bool = True


class _ValueCheck(NamedTuple):
    """A check of a single property value."""

    is_invalid: Callable[[pl.Expr], pl.Expr]
    effect: Effect
    description: str
    fix: str
    fails_document: bool = True


def _build_message(condition: pl.Expr, *fragments: str | pl.Expr) -> pl.Expr:
    """Concatenate `fragments` where `condition` holds, with expressions quoted and truncated."""
    parts = (
        pl.lit(fragment)
        if isinstance(fragment, str)
        else '"' + fragment.str.head(_MAX_QUOTED_LENGTH) + '"'
        for fragment in fragments
    )
    return pl.when(condition).then(pl.concat_str(parts))


def _find_first_invalid(items: pl.Expr, is_invalid: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
    return items.list.filter(is_invalid(pl.element())).list.first()


@dataclass
class EntryValidator:
    profile: Profile
    model: Model
    #: The string value of each key in an item's sidecar; null where it has none.
    entries: Mapping[str, pl.Expr]
    #: Keys whose values are known to be valid.
    trusted_keys: Collection[str] = ()

    def iter_problems(self) -> Iterator[Problem]:
        if not self.profile.is_alfresco:
            return
        yield from self._iter_class_problems()
        for key, text in self.entries.items():
            if key in (*self.trusted_keys, *self.profile.special_keys, "cm:name"):
                continue
            if (definition := self.model.properties.get(key)) is not None:
                yield from self._iter_value_problems(definition, text)
            elif problem := self.find_key_problem(key):
                yield problem._replace(message=pl.when(text.is_not_null()).then(problem.message))
        if any(override.name == "cm:name" for override in self.model.overrides):
            yield from self._iter_value_problems(self.model.properties["cm:name"], pl.col("name"))
        yield from self._iter_missing_value_problems()
        if self.profile.separator == "regex" and "separator" in self.entries:
            entry = self.entries["separator"]
            yield Problem(
                "misread",
                _build_message(
                    separators.is_misread_as_regex(entry),
                    "the separator ",
                    entry,
                    " is read as a regex",
                ),
                "escape each metacharacter with a backslash",
            )

    def find_key_problem(self, key: str) -> Problem | None:
        """Return the problem with `key` if no model declares it, regardless of its value."""
        model, (prefix, colon, _) = self.model, key.partition(":")
        if key in model.properties or key in self.profile.special_keys:
            return None
        if colon and (not re.fullmatch(_PREFIX_PATTERN, prefix) or self._is_unknown_prefix(prefix)):
            message = f'the key "{key}" has the unknown prefix "{prefix}"'
            return Problem("stop", pl.lit(message), "correct the prefix, or add its model file")
        if self.profile.keeps_unknown_keys and not model.is_complete:
            return None
        effect: Effect = "misread" if self.profile.keeps_unknown_keys else "drop"
        if key == "separator":
            message = "the separator is ignored, and lists are split at commas"
            return Problem(
                effect, pl.lit(message), "join list values with commas", model.is_complete
            )
        if not colon:
            message = f'the key "{key}" has no prefix such as cm:'
            return Problem(effect, pl.lit(message), "map the key to a property", model.is_complete)
        if prefix in model.defined_prefixes:
            suggestion = suggest_alternative(
                key, (name for name in model.properties if name.startswith(prefix + ":"))
            )
            return Problem(
                effect, pl.lit(f'the model has no property "{key}"'), suggestion, model.is_complete
            )
        return None

    def _is_unknown_prefix(self, prefix: str) -> bool:
        return (
            self.model.is_complete
            and prefix not in self.model.defined_prefixes | self.model.unchecked_prefixes
        )

    @cached_property
    def _separator(self) -> pl.Expr:
        if self.profile.separator is None or "separator" not in self.entries:
            return pl.lit(",")
        return separators.to_literal(self.entries["separator"].fill_null(","))

    def _split_list(self, text: pl.Expr) -> pl.Expr:
        """Split `text` like Java's `String.split`, which drops trailing empty strings."""
        items = text.str.split(self._separator)
        last_nonempty_index = items.list.eval((pl.element() != "").arg_true()).list.last()
        return items.list.head(pl.coalesce(last_nonempty_index + 1, (text == "").cast(pl.UInt32)))

    @cached_property
    def _type(self) -> pl.Expr:
        default_type = (
            pl.when(IS_DIRECTORY).then(pl.lit("cm:folder")).otherwise(pl.lit("cm:content"))
        )
        return pl.coalesce(self.entries.get("type"), default_type)

    @cached_property
    def _aspects(self) -> pl.Expr:
        text = self.entries.get("aspects", pl.lit(None, pl.String))
        return self._split_list(text).list.eval(pl.element().str.strip_chars())

    def _build_unknown_class_predicate(self, class_kind: str) -> Callable[[pl.Expr], pl.Expr]:
        """Return a predicate for names that are not a valid `class_kind` ("type" or "aspect")."""
        model = self.model
        class_names = [
            name for name, model_class in model.classes.items() if model_class.kind == class_kind
        ]

        def is_invalid(name: pl.Expr) -> pl.Expr:
            prefix = name.str.extract(rf"^({_PREFIX_PATTERN}):[^\s:]+$")
            is_allowed_prefix = (
                prefix.is_in(list(model.unchecked_prefixes)) if model.is_complete else pl.lit(True)
            )
            is_unchecked = (
                prefix.is_not_null()
                & ~prefix.is_in(list(model.defined_prefixes))
                & is_allowed_prefix
            )
            return ~name.is_in(class_names) & ~is_unchecked

        return is_invalid

    def _iter_class_problems(self) -> Iterator[Problem]:
        fix = "use a name that the model defines, or remove the entry"
        if "type" in self.entries and "type" not in self.trusted_keys:
            provided_type = self.entries["type"]
            yield Problem(
                "stop",
                _build_message(
                    self._build_unknown_class_predicate("type")(provided_type),
                    provided_type,
                    " is not a type",
                ),
                fix,
            )
            # For a metadata-only item, the type determines whether it is a file or a directory.
            is_file = pl.col("size").is_not_null()
            for ancestor, is_mismatch, item_kind in (
                ("cm:content", IS_DIRECTORY, "directory"),
                ("cm:folder", is_file, "file"),
            ):
                subtypes = [
                    class_name
                    for class_name in self.model.classes
                    if ancestor in self.model.get_ancestors(class_name)
                ]
                message = _build_message(
                    is_mismatch & provided_type.is_in(subtypes),
                    provided_type,
                    f" is not a type for a {item_kind}",
                )
                yield Problem(
                    "stop",
                    message,
                    f"use a subtype of {'cm:content' if item_kind == 'file' else 'cm:folder'}",
                )
        if "aspects" in self.entries:
            invalid_value = _find_first_invalid(
                self._aspects, self._build_unknown_class_predicate("aspect")
            )
            yield Problem(
                "stop",
                _build_message(invalid_value.is_not_null(), invalid_value, " is not an aspect"),
                fix,
            )

    def _has_class(self, name: str) -> pl.Expr:
        """Return whether an item has the type or aspect `name`; a property implies its aspect."""
        model = self.model
        implying_classes = [
            class_name
            for class_name in model.classes
            if name in model.get_implied_classes(class_name)
        ]
        implied_by_properties = (
            text.is_not_null()
            for key, text in self.entries.items()
            if (definition := model.properties.get(key))
            and definition.owner in implying_classes
            and model.classes[definition.owner].kind == "aspect"
        )
        is_in_aspects = (
            self._aspects.list.eval(pl.element().is_in(implying_classes))
            .list.any()
            .fill_null(False)
        )
        return pl.any_horizontal(
            self._type.is_in(implying_classes), is_in_aspects, *implied_by_properties
        )

    def _iter_missing_value_problems(self) -> Iterator[Problem]:
        model = self.model
        for definition in (*model.properties.values(), *model.overrides):
            name, base_definition = (
                definition.name,
                model.properties.get(definition.name, definition),
            )
            if (
                not definition.mandatory
                or definition.has_default
                or base_definition.has_default
                or name == "cm:name"
            ):
                continue
            defaults = (
                self._has_class(override.owner)
                for override in model.overrides
                if override.name == name and override.has_default
            )
            text = self.entries.get(name, pl.lit(None, pl.String))
            is_empty = (text.fill_null("") == "") & ~pl.any_horizontal(False, *defaults)
            # A version inherits the properties of the earlier versions.
            is_missing = is_empty & self._has_class(definition.owner) & ~IS_VERSION
            message = _build_message(
                is_missing, f"{name} is mandatory for {definition.owner}, and has no value"
            )
            yield Problem("stop" if definition.enforced else "misread", message, "set a value")

    def _iter_value_problems(self, definition: Property, text: pl.Expr) -> Iterator[Problem]:
        name, model = definition.name, self.model
        if model.classes[definition.owner].kind == "type" and not name.startswith("cm:"):
            is_known_type = self._type.is_in(list(model.classes))
            is_wrong_type = (
                text.is_not_null()
                & is_known_type
                & ~self._has_class(definition.owner)
                & ~IS_VERSION
            )
            message = _build_message(
                is_wrong_type, f"{name} belongs to {definition.owner}, and the type is ", self._type
            )
            yield Problem("misread", message, f"set the item's type to {definition.owner}")
        checks = [(pl.lit(True), check) for check in self._iter_type_checks(definition)]
        for constraint_source in (
            definition,
            *(override for override in model.overrides if override.name == name),
        ):
            is_applicable = (
                pl.lit(True)
                if constraint_source is definition
                else self._has_class(constraint_source.owner)
            )
            checks += [
                (is_applicable, check)
                for constraint in constraint_source.constraints
                if (check := _build_constraint_check(constraint))
            ]
        for is_applicable, check in checks:
            invalid_value = (
                _find_first_invalid(self._split_list(text), check.is_invalid)
                if definition.multiple
                else pl.when(check.is_invalid(text)).then(text)
            )
            message = _build_message(
                is_applicable & invalid_value.is_not_null(),
                f"{name} is ",
                invalid_value,
                f", {check.description}",
            )
            yield Problem(check.effect, message, check.fix, check.fails_document)

    def _iter_type_checks(self, definition: Property) -> Iterator[_ValueCheck]:
        profile, data_type = self.profile, definition.data_type
        extra_numbers = list(profile.extra_number_literals)
        if definition.multiple:
            yield _ValueCheck(
                lambda value: value != value.str.strip_chars(),
                "misread",
                "and list values are not trimmed",
                "remove the spaces around the separators",
                fails_document=False,
            )
        if data_type in ("int", "long"):
            dtype = pl.Int32 if data_type == "int" else pl.Int64
            yield _ValueCheck(
                lambda value: (
                    ~(
                        value.str.contains(r"^[+-]?[0-9]+$")
                        & value.cast(dtype, strict=False).is_not_null()
                    )
                    & ~value.is_in(extra_numbers)
                ),
                "stop",
                f"which is not an integer in the range of d:{data_type}",
                "use digits only",
            )
        elif data_type in ("float", "double"):
            yield _ValueCheck(
                lambda value: ~value.str.contains(_DECIMAL_PATTERN) & ~value.is_in(extra_numbers),
                "stop",
                "which is not a number",
                "use a decimal point and no thousands separator",
            )
        elif data_type in ("noderef", "category"):
            yield _ValueCheck(
                lambda value: ~value.str.contains(r"^\w+://[^/]+/[^/]+$"),
                "stop",
                "which is not a node reference",
                "use the format workspace://SpacesStore/ID",
            )
        elif data_type == "boolean":
            yield _ValueCheck(
                lambda value: ~value.str.to_lowercase().is_in(["true", "false"]),
                "misread",
                "which is read as false",
                "use true or false",
            )
        elif data_type in ("date", "datetime"):
            fix = "use the format 2020-12-31T18:00:00.000Z"
            yield _ValueCheck(
                lambda value: (
                    ~is_iso_date(value)
                    & ~value.str.strip_chars().is_in(list(profile.extra_date_literals))
                ),
                "stop",
                "which is not an ISO 8601 date",
                fix,
            )
            yield _ValueCheck(
                lambda value: is_iso_date(value) & value.str.contains(rf"[Tt]{_TIME_PATTERN}$"),
                "misread",
                "which is read in the server's time zone",
                fix,
                fails_document=False,
            )


def is_iso_date(text: pl.Expr) -> pl.Expr:
    day = (text + "-01-01").str.head(10).str.to_date("%Y-%m-%d", strict=False, cache=False)
    return text.str.contains(_ISO_DATE_PATTERN) & day.is_not_null()


def _build_constraint_check(constraint: Constraint) -> _ValueCheck | None:
    """Return the check for `constraint`, if supported. The importer skips an item that fails it."""
    get_parameter, fix = constraint.get_parameter, "change the value, or the constraint"
    if constraint.kind == "LIST":
        # Alfresco Share writes a value's label after a `|`.
        allowed_values = [
            value.partition("|")[0] for value in constraint.parameters.get("allowedValues", [])
        ]
        description = (
            "which is not one of "
            + ", ".join(allowed_values[:_MAX_LISTED_VALUES])
            + (", ..." if len(allowed_values) > _MAX_LISTED_VALUES else "")
        )
        if get_parameter("caseSensitive", "true").strip() == "false":
            uppercase_values = [value.upper() for value in allowed_values]
            return _ValueCheck(
                lambda value: ~value.str.to_uppercase().is_in(uppercase_values),
                "drop",
                description,
                fix,
            )
        return _ValueCheck(lambda value: ~value.is_in(allowed_values), "drop", description, fix)
    if constraint.kind == "REGEX":
        from reshelve.java.regex.pattern import Pattern

        pattern, requires_match = (
            Pattern(get_parameter("expression", "")),
            get_parameter("requiresMatch", "true").strip() == "true",
        )
        description = (
            f"which {'does not match' if requires_match else 'must not match'} {pattern.text}"
        )
        return _ValueCheck(
            lambda value: pattern.matches(value).ne_missing(requires_match),
            "drop",
            description,
            fix,
        )
    if constraint.kind == "LENGTH":
        minimum, maximum = (
            float(get_parameter("minLength", "0")),
            float(get_parameter("maxLength", "inf")),
        )
        description = f"whose length is outside the range {minimum:.0f} to {maximum:.0f}"
        return _ValueCheck(
            lambda value: ~get_utf16_length(value).is_between(minimum, maximum),
            "drop",
            description,
            fix,
        )
    if constraint.kind == "MINMAX":
        minimum, maximum = (
            float(get_parameter("minValue", "-inf")),
            float(get_parameter("maxValue", "inf")),
        )
        description = f"which is outside the range {minimum:.15g} to {maximum:.15g}"
        return _ValueCheck(
            lambda value: (
                ~value.str.strip_chars().cast(pl.Float64, strict=False).is_between(minimum, maximum)
            ),
            "drop",
            description,
            fix,
        )
    return None


def iter_structure_problems(
    profile: Profile, is_metadata_only: pl.Expr, is_directory_version: pl.Expr
) -> Iterator[Problem]:
    """Yield the problems of metadata-only items and of directory versions under `profile`.

    `is_metadata_only` selects the latest versions and unversioned items that have no content.
    """
    if not profile.accepts_metadata_only:
        fix = "add a content file, or use the pmonks importer and profile"
        yield Problem(
            "drop",
            _build_message(
                is_metadata_only, f"{profile.display_name} does not support metadata-only items"
            ),
            fix,
        )
        fix = "remove the version, or use the pmonks importer and profile"
        yield Problem(
            "drop",
            _build_message(
                is_directory_version, f"{profile.display_name} does not support directory versions"
            ),
            fix,
        )
