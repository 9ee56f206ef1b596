"""The options that specify a database and a query."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from reshelve.errors import Refused
from reshelve.options.base import NonEmptyStr, Options, resolve_option_path
from reshelve.options.credentials import LazyCredential, LazyUrl, SecretUrl


def _resolve_sqlite_path(url: SecretUrl) -> SecretUrl:
    """Make a SQLite path in `url` absolute; its base is known only while the job file loads."""
    from reshelve.databases import urls

    with suppress(Refused):
        if re.match(r"(?i)\s*(jdbc:)?sqlite", url.reveal()):
            from reshelve.databases.sqlite import Sqlite

            path = resolve_option_path(
                Path(Sqlite.translate_url(urls.parse_url(url.reveal())).database or "")
            )
            return SecretUrl(f"jdbc:sqlite:{path.as_uri()}")
    return url


DatabaseUrl = Annotated[LazyUrl, AfterValidator(_resolve_sqlite_path)]


class QueryOptions(Options):
    #: A SQLAlchemy or JDBC URL of PostgreSQL, MySQL, MariaDB, SQLite, SQL Server or Oracle.
    url: DatabaseUrl | None = None
    #: Overrides the user name in the URL.
    user: LazyUrl | None = None
    #: Write `${NAME}` to read it from the environment.
    password: LazyCredential | None = None
    #: A JDBC driver's class. It is only checked against the URL.
    driver: NonEmptyStr | None = None
    #: One SELECT statement.
    query: NonEmptyStr | None = None
    #: The prefix of the field names. By default, each column's table in the query.
    table: NonEmptyStr | None = None
    #: The column that holds the file name for a binary column's content.
    id_field: NonEmptyStr | None = None
    #: The binary column that holds the content. Required if there are several.
    content_column: NonEmptyStr | None = None
