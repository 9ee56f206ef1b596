"""The stage that merges query results into each document's fields."""

from collections.abc import Iterator
from datetime import UTC, datetime

import polars as pl
from pydantic import model_validator

from reshelve.databases.database import ResultSchema
from reshelve.databases.options import DatabaseUrl
from reshelve.databases.query import Parameter
from reshelve.databases.querying import DatabaseMixin
from reshelve.databases.results import (
    HASH,
    KEY,
    SIZE,
    QueryExecutor,
    build_content_columns,
    get_content_name,
)
from reshelve.errors import ErrorCode, Refused, Stopped
from reshelve.options.base import NonEmptyStr
from reshelve.runtime.context import CONTENT_HASH, ERROR, READ_COLUMNS, Context
from reshelve.schema import (
    CONTENT_READ,
    FAILURE,
    INODE,
    MTIME,
    NO_INODE,
    ROW,
    SIZE_DELTA,
    build_failure,
)
from reshelve.stage import WholeSetStage
from reshelve.table import Table, fields
from reshelve.table.text_columns import TEXT

_COUNT, _NAME, _CONTENT_COUNT = "_count", "_content_name", "_contents"
#: A larger cross join of documents and rows indicates a missing key.
_MAX_CROSS_JOIN_ROWS = 20_000_000


class Sql(DatabaseMixin, WholeSetStage):
    """Adds a query's columns to each document, as the fields `table.column`.

    Several rows give lists, and none gives nulls. A binary column becomes the content.
    """

    #: A SQLAlchemy or JDBC URL of PostgreSQL, MySQL, MariaDB, SQLite, SQL Server or Oracle.
    url: DatabaseUrl
    #: One SELECT statement. Each `#{field}` in it, in quotes or not, is bound as a parameter.
    query: NonEmptyStr
    #: For a query without `#{...}`: the field to join on. It is case-sensitive.
    key: NonEmptyStr | None = None
    #: The column that `key` is compared with, as text.
    key_column: NonEmptyStr | None = None
    #: With true, fields are always lists; with false, a document that has several rows fails.
    #: By default they are lists if any document has several.
    multiple: bool | None = None

    @model_validator(mode="after")
    def _validate_join_options(self) -> Sql:
        if (self.key is None) != (self.key_column is None):
            raise ValueError("set both key and key_column, or neither")
        if self.key and "#{" in self.query:
            raise ValueError("use either key or #{...} in the query")
        return self

    def _get_parameters(self) -> list[Parameter]:
        if self.key:
            return [Parameter(("", self.key, ""), quoted=True)]
        return self._database.query.parameters

    def _get_input_columns(self, schema: pl.Schema) -> list[str]:
        return [
            fields.resolve_field(name, schema)
            for parameter in self._get_parameters()
            for name in parameter.parts[1::2]
        ]

    def needs(self, schema: pl.Schema) -> list[str]:
        optional_columns = (
            *READ_COLUMNS,
            "name",
            "mime_type",
            "content_hash",
            CONTENT_READ,
            SIZE_DELTA,
        )
        return [
            *self._get_input_columns(schema),
            *(name for name in optional_columns if name in schema),
        ]

    def decide(self, documents: Table, context: Context) -> Table:
        documents = documents.with_nulls({ERROR: FAILURE, SIZE_DELTA: pl.Int64()})
        if "content_hash" in self._get_input_columns(documents.schema):
            unhashed_documents = documents.filter(pl.col("content_hash").is_null())
            documents = documents.update_from(
                context.read_documents(unhashed_documents, CONTENT_HASH, "hash"), [ROW]
            )
        parameter_columns = {
            f"_value{index}": _build_parameter_value(parameter, documents.schema)
            for index, parameter in enumerate(self._get_parameters())
        }
        documents = documents.with_columns(**parameter_columns)
        try:
            result_schema, documents, rows = self._run_query(
                documents, list(parameter_columns), context
            )
        except Refused as error:
            if context.run_label:
                raise Stopped(f"{self.name or 'sql'}: {error}", ErrorCode.QUERY_FAILED) from None
            raise
        return self._merge_rows(documents, rows, result_schema)

    def _run_query(
        self, documents: Table, parameter_columns: list[str], context: Context
    ) -> tuple[ResultSchema, Table, Table]:
        """Return the result schema, `documents` and the result rows, both with the join `KEY`."""
        sample_values = (
            []
            if self.key
            else [_get_sample_value(documents.schema[name]) for name in parameter_columns]
        )
        with self._database.create_session() as session:
            result_schema = self._database.describe_result(session, sample_values)
            if result_schema.content_column and CONTENT_READ in documents.schema:
                raise Refused(
                    "the query replaces content that an earlier stage has read; "
                    "move sql before that stage"
                )
            executor = QueryExecutor(session, result_schema, context, sample_values)
            if sample_values:
                return result_schema, *_query_by_parameters(executor, documents, parameter_columns)
            key_column = self.key_column and result_schema.find_column(
                self.key_column, "key_column"
            )
            if key_column and key_column == result_schema.content_column:
                raise Refused("key_column: the column is binary; choose another column")
            with context.progress.track_step("query"):
                rows = executor.fetch_all() if documents.height else executor.build_empty_table()
        if key_column:
            keys = fields.to_comparison_key(pl.col(key_column), rows.schema[key_column])
            documents = documents.with_columns(pl.col(parameter_columns[0]).alias(KEY))
            return result_schema, documents, rows.with_columns(keys.alias(KEY))
        if rows.height > 1 and rows.height * documents.height > _MAX_CROSS_JOIN_ROWS:
            raise Refused(
                f"every document would be joined to all {rows.height:,} rows; "
                "put #{...} in the query, or set key and key_column"
            )
        return result_schema, documents.with_columns(pl.lit(0, pl.UInt32).alias(KEY)), rows

    def _merge_rows(self, documents: Table, rows: Table, result_schema: ResultSchema) -> Table:
        """Aggregate `rows` by `KEY` and join them to `documents`; return the output columns."""
        column_names = [
            name for name in result_schema.columns if name != result_schema.content_column
        ]
        aggregations = [*map(pl.col, column_names), pl.len().alias(_COUNT)]
        if result_schema.content_column:
            rows = rows.with_columns(get_content_name(result_schema, rows.schema).alias(_NAME))
            has_content = pl.col(HASH).is_not_null()
            aggregations += [
                pl.col(HASH, SIZE, _NAME).filter(has_content).first(),
                pl.col(HASH).drop_nulls().n_unique().alias(_CONTENT_COUNT),
            ]
        table = documents.select(
            [name for name in documents.schema if name not in column_names]
        ).join(
            rows.across([KEY], lambda partition: partition.group_by(KEY).agg(aggregations)), [KEY]
        )
        has_multiple_rows, errors = pl.col(_COUNT) > 1, [pl.col(ERROR)]
        if self.multiple is False:
            reason = pl.format(
                "the query returned {} rows for the document, and multiple is false", _COUNT
            )
            errors.append(
                build_failure(ErrorCode.QUERY_FAILED, pl.when(has_multiple_rows).then(reason))
            )
        if not (table.count(has_multiple_rows) if self.multiple is None else self.multiple):
            table = table.with_columns(*(pl.col(name).list.first() for name in column_names))
        content_columns: dict[str, pl.Expr] = {}
        if result_schema.content_column:
            reason = pl.format(
                "the query returned {} binary values for the document; at most one is allowed",
                _CONTENT_COUNT,
            )
            errors.append(
                build_failure(
                    ErrorCode.QUERY_FAILED, pl.when(pl.col(_CONTENT_COUNT) > 1).then(reason)
                )
            )
            content_columns = _build_content_columns(
                pl.col(HASH).is_not_null() & pl.coalesce(errors).is_null()
            )
        table = table.with_columns(pl.coalesce(errors).alias(ERROR), **content_columns)
        return table.select([ROW, *column_names, *content_columns, ERROR])


