"""Columns of references to extracted text, which is loaded a few documents at a time."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from reshelve.storage.text_store import load_text

REFERENCE_SCHEMA = pl.Schema({"text_file": pl.String(), "text_bytes": pl.Int64()})
TEXT = pl.Struct(REFERENCE_SCHEMA)
#: The maximum text size of one document in an expression or a sidecar, and of one load.
MAX_TEXT_BYTES = 64_000_000
TOO_LONG_MESSAGE = f"exceeds {MAX_TEXT_BYTES // 10**6} MB, the limit for a rule or a sidecar"


def get_text_columns(schema: pl.Schema) -> list[str]:
    """Return the names of the columns of type `TEXT` in `schema`."""
    return [name for name, dtype in schema.items() if dtype == TEXT]


def get_text_file(text: pl.Expr) -> pl.Expr:
    """Return the file that stores `text`. Equal texts share one file."""
    return text.struct.field("text_file")


def get_text_size(text: pl.Expr) -> pl.Expr:
    """Return the size of `text` in bytes."""
    return text.struct.field("text_bytes")


def load_text_column(text: pl.Expr, prefix_bytes: int | None = None) -> pl.Expr:
    """Load `text`: its first `prefix_bytes`, or else all of it, null above `MAX_TEXT_BYTES`."""
    if prefix_bytes is None:
        text = pl.when(get_text_size(text) <= MAX_TEXT_BYTES).then(text)
    return text.map_batches(
        partial(_load_texts, max_bytes=prefix_bytes), pl.String, is_elementwise=True
    )


def build_text_column(inline: bool) -> pl.Expr:
    """Build a `TEXT` value from the `REFERENCE_SCHEMA` columns, or with `inline` its string."""
    text = pl.when(pl.col("text_file").is_not_null()).then(pl.struct(*REFERENCE_SCHEMA))
    return load_text_column(text, 2**62) if inline else text


def _load_texts(texts: pl.Series, max_bytes: int | None) -> pl.Series:
    rows = texts.struct.unnest().iter_rows()
    return pl.Series(
        [file and load_text(file, size, max_bytes) for file, size in rows], dtype=pl.String
    )


def slice_by_text_size(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield slices of `frame` whose loaded texts fit in memory."""
    sizes = [
        get_text_size(pl.col(column_name)).clip(upper_bound=MAX_TEXT_BYTES)
        for column_name in get_text_columns(frame.schema)
    ]
    if not sizes or not frame.height:
        yield frame
        return
    start = 0
    for length in frame.select(
        (pl.sum_horizontal(sizes).cum_sum() // (MAX_TEXT_BYTES // 4)).rle().struct[0]
    ).to_series():
        yield frame.slice(start, length)
        start += length
