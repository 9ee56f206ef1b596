"""PDF reader based on PDFium: pages, annotations, form values, links and bookmarks."""

import ctypes
import io
import re
from contextlib import closing
from typing import Any

import pypdfium2.raw as raw

from reshelve.content import ExtractionError
from reshelve.content.dates import parse_pdf_date
from reshelve.content.pdfium import open_pdfium_document, read_pdfium_bytes, read_pdfium_text
from reshelve.content.readers import DAMAGED_REASON, ExtractionState, markup
from reshelve.content.readers.pdf_images import PdfImageReader, find_page_images
from reshelve.content.readers.pdf_scans import is_garbled_text, is_scanned_page
from reshelve.content.readers.tag_stripper import strip_tags

MAX_IN_MEMORY_BYTES = 64 << 20
#: Annotation types whose text exists only in their appearance stream.
_APPEARANCE_ONLY_TYPES = {raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_WATERMARK}
_RIGHT_TO_LEFT = re.compile("[\u05d0-\u06ff]")
_BREAK_BEFORE_SCRIPT = re.compile(r"\r\n(?<=\w\r\n)(?<!\w{3}\r\n)(?=\w{1,3}\b)")


def read_pdf(state: ExtractionState) -> None:
    size = state.get_size()
    data = state.read_bytes() if size <= MAX_IN_MEMORY_BYTES else None
    state.file.seek(max(size - 4096, 0))
    # Some programs pad a file to the end of a large block.
    has_eof_marker = b"%%EOF" in (data.rstrip(b"\0")[-4096:] if data else state.file.read())
    with closing(open_pdfium_document(data or state.file)) as document:
        if not has_eof_marker:
            state.record_error("failed", DAMAGED_REASON)
        if document.get_formtype():
            document.init_forms()
        image_reader = PdfImageReader(state, document)
        has_attachments = _read_pages(state, document, image_reader)
        image_reader.flag_pattern_images(data or b"")
        is_blank = not (state.has_text or state.errors or state.settings.ocr)
        if is_blank and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            raise ExtractionError("failed", DAMAGED_REASON)
        _read_metadata(state, document)
        has_attachments |= document.count_attachments() > 0
        with state.capture_errors():
            state.write_label(
                "\n".join(bookmark.get_title() for bookmark in document.get_toc(max_depth=64))
            )
        with state.capture_errors():
            _read_xfa(state, document)
    if has_attachments:
        state.extract_members()


def _read_metadata(state: ExtractionState, document: Any) -> None:
    def get_metadata(key: bytes) -> str:
        return read_pdfium_text(raw.FPDF_GetMetaText, document, key).strip()

    result = state.result
    result.title, result.author = get_metadata(b"Title") or None, get_metadata(b"Author") or None
    result.created, result.modified = (
        parse_pdf_date(get_metadata(b"CreationDate")),
        parse_pdf_date(get_metadata(b"ModDate")),
    )
    result.pages = len(document)
    texts = result.title, result.author, get_metadata(b"Subject"), get_metadata(b"Keywords")
    state.write_metadata("\n".join(filter(None, texts)))


def _read_pages(state: ExtractionState, document: Any, image_reader: PdfImageReader) -> bool:
    """Read every page of `document`; return whether any annotation has a file attachment."""
    scanned_page_count, has_attachments = 0, False
    for index in range(len(document)):
        with state.capture_errors(), closing(document[index]) as page:
            text_page = page.get_textpage()
            state.write_line(text := _get_page_text(text_page))
            if not text.isascii() and _RIGHT_TO_LEFT.search(text):
                state.warning = "right-to-left text may be out of order"
            subtypes = _read_annotations(state, document, page, image_reader)
            has_attachments |= raw.FPDF_ANNOT_FILEATTACHMENT in subtypes
            page_images = find_page_images(page.raw)
            image_reader.sizes.update(image.size for image in page_images)
            is_garbled = is_garbled_text(text)
            if not (is_garbled or is_scanned_page(page, text_page, text, page_images)):
                image_reader.read_page(page, page_images, text)
            elif state.settings.ocr:
                image_reader.read_scan(page, state.settings.ocr, "" if is_garbled else text)
            else:
                scanned_page_count += 1
            if (
                subtypes & _APPEARANCE_ONLY_TYPES
                and raw.FPDFPage_Flatten(page, 0) == raw.FLATTEN_SUCCESS
            ):
                _read_flattened(state, document, index, text)
    if scanned_page_count:
        state.record_error(
            "needs_ocr", f"OCR is needed for {scanned_page_count} of its {len(document)} pages"
        )
    return has_attachments


