import base64
import io
import random
import re
import subprocess
import zlib

import pikepdf
import pypdfium2 as pdfium
import pytest
from pikepdf import Array, Dictionary, Name, Stream, String
from PIL import Image, ImageChops, ImageDraw, ImageFont

from fixtures.support import require_program, require_public_data
from reshelve.content import ExtractionOptions
from reshelve.content.readers import ocr
from reshelve.redaction import RedactionError, document
from reshelve.redaction.pdf import glyph_removal
from reshelve.redaction.terms import Term, TermMatcher

NAME = "Marta Quill"
NAME_PATTERN = re.compile("marta|quill", re.IGNORECASE)
TERM_CONTENT = "BT /F 14 Tf 20 150 Td (Paid to Marta Quill in full) Tj ET"
OTHER_CONTENT = "BT /F 14 Tf 20 100 Td (Nothing else is owed) Tj ET "
XML_NAMES = re.compile(r"""xmlns:\w+=\S+|</?[\w:?]+|[\w:]+=(?=["'])""")
BOX = [0, 0, 300, 200]
DRAW_SCAN = "q 300 0 0 200 0 0 cm /Scan Do Q "


def build_helvetica(**attributes):
    return Dictionary(Type=Name.Font, Subtype=Name.Type1, BaseFont=Name.Helvetica, **attributes)


def build_pdf(*contents, font=None):
    """Return a PDF with a page for each of `contents`. The pages share their resources."""
    pdf = pikepdf.new()
    fonts = Dictionary(F=pdf.make_indirect(font or build_helvetica()))
    resources = pdf.make_indirect(Dictionary(Font=fonts, XObject=Dictionary()))
    for content in contents or [OTHER_CONTENT]:
        page = pdf.add_blank_page(page_size=BOX[2:])
        page.Resources = resources
        page.Contents = pdf.make_stream(
            content.encode("latin-1") if isinstance(content, str) else content
        )
    return pdf


def build_form(pdf, content, **attributes):
    resources = Dictionary(Font=pdf.pages[0].Resources.Font)
    return pdf.make_stream(
        content.encode(), BBox=BOX, Resources=resources, **{"Subtype": Name.Form, **attributes}
    )


def serialize_pdf(pdf, **options):
    pdf.save(data := io.BytesIO(), fix_metadata_version=False, **options)
    return data.getvalue()


def redact_pdf(pdf, *terms, languages=None):
    if languages:
        require_program("tesseract")
    data = pdf if isinstance(pdf, bytes) else serialize_pdf(pdf)
    matcher = TermMatcher(Term(text, "N") for text in terms or [NAME])
    return document.redact_document(data, matcher, ExtractionOptions(ocr=languages))


def extract_text(data, *options):
    command = [require_program("pdftotext"), *options, "-", "-"]
    return subprocess.run(command, input=data, capture_output=True).stdout.decode()


def extract_word_positions(data):
    return re.findall(
        r'xMin="([\d.]+\.\d\d)\d*" yMin="([\d.]+\.\d\d).*>(.+)</word>', extract_text(data, "-bbox")
    )


def render_page(data, page_index=0, scale=1):
    return pdfium.PdfDocument(data)[page_index].render(scale=scale).to_pil().convert("L")


def dump_objects(data, include_names=True):
    """Return every string, name and stream in `data`, including unreferenced objects."""

    def iter_strings(item):
        if isinstance(item, String) or (include_names and isinstance(item, Name)):
            yield str(item)
        elif isinstance(item, Array | Dictionary | Stream):
            for key, value in enumerate(item) if isinstance(item, Array) else item.items():
                yield str(key) if include_names else ""
                if not getattr(value, "is_indirect", False):
                    yield from iter_strings(value)
        if isinstance(item, Stream) and "/Width" not in item:
            content = item.read_bytes()
            if include_names or item.get("/Type") in ("/Metadata", "/EmbeddedFile"):
                text = content.replace(b"\0", b"").decode("latin-1")
                yield text if include_names else XML_NAMES.sub(" ", text)
            for digits in re.findall(rb"<((?:[0-9a-fA-F]{2})+)>", content) if include_names else ():
                yield bytes.fromhex(digits.decode()).replace(b"\0", b"").decode("latin-1")

    with pikepdf.open(io.BytesIO(data)) as pdf:
        return "\n".join(part for item in pdf.objects for part in iter_strings(item))


