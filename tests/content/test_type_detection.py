import bz2
import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pytest
from PIL import Image

from fixtures.support import require_public_data
from reshelve.content import type_detection
from reshelve.content.ole.writer import serialize_compound_file

pytestmark = pytest.mark.quick

PDF = b"%PDF-1.4\n1 0 obj\n<<>>\nendobj\n%%EOF\n"
MAIL = b"From: a@example.com\nTo: b@example.com\nSubject: Hello\n\nHello.\n"
MBOX_MESSAGE = b"From a@example.com Mon Jan  1 00:00:00 2024\n" + MAIL + b"\n"
CYRILLIC_TEXT = "Съешь же ещё этих мягких булок, да выпей чаю.\n" * 5


def detect_type(data):
    file = io.BytesIO(data)
    file.seek(len(data) // 2)
    detected = type_detection.detect_media_type(file)
    assert file.tell() == 0
    return detected


def build_zip(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (PDF, type_detection.PDF),
        (b"HTTP/1.1 200 OK\r\n\r\n" + PDF, type_detection.PDF),
        (b"\0\1\2\3" * 200 + PDF, type_detection.PDF),
        (b"A PDF starts with %PDF-1.4 and so on.", type_detection.TEXT),
        (MAIL + PDF, type_detection.EML),
        (rb"{\rtf1 Hello}", type_detection.RTF),
        (gzip.compress(b"a", mtime=0), type_detection.GZIP),
        (bz2.compress(b"a"), type_detection.BZIP2),
        (lzma.compress(b"a"), type_detection.XZ),
        (b"Rar!\x1a\x07\x01\0", type_detection.RAR),
        (b"\x78\x9f\x3e\x22\0\0", type_detection.TNEF),
        (MAIL, type_detection.EML),
        (MAIL + bytes(500), type_detection.EML),
        (MAIL.decode().encode("utf-16"), type_detection.EML),
        (MBOX_MESSAGE, type_detection.EML),
        (MBOX_MESSAGE * 2, type_detection.MBOX),
        (
            b"MIME-Version: 1.0\nContent-Type: multipart/related; boundary=b\n\n",
            type_detection.MHTML,
        ),
        (b"Content-Type: multipart/signed; boundary=b\n\n--b\n", type_detection.EML),
        (b"From: Ann\nTo: All staff\nSubject: Parking\n\nA memo.", type_detection.TEXT),
        (b"From here on it is prose.\n", type_detection.TEXT),
        (b"<!-- saved -->\n<!DOCTYPE html><p>a", type_detection.HTML),
        (b"<?xml version='1.0'?><html xmlns='x'/>", type_detection.HTML),
        ("<table><tr><td>a".encode("utf-16"), type_detection.HTML),
        (b"<?xml version='1.0'?><table/>", type_detection.XML),
        (b'<table name="staff"><row mail="a@example.org"/></table>', type_detection.XML),
        (b"<TABLE border=1>\n<caption>a</caption>\n<TR><TH>b", type_detection.HTML),
        (b"<orders><order/></orders>", type_detection.XML),
        (b"<ann> hello\n<bob> hi\n", type_detection.TEXT),
        (b"BMW,MZ,ID3\n1,2,3\n" * 9, type_detection.TEXT),
        (b"MZ is a make of motorcycle.", type_detection.TEXT),
        (b"MZ\x90\0\3\0\0\0" + bytes(99), type_detection.EXE),
        (b"\0\0\0\x18ftypmp42", "video/mp4"),
        (b"\1\0\0\0" + bytes(36) + b" EMF", type_detection.EMF),
        (b"", type_detection.TEXT),
        (bytes(4096), type_detection.UNKNOWN),
        (random.Random(1).randbytes(9000), type_detection.UNKNOWN),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_media_type_is_detected_from_content(data, expected):
    assert detect_type(data) == expected


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1251", "sjis"],
)
def test_text_is_detected_in_any_encoding(encoding):
    assert detect_type(CYRILLIC_TEXT.encode(encoding)) == type_detection.TEXT


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP"])
def test_image_formats_are_detected(image_format):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), image_format)
    assert detect_type(file.getvalue()) == getattr(type_detection, image_format)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"word/document.xml": "", "[Content_Types].xml": ""}, type_detection.DOCX),
        ({"[Content_Types].xml": "", "xl/workbook.bin": ""}, type_detection.XLSB),
        (
            {"[Content_Types].xml": type_detection.PPTX + ".main+xml", "odd.xml": ""},
            type_detection.PPTX,
        ),
        ({"content.xml": "", "mimetype": type_detection.ODS}, type_detection.ODS),
        (
            {"content.xml": "", "META-INF/manifest.xml": f'"{type_detection.ODT}"'},
            type_detection.ODT,
        ),
        ({"mimetype": type_detection.EPUB}, type_detection.EPUB),
        ({"META-INF/MANIFEST.MF": ""}, type_detection.JAR),
        ({"word/document.xml": "", "mimetype": "other"}, type_detection.ZIP),
        ({}, type_detection.ZIP),
    ],
)
def test_zip_based_formats_are_detected_by_entries(files, expected):
    assert detect_type(build_zip(files)) == expected


def test_truncated_package_type_is_detected():
    data = build_zip({"[Content_Types].xml": "", "word/document.xml": "a"})
    assert detect_type(data[: data.index(b"PK\1\2")]) == type_detection.DOCX


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({"WordDocument": b"a", "ObjectPool": {"_1": {"Workbook": b"a"}}}, type_detection.DOC),
        ({"WORKBOOK": b"a"}, type_detection.XLS),
        ({"PowerPoint Document": b"a"}, type_detection.PPT),
        ({"__properties_version1.0": b"a"}, type_detection.MSG),
        ({"EncryptedPackage": b"a"}, type_detection.ENCRYPTED_OOXML),
        ({"Other": {"WordDocument": b"a"}}, type_detection.OLE),
    ],
)
def test_compound_file_type_is_detected_by_root_streams(tree, expected):
    data = b"".join(serialize_compound_file(tree))
    assert detect_type(data) == expected
    assert detect_type(data[:300]) == type_detection.OLE


def test_tar_without_signature_is_detected_despite_pdf_prefix():
    header = bytearray(tarfile.TarInfo("%PDF-notes").tobuf(tarfile.USTAR_FORMAT))
    header[257:265], header[148:156] = bytes(8), b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    assert detect_type(bytes(header) + bytes(1024)) == type_detection.TAR


@pytest.mark.parametrize(
    "extension",
    ["pdf", "docx", "xlsx", "pptx", "xls", "odt", "rtf", "msg", "eml", "pst", "tar", "html"],
)
def test_public_document_types_match_directory_names(extension):
    detected = {
        detect_type(path.read_bytes())
        for path in (require_public_data("documents") / extension).iterdir()
    }
    assert detected == {getattr(type_detection, extension.upper())}
