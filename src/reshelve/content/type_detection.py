"""Media type detection from content alone."""

import io
import re
from itertools import islice
from typing import IO

from reshelve.content import ExtractionError
from reshelve.content.charset_detection import BYTE_ORDER_MARKS

_OOXML = "application/vnd.openxmlformats-officedocument."
ODF_PREFIX = "application/vnd.oasis.opendocument."

PDF = "application/pdf"
#: Templates, slide shows and macro-enabled files are reported as their base type.
DOCX = _OOXML + "wordprocessingml.document"
XLSX = _OOXML + "spreadsheetml.sheet"
PPTX = _OOXML + "presentationml.presentation"
XLSB = "application/vnd.ms-excel.sheet.binary.macroenabled.12"
VSDX = "application/vnd.ms-visio.drawing"
XPS = "application/vnd.ms-xpsdocument"
ODT = ODF_PREFIX + "text"
ODS = ODF_PREFIX + "spreadsheet"
EPUB = "application/epub+zip"
IWORK = "application/vnd.apple.iwork"
ZIP = "application/zip"
JAR = "application/java-archive"
DOC = "application/msword"
XLS = "application/vnd.ms-excel"
PPT = "application/vnd.ms-powerpoint"
MSG = "application/vnd.ms-outlook"
VSD = "application/vnd.visio"
PUB = "application/x-mspublisher"
ENCRYPTED_OOXML = "application/x-tika-ooxml-protected"
OLE = "application/x-ole-storage"
RTF = "application/rtf"
TAR = "application/x-tar"
GZIP = "application/gzip"
BZIP2 = "application/x-bzip2"
XZ = "application/x-xz"
SEVEN_ZIP = "application/x-7z-compressed"
RAR = "application/vnd.rar"
PST = "application/vnd.ms-outlook-pst"
MBOX = "application/mbox"
EML = "message/rfc822"
MHTML = "multipart/related"
TNEF = "application/vnd.ms-tnef"
HTML = "text/html"
XML = "application/xml"
SVG = "image/svg+xml"
TEXT = "text/plain"
PNG = "image/png"
JPEG = "image/jpeg"
GIF = "image/gif"
TIFF = "image/tiff"
BMP = "image/bmp"
WEBP = "image/webp"
JP2 = "image/jp2"
EMF = "image/emf"
WMF = "image/wmf"
EXE = "application/x-msdownload"
ELF = "application/x-executable"
MACH_O = "application/x-mach-binary"
UNKNOWN = "application/octet-stream"

OOXML = frozenset({DOCX, XLSX, PPTX, XLSB, VSDX})
#: Raster image types that OCR supports.
RASTER = frozenset({PNG, JPEG, GIF, TIFF, BMP, WEBP, JP2})