def assert_clean(copy):
    assert not NAME_PATTERN.findall(
        extract_text(copy) + dump_objects(copy) + copy.decode("latin-1")
    )


def render_scan(mode="L"):
    image = Image.new("L", (900, 600), "white")
    draw = ImageDraw.Draw(image)
    draw.text((60, 150), "Paid to", font=ImageFont.load_default(42), anchor="ls")
    draw.text((240, 150), NAME, font=ImageFont.load_default(42), anchor="ls")
    draw.text((60, 400), "Nothing else is owed", font=ImageFont.load_default(42), anchor="ls")
    return image.convert(mode, dither=Image.Dither.NONE)


def build_image_xobject(pdf, image, **attributes):
    entries = {"Width": image.width, "Height": image.height, "Subtype": Name.Image}
    entries["BitsPerComponent"] = 1 if image.mode == "1" else 8
    if "ImageMask" not in attributes:
        entries["ColorSpace"] = Name.DeviceRGB if image.mode == "RGB" else Name.DeviceGray
    if attributes.get("Filter") != "/DCTDecode":
        return pdf.make_stream(image.tobytes(), **entries, **attributes)
    image.save(encoded := io.BytesIO(), "JPEG")
    return pdf.make_stream(encoded.getvalue(), **entries, **attributes)


def recognize_image_text(data):
    """Return the OCR text of every image XObject in `data`, as stored."""
    with pikepdf.open(io.BytesIO(data)) as pdf:
        streams = [
            stream for stream in pdf.objects if isinstance(stream, Stream) and "/Width" in stream
        ]
        return " ".join(ocr.recognise_text(decode_image(stream), "eng") for stream in streams)


def decode_image(stream):
    if stream.get("/Filter") == "/DCTDecode":
        return Image.open(io.BytesIO(stream.read_raw_bytes()))
    mode = "RGB" if stream.get("/ColorSpace") == "/DeviceRGB" else "L"
    size = int(stream.Width), int(stream.Height)
    return Image.frombytes("1" if stream.BitsPerComponent == 1 else mode, size, stream.read_bytes())


TEXT_INSTRUCTIONS = {
    "plain": "(Paid to Marta Quill in full) Tj",
    "kerned": "[(Paid to Ma) 30 (rta) -280 (Q) -10 (uill in full)] TJ",
    "split runs": "(Paid to Mar) Tj ET BT /F 14 Tf 90.8 150 Td (ta Qu) Tj (ill in full) Tj",
    "two lines": "16 TL (Paid to Marta) Tj (Quill in full) '",
    "hyphenated": '16 TL (Paid to Mar-) Tj 2 0.5 (ta Quill in full) "',
    "spaced and stretched": "1 Tc 4 Tw 80 Tz 3 Ts (Paid to Marta Quill in full) Tj",
    "turned": "0.8 0.6 -0.6 0.8 30 30 Tm (Paid to Marta Quill in full) Tj",
    "invisible": "3 Tr (Paid to Marta Quill in full) Tj",
    "drawn twice": "(Paid to Marta Quill in full) Tj 0.3 0 Td (Paid to Marta Quill in full) Tj",
}


@pytest.mark.parametrize("variant", TEXT_INSTRUCTIONS)
def test_only_term_glyphs_are_removed_and_other_positions_are_preserved(variant):
    original = serialize_pdf(build_pdf(f"BT /F 14 Tf 20 150 Td {TEXT_INSTRUCTIONS[variant]} ET"))
    copy, state = redact_pdf(original)
    assert_clean(copy)
    assert (state.counts, state.notes) == ({"N": 1}, {})
    kept = [
        word for word in extract_word_positions(original) if word[2] in ("Paid", "to", "in", "full")
    ]
    assert "".join(extract_text(copy, "-raw").split()).startswith("Paidtoinfull")
    assert set(kept) <= set(extract_word_positions(copy))


def test_black_box_replaces_term():
    original = serialize_pdf(build_pdf(TERM_CONTENT))
    before, after = render_page(original), render_page(redact_pdf(original)[0])
    assert after.crop((69, 41, 133, 52)).getextrema() == (0, 0)
    changed = ImageChops.difference(before, after).point(lambda value: 255 * (value > 100))
    assert changed.getbbox() == pytest.approx((67, 38, 135, 54), abs=2)


def test_individual_glyph_widths_are_not_leaked():
    pdf = pikepdf.open(io.BytesIO(redact_pdf(build_pdf(TERM_CONTENT))[0]))
    [(operands, _)] = pikepdf.parse_content_stream(pdf.pages[0], "TJ")
    assert [isinstance(part, String) for part in operands[0]] == [True, False, True]


