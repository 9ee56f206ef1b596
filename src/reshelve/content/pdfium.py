"""PDFium wrappers that open a document and read string results."""

import ctypes
from collections.abc import Callable
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from reshelve.content import ExtractionError


def open_pdfium_document(source: object) -> Any:
    try:
        return pdfium.PdfDocument(source)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ExtractionError("encrypted", "the document is password-protected") from None
        raise


def read_pdfium_bytes(function: Callable[..., int], *arguments: object) -> bytes:
    """Call the PDFium `function` to get the buffer size, then again to fill and return the
    buffer.
    """
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2 + 1))()
    function(*arguments, buffer, size)
    return bytes(buffer)[:size]


def read_pdfium_text(function: Callable[..., int], *arguments: object) -> str:
    """Return the NUL-terminated UTF-16 result of the PDFium `function` as a string."""
    return read_pdfium_bytes(function, *arguments)[:-2].decode("utf-16-le", "replace")
