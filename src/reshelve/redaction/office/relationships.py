"""Relationships between Office Open XML parts, and removal of a part with its references."""

import copy
import posixpath
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from reshelve.content.readers.office_package import Element, get_attribute, get_local_name
from reshelve.redaction.office.package import Package, qualify_name, remove_element

_CONTENT_TYPES_PART = "[content_types].xml"
#: The schema does not allow these elements to be empty.
_NON_EMPTY_CONTAINERS = {
    "oleObjects",
    "controls",
    "customProperties",
    "AlternateContent",
    "Choice",
    "Fallback",
}
_PICTURE_TEMPLATE = (
    '<p:pic xmlns:p="{p}" xmlns:a="{a}" xmlns:r="{r}"><p:nvPicPr><p:cNvPr/><p:cNvPicPr/><p:nvPr/>'
    '</p:nvPicPr><p:blipFill><a:blip r:embed="{id}"/><a:stretch><a:fillRect/></a:stretch>'
    '</p:blipFill><p:spPr><a:xfrm/><a:prstGeom prst="rect"/></p:spPr></p:pic>'
)


class Relation(NamedTuple):
    source: str
    id: str
    #: The last path segment of the relationship type.
    kind: str
    part: str


def _get_rels_path(source: str) -> str:
    directory, base = posixpath.split(source)
    return posixpath.join(directory, "_rels", f"{base}.rels")


