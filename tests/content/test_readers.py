"""Each format reader extracts all text, including text outside the main body."""

import base64
import binascii
import io
import json
import struct
import tracemalloc
from datetime import UTC, date, datetime

import pytest
import xlsxwriter

from fixtures.support import build_zip_bytes, render_text_image, require_public_data
from reshelve.content import ExtractionOptions, charset_detection
from reshelve.content.extraction import extract_document
from reshelve.content.ole.writer import serialize_compound_file
from reshelve.content.readers import inline_files, office_package, tables, xlsx
from reshelve.content.readers.number_formats import build_formatter

pytestmark = pytest.mark.quick

RELATIONSHIP_TYPES = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
WORD_XMLNS = 'xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def extract_bytes(data):
    chunks = []
    return extract_document(io.BytesIO(data), chunks.append, ExtractionOptions()), "".join(chunks)


def assert_extracts(data, *phrases, status="complete"):
    """Assert that `data` yields all `phrases` and has `status`; return the result and text."""
    result, text = extract_bytes(data)
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert result.status == status
    return result, text


def build_relationships(*pairs):
    external_mode = ' TargetMode="External"'
    elements = (
        f'<Relationship Id="{target}" Type="{RELATIONSHIP_TYPES}/{kind}" Target="{target}"'
        f"{external_mode if ':' in target else ''}/>"
        for kind, target in pairs
    )
    return f"<Relationships>{''.join(elements)}</Relationships>"


def build_docx(body, prologue="", **parts):
    links = [("hyperlink", "mailto:link@example.com"), *((kind, f"{kind}.xml") for kind in parts)]
    return build_zip_bytes(
        {
            "_rels/.rels": build_relationships(("officeDocument", "word/document.xml")),
            "word/document.xml": f"{prologue}<document {WORD_XMLNS}><body>{body}</body></document>",
            "word/_rels/document.xml.rels": build_relationships(*links),
            **{
                f"word/{kind}.xml": f"<{kind} {WORD_XMLNS}>{text}</{kind}>"
                for kind, text in parts.items()
            },
        }
    )


def build_paragraph(text, properties=""):
    return f"<p><pPr>{properties}</pPr><r><t>{text}</t></r></p>"


def build_xlsx(fill_sheet, **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), options) as workbook:
        fill_sheet(workbook, workbook.add_worksheet())
    return file.getvalue()


@pytest.fixture(params=["tree", "stream"])
def parse_mode(request, monkeypatch):
    if request.param == "stream":
        monkeypatch.setattr(office_package, "MAX_TREE_BYTES", 0)


def test_docx_extracts_all_stories_and_joins_split_words(parse_mode):
    box = f"<txbxContent>{build_paragraph('In a box')}</txbxContent>"
    body = (
        "<p><r><t>ann@exa</t></r><del author='Editor'><r><delText>Struck </delText></r>"
        "<r><delText>out</delText></r></del><r><t>mple.com</t><tab/><t>hy</t><softHyphen/>"
        f"<t>phen</t><AlternateContent><Choice>{box}</Choice><Fallback>{box}</Fallback>"
        "</AlternateContent><instrText>HYPERLINK field@example.com</instrText></r></p>"
    )
    parts = {kind: build_paragraph(f"In {kind}") for kind in ("header", "footer", "footnotes")}
    data = build_docx(
        body, comments=f"<comment author='Critic'>{build_paragraph('Said')}</comment>", **parts
    )
    phrases = "ann@example.com\thyphen\n", "Struck out", "Editor", "field@", "link@", "Critic"
    _, text = assert_extracts(data, *phrases, "Said", "In header", "In footer", "In footnotes")
    assert text.count("In a box") == 1


def test_docx_list_items_are_numbered():
    levels = "".join(
        f"<lvl ilvl='{depth}'><start val='1'/><numFmt val='{style}'/>"
        f"<lvlText val='{displayed}'/></lvl>"
        for depth, (style, displayed) in enumerate(
            [("upperRoman", "%1."), ("lowerLetter", "%1.%2)")]
        )
    )
    numbering = (
        f"<abstractNum abstractNumId='0'>{levels}</abstractNum>"
        "<num numId='1'><abstractNumId val='0'/></num>"
    )
    items = (
        build_paragraph("x", f"<numPr><ilvl val='{depth}'/><numId val='1'/></numPr>")
        for depth in "01101"
    )
    assert_extracts(
        build_docx("".join(items), numbering=numbering), "I. x\nI.a) x\nI.b) x\nII. x\nII.a) x"
    )


