"""Redact OpenDocument text documents, spreadsheets, presentations and drawings."""

import base64
import posixpath
import re
from urllib.parse import unquote

from lxml import etree

from reshelve.content.readers.office_package import Element, get_attribute, get_local_name
from reshelve.redaction import RedactionError, RedactionState, verification
from reshelve.redaction.office import base64_values, binaries, runs
from reshelve.redaction.office import verification as package_verification
from reshelve.redaction.office.package import Package, is_xml, remove_element
from reshelve.redaction.office.xml_values import ValueEditor
from reshelve.redaction.terms import MARK

_MANIFEST = "META-INF/manifest.xml"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_PARAGRAPH = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}p"
_HREF = "{http://www.w3.org/1999/xlink}href"
_REMOVAL_NOTES = {
    r"(^|/)Thumbnails/": "thumbnails removed",
    r"^META-INF/.*signatures": "signatures removed",
    r"(^|/)layout-cache$|/TablePreview\d*\.svm$": "previews removed",
}
_VALUE_ATTRIBUTES = ("value", "date-value", "time-value", "boolean-value")


def edit_odf(data: bytes, state: RedactionState) -> bytes:
    package = Package(data, state)
    if b"encryption-data" in package.parts.get(_MANIFEST, b""):
        raise RedactionError("the document is password-protected")
    values, parts = ValueEditor(package), package.parts
    removed_parts, masked_parts, xml_parts = set(), set(), []
    for name, content in list(parts.items()):
        if note := _get_removal_note(name, package):
            state.notes[note] += 1
            removed_parts.add(name)
        elif is_xml(name, content) and not _is_image_part(name):
            xml_parts.append(name)
        elif name == "mimetype" or not content:
            continue
        elif (copy := _edit_binary_part(name, content, state)) is not None:
            parts[name] = copy
        elif _is_image_part(name):
            parts[name] = binaries.build_black_png()
            masked_parts.add(name)
        else:
            removed_parts.add(name)
    for name in removed_parts:
        del parts[name]
    for name in xml_parts:
        with package.edit_part(name) as root:
            _update_references(
                root,
                "" if name == _MANIFEST else posixpath.dirname(name),
                removed_parts,
                masked_parts,
            )
            _edit_inline_files(root, state)
            _edit_values(root, runs.edit_odf_text(root, state), values)
            if get_local_name(root) in ("document-meta", "math"):
                runs.edit_generic_xml(root, state)
            values.edit_tree(root)
        values.edit_namespaces(name)
    binary_parts = {
        new_name
        for old_name, new_name in values.rename_parts().items()
        if old_name not in xml_parts
    }
    return package_verification.verify_package(package.to_zip(), binary_parts, state)


def _get_removal_note(name: str, package: Package) -> str | None:
    """Return the note to record if the part `name` is always removed, else None."""
    # The application renders a chart or a formula again from the object's own parts.
    object_directory = name.replace("ObjectReplacements/", "")
    if object_directory != name and f"{object_directory}/content.xml" in package.parts:
        return "previews removed"
    return next(
        (note for pattern, note in _REMOVAL_NOTES.items() if re.search(pattern, name)), None
    )


def _is_image_part(name: str) -> bool:
    return bool(re.search(r"(?i)(^|/)(Pictures|ObjectReplacements)/|\.(svg|[ew]mf|svm)$", name))


def _edit_binary_part(name: str, data: bytes, state: RedactionState) -> bytes | None:
    """Return the redacted `data` of the part `name`, or None to remove or mask the part."""
    if _is_image_part(name):
        return binaries.edit_image_part(data, state)
    if re.search("(^|/)Fonts/", name):
        if not verification.has_terms_in_bytes(data, state):
            return data
        state.notes["fonts removed"] += 1
        return None
    if re.search("(^|/)(?:Ole)?Obj[^/]*$", name):
        return binaries.edit_embedded_object(name, data, state)
    return state.redact_nested(data)


def _update_references(
    root: Element, directory: str, removed_parts: set[str], masked_parts: set[str]
) -> None:
    """Remove the references to `removed_parts`, and declare `masked_parts` as PNG."""
    for element in list(root.iter("{*}*")) if removed_parts or masked_parts else ():
        target = element.get(_HREF) or ""
        if get_local_name(element) == "file-entry":
            target = get_attribute(element, "full-path")
        path = target and posixpath.normpath(posixpath.join(directory, unquote(target)))
        if path in removed_parts:
            parent = element.getparent()
            remove_element(
                parent
                if get_local_name(parent) == "font-face-src" and len(parent) == 1
                else element
            )
        elif path in masked_parts:
            for key in element.attrib:
                if key.endswith(("}mime-type", "}media-type")):
                    element.set(key, "image/png")


def _edit_inline_files(root: Element, state: RedactionState) -> None:
    for element in list(root.iter(f"{_OFFICE}binary-data")):
        data, parent = base64.b64decode(element.text or ""), element.getparent()
        if "image" not in get_local_name(parent):
            state.notes["embedded objects removed"] += 1
            remove_element(parent)
        elif not base64_values.is_raster_image(data):
            state.notes["pictures blacked out"] += 1
            element.text = base64.b64encode(binaries.build_black_png()).decode()


def _edit_values(root: Element, changed_elements: list[Element], values: ValueEditor) -> None:
    """Remove the value and formula of each cell or field whose text or value contained a term."""
    state = values.state
    edited_elements = set(changed_elements)
    for element in changed_elements:
        for ancestor in element.iterancestors():
            if not runs.get_text_role(ancestor.tag) and not get_local_name(ancestor).endswith(
                "table-cell"
            ):
                break
            edited_elements.add(ancestor)
    value_xpath = "//*[@*[contains(local-name(), 'value') or local-name() = 'formula']]"
    for element in root.xpath(value_xpath):
        value_keys = [key for key in element.attrib if _is_value_attribute(key)]
        is_typed = get_local_name(element) == "user-defined" and element.text
        texts = [element.get(key) for key in value_keys] + ([element.text] if is_typed else [])
        if element not in edited_elements:
            if not any(map(state.terms.find_spans, texts)):
                continue
            if not is_typed:
                state.find_and_count(" | ".join(texts))
                _redact_displayed_value(element, state)
        state.dropped_texts += texts
        for key, value in element.items():
            if key.endswith("}value-type"):
                element.set(key, "string")
            elif key in value_keys or key.endswith(("}formula", "}currency", "}string-value")):
                state.dropped_texts.append(value)
                del element.attrib[key]


def _is_value_attribute(key: str) -> bool:
    return key.rpartition("}")[2] in _VALUE_ATTRIBUTES and (
        key.startswith(_OFFICE) or ":text:" in key
    )


def _redact_displayed_value(element: Element, state: RedactionState) -> None:
    """Replace the displayed text of `element` by the mark, since it reveals most of the value."""
    state.dropped_texts.append(" ".join(element.itertext()))
    if get_local_name(element).endswith("table-cell"):
        for paragraph in element.findall(_PARAGRAPH):
            remove_element(paragraph)
        etree.SubElement(element, _PARAGRAPH).text = MARK
    elif element.text:
        element.text = MARK
