"""Writes content files with sidecars, in directories or zips that an importer loads."""

import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import cached_property

import polars as pl
from pydantic import model_validator

from reshelve.connector import Layout, PathLimit, Sidecars
from reshelve.errors import Refused
from reshelve.runtime.context import Context
from reshelve.runtime.permissions import ACL, INHERITED_ACL
from reshelve.schema import (
    IS_DIRECTORY_VERSION,
    IS_METADATA_ONLY,
    IS_VERSION,
    LABEL,
    NO_CONTENT,
    NTH,
    SERIES,
)
from reshelve.storage import Storage
from reshelve.table import text_columns
from reshelve.table.table import get_referenced_columns
from reshelve_connectors.bfs import sidecar_writer, tree, validation
from reshelve_connectors.bfs.model import Model, load_model
from reshelve_connectors.bfs.options import BfsOptions
from reshelve_connectors.bfs.profiles import (
    PROFILES,
    PROPERTIES_SUFFIX,
    XML_SUFFIX,
)
from reshelve_connectors.bfs.properties import SidecarEntries

_MAX_LISTED_KEYS = 5
_SIDECAR_OPTIONS = {
    *("profile", "format", "separator", "include_unmapped", "include_aspects_without_fields"),
    *("aspect_remove", "date_format", "datetime_format"),
}