def test_corrupt_part_does_not_affect_other_parts(parse_mode):
    data = build_docx(build_paragraph("Before") + "<p><t>Broken", header=build_paragraph("Above"))
    assert_extracts(data, "Before", "Broken", "Above", status="partial")


def test_xml_entities_are_not_expanded(tmp_path, parse_mode):
    (secret := tmp_path / "secret").write_text("Private")
    entities = f'<!DOCTYPE d [<!ENTITY a "Ha"><!ENTITY b "&a;&a;"><!ENTITY c SYSTEM "{secret}">]>'
    body = "<p><t>Shown &b; &c;</t><docPr descr='&b;'/></p>"
    for data in (build_docx(body, entities), f'<?xml version="1.0"?>{entities}{body}'.encode()):
        _, text = extract_bytes(data)
        assert ("Shown" in text, "HaHa" in text, "Private" in text) == (True, False, False)


def test_xlsx_extracts_formatted_cells_and_auxiliary_text(parse_mode):
    def fill_sheet(workbook, sheet):
        workbook.set_properties(
            {"title": "Plan", "author": "Ann", "created": datetime(2020, 1, 2, tzinfo=UTC)}
        )
        sheet.write_row(0, 0, ["Card", 4111111111111111, 0.1 + 0.2, True])
        sheet.write_datetime(
            1, 0, date(1980, 2, 29), workbook.add_format({"num_format": "d mmm yyyy"})
        )
        sheet.write_rich_string(2, 0, "ann@exa", workbook.add_format({"bold": True}), "mple.com")
        sheet.write_url(3, 0, "mailto:link@example.com", string="Write")
        sheet.write_comment(0, 0, "In a comment", {"author": "Critic"})
        sheet.insert_textbox(5, 5, "In a box")
        sheet.set_footer("&LLeft&R&BRight")
        chart = workbook.add_chart({"type": "line"})
        chart.add_series({"values": "=Sheet1!$B$1:$C$1", "name": "In a chart"})
        sheet.insert_chart(9, 9, chart)
        (hidden := workbook.add_worksheet("Salaries")).write(0, 0, "Out of sight")
        hidden.hide()

    cells = "Card\t4111111111111111\t0.3\tTRUE\n29 Feb 1980\nann@example.com"
    other_phrases = "link@", "Critic: In a comment", "In a box", "Left\nRight", "In a chart"
    result, _ = assert_extracts(
        build_xlsx(fill_sheet), cells, *other_phrases, "Salaries", "Out of sight"
    )
    assert (result.title, result.author, result.created.year) == ("Plan", "Ann", 2020)


TABLE = "Name\tNote\tSSN\nAnn\t\t078-05-1120\n\tone two three\n\n"


def test_xlsx_cells_keep_their_columns(parse_mode):
    def fill_sheet(workbook, sheet):
        sheet.write_row(0, 0, ["Name", "Note", "SSN"])
        sheet.write_formula(1, 0, '=HYPERLINK("mailto:link@example.com")', value="Ann")
        sheet.write(1, 2, "078-05-1120")
        sheet.write_row(2, 0, ["", ""], bold := workbook.add_format({"bold": True}))
        sheet.write_row(4, 0, ["", "one\ntwo\tthree", ""], bold)
        sheet.set_header("Above")

    assert_extracts(build_xlsx(fill_sheet), TABLE, "link@", "Above")


def test_xls_cells_keep_their_columns():
    def build_label_record(row, column, text):
        return 0x204, struct.pack("<4Hx", row, column, 0, len(text)) + text

    records = [
        *((0x809, b"\0\6"), (0x14, b"\5\0\0Above")),
        *(
            build_label_record(0, 0, b"Name"),
            build_label_record(0, 1, b"Note"),
            build_label_record(1, 0, b"Ann"),
            build_label_record(0, 2, b"SSN"),
        ),
        *((6, struct.pack("<3H6xh", 1, 2, 0, -1)), (0x207, b"\x0b\0\x00078-05-1120")),
        *(build_label_record(2, 0, b""), build_label_record(4, 1, b"one\ntwo\tthree")),
        *((0xBD, struct.pack("<HHHiHiH", 5, 2, 0, 7 << 2 | 2, 0, 8 << 2 | 2, 3)), (10, b"")),
    ]
    data = b"".join(struct.pack("<HH", kind, len(body)) + body for kind, body in records)
    assert_extracts(
        b"".join(serialize_compound_file({"Workbook": data})), TABLE[:-1] + "\t\t7\t8\n\n", "Above"
    )


