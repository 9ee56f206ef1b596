"""Rename identifiers that contain terms, keeping them unique and references to them valid."""

from collections.abc import Iterator
from typing import Any

from pikepdf import Array, Dictionary, Name, String

from reshelve.redaction import RedactionState
from reshelve.redaction.pdf.graph import ObjectKey
from reshelve.redaction.pdf.strings import decode_string, redact_pdf_name, redact_string
from reshelve.redaction.terms import ASCII_MARK


class IdentifierRenamer:
    def __init__(self, uncounted_state: RedactionState) -> None:
        self._state = uncounted_state
        self._renamed: dict[str, str] = {}
        self._used_names: set[str] = set()

    def _make_unique(self, original_name: str, new_name: str) -> str:
        if new_name == original_name:
            return original_name
        if original_name not in self._renamed:
            while new_name in self._used_names:
                new_name += "*"
            self._used_names.add(self._renamed.setdefault(original_name, new_name))
        return self._renamed[original_name]

    def rename_text(self, original_name: str) -> str:
        return self._make_unique(
            original_name, redact_string(original_name, self._state, ASCII_MARK)
        )

    def rename_string(self, original_name: String) -> String:
        text = decode_string(bytes(original_name))[0]
        return original_name if (new_name := self.rename_text(text)) == text else String(new_name)

    def rename_name(self, original_name: str, is_user_defined: bool) -> str:
        """Return the redacted PDF name `original_name`, with its leading slash.

        `is_user_defined` means that the name cannot be a keyword of the format.
        """
        if is_user_defined:
            return "/" + self.rename_text(original_name[1:])
        return "/" + self._make_unique(
            original_name[1:], redact_pdf_name(original_name[1:], self._state.terms)
        )

    def rename_name_object(self, original_name: Name, is_user_defined: bool) -> Name:
        text = decode_string(bytes(original_name))[0]
        return (
            original_name
            if (new_name := self.rename_name(text, is_user_defined)) == text
            else Name(new_name)
        )

    def rename_tree(self, tree: Any) -> None:
        """Redact the keys of the name `tree`, and sort them again, as lookups require."""
        original_entries = list(_iter_leaves(tree, set()))
        renamed_entries = [(self.rename_string(key), value) for key, value in original_entries]
        if any(
            old_key is not new_key
            for (old_key, _), (new_key, _) in zip(original_entries, renamed_entries, strict=True)
        ):
            for key in tree.keys() & {"/Kids", "/Limits"}:
                del tree[key]
            renamed_entries.sort(key=lambda pair: bytes(pair[0]))
            tree.Names = Array([part for pair in renamed_entries for part in pair])


def _iter_leaves(node: Any, visited: set[ObjectKey]) -> Iterator[tuple[String, Any]]:
    if not isinstance(node, Dictionary) or (node.is_indirect and node.objgen in visited):
        return
    visited.add(node.objgen)
    names: Any = list(node.get("/Names", Array()))
    yield from (
        (key, value)
        for key, value in zip(names[::2], names[1::2], strict=False)
        if isinstance(key, String)
    )
    for child in node.get("/Kids", Array()):
        yield from _iter_leaves(child, visited)
