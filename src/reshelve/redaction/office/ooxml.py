"""Redact Word, Excel and PowerPoint files in Office Open XML."""

from reshelve.content.readers.office_package import Element
from reshelve.redaction import RedactionState, verification
from reshelve.redaction.office import binaries, fields, runs
from reshelve.redaction.office import verification as package_verification
from reshelve.redaction.office.cells import WorkbookEditor
from reshelve.redaction.office.package import Package, is_xml
from reshelve.redaction.office.relationships import RelationshipGraph
from reshelve.redaction.office.xml_values import ValueEditor

#: Parts that are always removed, by relationship type. They are unreadable and optional.
_REMOVAL_NOTES = {
    "thumbnail": "thumbnails removed",
    "printerSettings": "printer settings removed",
    "origin": "signatures removed",
    "hdphoto": "copies of pictures removed",
    "downRev": "copies of shapes removed",
    "presentationmetadata": "encoded data removed",
}
_OBJECT_TYPES = {"oleObject", "package", "vbaProject"}
#: A byte search is sufficient for these parts, and the file opens without them.
_OPTIONAL_BINARY_TYPES = {"font", "customProperty", "keyMapCustomizations", "attachedToolbars"}
#: A zipped copy of a shape, including its text, for an obsolete version of Office.
_SHAPE_COPY = "{urn:schemas-microsoft-com:office:office}gfxdata"


def edit_ooxml(data: bytes, state: RedactionState) -> bytes:
    package = Package(data, state)
    relations, values = RelationshipGraph(package), ValueEditor(package)
    relation_types = {relation.part: relation.kind for relation in relations.relationships}
    xml_parts = [
        name
        for name, content in package.parts.items()
        if is_xml(name, content)
        and relation_types.get(name) not in ("image", "aFChunk", *_OBJECT_TYPES)
    ]
    # Edit objects before images, since a removed object's preview may get a new relationship.
    for name in sorted(package.parts, key=lambda name: relation_types.get(name) == "image"):
        if name in package.parts and (
            relation_types.get(name) in _REMOVAL_NOTES or name not in xml_parts
        ):
            _edit_binary_part(name, relation_types.get(name), package, relations)
    workbook = WorkbookEditor(values, relations)
    workbook.edit_sheets(xml_parts)
    for name in (name for name in xml_parts if name in package.parts):
        with package.edit_part(name) as root:
            workbook.edit_caches(root)
            _edit_text(root, relation_types.get(name), values)
            values.edit_tree(root)
        values.edit_namespaces(name)
    binary_parts = {
        new_name
        for old_name, new_name in values.rename_parts().items()
        if old_name not in xml_parts
    }
    return package_verification.verify_package(package.to_zip(), binary_parts, state)


def _edit_text(root: Element, relation_type: str | None, values: ValueEditor) -> None:
    if "spreadsheetml" not in root.tag:
        for shape in root.xpath("//*[@*[local-name() = 'gfxdata']]"):
            shape.attrib.pop(_SHAPE_COPY, None)
    if "wordprocessingml" in root.tag:
        fields.edit_fields(root, values)
    runs.edit_ooxml_text(root, values.state)
    if relation_type in ("customXml", "vmlDrawing", "core-properties", "custom-properties", None):
        runs.edit_generic_xml(root, values.state)


def _edit_binary_part(
    name: str, relation_type: str | None, package: Package, relations: RelationshipGraph
) -> None:
    """Redact, replace or remove the part `name`, according to its `relation_type`."""
    state, data = package.state, package.parts[name]
    copy: bytes | None = None
    if relation_type in _REMOVAL_NOTES:
        state.notes[_REMOVAL_NOTES[relation_type]] += 1
        if relation_type == "thumbnail" and name.lower().endswith("mf"):
            state.dropped_texts.append(binaries.extract_object_text(name, data, state))
    elif not data:
        return
    elif relation_type == "image":
        if (copy := binaries.edit_image_part(data, state)) is None:
            relations.replace_with_png(name, binaries.build_black_png())
            return
    elif relation_type in _OBJECT_TYPES:
        copy = binaries.edit_embedded_object(name, data, state)
    elif relation_type == "activeXControlBinary":
        copy = binaries.edit_activex_control(data, state)
    elif relation_type in _OPTIONAL_BINARY_TYPES:
        if not verification.has_terms_in_bytes(data, state):
            return
        state.notes["fonts removed" if relation_type == "font" else "encoded data removed"] += 1
    elif relation_type is None:
        state.notes["stray parts removed"] += 1
        state.dropped_texts.append(binaries.extract_object_text(name, data, state))
    else:
        copy = state.redact_nested(data)
    if copy is None:
        relations.remove_part(name)
    else:
        package.parts[name] = copy
