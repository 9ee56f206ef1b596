"""Extraction statuses, containers, OCR, engines, and recall on the public documents."""

import base64
import errno
import io
import json
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import zlib
from collections import Counter
from datetime import UTC, datetime
from email.message import EmailMessage
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import mean

import pytest
import xlsxwriter
from PIL import Image, ImageDraw, ImageFont

from fixtures.support import build_zip_bytes, require_program, require_public_data
from reshelve.content import ExtractionOptions, Limits
from reshelve.content.extraction import extract_document, find_ocr_setup_error, get_ocr_version
from reshelve.content.ole.writer import serialize_compound_file
from reshelve.content.readers import rtf

RANDOM_BYTES = random.Random(1).randbytes(4000)


def extract_bytes(data, **settings):
    chunks = []
    result = extract_document(io.BytesIO(data), chunks.append, ExtractionOptions(**settings))
    assert result.reason or result.status in ("complete", "empty")
    return result, "".join(chunks)


def get_status(data, **settings):
    return extract_bytes(data, **settings)[0].status


def render_text_image(text):
    image = Image.new("L", (900, 200), "white")
    ImageDraw.Draw(image).text((40, 60), text, font=ImageFont.load_default(60))
    return image


def encode_image(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def build_pdf_stream(data, extra_entries=""):
    return b"<<%b /Length %d>> stream\n%b\nendstream" % (extra_entries.encode(), len(data), data)


def draw_text(text, y=400):
    return f"BT /F 12 Tf 72 {y} Td ({text}) Tj ET "


SCAN, LOGO = "q 612 0 0 136 0 330 cm /I Do Q ", "q 45 0 0 10 9 9 cm /I Do Q "
FULL_PAGE_SCAN = "q 612 0 0 792 0 0 cm /I Do Q "


def build_pdf(*pages, page="", catalog="", trailer="", extra=b"null"):
    """Build a PDF from the `pages` content streams, with `extra` as object 3.

    The XObject /I is an image of the text "Scanned words".
    """
    pixels = zlib.compress(render_text_image("Scanned words").tobytes())
    image = "/Subtype/Image/Width 900/Height 200/ColorSpace/DeviceGray/BitsPerComponent 8"
    kids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R {catalog}>>".encode(),
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>".encode(),
        extra,
        build_pdf_stream(pixels, image + "/Filter/FlateDecode")
        if "/I " in "".join(pages)
        else b"null",
    ]
    resources = "/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>/XObject<</I 4 0 R>>"
    for content in pages:
        head = f"/Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<<{resources}>>"
        objects += [f"<<{head}/Contents {len(objects) + 2} 0 R {page}>>".encode()]
        objects += [build_pdf_stream(content.encode())]
    data, xref_table = b"%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for index, body in enumerate(objects, 1):
        xref_table += f"{len(data):010} 00000 n \n"
        data += b"%d 0 obj\n%b\nendobj\n" % (index, body)
    end = f"trailer<</Size {len(objects) + 1}/Root 1 0 R {trailer}>>\nstartxref\n{len(data)}\n"
    return data + (xref_table + end + "%%EOF\n").encode()


def build_encrypted_pdf():
    keys = f"/O<{'ab' * 32}>/U<{'cd' * 32}>"
    encrypt = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4{keys}>>/ID[<00><00>]"
    return build_pdf(draw_text("secret"), trailer=encrypt)


def build_compound_file(**streams):
    return b"".join(serialize_compound_file(streams))


def build_docx(body, image=None):
    types = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    relation = f'<Relationship Id="a" Type="{types}/officeDocument" Target="word/document.xml"/>'
    parts = {
        "_rels/.rels": f"<Relationships>{relation}</Relationships>",
        "word/document.xml": f"<document><p><r><t>{body}</t></r></p></document>",
    }
    return build_zip_bytes(
        parts | ({"word/media/image1.png": encode_image(image)} if image else {})
    )


