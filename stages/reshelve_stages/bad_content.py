"""IDOL's filters for text that is unsuitable for indexing."""

from typing import Annotated, ClassVar, Literal

import polars as pl
from pydantic import BeforeValidator, Field

from reshelve.errors import ErrorCode
from reshelve.expressions import conversion
from reshelve.options.base import NonEmptyStr, ensure_list
from reshelve.stage import FINDING, ColumnStage, Rule, Scope
from reshelve.table import text_columns

Check = Literal["binary", "symbolic", "word_length", "import_error"]
Percent = Annotated[float, Field(ge=0, le=100)]

_SAMPLE_BYTES = 1_000_000
#: With fewer words, the mean word length is not significant.
_MIN_WORD_COUNT = 20
_UNDECODABLE = r"[\x{fffd}\x00-\x08\x0e-\x1f\x7f-\x9f\p{Co}]"
#: Scripts that have no spaces between words, or only one or two characters per word.
_UNSPACED = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
_LETTER = rf"[\p{{L}}\p{{M}}--[{_UNSPACED}]]"


class BadContent(Rule, ColumnStage):
    """Adds isBadContent and badContentReason, from the first megabyte of the text."""

    #: The field that holds the text.
    field: NonEmptyStr = "content"
    #: The filters to apply: binary, symbolic, word_length and import_error.
    checks: Annotated[list[Check], BeforeValidator(ensure_list), Field(min_length=1)] = [
        "binary",
        "symbolic",
        "word_length",
        "import_error",
    ]
    #: The maximum percentage of undecodable characters.
    max_binary: Percent = 10
    #: The maximum percentage of symbol characters, from U+2000 to U+2FFF.
    max_symbolic: Percent = 10
    #: The minimum mean word length.
    min_word_length: Annotated[float, Field(ge=0)] = 3
    #: The maximum mean word length.
    max_word_length: Annotated[float, Field(ge=0)] = 9

    flag: ClassVar[str | None] = "isBadContent"
    finding_code: ClassVar[str] = ErrorCode.BAD_CONTENT

    def columns(self, scope: Scope) -> dict[str, pl.Expr]:
        column = scope.field(self.field)
        if scope.schema[column] == text_columns.TEXT:
            text = scope.let(text_columns.load_text_column(pl.col(column), _SAMPLE_BYTES))
        else:
            text = conversion.to_text(scope, conversion.get_column_value(scope, column, self.field))

        def count_characters(pattern: str) -> pl.Expr:
            return text.str.len_chars() - text.str.replace_all(f"{pattern}+", "").str.len_chars()

        length = scope.let(text.str.len_chars())
        letter_count, word_count = (
            scope.let(count_characters(_LETTER)),
            scope.let(text.str.count_matches(f"{_LETTER}+")),
        )
        # Exclude numeric tables, and text that is mostly in an unspaced script.
        is_prose = (letter_count > count_characters("[0-9]")) & (
            letter_count > count_characters(f"[{_UNSPACED}]")
        )
        if "detectedType" in scope.schema:
            is_prose &= ~pl.col("detectedType").str.contains("spreadsheet|excel").fill_null(False)
        has_enough_words = (word_count >= _MIN_WORD_COUNT) | (
            letter_count >= _MIN_WORD_COUNT * self.max_word_length
        )
        has_abnormal_word_length = ~(letter_count / word_count).is_between(
            self.min_word_length, self.max_word_length
        )
        status = pl.col("textStatus") if "textStatus" in scope.schema else pl.lit(None, pl.String)
        findings = {
            "import_error": (status.is_in(["failed", "encrypted"]), "text extraction failed"),
            "binary": (
                100 * count_characters(_UNDECODABLE) > self.max_binary * length,
                "undecodable characters exceed max_binary",
            ),
            "symbolic": (
                100 * count_characters(r"[\x{2000}-\x{2fff}]") > self.max_symbolic * length,
                "symbol characters exceed max_symbolic",
            ),
            "word_length": (
                is_prose & has_enough_words & has_abnormal_word_length,
                "the mean word length is outside min_word_length to max_word_length",
            ),
        }
        enabled_checks = (finding for name, finding in findings.items() if name in self.checks)
        reason = scope.let(
            pl.coalesce(
                pl.when(condition).then(pl.lit(message)) for condition, message in enabled_checks
            )
        )
        return {"isBadContent": reason.is_not_null(), "badContentReason": reason, FINDING: reason}
