"""Size heuristics for whether an embedded image may contain readable text."""

import io
import warnings
from collections import Counter
from collections.abc import Iterable

from reshelve.content.readers import reraise_if_fatal

Size = tuple[int, int]

#: An image with a shorter side is a horizontal rule or a spacer.
MIN_SIDE_PIXELS = 16
#: In pixels. An image that fits either size, in any orientation, is an icon, bullet or small logo.
MAX_BANNER_SIZE, MAX_ICON_SIZE = (150, 300), (200, 200)
FORMATS = ("PNG", "JPEG", "GIF", "BMP", "DIB", "TIFF", "WEBP", "JPEG2000")


def may_contain_text(size: Size | None) -> bool:
    if size is None:
        return True
    short_side, long_side = sorted(size)
    return short_side >= MIN_SIDE_PIXELS and all(
        short_side > max_short or long_side > max_long
        for max_short, max_long in (MAX_BANNER_SIZE, MAX_ICON_SIZE)
    )


def are_image_strips(sizes: Iterable[Size | None]) -> bool:
    """Return whether `sizes` are thin strips of one large image, as from a printer or scanner."""
    heights: Counter[int] = Counter()
    for size in sizes:
        if size and size[0] > MAX_BANNER_SIZE[1] and not may_contain_text(size):
            heights[size[0]] += size[1]
    return any(height > MAX_BANNER_SIZE[0] for height in heights.values())


def read_image_size(head: bytes) -> Size | None:
    """Return the (width, height) from the image header in `head`, or None if it is invalid."""
    from PIL import Image

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(head), formats=FORMATS) as image,
        ):
            return image.size
    except Exception as error:
        reraise_if_fatal(error)
        return None