def _get_page_text(text_page: Any) -> str:
    def replace_line_break(match: re.Match[str]) -> str:
        previous_box, next_box = (
            _get_char_box(text_page, position) for position in (match.start() - 1, match.end())
        )
        height = previous_box.top - previous_box.bottom
        is_same_line = next_box.bottom < previous_box.top and next_box.top > previous_box.bottom
        return "" if is_same_line and abs(next_box.left - previous_box.right) < height / 5 else "\n"

    # PDFium inserts a line break before a superscript or subscript, as in "1st" or "CO2".
    text = _BREAK_BEFORE_SCRIPT.sub(replace_line_break, text_page.get_text_range(errors="replace"))
    # PDFium replaces an end-of-line hyphen with U+FFFE and joins the lines.
    return text.replace("\ufffe", "-\n").replace("\r\n", "\n")


def _get_char_box(text_page: Any, position: int) -> Any:
    box = raw.FS_RECTF()
    index = raw.FPDFText_GetCharIndexFromTextIndex(text_page, position)
    raw.FPDFText_GetLooseCharBox(text_page, index, box)
    return box


def _read_annotations(
    state: ExtractionState, document: Any, page: Any, image_reader: PdfImageReader
) -> set[int]:
    """Read the annotations of `page` and return their subtypes."""
    subtypes = set()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        subtypes.add(subtype := raw.FPDFAnnot_GetSubtype(annotation))
        if subtype == raw.FPDF_ANNOT_LINK:
            if action := raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation)):
                target = read_pdfium_bytes(raw.FPDFAction_GetURIPath, document, action)
                target = target or read_pdfium_bytes(raw.FPDFAction_GetFilePath, action)
                state.write_label(target[:-1].decode(errors="replace"))
        elif subtype == raw.FPDF_ANNOT_WIDGET:
            _read_field(state, document.formenv, annotation)
        elif subtype != raw.FPDF_ANNOT_POPUP:
            author, subject, text, rich_text = (
                read_pdfium_text(raw.FPDFAnnot_GetStringValue, annotation, key)
                for key in (b"T", b"Subj", b"Contents", b"RC")
            )
            state.write_label(f"{author}\n{subject}")
            state.write_line(text or strip_tags(rich_text))
        if subtype in _APPEARANCE_ONLY_TYPES or subtype == raw.FPDF_ANNOT_WIDGET:
            image_reader.read_annotation(page, annotation)
        raw.FPDFPage_CloseAnnot(annotation)
    return subtypes


def _read_flattened(state: ExtractionState, document: Any, index: int, page_text: str) -> None:
    """Write the lines that flattening added to a page; PDFium omits annotation appearances."""
    with closing(document[index]) as page:
        lines, seen_lines = (
            _get_page_text(page.get_textpage()).splitlines(),
            set(page_text.splitlines()),
        )
    state.write_line("\n".join(line for line in lines if line not in seen_lines))


def _read_field(state: ExtractionState, form: Any, widget: Any) -> None:
    name = value = ""
    if form:
        name = read_pdfium_text(raw.FPDFAnnot_GetFormFieldName, form, widget)
        value = read_pdfium_text(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        state.write_label(read_pdfium_text(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget))
    name = name or read_pdfium_text(raw.FPDFAnnot_GetStringValue, widget, b"T")
    value = value or read_pdfium_text(raw.FPDFAnnot_GetStringValue, widget, b"V")
    (state.write_line if value else state.write_label)(f"{name}: {value}" if name else value)


def _read_xfa(state: ExtractionState, document: Any) -> None:
    for index in range(raw.FPDF_GetXFAPacketCount(document)):
        name = read_pdfium_bytes(raw.FPDF_GetXFAPacketName, document, index)[:-1]
        if name in (b"", b"template", b"datasets", b"form"):
            size = ctypes.c_ulong()
            raw.FPDF_GetXFAPacketContent(document, index, None, 0, size)
            content = ctypes.create_string_buffer(size.value)
            raw.FPDF_GetXFAPacketContent(document, index, content, size.value, size)
            markup.read_markup(state, io.BytesIO(content.raw), attributes=name == b"datasets")
