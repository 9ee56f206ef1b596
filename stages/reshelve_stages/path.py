"""Stages that change a document's directory."""

import polars as pl

from reshelve.expressions import ExpressionOption, conversion
from reshelve.expressions.java_options import DateFormat, Zone
from reshelve.java.dates.pattern import DatePattern
from reshelve.java.regex.pattern import Pattern
from reshelve.options.base import NonEmptyStr
from reshelve.stage import ColumnStage, Scope
from reshelve_stages.name import RegexCleanseStage


class CleansePath(RegexCleanseStage):
    """Replaces each match of a regex in each directory name of the path."""

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        cleansed_segment = Pattern(self.regex).replace_all(pl.col("segment"), self.replacement)

        def cleanse_paths(paths: pl.Series) -> pl.Series:
            """Cleanse each distinct value of `paths` once; null where the regex timed out."""
            distinct_paths = paths.rle().struct.field("value").unique().to_frame("old")
            segments = distinct_paths.with_columns(segment=pl.col("old").str.split("/")).explode(
                "segment"
            )
            segments = segments.filter(pl.col("segment") != "").with_columns(
                segment=cleansed_segment
            )
            # A directory whose name becomes empty is kept, as "_".
            path_mapping = segments.group_by("old").agg(
                new=pl.when(~pl.col("segment").has_nulls()).then(
                    pl.col("segment").replace("", "_").str.join("/")
                )
            )
            new_paths = path_mapping.select(
                conversion.normalize_path_expr(pl.col("new"))
            ).to_series()
            return paths.replace(path_mapping["old"], new_paths) if path_mapping.height else paths

        path = pl.col("path")
        cleansed_path = scope.let(path.map_batches(cleanse_paths, pl.String, is_elementwise=True))
        scope.fail(
            cleansed_path.is_null() & path.is_not_null(),
            "the regex timed out on ",
            path,
            "; simplify the regex",
        )
        return {"path": cleansed_path.fill_null(path)}


class OverridePath(ColumnStage):
    """Sets a document's directory to the value of an expression."""

    #: An expression for the directory, without the document's name.
    pattern: ExpressionOption

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        return {
            "path": conversion.convert_for_column(
                scope, "path", self.pattern.compile_value(scope, "pattern")
            )
        }


class DatePath(ColumnStage):
    """Sets a document's directory from a date. Without a date, the path is unchanged."""

    #: A field that holds a date.
    field: NonEmptyStr = "modified"
    #: A Java date pattern. `kk` is the hour from 1 to 24.
    pattern: DateFormat = "/yyyy/M/dd/kk/mm/ss/"
    #: The time zone whose calendar and clock are used.
    zone: Zone = "UTC"

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        value = conversion.get_column_value(scope, scope.field(self.field), self.field)
        time = scope.let(conversion.to_time(scope, value, self.zone, blank_as_null=True))
        # Date components are never empty and contain no slash, so only the pattern is normalized.
        pattern = pl.select(conversion.normalize_path_expr(pl.lit(self.pattern))).item()
        return {"path": DatePattern(pattern).format(time, self.zone).fill_null(pl.col("path"))}