def test_pdf_annotations_fields_links_bookmarks_and_metadata_are_extracted():
    annotations = (
        "/Annots[<</Subtype/Text/Rect[0 0 9 9]/T(Annotator)/Contents(In a note)>>"
        "<</Subtype/Link/Rect[0 0 9 9]/A<</S/URI/URI(mailto:link@example.com)>>>>"
        "<</Subtype/Widget/Rect[0 0 9 9]/Parent<</FT/Tx/T(name)/V(In a field)>>>>]"
    )
    data = build_pdf(
        draw_text("On the page"),
        page=annotations,
        extra=b"<</Title(Plan)/Author(Ann)/CreationDate(D:20200102030405+01'00')>>",
        catalog="/Outlines<</First<</Title(In a bookmark)>>>>/AcroForm<</Fields[]>>",
        trailer="/Info 3 0 R",
    )
    result, text = extract_bytes(data)
    for phrase in ("On the page", "Annotator", "In a note", "link@", "In a field", "In a bookmark"):
        assert phrase in text
    assert (result.status, result.reason, result.needs_ocr) == ("complete", None, False)
    assert (result.title, result.author, result.pages) == ("Plan", "Ann", 1)
    assert result.created == datetime(2020, 1, 2, 2, 4, 5, tzinfo=UTC)


def test_xfa_form_data_is_extracted():
    form = "/AcroForm<</Fields[]/XFA[(datasets) 3 0 R]>>"
    data = build_pdf(
        draw_text("Please wait"),
        catalog=form,
        extra=build_pdf_stream(b"<data><name>Ann Lee</name></data>"),
    )
    assert "Ann Lee" in extract_bytes(data)[1]


@pytest.mark.parametrize(
    ("data", "expected", "needs_ocr"),
    [
        (build_pdf(SCAN), "needs_ocr", True),
        (build_pdf(draw_text("Typed"), SCAN), "partial", True),
        (build_pdf(FULL_PAGE_SCAN + draw_text("RECEIVED 3 May")), "partial", True),
        (
            build_pdf(
                FULL_PAGE_SCAN + "".join(draw_text("Header " * 12, y) for y in (770, 755, 20))
            ),
            "partial",
            True,
        ),
        (build_pdf(FULL_PAGE_SCAN + "3 Tr " + draw_text("Read by the scanner")), "complete", False),
        (build_pdf(LOGO + draw_text("A letter")), "complete", True),
        (build_pdf(draw_text("Typed"), ""), "complete", False),
        (build_pdf(""), "empty", False),
        (build_encrypted_pdf(), "encrypted", False),
        (
            build_compound_file(EncryptionInfo=RANDOM_BYTES[:200], EncryptedPackage=RANDOM_BYTES),
            "encrypted",
            False,
        ),
        (
            build_compound_file(WordDocument=b"\xec\xa5\xc1\0" + bytes(6) + b"\0\1" + RANDOM_BYTES),
            "encrypted",
            False,
        ),
        (
            build_compound_file(Workbook=b"\x09\x08\2\0\0\6\x2f\0\0\0" + RANDOM_BYTES),
            "encrypted",
            False,
        ),
        (build_compound_file(Private=RANDOM_BYTES), "unsupported", False),
        (build_docx("Words")[:-60], "partial", False),
        (encode_image(render_text_image("Words")), "needs_ocr", True),
        (build_docx("Words", render_text_image("More")), "complete", True),
        (build_docx("", render_text_image("More")), "needs_ocr", True),
        (build_docx(""), "empty", False),
        (b"", "empty", False),
        (b" \r\n", "empty", False),
        (RANDOM_BYTES, "unsupported", False),
        (b"%PDF-1.4\n" + RANDOM_BYTES, "failed", False),
        (rb"{\rtf1 Cut off in the mid", "partial", False),
        (build_zip_bytes({"a": "Words", "b": ""}), "complete", False),
        (build_zip_bytes({"a": "Words", "b": build_pdf(SCAN)}), "partial", True),
        (build_zip_bytes({"a": "Words", "b": RANDOM_BYTES}), "partial", False),
        (
            build_zip_bytes({"a": "Words", "b": build_zip_bytes({"c": build_encrypted_pdf()})}),
            "partial",
            False,
        ),
        (build_zip_bytes({"a": build_zip_bytes({"b": build_pdf(SCAN)})}), "needs_ocr", True),
        (build_zip_bytes({"a": build_encrypted_pdf()}), "encrypted", False),
    ],
    ids=lambda value: "data" if isinstance(value, bytes) else None,
)
def test_status_and_ocr_flag_reflect_unread_content(data, expected, needs_ocr):
    result, _ = extract_bytes(data)
    assert (result.status, result.needs_ocr) == (expected, needs_ocr)
    assert result.reason or not needs_ocr