def build_ods(*rows):
    content = f"<document><table>{''.join(rows)}</table></document>"
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return build_zip_bytes({"mimetype": kind, "content.xml": content})


def build_ods_row(*cells, repeats=1):
    """Build a table row. An integer in `cells` represents that many empty cells."""
    inner = "".join(
        f"<table-cell number-columns-repeated='{cell}'/>"
        if isinstance(cell, int)
        else f"<table-cell>{cell}</table-cell>"
        for cell in cells
    )
    return f"<table-row number-rows-repeated='{repeats}'>{inner}</table-row>"


def test_opendocument_cells_keep_their_columns(parse_mode):
    annotated_cell = (
        "<annotation><p>Said</p></annotation><p><a href='mailto:link@example.com'>Ann</a></p>"
    )
    data = build_ods(
        build_ods_row("<p>Name</p>", "<p>No\xadte</p>", "<p>SSN</p>", 16381),
        build_ods_row(annotated_cell, 1, "<p>078-05-1120</p>").replace(
            "<table-cell n", "<covered-table-cell n"
        ),
        build_ods_row(16384, repeats=1_000_000),
        build_ods_row(1, "<p>one</p><p>two<tab/>three</p>"),
    )
    assert_extracts(data, TABLE, "Said", "link@")
    assert_extracts(build_ods(build_ods_row(2, "<p>x</p>", repeats=2)), "\t\tx\n\t\tx\n\n")


def test_word_cells_keep_their_columns(parse_mode):
    def build_row(*cells, row_properties=""):
        return f"<tr>{row_properties}{''.join(f'<tc>{cell}</tc>' for cell in cells)}</tr>"

    merged_cell = "<tcPr><gridSpan val='2'/></tcPr><p><t>Ann</t><delText>Struck</delText></p>"
    nested_table = f"<tbl>{build_row(build_paragraph('In'), build_paragraph('side'))}</tbl>"
    rows = (
        build_row(*map(build_paragraph, ("Name", "Note", "SSN"))),
        build_row(merged_cell, build_paragraph("078-05-1120") + nested_table),
        build_row("<p/>", "<p/>"),
        build_row(
            build_paragraph("one") + "<p><t>two</t><tab/><t>three</t></p>",
            row_properties="<trPr><gridBefore val='1'/></trPr>",
        ),
    )
    assert_extracts(build_docx(f"<tbl>{''.join(rows)}</tbl>"), TABLE, "Struck", "In\tside\n\n")


def test_html_cells_keep_their_columns():
    table = (
        "<table><caption>Staff</caption><tr><th>Name<th>Note<th>SSN\n<tr><td colspan=2>Ann"
        "<td><b>078</b>-05-1120<tr><td rowspan=2>&nbsp;<tr><td>one<br>two\tthree<td></table>"
    )
    assert_extracts(f"<html>{table}After".encode(), f"Staff\n{TABLE}After")
    assert_extracts(f"<html><table><tr><td>Menu<td>{table}</table>".encode(), "Menu", TABLE)


def test_padding_is_bounded(monkeypatch):
    def fill_sheet(workbook, sheet):
        sheet.write_column(0, 16383, ["x"] * 1000)

    monkeypatch.setattr(tables, "MAX_PADDING_CHARS", 20_000)
    result, text = assert_extracts(build_xlsx(fill_sheet), "\t" * 16383 + "x\n")
    assert (text.count("x\n"), len(text) < 100_000, result.reason) == (
        1000,
        True,
        tables.SHIFTED_COLUMNS_WARNING,
    )
    _, text = assert_extracts(
        build_ods(build_ods_row(10**9, "<p>x</p>", repeats=10**9) * 1000), "x"
    )
    assert len(text) < 100_000


