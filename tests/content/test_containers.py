import bz2
import gzip
import io
import lzma
import random
import struct
import sys
import tarfile
import tracemalloc
import zipfile
import zlib
from datetime import UTC, datetime
from email.message import EmailMessage

import olefile
import py7zr
import pypdfium2
import pytest

from fixtures.support import require_public_data
from reshelve.content import ExtractionError, ExtractionOptions, Limits, containers, type_detection
from reshelve.content.mail import mapi
from reshelve.content.mail.eml_writer import Attachment, serialize_eml
from reshelve.content.mail.message import Body, Mail
from reshelve.content.mail.mime import read_eml
from reshelve.content.mail.msg import read_msg
from reshelve.content.ole.reader import CompoundFile
from reshelve.content.ole.writer import serialize_compound_file

SETTINGS = ExtractionOptions()
RANDOM_BYTES = random.Random(0).randbytes(2_500_000)
FILES = [("a.txt", b"one"), ("in/b.bin", RANDOM_BYTES), ("a.txt", b"two"), ("empty", b"")]
PDF = b"%PDF-1.4 the real file"
pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")


def iterate_members(data, settings=SETTINGS):
    file = io.BytesIO(data)
    return containers.iter_members(file, type_detection.detect_media_type(file), settings)


def list_members(data, settings=SETTINGS):
    """Return (name, bytes or error status) per member, then any container error status."""
    results = []
    try:
        for name, _, content in iterate_members(data, settings):
            try:
                results.append((name, getattr(content, "status", None) or content.read()))
            except ExtractionError as error:
                results.append((name, error.status))
    except ExtractionError as error:
        results.append(error.status)
    return results


class NonSeekableFile(io.BytesIO):
    def seek(self, *_):
        raise OSError


def build_zip(files, method=zipfile.ZIP_DEFLATED, file_class=io.BytesIO):
    with zipfile.ZipFile(file := file_class(), "w", method) as archive:
        for name, data in files:
            archive.writestr(name, data)
    return file.getvalue()


def build_tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in files:
            header = tarfile.TarInfo(name)
            header.size, header.type = len(data), b"5" if name.endswith("/") else b"0"
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


def build_7z(files, file=None, mode="w", **options):
    with py7zr.SevenZipFile(file := file or io.BytesIO(), mode, **options) as archive:
        for name, data in files:
            archive.writestr(data, name)
    return file.getvalue()


def build_compound_file(tree):
    return b"".join(serialize_compound_file(tree))


def build_packager_object(name, data):
    path = b"C:\\Temp\\" + name + b"\0"
    head = b"\2\0" + name + b"\0" + path + struct.pack("<HHI", 0, 3, len(path)) + path
    return head + struct.pack("<I", len(data)) + data


def build_native_storage(name, data):
    package = build_packager_object(name, data)
    return {"\1Ole10Native": struct.pack("<I", len(package)) + package}


def read_public_document(suffix):
    return next(require_public_data("documents").glob(f"*/*{suffix}")).read_bytes()


