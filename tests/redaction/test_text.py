import base64
import binascii
import csv
import io
import json
import re
import zipfile

import pytest
from lxml import etree

from fixtures.support import build_zip_bytes
from reshelve.content import ExtractionOptions
from reshelve.content.charset_detection import detect_encoding, iter_decoded_chunks
from reshelve.redaction import RedactionError, document
from reshelve.redaction.terms import Term, TermMatcher

pytestmark = pytest.mark.quick


def redact_and_count(data, *terms):
    terms = TermMatcher(Term(text, "name") for text in terms or ["Ann Lee"])
    copy, state = document.redact_document(data, terms, ExtractionOptions())
    return copy, state.counts["name"]


@pytest.mark.parametrize(
    ("encoding", "prefix", "name", "mark"),
    [
        ("ascii", "Dear", "Ann Lee", "***"),
        ("utf-8", "Grüße an", "Jörg", "███"),
        ("utf-8-sig", "Dear", "Ann Lee", "███"),
        ("utf-16", "Dear", "Jörg", "███"),
        ("utf-16-be", "Dear", "Ann Lee", "███"),
        ("utf-16-be", "\ufeffDear", "Ann Lee", "███"),
        ("utf-32", "Dear", "Ann Lee", "███"),
        ("cp1252", "Grüße an", "Jörg", "***"),
        ("cp1251", "Этот договор был подписан вчера вечером", "Иванов", "***"),
        ("cp932", "この契約書は昨日の夜に署名されました", "山田", "***"),
        ("iso2022_jp", "この契約書は昨日の夜に署名されました", "山田", "***"),
    ],
)
def test_encoding_and_line_endings_are_preserved(encoding, prefix, name, mark):
    text = prefix + " {},\r\nsecond line\nthird line\r"
    data = text.format(name).encode(encoding)
    assert redact_and_count(data, name) == (text.format(mark).encode(encoding), 1)
    assert data.decode(detect_encoding(data)) == "".join(iter_decoded_chunks(io.BytesIO(data)))


def test_invalid_bytes_are_matched_and_preserved():
    prefix = "é é é é é é é é é ".encode()
    assert (
        redact_and_count(prefix + b"J\xf6rg caf\xe9", "Jörg")[0]
        == prefix + "███".encode() + b" caf\xe9"
    )


def test_term_is_redacted_despite_misdetected_encoding():
    data = "Signed by Kovač today".encode("cp1250")
    assert detect_encoding(data) == "cp1252"
    assert redact_and_count(data, "Kovač")[0] == b"Signed by *** today"


@pytest.mark.parametrize("data", [b"Nobody", b"<html><p>Nobody", b"<?xml version='1.0'?><a>No</a>"])
def test_file_without_terms_is_returned_unchanged(data):
    assert redact_and_count(data)[0] is data


def test_csv_rows_and_columns_are_preserved():
    rows = [["Lee, Ann", "a"], ["Lee", " Ann"], ['"Bo" Park, Jr', "b"], ["c", "Lee,\nAnn"]]
    csv.writer(file := io.StringIO()).writerows(rows)
    copy, match_count = redact_and_count(file.getvalue().encode(), "Lee, Ann", '"Bo" Park')
    assert [len(row) for row in csv.reader(io.StringIO(copy.decode()), strict=True)] == [2] * 4
    assert (match_count, re.findall(rb"\w+", copy)) == (4, [b"a", b"Jr", b"b", b"c"])


def test_redacted_json_is_valid():
    values = ["Jörg", "Ann\nLee", "x\nancy", 77889933, 'a "Bo" Park', json.dumps("Jörg"), "𠮷田", 5]
    terms = "Jörg", "Ann Lee", "nancy", "77889933", '"Bo" Park', "𠮷田"
    copy, match_count = redact_and_count(json.dumps({"all": values}).encode(), *terms)
    assert json.loads(copy)["all"] == ["***", "***", "x***", "***", "a ***", '"***"', "***", 5]
    assert match_count == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see /x/Ann%20L%C3%A9e/y", "see /x/***/y"),
        ("see ?q=Ann+Lee&r=Ann%2520Lee", "see ?q=***&r=***"),
        ("> from Ann\n> Lee today", "> from ***\n>  today"),
        ("from Ann&nbsp;<b>Lee</b>", "from ***<b></b>"),
    ],
)
def test_escaped_and_quoted_terms_are_redacted(text, expected):
    assert redact_and_count(text.encode())[0].decode() == expected


