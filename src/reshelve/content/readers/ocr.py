"""Optical character recognition with the Tesseract executable."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import subprocess
from collections import OrderedDict
from itertools import pairwise
from typing import IO, TYPE_CHECKING, NamedTuple

from reshelve.content import ExtractionError
from reshelve.content.readers import ExtractionState, image_filter, reraise_if_fatal

if TYPE_CHECKING:
    from PIL.Image import Image

#: An image with a shorter side is too small to contain a character.
MIN_SIDE_PIXELS = 8
#: Tesseract rejects an image with a longer side.
MAX_SIDE_PIXELS = 32_000
#: A background pixel is shaded if it differs from the dominant grey level by more than the
#: threshold. The background is uneven if more than the maximum fraction is shaded.
_SHADE_THRESHOLD, _MAX_SHADED_FRACTION = 30, 0.005
#: The sample count along the longer side.
_BACKGROUND_SAMPLES = 300
#: The number of images whose OCR results are cached.
_CACHE_SIZE = 256

#: Left, top, right and bottom.
Box = tuple[int, int, int, int]


class Word(NamedTuple):
    text: str
    #: A space, or the end of a line or paragraph.
    separator: str
    box: Box
    #: From 0 to 100.
    confidence: float


_WORD_CACHE: OrderedDict[object, tuple[Word, ...]] = OrderedDict()


def query_tesseract(option: str) -> list[str]:
    process = subprocess.run(["tesseract", option], capture_output=True, text=True, check=False)
    return (process.stdout or process.stderr).splitlines()


def find_ocr_setup_error(languages: str) -> str | None:
    """Return an install hint if Tesseract or one of `languages` is missing, else None."""
    if not shutil.which("tesseract"):
        return (
            "Tesseract is not installed; run `apt install tesseract-ocr`, "
            "`brew install tesseract` or `winget install UB-Mannheim.TesseractOCR`"
        )
    installed_languages = query_tesseract("--list-langs")[1:]
    if missing_languages := [
        name for name in languages.split("+") if name not in installed_languages
    ]:
        names = ", ".join(f'"{name}"' for name in missing_languages)
        packages = " ".join(
            f"tesseract-ocr-{name.lower().replace('_', '-')}" for name in missing_languages
        )
        return (
            f"Tesseract language data is missing for {names} "
            f"(installed: {', '.join(installed_languages) or 'none'}); "
            f"run `apt install {packages}` or `brew install tesseract-lang`"
        )
    return None


def get_ocr_version() -> str:
    """Return a version such as `tesseract 5.3.0`, or an empty string if it is not installed."""
    return "".join(query_tesseract("--version")[:1]).strip() if shutil.which("tesseract") else ""


def recognise_text(image: Image, languages: str, dpi: int | None = None) -> str:
    """Return the text in `image`, using a second pass if its background is uneven."""
    original_words = recognise_words(image, languages, dpi)
    text = "".join(word.text + word.separator for word in original_words)
    if (normalized_image := normalize_background(flatten_to_greyscale(image))) is None:
        return text
    seen_words = {word.text for word in original_words}
    second_pass_lines = "".join(
        word.text + word.separator for word in recognise_words(normalized_image, languages, dpi)
    ).splitlines()
    return text + "".join(
        f"{line}\n" for line in second_pass_lines if not seen_words.issuperset(line.split())
    )


def recognise_words(image: Image, languages: str, dpi: int | None = None) -> tuple[Word, ...]:
    """Return the words in `image` in reading order, using a per-process LRU cache."""
    if min(image.size) < MIN_SIDE_PIXELS:
        return ()
    grey_image = flatten_to_greyscale(image)
    grey_image.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
    if grey_image.getcolors(1):
        return ()
    # Tesseract treats non-image input as a list of paths and URLs, so pass only re-encoded pixels.
    pixels = io.BytesIO()
    grey_image.save(pixels, "PPM")
    program = shutil.which("tesseract")
    key = hashlib.sha256(pixels.getbuffer()).digest(), image.size, languages, dpi, program
    if (words := _WORD_CACHE.pop(key, None)) is None:
        words = _parse_tsv(
            _run_tesseract(pixels.getvalue(), languages, dpi),
            max(image.size) / max(grey_image.size),
        )
    _WORD_CACHE[key] = words
    if len(_WORD_CACHE) > _CACHE_SIZE:
        _WORD_CACHE.popitem(last=False)
    return words


def _run_tesseract(pixels: bytes, languages: str, dpi: int | None) -> str:
    command = ["tesseract", "stdin", "stdout", "-l", languages, "-c", "tessedit_create_tsv=1"]
    command += ["--dpi", str(dpi)] if dpi else []
    # Use one thread, since there is already one worker per core.
    environment = {**os.environ, "OMP_THREAD_LIMIT": "1"}
    try:
        process = subprocess.run(
            command, input=pixels, capture_output=True, env=environment, check=True
        )
    except FileNotFoundError, subprocess.CalledProcessError:
        raise ExtractionError("needs_ocr", "Tesseract failed on a page or image") from None
    return process.stdout.decode(errors="replace")


def _parse_tsv(tsv: str, scale: float) -> tuple[Word, ...]:
    """Parse `tsv` (level, page, block, paragraph, line, word, box, confidence, text) into words."""
    rows = [line.rstrip("\r").split("\t", 11) for line in tsv.split("\n")]
    rows = [row for row in rows if row[0] == "5" and row[-1].strip()]
    words = []
    for row, next_row in pairwise([*rows, []]):
        left, top, width, height = (round(int(number) * scale) for number in row[6:10])
        separator = " " if row[:5] == next_row[:5] else "\n" if row[:4] == next_row[:4] else "\n\n"
        separator = separator if next_row else "\n"
        words.append(
            Word(row[11], separator, (left, top, left + width, top + height), float(row[10]))
        )
    return tuple(words)


def normalize_background(grey_image: Image) -> Image | None:
    """Return `grey_image` as dark text on white, or None if its background is already even.

    Tesseract otherwise treats a shaded table cell as foreground.
    """
    from PIL import Image, ImageChops, ImageFilter

    step = max(max(grey_image.size) // _BACKGROUND_SAMPLES, 4)
    samples = grey_image.resize(
        (grey_image.width // step + 1, grey_image.height // step + 1), Image.Resampling.NEAREST
    )
    background = samples.filter(ImageFilter.MedianFilter(9))
    histogram = background.histogram()
    dominant_shade = histogram.index(max(histogram))
    shaded_count = sum(
        pixel_count
        for shade, pixel_count in enumerate(histogram)
        if abs(shade - dominant_shade) > _SHADE_THRESHOLD
    )
    if shaded_count <= _MAX_SHADED_FRACTION * sum(histogram):
        return None
    background = background.resize(grey_image.size, Image.Resampling.NEAREST)
    return ImageChops.difference(grey_image, background).point(
        lambda difference: max(255 - 2 * difference, 0)
    )


def flatten_to_greyscale(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith("I"):
        return image.convert("I").point(lambda value: value / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L")


def _read_frames(state: ExtractionState, file: IO[bytes], languages: str) -> int:
    """Run OCR on each frame of the image `file`; return the frame count."""
    from PIL import Image, ImageOps, ImageSequence

    Image.init()
    # Pillow would start Ghostscript for PostScript.
    with Image.open(file, formats=[name for name in Image.ID if name != "EPS"]) as image:
        for frame in ImageSequence.Iterator(image):
            state.write_ocr_text(recognise_text(ImageOps.exif_transpose(frame), languages))
        return int(getattr(image, "n_frames", 1))


def read_image_document(state: ExtractionState) -> None:
    """Run OCR on a standalone image file."""
    if state.settings.ocr is None:
        raise ExtractionError("needs_ocr", "the document is an image and requires OCR")
    try:
        state.result.pages = _read_frames(state, state.file, state.settings.ocr)
    except ExtractionError:
        raise
    except Exception as error:
        reraise_if_fatal(error)
        raise ExtractionError(
            "failed", "the image is corrupt, too large or in an unsupported format"
        ) from None


def read_embedded_image(state: ExtractionState, data: bytes) -> None:
    """Run OCR on the embedded image `data`, or flag it as unread if it may contain text."""
    if state.settings.ocr:
        try:
            _read_frames(state, io.BytesIO(data), state.settings.ocr)
        except Exception as error:
            reraise_if_fatal(error)
        else:
            return
    state.has_unread_images |= image_filter.may_contain_text(image_filter.read_image_size(data))