class BfsOutput(BfsOptions):
    """Files and directories, each with a sidecar, for Alfresco's bulk importer and others."""

    @model_validator(mode="after")
    def _validate_profile_options(self) -> BfsOutput:
        profile = PROFILES[self.profile]
        if self.zip and not self.batch_size:
            raise ValueError("zip requires batch_size; set batch_size, such as 1000")
        if self.zip and isinstance(self.path, str):
            raise ValueError("zip requires a local directory; remove zip, or mount the share")
        if self.format != "xml" and profile.is_alfresco:
            raise ValueError(
                f'{profile.display_name} reads only XML sidecars; add profile = "3sixty"'
            )
        if self.separator not in (None, ",") and profile.separator is None:
            raise ValueError(
                f'{profile.display_name} always splits at commas; add profile = "pmonks", or '
                "another"
            )
        if self.model and not profile.is_alfresco:
            raise ValueError('model requires the profile "alfresco" or "pmonks"')
        return self

    @cached_property
    def content_model(self) -> Model:
        return load_model(self.model)

    @cached_property
    def layout(self) -> Layout:
        profile = PROFILES[self.profile]
        suffix = XML_SUFFIX if self.format == "xml" else PROPERTIES_SUFFIX
        path_limit = None
        if max_length := profile.max_path_length:
            prefix = self.destination.strip("/\\")
            reserved_length = (
                len(prefix.encode("utf-16-le")) // 2
                + bool(prefix)
                + len(suffix) * profile.stores_sidecars
            )
            subject = "the sidecar" if profile.stores_sidecars else "the target"
            reason = (
                f"{subject} path is longer than the {max_length} characters "
                f"that {profile.display_name} allows"
            )
            path_limit = PathLimit(
                max_length - reserved_length, reason, "shorten the file name or the directory names"
            )
        name_rules = profile.build_title_rule(), profile.build_file_name_rule(suffix)
        return Layout(
            *name_rules, suffix, profile.max_directory_items, path_limit, self.batch_size, self.zip
        )

    def storage(self) -> Storage:
        if not self.zip:
            return super().storage()
        from reshelve.storage.zip import ZipStorage

        return ZipStorage(rf"{re.escape(self._location)}{tree.BATCH_PATTERN}\.zip")

    def inspect(self, context: Context) -> pl.DataFrame:
        from reshelve_connectors.bfs.check import find_problems

        return find_problems(self, self.content_model, context)

    def version_suffix(self) -> pl.Expr:
        """Return each version's suffix: its label, or its ordinal if any label is invalid."""
        profile, label = PROFILES[self.profile], pl.col(LABEL)
        has_suffix = label.is_not_null() & (IS_VERSION | profile.accepts_metadata_only)
        is_duplicate = pl.struct(SERIES, *tree.build_label_sort_keys()).is_duplicated()
        has_invalid_label = (
            label.is_not_null()
            & (is_duplicate | ~label.str.contains(f"^{profile.version_label_pattern}$"))
        ).any()
        output_label = (
            pl.when(has_invalid_label.over(SERIES))
            .then(pl.col(NTH).cast(pl.String))
            .otherwise(label)
        )
        return pl.when(has_suffix).then(".v" + output_label)

    def sidecars(
        self, schema: pl.Schema, mapped: Mapping[str, str], carried: Collection[str]
    ) -> Sidecars:
        profile, model = PROFILES[self.profile], self.content_model
        if NO_CONTENT in schema and not profile.accepts_metadata_only:
            raise Refused(
                f"remove_content: {profile.display_name} does not support metadata-only items; "
                "remove the stage, or choose another profile"
            )
        mapped_text_columns = set(text_columns.get_text_columns(schema)) & set(mapped.values())
        if NO_CONTENT in schema and not mapped_text_columns:
            raise Refused(
                "remove_content: neither text nor binary would be written; "
                "map the text to a property"
            )
        entries = SidecarEntries(self, model, schema, mapped, carried)
        values = entries.values
        # `cm:name` is validated with the target names, and ACLs are not intended for the importer.
        exempt_keys = {"cm:name", ACL, INHERITED_ACL}
        validator = validation.EntryValidator(
            profile,
            model,
            {key: value for key, value in values.items() if key not in exempt_keys},
            entries.trusted_keys,
        )
        problems = list(validator.iter_problems())
        if IS_DIRECTORY_VERSION in schema:
            problems += validation.iter_structure_problems(
                profile, IS_METADATA_ONLY & ~IS_VERSION, pl.col(IS_DIRECTORY_VERSION)
            )
        errors = [
            *entries.errors,
            *(
                problem.message + "; " + problem.fix
                for problem in problems
                if problem.fails_document
            ),
        ]
        error = pl.concat_str(*errors, pl.lit(None, pl.String), separator="; ", ignore_nulls=True)
        misread_warnings = [
            problem.message
            for problem in problems
            if not problem.fails_document and problem.effect == "misread"
        ]
        render = (
            sidecar_writer.render_xml if self.format == "xml" else sidecar_writer.render_properties
        )
        return Sidecars(
            warnings=[*entries.warnings, *self._collect_warnings(validator)],
            inputs=get_referenced_columns(*values.values()),
            signature=repr((self.model_dump(include=_SIDECAR_OPTIONS), list(values), mapped)),
            fault=pl.when(error != "").then(error),
            has_text=pl.any_horizontal(
                False, *(pl.col(column).is_not_null() for column in mapped_text_columns)
            ),
            ambiguity_warning=pl.coalesce(misread_warnings) if misread_warnings else None,
            render=lambda frame: render(frame, values, entries.trusted_keys),
        )

    def _collect_warnings(self, validator: validation.EntryValidator) -> list[str]:
        profile = validator.profile
        if not profile.is_alfresco:
            return []
        warnings = list(validator.model.iter_missing_model_warnings())
        if unknown_keys := [key for key in validator.entries if validator.find_key_problem(key)]:
            listed_keys = ", ".join(f'"{key}"' for key in unknown_keys[:_MAX_LISTED_KEYS])
            overflow = (
                f" and {len(unknown_keys) - _MAX_LISTED_KEYS:,} more"
                if len(unknown_keys) > _MAX_LISTED_KEYS
                else ""
            )
            warnings.append(
                f"Alfresco has no property {listed_keys}{overflow}, and will drop such keys; "
                "map them to properties of its model, which have a prefix such as cm:"
            )
        for option, pattern in (
            ("date_format", self.date_format),
            ("datetime_format", self.datetime_format),
        ):
            if pattern is not None:
                from reshelve.java.dates.pattern import DatePattern

                sample = DatePattern(pattern).format(pl.lit(datetime(2020, 12, 31, 18, tzinfo=UTC)))
                if not pl.select(validation.is_iso_date(sample)).item():
                    warnings.append(
                        f"{option} is not ISO 8601, so Alfresco accepts the values only as text"
                    )
        return warnings
