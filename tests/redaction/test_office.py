import base64
import io
import random
import re
import struct
import subprocess
import zipfile
from datetime import date
from urllib.parse import unquote

import pytest
import xlsxwriter
from lxml import etree
from PIL import Image, ImageDraw, ImageFont

from fixtures.support import build_zip_bytes, require_program, require_public_data
from reshelve.content import ExtractionOptions, Limits
from reshelve.content.ole.writer import serialize_compound_file
from reshelve.redaction import RedactionError, RedactionState, document, verification
from reshelve.redaction.office import edit_ooxml, runs
from reshelve.redaction.office.xml_values import ValueEditor
from reshelve.redaction.terms import MARK, Term, TermMatcher

pytestmark = pytest.mark.quick

ADDRESS, NAME = "zelda.quimby@example.org", "Zelda Quimby"
SETTINGS = ExtractionOptions(ocr="eng")
OPEN_XML = "http://schemas.openxmlformats.org"
RELATIONS = f"{OPEN_XML}/officeDocument/2006/relationships"
TYPES = "application/vnd.openxmlformats-officedocument"
NAMESPACES = (
    f'xmlns:w="{OPEN_XML}/wordprocessingml/2006/main" xmlns:r="{RELATIONS}" '
    f'xmlns:a="{OPEN_XML}/drawingml/2006/main" xmlns:p="{OPEN_XML}/presentationml/2006/main" '
    f'xmlns:mc="{OPEN_XML}/markup-compatibility/2006" xmlns:v="urn:schemas-microsoft-com:vml" '
    'xmlns:o="urn:schemas-microsoft-com:office:office"'
)
ODF_NAMESPACES = 'xmlns:xlink="http://www.w3.org/1999/xlink" ' + " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.{2 if name == "of" else 0}"'
    for name in ("office", "text", "table", "style", "drawing", "manifest", "meta", "of")
)


def redact_bytes(data, *terms, **options):
    terms = TermMatcher(Term(text, "PII", **options) for text in terms or (ADDRESS, NAME))
    return document.redact_document(data, terms, SETTINGS)


