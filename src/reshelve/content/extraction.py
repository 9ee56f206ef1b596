"""Recursive text extraction from a document and its members, recording what was not read."""

import io
from collections.abc import Callable
from importlib import import_module
from typing import IO

from reshelve.content import (
    ExtractionError,
    ExtractionOptions,
    ExtractionResult,
    Status,
    type_detection,
)
from reshelve.content.containers import LimitTracker, is_archive, is_container, spool_stream
from reshelve.content.readers import (
    DAMAGED_REASON,
    PASSWORD_REASON,
    EncryptedDocumentError,
    ExtractionState,
    FatalExtractionError,
    UnsupportedVariantError,
    ocr,
    reraise_if_fatal,
)
from reshelve.content.readers.ocr import find_ocr_setup_error, get_ocr_version

__all__ = ["extract_document", "find_ocr_setup_error", "get_ocr_version"]

# Maps a media type to `module.function(state)` in `readers`, which is imported lazily.
_READERS = {
    type_detection.PDF: "pdf.read_pdf",
    **dict.fromkeys(
        (type_detection.DOCX, type_detection.XLSX, type_detection.PPTX), "ooxml.read_ooxml"
    ),
    type_detection.DOC: "doc.read_doc",
    type_detection.XLS: "xls.read_xls",
    type_detection.PPT: "ppt.read_ppt",
    type_detection.RTF: "rtf.read_rtf",
    type_detection.HTML: "markup.read_html",
    **dict.fromkeys((type_detection.XML, type_detection.SVG), "xml.read_xml"),
    type_detection.TEXT: "plain_text.read_plain_text",
    **dict.fromkeys(
        (type_detection.EML, type_detection.MHTML, type_detection.MSG), "mail.read_mail"
    ),
    **dict.fromkeys((type_detection.EMF, type_detection.WMF), "metafiles.read_metafile"),
}
_IMAGE_TYPES = {*type_detection.RASTER, "image/heic", "image/avif", "image/vnd.adobe.photoshop"}
#: Tika does not report the images in these zip-based formats.
_TIKA_PACKAGE_TYPES = {
    type_detection.XLSB,
    type_detection.VSDX,
    type_detection.XPS,
    type_detection.EPUB,
    type_detection.IWORK,
}
NO_TEXT_REASON = "the file format has no extractable text"
_MEMBER_REASONS: dict[Status, str] = {
    "partial": "a member was only partially extracted",
    "needs_ocr": "a member requires OCR",
    "encrypted": "a member is encrypted",
    "unsupported": "a member has an unsupported format",
    "failed": "a member is corrupt",
}


def extract_document(
    file: IO[bytes], write: Callable[[str], object], settings: ExtractionOptions
) -> ExtractionResult:
    """Pass the text of `file` to `write` in chunks, and return its status and metadata.

    Invalid content is reported in the result. Out-of-memory, disk-full and Tika server errors are
    raised.
    """

    def write_chunk(text: str) -> None:
        try:
            write(text)
        except Exception as error:
            raise FatalExtractionError from error

    document_tree = _DocumentTree(settings, file.seek(0, io.SEEK_END))
    try:
        return _read_document(
            document_tree.create_state(file, write_chunk, depth=0, is_text_suppressed=False)
        ).build_result()
    except FatalExtractionError as fatal_error:
        raise fatal_error.__cause__ or fatal_error from None


def _read_document(state: ExtractionState) -> ExtractionState:
    """Run the reader for the media type. Return `state`, or a new state after a Tika fallback."""
    media_type = state.result.media_type
    if not state.get_size():
        return state
    if is_archive(media_type):
        state.extract_members()
        if media_type == type_detection.ZIP and not state.errors:
            from reshelve.content.containers import zip as zips

            state.write_metadata("\n".join(zips.iter_metadata_text(state.file, state.settings)))
    elif media_type in _IMAGE_TYPES:
        with state.capture_errors():
            ocr.read_image_document(state)
    elif (reader := _find_reader(media_type)) is None:
        state = _read_with_tika(
            state,
            EncryptedDocumentError()
            if media_type == type_detection.ENCRYPTED_OOXML
            else UnsupportedVariantError(),
        )
        if media_type in _TIKA_PACKAGE_TYPES or media_type.startswith("application/vnd.sun."):
            from reshelve.content.readers.office_package import Package

            with state.capture_errors():
                Package(state).read_images()
        if is_container(media_type):
            _verify_tika_result(state, ExtractionState.extract_members)
    elif state.settings.engine != "auto" and not state.is_text_suppressed:
        state = _read_with_tika(state, UnsupportedVariantError(), will_verify=True)
        _verify_tika_result(state, reader)
    else:
        try:
            reader(state)
        except Exception as error:
            reraise_if_fatal(error)
            if isinstance(error, ExtractionError) and error.status != "failed":
                state.record_error(error.status, str(error))
            else:
                state = _read_with_tika(state, error)
    return state


def _find_reader(media_type: str) -> Callable[[ExtractionState], None] | None:
    reader_path = (
        "odf.read_odf"
        if media_type.startswith(type_detection.ODF_PREFIX)
        else _READERS.get(media_type)
    )
    if reader_path is None:
        return None
    module_name, function_name = reader_path.split(".")
    return getattr(import_module(f"{__package__}.readers.{module_name}"), function_name)  # type: ignore[no-any-return]


