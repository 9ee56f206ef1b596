"""User-defined patterns: a .properties file of kinds and Java regexes."""

import re
from pathlib import Path

import javaproperties
import polars as pl

from reshelve.errors import Failure, Refused
from reshelve.java.regex.pattern import Pattern
from reshelve.options.text_file import read_text
from reshelve.pii.registry import normalize_kind

_MAX_FILE_BYTES = 1_000_000
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_SPACED_KEY = re.compile(r"\A\s*\w[\w .-]*\w(?=\s*[=:])")
_MATCH_DELIMITER = "\0"


def read_patterns(path: Path) -> dict[str, str]:
    r"""Return the regex of each kind in the file `path`.

    Unlike Java's parser, this keeps the backslash of `\d` and allows spaces in a key.
    """
    patterns: dict[str, str] = {}
    errors: list[Failure] = []
    line_number = 1
    try:
        text = _ESCAPE.sub(
            lambda escape: "\\\\u" if escape[1] == "u" else escape[0],
            raw_text := read_text(path, _MAX_FILE_BYTES),
        )
        line_counts = [element.source.count("\n") for element in javaproperties.parse(text)]
    except Refused as error:
        raise error.with_origin(f"patterns {path}") from None
    lines = raw_text.split("\n")
    for line_count in line_counts:
        try:
            _add_entry(
                "\n".join(lines[line_number - 1 : line_number - 1 + max(line_count, 1)]), patterns
            )
        except Refused as error:
            errors += error.with_origin(f"patterns {path}: line {line_number}").errors
        line_number += line_count
    if errors:
        raise Refused(*errors)
    if not patterns:
        raise Refused(f"patterns {path}: the file defines no patterns; add Name=regex lines")
    return patterns


def _add_entry(source: str, patterns: dict[str, str]) -> None:
    """Validate the properties entry `source`, and add it to `patterns`."""
    normalized_source = _ESCAPE.sub(
        lambda escape: escape[0] if escape[1] in "\\\n :=" else "\\" + escape[0], source
    )
    normalized_source = _SPACED_KEY.sub(
        lambda key: key[0].lstrip().replace(" ", "\\ "), normalized_source
    )
    for kind, regex in javaproperties.loads(
        re.sub(r"(?<!\\)[ \t]+\Z", "", normalized_source)
    ).items():
        escaped_characters = set(_ESCAPE.findall(source))
        if "\\" in escaped_characters and escaped_characters & set("bBdDpPsSwW"):
            raise Refused(
                r"the pattern mixes single and doubled backslashes; write \\d, and \\\\ for \ "
            )
        if not regex or not normalize_kind(kind):
            raise Refused("invalid entry; expected Name=regex")
        if len(regex) > 1 and regex[0] == regex[-1] and regex[0] in "\"'":
            raise Refused(
                f"the enclosing quotes match literally; remove them, or write [{regex[0]}]"
            )
        if normalize_kind(kind) in map(normalize_kind, patterns):
            raise Refused(f'"{kind}" is defined twice; join its patterns with |')
        patterns[kind] = Pattern(regex).text


def find_matches(regex: str, texts: pl.Series) -> tuple[pl.DataFrame, list[int]]:
    """Return `text_index`, `start` and `end` of each match, and the timed-out text indices."""
    delimited_text = Pattern(regex).replace_all(
        pl.col("text"), f"{_MATCH_DELIMITER}$0{_MATCH_DELIMITER}"
    )
    frame = texts.to_frame("text").with_row_index("text_index").with_columns(delimited_text)
    length = pl.col("text").str.len_chars().cast(pl.Int64)
    matches = (
        frame.filter(pl.col("text").str.contains(_MATCH_DELIMITER, literal=True))
        .with_columns(pl.col("text").str.split(_MATCH_DELIMITER))
        .explode("text")
        .with_columns(
            end=length.cum_sum().over("text_index"), nth=pl.int_range(pl.len()).over("text_index")
        )
        .filter(pl.col("nth") % 2 == 1, length > 0)
    )
    spans = matches.select(
        pl.col("text_index").cast(pl.Int64), start=pl.col("end") - length, end="end"
    )
    return spans, frame.filter(pl.col("text").is_null())["text_index"].to_list()
