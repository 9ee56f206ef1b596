"""Traverse a PDF's object graph, and classify its streams."""

from collections.abc import Iterator
from typing import Any

from pikepdf import Array, Dictionary, Name, Object, Pdf, Stream

ObjectKey = tuple[int, int]
CONTAINERS = (Dictionary, Stream, Array)


def walk_objects(pdf: Pdf) -> Iterator[tuple[str, Any]]:
    """Yield each dictionary, stream and array once, with the key that first referenced it.

    An object's entries are traversed after it is yielded, so the caller may modify them.
    """
    visited: set[ObjectKey] = set()
    stack: list[tuple[str, Any]] = [("", pdf.trailer)]
    while stack:
        key, item = stack.pop()
        if item.is_indirect:
            if item.objgen in visited:
                continue
            visited.add(item.objgen)
        yield key, item
        entries = [(key, element) for element in item] if isinstance(item, Array) else item.items()
        stack += [
            pair
            for pair in entries
            if isinstance(pair[1], Object) and isinstance(pair[1], CONTAINERS)
        ][::-1]


def list_streams(pdf: Pdf) -> list[Stream]:
    return [item for _, item in walk_objects(pdf) if isinstance(item, Stream)]


def get_entry(item: Any, *keys: str | Name) -> Any:
    """Return the value at the path `keys` in `item`, or None if the path does not exist."""
    for key in keys:
        if not isinstance(item, Dictionary | Stream):
            return None
        item = item.get(key)
    return item


def is_image(item: Any) -> bool:
    return isinstance(item, Stream) and "/Width" in item and item.get("/Subtype") != "/Form"


def is_drawing(item: Any) -> bool:
    """Return whether `item` is a form, an annotation appearance or a tiling pattern."""
    if not isinstance(item, Stream) or "/ShadingType" in item or is_image(item):
        return False
    return "/BBox" in item or item.get("/Subtype") == "/Form"


def read_content(owner: Any) -> bytes:
    """Return the concatenated content streams of `owner`, a page or a drawing."""
    contents = owner if isinstance(owner, Stream) else owner.get("/Contents")
    parts = contents if isinstance(contents, Array) else [contents]
    return b"\n".join(part.read_bytes() for part in parts if isinstance(part, Stream))


def set_content(pdf: Pdf, owner: Any, content: bytes) -> None:
    if isinstance(owner, Stream):
        owner.write(content)
    else:
        owner.Contents = pdf.make_stream(content)