def test_truncated_pdf_is_not_complete():
    data = build_pdf(draw_text("First"), draw_text("Second"))
    assert get_status(data[: data.index(b"Second")]) in ("partial", "failed")


def test_message_headers_bodies_and_nested_attachments_are_extracted():
    message = EmailMessage()
    message["From"], message["To"] = "Ann <ann@example.com>", "bob@example.com"
    message["Bcc"], message["Subject"] = "eve@example.com", "Plans"
    message.set_content("In both\nOnly plain")
    message.add_alternative("<p>In both</p><p>Only rich</p>", subtype="html")
    attached = build_zip_bytes({"inner.docx": build_docx("Deep down")})
    message.add_attachment(attached, "application", "zip", filename="outer.zip")
    result, text = extract_bytes(bytes(message))
    for phrase in ("In both", "Only plain", "Only rich", "outer.zip", "inner.docx", "Deep down"):
        assert text.count(phrase) == 1
    assert (result.status, result.subject) == ("complete", "Plans")
    assert result.sender == "Ann <ann@example.com>"
    assert result.recipients == ["bob@example.com", "eve@example.com"]


def test_limits_on_nesting_and_expansion_are_reported():
    nested = build_zip_bytes(
        {"a": "Words", "b": build_zip_bytes({"c": build_zip_bytes({"d": "Deep"})})}
    )
    result, text = extract_bytes(nested, limits=Limits(depth=2))
    assert (result.status, "depth" in result.reason, "Deep" in text) == ("partial", True, False)
    small = Limits(expansion=2, allowance=1000)
    assert get_status(build_zip_bytes({"a": "x" * 10**6}), limits=small) == "too_large"
    assert get_status(build_docx("x" * 10**6), limits=small) == "too_large"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), MemoryError()])
def test_write_callback_error_is_propagated(error):
    def write(text):
        raise error

    with pytest.raises(type(error)):
        extract_document(
            io.BytesIO(build_zip_bytes({"a": "word " * 10**6})), write, ExtractionOptions()
        )


def test_reader_failure_falls_back_to_tika_without_duplicate_text(monkeypatch):
    def read_and_fail(state):
        state.write_line("Some words")
        raise ValueError("Some words")

    monkeypatch.setattr(rtf, "read_rtf", read_and_fail)
    result, text = extract_bytes(rb"{\rtf1 Some words and more\par}")
    assert (text.strip(), result.status) == ("Some words and more", "partial")
    assert "words" not in result.reason


def test_embedded_tika_reports_same_statuses_as_native_readers():
    assert get_status(build_encrypted_pdf(), engine="tika") == "encrypted"
    assert get_status(build_pdf(SCAN), engine="tika") == "needs_ocr"
    assert get_status(build_pdf(draw_text("Typed"), SCAN), engine="tika") == "partial"
    result, text = extract_bytes(b"word " * 200_000 + b"last", engine="tika")
    assert (result.status, text.split()[-1], text.count("word")) == ("complete", "last", 200_000)


def test_ocr_reads_standalone_images_embedded_images_and_only_scanned_pages():
    require_program("tesseract")
    result, text = extract_bytes(build_pdf(draw_text("Typed"), SCAN), ocr="eng")
    assert (result.status, text.count("Typed"), text.count("Scanned words")) == ("complete", 1, 1)
    pages = encode_image(
        render_text_image("First page"),
        "TIFF",
        save_all=True,
        append_images=[render_text_image("Second")],
    )
    result, text = extract_bytes(pages, ocr="eng")
    assert (result.status, result.pages, text.split()) == (
        "complete",
        2,
        ["First", "page", "Second"],
    )
    result, text = extract_bytes(build_docx("", render_text_image("Pasted words")), ocr="eng")
    assert (result.status, result.reason, "Pasted words" in text) == ("complete", None, True)
    assert get_status(encode_image(render_text_image("Words"))[:200], ocr="eng") == "failed"
    assert get_status(build_pdf(SCAN), ocr="none") == "needs_ocr"