_HEAD_BYTES = 8192
# A signature that is also an ordinary word includes the binary fields that follow it.
_SIGNATURES = {
    PDF: rb"%PDF-",
    ZIP: rb"PK(?:\x03\x04|\x05\x06|\x07\x08|00PK\x03\x04)",
    OLE: rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
    RTF: rb"(?:\xef\xbb\xbf)?\s{0,16}\{\\rtf",
    GZIP: rb"\x1f\x8b\x08",
    BZIP2: rb"BZh[1-9](?:1AY&SY|\x17rE8P)",
    XZ: rb"\xfd7zXZ\0",
    SEVEN_ZIP: rb"7z\xbc\xaf\x27\x1c",
    RAR: rb"Rar!\x1a\x07",
    PST: rb"!BDN.{4}S[MO]",
    TNEF: rb"\x78\x9f\x3e\x22",
    PNG: rb"\x89PNG\r\n",
    JPEG: rb"\xff\xd8\xff",
    GIF: rb"GIF8[79]a",
    TIFF: rb"II[*+]\0|MM\0[*+]",
    BMP: rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    WEBP: rb"RIFF.{4}WEBP",
    JP2: rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    EMF: rb"\x01\0\0\0.{36} EMF",
    WMF: rb"\xd7\xcd\xc6\x9a|[\x01\x02]\0\x09\0\0[\x01\x03]",
    "image/heic": rb"\0.{3}ftyp(?:hei[cxms]|hev[cx]|m[is]f1)",
    "image/avif": rb"\0.{3}ftypavi[fs]",
    "image/vnd.adobe.photoshop": rb"8BPS\0",
    "image/vnd.microsoft.icon": rb"\0\0\x01\0[^\0]\0.{3}\0[\0\x01]\0",
    "image/vnd.dwg": rb"AC10\d\d\0",
    "image/vnd.djvu": rb"AT&TFORM",
    "audio/mpeg": rb"ID3[\x02-\x04]\0|\xff[\xfa\xfb\xf2\xf3\xe2\xe3][\x10-\xef]",
    "audio/mp4": rb"\0.{3}ftypM4[AB]",
    "audio/vnd.wave": rb"RIFF.{4}WAVE",
    "audio/x-aiff": rb"FORM.{4}AIF[FC]",
    "audio/flac": rb"fLaC[\0\x80]",
    "audio/ogg": rb"OggS\0",
    "audio/midi": rb"MThd\0",
    "video/quicktime": rb"\0.{3}(?:ftypqt|moov|mdat|wide)",
    "video/mp4": rb"\0.{3}ftyp",
    "video/x-msvideo": rb"RIFF.{4}AVI ",
    "video/x-matroska": rb"\x1a\x45\xdf\xa3",
    "video/x-ms-asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "video/mpeg": rb"\0\0\x01[\xb3\xba]",
    "video/x-flv": rb"FLV\x01",
    EXE: rb"MZ.{0,60}\0\0\0",
    ELF: rb"\x7fELF",
    MACH_O: rb"\xfe\xed\xfa[\xce\xcf]|[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba\xbe\0\0\0[\0-\x1f]",
    "application/java-vm": rb"\xca\xfe\xba\xbe",
    "application/postscript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "application/zstd": rb"\x28\xb5\x2f\xfd",
    "application/vnd.ms-cab-compressed": rb"MSCF\0\0\0\0",
    "application/vnd.ms-htmlhelp": rb"ITSF\x03\0",
    "application/vnd.sqlite3": rb"SQLite format 3\0",
    "application/x-msaccess": rb"\0\x01\0\0Standard (?:Jet|ACE) DB",
    "application/vnd.wordperfect": rb"\xffWPC",
    "application/onenote": rb"\xe4\x52\x5c\x7b\x8c\xd8\xa7\x4d",
    # Excel before version 5 does not use a compound file.
    XLS: rb"\x09[\0\x02\x04\x08][\x04\x06\x08\x10]\0..[\x05\x10\x20\x40\0][\0\x01]",
}
_SIGNATURE_TYPES = list(_SIGNATURES)
_SIGNATURE = re.compile(
    b"|".join(b"(%b)" % signature for signature in _SIGNATURES.values()), re.DOTALL
)
_OFFSET_PDF_HEADER = re.compile(rb"%PDF-[12]\.\d\s.{0,1024}?\d\s+obj\b", re.DOTALL)

_OLE_STREAM_TYPES = {
    "encryptedpackage": ENCRYPTED_OOXML,
    "worddocument": DOC,
    "workbook": XLS,
    "book": XLS,
    "powerpoint document": PPT,
    "pp97_dualstorage": PPT,
    "__properties_version1.0": MSG,
    "__nameid_version1.0": MSG,
    "visiodocument": VSD,
    "quill": PUB,
}
_MAIN_PARTS = {
    rb"word/document\d*\.xml": DOCX,
    rb"xl/workbook\d*\.xml": XLSX,
    rb"xl/workbook\.bin": XLSB,
    rb"ppt/presentation\d*\.xml": PPTX,
    rb"visio/document\.xml": VSDX,
    rb"[^/]*\.fdseq": XPS,
}
_MAIN_PART = re.compile(b"|".join(b"(%b)" % part for part in _MAIN_PARTS))
_ODF_MEDIA_TYPE = re.compile(rb"application/vnd\.oasis\.opendocument\.[a-z-]+")
_MAIN_TYPES = {DOCX + ".main": DOCX, XLSX + ".main": XLSX, PPTX + ".main": PPTX}