def test_shared_strings_over_memory_limit_are_extracted(monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_SHARED_STRING_BYTES", 400)
    names = [f"name{number}" for number in range(9)]
    assert set(names) <= set(
        extract_bytes(build_xlsx(lambda _, sheet: sheet.write_row(0, 0, names)))[1].split()
    )


@pytest.mark.parametrize(
    ("code", "value", "displayed"),
    [
        ("General", 1 / 3, "0.3333333333"),
        ("General", 6.011e18, "6011000000000000000"),
        ("0.00E+00", 4111111111111111, "4.11E+15 4111111111111111"),
        ("0000 0000 0000 0000", 4111111111111111, "4111 1111 1111 1111 4111111111111111"),
        ("000-00-0000", 78051120, "078-05-1120"),
        ("[<=9999999]###-####;(###) ###-####", 2125550123, "(212) 555-0123"),
        ("00000", 501, "00501"),
        ("#,##0.00;[Red](#,##0.00)", -1234.565, "(1,234.57)"),
        ("[$€-407] #,##0,", 1234567, "€ 1,235"),
        ("0%", 0.025, "3%"),
        ("# ?/?", 2.5, "2 1/2"),
        ("# ?/8", 2.5, "2 4/8"),
        (";;;", 42, "42"),
        ("dddd, mmmm d, yyyy h:mm AM/PM", 43832.75, "Thursday, January 2, 2020 6:00 PM"),
        ("[h]:mm:ss.0", 1.5, "36:00:00.0"),
        ("yyyy-mm-dd", 1e9, "1000000000"),
    ],
)
def test_number_format_is_applied_without_hiding_values(code, value, displayed):
    assert build_formatter(code)(float(value)) == displayed


def test_opendocument_extracts_comments_deletions_links_and_long_numbers(parse_mode):
    content = (
        "<document><tracked-changes><deletion><p>Struck out</p></deletion></tracked-changes>"
        "<p>ann@<span>exa</span><annotation><creator>Critic</creator><p>Said</p></annotation>"
        "mple.com<s/><a href='mailto:link@example.com'>here</a></p><table name='Cards'><table-row>"
        "<table-cell value='4111111111111111'><p>4.11E+15</p></table-cell></table-row></table>"
        "</document>"
    )
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.text",
        "content.xml": content,
        "styles.xml": "<styles><footer><p>In a footer</p></footer></styles>",
    }
    phrases = "Struck out", "ann@example.com here", "Critic", "Said", "link@", "4111111111111111"
    assert_extracts(build_zip_bytes(parts), *phrases, "Cards", "In a footer")
    assert_extracts(
        build_zip_bytes(parts | {"META-INF/manifest.xml": "<encryption-data/>"}), status="encrypted"
    )


def test_rtf_extracts_all_stories_with_font_encodings():
    data = (
        rb"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0 Arial;}{\f1\fcharset204 Arial;}{\f2\fcharset128 M}}"
        rb"{\info{\title Plan}{\author Ann}{\creatim\yr2020\mo1\dy2}}{\header In a header}"
        rb"ann@{\b exa}{\deleted Struck out}{\*\annotation Said}mple.com caf\'e9 {\f1\'c4\'e0} "
        rb"{\f2\'93\'fa\'96\'7b} \u8364? \u-10179?\u-8704? \{x\}{\*\unknown\bin2 }}Skipped}\par"
        rb'{\field{\*\fldinst HYPERLINK "mailto:link@example.com"}{\fldrslt here}}'
        rb"{\shp{\*\shpinst{\sp{\sn fLine}{\sv 0}}{\shptxt In a box}}}{\footnote In a note}}"
    )
    stories = "In a header", "Struck out", "Said", "link@", "here", "In a box", "In a note"
    result, text = assert_extracts(data, "ann@example.com café Да 日本 € 😀 {x}\n", *stories)
    assert not {"Arial;", "Skipped", "fLine"} & set(text.split())
    assert (result.title, result.author, result.created.year) == ("Plan", "Ann", 2020)


def test_html_separates_blocks_and_joins_inline_elements():
    page = (
        "<html><meta charset=koi8-r><title>План</title><style>p{color:red}</style><script src=a />"
        "<li>one<li>two<p>ann@<b>exa</b>mple.com<!-- Said --><a href='mailto:link@example.com'>"
        "<img alt='Portrait'></a><input value='Typed'>"
    )
    phrases = "one\ntwo", "ann@example.com", "Said", "link@", "Portrait", "Typed"
    result, text = assert_extracts(page.encode("koi8-r"), *phrases)
    assert (result.title, "color" in text) == ("План", False)


