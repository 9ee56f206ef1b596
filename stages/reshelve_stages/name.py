"""Stages that change a document's name."""

import polars as pl

from reshelve.expressions import ExpressionOption, conversion
from reshelve.expressions.java_options import Regex, fail_on_regex_timeout
from reshelve.java.regex.pattern import Pattern
from reshelve.options.base import NonEmptyStr
from reshelve.stage import ColumnStage, Scope


class RegexCleanseStage(ColumnStage):
    """Base class of the stages that replace the matches of `regex` with `replacement`."""

    #: A Java regex. By default, anything but letters, digits, spaces and dots.
    regex: Regex = r"[^\p{L}\p{M}\p{N} .]+"
    #: A Java replacement, in which `$1` is the first group.
    replacement: str = ""


class CleanseName(RegexCleanseStage):
    """Replaces each match of a regex in the name."""

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        pattern, name = Pattern(self.regex), pl.col("name")
        cleansed_name = fail_on_regex_timeout(
            scope, pattern, name, pattern.replace_all(name, self.replacement)
        )
        return {"name": cleansed_name.fill_null(name)}


class ExtractName(ColumnStage):
    """Names a document after the first match of a regex in a field, if there is one."""

    #: The field to search.
    field: NonEmptyStr
    #: A Java regex.
    regex: Regex
    #: The group to take, by number or name. By default, the whole match.
    group: int | str = 0

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        pattern = Pattern(self.regex)
        text = conversion.to_text(
            scope, conversion.get_column_value(scope, scope.field(self.field), self.field)
        )
        match = fail_on_regex_timeout(scope, pattern, text, pattern.extract(text, self.group))
        return {"name": pl.when(match != "").then(match).otherwise("name")}


class OverrideName(ColumnStage):
    """Names a document by an expression."""

    #: An expression that gives the whole name, extension included.
    pattern: ExpressionOption
    #: Rename its earlier versions too.
    deep: bool = False

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        should_rename = pl.lit(True) if self.deep else pl.col("kind") != "version"
        with scope.restrict_rows(should_rename):
            name = conversion.convert_for_column(
                scope, "name", self.pattern.compile_value(scope, "pattern")
            )
        return {"name": pl.when(should_rename).then(name).otherwise("name")}