def test_term_matches_ligature():
    font = build_helvetica(Encoding=Dictionary(Differences=[1, Name.fi]))
    copy, state = redact_pdf(
        build_pdf("BT /F 14 Tf 20 150 Td (Dear So\1a, hello) Tj ET", font=font), "Sofia"
    )
    assert extract_text(copy).split() == ["Dear", ",", "hello"]
    assert not state.notes


def test_term_matches_across_page_break():
    pages = (f"BT /F 14 Tf 20 150 Td ({text}) Tj ET" for text in ("Paid to Marta", "Quill in full"))
    copy, state = redact_pdf(build_pdf(*pages))
    assert_clean(copy)
    assert (state.counts, state.notes) == ({"N": 1}, {})


def test_adjacent_words_match_regardless_of_drawing_order():
    words = ((62, 150, "Quill"), (20, 100, "Between"), (20, 150, "Marta"))
    copy, _ = redact_pdf(
        build_pdf(" ".join(f"BT /F 14 Tf {x} {y} Td ({t}) Tj ET" for x, y, t in words))
    )
    assert extract_text(copy).split() == ["Between"]


@pytest.mark.parametrize(
    ("encoding", "codec"), [("90ms-RKSJ-H", "cp932"), ("UniJIS-UCS2-V", "utf-16-be")]
)
def test_multibyte_and_vertical_text_is_redacted(encoding, codec):
    system = Dictionary(Registry="Adobe", Ordering="Japan1", Supplement=2)
    common_entries = {"Type": Name.Font, "BaseFont": Name("/HeiseiMin-W3")}
    descendant_font = Dictionary(Subtype=Name.CIDFontType0, CIDSystemInfo=system, **common_entries)
    font = Dictionary(
        Subtype=Name.Type0,
        Encoding=Name(f"/{encoding}"),
        DescendantFonts=[descendant_font],
        **common_entries,
    )
    hex_text = "私はA山田太郎です".encode(codec).hex()
    copy, state = redact_pdf(
        build_pdf(f"BT /F 14 Tf 20 180 Td <{hex_text}> Tj ET", font=font), "山田太郎"
    )
    text = pdfium.PdfDocument(copy)[0].get_textpage().get_text_range()
    assert ("".join(text.split()), state.notes) == ("私はAです", {})


def test_shared_form_xobject_is_redacted_on_all_pages():
    pdf = build_pdf("/Head Do", "1 0 0 1 10 -40 cm /Head Do")
    pdf.pages[0].Resources.XObject.Head = build_form(
        pdf, TERM_CONTENT, Matrix=[0.9, 0, 0, 0.9, 5, 5]
    )
    copy, state = redact_pdf(pdf)
    assert_clean(copy)
    assert (extract_text(copy).count("in full"), state.counts, state.notes) == (2, {"N": 2}, {})


def test_hidden_layer_is_redacted_and_stays_hidden():
    pdf = build_pdf(f"{OTHER_CONTENT} /OC /Layer BDC {TERM_CONTENT} EMC")
    layer = pdf.make_indirect(Dictionary(Type=Name.OCG, Name="Drafts"))
    pdf.Root.OCProperties = Dictionary(OCGs=[layer], D=Dictionary(OFF=[layer]))
    pdf.pages[0].Resources.Properties = Dictionary(Layer=layer)
    copy, _ = redact_pdf(pdf)
    assert_clean(copy)
    assert render_page(copy) == render_page(serialize_pdf(pdf))


def add_annotation(pdf, **entries):
    annotation = pdf.make_indirect(Dictionary(Type=Name.Annot, Rect=BOX, **entries))
    pdf.pages[0].Annots = [*pdf.pages[0].get("/Annots", []), annotation]
    return annotation


def add_field(pdf, name="Payee", **entries):
    widget = add_annotation(pdf, Subtype=Name.Widget, T=name, **{"FT": Name.Tx, **entries})
    pdf.Root.AcroForm = Dictionary(Fields=pdf.pages[0].Annots)
    return widget


def set_catalog_entries(pdf, **entries):
    for key, value in entries.items():
        pdf.Root[f"/{key}"] = value


def append_content(pdf, text, **resources):
    pdf.pages[0].contents_add(text.encode("latin-1"))
    for key, value in resources.items():
        pdf.pages[0].Resources[f"/{key}"] = value


