"""PostgreSQL, through psycopg."""

import re
from functools import cached_property
from typing import Any

from sqlalchemy import URL

from reshelve.databases import columns, urls
from reshelve.databases.columns import Column, Parser
from reshelve.databases.query import Parameter, SqlSyntax
from reshelve.databases.session import (
    CONNECT_TIMEOUT_SECONDS,
    DatabaseError,
    ParameterValues,
    Session,
)

_PARAMETERS = {
    **urls.build_identity_map(
        "host", "port", "options", "passfile", "service", "ssl", "currentSchema"
    ),
    **urls.build_identity_map(
        "sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl"
    ),
    **urls.build_identity_map(
        "gssencmode", "channel_binding", "require_auth", "target_session_attrs"
    ),
    **urls.build_identity_map("application_name", "connect_timeout"),
    "ApplicationName": "application_name",
    "channelBinding": "channel_binding",
    "connectTimeout": "connect_timeout",
    "loginTimeout": "connect_timeout",
}
_IGNORED_PARAMETERS = (
    *("defaultRowFetchSize", "prepareThreshold", "readOnly", "reWriteBatchedInserts"),
    *("stringtype", "tcpKeepAlive", "client_encoding"),
)
_BYTEA_OID, _NUMERIC_OID = 17, 1700
_PARSERS_BY_OID: dict[int, Parser] = {
    16: columns.parse_boolean,
    **dict.fromkeys((20, 21, 23), columns.parse_integer),
    **dict.fromkeys((700, 701), columns.parse_float),
    1082: columns.parse_date,
    1114: columns.parse_naive_datetime,
    1184: columns.parse_aware_datetime,
}


class PostgreSql(Session):
    scheme, module, extra = "postgresql+psycopg", "psycopg", "postgresql"
    driver_pattern = r"org\.postgresql\.Driver|postgresql|psycopg2?"
    syntax = SqlSyntax(
        text=r"[eE]'(?:[^'\\]|''|\\.)*+'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$", backslashes="[eE]"
    )
    begin_statements = (
        # By default a cursor's plan is optimized for its first rows, and JIT compilation of a batch
        # takes far longer than its execution.
        "SET TRANSACTION READ ONLY; SET LOCAL cursor_tuple_fraction = 1; "
        "SELECT set_config(name, 'off', true) FROM pg_settings WHERE name = 'jit'; "
        "SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO'; SET LOCAL extra_float_digits = 3",
    )

    @classmethod
    def translate_url(cls, url: URL) -> URL:
        parameters = urls.normalize_parameters(url, _PARAMETERS, _IGNORED_PARAMETERS)
        # In the JDBC driver, ssl=true verifies the certificate and the host name.
        if "ssl" in parameters and urls.parse_boolean_parameter("ssl", parameters.pop("ssl")):
            parameters.setdefault("sslmode", "verify-full")
        if schema := parameters.pop("currentSchema", None):
            path = re.sub(r"[\\ ]", r"\\\g<0>", schema)
            parameters["options"] = f"{parameters.get('options', '')} -c search_path={path}".strip()
        defaults = {"connect_timeout": str(CONNECT_TIMEOUT_SECONDS), "client_encoding": "utf8"}
        return url.set(query=defaults | parameters)

    @cached_property
    def _text_parameter_indexes(self) -> set[int]:
        """The indexes of parameters whose type the server cannot infer, as in `concat()`."""
        return set()

    def _format_placeholder(self, number: int, parameter: Parameter) -> str:
        is_text = (number - 1) % len(self.query.parameters) in self._text_parameter_indexes
        sql_type = parameter.prefix or ("text" if is_text else "")
        return f"CAST(${number} AS {sql_type})" if sql_type else f"${number}"

    def describe_columns(self, sample: ParameterValues) -> list[Column]:
        while True:
            try:
                return super().describe_columns(sample)
            except DatabaseError as error:
                untyped_match = re.fullmatch(r"42P18: .*\$(\d+).*", str(error))
                if not untyped_match or int(untyped_match[1]) - 1 in self._text_parameter_indexes:
                    raise
                self._text_parameter_indexes.add(int(untyped_match[1]) - 1)
                self.begin_transaction()

    def _format_error(self, error: BaseException) -> str:
        sqlstate = getattr(error, "sqlstate", None)
        return f"{sqlstate}: {error}" if sqlstate else str(error)

    def _adapt_value(self, value: object) -> object:
        from psycopg.types.numeric import Int4

        # Bind as integer, like a literal. The driver's default, smallint, overflows in arithmetic.
        if type(value) is int and abs(value) < 2**31:
            return Int4(value)
        return value

    def _create_cursor(self) -> Any:
        from psycopg import RawServerCursor
        from psycopg.types.string import TextLoader

        # Only a named cursor keeps its rows on the server until they are fetched.
        cursor = RawServerCursor(self.connection, "reshelve")
        for type_info in cursor.adapters.types:
            for oid in {type_info.oid, type_info.array_oid} - {_BYTEA_OID}:
                cursor.adapters.register_loader(oid, TextLoader)
        return cursor

    def _get_columns(self, cursor: Any) -> list[Column]:
        result_columns = []
        for column in cursor.description:
            oid = column.type_code
            parsers = [_PARSERS_BY_OID[oid]] if oid in _PARSERS_BY_OID else []
            if oid == _NUMERIC_OID:
                parsers += columns.get_decimal_parsers(column.precision, column.scale)
            result_columns.append(Column(column.name, parsers, oid == _BYTEA_OID))
        return result_columns
