"""Decode and replace the pixels of image XObjects."""

import io
import zlib
from contextlib import closing
from typing import Any

import pypdfium2.raw as raw
from pikepdf import Array, Dictionary, Name, Pdf, Stream
from PIL import Image, ImageChops, ImageOps

from reshelve.redaction import RedactionError
from reshelve.redaction.pdf.rendering import open_in_pdfium

TRANSPARENT = (255, 255, 255, 0)
_MASK_KEYS = ("/SMask", "/Mask")
_MAX_PIXELS = 150_000_000
_ENCODING_KEYS = ("/Decode", "/DecodeParms", "/SMaskInData", "/Matte", "/ColorSpace", "/DL")


def get_image_size(xobject: Any) -> tuple[int, int]:
    return int(xobject.get("/Width", 0)), int(xobject.get("/Height", 0))


def get_masks(xobject: Any) -> list[Stream]:
    return [mask for key in _MASK_KEYS if isinstance(mask := xobject.get(key), Stream)]


def load_image(xobject: Any, masked: bool = False) -> Image.Image:
    """Decode `xobject` with PDFium, which supports every filter and color space.

    Its masks are applied only if `masked` is set. A stencil mask is returned as black on white.
    """
    width, height = get_image_size(xobject)
    if width * height > _MAX_PIXELS:
        raise RedactionError(f"a PDF image exceeds the limit of {_MAX_PIXELS:,} pixels")
    with Pdf.new() as temporary_pdf:
        copy: Any = temporary_pdf.copy_foreign(xobject)
        copy.Subtype = Name.Image
        for key in ("/OC", *(() if masked else _MASK_KEYS)):
            if isinstance(copy.get(key), Dictionary | Stream):
                del copy[key]
        page_object = temporary_pdf.add_blank_page().obj
        page_object.MediaBox = Array([0, 0, width, height])
        page_object.Resources = Dictionary(XObject=Dictionary(Picture=copy))
        page_object.Contents = temporary_pdf.make_stream(
            b"%d 0 0 %d 0 0 cm /Picture Do" % (width, height)
        )
        with closing(open_in_pdfium(temporary_pdf)) as document, closing(document[0]) as page:
            if not (bitmap := raw.FPDFImageObj_GetBitmap(raw.FPDFPage_GetObject(page, 0))):
                raise RedactionError("a PDF image is corrupt")
            raw.FPDFBitmap_Destroy(bitmap)
            image: Image.Image = page.render(fill_color=TRANSPARENT).to_pil().convert("RGBA")
    if xobject.get("/ImageMask"):
        return ImageOps.invert(image.getchannel("A"))
    return image.convert("RGB") if image.getchannel("A").getextrema() == (255, 255) else image


def _reduce_color_mode(image: Image.Image) -> Image.Image:
    """Return `image` in the smallest of the modes RGB, L and 1 that is lossless."""
    if image.mode == "RGB":
        red_channel, *other_channels = image.split()
        if any(ImageChops.difference(red_channel, channel).getbbox() for channel in other_channels):
            return image
        image = red_channel
    return image if any(image.histogram()[1:255]) else image.convert("1", dither=Image.Dither.NONE)


def store_image(pdf: Pdf, xobject: Any, image: Image.Image) -> None:
    """Write `image` into `xobject` in place, so that no reference to the old pixels remains."""
    was_lossy = any(name in repr(xobject.get("/Filter")) for name in ("DCT", "JPX"))
    for key in (*_ENCODING_KEYS, *(["/Mask"] if isinstance(xobject.get("/Mask"), Array) else [])):
        if key in xobject:
            del xobject[key]
    if image.mode == "RGBA":
        xobject.SMask = create_image(pdf, image.getchannel("A"))
        image = image.convert("RGB")
    is_stencil = bool(xobject.get("/ImageMask"))
    image = (
        image.convert("1", dither=Image.Dither.NONE) if is_stencil else _reduce_color_mode(image)
    )
    if was_lossy and image.mode != "1":
        image.save(jpeg_file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        xobject.write(jpeg_file.getvalue(), filter=Name.DCTDecode)
    else:
        xobject.write(zlib.compress(image.tobytes()), filter=Name.FlateDecode)
    xobject.Width, xobject.Height = image.size
    xobject.BitsPerComponent = 1 if image.mode == "1" else 8
    if not is_stencil:
        xobject.ColorSpace = Name.DeviceRGB if image.mode == "RGB" else Name.DeviceGray


def create_image(pdf: Pdf, image: Image.Image) -> Stream:
    xobject = pdf.make_stream(b"", Type=Name.XObject, Subtype=Name.Image)
    store_image(pdf, xobject, image)
    return xobject
