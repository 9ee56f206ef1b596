"""Extraction with Apache Tika, either embedded as native code or on the user's server."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any
from unittest.mock import patch

from reshelve.content import ExtractionError, ExtractionResult
from reshelve.content.dates import parse_iso_date
from reshelve.content.readers import (
    DAMAGED_REASON,
    PASSWORD_REASON,
    ExtractionState,
    FatalExtractionError,
    image_filter,
    reraise_if_fatal,
)
from reshelve.content.type_detection import UNKNOWN

#: Embedded Tika returns one string of at most this many characters.
MAX_TEXT_CHARS = 100_000_000
MAX_IN_MEMORY_BYTES = 32 << 20
#: A smaller member of unknown type is application-private data, so the slow Tika call is skipped.
MIN_UNKNOWN_MEMBER_BYTES = 1024
NO_READER_REASON = "the file format is not supported"
AUDIO_VIDEO_PREFIXES, AUDIO_VIDEO_REASON = (
    ("audio/", "video/"),
    "audio and video formats are not supported",
)
UNREADABLE_REASON = "the document is corrupt or uses an unsupported format variant"
#: Tika returns the text in these containers but does not report scanned or encrypted members.
_UNVERIFIABLE_CONTAINER = re.compile(
    r"[./-](?:rar|tnef|archive|cpio|arj|debian|rpm|compress|lzma|lz4|snappy|zlib|g?tar|onenote)\b"
)
_METADATA_ONLY_TYPE = re.compile(r"dwg|vnd\.apple\.\w+\.1[38]")

Metadata = Mapping[str, str | list[str]]


def read_with_tika(state: ExtractionState) -> None:
    if state.get_size() > MAX_IN_MEMORY_BYTES and state.result.media_type.startswith(
        AUDIO_VIDEO_PREFIXES
    ):
        raise ExtractionError("unsupported", AUDIO_VIDEO_REASON)
    if (
        state.result.media_type == UNKNOWN
        and state.depth
        and state.get_size() < MIN_UNKNOWN_MEMBER_BYTES
    ):
        raise ExtractionError("unsupported", NO_READER_REASON)
    text, metadata_list = (
        _extract_on_server if state.settings.engine == "server" else _extract_in_process
    )(state)
    state.write_line(text)
    _apply_metadata(state.result, metadata_list[0])
    for index, metadata in enumerate(metadata_list):
        _record_errors(state, metadata, is_embedded=index > 0)


@cache
def _get_extractor() -> Any:
    import iscc_tika

    office_config = iscc_tika.OfficeParserConfig().set_include_deleted_content(True)
    return (
        iscc_tika.Extractor()
        .set_extract_string_max_length(MAX_TEXT_CHARS)
        .set_ocr_config(iscc_tika.TesseractOcrConfig().set_skip_ocr(True))
        .set_pdf_config(
            iscc_tika.PdfParserConfig().set_ocr_strategy(iscc_tika.PdfOcrStrategy.NO_OCR)
        )
        .set_office_config(office_config.set_include_headers_and_footers(True))
    )


def _extract_in_process(state: ExtractionState) -> tuple[str, list[Metadata]]:
    try:
        extractor = _get_extractor()
    except ImportError:
        raise ExtractionError(
            "unsupported", "the file format requires Tika, which is not installed"
        ) from None
    try:
        if state.get_size() <= MAX_IN_MEMORY_BYTES:
            text, metadata = extractor.extract_bytes_to_string(bytearray(state.read_bytes()))
        else:
            with tempfile.TemporaryDirectory(dir=state.settings.spill) as temp_directory:
                with open(os.path.join(temp_directory, "document"), "wb") as temp_file:
                    shutil.copyfileobj(state.file, temp_file)
                text, metadata = extractor.extract_file_to_string(temp_file.name)
    except Exception as error:
        reraise_if_fatal(error)
        raise _classify_error(str(error)) from None
    # Java counts a character outside the Basic Multilingual Plane as two.
    if (
        len(text) * 2 >= MAX_TEXT_CHARS
        and len(text.encode("utf-16-le", "replace")) // 2 >= MAX_TEXT_CHARS - 1
    ):
        state.record_error(
            "too_large", f"Tika output is truncated to {MAX_TEXT_CHARS:,} characters"
        )
    return text, [metadata]


def _classify_error(message: str) -> ExtractionError:
    """Map Tika's error `message` to a fixed reason, since the message may quote the document."""
    first_line = message.lower().partition("\n")[0]
    if "encrypted" in first_line or "password" in first_line:
        return ExtractionError("encrypted", PASSWORD_REASON)
    return ExtractionError("failed", UNREADABLE_REASON)