class RelationshipGraph:
    def __init__(self, package: Package) -> None:
        self._package = package
        # Part names are case-insensitive. Among duplicates, the extractors use the last one.
        self._names = {name.lower(): name for name in package.parts}
        package.parts = {name: package.parts[name] for name in self._names.values()}
        self.relationships = [
            relation
            for source in ("", *package.parts)
            for relation in self._read_relationships(source)
        ]

    def _find_part(self, name: str) -> str | None:
        """Return the part that matches `name`, ignoring case and percent-encoding, or None."""
        part = self._names.get(name.lower()) or self._names.get(unquote(name).lower())
        return part if part in self._package.parts else None

    def _read_relationships(self, source: str) -> list[Relation]:
        relations, rels_part = [], self._find_part(_get_rels_path(source))
        for entry in (
            self._package.parse_part(rels_part).iter("{*}Relationship") if rels_part else ()
        ):
            target = entry.get("Target", "").replace("\\", "/")
            path = posixpath.normpath(posixpath.join("/", posixpath.dirname(source), target))
            if entry.get("TargetMode") != "External" and (
                part := self._find_part(path.lstrip("/"))
            ):
                relation_type = entry.get("Type", "").rpartition("/")[2]
                relations.append(Relation(source, entry.get("Id"), relation_type, part))
        return relations

    def find_targets(self, relation_type: str, source: str | None = None) -> list[str]:
        """Return the distinct targets of type `relation_type`, optionally only from `source`."""
        targets = (
            relation.part
            for relation in self.relationships
            if relation.kind == relation_type and source in (None, relation.source)
        )
        return list(dict.fromkeys(targets))

    def remove_part(self, part: str) -> None:
        """Remove `part`, every reference to it, and the parts that only it referenced."""
        package = self._package
        if package.parts.pop(part, None) is None:
            return
        package.parts.pop(self._find_part(_get_rels_path(part)) or "", None)
        incoming_relations = [relation for relation in self.relationships if relation.part == part]
        targets = [relation.part for relation in self.relationships if relation.source == part]
        self.relationships = [
            entry for entry in self.relationships if part not in (entry.source, entry.part)
        ]
        self._set_content_type(part, None)
        for relation in incoming_relations:
            if relation.kind == "activeXControlBinary":
                self.remove_part(relation.source)
            else:
                self._remove_relationship(relation)
        for target in targets:
            if not any(relation.part == target for relation in self.relationships):
                self.remove_part(target)

    def replace_with_png(self, part: str, data: bytes) -> None:
        """Replace `part` by the PNG `data`, and update its content type and relationships."""
        package, name = self._package, f"{part}.png"
        del package.parts[part]
        package.parts[name], self._names[name.lower()] = data, name
        self._set_content_type(part, None)
        self._set_content_type(name, "image/png")
        for relation in (relation for relation in self.relationships if relation.part == part):
            with package.edit_part(self._find_part(_get_rels_path(relation.source)) or "") as root:
                for entry in root.iter("{*}Relationship"):
                    if entry.get("Id") == relation.id:
                        entry.set("Target", entry.get("Target") + ".png")
        self.relationships = [
            item._replace(part=name) if item.part == part else item for item in self.relationships
        ]

    def _set_content_type(self, part: str, media_type: str | None) -> None:
        """Set the content type override of `part` to `media_type`, or remove it if that is None."""
        if types_part := self._find_part(_CONTENT_TYPES_PART):
            with self._package.edit_part(types_part) as root:
                for entry in root.findall("{*}Override"):
                    if unquote(entry.get("PartName", "")).lower() == unquote(f"/{part}").lower():
                        remove_element(entry)
                if media_type:
                    attributes = {"PartName": f"/{part}", "ContentType": media_type}
                    etree.SubElement(root, qualify_name(root, "Override"), attributes)

    def _remove_relationship(self, relation: Relation) -> None:
        """Remove `relation`, and the references to its ID in its source part."""
        package, source = self._package, relation.source
        if not (rels_part := self._find_part(_get_rels_path(source))):
            return
        with package.edit_part(rels_part) as root:
            for entry in root.findall("{*}Relationship"):
                if entry.get("Id") == relation.id:
                    remove_element(entry)
        if not source.lower().endswith((".xml", ".vml")):
            return
        with package.edit_part(source) as root:
            reference_xpath = "//@*[. = $id and contains(namespace-uri(), 'relationships')]"
            for reference in root.xpath(reference_xpath, id=relation.id):
                element = reference.getparent()
                if get_local_name(element) == "pageSetup":
                    del element.attrib[reference.attrname]
                elif get_local_name(element) == "oleObj":
                    self._replace_frame_with_preview(
                        element, source, etree.QName(reference.attrname).namespace or ""
                    )
                elif get_local_name(element) == "imgLayer":
                    remove_element(next(element.iterancestors("{*}ext"), element))
                else:
                    _remove_with_empty_parents(element)

    def _replace_frame_with_preview(self, ole_object: Element, slide: str, namespace: str) -> None:
        """Replace the frame of `ole_object` by its preview, since an empty frame is invalid."""
        frame = next(ole_object.iterancestors("{*}graphicFrame"), None)
        if frame is None or frame.getparent() is None:
            return
        picture: Element = frame.find(".//{*}pic")
        if picture is None and (preview_id := self._link_vml_preview(ole_object, slide, namespace)):
            namespaces = (
                etree.QName(frame).namespace,
                etree.QName(frame.find("{*}graphic")).namespace,
            )
            source = _PICTURE_TEMPLATE.format(
                p=namespaces[0], a=namespaces[1], r=namespace, id=preview_id
            )
            picture = etree.fromstring(source)
            picture.find(".//{*}xfrm").extend(map(copy.copy, frame.find("{*}xfrm")))
        if picture is not None:
            picture.find(".//{*}cNvPr").attrib.update(frame.find(".//{*}cNvPr").attrib)
            frame.addprevious(picture)
        remove_element(frame)

    def _link_vml_preview(self, ole_object: Element, slide: str, namespace: str) -> str | None:
        """Link `slide` to the preview that PowerPoint 2007 stores in VML; return the new ID."""
        for drawing in self.find_targets("vmlDrawing", slide):
            for shape in self._package.parse_part(drawing).iter("{*}shape"):
                if ole_object.get("spid") not in (shape.get("id"), get_attribute(shape, "spid")):
                    continue
                expected_key = drawing, get_attribute(shape.find("{*}imagedata"), "relid")
                for relation in (
                    candidate for candidate in self.relationships if candidate[:2] == expected_key
                ):
                    with self._package.edit_part(
                        self._find_part(_get_rels_path(slide)) or ""
                    ) as root:
                        used_ids = {entry.get("Id") for entry in root}
                        new_id = next(
                            f"rId{number}"
                            for number in range(1, 1 << 30)
                            if f"rId{number}" not in used_ids
                        )
                        attributes = {"Type": f"{namespace}/image", "Target": f"/{relation.part}"}
                        etree.SubElement(
                            root, qualify_name(root, "Relationship"), attributes, Id=new_id
                        )
                    self.relationships.append(Relation(slide, new_id, "image", relation.part))
                    return new_id
        return None


def _remove_with_empty_parents(element: Element) -> None:
    parent = element.getparent()
    remove_element(element)
    if parent is not None and not len(parent) and get_local_name(parent) in _NON_EMPTY_CONTAINERS:
        _remove_with_empty_parents(parent)
