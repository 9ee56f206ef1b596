import io
import struct

import pytest
from PIL import Image, ImageChops, ImageDraw, ImageFont, ImageOps, ImageSequence, PngImagePlugin
from PIL.ExifTags import IFD, Base

from fixtures.support import require_program
from reshelve.content import ExtractionOptions
from reshelve.content.readers.ocr import Word
from reshelve.redaction import RedactionError, RedactionState, document, image_masking, ocr_matching
from reshelve.redaction.terms import Term, TermMatcher

NAME = "Marigold Wilson"
TERMS = TermMatcher([Term(NAME, "name")])
#: Pixel boxes: one inside the first name, and one around the words before it.
NAME_BOX, PREFIX_BOX = (175, 22, 270, 40), (0, 0, 145, 42)
IMAGE_FORMATS = ["PNG", "JPEG", "GIF", "TIFF", "BMP", "WEBP", "JPEG2000"]


def render_page(text="Signed by Marigold\nWilson last week"):
    image = Image.new("L", (320, 100), "white")
    ImageDraw.Draw(image).text((15, 10), text, "black", ImageFont.load_default(32))
    return image


def encode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def decode_image(data):
    return Image.open(io.BytesIO(data))


def redact_bytes(data):
    require_program("tesseract")
    return document.redact_document(data, TERMS, ExtractionOptions(ocr="eng"))


def is_redacted(image):
    image = image.convert("L")
    difference = ImageChops.difference(image, render_page()).crop(PREFIX_BOX)
    return image.crop(NAME_BOX).getextrema()[1] < 30 and difference.getextrema()[1] < 90


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_term_across_two_lines_is_masked_and_format_preserved(image_format):
    data = encode_image(render_page(), image_format, dpi=(200, 200))
    copy, state = redact_bytes(data)
    assert is_redacted(decode_image(copy))
    assert (decode_image(copy).format, state.counts) == (image_format, {"name": 1})
    assert decode_image(copy).info.get("dpi") == decode_image(data).info.get("dpi")
    assert redact_bytes(data)[0] == copy


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_image_without_terms_is_unchanged_except_for_trailing_data(image_format):
    data = encode_image(Image.new("RGB", (40, 40), "teal"), image_format)
    assert redact_bytes(data)[0] is data
    assert redact_bytes(data + NAME.encode())[0].rstrip(b"\0") == data.rstrip(b"\0")


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG"])
def test_every_page_is_redacted(image_format):
    first = render_page("Nothing here")
    copy, _ = redact_bytes(
        encode_image(first, image_format, save_all=True, append_images=[render_page()])
    )
    first_frame, second_frame = (
        frame.convert("L") for frame in ImageSequence.Iterator(decode_image(copy))
    )
    assert ImageChops.difference(first_frame, first).getextrema()[1] < 40
    assert is_redacted(second_frame)


def test_fax_tiff_stays_bilevel():
    fax = render_page().convert("1", dither=Image.Dither.NONE)
    copy = decode_image(redact_bytes(encode_image(fax, "TIFF", compression="group4"))[0])
    assert (copy.mode, copy.info["compression"]) == ("1", "group4")
    assert copy.crop(NAME_BOX).getextrema() == (0, 0)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_preserved(image_format):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    copy, _ = redact_bytes(
        encode_image(render_page().rotate(90, expand=True), image_format, exif=exif)
    )
    assert is_redacted(ImageOps.exif_transpose(decode_image(copy)))


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_rotated_scan_is_redacted(angle):
    copy, _ = redact_bytes(encode_image(render_page().rotate(angle, expand=True), "PNG"))
    assert is_redacted(decode_image(copy).rotate(-angle, expand=True))


def test_term_in_shaded_cell_is_masked():
    table = Image.new("L", (640, 400), "white")
    table.paste(render_page().point(lambda shade: shade * 0.6), (0, 0))
    table.paste(153, (320, 0, 640, 100))
    table.paste(render_page("Other words\nare down here"), (0, 200))
    copy, _ = redact_bytes(encode_image(table, "PNG"))
    assert decode_image(copy).crop(NAME_BOX).getextrema() == (0, 0)


@pytest.mark.parametrize("variant", ["transparent", "white"])
def test_term_in_transparent_image_is_masked(variant):
    black, white = Image.new("L", render_page().size), Image.new("L", render_page().size, "white")
    bands = (
        (render_page(), black)
        if variant == "transparent"
        else (white, ImageOps.invert(render_page()))
    )
    copy, _ = redact_bytes(encode_image(Image.merge("LA", bands), "PNG"))
    assert decode_image(copy).crop(NAME_BOX).getextrema() == ((0, 0), (255, 255))


@pytest.mark.parametrize(
    ("ocr_text", "confidence", "expects_match"),
    [
        ("Marig0ld Wi1son", 95, True),
        ("Marigold Wilsen", 50, True),
        ("Marigold Wilsen", 95, False),
        ("Marigold Watson", 50, False),
    ],
)
def test_term_matches_despite_minor_ocr_errors(ocr_text, confidence, expects_match):
    words = [Word(text, " ", (0, 0, 1, 1), confidence) for text in f"by {ocr_text} today".split()]
    for terms in (TERMS, TermMatcher([], [TERMS])):
        assert set(ocr_matching.find_word_spans(words, terms)) == (
            {(1, 3, "name")} if expects_match else set()
        )


def build_metadata_options():
    exif, chunks = Image.Exif(), PngImagePlugin.PngInfo()
    exif[Base.Artist], exif[Base.Make], exif[0x9C9D] = NAME, "Acme", NAME.encode("utf-16-le")
    exif.get_ifd(IFD.Exif)[Base.CameraOwnerName] = NAME
    chunks.add_text("Author", NAME, zip=True)
    chunks.add_itxt("Title", NAME, zip=True)
    xmp = b"<x>Marigold&#32;Wilson</x>"
    return {"exif": exif.tobytes(), "pnginfo": chunks, "xmp": xmp, "comment": NAME}


@pytest.mark.parametrize(
    "image_format", [image_format for image_format in IMAGE_FORMATS if image_format != "BMP"]
)
def test_metadata_is_redacted_without_reencoding_pixels(image_format):
    data = encode_image(
        Image.radial_gradient("L").resize((20, 20)), image_format, **build_metadata_options()
    )
    copy, state = redact_bytes(data)
    assert state.counts
    assert decode_image(copy).tobytes() == decode_image(data).tobytes()
    assert b"Marigold" not in copy.replace(b"\0", b"") + repr(decode_image(copy).info).encode()
    assert decode_image(copy).getexif().get(Base.Make) == decode_image(data).getexif().get(
        Base.Make
    )


def test_exif_thumbnail_is_removed():
    thumbnail = encode_image(render_page().reduce(4), "JPEG")
    tags = struct.pack("<HHIIHHII", 513, 4, 1, 56, 514, 4, 1, len(thumbnail))
    first_directory = struct.pack("<IHHHIII", 8, 1, Base.Orientation, 3, 1, 1, 26)
    exif = b"Exif\0\0II*\0" + first_directory + b"\2\0" + tags + bytes(4) + thumbnail
    copy, _ = redact_bytes(encode_image(render_page(), "JPEG", exif=exif))
    assert copy.count(b"\xff\xd8\xff") == 1


@pytest.mark.parametrize("languages", [None, "none"])
def test_unavailable_ocr_raises_redaction_error(languages):
    with pytest.raises(RedactionError, match="Tesseract"):
        image_masking.find_term_boxes(
            render_page(), RedactionState(TERMS, ExtractionOptions(ocr=languages), bytes)
        )
