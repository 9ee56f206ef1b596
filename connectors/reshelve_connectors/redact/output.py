"""A BFS output that redacts each document's terms from its content, name and sidecar."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Annotated, ClassVar, Literal, cast

import polars as pl
from pydantic import Field

from reshelve import content, redaction
from reshelve.errors import ErrorCode, Failure, Refused
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.options.base import NonEmptyStr, Size
from reshelve.runtime.context import CONTENT_HASH, ERROR, READ_COLUMNS, Context, Reader
from reshelve.schema import (
    COPY_FILE,
    COPY_HASH,
    EMPTY,
    FAILURE,
    FILE,
    IS_UNDECIDED,
    LISTS_MEMBERS,
    PENDING_CALL_STAGE,
    ROW,
    build_failure,
    is_document,
    set_failure,
)
from reshelve.stage_support.parser_options import PARSE_COST, Language, build_cache_key
from reshelve.storage import Storage
from reshelve.table import Table, fields, text_columns
from reshelve.tasks.redact_content import COPY_SEPARATOR, RedactedCopyStorage, Redactor
from reshelve_connectors.bfs.output import BfsOutput
from reshelve_connectors.redact import metadata, term_propagation
from reshelve_connectors.redact.term_propagation import (
    HAS_MEMBER_WITHOUT_LIST,
    HAS_OWN_TERMS,
    HAS_TERMS,
    TERM_LIST,
    TERM_LIST_ERROR,
)

COUNTS, NOTES = "redactionCounts", "redactionNotes"
_READER_SCHEMA = dict.fromkeys(("_held", "_before", COPY_HASH, COUNTS, NOTES), pl.String())
_LIBRARIES = ("lxml", "pdfminer.six", "pikepdf", "pillow", "pypdfium2")
#: These columns contain values from a fixed vocabulary or from the file system.
_EXEMPT_COLUMNS = {"kind", "size", "created", "modified", "mime_type", "object_type"}
_EXEMPT_COLUMNS |= {"name", "path", "type", "aspects", "separator", COUNTS, NOTES}


class RedactOutput(BfsOutput):
    """As bfs, but each copy is redacted and verified. A copy that cannot be verified fails."""

    #: The field that has the redaction JSON.
    field: NonEmptyStr = "redaction"
    #: Tesseract's languages for scans and pictures, such as `eng+deu`.
    language: Language = "eng"
    #: With `ignore`, a term list is accepted even if the document's pictures were not read.
    pictures: Literal["fail", "ignore"] = "fail"
    #: A larger document fails. Each is redacted in memory.
    max_bytes: Annotated[Size, Field(ge=1)] = 500_000_000
    #: The timeout per document in seconds, plus one second per megabyte.
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 1800
    #: The memory limit for redacting one document. Enforced on Linux only.
    memory: Annotated[Size, Field(ge=200_000_000)] = 4_000_000_000

    alters_content: ClassVar[bool] = True

    @cached_property
    def _ocr_language(self) -> str | None:
        from reshelve.content.extraction import find_ocr_setup_error

        if (reason := find_ocr_setup_error(self.language)) and "language" in self.model_fields_set:
            raise Refused(f"language: {reason}")
        return None if reason else self.language

    def _build_redact_task(self, context: Context) -> Redactor:
        settings = content.ExtractionOptions(ocr=self._ocr_language, spill=context.spill_directory)
        limits = ResourceLimits(self.timeout, self.memory, context.spill_directory)
        return Redactor(settings, limits, cache_copies=not context.dry_run)

    def copies(self, context: Context) -> Storage:
        return cast(Storage, RedactedCopyStorage(context.storage, self._build_redact_task(context)))

    def prepare(self, table: Table, mapped: Mapping[str, str], context: Context) -> Table:
        try:
            column = fields.resolve_field(self.field, table.schema)
        except fields.UnknownFieldError as error:
            hint = "; a redaction_terms or ai_enrich stage can add the field"
            message = f"output: field: {error}".rstrip("?") + hint
            raise Refused(Failure(ErrorCode.UNKNOWN_FIELD, message)) from None
        table = term_propagation.add_own_term_lists(table, column, context)
        unhashed_documents = table.filter(
            pl.col(TERM_LIST).is_not_null() & pl.col("content_hash").is_null()
        )
        hashes = context.read_documents(
            unhashed_documents.select(READ_COLUMNS), CONTENT_HASH, "hash"
        )
        table = term_propagation.propagate_terms(
            table.update_from(hashes.drop(ERROR), [ROW]), context
        )
        table = table.with_columns(
            *set_failure("redact", self._build_precondition_failure(table, column))
        )
        table = self._add_redacted_copies(table, context)
        # An empty directory has no term list to redact its name with, so it is not written.
        table = table.with_columns(pl.lit(False).alias(EMPTY))
        inputs = self.sidecars(table.schema, mapped, context.source_properties).inputs
        redactable_columns = [
            name
            for name in inputs
            if name in table.schema
            and name not in _EXEMPT_COLUMNS
            and table.schema[name] != pl.Boolean
            if not name.startswith("_") or name.startswith(fields.get_original_value_column(""))
        ]
        table = metadata.redact_metadata(
            _clear_term_list_fields(table, column, redactable_columns), redactable_columns, context
        )
        return table.drop(
            TERM_LIST, HAS_OWN_TERMS, HAS_TERMS, HAS_MEMBER_WITHOUT_LIST, TERM_LIST_ERROR
        )

    def _build_precondition_failure(self, table: Table, column: str) -> pl.Expr:
        """Return the failure of each document that cannot be redacted with the list in `column`."""

        def get_optional_column(name: str) -> pl.Expr:
            return pl.col(name) if name in table.schema else pl.lit(None, pl.String)

        is_text_incomplete = ~get_optional_column("textStatus").is_in(["complete", "empty"])
        has_unread_images = get_optional_column(
            fields.get_missing_ocr_flag_column(column)
        ).is_not_null() & (self.pictures == "fail")
        no_list_message = pl.concat_str(
            pl.lit(f'the document has no term list in "{fields.unwrap_field_name(self.field)}"'),
            get_optional_column("redactionReason"),
            separator=": ",
            ignore_nulls=True,
        )
        list_covers_members = get_optional_column(LISTS_MEMBERS).is_not_null()
        incomplete_message = "text extraction is incomplete: " + pl.coalesce(
            get_optional_column("textReason"), pl.lit("")
        )
        missing_ocr_message = pl.lit("the term search did not include images; add an ocr stage")
        member_message = pl.lit("a container member has no term list")
        has_no_list = pl.col(TERM_LIST).is_null()
        is_too_large = pl.col(HAS_TERMS) & (pl.col("size") > self.max_bytes)
        cases = [
            (is_text_incomplete, ErrorCode.TEXT_UNREADABLE, incomplete_message),
            (
                get_optional_column(PENDING_CALL_STAGE).is_not_null(),
                ErrorCode.CALL_NOT_MADE,
                pl.lit(None, pl.String),
            ),
            (
                has_no_list & pl.col(TERM_LIST_ERROR).is_not_null(),
                ErrorCode.INVALID_TERM_LIST,
                pl.col(TERM_LIST_ERROR),
            ),
            (has_no_list, ErrorCode.TERM_LIST_MISSING, no_list_message),
            (has_unread_images, ErrorCode.TEXT_UNREADABLE, missing_ocr_message),
            (
                pl.col(HAS_MEMBER_WITHOUT_LIST) & ~list_covers_members,
                ErrorCode.TERM_LIST_MISSING,
                member_message,
            ),
            (is_too_large, ErrorCode.SIZE_LIMIT, pl.lit("the document size exceeds max_bytes")),
        ]
        reason = pl.lit(None, FAILURE)
        for condition, code, message in reversed(cases):
            reason = pl.when(condition).then(build_failure(code, message)).otherwise(reason)
        return pl.when(is_document(table.schema)).then(reason)

    def _add_redacted_copies(self, table: Table, context: Context) -> Table:
        """Redact the documents that have terms, and add `COPY_FILE` and `COPY_HASH`."""
        from reshelve.content.extraction import get_ocr_version

        redactor = self._build_redact_task(context)
        tool_versions = [redaction.VERSION, get_ocr_version(), *map(version, _LIBRARIES)]
        cache_key = build_cache_key(
            f"redact {tool_versions}", replace(redactor.settings, spill=None)
        )
        reader = Reader(
            cache_key,
            _READER_SCHEMA,
            redactor,
            [TERM_LIST, HAS_OWN_TERMS],
            relative_cost=4 * PARSE_COST,
        )
        pending_documents = table.filter(
            IS_UNDECIDED & pl.col(HAS_TERMS), [*READ_COLUMNS, TERM_LIST, HAS_OWN_TERMS]
        )
        table = table.join(context.read_documents(pending_documents, reader, "redact"), [ROW])
        when_source_changed = pl.when(pl.col("_before") != pl.col("content_hash"))
        changed_message = when_source_changed.then(
            pl.lit("the file changed after it was hashed; run the job with --full")
        )
        when_copy_differs = pl.when(pl.col(COPY_HASH) != pl.col("_before"))
        failure = pl.coalesce(
            ERROR,
            build_failure(ErrorCode.UNREDACTABLE, pl.col("_held")),
            build_failure(ErrorCode.SOURCE_CHANGED, changed_message),
        )
        table = table.with_columns(
            *set_failure("redact", failure),
            when_copy_differs.then(COPY_HASH),
            when_copy_differs.then(
                pl.concat_str(COPY_HASH, TERM_LIST, HAS_OWN_TERMS, FILE, separator=COPY_SEPARATOR)
            ).alias(COPY_FILE),
            pl.coalesce(COUNTS, pl.when(~pl.col(HAS_TERMS)).then(pl.lit("{}"))),
        )
        return table.drop(ERROR, "_held", "_before")


def _clear_term_list_fields(table: Table, column: str, redactable_columns: list[str]) -> Table:
    """Set `column`, and any of `redactable_columns` that equals it, to null.

    JSON can encode a term with escapes, so a term list is removed instead of redacted.
    """
    key = fields.to_comparison_key(pl.col(column), table.schema[column])

    def load_stored_list(name: str) -> pl.Expr:
        """Load the stored list, only in rows where field `name` has the same length."""
        has_same_length = pl.col(name).str.len_bytes() == text_columns.get_text_size(pl.col(column))
        return text_columns.load_text_column(pl.when(has_same_length).then(column))

    def equals_term_list(name: str) -> pl.Expr:
        dtype = table.schema[name]
        has_same_storage = (dtype == text_columns.TEXT) == (
            table.schema[column] == text_columns.TEXT
        )
        if not has_same_storage and dtype != pl.String:
            return pl.lit(False)
        term_list = key if has_same_storage else load_stored_list(name)
        return (fields.to_comparison_key(pl.col(name), dtype) == term_list).fill_null(False)

    names = {column, *(name for name in redactable_columns if not table.schema[name].is_temporal())}
    return table.with_columns(*(pl.when(~equals_term_list(n)).then(n) for n in sorted(names)))