def build_blank_image(size, image_format="PNG"):
    return encode_image(Image.new("L", size, "white"), image_format)


def embed_in_odt(image):
    parts = {"mimetype": "application/vnd.oasis.opendocument.text", "Pictures/a": image}
    return build_zip_bytes(parts | {"content.xml": "<document><p>Typed</p></document>"})


def embed_in_xlsx(image):
    with xlsxwriter.Workbook(file := io.BytesIO()) as workbook:
        (sheet := workbook.add_worksheet()).write(0, 0, "Typed")
        sheet.insert_image(1, 1, "a.png", {"image_data": io.BytesIO(image)})
    return file.getvalue()


def embed_in_xls(image):
    drawing = struct.pack("<HHI17x", 0x6E00, 0xF01E, len(image) + 17) + image
    records = (0x809, b"\0\6"), (0x204, bytes(6) + b"\5\0\0Typed"), (0xEB, drawing), (10, b"")
    return build_compound_file(
        Workbook=b"".join(
            struct.pack("<HH", record_type, len(payload)) + payload
            for record_type, payload in records
        )
    )


def embed_in_rtf(image):
    return rb"{\rtf1 Typed{\pict %b}}" % image.hex().encode()


def embed_in_html(image):
    return b'<html><p>Typed<img src="data:image/png;base64,%b">' % base64.encodebytes(image)


def embed_in_css(image):
    return b'<html><p style="background:url(data:image/png;base64,%b)">Typed' % base64.b64encode(
        image
    )


def embed_in_mail(image, attached=None):
    message = EmailMessage()
    message["From"], message["Subject"] = "ann@example.com", "Plans"
    message.set_content('<p>Typed<img src="cid:a@b">', subtype="html")
    message.add_related(image, "image", "png", cid="<a@b>")
    message.add_attachment(attached or b"Words", "application", "octet-stream", filename="a")
    return bytes(message)


EMBED_FUNCTIONS = [
    embed_in_odt,
    embed_in_xlsx,
    embed_in_xls,
    embed_in_rtf,
    embed_in_html,
    embed_in_css,
    embed_in_mail,
]


@pytest.mark.parametrize("embed_image", EMBED_FUNCTIONS)
def test_embedded_image_needs_ocr_above_size_threshold(embed_image):
    small = [(900, 15), (15, 900), (300, 150), (150, 300), (200, 200)]
    large = [(301, 16), (300, 151), (151, 300), (201, 200)]
    for size in small + large:
        result, _ = extract_bytes(embed_image(build_blank_image(size)))
        assert (result.status, result.needs_ocr) == ("complete", size in large)


@pytest.mark.parametrize("embed_image", EMBED_FUNCTIONS)
def test_ocr_reads_embedded_images(embed_image):
    require_program("tesseract")
    result, text = extract_bytes(
        embed_image(encode_image(render_text_image("Pasted words"))), ocr="eng"
    )
    assert (result.status, result.needs_ocr, "Pasted words" in text) == ("complete", False, True)


def test_unknown_size_image_and_small_standalone_image_need_ocr():
    icon = build_blank_image((32, 32))
    for data in (
        embed_in_odt(RANDOM_BYTES),
        embed_in_rtf(RANDOM_BYTES),
        embed_in_mail(icon, attached=icon),
        build_zip_bytes({"a": icon}),
    ):
        assert extract_bytes(data)[0].needs_ocr
    assert get_status(icon) == "needs_ocr"


