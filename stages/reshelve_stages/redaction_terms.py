"""The stage that lists the terms to redact from each document."""

import os
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, get_args

import polars as pl
from pydantic import BeforeValidator, model_validator

from reshelve.errors import Refused, suggest_alternative
from reshelve.options.base import NonEmptyStr, StringList, resolve_option_path
from reshelve.pii import registry
from reshelve.pii import terms as pii_terms
from reshelve.pii.detector import RedactionCode
from reshelve.pii.scan_task import FindingAggregator
from reshelve.redaction.terms import to_skeleton
from reshelve.schema import LISTS_MEMBERS
from reshelve.stage import ROW, Context
from reshelve.table import Table, fields, text_columns
from reshelve_stages.pii_base import (
    UNCHECKED_REASON,
    PiiDetectionStage,
    get_timeout_reason,
    read_option_lines,
)

REASON = "redactionReason"
_MAX_CUSTOM_TERMS = 10_000


def _resolve_terms_path(value: object) -> object:
    return resolve_option_path(Path(value)) if isinstance(value, str | os.PathLike) else value


class RedactionTerms(PiiDetectionStage):
    """Adds the redaction JSON. A document not read in full gets redactionReason instead."""

    #: The field that stores the JSON.
    field: NonEmptyStr = "redaction"
    #: The codes to detect. PERSON, GROUP and LOCATION require `model`.
    codes: StringList = list(get_args(RedactionCode))
    #: Terms for every document: a list, or a text file with one on each line.
    terms: Annotated[list[NonEmptyStr] | Path, BeforeValidator(_resolve_terms_path)] = []

    @model_validator(mode="after")
    def _validate_options(self) -> RedactionTerms:
        if not self.scanner.all_kinds and not self._custom_terms:
            raise ValueError("every term list would be empty; set codes, terms or patterns")
        return self

    def _get_kinds(self) -> list[str]:
        selected_codes, code_by_kind = (
            [code.upper() for code in self.codes],
            registry.get_redaction_codes(),
        )
        if unknown_codes := [
            code for code in selected_codes if code not in get_args(RedactionCode)
        ]:
            raise Refused(
                f'codes: unknown code "{unknown_codes[0]}"; '
                f"{suggest_alternative(unknown_codes[0], get_args(RedactionCode))}"
            )
        return [
            kind
            for kind in (*self._get_default_kinds(), *registry.NAMED_ENTITY_CODES)
            if code_by_kind[kind] in selected_codes
        ]

    @cached_property
    def _custom_terms(self) -> frozenset[pii_terms.Term]:
        """The validated entries of the `terms` option."""
        entries = (
            read_option_lines(self.terms, "terms") if isinstance(self.terms, Path) else self.terms
        )
        if len(entries) > _MAX_CUSTOM_TERMS or not all(map(str.strip, entries)):
            raise Refused(f"terms: list at most {_MAX_CUSTOM_TERMS:,} terms, none of them blank")
        if entries and not any(map(to_skeleton, entries)):
            raise Refused("terms: every term is only dots, dashes and spaces; add a word")
        return frozenset((pii_terms.CUSTOM_CODE, term.strip()) for term in entries)

    def decide(self, documents: Table, context: Context) -> Table:
        directories, custom_terms = (
            (context.text_directory, context.spill_directory),
            self._custom_terms,
        )
        results = self._scan_texts(
            documents,
            FindingAggregator(self.scanner, directories),
            text_columns.REFERENCE_SCHEMA,
            context,
        )
        # During validation there is no text directory in which to store the terms.
        shared_list = (
            pii_terms.store_terms(custom_terms, *directories)
            if custom_terms and context.text_directory
            else None
        )
        if shared_list:
            context.add_mask({"terms": shared_list[0]})
        pairs = pl.struct("kind", "value").unique().sort()
        field_terms = (
            frame.group_by(ROW).agg(
                _additional_terms=pairs, _timeout_reason=get_timeout_reason(pl.col("kind"))
            )
            for frame in self._scan_fields(documents, context, include_values=True)
        )
        results = documents.select([ROW]).join(results, [ROW])
        results = results.join(Table.of(field_terms, context.scratch), [ROW])
        results = results.with_columns(
            pl.coalesce(UNCHECKED_REASON, "_timeout_reason").alias(REASON)
        )

        @lru_cache(maxsize=10_000)
        def merge_terms(
            file: str | None, size: int, extra_terms: tuple[Any, ...]
        ) -> tuple[str, int]:
            if file and not extra_terms and not custom_terms:
                return file, size
            text_terms = pii_terms.load_terms(file) if file else []
            document_list = pii_terms.store_terms(
                {*text_terms, *pii_terms.to_terms(extra_terms)} - custom_terms, *directories
            )
            return (
                pii_terms.join_term_lists(document_list, shared_list)
                if shared_list
                else document_list
            )

        def store_term_lists(frame: pl.DataFrame) -> pl.DataFrame:
            rows = [
                (None, None)
                if unchecked_reason
                else merge_terms(file, size, tuple((*term.values(),) for term in extra_terms or ()))
                for file, size, extra_terms, unchecked_reason in frame.iter_rows()
            ]
            return pl.DataFrame(rows, text_columns.REFERENCE_SCHEMA, orient="row")

        column = fields.validate_new_field(self.field, (REASON, context.text_column), "redaction")
        results = results.update(
            store_term_lists, [*text_columns.REFERENCE_SCHEMA, "_additional_terms", REASON]
        )
        output = results.with_columns(
            text_columns.build_text_column(context.texts_inline).alias(column),
            pl.lit(self._get_scan_targets(documents.schema)[0] or None, pl.Boolean).alias(
                LISTS_MEMBERS
            ),
        )
        return output.select([ROW, "content_hash", column, REASON, LISTS_MEMBERS])