# Excludes BEL, BS, SO, SI, ESC and the DOS EOF character, which all occur in real text.
_BINARY_BYTES = bytes([*range(7), *range(16, 26), *range(28, 32)])
_PROLOGUE = re.compile(rb"(?:\s+|<\?.*?\?>|<!--.*?-->)*+", re.DOTALL)
_HTML_START = re.compile(
    rb"<(?:!doctype\s+html|html|head|body|title|meta|script|style|link|iframe|frameset"
    rb"|div|p|h[1-6]|table|a|b|br|span|font|center|ul|ol|pre|img|form)[\s>/]",
    re.IGNORECASE,
)
_HTML_ROOT = re.compile(rb"<(?:!doctype\s+html|html)[\s>]", re.IGNORECASE)
#: A `table` root without HTML cells is XML data, possibly stored only in attributes.
_DATA_TABLE = re.compile(rb"<table[\s>/](?!.*<t[dh][\s>/])", re.IGNORECASE | re.DOTALL)
_XML_START = re.compile(rb"<(?:!DOCTYPE\s|[A-Za-z_][\w.:-]*(?:\s+[\w.:-]+\s*=|\s*/?>))")
_FIELD = re.compile(rb"([!-9;-~]+)[ \t]*:.*\n?(?:[ \t].*\n?)*")
_MAIL_FIELDS = frozenset(
    {b"from", b"to", b"cc", b"subject", b"date", b"sender", b"reply-to", b"content-type"}
)
_TRANSPORT_FIELDS = frozenset(
    {b"received", b"return-path", b"message-id", b"mime-version", b"delivered-to"}
    | {b"dkim-signature", b"arc-seal", b"x-mailer", b"content-transfer-encoding"}
)
# The signed part of an Outlook message has only this header field.
_MULTIPART = re.compile(rb"content-type:\s*multipart/(?!related)", re.IGNORECASE)
_RELATED = re.compile(rb"^content-type:\s*multipart/related", re.IGNORECASE | re.MULTILINE)


def detect_media_type(file: IO[bytes]) -> str:
    """Return the media type of the seekable `file` and rewind it. An empty file is plain text."""
    try:
        file.seek(0)
        return _detect_from_head(file, file.read(_HEAD_BYTES))
    finally:
        file.seek(0)


def is_tar(head: bytes) -> bool:
    """Validate the first header checksum in `head`, since the oldest tars have no signature."""
    checksum = head[148:156].strip(b" \0")
    if len(head) < 512 or not checksum or checksum.strip(b"01234567") or 0 not in head[:512]:
        return False
    return int(checksum, 8) == sum(head[:148]) + 8 * ord(" ") + sum(head[156:512])


def _detect_from_head(file: IO[bytes], head: bytes) -> str:
    # Checked first, because a tar starts with a member name, which may match any signature.
    if is_tar(head):
        return TAR
    if match := _SIGNATURE.match(head):
        detected_type = _SIGNATURE_TYPES[(match.lastindex or 0) - 1]
        return (
            _detect_zip_type(file)
            if detected_type == ZIP
            else _detect_ole_type(file)
            if detected_type == OLE
            else detected_type
        )
    text = _transcode_text(head)
    if mail_type := _detect_mail_type(text or head):
        return EML if mail_type == MBOX and _is_single_message(file) else mail_type
    if _OFFSET_PDF_HEADER.search(head) and (text is None or _has_pdf_trailer(file)):
        return PDF
    if text is not None:
        return _detect_markup_type(text)
    return HTML if _HTML_ROOT.match(head.lstrip()) else UNKNOWN


def _is_single_message(file: IO[bytes]) -> bool:
    """Return whether the mbox `file` has one message, as when a client saves it with a From
    line.
    """
    from reshelve.content.mail.mbox import iter_message_ranges

    return len(list(islice(iter_message_ranges(file), 2))) == 1


def _has_pdf_trailer(file: IO[bytes]) -> bool:
    file.seek(max(file.seek(0, io.SEEK_END) - 1024, 0))
    return b"%%EOF" in file.read()


def _detect_ole_type(file: IO[bytes]) -> str:
    from reshelve.content.ole.reader import CompoundFile

    try:
        names = CompoundFile(file).root.children
    except ExtractionError:
        return OLE
    return next(
        (detected_type for name, detected_type in _OLE_STREAM_TYPES.items() if name in names), OLE
    )