def add_bookmark(pdf, title, destination=0):
    with pdf.open_outline() as outline:
        outline.root.append(pikepdf.OutlineItem(title, destination))


def add_attachment(pdf, name, data):
    pdf.attachments[name] = pikepdf.AttachedFileSpec(pdf, data, filename=name)


def build_xmp(pdf, inner_xml):
    text = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">{inner_xml}</x:xmpmeta>'
    return pdf.make_stream(text.encode(), Type=Name.Metadata, Subtype=Name.XML)


def add_link(pdf, target):
    add_annotation(pdf, Subtype=Name.Link, A=Dictionary(S=Name.URI, URI=target))


def add_script(pdf, source):
    set_catalog_entries(pdf, OpenAction=Dictionary(S=Name.JavaScript, JS=source))


def add_deleted_page(pdf):
    hidden = pdf.make_stream(f"BT /F 9 Tf <{NAME.encode().hex()}> Tj ET".encode())
    page = pdf.make_indirect(Dictionary(Type=Name.Page, Contents=hidden))
    set_catalog_entries(pdf, OpenAction=[page, Name.Fit])


TILING_PATTERN = {"PatternType": 1, "PaintType": 1, "TilingType": 1, "XStep": 300, "YStep": 200}
TERM_INSERTERS = {
    "beyond the page": lambda pdf: append_content(pdf, TERM_CONTENT.replace("150", "900")),
    "pattern": lambda pdf: append_content(
        pdf,
        "/Pattern cs /P scn 0 0 300 200 re f",
        Pattern=Dictionary(P=build_form(pdf, TERM_CONTENT, **TILING_PATTERN)),
    ),
    "form that is never drawn": lambda pdf: append_content(
        pdf, "", XObject=Dictionary(X=build_form(pdf, TERM_CONTENT))
    ),
    "name of a form": lambda pdf: append_content(
        pdf,
        "/Marta#20Quill Do",
        XObject=Dictionary({"/Marta Quill": build_form(pdf, OTHER_CONTENT)}),
    ),
    "actual text": lambda pdf: append_content(
        pdf, f"/Span <</ActualText ({NAME})>> BDC BT /F 9 Tf 9 9 Td (M. Q.) Tj ET EMC"
    ),
    "beneath actual text": lambda pdf: append_content(
        pdf, f"/Span <</ActualText (Paid)>> BDC {TERM_CONTENT} EMC"
    ),
    "alternative text": lambda pdf: append_content(
        pdf, f"/Figure <</Alt <FEFF{NAME.encode('utf-16-be').hex()}>>> BDC EMC"
    ),
    "comment in content": lambda pdf: append_content(pdf, f"% for {NAME}\n"),
    "field": lambda pdf: add_field(pdf, V=NAME, AP=Dictionary(N=build_form(pdf, TERM_CONTENT))),
    "field cut short": lambda pdf: add_field(
        pdf, V=NAME, AP=Dictionary(N=build_form(pdf, "BT /F 9 Tf (Marta Qu) Tj ET"))
    ),
    "name of a field": lambda pdf: add_field(pdf, "marta_quill"),
    "choices": lambda pdf: add_field(pdf, FT=Name.Ch, Opt=[["1", NAME]]),
    "state of a button": lambda pdf: add_field(
        pdf,
        FT=Name.Btn,
        AS=Name.MartaQuill,
        AP=Dictionary(N=Dictionary(MartaQuill=build_form(pdf, ""))),
    ),
    "signature": lambda pdf: add_field(
        pdf, FT=Name.Sig, V=Dictionary(ByteRange=[0, 1], Contents=b"\x30\x82" + NAME.encode())
    ),
    "xfa": lambda pdf: set_catalog_entries(
        pdf,
        AcroForm=Dictionary(
            Fields=[],
            XFA=["datasets", pdf.make_stream(b'<d by="Marta&#32;Quill"><MartaQuill/></d>')],
        ),
    ),
    "note": lambda pdf: add_annotation(
        pdf, Subtype=Name.Text, T=NAME, Contents=f"Ask {NAME} ✓", RC="<p><b>Mar</b>ta Quill</p>"
    ),
    "stamp": lambda pdf: add_annotation(
        pdf, Subtype=Name.Stamp, AP=Dictionary(D=build_form(pdf, TERM_CONTENT))
    ),
    "link": lambda pdf: add_link(pdf, "https://example.org/?to=%4Darta%20Quill&or=marta+quill"),
    "bookmark": lambda pdf: add_bookmark(pdf, f"About {NAME}"),
    "structure": lambda pdf: set_catalog_entries(
        pdf, StructTreeRoot=Dictionary(K=[Dictionary(S=Name.P, Alt=NAME)])
    ),
    "script": lambda pdf: add_script(pdf, r'app.alert("Marta\u0020Quill")'),
    "long script": lambda pdf: add_script(pdf, pdf.make_stream(f'"{NAME}"'.encode("utf-16"))),
    "info": lambda pdf: pdf.docinfo.update({"/Author": NAME, "/Seen by Marta Quill": "yes"}),
    "xmp": lambda pdf: set_catalog_entries(
        pdf, Metadata=build_xmp(pdf, f'<a b="{NAME}">{NAME}<!-- {NAME} --></a>')
    ),
    "xmp of a page": lambda pdf: setattr(
        pdf.pages[0], "Metadata", build_xmp(pdf, f"<a>{NAME}</a>")
    ),
    "attachment": lambda pdf: add_attachment(
        pdf, "letter.pdf", serialize_pdf(build_pdf(TERM_CONTENT), compress_streams=False)
    ),
    "name of an attachment": lambda pdf: add_attachment(
        pdf, f"{NAME}.pdf", serialize_pdf(build_pdf())
    ),
    "page label": lambda pdf: set_catalog_entries(
        pdf, PageLabels=Dictionary(Nums=[0, Dictionary(P=NAME)])
    ),
    "piece info": lambda pdf: set_catalog_entries(
        pdf, PieceInfo=Dictionary(App=pdf.make_stream(NAME.encode()))
    ),
    "deleted page": add_deleted_page,
    "custom property": lambda pdf: set_catalog_entries(
        pdf, Metadata=build_xmp(pdf, "<pdfx:MartaQuill/>")
    ),
    "unknown entry": lambda pdf: set_catalog_entries(
        pdf, Ours=[[Dictionary(Who=NAME, Also=Name.MartaQuill)]]
    ),
    "unknown stream": lambda pdf: set_catalog_entries(
        pdf, Ours=pdf.make_stream(serialize_pdf(build_pdf(TERM_CONTENT), compress_streams=False))
    ),
}


