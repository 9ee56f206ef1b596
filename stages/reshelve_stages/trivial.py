"""The stage that flags trivial documents by size, extension, name or type."""

from typing import ClassVar, Literal

import polars as pl
from pydantic import model_validator

from reshelve.errors import ErrorCode
from reshelve.options.base import Size, StringList
from reshelve.paths import globs
from reshelve.schema import DOC_TYPE
from reshelve.stage import FINDING, ColumnStage, Rule, Scope


class Trivial(Rule, ColumnStage):
    """Adds isTrivial, ignoreSizeBelow, ignoreSizeAbove, ignoreExtensions and ignoreDocTypes."""

    #: Smaller than this. `below = 1` finds empty files.
    below: Size | None = None
    #: Larger than this. With `below`, the two make one filter: outside the range.
    above: Size | None = None
    #: With or without the dot, in any case.
    extensions: StringList = []
    #: File names, with `*` and `?`, in any case.
    names: StringList = []
    #: Object types, or MIME types where the source has none. `image/*` matches a family.
    doc_types: StringList = []
    #: Whether a document must meet every filter, or just one.
    match: Literal["all", "any"] = "all"

    flag: ClassVar[str | None] = "isTrivial"
    requires_every_version: ClassVar[bool] = True
    finding_code: ClassVar[str] = ErrorCode.TRIVIAL

    @model_validator(mode="after")
    def _validate_filters(self) -> Trivial:
        if not self._build_filters():
            raise ValueError("no filter is set; set below, above, extensions, names or doc_types")
        if self.below is not None and self.above is not None and self.below > self.above:
            raise ValueError("below is larger than above, so every size would match; swap the two")
        return self

    def _build_filters(self) -> list[tuple[pl.Expr, str]]:
        """Return the predicate and the description of each configured filter."""
        filters = []
        size = pl.col("size")
        size_filters = (
            [(size < self.below, f"below {self.below:,}")] if self.below is not None else []
        )
        size_filters += (
            [(size > self.above, f"above {self.above:,}")] if self.above is not None else []
        )
        if size_filters:
            description = " or ".join(description for _, description in size_filters)
            filters.append(
                (
                    pl.any_horizontal(predicate for predicate, _ in size_filters),
                    f"size in bytes {description}",
                )
            )
        if self.extensions:
            extension_pattern = "|".join(map(globs.escape_regex, self._extensions))
            filters.append(
                (
                    pl.col("name").str.contains(rf"(?i)\.(?:{extension_pattern})$"),
                    "listed extension",
                )
            )
        if self.names:
            filters.append(
                (pl.col("name").str.contains(globs.to_full_match_regex(self.names)), "listed name")
            )
        if self.doc_types:
            filters.append(
                (
                    DOC_TYPE.str.contains(
                        globs.to_full_match_regex(
                            [*self.doc_types, *(f"*/{doc_type}" for doc_type in self.doc_types)]
                        )
                    ),
                    "listed type",
                )
            )
        return filters

    @property
    def _extensions(self) -> list[str]:
        return [extension.strip().lstrip("*.") for extension in self.extensions]

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        filters = self._build_filters()
        if self.match == "all":
            predicates, reasons = zip(*filters, strict=True)
            filters = [(pl.all_horizontal(predicates), ", ".join(reasons))]
        finding = scope.let(
            pl.coalesce(
                pl.when(predicate).then(pl.lit(f"trivial: {description}"))
                for predicate, description in filters
            )
        )
        return {
            FINDING: finding,
            "isTrivial": finding.is_not_null(),
            "ignoreSizeBelow": pl.lit(self.below, pl.Int64),
            "ignoreSizeAbove": pl.lit(self.above, pl.Int64),
            "ignoreExtensions": pl.lit(",".join(self._extensions) or None, pl.String),
            "ignoreDocTypes": pl.lit(",".join(self.doc_types) or None, pl.String),
        }
