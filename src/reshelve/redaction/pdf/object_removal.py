"""Remove objects that duplicate a document's content in a form that cannot be edited."""

from pikepdf import Array, Pdf

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf import graph, image_metadata

#: Thumbnails, alternate images, and private application data, such as the editable original or a
#: search index.
_DUPLICATE_CONTENT_KEYS = ("/Thumb", "/Alternates", "/PieceInfo")
#: Any edit invalidates signatures, and their certificates contain personal names.
_SIGNATURE_KEYS = ("/Perms", "/DSS")
_PAGE_CONTENT_KEYS = ("/Contents", "/Resources")
_STANDARD_TRAILER_KEYS = {"/Root", "/Info", "/ID", "/Size", "/Encrypt"}


def remove_uneditable_objects(pdf: Pdf, state: RedactionState) -> None:
    for key in pdf.trailer.keys() - _STANDARD_TRAILER_KEYS:
        del pdf.trailer[key]
    for key in pdf.Root.keys() & set(_SIGNATURE_KEYS):
        del pdf.Root[key]
    pages = {page.obj.objgen for page in pdf.pages}
    for parent_key, item in graph.walk_objects(pdf):
        if isinstance(item, Array) or parent_key in ("/XObject", "/Dests", "/Font", "/CharProcs"):
            continue
        # A bookmark or a structure element may still reference a deleted page.
        is_deleted = item.get("/Type") in ("/Page", "/Template") and item.objgen not in pages
        if graph.is_image(item):
            image_metadata.strip_metadata(pdf, item, state)
        for key in _DUPLICATE_CONTENT_KEYS + (_PAGE_CONTENT_KEYS if is_deleted else ()):
            if key in item:
                del item[key]
        if graph.get_entry(item, "/V", "/ByteRange") is not None:
            del item["/V"]
            state.notes["signatures removed"] += 1