@pytest.mark.parametrize("location", TERM_INSERTERS)
def test_term_is_removed_from_every_hidden_location(location):
    TERM_INSERTERS[location](pdf := build_pdf())
    original = serialize_pdf(pdf)
    assert NAME_PATTERN.search(dump_objects(original))
    copy, state = redact_pdf(original)
    assert_clean(copy)
    assert "Nothing else is owed" in extract_text(copy)
    assert not any("rasterised" in note for note in state.notes)


def test_field_and_appearance_count_once_and_preserve_other_words():
    add_field(
        pdf := build_pdf(),
        V=f"Paid to {NAME} in full",
        AP=Dictionary(N=build_form(pdf, TERM_CONTENT)),
    )
    copy, state = redact_pdf(pdf)
    assert state.counts == {"N": 1}
    assert "Paid to *** in full" in dump_objects(copy)
    assert "in full" in extract_text(copy)


def test_named_destinations_stay_unique_and_resolvable():
    pdf, labels = (
        build_pdf(OTHER_CONTENT, OTHER_CONTENT, OTHER_CONTENT),
        ["Appendix", "Marta Quill", "marta.quill"],
    )
    tree = pikepdf.NameTree.new(pdf)
    for label, page in zip(labels, pdf.pages, strict=True):
        tree[label] = Array([page.obj, Name.Fit])
        add_bookmark(pdf, "See", String(label))
    set_catalog_entries(pdf, Names=Dictionary(Dests=tree.obj))
    assert_clean(copy := redact_pdf(pdf)[0])
    assert [mark.get_dest().get_index() for mark in pdfium.PdfDocument(copy).get_toc()] == [0, 1, 2]


@pytest.mark.parametrize(
    "word", ["Page", "Type", "Font", "Contents", "Length", "Helvetica", "Root"]
)
def test_term_equal_to_pdf_keyword_does_not_corrupt_file(word):
    copy, _ = redact_pdf(build_pdf(f"{OTHER_CONTENT} BT /F 14 Tf 20 150 Td ({word}) Tj ET"), word)
    assert extract_text(copy).strip() == "Nothing else is owed"