def _read_with_tika(
    native_state: ExtractionState, cause: Exception, will_verify: bool = False
) -> ExtractionState:
    """Retry with Tika after the native reader raised `cause`; return the state to report."""
    from reshelve.content.readers import inline_files, tika

    tika_state = native_state.create_retry_state()
    if not native_state.flushed:
        with tika_state.capture_errors():
            tika.read_with_tika(tika_state)
    if tika_state.result.media_type == type_detection.XML:
        with tika_state.capture_errors():
            inline_files.read_inline_files(tika_state)
    if isinstance(cause, EncryptedDocumentError) and not tika_state.has_text:
        tika_state.errors = {PASSWORD_REASON: "encrypted"}
    elif (
        not isinstance(cause, UnsupportedVariantError)
        and "encrypted" not in tika_state.errors.values()
    ):
        # Tika silently returns partial text for a corrupt file.
        tika_state = (
            native_state if native_state.has_text and not tika_state.has_text else tika_state
        )
        tika_state.errors = {DAMAGED_REASON: "failed"}
    elif not (tika_state.has_text or tika_state.errors or will_verify):
        # For many formats that it only detects, Tika returns neither text nor an error.
        tika_state.record_error("unsupported", NO_TEXT_REASON)
    return tika_state


def _verify_tika_result(state: ExtractionState, reader: Callable[[ExtractionState], None]) -> None:
    """Run `reader` with text suppressed to find the scans, images and attachments Tika skipped."""
    native_state = state.create_retry_state()
    native_state.is_text_suppressed = True
    try:
        native_state.file.seek(0)
        reader(native_state)
    except Exception as error:
        reraise_if_fatal(error)
        if isinstance(error, ExtractionError):
            state.record_error(error.status, str(error))
        elif not isinstance(error, UnsupportedVariantError):
            state.record_error("failed", DAMAGED_REASON)
        elif not state.has_text and isinstance(error, EncryptedDocumentError):
            state.errors = {PASSWORD_REASON: "encrypted"}
        elif not state.has_text and not state.errors:
            state.record_error("unsupported", NO_TEXT_REASON)
        return
    state.flush()
    native_state.flush()
    state.errors |= native_state.errors
    state.has_unread_images |= native_state.has_unread_images
    if native_state.flushed:
        state.has_text = True
    elif native_state.has_text and not state.has_text and not state.errors:
        state.record_error("failed", "Tika extracted none of the document's text")
    elif reader is not ExtractionState.extract_members and not native_state.has_text:
        # Tika's output consists only of names.
        state.has_text, state.has_labels = False, native_state.has_labels


class _DocumentTree:
    """A top-level document and its nested members, which share one `LimitTracker`."""

    def __init__(self, settings: ExtractionOptions, size: int) -> None:
        self._settings, self._limit_tracker = settings, LimitTracker(settings.limits, size)

    def create_state(
        self, file: IO[bytes], sink: Callable[[str], object], depth: int, is_text_suppressed: bool
    ) -> ExtractionState:
        result = ExtractionResult(media_type=type_detection.detect_media_type(file))
        readers = self._read_members, self._read_embedded
        return ExtractionState(
            file, self._settings, result, sink, *readers, depth, is_text_suppressed
        )

    def _read_members(self, parent: ExtractionState) -> None:
        media_type = parent.result.media_type
        with parent.capture_errors():
            for name, _, content in self._limit_tracker.iter_members(
                parent.file, media_type, self._settings, parent.depth
            ):
                parent.write_label(name)
                try:
                    if isinstance(content, ExtractionError):
                        raise content
                    with spool_stream(content, self._settings) as file:
                        self._read_member(
                            parent, name, file, discard_text=not self._settings.member_text
                        )
                except ExtractionError as error:
                    _record_member_error(parent, error.status, str(error))

    def _read_embedded(self, parent: ExtractionState, name: str, data: bytes) -> None:
        parent.write_label(name)
        if parent.depth >= (limit := self._settings.limits.depth):
            parent.record_error("too_large", f"member nesting exceeds the depth limit of {limit}")
        else:
            self._read_member(parent, name, io.BytesIO(data))

    def _read_member(
        self, parent: ExtractionState, name: str, file: IO[bytes], discard_text: bool = False
    ) -> None:
        """Extract the member `file` and merge its flags and errors into `parent`."""
        child = self.create_state(
            file,
            len if discard_text else parent.buffer_text,
            parent.depth + 1,
            parent.is_text_suppressed,
        )
        if child.result.media_type in _IMAGE_TYPES and parent.is_inline_image(name):
            ocr.read_embedded_image(child, child.read_bytes())
            child.flush()
            parent.has_text |= child.has_text
            parent.has_unread_images |= child.has_unread_images
            return
        child = _read_document(child)
        result = child.build_result()
        parent.has_text |= child.has_text
        parent.has_labels |= child.has_labels
        parent.result.needs_ocr |= result.needs_ocr
        if result.status == "complete":
            parent.has_unread_images |= child.has_unread_images
        elif result.status != "empty":
            if child.result.media_type in (type_detection.EMF, type_detection.WMF):
                parent.has_unread_images = True
            else:
                needs_only_ocr = result.error_statuses == {"needs_ocr"}
                _record_member_error(
                    parent, "needs_ocr" if needs_only_ocr else result.status, result.reason or ""
                )
                # Propagate exceeded limits from any nesting depth.
                parent.errors |= {
                    reason: status
                    for reason, status in child.errors.items()
                    if status == "too_large"
                }


def _record_member_error(parent: ExtractionState, status: Status, reason: str) -> None:
    """Record a member's error on `parent`: with its `status` if actionable, else as "partial"."""
    if status == "too_large":
        parent.record_error(status, reason)
    else:
        parent.record_error(
            status if status in ("needs_ocr", "encrypted") else "partial", _MEMBER_REASONS[status]
        )