def test_xml_text_and_attributes_are_extracted_across_chunk_boundaries(monkeypatch):
    monkeypatch.setattr(charset_detection, "CHUNK_BYTES", 7)
    data = b"<?xml version='1.0'?><a mail='ann@example.com'><b>R&amp;D</b><c><![CDATA[1 & 2]]></c>"
    assert_extracts(data, "ann@example.com", "R&D", "1 & 2")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, "Grüße an Zoë, 日本\n") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *((name, "Name,Town\nZoë,Köln\n") for name in ("utf-16-le", "utf-16-be", "cp1252")),
        ("cp1252", "It’s £5 — “cheap”"),
        ("cp1250", "Zażółć gęślą jaźń, proszę pana. Właśnie wróciłem z Łodzi."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy, řekl pan Dvořák."),
        ("cp1252", "été à Noël"),
        ("cp1254", "Sayın Şükrü Bey, sözleşmeyi gönderiyoruz."),
        ("cp1251", "Уважаемый Иван Петрович, направляем вам договор на подпись."),
        ("cp932", "山田太郎様、お世話になっております。契約書をお送りします。"),
        ("gb18030", "尊敬的客户，您好！我们已经收到您的订单，将尽快为您发货。"),
        ("iso2022_jp", "お世話になっております。"),
    ],
)
def test_text_is_read_in_any_encoding(encoding, text):
    assert_extracts(text.encode(encoding), text)


def test_encoding_is_detected_after_long_ascii_prefix():
    assert_extracts(b"plain words\n" * 300_000 + "Zoë Müller".encode("cp1252"), "Zoë Müller")


def measure_extraction(data):
    """Extract `data` and return the peak memory in bytes and the end of the text."""
    chunk_tails = [""]
    tracemalloc.start()
    try:
        result = extract_document(
            io.BytesIO(data), lambda text: chunk_tails.append(text[-99:]), ExtractionOptions()
        )
        assert result.status == "complete"
        return tracemalloc.get_traced_memory()[1], "".join(chunk_tails[-2:])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("prefix", [b"", b"<?xml version='1.0'?><a>"])
def test_large_text_is_read_completely_with_bounded_memory(prefix):
    peak, end = measure_extraction(prefix + b"many words " * 6_000_000 + b"ann@example.com")
    assert peak < 30_000_000
    assert "ann@example.com" in end


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("WORD_various.doc", ["a footnote", "header text", "a text box", "http://tika", "𐌲𐌿𐍄"]),
        ("override_list_numbering.doc", ["1.b.III 1.b.III", "1st.2.1someText 1st.2.1someText"]),
        ("Word6.doc", ["quick brown fox"]),
        ("EXCEL-formats.xls", ["($1,599.99)", "17-May-07", "6:15 PM"]),
        ("SimpleWithComments.xls", ["second cell", "Yegor Kozlov"]),
        ("WithFormattedGraphTitle.xls", ["Favorite Fruits"]),
        ("PPT_various.ppt", ["footer text", "header text", "a text box", "http://tika"]),
        ("basic_test_ppt_file.ppt", ["These are the notes"]),
        ("testComment.pptx", ["Here is a comment", "Michael McCandless"]),
        ("MSG_att_msg.msg", ["Test Attachment", "smbprn", "Blah blah blah"]),
        ("WordPerfect_51_52.doc", ["Sluwe Sjaantje"]),
    ],
)
def test_auxiliary_text_is_extracted_from_public_documents(name, phrases):
    _, text = extract_bytes(next(require_public_data("documents").glob(f"*/*{name}")).read_bytes())
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_compound_file_metadata_is_extracted():
    result, _ = extract_bytes(
        next(require_public_data("documents").glob("doc/*_Word95.doc")).read_bytes()
    )
    assert (result.author, result.media_type) == ("Nevin Nollop", "application/msword")
    assert result.created == datetime(2005, 5, 26, 12, 57, tzinfo=UTC)


SSN = "078-05-1120"


def test_number_masked_by_format_is_extracted():
    assert build_formatter('"***-**-****"')(780511209.0) == "***-**-**** 780511209"
    assert build_formatter('"Yes";"Yes";"No"')(1.0) == "Yes"


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("stored", "displayed", "text"),
    [
        ("value='780511209'", "<p>***-**-****</p>", "***-**-**** 780511209"),
        ("value='780511209'", "<p/>", "780511209"),
        ("date-value='1980-02-29'", "<p/>", "1980-02-29"),
        (f"string-value='{SSN}'", "<p>***</p>", f"*** {SSN}"),
        ("value='1234.5'", "<p>1,234.50</p>", "1,234.50"),
    ],
)
def test_opendocument_extracts_values_hidden_by_formats(stored, displayed, text, is_flat):
    row = f"<table-row><table-cell value-type='x' {stored}>{displayed}</table-cell></table-row>"
    flat = f"<office:document xmlns:office='o'><table>{row}</table></office:document>"
    assert extract_bytes(flat.encode() if is_flat else build_ods(row))[1].strip() == text


