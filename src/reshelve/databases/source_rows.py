"""Converts a query's rows to source documents."""

from zlib import crc32

import polars as pl

from reshelve.databases.database import Database, ResultSchema
from reshelve.databases.results import (
    HASH,
    KEY,
    SIZE,
    QueryExecutor,
    build_content_columns,
    get_content_name,
)
from reshelve.errors import ErrorCode, Refused, Stopped
from reshelve.options.table_file import LINE
from reshelve.runtime.context import Context
from reshelve.schema import (
    EMPTY,
    INODE,
    METADATA,
    MODE,
    MTIME,
    OUTCOME_COLUMNS,
    TIME,
    set_outcome,
)
from reshelve.table import Table
from reshelve.table.fields import to_comparison_key


def describe_query(database: Database) -> tuple[ResultSchema, pl.Schema]:
    """Return the result schema of the query, and the Polars schema of its fields."""
    if database.query.parameters:
        raise Refused("query: #{...} is not supported in a source; use a literal value")
    with database.create_session() as session:
        result_schema = database.describe_result(session)
        return result_schema, QueryExecutor(
            session, result_schema, Context()
        ).build_empty_table().drop(KEY).schema


def fetch_rows(database: Database, context: Context) -> tuple[ResultSchema, Table]:
    """Return the result schema and the rows, with the 1-based row number in `LINE`."""
    try:
        with database.create_session() as session, context.progress.track_step("query"):
            result_schema = database.describe_result(session)
            rows = QueryExecutor(session, result_schema, context).fetch_all()
    except Refused as error:
        raise Stopped(f"source: {error}", ErrorCode.QUERY_FAILED) from None
    return result_schema, rows.with_row_index(LINE).with_columns(pl.col(LINE) + 1).drop(KEY)


def fetch_documents(database: Database, context: Context) -> Table:
    """Return a document for each row of a query that has a content column."""
    result_schema, rows = fetch_rows(database, context)
    fields = [name for name in result_schema.columns if name != result_schema.content_column]
    rows = rows.with_columns(name=get_content_name(result_schema, rows.schema))
    name, row_label = pl.col("name"), "row " + pl.col(LINE).cast(pl.String)

    def rank_within_name(partition: pl.DataFrame) -> pl.DataFrame:
        return partition.select(LINE, _occurrence_index=pl.col(LINE).rank("ordinal").over("name"))

    def compute_checksums(frame: pl.DataFrame) -> pl.DataFrame:
        texts = (
            to_comparison_key(pl.col(column_name), frame.schema[column_name]).fill_null("")
            for column_name in frame.columns
        )
        row_bytes = frame.select(pl.concat_str(texts, separator="\0").cast(pl.Binary)).to_series()
        return pl.Series(METADATA, [*map(crc32, row_bytes)], pl.Int64).to_frame()

    rows = rows.join(rows.select([LINE, "name"]).across(["name"], rank_within_name), [LINE])
    # Rows may share a name. Each is a document, and later ones get a numeric ID suffix.
    id_suffix = pl.when(pl.col("_occurrence_index") > 1).then(
        "//" + pl.col("_occurrence_index").cast(pl.String)
    )
    id_segment = name.str.replace_many(["%", "/"], ["%25", "%2F"]) + id_suffix.fill_null("")
    failure_reason = (
        pl.when(name.is_null())
        .then(row_label + f": {result_schema.name_column} is blank")
        .when(pl.col(HASH).is_null())
        .then(row_label + ": the content column is null")
    )
    documents = rows.update(compute_checksums, fields).with_columns(
        *(pl.lit(None, pl.String).alias(column) for column in OUTCOME_COLUMNS),
        pl.lit(0, pl.Int64).alias(MTIME),
        pl.col(HASH).str.tail(15).str.to_integer(base=16).alias(INODE),
        # A row's access rights are unknown, so its output file is owner-only.
        pl.lit(0o600, pl.UInt16).alias(MODE),
        pl.lit(False).alias(EMPTY),
        **build_content_columns(name),
        id=database.location + pl.coalesce(id_segment, "%" + row_label),
        kind=pl.lit("file"),
        modified=pl.lit(None, TIME),
        path=pl.lit("/"),
        source_path=pl.coalesce(name, row_label),
    )
    documents = documents.with_columns(
        *set_outcome("failed", "crawl", failure_reason, ErrorCode.INVALID_ROW)
    )
    return documents.drop("_occurrence_index", LINE, HASH, SIZE)
