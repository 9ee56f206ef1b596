"""The document API for scripts. Each language generates its methods from these tables."""

import json
from dataclasses import dataclass
from typing import Literal

_METHOD_GROUPS = {
    "getId getReference": ("get", "id"),
    "getSourcePath": ("get", "source_path"),
    "getKind": ("get", "kind"),
    "getFileLength": ("get", "size"),
    "getFileName": ("get", "name"),
    "setFileName": ("set", "name"),
    "getPath getParentPath": ("get", "path"),
    "setPath setParentPath": ("set", "path"),
    "getMimeType": ("get", "mime_type"),
    "setMimeType": ("set", "mime_type"),
    "getObjectType": ("get", "object_type"),
    "setObjectType": ("set", "object_type"),
    "getCreatedDate": ("getDate", "created"),
    "setCreatedDate": ("setDate", "created"),
    "getModifiedDate": ("getDate", "modified"),
    "setModifiedDate": ("setDate", "modified"),
    "getContent": ("content", ""),
    "getFieldNames": ("names", ""),
    "getSingleField getFieldValue": ("first", ""),
    "getMultiField getFieldValues": ("all", ""),
    "hasField": ("has", ""),
    "countField": ("count", ""),
    "addSingleField setFieldValue": ("replace", ""),
    "setFieldValues": ("replaceAll", ""),
    "addMultiField addField": ("append", ""),
    "removeField deleteField": ("remove", ""),
}
#: Each method's operation, and the fixed column that it accesses, if any.
METHODS = {
    name: definition for names, definition in _METHOD_GROUPS.items() for name in names.split()
}
FIXED_COLUMNS = tuple(dict.fromkeys(column for _, column in METHODS.values() if column))

#: The error messages that methods throw. Each is prefixed with a field name.
ERROR_MESSAGES = {
    "unknown": "is not a field of the job; list it in the stage's fields option",
    "single": "is single-valued; for multiple values, list it in the stage's fields option",
    "readOnly": "is extracted text, which a script cannot change",
    "unfit": "accepts only text, numbers, booleans and dates",
    "broken": "cannot be set to text with a truncated character",
    "needed": "requires a value",
}

#: A script's reply is a flat list of keys and values. These keys are not columns.
SKIP_KEY, ERROR_KEY, TEXT_REQUEST_KEY = "_skip", "_fault", "_wants_text"
Reply = list[str | None]


@dataclass(frozen=True)
class Field:
    name: str
    #: The field's key in a document's JSON and in a reply.
    key: str
    holds: Literal["one", "many", "text"]


@dataclass(frozen=True)
class Program:
    """A script and the settings that are the same for every document."""

    source: str
    fields: tuple[Field, ...]
    #: The field that `getContent` reads.
    content: str
    job: str
    run: str
    #: The run's start time, in milliseconds since the epoch.
    now: int
    seconds: float
    max_memory_bytes: int

    def to_setup_json(self) -> str:
        """Return the JSON from which document.js or document.lua builds the API."""
        fields = [vars(field) for field in self.fields]
        lowercase_names = [field.name.lower() for field in self.fields]
        setup = {
            "methods": METHODS,
            "complaints": ERROR_MESSAGES,
            "fields": fields,
            "byLowerCase": {
                name: field
                for name, field in zip(lowercase_names, fields, strict=True)
                if lowercase_names.count(name) == 1
            },
            "skip": SKIP_KEY,
            "wantsText": TEXT_REQUEST_KEY,
            **{name: getattr(self, name) for name in ("content", "job", "run", "now", "seconds")},
        }
        return json.dumps(setup)


class ScriptError(Exception):
    """A script failed for one document."""

    def __init__(
        self, cause: Literal["error", "time", "memory"], line: int | None = None, message: str = ""
    ) -> None:
        super().__init__(cause)
        self.cause, self.line, self.message = cause, line, message