def test_docx_extracts_variables_and_dropdown_items():
    choices = "<sdtPr><dropDownList><listItem displayText='Ann Lee'/></dropDownList></sdtPr>"
    variables = f"<docVars><docVar name='client' val='{SSN}'/></docVars>"
    assert_extracts(
        build_docx(choices + build_paragraph("Dear"), settings=variables), "Ann Lee", SSN
    )


def test_workbook_with_data_model_is_not_complete():
    parts = {
        "_rels/.rels": build_relationships(("officeDocument", "xl/workbook.xml")),
        "xl/workbook.xml": "<workbook/>",
        "xl/_rels/workbook.xml.rels": build_relationships(("powerPivotData", "model/item.data")),
        "xl/model/item.data": bytes(range(256)),
    }
    assert (
        extract_bytes(build_zip_bytes(parts))[0].reason
        == "the Power Pivot data model is not supported"
    )


@pytest.mark.parametrize(
    "hidden_markup",
    [
        "<!-- <tr><td>{}</td></tr> -->",
        "<!--[if gte mso 9]><xml><o:Author>{}</o:Author></xml><![endif]-->",
        "<![CDATA[{}]]>",
        "From: Ann <{}>",
        "<a href='data:text/plain,{}'>Save</a>",
    ],
)
def test_html_extracts_unrendered_text(hidden_markup):
    page = "<html><style><!-- p {color: red} --></style>Dear " + hidden_markup.format(
        "ann@example.com"
    )
    assert "color" not in assert_extracts(page.encode(), "Dear", "ann@example.com")[1]


def test_form_detected_as_message_keeps_custom_fields():
    header = f"From: a@example.com\nTo: b@example.com\nSubject: Form\nSSN: {SSN}\nChild: Ann\n"
    data = f"{header}Child: Bob\nX-Spam-Score: 5\nReceived: by\n 10.0.0.1\n\nThanks".encode()
    _, text = assert_extracts(data, f"SSN: {SSN}\nChild: Ann\nChild: Bob\nThanks")
    assert "10.0.0.1" not in text


def uuencode(data):
    lines = (
        binascii.b2a_uu(data[offset : offset + 45]).decode() for offset in range(0, len(data), 45)
    )
    return f"begin 644 a.docx\n{''.join(lines)}`\nend\n"


MESSAGE = "From: a@example.com\nTo: b@example.com\nSubject: Figures\n\n"
INLINE_ENCODERS = {
    "json": lambda data: json.dumps({"file": base64.encodebytes(data).decode()}),
    "xml": lambda data: f"<?xml version='1.0'?><a>{base64.encodebytes(data).decode()}</a>",
    "html": lambda data: f"<html><a href='data:a/b;base64,{base64.b64encode(data).decode()}'>a</a>",
    "text": lambda data: f"Here it is.\n{uuencode(data)}",
    "message": lambda data: MESSAGE + uuencode(data),
}


@pytest.mark.parametrize("chunk_size", [100, charset_detection.CHUNK_BYTES])
@pytest.mark.parametrize("host_format", INLINE_ENCODERS)
def test_encoded_file_in_text_is_extracted(host_format, chunk_size, monkeypatch):
    monkeypatch.setattr(charset_detection, "CHUNK_BYTES", chunk_size)
    assert (
        assert_extracts(INLINE_ENCODERS[host_format](build_docx(build_paragraph(SSN))).encode())[
            1
        ].count(SSN)
        == 1
    )
    assert extract_bytes(INLINE_ENCODERS[host_format](render_text_image(SSN)).encode())[0].needs_ocr


def test_oversized_encoded_file_is_reported_as_too_large(monkeypatch):
    monkeypatch.setattr(inline_files, "MAX_FILE_CHARS", 300)
    result, _ = assert_extracts(
        INLINE_ENCODERS["json"](build_docx(build_paragraph(SSN))).encode(), status="partial"
    )
    assert result.error_statuses == {"too_large"}


def test_font_in_style_sheet_is_ignored():
    font = base64.b64encode(b"wOF2" + bytes(range(256))).decode()
    assert_extracts(
        f"<html><style>a{{src:url(data:font/woff2;base64,{font})}}</style>Dear".encode(), "Dear"
    )


@pytest.mark.parametrize("prefix", ["", MESSAGE])
def test_text_with_pgp_block_is_partial(prefix):
    armour = "-----BEGIN PGP MESSAGE-----\n\nhQEMA0x\n-----END PGP MESSAGE-----\n"
    assert assert_extracts((prefix + armour).encode(), status="partial")[0].error_statuses == {
        "encrypted"
    }
