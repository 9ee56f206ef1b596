"""Redact the paths of zip entries, keeping distinct paths distinct."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from reshelve.content.containers.zip import Entry, decode_entry_name
from reshelve.redaction import RedactionState, charsets, escapes
from reshelve.redaction.offset_map import MappedText, SourceEditor
from reshelve.redaction.terms import MARK

#: The mark for a name in a legacy code page. Windows does not allow asterisks in file names.
_CODE_PAGE_MARK = "###"
_SLASH = re.compile("(/)")


class MemberName(NamedTuple):
    raw: bytes
    is_utf8: bool


def edit_member_names(entries: Sequence[Entry], state: RedactionState) -> list[MemberName]:
    """Return the redacted name of each of `entries`, with a numeric suffix on collision."""
    decoded_names = [_decode_name(entry, state) for entry in entries]
    used_paths = {
        path.casefold()
        for name, _ in decoded_names
        for path in _list_path_prefixes(name.split("/"))
    }
    assigned_paths: dict[tuple[str, str], str] = {}
    attempt_counts: Counter[str] = Counter()
    names = []
    for entry, (name, encoding) in zip(entries, decoded_names, strict=True):
        editor = SourceEditor(name, state, _SLASH)
        editor.collect_matches(
            escapes.iter_unescaped_views(MappedText(name)),
            MARK if encoding == "utf-8" else _CODE_PAGE_MARK,
        )
        parts, new_path = name.split("/"), ""
        for path, old_part, part in zip(
            _list_path_prefixes(parts), parts, editor.apply_edits().split("/"), strict=True
        ):
            if part != old_part and (path, new_path + part) not in assigned_paths:
                assigned_paths[path, new_path + part] = unused_path = _find_unused_path(
                    new_path + part, used_paths, attempt_counts
                )
                used_paths.add(unused_path.casefold())
            new_path = (
                new_path + part if part == old_part else assigned_paths[path, new_path + part]
            ) + "/"
            used_paths.add(new_path[:-1].casefold())
        if new_path[:-1] != name:
            state.dropped_texts.append(decode_entry_name(entry, state.settings))
        raw_name = new_path[:-1].encode(encoding, "surrogateescape")
        names.append(MemberName(raw_name, encoding == "utf-8" and not raw_name.isascii()))
    return names


def _decode_name(entry: Entry, state: RedactionState) -> tuple[str, str]:
    """Return the decoded name of `entry`, and the encoding to write it in."""
    name = decode_entry_name(entry, state.settings)
    for encoding in filter(None, ("utf-8", state.settings.code_page, "cp437")):
        if entry.name.decode(encoding, "replace").replace("\\", "/") == name:
            if encoding == "cp437" and (
                other_encoding := next(charsets.iter_matching_encodings(entry.name, state), None)
            ):
                return entry.name.decode(other_encoding, "surrogateescape").replace(
                    "\\", "/"
                ), other_encoding
            return name, encoding
    return name, "utf-8"


def _list_path_prefixes(parts: list[str]) -> list[str]:
    return list(accumulate(parts, "{}/{}".format))


def _find_unused_path(path: str, used_paths: set[str], attempt_counts: Counter[str]) -> str:
    """Return `path`, with a numeric suffix if it is in `used_paths`.

    `attempt_counts` records the number of suffixes already tried for each path.
    """
    (stem, extension), candidate = posixpath.splitext(path), path
    while candidate.casefold() in used_paths:
        attempt_counts[path] += 1
        candidate = f"{stem} ({attempt_counts[path] + 1}){extension}"
    return candidate