def test_thumbnails_are_removed():
    pdf, pixels = build_pdf(), base64.b64encode(bytes(range(256))).decode()
    pdf.pages[0].Thumb = build_image_xobject(pdf, Image.new("L", (30, 20)))
    set_catalog_entries(pdf, Metadata=build_xmp(pdf, f"<image>{pixels}</image>"))
    remaining_content = dump_objects(redact_pdf(pdf)[0])
    assert ("/Width" in remaining_content, pixels[:40] in remaining_content) == (False, False)


@pytest.mark.parametrize("image_filter", ["DCTDecode", "JPXDecode"])
def test_image_metadata_is_removed_and_pixels_preserved(image_filter):
    image, encoded, name = Image.linear_gradient("L").resize((30, 20)), io.BytesIO(), NAME.encode()
    if image_filter == "DCTDecode":
        image.save(encoded, "JPEG", comment=name, xmp=name)
    else:
        image.save(encoded, "JPEG2000")
        encoded.write((8 + len(name)).to_bytes(4) + b"xml " + name)
    pdf = build_pdf(f"{OTHER_CONTENT} 30 0 0 20 0 0 cm /Scan Do")
    pdf.pages[0].Resources.XObject.Scan = stream = build_image_xobject(pdf, image)
    stream.write(
        zlib.compress(encoded.getvalue()), filter=[Name.FlateDecode, Name(f"/{image_filter}")]
    )
    copy, _ = redact_pdf(pdf)
    result_pdf = pikepdf.open(io.BytesIO(copy))
    assert result_pdf.pages[0].Resources.XObject.Scan.Filter == f"/{image_filter}"
    assert name not in copy
    assert render_page(copy) == render_page(serialize_pdf(pdf))


def test_previous_revision_is_removed():
    first_revision = serialize_pdf(build_pdf(TERM_CONTENT), compress_streams=False)
    with pikepdf.open(io.BytesIO(first_revision)) as pdf:
        content_id, catalog, size = (
            pdf.pages[0].Contents.objgen[0],
            pdf.Root.objgen[0],
            pdf.trailer.Size,
        )
    body = (
        f"{content_id} 0 obj <</Length {len(OTHER_CONTENT)}>> "
        f"stream\n{OTHER_CONTENT}\nendstream endobj\n"
    )
    update = (
        f"{body}xref\n{content_id} 1\n{len(first_revision):010} 00000 n \n"
        f"trailer <</Root {catalog} 0 R "
        f"/Size {size} /Prev {int(first_revision.split()[-2])}>>\n"
        f"startxref\n{len(first_revision + body.encode())}\n%%EOF\n"
    )
    original = first_revision + update.encode()
    assert NAME.encode() in original
    assert extract_text(original).strip() == "Nothing else is owed"
    assert_clean(redact_pdf(original)[0])


def test_unreferenced_object_is_removed():
    set_catalog_entries(pdf := build_pdf(), Lost=pdf.make_stream(NAME.encode()))
    original = re.sub(rb"/Lost \d+ 0 R", lambda match: b" " * len(match[0]), serialize_pdf(pdf))
    assert NAME in dump_objects(original)
    assert_clean(redact_pdf(original)[0])


def test_permissions_are_ignored_but_user_password_raises_redaction_error():
    restrictions = {"owner": "secret", "allow": pikepdf.Permissions(extract=False)}
    assert_clean(
        redact_pdf(
            serialize_pdf(build_pdf(TERM_CONTENT), encryption=pikepdf.Encryption(**restrictions))
        )[0]
    )
    with pytest.raises(RedactionError, match="password"):
        redact_pdf(
            serialize_pdf(
                build_pdf(TERM_CONTENT),
                encryption=pikepdf.Encryption(user="secret", **restrictions),
            )
        )


def test_unverifiable_stream_raises_redaction_error():
    set_catalog_entries(pdf := build_pdf(), Ours=pdf.make_stream(bytes(range(256)) + NAME.encode()))
    with pytest.raises(RedactionError, match="may contain a term"):
        redact_pdf(pdf)


