"""Selects the reader for an XML file by its root element."""

import re

from reshelve.content.readers import ExtractionState, UnsupportedVariantError, odf
from reshelve.content.readers.markup import MAX_TREE_BYTES, read_markup

_WORD_XML = re.compile(rb'progid="Word.Document"|<w:wordDocument\s')
_FLAT_ODF = re.compile(rb"\A[^<]*(?:<[?!][^>]*>\s*)*<office:document\s")


def read_xml(state: ExtractionState) -> None:
    # In word processor XML, tags can split words, so generic tag stripping is unsuitable.
    head = state.file.read(4096) if state.get_size() <= MAX_TREE_BYTES else b""
    if _WORD_XML.search(head):
        raise UnsupportedVariantError
    if _FLAT_ODF.search(head):
        odf.read_flat(state)
    else:
        read_markup(state, state.file, attributes=True)
