"""The `separator` entry, which is a literal in 3Sixty and a regex in the pmonks importer."""

import polars as pl

#: Set by a source: the name of an unsplit field that contains its sidecar's separator.
UNSPLIT_FIELD = "_unsplit"
_METACHARACTERS = r"[\\.^$|?*+()\[\]{}]"
#: As a regex, these are invalid or match everywhere or nowhere, so they are read as literals.
_LITERAL_SEPARATOR_PATTERN = r"^(?:[\\()\[{]|\.+|[|*+?^$][^\\\[]*|[^\\\[]*[|^$])$"


def is_misread_as_regex(entry: pl.Expr) -> pl.Expr:
    return entry.str.contains(_LITERAL_SEPARATOR_PATTERN) | (entry == "")


def to_literal(entry: pl.Expr) -> pl.Expr:
    """Return the literal separator that `entry` denotes; null for a non-literal regex."""
    has_metacharacters = entry.str.replace_all(r"\\\W", "").str.contains(r"[\\.^$|?*+()\[{]")
    is_literal = ~has_metacharacters & (entry != "")
    return (
        pl.when(entry.str.contains(_LITERAL_SEPARATOR_PATTERN))
        .then(entry)
        .when(is_literal)
        .then(entry.str.replace_all(r"\\(\W)", "${1}"))
    )


def to_regex(text: pl.Expr) -> pl.Expr:
    return text.str.replace_all(_METACHARACTERS, r"\${0}")
