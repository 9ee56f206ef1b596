"""Stages that read the text of documents."""

from dataclasses import replace
from itertools import product
from typing import Annotated, ClassVar, Literal

import polars as pl
from pydantic import Field, model_validator

from reshelve import content
from reshelve.errors import Refused
from reshelve.options.base import NonEmptyStr, Size, StringList
from reshelve.runtime.context import ERROR, READ_COLUMNS
from reshelve.schema import (
    FILE,
    NO_CONTENT,
    TIME,
    get_message,
)
from reshelve.stage import ROW, Context, Reader, WholeSetStage
from reshelve.stage_support.parser_options import (
    PARSE_COST,
    Language,
    ParsingStage,
    build_cache_key,
    is_set,
)
from reshelve.table import Table, fields, text_columns
from reshelve.table.table import get_referenced_columns
from reshelve.tasks import extract_text

STATUS, REASON = "textStatus", "textReason"
NEEDS_OCR, AFTER_OCR = "hasUnreadPictures", "_after_ocr"
_METADATA_SCHEMA = {
    **dict.fromkeys(("detectedType", "docTitle", "docAuthor"), pl.String()),
    **dict.fromkeys(("docCreated", "docModified"), TIME),
    "pageCount": pl.Int64(),
    "mailFrom": pl.String(),
    "mailTo": pl.List(pl.String),
    "mailSubject": pl.String(),
}
_RESULT_SCHEMA = {
    **text_columns.REFERENCE_SCHEMA,
    STATUS: pl.String(),
    REASON: pl.String(),
    NEEDS_OCR: pl.Boolean(),
    **_METADATA_SCHEMA,
}
OCR_TIMEOUT_SECONDS = 1800
_CHILD_COUNT = "DRECHILDCOUNT"
_NO_FILTER, _META_ONLY = "AUTN_NO_FILTER", "AUTN_FILTER_META_ONLY"


def has_subfile_rows(schema: pl.Schema) -> pl.Expr:
    """Return whether a container's sub-files have their own rows.

    Rules apply to those rows separately, so the container's text must exclude their text.
    """
    has_count_column = schema.get(_CHILD_COUNT) == pl.Int64
    return (pl.col(_CHILD_COUNT) > 0).fill_null(False) if has_count_column else pl.lit(False)


def _get_ocr_version() -> str:
    from reshelve.content.extraction import get_ocr_version

    return get_ocr_version()


class _TextExtractionStage(ParsingStage, WholeSetStage):
    #: The field that stores the text. By default `content`; for `ocr`, the current text field.
    field: NonEmptyStr | None = None
    #: A larger document is `too_large`, and is not read. With 0, there is no limit.
    max_bytes: Size = 0
    #: Read only documents with these extensions. By default, all.
    extensions: StringList = []
    #: Fail a document whose textStatus is `failed`.
    fail_on_error: bool = True
    #: Deliver no binary for a document whose text was read in full.
    remove_content: bool = False
    #: Copy each document to a temporary file for its parser. Else only large ones are.
    stage_on_disk: bool = False

    def _resolve_output_column(self) -> str:
        return fields.validate_new_field(self.field or "content", _RESULT_SCHEMA, "content")

    def _build_skip_status(self, schema: pl.Schema) -> tuple[pl.Expr, pl.Expr]:
        """Return the status and the reason of documents that are not extracted; null for others."""
        suffixes = ["." + extension.lower().lstrip("*.") for extension in self.extensions]
        suffix_matches = (
            pl.col("name").str.to_lowercase().str.ends_with(suffix) for suffix in suffixes
        )
        cases = [
            (is_set(_NO_FILTER, schema), "unsupported", f"{_NO_FILTER} is set"),
            (
                ~pl.any_horizontal(not suffixes, *suffix_matches),
                "unsupported",
                "the extension is not listed in extensions",
            ),
            (pl.col(FILE).is_null(), "empty", "the document has no content"),
            (
                (pl.col("size") > self.max_bytes) & (self.max_bytes > 0),
                "too_large",
                "the size exceeds max_bytes",
            ),
        ]
        status, reason = (
            pl.coalesce(pl.when(case[0]).then(pl.lit(case[index])) for case in cases)
            for index in (1, 2)
        )
        return status, reason

    def needs(self, schema: pl.Schema) -> list[str]:
        control_columns = get_referenced_columns(
            *self._build_skip_status(schema), is_set(_META_ONLY, schema)
        )
        if AFTER_OCR in schema and not isinstance(self, Ocr):
            raise Refused("extract_text would overwrite the OCR text; move ocr after extract_text")
        optional_columns = (_CHILD_COUNT, STATUS, NEEDS_OCR, *text_columns.get_text_columns(schema))
        return [
            *READ_COLUMNS,
            "content_hash",
            *control_columns,
            *(name for name in optional_columns if name in schema),
        ]

    def _extract_texts(
        self, documents: Table, extraction_options: content.ExtractionOptions, context: Context
    ) -> Table:
        """Return `ROW`, `content_hash`, `ERROR` and `_RESULT_SCHEMA` for each of `documents`."""
        status, reason = self._build_skip_status(documents.schema)
        flagged_documents = documents.with_columns(
            _status=status,
            _reason=reason,
            _meta=is_set(_META_ONLY, documents.schema),
            _split=has_subfile_rows(documents.schema),
        )
        results = Table.of([pl.Schema({ROW: pl.UInt32()}).to_frame()], context.scratch)
        for keeps_text, is_expanded in product((True, False), repeat=2):
            extraction_options = replace(extraction_options, member_text=not is_expanded)
            text_directory = context.text_directory if keeps_text else None
            task = extract_text.ExtractText(
                extraction_options,
                self.build_resource_limits(context),
                text_directory,
                self.stage_on_disk,
            )
            reader = Reader(
                build_cache_key(
                    f"text {keeps_text} {extraction_options.ocr and _get_ocr_version()}",
                    extraction_options,
                ),
                _RESULT_SCHEMA,
                task,
                relative_cost=PARSE_COST,
            )
            selected_documents = flagged_documents.filter(
                pl.col("_status").is_null()
                & (pl.col("_meta") != keeps_text)
                & (pl.col("_split") == is_expanded)
            )
            label = "read text" if extraction_options.ocr is None else "OCR"
            results = results.append(
                context.read_distinct_contents(selected_documents, reader, label)
            )
        when_failed, when_metadata_only = pl.when(pl.col(ERROR).is_not_null()), pl.when("_meta")
        return (
            flagged_documents.select([ROW, "_status", "_reason", "_meta", "_split"])
            .join(results, [ROW])
            .with_columns(
                pl.coalesce(
                    "_status",
                    when_failed.then(pl.lit("failed")),
                    when_metadata_only.then(pl.lit("unsupported")),
                    STATUS,
                ).alias(STATUS),
                pl.coalesce(
                    "_reason",
                    get_message(pl.col(ERROR)),
                    when_metadata_only.then(pl.lit(f"{_META_ONLY} is set")),
                    REASON,
                ).alias(REASON),
                (pl.col(NEEDS_OCR) & ~pl.col("_meta")).alias(NEEDS_OCR),
            )
        )

    def _build_output(self, results: Table, column: str, context: Context) -> Table:
        """Select the stage's output columns from `results`, with the text in `column`."""
        context.text_column, value = column, text_columns.build_text_column(context.texts_inline)
        is_complete = (pl.col(STATUS) == "complete") & ~pl.col(NEEDS_OCR) & ~pl.col("_split")
        output = results.with_columns(value.alias(column), is_complete.alias(NO_CONTENT))
        optional_columns = ([ERROR] if self.fail_on_error else []) + (
            [NO_CONTENT] if self.remove_content else []
        )
        return output.select(
            [
                ROW,
                "content_hash",
                column,
                STATUS,
                REASON,
                NEEDS_OCR,
                *_METADATA_SCHEMA,
                *optional_columns,
            ]
        )