def build_scanned_pdf(kind):
    layer = "BT 3 Tr /F 14 Tf 20 150 Td (Paid to) Tj 60 0 Td (Marta Quill) Tj ET"
    contents = {
        "ocr layer": DRAW_SCAN + layer,
        "misread layer": DRAW_SCAN + layer.replace("Quill", "Ouil1"),
        "text beneath": layer.replace("3 Tr", "") + " " + DRAW_SCAN,
        "cropped": f"{OTHER_CONTENT} 0 0 300 20 re W n {DRAW_SCAN}",
        "never drawn": OTHER_CONTENT,
        "inline": b"300 0 0 200 0 0 cm BI /W 900 /H 600 /BPC 8 /CS /G /F [/AHx /Fl] ID %s> EI"
        % zlib.compress(render_scan().tobytes()).hex().encode(),
    }
    pdf = build_pdf(contents.get(kind, DRAW_SCAN))
    black, negative = Image.new("L", (9, 6)), ImageChops.invert(render_scan())
    image_builders = {
        "jpeg": lambda: build_image_xobject(pdf, render_scan("RGB"), Filter=Name.DCTDecode),
        "stencil": lambda: build_image_xobject(pdf, render_scan("1"), ImageMask=True),
        "soft mask": lambda: build_image_xobject(
            pdf, black, SMask=build_image_xobject(pdf, negative)
        ),
    }
    if kind != "inline":
        pdf.pages[0].Resources.XObject.Scan = image_builders.get(
            kind, lambda: build_image_xobject(pdf, render_scan())
        )()
    return pdf


@pytest.mark.parametrize(
    "kind",
    [
        "ocr layer",
        "misread layer",
        "text beneath",
        "cropped",
        "never drawn",
        "inline",
        "jpeg",
        "stencil",
        "soft mask",
    ],
)
def test_term_pixels_are_overwritten_in_image_xobject(kind):
    copy, state = redact_pdf(build_scanned_pdf(kind), languages="eng")
    assert_clean(copy)
    assert not NAME_PATTERN.search(ocr_text := recognize_image_text(copy))
    assert "Nothing else is owed" in ocr_text
    assert (state.counts, state.notes) == ({"N": 1}, {})


def test_rotated_image_is_recognized_in_display_orientation():
    pdf = build_pdf(f"{OTHER_CONTENT} 0 0 300 20 re W n 0 -200 300 0 0 200 cm /Scan Do")
    pdf.pages[0].Resources.XObject.Scan = build_image_xobject(
        pdf, render_scan().rotate(90, expand=True)
    )
    copy = pikepdf.open(io.BytesIO(redact_pdf(pdf, languages="eng")[0]))
    image = decode_image(copy.pages[0].Resources.XObject.Scan).rotate(-90, expand=True)
    assert image.crop((245, 125, 440, 148)).getextrema() == (0, 0)
    assert image.crop((0, 200, 900, 600)) == render_scan().crop((0, 200, 900, 600))


def test_shared_background_is_not_masked_on_other_pages():
    pdf = build_pdf(DRAW_SCAN + TERM_CONTENT, DRAW_SCAN + OTHER_CONTENT)
    pdf.pages[0].Resources.XObject.Scan = build_image_xobject(pdf, Image.new("L", (150, 100), 230))
    assert render_page(redact_pdf(pdf, languages="eng")[0], 1) == render_page(serialize_pdf(pdf), 1)


def test_scan_without_tesseract_raises_redaction_error():
    with pytest.raises(RedactionError, match="Tesseract"):
        redact_pdf(build_scanned_pdf("ocr layer"))


def build_outline_content():
    """Return the text of the scan as one filled path, with a rectangle per run of black pixels."""
    rows = render_scan("1").convert("L").tobytes()
    spans = ((*divmod(match.start(), 900), len(match[0])) for match in re.finditer(b"\0+", rows))
    path = " ".join(f"{x} {y} m {x + n} {y} l {x + n} {y + 1} l {x} {y + 1} l" for y, x, n in spans)
    return f"q 0.3333 0 0 -0.3333 0 200 cm {path} f Q "


def test_page_with_outlined_term_is_rasterized_and_its_forms_removed():
    pdf = build_pdf("/Art Do BT /F 14 Tf 20 20 Td (Still selectable) Tj ET", OTHER_CONTENT)
    pdf.pages[0].Resources.XObject.Art = build_form(pdf, build_outline_content())
    copy, state = redact_pdf(pdf, languages="eng")
    assert (state.counts, state.notes) == ({"N": 1}, {"pages rasterised": 1})
    assert not NAME_PATTERN.search(ocr_text := recognize_image_text(copy))
    assert "Nothing else is owed" in ocr_text
    assert "Still selectable" in extract_text(copy)
    assert "0.3333" not in dump_objects(copy)


