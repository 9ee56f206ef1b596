"""Builds a database session and the result schema of its query from a job's options."""

import re
from dataclasses import dataclass

from sqlalchemy import URL

from reshelve.databases import urls
from reshelve.databases.columns import Column
from reshelve.databases.mysql import MySql
from reshelve.databases.options import QueryOptions
from reshelve.databases.oracle import Oracle
from reshelve.databases.postgresql import PostgreSql
from reshelve.databases.query import Query
from reshelve.databases.session import DatabaseError, ParameterValues, Session
from reshelve.databases.sqlite import Sqlite
from reshelve.databases.sqlserver import SqlServer
from reshelve.errors import Refused, suggest_alternative
from reshelve.options.credentials import SECRET_MASK, mask_secrets
from reshelve.storage.spelling import location_of
from reshelve.table.fields import get_column_name

_SESSION_CLASSES: dict[str, type[Session]] = {
    "mariadb": MySql,
    "mssql": SqlServer,
    "mysql": MySql,
    "oracle": Oracle,
    "postgresql": PostgreSql,
    "sqlite": Sqlite,
}


@dataclass
class ResultSchema:
    """The columns that a query returns."""

    #: Keyed by the column's name in the document table.
    columns: dict[str, Column]
    #: The keys of the binary content column and of the column with its file name.
    content_column: str | None = None
    name_column: str | None = None

    def find_column(self, name: str, option: str) -> str:
        """Return the key of column `name`, ignoring case if unambiguous; errors cite `option`."""
        keys_by_name = {column.name: key for key, column in self.columns.items()}
        for choices in (keys_by_name, {key: key for key in self.columns}):
            matches = [choice for choice in choices if choice.lower() == name.lower()]
            if name in choices or len(matches) == 1:
                return choices[name if name in choices else matches[0]]
        raise Refused(
            f'{option}: the query returns no column "{name}"; '
            f"{suggest_alternative(name, keys_by_name)}"
        )


class Database:
    """The validated URL and query of a `sql` stage or `table` source."""

    def __init__(self, options: QueryOptions) -> None:
        assert options.query is not None
        self._options = options
        try:
            url = self._parse_url()
            self._session_class = _SESSION_CLASSES[url.drivername]
            self.url = self._session_class.translate_url(url)
        except ValueError:
            raise Refused("url: the port must be an integer") from None
        except Refused as error:
            raise error.with_origin("url") from None
        if options.driver and not re.fullmatch(
            self._session_class.driver_pattern, options.driver, re.IGNORECASE
        ):
            raise Refused(
                f'driver: "{options.driver}" is not a driver for {url.drivername}, '
                "the database type in url; remove driver"
            )
        user, password = (s.reveal() if s else None for s in (options.user, options.password))
        self.url = self.url.set(username=user, password=password)
        try:
            self.query = Query(options.query, self._session_class.syntax)
        except Refused as error:
            raise error.with_origin("query") from None

    def _parse_url(self) -> URL:
        """Parse the `url` option. Passwords are inserted afterwards, so they need no escaping."""
        assert self._options.url is not None
        text, passwords = self._options.url.expand_with_placeholders()
        url = urls.parse_url(text)

        def substitute_passwords(part: str) -> str:
            for placeholder, password in passwords.items():
                part = part.replace(placeholder, password)
            return part

        query = {key: substitute_passwords(str(value)) for key, value in url.query.items()}
        return url.set(password=url.password and substitute_passwords(url.password), query=query)

    @property
    def location(self) -> str:
        """The URL that identifies the database, without credentials."""
        url = self.url
        if self._session_class is Sqlite:
            return location_of(url.database or "")
        server = str(url.host or url.query.get("host") or url.query.get("dsn") or "localhost")
        name = url.database or url.query.get("service_name")
        port = f":{url.port}" if url.port else ""
        return f"{url.drivername}://{server.lstrip('/')}{port}/" + (f"{name}/" if name else "")

    def _mask_passwords(self, text: str) -> str:
        assert self._options.url is not None
        return self._options.url.mask_in(mask_secrets([self.url.password or ""], text))

    def create_session(self) -> Session:
        if self.url.password == SECRET_MASK:
            raise Refused(
                "the history stores no password; set password to ${NAME} in the job file and rerun"
            )
        return self._session_class(self.url, self.query, self._mask_passwords)

    def describe_result(self, session: Session, sample: ParameterValues = ()) -> ResultSchema:
        """Return the result schema of the query, validated with the parameter values `sample`."""
        try:
            result_columns = session.describe_columns(sample)
        except DatabaseError as error:
            raise Refused(f"query: database error: {error}") from None
        result_schema, options = ResultSchema({}), self._options
        names = [column.name for column in result_columns]
        for column, table in zip(
            result_columns, self.query.get_column_tables(len(result_columns)), strict=True
        ):
            if not column.name:
                raise Refused("query: a column has no name; add an alias with AS")
            if names.count(column.name) > 1:
                raise Refused(f'query: two columns are named "{column.name}"; rename one with AS')
            if not (table := options.table or table):
                raise Refused("the query references no table; set table, the prefix of field names")
            result_schema.columns[get_column_name(f"{table}.{column.name}")] = column
        binary_columns = [key for key, column in result_schema.columns.items() if column.binary]
        if options.content_column:
            binary_columns = [result_schema.find_column(options.content_column, "content_column")]
        if options.id_field:
            result_schema.name_column = result_schema.find_column(options.id_field, "id_field")
        if len(binary_columns) > 1:
            raise Refused(
                f"query: {' and '.join(binary_columns)} are binary; set one as content_column, "
                "or remove them from the query"
            )
        result_schema.content_column = next(iter(binary_columns), None)
        if result_schema.content_column and result_schema.name_column in (
            None,
            result_schema.content_column,
        ):
            raise Refused(
                f"query: {result_schema.content_column} is binary, and would become the content; "
                "set the file name column as id_field, or remove the binary column"
            )
        return result_schema
