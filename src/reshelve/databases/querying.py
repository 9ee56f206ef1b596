"""The base class of the stages and sources that run a query."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from reshelve.databases.options import QueryOptions

if TYPE_CHECKING:
    from reshelve.databases.database import Database


class DatabaseMixin(QueryOptions):
    @cached_property
    def _database(self) -> Database:
        from reshelve.databases.database import Database

        return Database(self)
