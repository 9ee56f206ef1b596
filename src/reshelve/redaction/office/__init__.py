"""Redacting the zipped office formats: Office Open XML and OpenDocument."""

from reshelve.redaction.office.odf import edit_odf
from reshelve.redaction.office.ooxml import edit_ooxml

__all__ = ["edit_odf", "edit_ooxml"]
