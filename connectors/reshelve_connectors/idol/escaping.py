"""Escapes document text so that it is not parsed as record syntax. Runs on workers."""

import re

#: IDX has no escape syntax, so a space is inserted into anything that resembles a command.
IDX_COMMAND = r"(?i)#(DRE)"
#: The characters that are invalid in XML 1.0.
INVALID_XML_CHARACTERS = "[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]"
XML_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}


def escape_idx(text: str) -> str:
    return re.sub(IDX_COMMAND, r"# \1", text) if "#" in text else text


def escape_xml(text: str) -> str:
    for character, escape in XML_ESCAPES.items():
        text = text.replace(character, escape)
    return re.sub(INVALID_XML_CHARACTERS, " ", text)
