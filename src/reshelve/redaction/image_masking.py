"""Locate terms in images with OCR, and mask them."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from PIL import Image, ImageOps

from reshelve.content import ExtractionError
from reshelve.content.readers import ocr
from reshelve.content.readers.ocr import Box, Word
from reshelve.redaction import RedactionError, RedactionState, ocr_matching

#: An image whose longer side is at most this cannot contain a word.
_MAX_ICON_PIXELS = 24
#: The maximum number of OCR and masking passes per image.
MAX_OCR_PASSES = 6
#: If more than this ratio of the characters is in low-confidence words, the image may be rotated.
_MIN_CONFIDENCE, _MAX_UNCERTAIN_RATIO = 60, 0.25
#: Tesseract misses smaller words unless the image is upscaled, which is done up to this area.
_MIN_WORD_HEIGHT_PIXELS, _MAX_UPSCALE_PIXELS = 12, 2_500_000
_ROTATIONS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


def find_term_boxes(image: Image.Image, state: RedactionState, dpi: int | None = None) -> list[Box]:
    """Return the padded boxes that must be masked so that OCR finds no term in `image`."""
    if (
        min(image.size) < ocr.MIN_SIDE_PIXELS
        or max(image.size) <= _MAX_ICON_PIXELS
        or not state.terms
    ):
        return []
    if (languages := state.settings.ocr) is None:
        raise RedactionError(
            "the document contains scans or images, and Tesseract is not installed"
        )
    term_boxes: list[Box] = []
    # After a word is masked, Tesseract may segment the page differently and recognize another.
    for _ in range(MAX_OCR_PASSES):
        new_boxes: list[Box] = []
        for words in _iter_ocr_results(image, languages, dpi):
            for start, end, code in ocr_matching.find_word_spans(words, state.terms):
                matched_words = words[start:end]
                if not all(_is_covered(word.box, term_boxes + new_boxes) for word in matched_words):
                    # Two OCR results may have different boxes for one word.
                    if not any(
                        _is_covered(_get_center(word.box), term_boxes + new_boxes)
                        for word in matched_words
                    ):
                        state.counts[code] += 1
                    state.dropped_texts += [word.text for word in matched_words]
                    new_boxes += [_pad_box(word.box, image.size) for word in matched_words]
        if not new_boxes:
            return term_boxes
        term_boxes += new_boxes
        image = mask_boxes(image, new_boxes)
    raise RedactionError("OCR still finds a term in an image after masking")


def mask_boxes(image: Image.Image, regions: Iterable[Box]) -> Image.Image:
    """Return a copy of `image` with `regions` opaque black, in the same mode if that has black."""
    if "transparency" in image.info or image.mode == "PA":
        copy = image.convert("RGBA")
    else:
        copy = image.convert("RGB") if image.mode == "P" else image.copy()
    black_by_mode = {"CMYK": (0, 0, 0, 255), "YCbCr": (0, 128, 128), "LAB": (0, 128, 128)}
    black = Image.new(copy.mode, (1, 1), black_by_mode.get(copy.mode, "black")).getpixel((0, 0))
    for box in regions:
        copy.paste(black or 0, box)
    return copy


def _pad_box(box: Box, size: tuple[int, int]) -> Box:
    """Return `box` with padding, clipped to an image of `size`."""
    left, top, right, bottom = box
    padding = 2 + min(right - left, bottom - top) // 6
    return (
        max(left - padding, 0),
        max(top - padding, 0),
        min(right + padding, size[0]),
        min(bottom + padding, size[1]),
    )


def _get_center(box: Box) -> Box:
    x, y = (box[0] + box[2]) // 2, (box[1] + box[3]) // 2
    return x, y, x, y


def _is_covered(box: Box, outer_boxes: Iterable[Box]) -> bool:
    """Return whether one of `outer_boxes` contains `box`."""
    return any(
        outer_box[0] <= box[0]
        and outer_box[1] <= box[1]
        and outer_box[2] >= box[2]
        and outer_box[3] >= box[3]
        for outer_box in outer_boxes
    )


def _iter_ocr_results(
    image: Image.Image, languages: str, dpi: int | None
) -> Iterator[Sequence[Word]]:
    """Yield the OCR words of each variant of `image`, with boxes in the coordinates of `image`."""
    try:
        for variant in _iter_grayscale_variants(image):
            if (normalized_image := ocr.normalize_background(variant)) is not None:
                yield ocr.recognise_words(normalized_image, languages, dpi)
            yield (words := ocr.recognise_words(variant, languages, dpi))
            heights = [word.box[3] - word.box[1] for word in words]
            if (
                words
                and median(heights) < _MIN_WORD_HEIGHT_PIXELS
                and variant.width * variant.height <= _MAX_UPSCALE_PIXELS
            ):
                upscaled_words = ocr.recognise_words(
                    ImageOps.scale(variant, 2), languages, dpi and dpi * 2
                )
                yield (
                    words := tuple(
                        word._replace(box=_halve_box(word.box)) for word in upscaled_words
                    )
                )
            uncertain_length = sum(
                len(word.text) for word in words if word.confidence < _MIN_CONFIDENCE
            )
            if uncertain_length > _MAX_UNCERTAIN_RATIO * sum(len(word.text) for word in words):
                for quarter_turns, rotation in enumerate(_ROTATIONS, 1):
                    rotated_image = variant.transpose(rotation)
                    yield [
                        word._replace(
                            box=_unrotate_box(word.box, rotated_image.size, quarter_turns)
                        )
                        for word in ocr.recognise_words(rotated_image, languages, dpi)
                    ]
    except ExtractionError as error:
        raise RedactionError(str(error)) from None


def _iter_grayscale_variants(image: Image.Image) -> Iterator[Image.Image]:
    """Yield `image` on white and, if it has transparency, on black and without alpha."""
    yield ocr.flatten_to_greyscale(image)
    if image.has_transparency_data and not image.mode.startswith("I"):
        # White text is visible only on a dark background, and transparent pixels still have colors.
        rgba = image.convert("RGBA")
        if rgba.getchannel("A").getextrema() != (255, 255):
            yield Image.alpha_composite(Image.new("RGBA", image.size, "black"), rgba).convert("L")
            yield rgba.convert("L")


def _halve_box(box: Box) -> Box:
    return box[0] // 2, box[1] // 2, (box[2] + 1) // 2, (box[3] + 1) // 2


def _unrotate_box(box: Box, size: tuple[int, int], quarter_turns: int) -> Box:
    """Map `box` in a rotated image of `size` back by `quarter_turns`."""
    for _ in range(quarter_turns):
        box, size = (size[1] - box[3], box[0], size[1] - box[1], box[2]), (size[1], size[0])
    return box
