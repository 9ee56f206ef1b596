"""A read-only database connection. Each database type has a subclass."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from typing import Any, ClassVar, Self

import sqlalchemy

from reshelve.databases.columns import Column
from reshelve.databases.query import Parameter, Query, SqlSyntax
from reshelve.errors import Refused, format_install_hint

#: A value for each of a query's parameters.
ParameterValues = Sequence[object]
Rows = Sequence[Sequence[Any]]
CONNECT_TIMEOUT_SECONDS = 30
#: Longer statements take more time to plan than they save in round trips.
_MAX_BATCH_SIZE, _MAX_STATEMENT_LENGTH = 200, 500_000


class DatabaseError(Exception):
    """The database returned an error or the connection was lost. Passwords are masked."""


class Session(ABC):
    #: The SQLAlchemy URL scheme, the driver's module, and the package extra that installs it.
    scheme: ClassVar[str]
    module: ClassVar[str]
    extra: ClassVar[str]
    #: Matches the JDBC driver classes and other `driver` values for this database.
    driver_pattern: ClassVar[str]
    syntax: ClassVar[SqlSyntax]
    #: The statements that start each transaction.
    begin_statements: ClassVar[Sequence[str]] = ()
    #: A LIMIT clause with no effective bound. Without it, a subquery's ORDER BY may be ignored.
    unbounded_limit_clause: ClassVar[str] = ""
    max_parameters: ClassVar[int] = 30_000

    def __init__(
        self, url: sqlalchemy.URL, query: Query, mask_passwords: Callable[[str], str]
    ) -> None:
        self.url, self.query, self._mask_passwords = url, query, mask_passwords

    @classmethod
    @abstractmethod
    def translate_url(cls, url: sqlalchemy.URL) -> sqlalchemy.URL:
        """Return `url` with the driver's parameter names; raise `Refused` for unsupported ones."""

    @abstractmethod
    def _get_columns(self, cursor: Any) -> list[Column]: ...

    @abstractmethod
    def _format_placeholder(self, number: int, parameter: Parameter) -> str: ...

    def _create_engine(self) -> sqlalchemy.Engine:
        return self._create_engine_for_url(self.url)

    def _create_engine_for_url(self, url: sqlalchemy.URL, **options: Any) -> sqlalchemy.Engine:
        return sqlalchemy.create_engine(
            url.set(drivername=self.scheme), poolclass=sqlalchemy.NullPool, **options
        )

    def _create_cursor(self) -> Any:
        return self.connection.cursor()

    def _adapt_value(self, value: object) -> object:
        return value.replace(tzinfo=None) if isinstance(value, datetime) else value

    def _discard_results(self, cursor: Any) -> None:  # noqa: B027
        """Hook that runs before `cursor` is closed with unread rows."""

    def _escape_sql(self, sql: str) -> str:
        return sql

    def __enter__(self) -> Self:
        try:
            importlib.import_module(self.module)
        except ImportError as error:
            raise Refused(
                f"the driver cannot be loaded ({error}); {format_install_hint(self.extra)}"
            ) from None
        try:
            with self._translate_errors():
                pooled_connection = self._create_engine().raw_connection()
                self.connection: Any = pooled_connection.driver_connection
                # Otherwise the pool logs an error when it fails to reset a lost connection.
                pooled_connection.detach()
                self._pooled_connection = pooled_connection
            self.begin_transaction()
        except DatabaseError as error:
            raise Refused(f"cannot connect: {error}; check url, user and password") from None
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(Exception), closing(self.connection):
            self.connection.rollback()
        self._pooled_connection.invalidate()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        # Drivers also raise built-in exceptions for invalid values and options.
        try:
            yield
        except Exception as error:
            message = self._mask_passwords(
                self._format_error(getattr(error, "orig", None) or error)
            )
            raise DatabaseError(
                message.strip().partition("\n")[0][:300] or type(error).__name__
            ) from None

    def _format_error(self, error: BaseException) -> str:
        return str(error)

    def begin_transaction(self) -> None:
        """Roll back the current transaction, if any, and start a new one."""
        with self._translate_errors():
            self.connection.rollback()
            with closing(self.connection.cursor()) as cursor:
                for statement in self.begin_statements:
                    cursor.execute(statement)

    @property
    def batch_size(self) -> int:
        length_limit = _MAX_STATEMENT_LENGTH // sum(map(len, self.query.fragments))
        parameter_limit = self.max_parameters // max(len(self.query.parameters), 1)
        return max(min(_MAX_BATCH_SIZE, length_limit, parameter_limit), 1)

    def _render_sql(self, batch_index: int = 0) -> str:
        """Return the query with placeholders numbered for parameter set `batch_index`."""
        query = self.query
        numbered_parameters = enumerate(query.parameters, batch_index * len(query.parameters) + 1)
        placeholders = [*(self._format_placeholder(*pair) for pair in numbered_parameters), ""]
        sql = "".join(
            self._escape_sql(fragment) + placeholder
            for fragment, placeholder in zip(query.fragments, placeholders, strict=True)
        )
        return sql + self.unbounded_limit_clause if query.is_ordered_without_limit else sql

    @contextmanager
    def _execute_sql(self, sql: str, batch: Sequence[ParameterValues]) -> Iterator[Any]:
        with self._translate_errors():
            cursor = self._create_cursor()
            try:
                cursor.execute(
                    sql, [self._adapt_value(value) for values in batch for value in values]
                )
                yield cursor
            except BaseException:
                self._discard_results(cursor)
                raise
            finally:
                with suppress(Exception):
                    cursor.close()

    def describe_columns(self, sample: ParameterValues) -> list[Column]:
        """Return the query's columns. The database validates it with `sample` and reads no row."""
        with self._execute_sql(
            f"SELECT * FROM ({self._render_sql()}) q WHERE 1 = 0", [sample]
        ) as cursor:
            return self._get_columns(cursor)

    def iter_row_batches(self, batch: Sequence[ParameterValues], fetch_size: int) -> Iterator[Rows]:
        """Run one statement for `batch`, and yield its rows, `fetch_size` at a time.

        Each row starts with the index of its parameter set. Each set has its own copy of the query,
        so the database compares, orders, limits and aggregates as it would for that set alone.
        """
        subqueries = (f"SELECT {n}, q.* FROM ({self._render_sql(n)}) q" for n in range(len(batch)))
        # As a subquery, a whole table might be materialized on the server first.
        has_no_parameters = not self.query.parameters
        with self._execute_sql(
            self._render_sql() if has_no_parameters else " UNION ALL ".join(subqueries), batch
        ) as cursor:
            while rows := cursor.fetchmany(fetch_size):
                yield [(0, *row) for row in rows] if has_no_parameters else rows
