"""Options shared by the stages that parse documents."""

import json
from dataclasses import asdict, replace
from typing import Annotated

import polars as pl
from pydantic import AfterValidator, Field

from reshelve import content
from reshelve.execution.resource_limits import ResourceLimits
from reshelve.options.base import NonEmptyStr, Size
from reshelve.stage import Context, Stage
from reshelve.table import fields

#: The cost of parsing one document, relative to copying it.
PARSE_COST = 25
_DEFAULT_LIMITS = content.Limits()


#: Tesseract language codes, joined by `+`.
Language = Annotated[str, Field(pattern=r"^\w[\w/]*(\+\w[\w/]*)*$")]


def _validate_code_page(name: str) -> str:
    try:
        b"a".decode(name, "ignore")
    except LookupError, ValueError:
        raise ValueError("is not a known code page; use a name such as cp932 or cp866") from None
    return name


class ParsingStage(Stage):
    #: The timeout for one document in seconds, plus one second for each megabyte.
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 120
    #: The memory limit for parsing one document. Enforced on Linux only.
    memory: Annotated[Size, Field(ge=200_000_000)] = 2_000_000_000
    #: The encoding of zip member names that are not UTF-8, such as `cp932`.
    code_page: Annotated[NonEmptyStr, AfterValidator(_validate_code_page)] | None = None
    #: The maximum nesting depth of containers.
    max_depth: Annotated[int, Field(ge=1, le=100)] = _DEFAULT_LIMITS.depth
    #: The maximum number of files in a document, across all nesting levels.
    max_members: Annotated[int, Field(ge=1)] = _DEFAULT_LIMITS.members
    #: The maximum ratio of unpacked size to document size. It applies above `max_unpacked`.
    max_expansion: Annotated[int, Field(ge=1)] = _DEFAULT_LIMITS.expansion
    #: The unpacked size that is allowed regardless of `max_expansion`.
    max_unpacked: Size = _DEFAULT_LIMITS.allowance

    def build_extraction_options(self, context: Context) -> content.ExtractionOptions:
        limits = content.Limits(
            self.max_depth, self.max_members, self.max_expansion, self.max_unpacked
        )
        return content.ExtractionOptions(
            code_page=self.code_page, limits=limits, spill=context.spill_directory
        )

    def build_resource_limits(self, context: Context) -> ResourceLimits:
        return ResourceLimits(self.timeout, self.memory, context.spill_directory)


def build_cache_key(operation: str, settings: content.ExtractionOptions) -> str:
    """Return the cache key for the results of `operation` with `settings`."""
    return json.dumps([operation, content.VERSION, asdict(replace(settings, spill=None))])


def is_set(field: str, schema: pl.Schema) -> pl.Expr:
    """Return whether `field` is non-null. IDOL control fields act by presence, not by value."""
    try:
        column = fields.resolve_field(field, schema)
    except fields.UnknownFieldError:
        return pl.lit(False)
    return pl.col(column).is_not_null()