def build_wmf(*sizes, text=b"Charts"):
    records = [(0x521, struct.pack("<H", len(text)) + text)] if text else []
    records += [(0xF43, bytes(22) + build_blank_image(size, "DIB")) for size in sizes]
    body = b"".join(
        struct.pack("<IH", len(payload) // 2 + 3, record_type) + payload
        for record_type, payload in records
    )
    return b"\1\0\x09\0" + bytes(14) + body


def test_metafile_needs_ocr_unless_it_has_only_text_and_icons():
    assert not extract_bytes(embed_in_rtf(build_wmf()))[0].needs_ocr
    assert not extract_bytes(embed_in_rtf(build_wmf((32, 32))))[0].needs_ocr
    for metafile in (build_wmf(text=b""), build_wmf((400, 400)), build_wmf(*[(400, 8)] * 50)):
        assert extract_bytes(embed_in_rtf(metafile))[0].needs_ocr


def draw_inline_image(image, matrix="300 0 0 67 72 500"):
    head = f"BI /W {image.width} /H {image.height} /CS /G /BPC 8 /F /AHx ID"
    return f"q {matrix} cm {head} {image.tobytes().hex()}> EI Q "


MEDIUM_IMAGE = "q 300 0 0 67 72 500 cm /I Do Q "
IMAGE_FORM_ENTRIES = "/BBox[0 0 612 792]/Resources<</XObject<</I 4 0 R>>>>"


def build_image_placement_pdfs():
    image, heading = render_text_image("Scanned words"), draw_text("Typed", 700)
    strips = (
        draw_inline_image(image.crop((0, y, 900, y + 10)), f"270 0 0 3 72 {500 - y * 0.3}")
        for y in range(0, 200, 10)
    )
    stamp = "/Annots[<</Subtype/Stamp/Rect[0 0 612 792]/AP<</N 3 0 R>>>>]"
    return {
        "below a heading": build_pdf(heading + MEDIUM_IMAGE),
        "on a full page": build_pdf(heading + draw_text("word " * 20, 300) * 40 + MEDIUM_IMAGE),
        "over most of a page": build_pdf(heading + "q 612 0 0 260 0 330 cm /I Do Q "),
        "on each page": build_pdf(heading + MEDIUM_IMAGE, draw_text("More") + MEDIUM_IMAGE),
        "cropped": build_pdf(heading + "72 500 20 20 re W n " + MEDIUM_IMAGE),
        "cropped on a turned page": build_pdf(
            heading + "190 99 9 9 re W n q 0 300 -67 0 200 99 cm /I Do Q ", page="/Rotate 90"
        ),
        "beside hidden text": build_pdf(
            heading + MEDIUM_IMAGE + "3 Tr " + draw_text("Hidden", 100)
        ),
        "inline": build_pdf(heading + draw_inline_image(image)),
        "stored sideways": build_pdf(
            heading + draw_inline_image(image.rotate(90, expand=True), "0 -67 300 0 72 500")
        ),
        "on a turned page": build_pdf(
            heading + "q 0 300 -67 0 200 99 cm /I Do Q ", page="/Rotate 90"
        ),
        "in strips": build_pdf(heading + "".join(strips)),
        "as a stamp": build_pdf(
            heading + "%/I ",
            page=stamp,
            extra=build_pdf_stream(MEDIUM_IMAGE.encode(), "/Subtype/Form" + IMAGE_FORM_ENTRIES),
        ),
    }


@pytest.mark.parametrize("placement", build_image_placement_pdfs())
def test_pdf_image_on_text_page_is_flagged_and_read_with_ocr(placement):
    data = build_image_placement_pdfs()[placement]
    assert extract_bytes(data)[0].needs_ocr
    require_program("tesseract")
    result, text = extract_bytes(data, ocr="eng")
    assert (result.status, result.needs_ocr) == ("complete", False)
    assert (text.count("Typed"), text.count("Scanned words")) == (1, 1)


def test_pdf_icons_and_images_with_ocr_layer_need_no_ocr():
    icon = Image.new("L", (32, 32))
    for page in (
        draw_text("Typed") + draw_inline_image(icon),
        draw_inline_image(icon),
        draw_inline_image(icon, "612 0 0 792 0 0") + draw_text("Typed"),
        MEDIUM_IMAGE + "3 Tr " + draw_text("Scanned words", 520),
    ):
        assert not extract_bytes(build_pdf(page))[0].needs_ocr


def test_unextractable_pdf_image_still_needs_ocr():
    require_program("tesseract")
    pattern = build_pdf_stream(
        MEDIUM_IMAGE.encode(), "/PatternType 1/PaintType 1/XStep 612/YStep 792" + IMAGE_FORM_ENTRIES
    )
    corrupt_pdf = build_pdf(draw_text("Typed") + MEDIUM_IMAGE).replace(
        b"/FlateDecode", b"/DCTDecode  "
    )
    for data in (build_pdf(draw_text("Typed") + "%/I ", extra=pattern), corrupt_pdf):
        assert extract_bytes(data, ocr="eng")[0].needs_ocr


def test_ocr_setup_error_names_missing_component_and_install_command(monkeypatch):
    require_program("tesseract")
    assert find_ocr_setup_error("eng") is None
    assert get_ocr_version().startswith("tesseract")
    assert "apt install tesseract-ocr-xyz" in find_ocr_setup_error("eng+xyz")
    monkeypatch.setenv("PATH", "")
    assert "not installed" in find_ocr_setup_error("eng")
    assert get_status(encode_image(render_text_image("Words")), ocr="eng") == "needs_ocr"


@pytest.fixture
def server():
    class TikaHandler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.server.requests.append(
                (self.path, self.rfile.read(int(self.headers["Content-Length"])))
            )
            code, response = self.server.response
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), TikaHandler) as http_server:
        http_server.requests = []
        http_server.response = 200, [{"X-TIKA:content": "From the server", "dc:title": "Plan"}]
        http_server.settings = {
            "engine": "server",
            "tika_url": f"http://127.0.0.1:{http_server.server_port}",
        }
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