class ExtractText(_TextExtractionStage):
    """Adds the text, textStatus, textReason, detectedType and the document's own metadata."""

    #: Fast readers and then Tika; the embedded Tika for everything; or the server at `url`.
    engine: Literal["auto", "tika", "server"] = "auto"
    #: A Tika server, such as `http://localhost:9998`. Each document is sent to it.
    url: Annotated[str, Field(pattern=r"^https?://[^\s@]+$")] | None = None

    @model_validator(mode="after")
    def _validate_server_url(self) -> ExtractText:
        if (self.engine == "server") != (self.url is not None):
            raise ValueError('engine = "server" and url require each other; set both or neither')
        return self

    def decide(self, documents: Table, context: Context) -> Table:
        extraction_options = replace(
            self.build_extraction_options(context), engine=self.engine, tika_url=self.url
        )
        results = self._extract_texts(documents, extraction_options, context)
        return self._build_output(results, self._resolve_output_column(), context)


class Ocr(_TextExtractionStage):
    """Reads images and scanned pages with Tesseract, and updates the text fields."""

    #: Tesseract's languages, such as `eng+deu`.
    language: Language = "eng"
    #: The timeout for one document, in seconds. One second is added per megabyte.
    timeout: Annotated[float, Field(gt=0, le=10**6)] = OCR_TIMEOUT_SECONDS

    allows_partial_result: ClassVar[bool] = True

    @model_validator(mode="after")
    def _validate_ocr_available(self) -> Ocr:
        from reshelve.content.extraction import find_ocr_setup_error

        if reason := find_ocr_setup_error(self.language):
            raise ValueError(reason)
        return self

    def decide(self, documents: Table, context: Context) -> Table:
        documents = documents.with_nulls({STATUS: pl.String(), NEEDS_OCR: pl.Boolean()})
        extraction_options = self.build_extraction_options(context)
        text_results = self._extract_texts(
            documents.filter(pl.col(STATUS).is_null()), extraction_options, context
        )
        image_documents = documents.update_from(
            text_results.select([ROW, NEEDS_OCR, "content_hash"]), [ROW]
        )
        is_skipped = self._build_skip_status(documents.schema)[0].is_not_null()
        image_documents = image_documents.filter(pl.col(NEEDS_OCR) & ~is_skipped)
        ocr_results = self._extract_texts(
            image_documents, replace(extraction_options, ocr=self.language), context
        )
        results = text_results.anti_join(ocr_results, [ROW]).append(ocr_results)
        column = (self.field is None and context.text_column) or self._resolve_output_column()
        output = self._build_output(results, column, context)
        return output.with_columns(pl.lit(self.language).alias(AFTER_OCR))