@pytest.mark.parametrize(
    "template",
    ["see data:text/plain;base64,{} and so on", '<html><a href="data:;base64,{}">link</a>'],
)
def test_data_url_is_redacted(template):
    def build_document(text):
        return template.format(base64.b64encode(text).decode()).encode()

    assert redact_and_count(build_document(b"by Ann Lee")) == (build_document(b"by ***"), 1)


def test_files_in_bare_base64_and_uuencoding_are_redacted():
    archive = build_zip_bytes({"a.txt": "by Ann Lee"})
    copy, _ = redact_and_count(b"<?xml version='1.0'?><a>%b</a>" % base64.encodebytes(archive))
    inner = base64.b64decode(etree.fromstring(copy).text)
    assert zipfile.ZipFile(io.BytesIO(inner)).read("a.txt") == b"by ***"
    template = b"Hello\nbegin 644 a.txt\n%b`\nend\n"
    copy, _ = redact_and_count(template % binascii.b2a_uu(b"by Ann Lee"))
    assert copy == template % binascii.b2a_uu(b"by ***", backtick=True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<P CLASS=x>A<b>nn</b>&nbsp;L<!-- -->&#101;e!", "<P CLASS=x>***<b></b><!-- -->!"),
        ("<p>A<o:p>nn</o:p><br>Lee", "<p>***<o:p></o:p><br>"),
        ("<p>&#65nn Lee", "<p>***"),
        ("<a href='/Ann%20Lee?a>b'>x</a>", "<a href='/***?a>b'>x</a>"),
        ("<p title=Ann Lee>x", "<p title=*** >x"),
        ('<meta name="by" content="ann.lee">', '<meta name="by" content="***">'),
        ("<!-- Ann Lee -->x", "<!-- *** -->x"),
        ('<script>if (a<b) f("\\u0041nn Lee")</script>', '<script>if (a<b) f("***")</script>'),
        ("<p>to <ann.lee@example.org>", "<p>to <***@example.org>"),
        (
            '<iframe srcdoc="A&lt;b>nn Lee"></iframe>',
            '<iframe srcdoc="***&lt;b&gt;"></iframe>',
        ),
        (
            '<a href="data:text/html,<p>A<b>nn Lee">x',
            '<a href="data:text/html,%3Cp%3E%2A%2A%2A%3Cb%3E">x',
        ),
    ],
)
def test_html_is_redacted_and_markup_preserved(source, expected):
    assert redact_and_count(f"<html>{source}".encode()) == (f"<html>{expected}".encode(), 1)


def test_tag_names_and_standard_namespaces_are_not_redacted():
    template = '<svg xmlns="http://www.w3.org/2000/svg"><title>{} {}</title></svg>'
    copy, _ = redact_and_count(template.format("title", "2000").encode(), "title", "2000")
    assert copy.decode() == template.format("***", "***")


def test_redacted_xml_is_well_formed():
    source = (
        '<?xml version="1.0"?><!DOCTYPE a [<!ENTITY by "Ann Lee"><!ENTITY end "nn">]>'
        '<?note Ann Lee?><a><b x="Ann" y="Lee"/>, <c>A<![CDATA[nn L]]>ee</c>, &by;, A&end; Lee</a>'
    )
    copy, match_count = redact_and_count(source.encode())
    assert ("".join(etree.fromstring(copy).itertext()), match_count) == (", ***, ***, ***", 6)
    assert b"Ann" not in copy
    assert b"Lee" not in copy


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"<html><p>to <Ann Lee> today", "tag or attribute name"),
        (b"<?xml version='1.0'?><AnnLee/>", "tag or attribute name"),
        (b'<!DOCTYPE a [<!ENTITY x "n"><!ENTITY y "&x;&x;">]><a>A&y; Lee</a>', "other entities"),
        (b"-----BEGIN PGP MESSAGE-----\n\nhQEMA\n", "encrypted"),
    ],
)
def test_unverifiable_content_raises_redaction_error(data, reason):
    with pytest.raises(RedactionError, match=reason):
        redact_and_count(data)


def test_quoted_printable_term_in_vcard_is_redacted():
    vcard = "BEGIN:VCARD\r\nFN;CHARSET=UTF-8;ENCODING=QUOTED-PRINTABLE:Dr {}\r\nEND:VCARD\r\n"
    copy, match_count = redact_and_count(vcard.format("=4A=C3=\r\n=B6=72=67").encode(), "Jörg")
    assert (copy.decode().replace("=\r\n", ""), match_count) == (vcard.format("***"), 1)
