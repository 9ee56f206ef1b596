"""Shared options and scanning code of the stages that detect personal data."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import polars as pl
from pydantic import Field

from reshelve.errors import Refused, suggest_alternative
from reshelve.options import LocalPath
from reshelve.options.base import Globs, ModelName, StringList
from reshelve.options.text_file import read_lines
from reshelve.pii import registry, scan_task
from reshelve.pii.detectors import names, user_patterns
from reshelve.pii.scanner import BUFFER_CHARACTERS, TIMEOUT_KIND, Scanner
from reshelve.runtime.context import ERROR, READ_COLUMNS, iter_slices_by_key
from reshelve.schema import (
    FAILURE,
    FILE,
    IS_DIRECTORY,
    get_message,
)
from reshelve.stage import ROW, Context, Reader, WholeSetStage
from reshelve.stage_support.parser_options import PARSE_COST, ParsingStage, build_cache_key
from reshelve.table import Table, fields, text_columns
from reshelve_stages import extract_text, subfiles

#: The column for the reason that a document was not fully checked; null if it was.
UNCHECKED_REASON = "_gap"
_HAS_UNREAD_IMAGES = "_pictures"
_BINARY, _ALL_PROPS = "BINARY", "ALL_PROPS"
_UNREAD_IMAGES_REASON = "embedded images were not read"


class PiiDetectionStage(ParsingStage, WholeSetStage):
    #: BINARY is the text. ALL_PROPS is the name, the path and every field. Or name some fields.
    check: Annotated[StringList, Field(min_length=1)] = [_BINARY, _ALL_PROPS]
    #: The countries whose identifiers are detected, by two-letter code, or `all`.
    countries: StringList = ["us", "uk"]
    #: Additional kinds to detect, such as `UkPostcode`.
    also: StringList = []
    #: A .properties file of additional kinds, each with a Java regex.
    patterns: LocalPath | None = None
    #: The minimum score of a finding. A context word adds 0.35 to a pattern's score.
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.4
    #: Values to ignore, such as `*@example.com`. Case and punctuation do not matter.
    allow: Globs = []
    #: A text file with one such value on each line.
    allow_file: LocalPath | None = None
    #: The spaCy model for names: an installed package, or a directory.
    model: ModelName = names.DEFAULT_MODEL
    #: With `ignore`, a document counts as checked even if its embedded images were not read.
    pictures: Literal["unchecked", "ignore"] = "unchecked"

    def _get_kinds(self) -> list[str]:
        """Return the kinds that the subclass's options select."""
        raise NotImplementedError

    def _get_default_kinds(self) -> list[str]:
        """Return the default kinds for `countries`; raise `Refused` for an unknown country."""
        supported_countries = registry.list_countries()
        selected_countries = [country.lower().replace("gb", "uk") for country in self.countries]
        if unknown_countries := [
            country
            for country in selected_countries
            if country not in (*supported_countries, "all")
        ]:
            raise Refused(
                f'countries: unknown country "{unknown_countries[0]}"; '
                f"{suggest_alternative('', supported_countries)}"
            )
        return registry.get_default_kinds(
            supported_countries if "all" in selected_countries else selected_countries
        )

    @cached_property
    def scanner(self) -> Scanner:
        extra_kinds = [registry.resolve_kind(kind, "also") for kind in self.also]
        custom_patterns = user_patterns.read_patterns(self.patterns) if self.patterns else {}
        kind_by_key = {
            registry.normalize_kind(kind): kind for kind in registry.get_redaction_codes()
        }
        scanner = Scanner(
            sorted({*self._get_kinds(), *extra_kinds}),
            self.threshold,
            [*self.allow, *read_option_lines(self.allow_file, "allow_file")],
            [
                (kind_by_key.get(registry.normalize_kind(kind), kind), regex)
                for kind, regex in custom_patterns.items()
            ],
            self.model,
        )
        if scanner.finds_names and (reason := names.get_model_error(self.model)):
            raise Refused(f"name detection requires a model, but {reason}")
        return scanner

    def _get_scan_targets(self, schema: pl.Schema) -> tuple[bool, list[str]]:
        """Return whether `check` includes the document text, and the other columns it selects."""
        keywords = {name.upper() for name in self.check}
        columns = [
            fields.resolve_field(field_name, schema)
            for field_name in self.check
            if field_name.upper() not in (_BINARY, _ALL_PROPS)
        ]
        if _ALL_PROPS in keywords:
            field_columns = (
                field_column
                for field_column in fields.get_field_columns(schema).values()
                if schema[field_column] != text_columns.TEXT
            )
            columns += [
                "name",
                "path",
                *(column for column in field_columns if schema[column] != pl.Boolean),
            ]
        reads_text = _BINARY in keywords or any(
            schema[column] == text_columns.TEXT for column in columns
        )
        return reads_text, [
            field_column
            for field_column in dict.fromkeys(columns)
            if schema[field_column] != text_columns.TEXT
        ]

    def needs(self, schema: pl.Schema) -> list[str]:
        extraction_columns = (
            extract_text.STATUS,
            extract_text.REASON,
            extract_text.NEEDS_OCR,
            extract_text.AFTER_OCR,
            subfiles.CHILD_COUNT,
        )
        available_columns = [
            name
            for name in (*extraction_columns, *text_columns.get_text_columns(schema))
            if name in schema
        ]
        return [
            *READ_COLUMNS,
            "kind",
            "content_hash",
            *available_columns,
            *self._get_scan_targets(schema)[1],
        ]

    def _scan_texts(
        self,
        documents: Table,
        aggregator: scan_task.FindingAggregator,
        result_schema: Mapping[str, pl.DataType],
        context: Context,
    ) -> Table:
        """Scan the text of the `documents` that have content.

        Return `ROW`, `content_hash`, `UNCHECKED_REASON` and the `result_schema` columns of
        `aggregator`.
        """
        context.add_mask(asdict(self.scanner))
        result_schema = {
            UNCHECKED_REASON: pl.String(),
            _HAS_UNREAD_IMAGES: pl.Boolean(),
            **result_schema,
        }
        full_schema = pl.Schema(
            {ROW: pl.UInt32(), "content_hash": pl.String(), **result_schema, ERROR: FAILURE}
        )
        results = Table.of([full_schema.to_frame()], context.scratch)
        if not documents.height or not self._get_scan_targets(documents.schema)[0]:
            return results.drop(ERROR, _HAS_UNREAD_IMAGES)
        cache_key = f"pii {aggregator.directories is None} {self.scanner.compute_cache_key()}"
        relative_cost = PARSE_COST * 4 if self.scanner.finds_names else PARSE_COST // 5
        documents = documents.filter(~IS_DIRECTORY).with_nulls(
            {
                extract_text.STATUS: pl.String(),
                extract_text.AFTER_OCR: pl.String(),
                subfiles.CHILD_COUNT: pl.Int64(),
            }
        )
        if (column := context.text_column or "") in documents.schema and not context.texts_inline:
            # The stored text of an expanded container excludes its sub-files, so it is parsed
            # again.
            has_stored_text = pl.col(column).is_not_null() | (
                pl.col(extract_text.STATUS) == "empty"
            )
            extracted_documents = documents.filter(
                has_stored_text & ~extract_text.has_subfile_rows(documents.schema)
            )
            reader = Reader(
                cache_key,
                result_schema,
                scan_task.read_stored_text,
                relative_cost=relative_cost,
                postprocess=aggregator,
            )
            results = results.append(
                _scan_stored_texts(extracted_documents, column, reader, context)
            )
            documents = documents.anti_join(extracted_documents, [ROW])
        languages = documents.collect([extract_text.AFTER_OCR]).to_series().unique().sort()
        for language in languages:
            extraction_options = replace(self.build_extraction_options(context), ocr=language)
            resource_limits = self.build_resource_limits(context)
            if language:
                resource_limits = replace(
                    resource_limits,
                    timeout_seconds=max(
                        resource_limits.timeout_seconds, extract_text.OCR_TIMEOUT_SECONDS
                    ),
                )
            parse_task = scan_task.TextReader(extraction_options, resource_limits)
            reader = Reader(
                build_cache_key(cache_key, extraction_options),
                result_schema,
                parse_task,
                relative_cost=relative_cost,
                postprocess=aggregator,
            )
            selected_documents = documents.filter(
                pl.col(extract_text.AFTER_OCR).eq_missing(language)
            )
            results = results.append(
                context.read_distinct_contents(selected_documents, reader, "look for PII")
            )
        when_images_unread = pl.when(pl.col(_HAS_UNREAD_IMAGES) & (self.pictures == "unchecked"))
        unchecked_reason = pl.coalesce(
            get_message(pl.col(ERROR)),
            UNCHECKED_REASON,
            when_images_unread.then(pl.lit(_UNREAD_IMAGES_REASON)),
        )
        return results.with_columns(unchecked_reason.alias(UNCHECKED_REASON)).drop(
            ERROR, _HAS_UNREAD_IMAGES
        )

    def _scan_fields(
        self, documents: Table, context: Context, include_values: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Yield, per batch, each finding's `ROW`, `kind` and, with `include_values`, `value`."""
        columns = self._get_scan_targets(documents.schema)[1]
        finding_schema = {"kind": pl.String(), **({"value": pl.String()} if include_values else {})}
        for frame in documents.iter_frames([ROW, *columns]):
            results = [pl.Schema({ROW: pl.UInt32(), **finding_schema}).to_frame()]
            for column in columns:
                texts = frame.select(
                    ROW, text=fields.cast_to_text(pl.col(column), frame.schema[column])
                )
                if texts["text"].dtype != pl.String:
                    texts = texts.explode("text")
                texts = texts.drop_nulls().with_columns(pl.col("text").str.replace_all("\0", " "))
                distinct_texts = texts.select("text").unique()
                is_path = column in ("name", "path")
                label = "" if is_path else f"{column}: "
                size = pl.col("text").str.len_bytes().cast(pl.Int64) + len(label) + 1
                for page in iter_slices_by_key(distinct_texts, size.cum_sum() // BUFFER_CHARACTERS):
                    spans = self.scanner.find_spans(
                        page["text"].to_list(), label, include_values, is_path
                    )
                    spans = spans.select(
                        *finding_schema, text=page["text"].gather(spans["text_index"])
                    )
                    results.append(texts.join(spans, "text").drop("text"))
            yield pl.concat(results)


def get_timeout_reason(kind: pl.Expr) -> pl.Expr:
    """Return the `UNCHECKED_REASON` of a document whose field scan timed out; otherwise null."""
    return pl.when((kind == TIMEOUT_KIND).any()).then(pl.lit(scan_task.PATTERN_TIMEOUT_REASON))


def read_option_lines(path: Path | None, option: str) -> list[str]:
    """Return the lines of `path`, or [] if it is None. Errors are attributed to `option`."""
    try:
        return read_lines(path) if path else []
    except Refused as error:
        raise error.with_origin(f"{option} {path}") from None


def _scan_stored_texts(documents: Table, column: str, reader: Reader, context: Context) -> Table:
    """Scan each distinct text in `column` once, reading its file as content."""
    file, size = (
        text_columns.get_text_file(pl.col(column)),
        text_columns.get_text_size(pl.col(column)),
    )
    stored_texts = documents.with_columns(file.alias(FILE), content_hash=file, size=size)
    results = context.read_distinct_contents(
        stored_texts.filter(file.is_not_null()), reader, "look for PII"
    )
    is_complete = pl.col(extract_text.STATUS).is_in(["complete", "empty"])
    scanned_documents = documents.join(results.drop("content_hash"), [ROW]).with_columns(
        pl.coalesce(
            UNCHECKED_REASON,
            pl.when(~is_complete).then(pl.coalesce(extract_text.REASON, extract_text.STATUS)),
        ).alias(UNCHECKED_REASON),
        pl.col(extract_text.NEEDS_OCR).alias(_HAS_UNREAD_IMAGES),
    )
    return scanned_documents.select([ROW, *reader.gives, ERROR])
