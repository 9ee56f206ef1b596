"""Renders sidecars in the formats that `java.util.Properties` reads.

Each function returns one sidecar per row. Null values are omitted, and the values of `trusted_keys`
are not escaped.
"""

from collections.abc import Mapping

import polars as pl

_XML_HEADER = (
    '<?xml version="1.0" encoding="UTF-8"?>\n'
    '<!DOCTYPE properties SYSTEM "http://java.sun.com/dtd/properties.dtd">\n'
    "<properties>\n"
)
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {
    chr(code): f"&#{code};" for code in range(32) if chr(code) not in "\t\n"
}
_KEY_ESCAPES = str.maketrans({**_ESCAPES, '"': "&quot;", "\t": "&#9;", "\n": "&#10;"})
_NON_BMP_PATTERN = r"[\x{10000}-\x{10ffff}]"


def render_properties(
    frame: pl.DataFrame, values: Mapping[str, pl.Expr], trusted_keys: set[str]
) -> pl.Series:
    from javaproperties import escape

    texts = frame.with_columns(
        value.alias(f"_{index}") for index, value in enumerate(values.values())
    )
    columns = {key: pl.col(f"_{index}") for index, key in enumerate(values)}
    non_ascii_expressions = (
        column.str.extract_all(r"[^ -~]").explode()
        for key, column in columns.items()
        if key not in trusted_keys
    )
    characters = {
        match
        for expression in non_ascii_expressions
        for match in texts.select(expression.unique().drop_nulls()).to_series()
    }
    escapes = {character: escape(character) for character in {*characters, "\\"}}
    lines = (
        pl.concat_str(
            pl.lit(escape(key) + "="),
            text
            if key in trusted_keys
            else text.str.replace_many(escapes).str.replace("^ ", r"\ "),
            pl.lit("\n"),
        )
        for key, text in columns.items()
    )
    return texts.select(pl.concat_str(lines, ignore_nulls=True)).to_series().cast(pl.Binary)


def render_xml(
    frame: pl.DataFrame, values: Mapping[str, pl.Expr], trusted_keys: set[str]
) -> pl.Series:
    entries = (
        pl.concat_str(
            pl.lit(f'  <entry key="{key.translate(_KEY_ESCAPES)}">'),
            value if key in trusted_keys else value.str.replace_many(_ESCAPES),
            pl.lit("</entry>\n"),
        )
        for key, value in values.items()
    )
    document = pl.concat_str(
        pl.lit(_XML_HEADER), *entries, pl.lit("</properties>\n"), ignore_nulls=True
    )
    texts = frame.select(document).to_series()
    sidecars = texts.cast(pl.Binary)
    # Java rejects non-BMP characters in UTF-8, and other parsers reject Java's surrogate
    # references. All of them accept UTF-16.
    non_bmp_indexes = texts.str.contains(_NON_BMP_PATTERN).arg_true()
    if len(non_bmp_indexes):
        utf16_sidecars = [
            ("\ufeff" + text.replace("UTF-8", "UTF-16", 1)).encode("utf-16-be")
            for text in texts[non_bmp_indexes]
        ]
        sidecars = sidecars.scatter(non_bmp_indexes, pl.Series(utf16_sidecars, dtype=pl.Binary))
    return sidecars