def test_tika_server_text_and_errors_are_reported(server):
    result, text = extract_bytes(b"Some words", **server.settings)
    assert (result.status, result.title, text.strip()) == ("complete", "Plan", "From the server")
    assert server.requests == [("/rmeta/text", b"Some words")]
    server.response[1].append({"X-TIKA:EXCEPTION:embedded_exception": "Bad near Ann Lee"})
    result, _ = extract_bytes(b"Some words", **server.settings)
    assert (result.status, "Ann" in result.reason) == ("partial", False)
    server.response = 422, "EncryptedDocumentException"
    assert get_status(b"Some words", **server.settings) == "encrypted"
    server.response = 503, ""
    with pytest.raises(OSError, match="503"):
        extract_bytes(build_zip_bytes({"a": "Some words"}), **server.settings)


def test_unreachable_server_raises_without_starting_server_or_logging(tmp_path):
    script = (
        "import io, sys; from reshelve.content import ExtractionOptions, extraction\n"
        "settings = ExtractionOptions(engine='server', tika_url=sys.argv[1])\n"
        "try: extraction.extract_document(io.BytesIO(b'Words'), print, settings)\n"
        "except OSError as error: print(error)"
    )
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        command = [
            sys.executable,
            "-c",
            script,
            f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}",
        ]
        process = subprocess.run(command, env={"TMPDIR": tmp_path}, capture_output=True, text=True)
    assert ("is unreachable" in process.stdout, process.stderr) == (True, "")
    assert not list(tmp_path.iterdir())


def count_words(text):
    return Counter(re.findall(r"\w+", text.lower()))


#: Documents with status "complete" that lack over 10% of Tika's words, by file name prefix.
KNOWN_DIFFERENCES = {
    "85f19c": "Tika outputs the only sentence three times; reshelve outputs it twice",
    **dict.fromkeys(
        ("db4386", "f4d0b2", "52b5ac", "19a8a7"), "Tika adds text that is not in the document"
    ),
    **dict.fromkeys(
        ("d97daf", "e35058", "771eec"), "Tika does not strip layout codes from headers"
    ),
    "2aecab": "Tika misdetects Windows-1252 as EBCDIC",
    "a39581": "Tika splits a word at a comment's anchor",
    "31917c": "Tika ignores the workbook's 1904 date system",
    "d5c6a8": "Tika generates a name for the tar inside a tgz",
    "455956": "the names in the zip need a code page",
}


