"""Named queries, one per SQL file.

The first line of a file describes the result. Each parameter is then declared on a line such as
`-- $limit INTEGER = 100: The maximum row count.` A parameter with no default is required.
"""

import re
from importlib.resources import files
from typing import NamedTuple

_PARAMETER_DECLARATION = re.compile(
    r"^--\s*\$(\w+)\s+([A-Za-z]+)(?:\s*=\s*('[^']*'|\S+?))?\s*(?::\s+(.*?))?\s*$", re.MULTILINE
)


class Parameter(NamedTuple):
    #: The DuckDB type name.
    type: str
    #: A SQL literal, or "" for a required parameter.
    default: str
    description: str


class Query(NamedTuple):
    description: str
    parameters: dict[str, Parameter]
    sql: str


def parse_query(sql: str) -> Query:
    first_line = sql.partition("\n")[0]
    description = first_line.lstrip("- ").strip() if first_line.startswith("--") else ""
    parameters = {
        name: Parameter(*attributes) for name, *attributes in _PARAMETER_DECLARATION.findall(sql)
    }
    return Query(description, parameters, sql)


def load_queries() -> dict[str, Query]:
    """Return the packaged queries by name, in alphabetical order."""
    sql_files = sorted(
        (entry.name, entry) for entry in files(__name__).iterdir() if entry.name.endswith(".sql")
    )
    return {
        name.removesuffix(".sql"): parse_query(file.read_text("utf-8")) for name, file in sql_files
    }
