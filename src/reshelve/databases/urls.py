"""Parses JDBC and SQLAlchemy URLs. Errors never quote a URL, which may contain a password."""

import re
from collections.abc import Collection, Mapping
from urllib.parse import unquote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from reshelve.errors import Refused, suggest_alternative

_DIALECTS = {
    **{name: name for name in ("mariadb", "mssql", "mysql", "oracle", "postgresql", "sqlite")},
    "postgres": "postgresql",
    "sqlserver": "mssql",
}
_PROPERTY_PATTERN = r"\s*(?:([^=;]+?)\s*=\s*(?:\{((?:[^}]|\}\})*+)\}|([^;]*?)))?\s*(?:;|\Z)"
_INVALID_URL_MESSAGE = (
    "invalid URL; expected postgresql://host:5432/name or jdbc:postgresql://host/name"
)


def parse_url(text: str) -> URL:
    """Parse `text` into a URL whose `drivername` is the dialect; parameters are not renamed."""
    match = re.fullmatch(r"(?is)\s*(jdbc:)?([a-z]\w*)(?:\+\w+)?:(.*?)\s*", text)
    if not match:
        raise Refused(_INVALID_URL_MESSAGE)
    is_jdbc, name, subname = bool(match[1]), match[2].lower(), match[3]
    if name not in _DIALECTS:
        raise Refused(f'unknown database type "{name}"; {suggest_alternative(name, _DIALECTS)}')
    dialect = _DIALECTS[name]
    try:
        if is_jdbc and dialect in _JDBC_PARSERS:
            url = _JDBC_PARSERS[dialect](subname)
        else:
            omits_host = is_jdbc and not subname.startswith("//")
            url = make_url(f"{dialect}:{'//localhost/' if omits_host else ''}{subname}")
    except ArgumentError, ValueError:
        raise Refused(_INVALID_URL_MESSAGE) from None
    if "@" in (url.host or ""):
        raise Refused(
            "the URL contains more than one @; use the password option, or encode @ as %40"
        )
    keys_by_lowercase = {key.lower(): key for key in url.query}
    if len(keys_by_lowercase) < len(url.query) or not all(
        isinstance(v, str) for v in url.query.values()
    ):
        raise Refused("the URL contains a duplicate parameter; remove the duplicate")
    for key, part in (("user", "username"), ("username", "username"), ("password", "password")):
        if key in keys_by_lowercase:
            url = url.set(**{part: url.query[keys_by_lowercase[key]]})  # type: ignore[arg-type]
            url = url.difference_update_query([keys_by_lowercase[key]])
    return url


def _parse_sql_server_url(subname: str) -> URL:
    server, _, properties = subname.partition(";")
    match = re.fullmatch(r"//(\[[^]]*\]|[^:\\]*)(?:\\([^:]+))?(?::(\d+))?", server)
    if not match or not re.fullmatch(f"(?:{_PROPERTY_PATTERN})*+", properties):
        raise ValueError
    query = {"instanceName": match[2]} if match[2] else {}
    for key, braced_value, plain_value in re.findall(_PROPERTY_PATTERN, properties):
        query |= {key: braced_value.replace("}}", "}") or plain_value} if key else {}
    port = int(match[3]) if match[3] else None
    return URL.create("mssql", host=match[1].strip("[]") or None, port=port, query=query)


def _parse_oracle_url(subname: str) -> URL:
    match = re.fullmatch(r'(?is)(?:thin|oci8?):(?:([^/@]+)/(?:"([^"]*)"|(.*)))?@(.+)', subname)
    if not match:
        raise ValueError
    base_url = URL.create("oracle", match[1], match[2] or match[3])
    if sid := re.fullmatch(r"(?://)?([\w.-]+):(\d+):([\w.$#]+)", match[4]):
        return base_url.set(host=sid[1], port=int(sid[2]), database=sid[3])
    # A service name, connect descriptor or TNS alias; the driver parses these.
    return base_url.set(query={"dsn": match[4]})


def _parse_sqlite_url(subname: str) -> URL:
    path, _, query = subname.partition("?")
    return URL.create("sqlite", database=path).update_query_string(query)


_JDBC_PARSERS = {
    "mssql": _parse_sql_server_url,
    "oracle": _parse_oracle_url,
    "sqlite": _parse_sqlite_url,
}


def get_sqlite_path(url: URL) -> str:
    path = url.database or ""
    return unquote(re.sub("^file:(//)?", "", path)) if path.startswith("file:") else path


def normalize_parameters(
    url: URL, supported: Mapping[str, str], ignored: Collection[str]
) -> dict[str, str]:
    """Return the parameters of `url`, renamed by `supported`; raise `Refused` for unknown ones.

    Those in `ignored` only tune a JDBC driver, and are dropped.
    """
    names = {name.lower(): driver_name for name, driver_name in supported.items()}
    ignored_names = {name.lower() for name in ignored}
    for key in url.query:
        if key.lower() not in names and key.lower() not in ignored_names:
            raise Refused(
                f'the parameter "{key}" is not supported; {suggest_alternative(key, supported)}'
            )
    return {
        names[parameter.lower()]: str(value)
        for parameter, value in url.query.items()
        if parameter.lower() in names
    }


def parse_boolean_parameter(name: str, value: str) -> bool:
    if value.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise Refused(f'the parameter "{name}" must be true or false')
    return value.lower() in ("true", "yes", "1")


def build_identity_map(*names: str) -> dict[str, str]:
    return {name: name for name in names}
