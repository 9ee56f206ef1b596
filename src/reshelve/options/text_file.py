"""Readers for user-provided text files."""

import json
from pathlib import Path

from reshelve.errors import Refused, format_error


def read_text(path: Path, max_bytes: int = 256_000_000) -> str:
    """Return the UTF-8, UTF-16 or UTF-32 text at `path`, with line endings normalized to LF."""
    try:
        if path.stat().st_size > max_bytes:
            raise Refused(
                f"the file exceeds the limit of {max_bytes // 10**6:,} MB; check the path"
            )
        raw = path.read_bytes()
    except OSError as error:
        raise Refused(f"cannot read the file: {format_error(error)}; check the path") from None

    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        encoding = error.encoding.upper()
        raise Refused(f"line {line} is not {encoding}; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines at `path`, stripped and unquoted."""
    # Explorer's "Copy as path" and spreadsheets put quotes around an item.
    lines = [line.strip() for line in read_text(path).split("\n")]
    items = [
        raw_line[1:-1].replace('""', '"').strip()
        if raw_line[:1] == raw_line[-1:] == '"'
        else raw_line
        for raw_line in lines
    ]
    if not any(items):
        raise Refused("the file contains no items; write one item per line")
    return list(filter(None, items))
