"""The options of the BFS output."""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from reshelve.expressions.java_options import DateFormat
from reshelve.options import LocalPath
from reshelve.options.base import NonEmptyStr, StringList, ensure_list
from reshelve_connectors.bfs.profiles import (
    ProfileName,
)
from reshelve_connectors.local_output import LocalOutput


def _parse_json_option(value: object) -> object:
    try:
        return (json.loads(value) if value.strip() else {}) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None


class BfsOptions(LocalOutput):
    #: The target system whose rules apply. A document that violates them fails.
    profile: ProfileName = "alfresco"
    #: Content models, as XML files. A document that violates them fails.
    model: Annotated[
        list[LocalPath], BeforeValidator(ensure_list, json_schema_input_type=str | list[str])
    ] = []
    #: The import location, such as a site and library. It counts towards a path's length.
    destination: str = ""
    #: The format of the sidecars. Alfresco's importers read only XML.
    format: Literal["xml", "properties"] = "xml"
    #: The separator of a list's values. By default, that of a BFS source, or a comma.
    separator: NonEmptyStr | None = None
    #: True writes every field, and false only mapped ones. By default, mapped fields and a BFS
    #: source's properties.
    include_unmapped: bool | None = None
    #: Write the fields acl and inheritedAcl to the sidecars.
    inherit_acls: bool = False
    #: Write a mapped aspect even where none of its properties has a value.
    include_aspects_without_fields: bool = True
    #: The required fields of each aspect, as a table or JSON. It is omitted if any is missing.
    aspect_remove: Annotated[
        dict[NonEmptyStr, StringList],
        BeforeValidator(_parse_json_option, json_schema_input_type=str | dict[str, list[str]]),
    ] = {}
    #: A Java pattern for the values of date mappings. By default, ISO 8601 at midnight UTC.
    date_format: DateFormat | None = None
    #: A Java pattern for other times, in UTC. By default, ISO 8601 with milliseconds.
    datetime_format: DateFormat | None = None
    #: The maximum number of documents per batch directory. With 0, there is one tree.
    batch_size: Annotated[int, Field(ge=0, lt=2**31)] = 0
    #: Write each batch as a zip.
    zip: bool = False
