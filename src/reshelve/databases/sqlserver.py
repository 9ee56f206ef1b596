"""SQL Server, through Microsoft's mssql-python."""

import datetime
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from sqlalchemy import URL, Engine

from reshelve.databases import columns, urls
from reshelve.databases.columns import Column, Parser
from reshelve.databases.query import Parameter, SqlSyntax
from reshelve.databases.session import CONNECT_TIMEOUT_SECONDS, ParameterValues, Rows, Session

_BOOLEAN_PARAMETERS = (
    "Encrypt",
    "TrustServerCertificate",
    "Trusted_Connection",
    "MultiSubnetFailover",
)
_PARAMETERS = {
    **urls.build_identity_map(
        *_BOOLEAN_PARAMETERS, "HostnameInCertificate", "ServerCertificate", "ServerSPN"
    ),
    **urls.build_identity_map(
        "Authentication", "ApplicationIntent", "database", "instanceName", "port"
    ),
    "databaseName": "database",
    "integratedSecurity": "Trusted_Connection",
    "portNumber": "port",
    "serverName": "host",
}
_IGNORED_PARAMETERS = (
    *("applicationName", "charset", "driver", "loginTimeout", "responseBuffering"),
    *("selectMethod", "sendStringParametersAsUnicode"),
)
_PARSERS_BY_CLASS: dict[type, tuple[Parser, ...]] = {
    bool: (columns.parse_boolean,),
    int: (columns.parse_integer,),
    float: (columns.parse_float,),
    datetime.date: (columns.parse_date,),
    datetime.datetime: (columns.parse_naive_datetime, columns.parse_aware_datetime),
}


class SqlServer(Session):
    scheme, module, extra = "mssql+mssqlpython", "mssql_python", "sqlserver"
    driver_pattern = r"com\.microsoft\.sqlserver\.jdbc\.SQLServerDriver|sqlserver|mssql"
    # SQL Server has no read-only transaction, and needs no semicolon between statements.
    syntax = SqlSyntax(
        name=r"\[(?:[^]]|\]\])*+\]",
        forbidden=(
            *("ALTER", "BACKUP", "BEGIN", "CHECKPOINT", "COMMIT", "CREATE", "DBCC", "DELETE"),
            *("DENY", "DROP", "EXEC", "EXECUTE", "GRANT", "INSERT", "KILL", "RECONFIGURE"),
            *("RESTORE", "REVOKE", "ROLLBACK", "SET", "SHUTDOWN", "TRUNCATE", "UPDATE"),
            *("UPDATETEXT", "USE", "WRITETEXT"),
        ),
    )
    #: The server allows 2,100 per request, and the driver uses a few.
    max_parameters = 2_000

    @classmethod
    def translate_url(cls, url: URL) -> URL:
        parameters = urls.normalize_parameters(url, _PARAMETERS, _IGNORED_PARAMETERS)
        for name in parameters.keys() & _BOOLEAN_PARAMETERS:
            if name != "Encrypt" or parameters[name].lower() not in (
                "strict",
                "mandatory",
                "optional",
            ):
                parameters[name] = (
                    "yes" if urls.parse_boolean_parameter(name, parameters[name]) else "no"
                )
        host = parameters.pop("host", url.host or "localhost")
        if instance := parameters.pop("instanceName", None):
            host += f"\\{instance}"
        port = int(parameters.pop("port")) if "port" in parameters else url.port
        database = parameters.pop("database", url.database)
        return url.set(host=host, port=port, database=database, query=parameters)

    def _create_engine(self) -> Engine:
        return self._create_engine_for_url(
            self.url, connect_args={"timeout": CONNECT_TIMEOUT_SECONDS}
        )

    def _format_placeholder(self, number: int, parameter: Parameter) -> str:
        return f"{parameter.prefix} ?"

    def describe_columns(self, sample: ParameterValues) -> list[Column]:
        """Execute the query itself, since a subquery cannot have WITH or ORDER BY here."""
        with self._execute_sql(self._render_sql(), [sample]) as cursor:
            return self._get_columns(cursor)

    def iter_row_batches(self, batch: Sequence[ParameterValues], fetch_size: int) -> Iterator[Rows]:
        """Send `batch` as one request, which returns a result set per parameter set."""
        with self._execute_sql(";\n".join([self._render_sql()] * len(batch)), batch) as cursor:
            for index in range(len(batch)):
                if index and not cursor.nextset():
                    raise EOFError("a result set is missing")
                while rows := cursor.fetchmany(fetch_size):
                    yield [(index, *row) for row in rows]

    def _get_columns(self, cursor: Any) -> list[Column]:
        return [
            Column(
                name,
                columns.get_decimal_parsers(precision, scale)
                if python_type is Decimal
                else _PARSERS_BY_CLASS.get(python_type, ()),
                binary=python_type is bytes,
            )
            for name, python_type, _, _, precision, scale, _ in cursor.description
        ]
