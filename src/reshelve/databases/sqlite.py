"""SQLite, through the standard library's `sqlite3`."""

import re
import sqlite3
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine

from reshelve.databases import columns, urls
from reshelve.databases.columns import Column, Parser
from reshelve.databases.query import Parameter, SqlSyntax
from reshelve.databases.session import CONNECT_TIMEOUT_SECONDS, Session
from reshelve.errors import Refused

_IGNORED_PARAMETERS = (
    "busy_timeout",
    "cache",
    "foreign_keys",
    "journal_mode",
    "mode",
    "timeout",
    "uri",
)
_NUMERIC_PARSERS = (columns.parse_integer, columns.parse_float)
#: Keyed by a regex for the declared type, in the order of SQLite's type affinity rules.
_PARSERS_BY_DECLARED_TYPE: dict[str, tuple[Parser, ...]] = {
    "INT": _NUMERIC_PARSERS,
    "CHAR|CLOB|TEXT|BLOB|BINARY": (),
    "REAL|FLOA|DOUB": (columns.parse_float,),
    "BOOL": (columns.parse_boolean, *_NUMERIC_PARSERS),
    "DATETIME|TIMESTAMP": (
        columns.parse_naive_datetime,
        columns.parse_aware_datetime,
        columns.parse_date,
        *_NUMERIC_PARSERS,
    ),
    "DATE": (
        columns.parse_date,
        columns.parse_naive_datetime,
        columns.parse_aware_datetime,
        *_NUMERIC_PARSERS,
    ),
    "NUM|DEC": _NUMERIC_PARSERS,
}


class Sqlite(Session):
    scheme, module, extra = "sqlite+pysqlite", "sqlite3", ""
    driver_pattern = r"org\.sqlite\.JDBC|sqlite3?"
    # SQLite treats a double-quoted token as a string if it cannot be an identifier.
    syntax = SqlSyntax(text=r'"(?=[^"]*\#\{)(?:[^"]|"")*+"', name=r"`(?:[^`]|``)*+`|\[[^]]*\]")
    begin_statements = ("BEGIN",)
    unbounded_limit_clause = " LIMIT -1"
    max_parameters = 999

    @classmethod
    def translate_url(cls, url: URL) -> URL:
        urls.normalize_parameters(url, {}, _IGNORED_PARAMETERS)
        if url.host or urls.get_sqlite_path(url) in ("", ":memory:"):
            raise Refused("missing file path; use sqlite:///name.db or jdbc:sqlite:name.db")
        return URL.create("sqlite", database=urls.get_sqlite_path(url))

    def _create_engine(self) -> Engine:
        path = Path(self.url.database or "")
        if not path.is_file():
            raise FileNotFoundError(f"file not found: {path}")
        uri = f"{path.absolute().as_uri()}?mode=ro"
        return self._create_engine_for_url(
            self.url,
            creator=lambda: sqlite3.connect(uri, timeout=CONNECT_TIMEOUT_SECONDS, uri=True),
        )

    def _format_placeholder(self, number: int, parameter: Parameter) -> str:
        return f"{parameter.prefix} ?"

    def _adapt_value(self, value: object) -> object:
        # Use the format of SQLite's date and time functions.
        return str(super()._adapt_value(value)) if isinstance(value, datetime) else value

    def _get_columns(self, cursor: Any) -> list[Column]:
        names = [column[0] for column in cursor.description]
        # The driver does not report declared types, so read them from a temporary in-memory view.
        cursor.execute(f"CREATE TEMP VIEW _reshelve AS {' NULL '.join(self.query.fragments)}")
        declared_types = [
            row[2].upper() for row in cursor.execute("PRAGMA temp.table_info(_reshelve)")
        ]
        if "BLOB" in declared_types:
            # SQLite 3.41 and later also report BLOB for a column that has no declared type.
            source_columns = _find_source_columns(cursor, "SELECT * FROM temp._reshelve")
            untyped_names = {name.lower() for name, type_name in source_columns if not type_name}
            has_blob = any(type_name.upper() == "BLOB" for _, type_name in source_columns)
            declared_types = [
                ""
                if type_name == "BLOB" and (name.lower() in untyped_names or not has_blob)
                else type_name
                for name, type_name in zip(names, declared_types, strict=True)
            ]
        cursor.execute("DROP VIEW temp._reshelve")
        return [
            _build_column(name, type_name)
            for name, type_name in zip(names, declared_types, strict=True)
        ]


def _find_source_columns(cursor: sqlite3.Cursor, query: str) -> list[tuple[str, str]]:
    """Return the name and the declared type of each table column that `query` reads."""
    reads: set[tuple[str | None, str | None]] = set()

    def record_read(action: int, table: str | None, column: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ:
            reads.add((table, column))
        return sqlite3.SQLITE_OK

    cursor.connection.set_authorizer(record_read)
    try:
        cursor.execute(f"EXPLAIN {query}")
    finally:
        cursor.connection.set_authorizer(None)
    lookup = """
        SELECT c.name, c.type FROM sqlite_master AS t, pragma_table_xinfo(t.name) AS c
        WHERE t.type = 'table' AND t.name = ? AND c.name = ?
    """
    return [row for read in reads for row in cursor.execute(lookup, read).fetchall()]


def _build_column(name: str, declared_type: str) -> Column:
    # A subquery appends `:N` to duplicate column names.
    name = re.sub(r":\d+$", "", name)
    for type_pattern, parsers in _PARSERS_BY_DECLARED_TYPE.items():
        if re.search(type_pattern, declared_type):
            return Column(name, parsers, binary=bool(re.search("BLOB|BINARY", declared_type)))
    return Column(name, _NUMERIC_PARSERS, undeclared=True)
