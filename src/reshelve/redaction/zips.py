"""Redact zip archives. A modified archive is rewritten, which removes slack between members."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reshelve.content import ExtractionError, type_detection
from reshelve.content.containers import LimitTracker
from reshelve.content.containers import zip as zips
from reshelve.content.containers.zip import Entry
from reshelve.redaction import (
    RedactionError,
    RedactionState,
    charsets,
    plain_text,
    zip_names,
    zip_slack,
)


class _RawNameZipInfo(zipfile.ZipInfo):
    """A `ZipInfo` that writes its name as raw bytes, since a legacy code page is unknown."""

    name: zip_names.MemberName

    def _encodeFilenameFlags(self) -> tuple[bytes, int]:  # noqa: N802
        return self.name.raw, self.flag_bits & ~zips.UTF8_FLAG | (
            zips.UTF8_FLAG if self.name.is_utf8 else 0
        )


def edit_zip(data: bytes, state: RedactionState) -> bytes:
    try:
        entries = list(zips.iter_zip_entries(io.BytesIO(data)))
        contents = list(_iter_redacted_contents(data, entries, state))
    except ExtractionError as error:
        raise RedactionError(f"the archive cannot be read in full: {error}") from None
    initial_count = state.counts.total()
    names = zip_names.edit_member_names(entries, state)
    infos, comment = _read_central_directory(data, len(entries))
    comments = [
        plain_text.edit_plain_text(text, state)
        for text in (*(info.comment for info in infos), comment)
    ]
    is_unchanged = state.counts.total() == initial_count and not any(
        is_changed for _, is_changed in contents
    )
    is_unchanged = is_unchanged and not any(
        charsets.record_terms_in_bytes(entry.name, state) for entry in entries
    )
    if is_unchanged and not zip_slack.has_slack(data, entries, sum(map(len, comments)), state):
        return data
    file = io.BytesIO()
    # zipfile warns about duplicate names, which the original also had.
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w") as archive:
        for index, entry in enumerate(entries):
            archive.writestr(
                _build_zip_info(entry, names[index], infos[index], comments[index]),
                contents[index][0],
            )
        archive.comment = comments[-1]
    return file.getvalue()


def _iter_redacted_contents(
    data: bytes, entries: Sequence[Entry], state: RedactionState
) -> Iterator[tuple[bytes, bool]]:
    """Yield the redacted bytes of each of `entries`, and whether they changed."""
    settings = state.settings
    members = LimitTracker(settings.limits, len(data)).iter_members(
        io.BytesIO(data), type_detection.ZIP, settings, 0
    )
    for entry in entries:
        content = io.BytesIO() if entry.is_directory else next(members).content
        if isinstance(content, ExtractionError):
            raise content
        copy = state.redact_nested(original_data := content.read())
        yield copy, copy is not original_data


def _read_central_directory(data: bytes, entry_count: int) -> tuple[list[zipfile.ZipInfo], bytes]:
    """Return the `ZipInfo` list and the comment of the archive `data`.

    If `zipfile` cannot list `entry_count` entries, return defaults: no comments or permissions.
    """
    error_types = zipfile.BadZipFile, ValueError, NotImplementedError
    with suppress(*error_types), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if len(archive.infolist()) == entry_count:
            return archive.infolist(), archive.comment
    return [zipfile.ZipInfo()] * entry_count, b""


def _build_zip_info(
    entry: Entry, name: zip_names.MemberName, original_info: zipfile.ZipInfo, comment: bytes
) -> _RawNameZipInfo:
    info = _RawNameZipInfo(name.raw.decode("latin-1"), original_info.date_time)
    info.name, info.comment = name, comment
    info.create_system, info.external_attr = (
        original_info.create_system,
        original_info.external_attr,
    )
    info.compress_type = zipfile.ZIP_DEFLATED if entry.method else zipfile.ZIP_STORED
    info.extra = b"".join(
        field
        for field_id, field in zip_slack.iter_extra_fields(entry.extra)
        if field_id in zip_slack.TIMESTAMP_FIELD_IDS and len(field) <= 36
    )
    return info
