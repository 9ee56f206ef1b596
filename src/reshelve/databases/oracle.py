"""Oracle, through python-oracledb, which needs no Oracle client."""

import re
from typing import Any

from sqlalchemy import URL

from reshelve.databases import columns, urls
from reshelve.databases.columns import Column, Parser
from reshelve.databases.query import Parameter, SqlSyntax
from reshelve.databases.session import Session
from reshelve.errors import Refused

#: The supported parameters in a DSN's query string. The driver silently ignores others.
_DSN_PARAMETERS = urls.build_identity_map(
    *("expire_time", "retry_count", "retry_delay", "sdu", "transport_connect_timeout"),
    *("ssl_server_cert_dn", "ssl_server_dn_match", "wallet_location"),
)
_PARAMETERS = urls.build_identity_map(
    "dsn", "service_name", "config_dir", "wallet_location", "wallet_password"
)
_BINARY_TYPES = ("BLOB", "LONG_RAW", "RAW")
_PARSERS_BY_TYPE: dict[str, Parser] = {
    "BINARY_DOUBLE": columns.parse_float,
    "BINARY_FLOAT": columns.parse_float,
    "BOOLEAN": columns.parse_boolean,
    # The driver drops the time zone of a timestamp.
    **dict.fromkeys(
        ("DATE", "TIMESTAMP", "TIMESTAMP_TZ", "TIMESTAMP_LTZ"), columns.parse_naive_datetime
    ),
}


class Oracle(Session):
    scheme, module, extra = "oracle+oracledb", "oracledb", "oracle"
    driver_pattern = r"oracle\.jdbc(\.driver)?\.OracleDriver|oracle(db)?"
    syntax = SqlSyntax(
        text=r"[nN]?[qQ]'(?:\[.*?\]|\{.*?\}|\(.*?\)|<.*?>|(?P<mark>\S).*?(?P=mark))'"
    )
    begin_statements = ("SET TRANSACTION READ ONLY",)

    @classmethod
    def translate_url(cls, url: URL) -> URL:
        parameters = urls.normalize_parameters(url, _PARAMETERS, ("encoding", "nencoding"))
        dsn = parameters.get("dsn", "")
        urls.normalize_parameters(
            URL.create("oracle").update_query_string(dsn.partition("?")[2]), _DSN_PARAMETERS, ()
        )
        if re.search(r"(?i)(encryption|crypto_checksum)_\w+\s*=", dsn):
            raise Refused("the driver lacks Oracle native encryption; use TLS, with PROTOCOL=tcps")
        return url.set(query=parameters)

    def _create_cursor(self) -> Any:
        cursor = self.connection.cursor()
        cursor.outputtypehandler = _handle_output_type
        return cursor

    def _format_placeholder(self, number: int, parameter: Parameter) -> str:
        templates = {
            "date": "TO_DATE({}, 'YYYY-MM-DD')",
            "timestamp": "TO_TIMESTAMP({}, 'YYYY-MM-DD HH24:MI:SS.FF')",
        }
        return templates.get(parameter.prefix.lower(), parameter.prefix + " {}").format(
            f":p{number}"
        )

    def _get_columns(self, cursor: Any) -> list[Column]:
        result_columns = []
        for column in cursor.description:
            type_name = column.type_code.name.removeprefix("DB_TYPE_")
            parsers = [_PARSERS_BY_TYPE[type_name]] if type_name in _PARSERS_BY_TYPE else []
            if type_name == "NUMBER":
                parsers += columns.get_decimal_parsers(column.precision, column.scale)
            result_columns.append(Column(column.name, parsers, type_name in _BINARY_TYPES))
        return result_columns


def _handle_output_type(cursor: Any, column: Any) -> Any:
    """Fetch a NUMBER as a string, not a float, and a LOB inline to save a round trip."""
    import oracledb

    fetch_type = {
        oracledb.DB_TYPE_NUMBER: oracledb.DB_TYPE_VARCHAR,
        oracledb.DB_TYPE_BLOB: oracledb.DB_TYPE_LONG_RAW,
        oracledb.DB_TYPE_CLOB: oracledb.DB_TYPE_LONG,
        oracledb.DB_TYPE_NCLOB: oracledb.DB_TYPE_LONG_NVARCHAR,
    }.get(column.type_code)
    return fetch_type and cursor.var(fetch_type, arraysize=cursor.arraysize)
