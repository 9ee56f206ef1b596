"""MIME types by file extension, the same on every machine."""

import mimetypes
from functools import cache

import polars as pl

_OOXML = "application/vnd.openxmlformats-officedocument."
_ODF = "application/vnd.oasis.opendocument."
# Common on office shares, and missing from Python's table in some or all versions.
_EXTRA_TYPES = {
    "7z": "application/x-7z-compressed",
    "bmp": "image/bmp",
    "bz2": "application/x-bzip2",
    "dmg": "application/x-apple-diskimage",
    "docm": "application/vnd.ms-word.document.macroenabled.12",
    "docx": _OOXML + "wordprocessingml.document",
    "dotx": _OOXML + "wordprocessingml.template",
    "dwg": "image/vnd.dwg",
    "epub": "application/epub+zip",
    "gz": "application/gzip",
    "ics": "text/calendar",
    "iso": "application/x-iso9660-image",
    "log": "text/plain",
    "m4a": "audio/mp4",
    "mbox": "application/mbox",
    "md": "text/markdown",
    "mdb": "application/x-msaccess",
    "mpp": "application/vnd.ms-project",
    "msg": "application/vnd.ms-outlook",
    "odg": _ODF + "graphics",
    "odp": _ODF + "presentation",
    "ods": _ODF + "spreadsheet",
    "odt": _ODF + "text",
    "potx": _OOXML + "presentationml.template",
    "ppsx": _OOXML + "presentationml.slideshow",
    "pptm": "application/vnd.ms-powerpoint.presentation.macroenabled.12",
    "pptx": _OOXML + "presentationml.presentation",
    "pst": "application/vnd.ms-outlook-pst",
    "rar": "application/vnd.rar",
    "rtf": "application/rtf",
    "tgz": "application/gzip",
    "vsd": "application/vnd.visio",
    "vsdx": "application/vnd.ms-visio.drawing",
    "webp": "image/webp",
    "wmv": "video/x-ms-wmv",
    "xlsb": "application/vnd.ms-excel.sheet.binary.macroenabled.12",
    "xlsm": "application/vnd.ms-excel.sheet.macroenabled.12",
    "xlsx": _OOXML + "spreadsheetml.sheet",
    "xltx": _OOXML + "spreadsheetml.template",
    "xz": "application/x-xz",
}


@cache
def _get_types_by_extension() -> dict[str, str]:
    # A new instance has only Python's built-in table, without the system's registered types.
    standard_types = mimetypes.MimeTypes().types_map[True]
    return {
        extension[1:].lower(): media_type for extension, media_type in standard_types.items()
    } | _EXTRA_TYPES


def get_media_type(name: pl.Expr) -> pl.Expr:
    media_types = _get_types_by_extension()
    extension = name.str.tail(8).str.extract(r"\.[^.]*$", 0).str.slice(1).str.to_lowercase()
    # With `gather`, all rows of a type share one string buffer.
    index = extension.cast(pl.Enum(list(media_types)), strict=False).to_physical()
    return pl.lit(pl.Series(list(media_types.values()))).gather(index)
