"""MySQL and MariaDB, through PyMySQL."""

import ssl
from collections.abc import Mapping
from typing import Any

from sqlalchemy import URL, Engine

from reshelve.databases import columns, urls
from reshelve.databases.columns import Column, Parser
from reshelve.databases.query import Parameter, SqlSyntax
from reshelve.databases.session import CONNECT_TIMEOUT_SECONDS, Session
from reshelve.errors import Refused

_TLS_FILE_PARAMETERS = ("ssl_ca", "ssl_cert", "ssl_key")
_PARAMETERS = {
    **urls.build_identity_map(
        "unix_socket", "charset", "collation", "connect_timeout", "read_timeout"
    ),
    **urls.build_identity_map(
        *_TLS_FILE_PARAMETERS, "ssl", "ssl_mode", "ssl_disabled", "useSSL", "requireSSL"
    ),
    **urls.build_identity_map("ssl_verify_cert", "ssl_verify_identity", "trustServerCertificate"),
    "ssl_check_hostname": "ssl_verify_identity",
    "sslMode": "ssl_mode",
    "serverSslCert": "ssl_ca",
    "verifyServerCertificate": "ssl_verify_cert",
    "connectionCollation": "collation",
}
_IGNORED_PARAMETERS = (
    *("allowPublicKeyRetrieval", "autoReconnect", "cachePrepStmts", "characterEncoding"),
    *("connectionTimeZone", "connectTimeout", "defaultFetchSize", "rewriteBatchedStatements"),
    *("serverTimezone", "tinyInt1isBit", "useCursorFetch", "useLegacyDatetimeCode"),
    *("useServerPrepStmts", "useUnicode", "zeroDateTimeBehavior"),
)
_TLS_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_MARIADB_TLS_MODES = {"disable": "disabled", "trust": "required", "verify_full": "verify_identity"}
_DECIMAL_TYPES, _STRING_TYPES, _BIT_TYPE, _BINARY_CHARSET = (0, 246), (15, *range(249, 255)), 16, 63
_PARSERS_BY_TYPE: dict[int, Parser] = {
    **dict.fromkeys((1, 2, 3, 8, 9, 13), columns.parse_integer),
    **dict.fromkeys((4, 5), columns.parse_float),
    7: columns.parse_utc_datetime,
    10: columns.parse_date,
    12: columns.parse_naive_datetime,
}


class MySql(Session):
    scheme, module, extra = "mysql+pymysql", "pymysql", "mysql"
    driver_pattern = r"(com\.mysql(\.cj)?|org\.mariadb)\.jdbc\.Driver|mysql|mariadb|pymysql"
    syntax = SqlSyntax(
        comment=r"\#(?!\{)[^\n]*",
        text=r"""[nN]?'(?:[^'\\]|''|\\.)*+'|"(?:[^"\\]|""|\\.)*+\"""",
        name="`(?:[^`]|``)*+`",
        backslashes="",
    )
    begin_statements = (
        # The server disconnects a client that reads no rows for net_write_timeout seconds.
        "SET time_zone = '+00:00', net_write_timeout = 3600",
        "START TRANSACTION READ ONLY",
    )
    unbounded_limit_clause = f" LIMIT {2**63 - 1}"

    @classmethod
    def translate_url(cls, url: URL) -> URL:
        parameters = urls.normalize_parameters(url, _PARAMETERS, _IGNORED_PARAMETERS)
        mode = _get_tls_mode(parameters, url.drivername)
        retained_parameters = {
            key: value
            for key, value in parameters.items()
            if key in _TLS_FILE_PARAMETERS or not _is_tls_parameter(key)
        }
        return url.set(
            query={
                "connect_timeout": str(CONNECT_TIMEOUT_SECONDS),
                **retained_parameters,
                "ssl_mode": mode,
            }
        )

    def _create_engine(self) -> Engine:
        from pymysql.converters import encoders

        parameters = {key: str(value) for key, value in self.url.query.items()}
        url = self.url.difference_update_query(filter(_is_tls_parameter, parameters))
        date_converters = dict.fromkeys((7, 10, 12), _convert_zero_date)
        # PyMySQL encodes a `str` password as Latin-1, so pass UTF-8 bytes.
        password = (self.url.password or "").encode()
        connect_args = {
            **_build_tls_arguments(parameters),
            "password": password,
            "conv": encoders | date_converters,
        }
        return self._create_engine_for_url(url, connect_args=connect_args)

    def _create_cursor(self) -> Any:
        from pymysql.cursors import SSCursor

        return self.connection.cursor(SSCursor)

    def _discard_results(self, cursor: Any) -> None:
        # On close, PyMySQL reads all remaining rows, even from a lost connection.
        if cursor._result is not None and cursor._result.unbuffered_active:
            cursor._result.unbuffered_active = False
            self.connection.close()

    def _format_placeholder(self, number: int, parameter: Parameter) -> str:
        if parameter.prefix.lower() in ("", "interval"):
            return f"{parameter.prefix} %s"
        return f"CAST(%s AS {parameter.prefix.upper().replace('TIMESTAMP', 'DATETIME(6)')})"

    def _escape_sql(self, sql: str) -> str:
        return sql.replace("%", "%%")

    def _format_error(self, error: BaseException) -> str:
        return ": ".join(str(part) for part in error.args if part)

    def _get_columns(self, cursor: Any) -> list[Column]:
        result_columns = []
        # `cursor.description` does not distinguish TEXT from BLOB.
        for field in cursor._result.fields:
            type_code = field.type_code
            parsers = [_PARSERS_BY_TYPE[type_code]] if type_code in _PARSERS_BY_TYPE else []
            if type_code in _DECIMAL_TYPES:
                parsers += columns.get_decimal_parsers(field.length, field.scale)
            elif type_code == _BIT_TYPE and field.length == 1:
                parsers.append(columns.parse_boolean)
            # An untyped NULL, such as a sample parameter value, has type BINARY(0).
            binary = (
                type_code in _STRING_TYPES
                and field.charsetnr == _BINARY_CHARSET
                and field.length > 0
            )
            result_columns.append(Column(field.name, parsers, binary))
        return result_columns