@cache
def _get_client() -> ModuleType:
    # On import, the client opens a log in the shared temporary directory unless TIKA_LOG_FILE is
    # empty.
    with patch.dict(os.environ, TIKA_LOG_FILE=""):
        from tika import tika as client

    # Otherwise it downloads and starts a server of its own.
    client.TikaClientOnly = True
    client.log.disabled = True
    return client  # type: ignore[no-any-return]


def _extract_on_server(state: ExtractionState) -> tuple[str, list[Metadata]]:
    url = state.settings.tika_url
    if not url:
        raise FatalExtractionError from OSError('engine is "server" but tika_url is not set')
    headers = {
        "Accept": "application/json",
        "X-Tika-OCRskipOcr": "true",
        "X-Tika-PDFOcrStrategy": "no_ocr",
    }
    body = state.read_bytes() if state.get_size() <= MAX_IN_MEMORY_BYTES else state.file
    # By default the client skips certificate verification and times out after 60 seconds.
    options = {"verify": True, "timeout": (20, None), "allow_redirects": False}
    try:
        status, response = _get_client().callServer(
            "put", url.rstrip("/"), "/rmeta/text", body, headers, requestOptions=options
        )
    except OSError as error:
        raise FatalExtractionError from OSError(
            f"the Tika server is unreachable ({type(error).__name__})"
        )
    if status == 415:
        raise ExtractionError("unsupported", NO_READER_REASON)
    if status == 413:
        raise ExtractionError("too_large", "the document exceeds the Tika server's size limit")
    if status in (400, 422, 500):
        raise _classify_error(response)
    try:
        metadata_list = json.loads(response) if status == 200 else []
        texts = [metadata_list[0].get("X-TIKA:content") or ""]
    except ValueError, LookupError, AttributeError, TypeError:
        raise FatalExtractionError from OSError(
            f"the Tika server returned an invalid response (status {status})"
        )
    for embedded_metadata in metadata_list[1:]:
        texts += [
            _get_first_value(embedded_metadata, "resourceName") or "",
            embedded_metadata.get("X-TIKA:content") or "",
        ]
    return "\n".join(texts), metadata_list


def _get_values(metadata: Metadata, *keys: str) -> list[str]:
    values = (metadata.get(key) or [] for key in keys)
    return [text for value in values for text in ([value] if isinstance(value, str) else value)]


def _get_first_value(metadata: Metadata, *keys: str) -> str | None:
    return next((text for text in _get_values(metadata, *keys) if text), None)


def _apply_metadata(result: ExtractionResult, metadata: Metadata) -> None:
    if result.media_type == UNKNOWN:
        result.media_type = (_get_first_value(metadata, "Content-Type") or UNKNOWN).partition(";")[
            0
        ]
    result.title = _get_first_value(metadata, "dc:title")
    result.author = _get_first_value(metadata, "dc:creator")
    result.created = parse_iso_date(_get_first_value(metadata, "dcterms:created"))
    result.modified = parse_iso_date(_get_first_value(metadata, "dcterms:modified"))
    pages = _get_first_value(metadata, "xmpTPg:NPages", "meta:slide-count") or ""
    result.pages = int(pages) if pages.isdecimal() else None
    result.sender = _get_first_value(metadata, "Message-From")
    result.recipients = _get_values(metadata, "Message-To", "Message-Cc", "Message-Bcc")
    if result.sender or result.recipients:
        result.subject = _get_first_value(metadata, "dc:subject", "dc:title")


def _get_image_size(metadata: Metadata) -> image_filter.Size | None:
    width, height = (
        _get_first_value(metadata, f"tiff:Image{side}") or "" for side in ("Width", "Length")
    )
    return (int(width), int(height)) if width.isdecimal() and height.isdecimal() else None


def _record_errors(state: ExtractionState, metadata: Metadata, is_embedded: bool) -> None:
    for key in metadata:
        if key.startswith(("X-TIKA:EXCEPTION", "X-TIKA:warning")):
            error = _classify_error(_get_first_value(metadata, key) or "")
            state.record_error(
                error.status, PASSWORD_REASON if error.status == "encrypted" else DAMAGED_REASON
            )
    content_type = _get_first_value(metadata, "Content-Type") or ""
    if is_embedded:
        if content_type.startswith("image/") and not state.settings.ocr:
            state.has_unread_images |= image_filter.may_contain_text(_get_image_size(metadata))
    elif any(name.endswith("EmptyParser") for name in _get_values(metadata, "X-TIKA:Parsed-By")):
        state.record_error("unsupported", NO_READER_REASON)
    elif content_type.startswith(AUDIO_VIDEO_PREFIXES):
        state.record_error("unsupported", AUDIO_VIDEO_REASON)
    elif _UNVERIFIABLE_CONTAINER.search(content_type):
        state.record_error("unsupported", "members of the container format cannot be verified")
    elif _METADATA_ONLY_TYPE.search(content_type):
        state.record_error("unsupported", "the file format supports only metadata extraction")
