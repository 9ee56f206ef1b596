import base64
import gzip
import io
import zipfile
from email import message_from_bytes, policy
from email.message import EmailMessage

import pytest

from fixtures.support import build_email, build_zip_bytes
from reshelve.content import ExtractionOptions
from reshelve.redaction import RedactionError, document
from reshelve.redaction.terms import Term, TermMatcher

pytestmark = pytest.mark.quick

TERMS = TermMatcher(Term(text, "name") for text in ("Ann Lee", "Jörg", "kim@example.net"))
HEADER = b"From: pat@example.org\r\nMIME-Version: 1.0\r\n"


def redact_bytes(data):
    return document.redact_document(data, TERMS, ExtractionOptions())[0]


def redact_and_parse(data):
    message = message_from_bytes(redact_bytes(data), policy=policy.default)
    assert not any(part.defects for part in message.walk())
    return message


def test_message_without_terms_is_returned_unchanged():
    data = build_email("Nobody", [("a.txt", b"at all")])
    assert redact_bytes(data) is data


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Subject", b"For Ann\r\n Lee today", "For *** *** today"),
        ("Subject", b"=?utf-8?q?Gr=C3=BC=C3=9Fe_J=C3?= =?utf-8?q?=B6rg?=", "Grüße ███"),
        ("Subject", b"=?utf-8?b?QW5u?= Lee today", "*** today"),
        ("Subject", b"For J\xf6rg", "For ***"),
        ("To", b"Team: Ann Lee <a@b.org>, kim@example.net;", "Team: *** <a@b.org>, ***@***;"),
        (
            "To",
            b"=?latin1?q?B=F6ll=2C_J=F6rg?= <a@b.org>, c@d.org",
            '"Böll, ***" <a@b.org>, c@d.org',
        ),
        ("Received", b"from ann-lee.example.org", "from ***.example.org"),
        ("Autocrypt", b"keydata=" + base64.b64encode(b"\1\2<kim@example.net>"), "keydata=***"),
    ],
)
def test_header_values_are_redacted(name, value, expected):
    message = redact_and_parse(HEADER + name.encode() + b": " + value + b"\r\n\r\nHello\r\n")
    assert (message[name], message.get_content()) == (expected, "Hello\r\n")


@pytest.mark.parametrize("transfer_encoding", ["8bit", "base64", "quoted-printable"])
@pytest.mark.parametrize(("charset", "mark"), [("utf-8", "███"), ("iso-8859-1", "***")])
def test_bodies_preserve_charset_and_transfer_encoding(transfer_encoding, charset, mark):
    message = message_from_bytes(build_email(""), policy=policy.default)
    message.set_content("é" * 23 + " Jörg wrote\n", charset=charset, cte=transfer_encoding)
    message.add_alternative(
        "<p>é J<b>&ouml;rg</b> wrote\n", "html", charset=charset, cte=transfer_encoding
    )
    text, page = redact_and_parse(message.as_bytes()).iter_parts()
    assert text.get_content() == "é" * 23 + f" {mark} wrote\n"
    assert page.get_content() == f"<p>é {mark}<b></b> wrote\n"
    assert text["Content-Transfer-Encoding"] == transfer_encoding


def test_term_is_redacted_despite_incorrect_charset():
    data = HEADER + "Content-Type: text/plain; charset=iso-8859-1\r\n\r\nby Jörg".encode()
    assert redact_and_parse(data).get_content() == "by ***"


def test_attachments_filenames_and_attached_messages_are_redacted():
    name = "A very long name that is split over several lines, written by {} himself.zip"
    data = build_email("Hello", [(name.format("Jörg"), build_zip_bytes({"a.txt": "by Ann Lee"}))])
    message = message_from_bytes(data, policy=policy.default)
    message.add_attachment(message_from_bytes(build_email("by Ann Lee"), policy=policy.default))
    minimal_message = EmailMessage()
    minimal_message["Subject"] = "Jörg"
    message.add_attachment(minimal_message)
    archive, inner, minimal_message = redact_and_parse(message.as_bytes()).iter_attachments()
    assert archive.get_filename() == name.format("███")
    assert zipfile.ZipFile(io.BytesIO(archive.get_content())).read("a.txt") == b"by ***"
    assert inner.get_content().get_content() == "by ***\n"
    assert minimal_message.get_content()["Subject"] == "███"


def test_preamble_boundary_footer_and_epilogue_are_redacted():
    data = HEADER + (
        b'Content-Type: multipart/mixed; boundary="ann-lee"\r\n\r\nBefore Ann Lee\r\n--ann-lee\r\n'
        b"Content-Transfer-Encoding: base64\r\n\r\nSGVsbG8=\r\n\r\nSent to kim@example.net\r\n"
        b"--ann-lee--\r\nAfter Ann Lee"
    )
    copy = redact_bytes(data)
    message = message_from_bytes(copy)
    assert (message.preamble, message.epilogue) == ("Before ***", "After ***")
    assert message.get_payload(0).get_payload().split() == ["SGVsbG8=", "Sent", "to", "***"]
    assert b"ann" not in copy


def test_web_archive_links_still_match_part_locations():
    data = (
        'MIME-Version: 1.0\nContent-Type: multipart/related; boundary="b"\n\n--b\n'
        "Content-Type: text/html; charset=utf-8\n\n<link href=/Ann%20Lee/a.css>é\n--b\n"
        "Content-Type: text/css\nContent-Location: /Ann%20Lee/a.css\n\np {}\n--b--\n"
    )
    assert redact_bytes(data.encode()).decode() == data.replace("Ann%20Lee", "***")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (build_email("Hello", [("a.gz", gzip.compress(b"by Ann Lee", mtime=0))]), "has no editor"),
        (
            HEADER + b"Content-Type: multipart/encrypted; boundary=b\r\n\r\n--b\r\n\r\nx",
            "encrypted",
        ),
    ],
    ids=["attachment", "encrypted"],
)
def test_unverifiable_content_raises_redaction_error(data, reason):
    with pytest.raises(RedactionError, match=reason):
        redact_bytes(data)


def test_term_equal_to_header_name_passes_verification():
    terms = TermMatcher(Term(text, "name", whole_word=True) for text in ("Bcc", "From"))
    prefix = b"From pat@example.org Wed Jul 20 17:35:09 2016\r\n" + HEADER + b"Bcc: a@b.org\r\n"
    prefix += b'Content-Type: multipart/mixed; boundary="b"\r\n\r\n--b\r\n\r\n'
    copy, _ = document.redact_document(
        prefix + b"Bcc: all\r\n--b--\r\n", terms, ExtractionOptions()
    )
    assert copy == prefix + b"***: all\r\n--b--\r\n"
    with pytest.raises(RedactionError, match="remains in the redacted copy"):
        document.redact_document(
            prefix + b"Hi\r\n--b--\r\n",
            TermMatcher([Term("Bcc: a@b", "name")]),
            ExtractionOptions(),
        )