def _detect_zip_type(file: IO[bytes]) -> str:
    from reshelve.content.containers import zip as zips

    marker_entries, main_type = {}, None
    try:
        for index, entry in enumerate(zips.iter_zip_entries(file)):
            name = entry.name.lower().replace(b"\\", b"/")
            if name == b"mimetype":
                declared_type = next(zips.iter_entry_chunks(file, entry), b"").strip()
                if re.fullmatch(
                    rb"application/(epub\+zip|vnd\.(oasis|sun)\.[\w.+-]+)", declared_type
                ):
                    return declared_type.decode()
            elif part_match := _MAIN_PART.fullmatch(name):
                main_type = main_type or list(_MAIN_PARTS.values())[(part_match.lastindex or 0) - 1]
            elif name.endswith((b"].xml", b".mf", b".iwa", b".apxl", b"/.rels", b"/manifest.xml")):
                marker_entries[name] = entry
            if main_type and (
                b"[content_types].xml" in marker_entries or b"_rels/.rels" in marker_entries
            ):
                return main_type
            if index > 100_000:
                break
        if types_entry := marker_entries.get(b"[content_types].xml"):
            content_types = next(zips.iter_entry_chunks(file, types_entry), b"").decode("latin-1")
            return next(
                (
                    detected_type
                    for marker, detected_type in _MAIN_TYPES.items()
                    if marker in content_types
                ),
                ZIP,
            )
        if manifest := marker_entries.get(b"meta-inf/manifest.xml"):
            type_match = _ODF_MEDIA_TYPE.search(next(zips.iter_entry_chunks(file, manifest), b""))
            return type_match[0].decode() if type_match else ZIP
    except ExtractionError:
        return main_type or ZIP
    if b"index/document.iwa" in marker_entries or b"index.apxl" in marker_entries:
        return IWORK
    return JAR if b"meta-inf/manifest.mf" in marker_entries else ZIP


def _transcode_text(head: bytes) -> bytes | None:
    """Return `head` in an ASCII-compatible encoding, or None if it is not text."""
    for bom, encoding in BYTE_ORDER_MARKS:
        if head.startswith(bom):
            return head.decode(encoding, "replace").encode()
    # Some programs pad text files with NUL bytes to a block boundary.
    trimmed_head = head.rstrip(b"\0")
    if (len(trimmed_head) >= 32 or trimmed_head == head) and _has_few_control_bytes(trimmed_head):
        return trimmed_head.removeprefix(b"\xef\xbb\xbf")
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = head.decode(encoding, "replace")
        # Any bytes decode as UTF-16, so require enough whitespace and few unprintable characters.
        whitespace_count = text.count(" ") + text.count("\n")
        ascii_bytes = text.encode("ascii", "ignore")
        if whitespace_count * 50 < len(text) and len(ascii_bytes) * 10 < len(text) * 9:
            continue
        unprintable_count = sum(not char.isprintable() and not char.isspace() for char in text)
        if (unprintable_count + text.count("\ufffd")) * 100 <= len(text):
            return text.encode()
    return None


def _has_few_control_bytes(head: bytes) -> bool:
    control_count = len(head) - len(head.translate(None, _BINARY_BYTES))
    return control_count * 50 <= len(head) and head.count(0) * 100 <= len(head)


def _detect_mail_type(text: bytes) -> str | None:
    has_from_line = text.startswith(b"From ")
    start = offset = text.find(b"\n") + 1 if has_from_line else len(text) - len(text.lstrip())
    field_names = set()
    while field := _FIELD.match(text, offset):
        field_names.add(field[1].lower())
        offset = field.end()
    common_count, transport_count = (
        len(field_names & _MAIL_FIELDS),
        len(field_names & _TRANSPORT_FIELDS),
    )
    if has_from_line:
        return MBOX if common_count + transport_count >= 2 or b"from" in field_names else None
    # A memo also starts with From and Subject, so require a header block with no other lines.
    is_header_terminated = text[offset : offset + 1] in b"\r\n"
    if is_header_terminated and _MULTIPART.match(text, start):
        return EML
    if transport_count and (common_count + transport_count >= 2 or offset == _HEAD_BYTES):
        is_saved_page = not field_names & {b"to", b"received", b"message-id"}
        return MHTML if is_saved_page and _RELATED.search(text, start, offset) else EML
    return (
        EML
        if is_header_terminated
        and common_count >= 3
        and b"from" in field_names
        and b"@" in text[:offset]
        else None
    )


def _detect_markup_type(text: bytes) -> str:
    prologue = _PROLOGUE.match(text)
    offset = prologue.end() if prologue else 0
    has_xml_declaration = text.lstrip().startswith(b"<?xml")
    is_data = has_xml_declaration or _DATA_TABLE.match(text, offset)
    if (_HTML_ROOT if is_data else _HTML_START).match(text, offset):
        return HTML
    if text.startswith((b"<svg", b"<!DOCTYPE svg"), offset):
        return SVG
    if has_xml_declaration:
        return XML
    if _HTML_ROOT.search(text, 0, _HEAD_BYTES if text.startswith(b"<", offset) else 256):
        return HTML
    if text.startswith(b"<!--", offset):
        return HTML
    return XML if _XML_START.match(text, offset) and (b"</" in text or b"/>" in text) else TEXT