def _convert_zero_date(text: str) -> str | None:
    return None if text.startswith("0000-00-00") else text


def _is_tls_parameter(key: str) -> bool:
    return "ssl" in key.lower() or key == "trustServerCertificate"


def _get_tls_mode(parameters: Mapping[str, str], dialect: str) -> str:
    """Return the `_TLS_MODES` value that the URL `parameters` of any supported driver request."""
    if "ssl_mode" in parameters:
        mode = parameters["ssl_mode"].lower().replace("-", "_")
        if (mode := _MARIADB_TLS_MODES.get(mode, mode)) not in _TLS_MODES:
            raise Refused(f'the parameter "sslMode" must be one of {", ".join(_TLS_MODES)}')
        return mode
    flags = {
        key: urls.parse_boolean_parameter(key, value)
        for key, value in parameters.items()
        if _is_tls_parameter(key) and key not in _TLS_FILE_PARAMETERS
    }
    trusts_certificate = (
        flags.get("trustServerCertificate") or flags.get("ssl_verify_cert") is False
    )
    verifies_certificate = not trusts_certificate and (
        "ssl_ca" in parameters or (dialect == "mariadb" and flags.get("useSSL"))
    )
    if flags.get("ssl_verify_identity", verifies_certificate):
        return "verify_identity"
    if flags.get("ssl_verify_cert") or verifies_certificate:
        return "verify_ca"
    if (
        any(map(flags.get, ("ssl", "useSSL", "requireSSL")))
        or parameters.keys() & _TLS_FILE_PARAMETERS
    ):
        return "required"
    is_disabled = flags.get("ssl_disabled") or False in (flags.get("ssl"), flags.get("useSSL"))
    return "disabled" if is_disabled else "preferred"


def _build_tls_arguments(parameters: Mapping[str, str]) -> dict[str, object]:
    """Return the PyMySQL connection arguments for `parameters["ssl_mode"]`."""
    mode = parameters["ssl_mode"]
    if mode in ("disabled", "preferred"):
        return {"ssl_disabled": mode == "disabled"}
    context = ssl.create_default_context(cafile=parameters.get("ssl_ca"))
    context.check_hostname = mode == "verify_identity"
    context.verify_mode = ssl.CERT_NONE if mode == "required" else ssl.CERT_REQUIRED
    if "ssl_cert" in parameters:
        context.load_cert_chain(parameters["ssl_cert"], parameters.get("ssl_key"), password="")
    return {"ssl": context}