def _query_by_parameters(
    executor: QueryExecutor, documents: Table, parameter_columns: list[str]
) -> tuple[Table, Table]:
    """Query once per distinct value of `parameter_columns`; return keyed documents and rows."""
    first_row = pl.col(ROW).min().over(parameter_columns).alias(KEY)
    eligible_documents = documents.filter(pl.col(ERROR).is_null(), [ROW, *parameter_columns])
    keyed_documents = eligible_documents.across(
        parameter_columns, lambda partition: partition.with_columns(first_row)
    )
    distinct_parameters = keyed_documents.filter(
        pl.col(ROW) == pl.col(KEY), [KEY, *parameter_columns]
    )

    def iter_batches() -> Iterator[pl.DataFrame]:
        with executor.context.progress.track_step("query", distinct_parameters.height) as step:
            for frame in distinct_parameters.iter_frames():
                for batch in frame.iter_slices(executor.session.batch_size):
                    yield batch
                    step.advance(batch.height)

    rows = executor.fetch_batches(iter_batches())
    return documents.join(keyed_documents.select([ROW, KEY]), [ROW]).update_from(
        executor.get_errors(), [KEY]
    ), rows


def _build_parameter_value(parameter: Parameter, schema: pl.Schema) -> pl.Expr:
    """Return the value of `parameter`: null if any field is, so that a pattern never widens."""
    parts = []
    for index, part in enumerate(parameter.parts):
        if not index % 2:
            parts.append(pl.lit(part))
            continue
        column = fields.resolve_field(part, schema)
        value, dtype = pl.col(column), schema[column]
        if dtype == TEXT:
            raise Refused(f'"{part}" is extracted text, which is not sent to a database')
        if not parameter.quoted and _get_sample_value(dtype) is not None:
            return value
        text = fields.cast_to_text(value, dtype)
        parts.append(text.list.join(",") if isinstance(dtype, pl.List) else text)
    return pl.concat_str(parts)


def _get_sample_value(dtype: pl.DataType) -> object:
    """Return a value of `dtype` for validating a query, or None if `dtype` is sent as text."""
    if isinstance(dtype, pl.Datetime):
        return datetime(2000, 1, 1, tzinfo=UTC if dtype.time_zone else None)
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Date):
        return pl.Series([1]).cast(dtype).item()
    return None


def _build_content_columns(has_content: pl.Expr) -> dict[str, pl.Expr]:
    """Return the columns that replace a document's content where `has_content` is true."""
    new_values = build_content_columns(pl.coalesce(_NAME, "name")) | {
        MTIME: pl.col(MTIME).fill_null(0),
        INODE: pl.lit(NO_INODE, pl.Int64),
        SIZE_DELTA: pl.col(SIZE_DELTA).fill_null(0) + pl.col(SIZE) - pl.col("size").fill_null(0),
    }
    return {
        name: pl.when(has_content).then(value).otherwise(name) for name, value in new_values.items()
    }