def test_font_without_unicode_mapping_is_recognized_by_ocr():
    pdf = build_pdf(f"{OTHER_CONTENT} {TERM_CONTENT.replace('/F', '/G')}")
    rows = b"1 beginbfrange <20> <7E> <E020> endbfrange"
    unmapped = pdf.make_stream(
        b"begincmap 1 begincodespacerange <00> <FF> endcodespacerange %s endcmap" % rows
    )
    shifted = [1, *(Name(f"/{character}") for character in "MartQuil")]
    pdf.pages[0].Resources.Font.G = build_helvetica(
        Encoding=Dictionary(Differences=shifted), ToUnicode=unmapped
    )
    pdf.pages[0].Contents.write(
        pdf.pages[0].Contents.read_bytes().replace(NAME.encode(), b"\1\2\3\4\2 \5\6\7\10\10")
    )
    copy, state = redact_pdf(pdf, languages="eng")
    assert state.counts == {"N": 1}
    assert not NAME_PATTERN.search(ocr.recognise_text(render_page(copy, scale=3), "eng"))


@pytest.mark.parametrize("defect", ["leaves the term", "loses text", "moves text"])
def test_page_that_fails_verification_is_rasterized(defect, monkeypatch):
    def remove_glyphs_incorrectly(operands, name, removals):
        texts = {"loses text": "Paid to", "moves text": "Paid to in full"}
        yield [String(texts[defect])] if defect in texts else operands, pikepdf.Operator(name)

    monkeypatch.setattr(glyph_removal, "_remove_glyphs", remove_glyphs_incorrectly)
    (pdf := build_pdf(TERM_CONTENT)).pages[0].Rotate = 90
    copy, state = redact_pdf(pdf)
    assert_clean(copy)
    assert (state.counts, state.notes) == ({"N": 1}, {"pages rasterised": 1})
    assert extract_text(copy, "-raw").split() == ["Paid", "to", "*", "*", "in", "full"]
    assert render_page(copy).rotate(90, expand=True).crop((69, 41, 133, 52)).getextrema()[1] < 20


def test_output_is_deterministic():
    pdf = build_pdf(TERM_CONTENT)
    for location in ("field", "xmp", "attachment", "info", "name of a form"):
        TERM_INSERTERS[location](pdf)
    original = serialize_pdf(pdf, encryption=pikepdf.Encryption(owner="secret"))
    assert redact_pdf(original)[0] == redact_pdf(original)[0]


def test_random_word_is_removed_from_public_documents():
    attempt_count = success_count = rasterized_count = 0
    for path in sorted(require_public_data("documents").glob("pdf/*.pdf")):
        # Skip large files, for which OCR dominates the run time.
        original = path.read_bytes() if path.stat().st_size < 75_000 else b""
        if words := re.findall(r"[^\W\d_]{6,}", extract_text(original)):
            word, attempt_count = random.Random(path.name).choice(words), attempt_count + 1
            try:
                copy, state = redact_pdf(original, word, languages="eng")
            except RedactionError:
                continue
            success_count, rasterized_count = (
                success_count + 1,
                rasterized_count + state.notes["pages rasterised"],
            )
            assert (
                word.lower()
                not in (extract_text(copy) + dump_objects(copy, include_names=False)).lower()
            ), path.name
    assert success_count >= 0.95 * attempt_count > 20
    assert rasterized_count <= 2


def test_second_image_appended_to_jpeg_is_removed():
    image, encoded = Image.linear_gradient("L").resize((30, 20)), io.BytesIO()
    encoded.write(b"\r\n")
    image.save(encoded, "JPEG")
    image.save(encoded, "JPEG", comment=NAME)
    pdf = build_pdf(f"{OTHER_CONTENT} 30 0 0 20 0 0 cm /Scan Do")
    pdf.pages[0].Resources.XObject.Scan = stream = build_image_xobject(pdf, image)
    stream.write(encoded.getvalue(), filter=Name.DCTDecode)
    copy, _ = redact_pdf(pdf)
    assert NAME.encode() not in copy
    assert render_page(copy) == render_page(serialize_pdf(pdf))


def test_double_escaped_term_in_url_is_redacted():
    pdf, url_template = build_pdf(), "https://example.com/?url=files%2F{}.pdf"
    action = Dictionary(S=Name.URI, URI=url_template.format("Marta%2520Quill"))
    pdf.pages[0].Annots = [Dictionary(Subtype=Name.Link, Rect=BOX, A=action)]
    copy, state = redact_pdf(pdf)
    assert_clean(copy)
    assert (url_template.format("***") in dump_objects(copy), state.counts) == (True, {"N": 1})