def read_parts(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def extract_all_text(data):
    """Return all part names and contents of `data`, with and without tags, in lowercase."""
    texts = []
    for name, part in read_parts(data).items():
        text = extract_all_text(part) if part.startswith(b"PK") else part.decode("latin-1")
        texts += name, unquote(text), re.sub("<[^>]*>|\0", "", text)
    return "\n".join(texts).lower()


def assert_clean(copy):
    assert not re.search("zelda|quimby", extract_all_text(copy))


def query_xpath(data, name, path):
    """Evaluate the XPath `path` on the part `name` of `data`, ignoring namespaces."""
    root = etree.fromstring(read_parts(data)[name])
    return root.xpath(re.sub(r"(/@?)([a-zA-Z][\w-]*)(?![\w(-])", r"\1*[local-name()='\2']", path))


def convert_with_libreoffice(directory, files, target_format):
    """Convert `files` to `target_format`. LibreOffice omits any file that it cannot open."""
    for name, data in files.items():
        (directory / name).write_bytes(data)
    profile = f"-env:UserInstallation={(directory.parent / 'libreoffice').as_uri()}"
    command = [
        require_program("soffice"),
        profile,
        "--headless",
        "--convert-to",
        target_format,
        "--outdir",
        "out",
    ]
    subprocess.run([*command, *files], cwd=directory, capture_output=True, timeout=300, check=True)
    return {path.stem: path.read_bytes() for path in (directory / "out").iterdir()}


def build_relationships(*entries):
    entries_xml = "".join(
        f'<Relationship Id="rId{index}" Type="{RELATIONS}/{kind}" Target="{target}"'
        + (' TargetMode="External"' if kind == "hyperlink" else "")
        + "/>"
        for index, (kind, target) in enumerate(entries, 1)
    )
    return (
        f'<Relationships xmlns="{OPEN_XML}/package/2006/relationships">'
        f"{entries_xml}</Relationships>"
    )


def build_package(main, media_type, source, related, extra_parts):
    """Build an OOXML zip. `related` has the type, name and content of `rId1`, `rId2` and so on."""
    directory, base = main.split("/")
    types = (
        f'<Types xmlns="{OPEN_XML}/package/2006/content-types"><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="xml" ContentType="application/xml"/>'
        '<Default Extension="png" ContentType="image/png"/>'
        f'<Override PartName="/{main}" ContentType="{TYPES}.{media_type}.main+xml"/></Types>'
    )
    return build_zip_bytes(
        {
            "[Content_Types].xml": types,
            "_rels/.rels": build_relationships(("officeDocument", main)),
            main: source,
            f"{directory}/_rels/{base}.rels": build_relationships(
                *(entry[:2] for entry in related)
            ),
            **{f"{directory}/{name}": content for _, name, content in related if content},
            **(extra_parts or {}),
        }
    )


def build_runs(*texts):
    return "".join(f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>' for text in texts)


def build_paragraph(*texts):
    return f"<w:p>{build_runs(*texts)}</w:p>"


def build_word_part(root, inner):
    return f"<w:{root} {NAMESPACES}>{inner}</w:{root}>"


def build_docx(body="", *related, extra_parts=None):
    source = build_word_part("document", f"<w:body>{build_paragraph('Kept words.')}{body}</w:body>")
    return build_package(
        "word/document.xml", "wordprocessingml.document", source, related, extra_parts
    )


def build_tracked_change(kind, text):
    run = build_runs(text).replace("w:t", "w:delText") if kind == "del" else build_runs(text)
    return f'<w:{kind} w:id="{len(text)}" w:author="Pat">{run}</w:{kind}>'


def build_field(*codes, result="shown"):
    begin, middle, end = (
        f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end")
    )
    code = build_runs(*codes).replace("w:t", "w:instrText")
    return f"<w:p>{begin}{code}{middle}{build_runs(result)}{end}</w:p>"


def build_image_paragraph(relationship_number=1):
    shape = (
        f'<v:shape style="width:90pt;height:30pt">'
        f'<v:imagedata r:id="rId{relationship_number}"/></v:shape>'
    )
    return f"<w:p><w:r><w:pict>{shape}</w:pict></w:r></w:p>"


def build_png(text=""):
    image = Image.new("L", (600, 90) if text else (4, 4), 255)
    ImageDraw.Draw(image).text((20, 20), text, font=ImageFont.load_default(40))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def build_emf(*texts, options=0):
    records = b""
    for text in texts:
        encoded = text.encode("utf-16-le") + bytes(len(text) % 2 * 2)
        records += struct.pack("<II36xIII20x", 84, 76 + len(encoded), len(text), 76, options)
        records += encoded
    return struct.pack("<II32x4s44x", 1, 88, b" EMF") + records + struct.pack("<II12x", 14, 20)


def build_wmf(text):
    record = struct.pack("<IHH", 6 + len(text) // 2, 0x0521, len(text)) + text.encode() + bytes(4)
    return struct.pack("<HHH12x", 1, 9, 0x300) + record + struct.pack("<IH", 3, 0)


def build_compound_file(**streams):
    return b"".join(serialize_compound_file(streams))


def build_ole_package(text):
    return build_compound_file(**{"\x01Ole10Native": struct.pack("<I", len(text)) + text.encode()})


def build_workbook(populate_workbook, **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True, **options}) as book:
        populate_workbook(book)
    return file.getvalue()


def build_odf(kind, body, extra_parts=None, styles=""):
    media_type, extra_parts = f"application/vnd.oasis.opendocument.{kind}", extra_parts or {}
    entries_xml = "".join(
        f'<manifest:file-entry manifest:full-path="{name}" manifest:media-type="{entry_type}"/>'
        for name, entry_type in {
            "/": media_type,
            **dict.fromkeys(("content.xml", *extra_parts), ""),
        }.items()
    )
    content = (
        f"<office:document-content {ODF_NAMESPACES}><office:automatic-styles>{styles}"
        f"</office:automatic-styles><office:body><office:{kind}>{body}</office:{kind}>"
        "</office:body></office:document-content>"
    )
    manifest = f"<manifest:manifest {ODF_NAMESPACES}>{entries_xml}</manifest:manifest>"
    return build_zip_bytes(
        {
            "mimetype": media_type,
            "content.xml": content,
            "META-INF/manifest.xml": manifest,
            **extra_parts,
        }
    )


TEXT_BOX = f"<v:shape><v:textbox><w:txbxContent>{build_paragraph('zelda.qui', 'mby@example.org')}"
TEXT_BOX = f"<w:pict>{TEXT_BOX}</w:txbxContent></v:textbox></v:shape></w:pict>"
OBJECT = (
    '<w:p><w:r><w:object><v:shape style="width:90pt;height:30pt"><v:imagedata r:id="rId2"/>'
    '</v:shape><o:OLEObject Type="Embed" ProgID="Package" r:id="rId1"/></w:object></w:r></w:p>'
)
PREVIEW = ("image", "media/image1.png", build_png())
WORD_DOCUMENTS = {
    "runs": build_docx(build_paragraph("Write to zel", "da.quim", "by@exam", "ple.org today")),
    "line break": build_docx(
        f"<w:p>{build_runs('Zelda')}<w:r><w:br/></w:r>{build_runs('Quimby')}</w:p>"
    ),
    "paragraphs": build_docx(build_paragraph("to Zelda") + build_paragraph("Quimby, who")),
    "insertion": build_docx(
        f"<w:p>{build_runs('Zel')}{build_tracked_change('del', 'x')}"
        f"{build_tracked_change('ins', 'da Quimby')}</w:p>"
    ),
    "deletion": build_docx(
        f"<w:p>{build_runs('zelda.')}{build_tracked_change('ins', 'other')}"
        f"{build_tracked_change('del', 'quimby')}"
        f"{build_runs('@example.org')}</w:p>"
    ),
    "author of a change": build_docx(
        f"<w:p>{build_tracked_change('ins', 'new').replace('Pat', NAME)}</w:p>"
    ),
    "header": build_docx(
        '<w:sectPr><w:headerReference w:type="default" r:id="rId1"/></w:sectPr>',
        ("header", "header1.xml", build_word_part("hdr", build_paragraph(ADDRESS))),
    ),
    "footnote": build_docx(
        "",
        (
            "footnotes",
            "footnotes.xml",
            build_word_part(
                "footnotes", f'<w:footnote w:id="2">{build_paragraph(ADDRESS)}</w:footnote>'
            ),
        ),
    ),
    "text box": build_docx(
        f'<w:p><w:r><mc:AlternateContent><mc:Choice Requires="v">{TEXT_BOX}</mc:Choice>'
        f"<mc:Fallback>{TEXT_BOX}</mc:Fallback></mc:AlternateContent></w:r></w:p>"
    ),
    "around a text box": build_docx(
        f"<w:p>{build_runs('Zel')}<w:r>{TEXT_BOX.replace('zelda.qui', 'a')}</w:r>"
        f"{build_runs('da Quimby')}</w:p>"
    ),
    "comment": build_docx(
        "",
        (
            "comments",
            "comments.xml",
            build_word_part(
                "comments",
                f'<w:comment w:id="0" w:author="{NAME}">{build_paragraph(ADDRESS)}</w:comment>',
            ),
        ),
    ),
    "link target": build_docx(
        f'<w:p><w:hyperlink r:id="rId1" w:tooltip="{NAME}">'
        f"{build_runs('mail')}</w:hyperlink></w:p>",
        ("hyperlink", f"mailto:{ADDRESS}", None),
        ("hyperlink", "https://example.com/?to=%7Aelda.quimby%2540example.org", None),
    ),
    "field code": build_docx(build_field(' HYPERLINK "mailto:zelda.', 'quimby@example.org" ')),
    "property": build_docx(
        extra_parts={
            "docProps/core.xml": f'<coreProperties xmlns="{OPEN_XML}/package/2006/metadata/'
            'core-properties"><creator xmlns="http://purl.org/dc/elements/1.1/">'
            f"{ADDRESS}</creator></coreProperties>"
        }
    ),
    "alt text": build_docx(
        build_image_paragraph().replace("<v:shape", f'<v:shape alt="{NAME}"'), PREVIEW
    ),
    "content control": build_docx(
        f'<w:sdt><w:sdtPr><w:alias w:val="{NAME}"/><w:tag w:val="zelda_quimby"/></w:sdtPr>'
        f"<w:sdtContent>{build_paragraph(NAME)}</w:sdtContent></w:sdt>"
    ),
    "custom XML": build_docx(
        "",
        (
            "customXml",
            "item1.xml",
            '<ZeldaQuimby xmlns="urn:zelda-quimby" zeldaQuimby="Zelda Quimby">'
            "<first>Zelda</first><last>Quimby</last></ZeldaQuimby>",
        ),
    ),
    "unknown attribute": build_docx(
        '<w:p w:novel="zeldaquimby"><w:novel>Zelda Quimby</w:novel></w:p>'
    ),
    "XML comment": build_docx(f"<!-- {NAME} --><?note {ADDRESS}?>"),
    "character reference": build_docx('<w:p w:novel="&#90;elda&#10;Quimby"/>'),
    "part name": build_docx(
        build_image_paragraph(), ("image", "media/Zelda_Quimby.png", build_png())
    ),
    "stray part": build_docx(extra_parts={"[trash]/0000.dat": f"\0\1{NAME}"}),
    "embedded document": build_docx(
        OBJECT, ("package", "embeddings/a.docx", build_docx(build_paragraph(NAME))), PREVIEW
    ),
    "object": build_docx(
        OBJECT, ("oleObject", "embeddings/a.bin", build_ole_package(NAME)), PREVIEW
    ),
    "font": build_docx("", ("font", "fonts/font1.odttf", f"\0\1{NAME}".encode("utf-16-le"))),
    "printer": build_docx(
        "", ("printerSettings", "printerSettings1.bin", NAME.encode("utf-16-le"))
    ),
}


@pytest.mark.parametrize("location", WORD_DOCUMENTS)
def test_term_is_removed_from_word_document(location):
    copy, state = redact_bytes(WORD_DOCUMENTS[location])
    assert_clean(copy)
    assert state.counts or state.notes
    assert "Kept words." in verification.extract_original_text(copy, SETTINGS)
    assert redact_bytes(WORD_DOCUMENTS[location])[0] == copy


def test_libreoffice_opens_each_redacted_word_document(tmp_path):
    copies = {
        f"{location}.docx": redact_bytes(data)[0] for location, data in WORD_DOCUMENTS.items()
    }
    texts = convert_with_libreoffice(tmp_path, copies, "txt:Text")
    assert {location for location, text in texts.items() if b"Kept words." in text} == set(
        WORD_DOCUMENTS
    )


def test_remaining_run_text_preserves_formatting():
    bold = "<w:r><w:rPr><w:b/></w:rPr><w:t>da Quimby said</w:t></w:r>"
    copy, state = redact_bytes(build_docx(f"<w:p>{build_runs('As Zel')}{bold}</w:p>"))
    assert query_xpath(copy, "word/document.xml", "//t/text()")[1:] == [f"As {MARK}", " said"]
    assert query_xpath(copy, "word/document.xml", "//r[.//b]/t/@space") == ["preserve"]
    assert state.counts == {"PII": 1}


def test_word_boundaries_are_evaluated_across_runs():
    copy, _ = redact_bytes(
        build_docx(build_paragraph("Ann", "ual for A", "nn")), "Ann", whole_word=True
    )
    assert f"Annual for {MARK}" in verification.extract_original_text(copy, SETTINGS)


def test_term_matching_only_schema_keywords_changes_nothing():
    fonts = '<w:rPr><w:rFonts w:ascii="Times New Roman"/><w:sz w:val="24"/></w:rPr>'
    data = build_docx(f'<w:p><w:pPr><w:jc w:val="center"/>{fonts}</w:pPr></w:p>')
    assert redact_bytes(data, "center", "Roman", "24", "document", "schemas")[0] is data


@pytest.mark.parametrize("location", ["comment", "tail", "duplicate", "folder"])
def test_zip_data_outside_parts_is_removed(location):
    parts = list(read_parts(build_docx()).items())
    data = {
        "comment": build_docx()[:-2] + struct.pack("<H", len(NAME)) + NAME.encode(),
        "tail": build_docx() + NAME.encode(),
        "duplicate": build_zip_bytes(
            [("word/document.xml", build_word_part("document", NAME)), *parts]
        ),
        "folder": build_zip_bytes([*parts, (f"{NAME}/", "")]),
    }[location]
    copy, _ = redact_bytes(data)
    assert NAME.encode() not in copy
    assert sorted(zipfile.ZipFile(io.BytesIO(copy)).namelist()) == sorted(dict(parts))


def test_identifiers_stay_unique_and_references_are_updated():
    bookmarks = "".join(
        f'<w:bookmarkStart w:id="1" w:name="{name}"/>' for name in ("Zelda_1", "Quimby_1", "xxx1_1")
    )
    body = f'<w:p><w:pPr><w:pStyle w:val="Quimby"/></w:pPr>{bookmarks}</w:p>'
    styles = ("styles", "styles.xml", build_word_part("styles", '<w:style w:styleId="Quimby"/>'))
    copy, _ = redact_bytes(
        build_docx(body + build_field(" REF Qui", "mby_1 \\h"), styles), "Zelda", "Quimby"
    )
    assert_clean(copy)
    names = query_xpath(copy, "word/document.xml", "//bookmarkStart/@name")
    assert len(set(names)) == 3
    assert all(re.fullmatch(r"[a-z]\w+", name) for name in names)
    assert query_xpath(copy, "word/document.xml", "//instrText/text()") == [f" REF {names[1]} \\h"]
    style_references = query_xpath(copy, "word/document.xml", "//pStyle/@val")
    assert style_references == query_xpath(copy, "word/styles.xml", "//@styleId")


def test_field_with_matching_keyword_is_replaced_by_its_result():
    copy, state = redact_bytes(build_docx(build_field(" PAGE ", result="Seven")), "Page")
    assert not query_xpath(copy, "word/document.xml", "//fldChar | //instrText")
    assert "Seven" in verification.extract_original_text(copy, SETTINGS)
    assert state.notes == {"fields made plain text": 1}


def test_redacted_url_is_valid_and_never_targets_another_host():
    links = ("https://example.com/a%20b/Zelda%20Quimby?q=1", "https://zelda-quimby.example/a")
    copy, _ = redact_bytes(build_docx("", *(("hyperlink", link, None) for link in links)))
    targets = query_xpath(copy, "word/_rels/document.xml.rels", "//@Target")
    assert targets == ["https://example.com/a%20b/~~~?q=1", "about:blank"]


def test_redacted_date_and_number_are_valid_for_their_declared_type():
    types = f"{OPEN_XML}/officeDocument/2006"
    custom = (
        f'<Properties xmlns="{types}/custom-properties"><property name="n">'
        f'<i4 xmlns="{types}/docPropsVTypes">7788993</i4></property></Properties>'
    )
    body = '<w:p><w:ins w:id="7788993" w:date="1985-03-04T10:00:00Z"/></w:p>'
    copy, _ = redact_bytes(
        build_docx(body, extra_parts={"docProps/custom.xml": custom}), "1985-03-04", "7788993"
    )
    assert query_xpath(copy, "word/document.xml", "//@date") == ["1901-02-03T01:01:01Z"]
    assert query_xpath(copy, "docProps/custom.xml", "//lpwstr/text()") == [MARK]


def test_base64_value_with_term_is_removed():
    code = base64.b64encode(f"<Cite><Author>{NAME}</Author></Cite>".encode()).decode()
    copy, _ = redact_bytes(build_docx(f"<w:p><w:r><w:fldData>{code}</w:fldData></w:r></w:p>"))
    assert query_xpath(copy, "word/document.xml", "//fldData/text()") == []


def test_term_in_embedded_image_is_masked():
    require_program("tesseract")
    copy, state = redact_bytes(
        build_docx(
            build_image_paragraph(), ("image", "media/image1.png", build_png(f"Dear {NAME}"))
        )
    )
    image = Image.open(io.BytesIO(read_parts(copy)["word/media/image1.png"])).convert("L")
    assert state.counts == {"PII": 1}
    assert image.crop((130, 35, 350, 55)).getextrema() == (0, 0)


@pytest.mark.parametrize(
    "picture", [build_emf("Dear Zel", "da Quimby"), build_wmf(f"Dear {NAME} ")]
)
def test_metafile_preserves_other_text(picture):
    copy, _ = redact_bytes(
        build_docx(build_image_paragraph(), ("image", "media/image1.emf", picture))
    )
    assert_clean(copy)
    assert "Dear ***" in verification.extract_original_text(copy, SETTINGS)


def test_metafile_with_glyph_indexes_is_replaced_by_black_image():
    copy, state = redact_bytes(
        build_docx(
            build_image_paragraph(), ("image", "media/image1.emf", build_emf("=HOGD", options=16))
        )
    )
    (target,) = query_xpath(copy, "word/_rels/document.xml.rels", "//@Target")
    assert Image.open(io.BytesIO(read_parts(copy)[f"word/{target}"])).getextrema() == (0, 0)
    assert state.notes == {"pictures blacked out": 1}


def test_object_removal_keeps_preview_and_removes_references():
    copy, state = redact_bytes(WORD_DOCUMENTS["object"])
    assert query_xpath(copy, "word/document.xml", "//@id") == ["rId2"]
    assert query_xpath(copy, "word/_rels/document.xml.rels", "//@Id") == ["rId2"]
    assert state.notes == {"embedded objects removed": 1}


def test_vba_project_is_removed_only_if_compressed_source_contains_term():
    # A flag byte precedes every eight characters, so the name is never contiguous in the bytes.
    source = b"Attribute x = 'Zelda Quimby'    "
    compressed = b"".join(b"\0" + source[at : at + 8] for at in range(0, len(source), 8))
    module = b"\1" + struct.pack("<H", 0xB000 + len(compressed) - 1) + compressed
    data = build_docx(
        "", ("vbaProject", "vbaProject.bin", build_compound_file(VBA={"Module1": module}))
    )
    assert "word/vbaProject.bin" not in read_parts(redact_bytes(data)[0])
    assert redact_bytes(data, "Somebody Else")[0] is data


def test_unreadable_part_raises_redaction_error():
    with pytest.raises(RedactionError, match="no editor"):
        redact_bytes(build_docx("", ("video", "media/media1.bin", bytes(range(256)))))
    entities = {"word/a.xml": '<!DOCTYPE a [<!ENTITY e "Zelda">]><a>&e; Quimby</a>'}
    state = RedactionState(TermMatcher([Term(NAME, "PII")]), SETTINGS, bytes)
    with pytest.raises(RedactionError, match="entities"):
        edit_ooxml(build_docx(extra_parts=entities), state)


def test_zip_bomb_is_rejected():
    settings = ExtractionOptions(limits=Limits(expansion=5, allowance=1000))
    with pytest.raises(RedactionError, match="expansion limit"):
        edit_ooxml(build_docx(" " * 1_000_000), RedactionState(TermMatcher([]), settings, bytes))


@pytest.mark.parametrize(
    ("owner", "function_name", "location"),
    [(runs, "edit_ooxml_text", "deletion"), (ValueEditor, "edit_tree", "content control")],
)
def test_verification_detects_term_missed_by_editor(monkeypatch, owner, function_name, location):
    monkeypatch.setattr(owner, function_name, lambda *arguments: [])
    with pytest.raises(RedactionError, match="remains in a part"):
        redact_bytes(WORD_DOCUMENTS[location])


def populate_accounts_workbook(book):
    book.set_properties({"author": NAME})
    front, hidden = book.add_worksheet("Front"), book.add_worksheet("Zelda Quimby's")
    hidden.hide()
    hidden.write_column("A1", [20, 22, ADDRESS])
    hidden.write_rich_string("B1", "Zel", book.add_format({"bold": True}), "da Quimby")
    hidden.write_comment("A1", f"Ask {NAME}", {"author": NAME})
    hidden.set_header("&LZelda &BQuimby&R&P")
    hidden.data_validation("C1", {"validate": "list", "source": [NAME, "Other"]})
    hidden.write("D1", 5, book.add_format({"num_format": f'0 "{NAME}"'}))
    hidden.write("E1", "Zelda\x01Quimby")
    hidden.insert_textbox("F1", NAME)
    book.define_name("Zelda_Quimby", "='Zelda Quimby''s'!$A$2")
    columns = [{"header": f"{NAME} #1"}, {"header": "Zelda"}, {"header": "Quimby"}]
    front.add_table("A3:C4", {"name": "People", "columns": columns, "data": [[1, 2, 3]]})
    front.write_formula("A1", "=SUM('Zelda Quimby''s'!A1:A2)+Zelda_Quimby", value="")
    front.write_formula("B1", "=SUM(People[Zelda Quimby '#1],People[Quimby])", value="")
    front.write_formula("C1", '="Zel"&"da Quimby"', value=NAME)
    chart = book.add_chart({"type": "bar"})
    cells = hidden.name, 0, 0, 1, 0
    chart.add_series({"name": [hidden.name, 2, 0], "values": list(cells)})
    chart.set_title({"name": NAME})
    front.insert_chart("E5", chart)


def test_workbook_is_redacted_and_formulas_still_evaluate(tmp_path):
    copy, _ = redact_bytes(build_workbook(populate_accounts_workbook))
    assert_clean(copy)
    rows = convert_with_libreoffice(
        tmp_path, {"a.xlsx": copy}, "csv:Text - txt - csv (StarCalc):44,34,76"
    )["a"]
    first, _, headers, numbers = rows.decode().splitlines()[:4]
    assert (first, numbers) == (f"64,4,{MARK}", "1,2,3")
    columns = query_xpath(copy, "xl/tables/table1.xml", "//tableColumn/@name")
    assert headers.split(",") == columns
    assert len(set(columns)) == 3
    assert query_xpath(copy, "xl/workbook.xml", "//sheet/@state") == ["hidden"]
    assert query_xpath(copy, "xl/worksheets/sheet2.xml", "//c[@r='D1']/v/text()") == ["5"]


@pytest.mark.parametrize("inline", [False, True])
def test_term_across_two_cells_is_removed_from_only_those_cells(inline):
    def populate_workbook(book):
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["Zelda", "Quimby", "kept"])
        sheet.write_row("A2", ["Zelda", "Jones"])

    copy, _ = redact_bytes(
        build_workbook(populate_workbook, in_memory=not inline, constant_memory=inline)
    )
    assert f"{MARK}\t{MARK}\tkept\nZelda\tJones" in verification.extract_original_text(
        copy, SETTINGS
    )
    assert "quimby" not in extract_all_text(copy)


@pytest.mark.parametrize(
    ("value", "code", "term", "raw"),
    [
        (5550199, '"(212) "000-0000', "(212) 555-0199", "5550199"),
        (77889933.25, "0.0E+00", "77889933", "77889933"),
        (date(1985, 3, 4), "d mmmm yyyy", "4 March 1985", "31110"),
        (date(1985, 3, 4), 14, "04/03/1985", "31110"),
    ],
)
def test_number_is_removed_from_cell_and_chart_cache(value, code, term, raw):
    def populate_workbook(book):
        sheet, chart = book.add_worksheet(), book.add_chart({"type": "bar"})
        sheet.write_column("A1", [value, 41], book.add_format({"num_format": code}))
        chart.add_series({"values": "=Sheet1!$A$1:$A$2"})
        sheet.insert_chart("C1", chart)

    copy, _ = redact_bytes(data := build_workbook(populate_workbook), term)
    assert raw in extract_all_text(data)
    assert raw not in extract_all_text(copy)
    assert query_xpath(copy, "xl/charts/chart1.xml", "//numCache//v/text()") == ["41"]
    assert query_xpath(copy, "xl/worksheets/sheet1.xml", "//v/text()") == ["41"]


def test_unused_strings_pivot_caches_and_external_links_are_redacted():
    parts = read_parts(build_workbook(lambda book: book.add_worksheet().write("A1", "kept")))
    main = f'xmlns="{OPEN_XML}/spreadsheetml/2006/main"'
    unused = b"<si><t>Zelda</t></si><si><t>Quimby</t></si></sst>"
    parts["xl/sharedStrings.xml"] = parts["xl/sharedStrings.xml"].replace(b"</sst>", unused)
    parts[cache := "xl/pivotCache/pivotCacheDefinition1.xml"] = (
        f'<pivotCacheDefinition {main} refreshedBy="{NAME}"><sharedItems><s v="{NAME}"/>'
        f'<s v="{ADDRESS}"/><n v="77889933"/></sharedItems></pivotCacheDefinition>'
    )
    parts["xl/externalLinks/externalLink1.xml"] = (
        f'<externalLink {main}><sheetName val="{NAME}"/><cell r="A1"><v>77889933</v></cell>'
        "</externalLink>"
    )
    copy, _ = redact_bytes(build_zip_bytes(parts), NAME, ADDRESS, "77889933")
    assert not re.search("zelda|quimby|77889933", extract_all_text(copy))
    assert len(set(query_xpath(copy, cache, "//s/@v"))) == 2
    assert query_xpath(copy, cache, "//n/@v") == ["-1"]


def test_slide_keeps_preview_of_removed_object():
    def build_slide(root, shapes):
        return f"<p:{root} {NAMESPACES}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:{root}>"

    text = "<a:p><a:r><a:t>Zel</a:t></a:r><a:r><a:t>da Quimby spoke</a:t></a:r></a:p>"
    shape = f"<p:sp><p:txBody>{text}</p:txBody></p:sp>"
    frame = (
        '<p:graphicFrame><p:nvGraphicFramePr><p:cNvPr id="4" name="Object"/></p:nvGraphicFramePr>'
        '<p:xfrm><a:off x="1" y="2"/><a:ext cx="3" cy="4"/></p:xfrm><a:graphic><a:graphicData>'
        '<p:oleObj spid="_x0000_s1" r:id="rId1"/></a:graphicData></a:graphic></p:graphicFrame>'
    )
    extra_parts = {
        "ppt/slides/_rels/slide1.xml.rels": build_relationships(
            ("oleObject", "../embeddings/a.bin"),
            ("vmlDrawing", "../a.vml"),
            ("notesSlide", "../notes.xml"),
        ),
        "ppt/embeddings/a.bin": build_ole_package(NAME),
        "ppt/a.vml": f'<xml {NAMESPACES}><v:shape id="_x0000_s1"><v:imagedata o:relid="rId1"/>'
        "<div>Zelda<br>Quimby</div></v:shape></xml>",
        "ppt/_rels/a.vml.rels": build_relationships(("image", "media/image1.png")),
        "ppt/media/image1.png": build_png(),
        "ppt/notes.xml": build_slide("notes", shape),
    }
    source = (
        f'<p:presentation {NAMESPACES}><p:sldIdLst><p:sldId id="256" r:id="rId1"/></p:sldIdLst>'
    )
    related = [("slide", name := "slides/slide1.xml", build_slide("sld", shape + frame))]
    main = "ppt/presentation.xml", "presentationml.presentation", f"{source}</p:presentation>"
    copy, _ = redact_bytes(build_package(*main, related, extra_parts))
    assert_clean(copy)
    assert not query_xpath(copy, f"ppt/{name}", "//graphicFrame")
    (preview_id,) = query_xpath(copy, f"ppt/{name}", "//pic[.//off/@y='2']//blip/@embed")
    targets = query_xpath(
        copy, "ppt/slides/_rels/slide1.xml.rels", f"//*[@Id='{preview_id}']/@Target"
    )
    assert targets == ["/ppt/media/image1.png"]


def test_term_is_removed_from_opendocument_text(tmp_path):
    body = (
        '<text:tracked-changes><text:changed-region text:id="c1"><text:deletion><text:p>Quim'
        "</text:p></text:deletion></text:changed-region></text:tracked-changes>"
        '<text:p text:style-name="Zelda_20_Quimby">Dear Zel<text:span>da</text:span><text:s/>Qui'
        f"<office:annotation><text:p>{ADDRESS}</text:p></office:annotation>mby, kept</text:p>"
        '<text:p>Zelda <text:change text:change-id="c1"/>by</text:p>'
        f'<text:p><text:bookmark text:name="{NAME}"/><text:a xlink:href="#Zelda%20Quimby">up'
        '</text:a><drawing:frame><drawing:image xlink:href="Pictures/Zelda%20Quimby.png"/>'
        "</drawing:frame></text:p>"
    )
    extra_parts = {f"Pictures/{NAME}.png": build_png(), "Thumbnails/thumbnail.png": build_png()}
    style = '<style:style style:name="Zelda_20_Quimby" style:family="paragraph"/>'
    copy, _ = redact_bytes(build_odf("text", body, extra_parts, style))
    assert not re.search("zelda|quim|thumbnail", extract_all_text(copy))
    style, bookmark = query_xpath(copy, "content.xml", "//@name")
    anchor, picture = query_xpath(copy, "content.xml", "//@href")
    assert query_xpath(copy, "content.xml", "//@style-name") == [style]
    assert anchor == f"#{bookmark}"
    assert picture in read_parts(copy)
    assert copy[30:38] == b"mimetype"
    assert (
        f"Dear {MARK} , kept"
        in convert_with_libreoffice(tmp_path, {"a.odt": copy}, "txt:Text")["a"].decode()
    )


def test_opendocument_spreadsheet_is_redacted_and_formulas_still_evaluate(tmp_path):
    def build_table(name, *cells):
        row = "".join(
            f"<table:table-cell {attributes}>"
            f"{text and f'<text:p>{text}</text:p>'}</table:table-cell>"
            for attributes, text in cells
        )
        row = f"<table:table-row>{row}</table:table-row>"
        return f'<table:table table:name="{name}">{row}</table:table>'

    format_number_attributes = 'office:value-type="float" office:value="{}"'.format
    body = build_table(
        "Front",
        ("table:formula=\"of:=SUM([$'Zelda Quimby'.A1:.A1])*2\"", ""),
        (format_number_attributes(77889933), "7.8E+07"),
        ('office:value-type="date" office:date-value="1985-03-04"', "4 March 1985"),
    ) + build_table(NAME, (format_number_attributes(21), "21"))
    copy, _ = redact_bytes(build_odf("spreadsheet", body), NAME, "77889933", "4 March 1985")
    assert not re.search("zelda|quimby|77889933|1985", extract_all_text(copy))
    rows = convert_with_libreoffice(
        tmp_path, {"a.ods": copy}, "csv:Text - txt - csv (StarCalc):44,34,76"
    )["a"]
    assert rows.decode().strip() == f"42,{MARK},{MARK}"


def extract_markup(data):
    texts = ["opendocument"]
    for name, part in read_parts(data).items():
        tags = re.findall("<[^>]*>", part.decode("latin-1"))
        texts += name, extract_markup(part) if part.startswith(b"PK") else "".join(tags)
    return " ".join(texts).lower()


def test_random_word_is_removed_from_public_documents(tmp_path):
    require_program("tesseract")
    rng, copies, readable_count = random.Random(8), {}, 0
    paths = sorted(require_public_data("documents").glob("*/*"))
    small_paths = [
        p for p in paths if re.search(r"x$|od.$", p.suffix) and p.stat().st_size < 60_000
    ]
    for path in rng.sample(small_paths, 30):
        data = path.read_bytes()
        try:
            text = verification.extract_original_text(data, SETTINGS)
        except RedactionError:
            continue
        # Exclude schema keywords by sampling only words that occur in no tag or part name.
        markup = extract_markup(data)
        words = sorted({w for w in re.findall("[a-z]{5,}", text.lower()) if w not in markup})
        if not words:
            continue
        word, readable_count = rng.choice(words), readable_count + 1
        try:
            copies[path.name] = redact_bytes(data, word)[0]
        except RedactionError:
            continue
        assert word not in extract_all_text(copies[path.name]), path.name
    assert len(copies) >= 0.95 * readable_count > 15
    sample = dict(rng.sample(sorted(copies.items()), 8))
    assert len(convert_with_libreoffice(tmp_path, sample, "pdf")) == len(sample)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("name", [NAME, "Иван Петров"])
def test_binary_part_with_a_utf16_term_is_removed(encoding, offset, name):
    content = bytes(offset) + name.encode(encoding)
    data = build_docx("", ("font", "fonts/font1.odttf", content))
    assert content in read_parts(data).values()
    copy, *_ = redact_bytes(data, name)
    assert content not in read_parts(copy).values()
    assert content in read_parts(redact_bytes(data, "Absent Term")[0]).values()
