"""Binding of query parameters as DuckDB variables, so that values never enter the SQL text."""

import re
from collections.abc import Mapping
from typing import Any

import duckdb

import reshelve_queries
from reshelve.errors import Refused, suggest_alternative

_PARAMETER_REFERENCE = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'[^']*'|"[^"]*"|\$\$.*?\$\$|\$([A-Za-z_]\w*)""", re.DOTALL
)


def bind_parameters(
    connection: duckdb.DuckDBPyConnection, sql: str, parameters: Mapping[str, Any]
) -> str:
    """Set a variable for each of `parameters`, and return `sql` with `$name` reading it.

    Unlike a prepared statement, the resulting query can stream its rows.
    """
    declared_parameters = reshelve_queries.parse_query(sql).parameters
    parameter_names = [
        name
        for name in dict.fromkeys([*declared_parameters, *_PARAMETER_REFERENCE.findall(sql)])
        if name
    ]
    errors = [
        f'no parameter "{name}"; '
        + (
            suggest_alternative(name, parameter_names)
            if parameter_names
            else "the query has no parameters"
        )
        for name in parameters
        if name not in parameter_names
    ]
    for name in parameter_names:
        sql_type, default, _ = declared_parameters.get(name, ("", "", ""))
        if name not in parameters and not default:
            errors.append(f'the parameter "{name}" has no default; pass {name}=...')
            continue
        value, values = ("?", [parameters[name]]) if name in parameters else (default, [])
        try:
            connection.execute(
                f'SET VARIABLE "{name}" = ({value}){sql_type and "::" + sql_type}', values
            )
        except duckdb.Error:
            errors.append(f"{name} = {parameters.get(name, default)}: should be of type {sql_type}")
    if errors:
        raise Refused(*errors)
    return _PARAMETER_REFERENCE.sub(
        lambda match: f"getvariable('{match[1]}')" if match[1] else match[0], sql
    )