def test_word_recall_against_tika_on_public_documents():
    references, counts, unexplained = require_public_data("tika-text"), [], []
    for path in sorted(require_public_data("documents").glob("*/*")):
        result, text = extract_bytes(path.read_bytes())
        reference = references / path.parent.name / f"{path.name}.txt"
        expected_words = count_words(reference.read_text()) if reference.exists() else Counter()
        if result.media_type == "application/vnd.ms-excel":
            # For a formula with an error value, Tika outputs a 0 that is not in the file.
            expected_words -= Counter({"0": len(re.findall(r"#(?:REF!|VALUE!|DIV/0!|N/A)", text))})
        if expected_words:
            actual_words = count_words(text)
            matched = (
                (expected_words & actual_words).total(),
                expected_words.total(),
                len(expected_words & actual_words),
                len(expected_words),
            )
            counts.append(matched)
            if (
                matched[0] < 0.9 * matched[1]
                and not result.reason
                and path.name[:6] not in KNOWN_DIFFERENCES
            ):
                unexplained.append(path.name)
    for pairs in ([count[:2] for count in counts], [count[2:] for count in counts]):
        assert sum(matched for matched, _ in pairs) >= 0.99 * sum(total for _, total in pairs)
        assert mean(matched / total for matched, total in pairs) >= 0.97
    assert not unexplained


@pytest.mark.parametrize(
    "extension", ["doc", "xls", "ppt", "docx", "xlsx", "odt", "rtf", "pdf", "msg"]
)
def test_truncated_document_with_missing_words_is_not_complete(extension):
    paths = sorted((require_public_data("documents") / extension).iterdir())
    for data in (path.read_bytes() for path in paths[:4]):
        result, text = extract_bytes(data[: len(data) // 2])
        if result.status in ("complete", "empty"):
            assert not count_words(extract_bytes(data)[1]) - count_words(text)


@pytest.mark.parametrize("subtype", ["Stamp", "Watermark"])
def test_pdf_annotation_appearance_text_is_extracted(subtype):
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    appearance = build_pdf_stream(
        draw_text("Received by Ann", 100).encode(), f"/BBox[0 0 612 792]{font}"
    )
    annotations = f"/Annots[<</Subtype/{subtype}/Rect[0 0 612 792]/AP<</N 3 0 R>>>>]"
    result, text = extract_bytes(
        build_pdf(draw_text("On the page"), page=annotations, extra=appearance)
    )
    assert (result.status, " ".join(text.split())) == ("complete", "On the page Received by Ann")


def test_outlined_text_needs_ocr_despite_page_number():
    outlines = "72 400 m 73 409 74 409 75 400 c 74 402 l 73 402 l f " * 400
    assert extract_bytes(build_pdf(outlines + draw_text("Page 1", 20)))[0].error_statuses == {
        "needs_ocr"
    }
    assert get_status(build_pdf(outlines + draw_text("The label of a chart"))) == "complete"


def test_metafile_with_unsupported_text_record_needs_ocr():
    def build_record(record_type, body):
        return struct.pack("<II", record_type, 8 + len(body)) + body

    text_record = build_record(84, struct.pack("<36xII24x", 2, 76) + "Hi".encode("utf-16-le"))
    emf = build_record(1, bytes(32) + b" EMF" + bytes(44)) + text_record
    assert (get_status(emf), extract_bytes(emf)[0].needs_ocr) == ("complete", False)
    assert extract_bytes(emf + build_record(108, bytes(28) + b"Ann "))[0].needs_ocr


def test_tika_only_container_is_not_complete():
    def build_attribute(name, data):
        return (
            struct.pack("<BII", 2, name, len(data))
            + data
            + (sum(data) % 65536).to_bytes(2, "little")
        )

    parts = (
        (0x69002, bytes(14)),
        (0x18010, b"scan.png\0"),
        (0x6800F, encode_image(render_text_image("Words"))),
    )
    winmail = b"\x78\x9f\x3e\x22\1\0" + b"".join(build_attribute(*part) for part in parts)
    assert extract_bytes(winmail)[0].reason == "members of the container format cannot be verified"


def test_images_in_tika_formats_need_ocr():
    scan = encode_image(render_text_image("Words"))
    word = (
        '<?xml version="1.0"?><w:wordDocument xmlns:w="http://schemas.microsoft.com/office/word/'
        f'2003/wordml"><w:binData>{base64.b64encode(scan).decode()}</w:binData></w:wordDocument>'
    )
    assert extract_bytes(word.encode())[0].needs_ocr
    pages, _ = extract_bytes(
        build_zip_bytes({"Index/Document.iwa": RANDOM_BYTES, "Data/scan.png": scan})
    )
    assert (pages.needs_ocr, pages.reason) == (
        True,
        "the file format supports only metadata extraction",
    )