@pytest.mark.parametrize("method", [0, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_lists_duplicate_names_and_omits_directories(method):
    assert list_members(build_zip([("in/", b""), *FILES], method)) == FILES


def test_zip64_members_are_read(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2)
    assert list_members(build_zip(FILES)) == FILES


def test_zip_timestamps_are_utc():
    data = build_zip([(zipfile.ZipInfo("a", (2020, 2, 3, 4, 5, 6)), b"")])
    assert next(iterate_members(data)).modified == datetime(2020, 2, 3, 4, 5, 6, tzinfo=UTC)


@pytest.mark.parametrize(("name", "encoding"), [("表.txt", "cp932"), ("Отчёт.txt", "cp866")])
def test_zip_names_are_decoded_with_code_page(name, encoding):
    encoded_name = name.encode(encoding)
    data = build_zip([("x" * len(encoded_name), b"one")]).replace(
        b"x" * len(encoded_name), encoded_name
    )
    assert list_members(data, ExtractionOptions(code_page=encoding)) == [(name, b"one")]
    assert list_members(data)[0][1] == b"one"


@pytest.mark.parametrize(
    ("offset", "value", "status"), [(8, 1, "encrypted"), (10, 98, "unsupported"), (16, 0, "failed")]
)
def test_unreadable_member_does_not_affect_other_members(offset, value, status):
    data = bytearray(build_zip([("a", b"one"), ("b", b"two")]))
    data[data.index(b"PK\1\2") + offset] = value
    assert list_members(bytes(data)) == [("a", status), ("b", b"two")]


@pytest.mark.parametrize("file_class", [io.BytesIO, NonSeekableFile])
def test_truncated_zip_lists_readable_members(file_class):
    files = [("inner.zip", build_zip([("x", b"y")])), ("b", b"two")]
    data = build_zip(files, zipfile.ZIP_STORED, file_class)
    assert list_members(data[:-60]) == [*files, "failed"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_tar_members_are_listed_with_any_compression(compress):
    files = [("a", b"one"), ("é" * 200, b"two"), ("a", b"")]
    assert list_members(compress(build_tar([("in/", b""), *files]))) == files


def test_corrupt_tar_has_failed_status():
    data = build_tar(FILES)
    assert list_members(data[:1024] + b"?" * 512 + data[1536:]) == [FILES[0], "failed"]
    assert list_members(gzip.compress(data)[:2_000_000]) == [
        FILES[0],
        ("in/b.bin", "failed"),
        "failed",
    ]


def test_compressed_non_tar_file_has_one_member():
    with gzip.GzipFile("notes.txt", "w", fileobj=(file := io.BytesIO())) as compressed:
        compressed.write(b"one")
    assert list_members(file.getvalue()) == [("notes.txt", b"one")]
    assert list_members(bz2.compress(b"one")) == [("", b"one")]


@pytest.mark.parametrize("method", ["LZMA2", "LZMA", "COPY", "DEFLATE", "BZIP2", "ZSTD", None])
def test_7z_members_can_be_read_or_skipped(method):
    files = [("zeros", bytes(5_000_000)), *FILES]
    data = build_7z(files, filters=method and [{"id": getattr(py7zr, f"FILTER_{method}")}])
    assert list_members(data) == files
    assert [
        member.content.read() for member in iterate_members(data) if member.name == "a.txt"
    ] == [b"one", b"two"]


def test_7z_with_multiple_blocks_is_read():
    first = io.BytesIO(build_7z([("a", b"one")]))
    assert list_members(build_7z([("b", b"two")], first, "a")) == [("a", b"one"), ("b", b"two")]


def test_encrypted_7z_has_encrypted_status():
    assert list_members(build_7z(FILES[:1], password="x")) == [("a.txt", "encrypted")]
    assert list_members(build_7z(FILES[:1], password="x", header_encryption=True)) == ["encrypted"]


@pytest.mark.parametrize(("module", "extra"), [("py7zr", "7z"), ("pypff", "pst")])
def test_missing_extra_error_includes_install_command(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ExtractionError, match=rf'pip install "\.\[{extra}\]"') as exception_info:
        list(iterate_members({"7z": b"7z\xbc\xaf\x27\x1c", "pst": b"!BDN....SM"}[extra]))
    assert exception_info.value.status == "unsupported"


def build_message(subject="Hello"):
    message = EmailMessage()
    message["From"], message["To"] = "Zoë <zoe@example.com>", '"Lee, Al" <al@example.com>'
    message["Subject"], message["Date"] = subject, "Mon, 1 Jan 2024 02:00:00 +0200"
    message.set_content("Grüße", charset="latin-1", cte="quoted-printable")
    return message


def test_eml_headers_bodies_and_attachments_are_parsed():
    message = build_message("Über " * 30 + "alles")
    message.add_alternative("<p>Grüße</p>", subtype="html")
    names = ["scan.pdf", "scan.pdf", None, "Q1/Q2.txt", "Отчёт " * 20 + ".txt"]
    for name in names:
        message.add_attachment(RANDOM_BYTES, "application", "pdf", filename=name)
    message.add_attachment(build_message("Re: a/b"))
    *files, (name, attached) = list_members(message.as_bytes())
    assert files == [((name or "").replace("/", "_"), RANDOM_BYTES) for name in names]
    assert (name, attached) == ("Re: a_b.eml", build_message("Re: a/b").as_bytes())
    parsed_mail = read_eml(io.BytesIO(message.as_bytes()))
    assert (parsed_mail.subject, parsed_mail.sender) == (
        message["Subject"],
        "Zoë <zoe@example.com>",
    )
    assert (parsed_mail.to, parsed_mail.date) == (
        ["Lee, Al <al@example.com>"],
        datetime(2024, 1, 1, tzinfo=UTC),
    )
    bodies = [(body.kind, body.text.strip(), body.group) for body in parsed_mail.bodies]
    assert bodies == [("text", "Grüße", 0), ("html", "<p>Grüße</p>", 0)]


@pytest.mark.parametrize(
    "message_tail",
    [
        b"Content-Type: multipart/mixed; boundary=lost\n\nwords",
        b"Content-Type: multipart/mixed; boundary=b\n\n--b\n\nwords",
        b"Content-Type: text/plain; charset=nonsense\n\nwords",
        b"a stray line\nContent-Transfer-Encoding: base64\n\ndw==\nb3Jkcw",
        b"Content-Transfer-Encoding: x-uuencode\n\nbegin 644 a\n%=V]R9',\n`\nend\n",
    ],
)
def test_malformed_message_body_is_parsed(message_tail):
    parsed_mail = read_eml(io.BytesIO(b"From: a@example.com\n" + message_tail))
    assert [body.text for body in parsed_mail.bodies] == ["words"]


def test_encrypted_message_has_encrypted_status():
    data = b"MIME-Version: 1.0\nContent-Type: application/pkcs7-mime; smime-type=enveloped-data\n\n"
    assert read_eml(io.BytesIO(data)).error_status == "encrypted"
    assert list_members(data) == [("", "encrypted")]


def test_mbox_is_split_into_messages():
    body = b"\n\nFrom me to you\n%bFrom there\n" + b"long\n" * 100_000
    line = b"From a@example.com Mon Jan  1 00:00:00 2024\n"
    heads = [b"From: a@example.com\nSubject: %d" % number for number in range(5)]
    data = b"".join(line + head + body % b">" + b"\n" for head in heads)
    assert list_members(data) == [
        (f"{index}.eml", head + body % b"") for index, head in enumerate(heads)
    ]


def build_msg_storage(header_size, texts, **extra_streams):
    streams = {
        f"__substg1.0_{key:04X}001F": text.encode("utf-16-le") for key, text in texts.items()
    }
    return {"__properties_version1.0": bytes(header_size), **streams, **extra_streams}


def test_nested_msg_is_extracted_with_its_attachments():
    first = "__attach_version1.0_#00000000"
    file = build_msg_storage(8, {0x3707: "Q1/Q2.bin"}, **{"__substg1.0_37010102": RANDOM_BYTES})
    inner = build_msg_storage(24, {0x37: "Inner", 0x1000: "Words"}, **{first: file})
    outer = build_msg_storage(
        32, {}, **{first: build_msg_storage(8, {}, **{"__substg1.0_3701000D": inner})}
    )
    [(name, data)] = list_members(build_compound_file(outer))
    assert name == "Inner.msg"
    assert read_msg(io.BytesIO(data)).bodies[0].text == "Words"
    assert list_members(data) == [("Q1_Q2.bin", RANDOM_BYTES)]


def test_decompressed_rtf_matches_declared_size():
    for path in (require_public_data("documents") / "msg").iterdir():
        streams = CompoundFile(io.BytesIO(path.read_bytes())).root.children
        if compressed := streams.get("__substg1.0_10090102"):
            rtf = mapi.decompress_rtf(data := compressed.read())
            assert rtf.startswith(rb"{\rtf1")
            assert len(rtf) == int.from_bytes(data[4:8], "little")


def test_pst_messages_include_nested_attachments():
    messages = list_members(read_public_document("testPST.pst"))
    assert messages == list_members(read_public_document("testPST.pst"))
    assert len(messages) == 7
    [(_, forwarded)] = [member for _, data in messages for member in list_members(data)]
    [(name, data)] = list_members(forwarded)
    assert (name, type_detection.detect_media_type(io.BytesIO(data))) == (
        "attachment.docx",
        type_detection.DOCX,
    )


def test_serialized_eml_preserves_fields_and_lists_unreadable_attachments():
    original_mail = Mail("Ü\r\nBcc: x", 'A "B", C <a@example.com>', ["Zoë <z@example.com>"])
    original_mail.bodies = [Body("text", b"a", "utf-8"), Body("html", b"<p>a", "utf-8")]
    files = [
        Attachment("lost", ExtractionError("failed", "")),
        Attachment("é;.bin", [RANDOM_BYTES]),
    ]
    data = b"".join(serialize_eml(original_mail, None, files, 0))
    parsed_mail = read_eml(io.BytesIO(data))
    assert (parsed_mail.subject, parsed_mail.sender, parsed_mail.to) == (
        original_mail.subject,
        original_mail.sender,
        original_mail.to,
    )
    assert [body.data for body in parsed_mail.bodies] == [b"a", b"<p>a"]
    assert list_members(data) == [("lost", "failed"), ("é;.bin", RANDOM_BYTES)]


def test_pdf_attachments_are_listed():
    document = pypdfium2.PdfDocument.new()
    document.new_page(9, 9)
    document.new_attachment("a.txt").set_data(b"one")
    document.save(file := io.BytesIO())
    assert list_members(file.getvalue()) == [("a.txt", b"one")]
    assert [name for name, _ in list_members(read_public_document("FileEmbInAnnotation.pdf"))] == [
        "Excel.xlsx"
    ]


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 17_000_000])
def test_serialized_compound_file_is_readable_by_olefile(size):
    data = (RANDOM_BYTES * 7)[:size]
    written = build_compound_file(
        {"In": {"Data": data}, **{f"s{index}": b"%d" % index for index in range(200)}}
    )
    with olefile.OleFileIO(written, raise_defects=olefile.DEFECT_INCORRECT) as ole_file:
        assert ole_file.openstream("In/Data").read() == data
        assert ole_file.openstream("s199").read() == b"199"
    assert CompoundFile(io.BytesIO(written)).root.children["in"].children["data"].read() == data


def test_doc_objects_are_unwrapped():
    pool = {
        "_1": build_native_storage(b"notes.txt", RANDOM_BYTES),
        "_2": {"CONTENTS": PDF, "\1Ole": b"a"},
        "_3": {"Workbook": b"cells"},
        "_4": {"Equation Native": b"a"},
        "_5": {"\1Ole": b"a link", "\3PIC": b"a"},
        "_6": {"\3OCXNAME": b"a", "contents": b"a"},
    }
    assert list_members(build_compound_file({"WordDocument": b"a", "ObjectPool": pool})) == [
        ("notes.txt", RANDOM_BYTES),
        ("_2.pdf", PDF),
        ("_3.xls", build_compound_file({"Workbook": b"cells"})),
    ]


def test_xls_and_ppt_objects_are_unwrapped():
    wrapper = build_native_storage(b"a.txt", b"one")
    assert list_members(build_compound_file({"Workbook": b"a", "MBD01": wrapper})) == [
        ("a.txt", b"one")
    ]
    compressed = [bytes(4) + b"damaged", bytes(4) + zlib.compress(build_compound_file(wrapper))]
    records = b"".join(struct.pack("<HHI", 16, 0x1011, len(data)) + data for data in compressed)
    slides = build_compound_file({"PowerPoint Document": records})
    assert list_members(slides) == [("object1", "failed"), ("a.txt", b"one")]


def test_ooxml_members_include_objects_and_exclude_images():
    link = b'<Relationship Type="x/oleObject" Target="../else%20where.dat"/>'
    parts = {
        "[Content_Types].xml": b"",
        "word/document.xml": b"",
        "word/_rels/document.xml.rels": link,
        "word/media/image1.png": b"a",
        "word/media/sound.wav": b"a",
        "word/embeddings/oleObject1.bin": build_compound_file(
            build_native_storage(b"a.txt", b"one")
        ),
        "word/embeddings/Sheet.xlsx": b"two",
        "else where.dat": b"three",
    }
    expected = [("a.txt", b"one"), ("Sheet.xlsx", b"two"), ("else where.dat", b"three")]
    assert list_members(build_zip(parts.items())) == expected


def test_odf_objects_are_extracted():
    entry = '<m:file-entry m:full-path="{}" m:media-type="{}"/>'.format
    chart = type_detection.ODF_PREFIX + "chart"
    parts = {
        "mimetype": type_detection.ODT,
        "META-INF/manifest.xml": entry("Object 2/", type_detection.ODS) + entry("Object 3/", chart),
        "Object 1": build_compound_file({"CONTENTS": PDF}),
        "Object 2/content.xml": "<cells/>",
        "Object 3/content.xml": "<chart/>",
        "ObjectReplacements/Object 1": "a",
    }
    first, (name, sheet) = list_members(build_zip(parts.items()))
    assert (first, name) == (("Object 1.pdf", PDF), "Object 2.ods")
    assert type_detection.detect_media_type(io.BytesIO(sheet)) == type_detection.ODS
    assert zipfile.ZipFile(io.BytesIO(sheet)).read("content.xml") == b"<cells/>"


def test_rtf_objects_are_extracted():
    def build_ole1_object(class_name, data):
        return (
            struct.pack("<III", 0x501, 2, len(class_name))
            + class_name
            + struct.pack("<8xI", len(data))
            + data
        )

    first = (
        build_ole1_object(b"Package\0", build_packager_object(b"a.bin", RANDOM_BYTES))
        .hex("\n", 39)
        .encode()
    )
    second = build_ole1_object(b"AcroExch\0", build_compound_file({"CONTENTS": PDF}))
    data = rb"{\rtf1 {\object{\*\objdata %b}}{\object{\*\objdata\bin%d %b}} \\objdata 01}"
    assert list_members(data % (first, len(second), second)) == [
        ("a.bin", RANDOM_BYTES),
        ("object2.pdf", PDF),
    ]


def test_pst_is_archive_eml_is_not_and_text_has_no_members():
    assert containers.is_archive(type_detection.PST)
    assert not containers.is_archive(type_detection.EML)
    assert list_members(b"plain words") == []


def traverse_members(file, limit_tracker, depth=0, member_names=None):
    for member in limit_tracker.iter_members(
        file, type_detection.detect_media_type(file), SETTINGS, depth
    ):
        if member_names is not None:
            member_names.append(member.name)
        if not isinstance(member.content, ExtractionError):
            with containers.spool_stream(member.content, SETTINGS) as inner:
                traverse_members(inner, limit_tracker, depth + 1, member_names)


def get_limit_error(data, **limits):
    """Return the limit error's message and the names of the members yielded before it."""
    member_names = []
    with pytest.raises(ExtractionError) as exception_info:
        traverse_members(
            io.BytesIO(data),
            containers.LimitTracker(Limits(**limits), len(data)),
            member_names=member_names,
        )
    assert exception_info.value.status == "too_large"
    return str(exception_info.value), member_names


@pytest.mark.parametrize("build_archive", [build_zip, build_7z])
def test_declared_size_and_count_limits_apply_before_first_member(build_archive):
    data = build_archive([("a", b"a"), ("b", b"b"), ("c", bytes(3_000_000))])
    assert get_limit_error(data, members=2) == (
        "the member count exceeds the limit of 2 members",
        [],
    )
    reason, member_names = get_limit_error(data, allowance=1000)
    assert ("expansion" in reason, member_names) == (True, [])


def test_limits_apply_to_nested_members_and_undeclared_sizes():
    inner = gzip.compress(bytes(600_000))
    data = build_zip([("a", inner), ("b", inner)])
    assert "expansion" in get_limit_error(data, allowance=1_000_000)[0]
    assert "3 members" in get_limit_error(data, members=3)[0]
    assert get_limit_error(data, depth=1) == ("member nesting exceeds the depth limit of 1", ["a"])
    traverse_members(
        io.BytesIO(data), containers.LimitTracker(Limits(depth=2, members=4), len(data))
    )


@pytest.mark.parametrize(
    "build_archive",
    [
        build_zip,
        lambda files: build_zip(files, zipfile.ZIP_BZIP2),
        lambda files: gzip.compress(build_tar(files), 1),
        lambda files: build_7z(files, filters=[{"id": py7zr.FILTER_LZMA2, "preset": 0}]),
    ],
)
def test_large_member_is_streamed_with_bounded_memory(build_archive, tmp_path):
    data, settings = (
        build_archive([("a", bytes(80_000_000))]),
        ExtractionOptions(spill=str(tmp_path)),
    )
    tracemalloc.start()
    try:
        for member in iterate_members(data):
            with containers.spool_stream(member.content, settings) as file:
                assert file.seek(0, io.SEEK_END) == 80_000_000
                assert sys.platform == "win32" or not list(tmp_path.iterdir())
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "extension", ["7z", "doc", "eml", "msg", "odt", "ppt", "pst", "tgz", "zip"]
)
def test_corrupt_input_raises_only_extraction_error(extension):
    rng = random.Random(extension)
    for path in sorted((require_public_data("documents") / extension).iterdir())[:12]:
        original = path.read_bytes()
        list_members(original[: rng.randrange(len(original))])
        for _ in range(5):
            data = bytearray(original)
            for _ in range(20):
                data[rng.randrange(len(data))] = rng.randrange(256)
            list_members(bytes(data))
