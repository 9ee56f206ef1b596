"""Reader for all text-bearing parts of Word, Excel and PowerPoint files in Office Open XML."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property
from urllib.parse import unquote

from reshelve.content import ExtractionError
from reshelve.content.charset_detection import iter_decoded_chunks
from reshelve.content.dates import parse_iso_date
from reshelve.content.readers import (
    DAMAGED_REASON,
    ExtractionState,
    UnsupportedVariantError,
    markup,
    metafiles,
)
from reshelve.content.readers.docx_lists import ListNumbering
from reshelve.content.readers.office_package import (
    EntityDeclarationError,
    Package,
    get_attribute,
    get_local_name,
    parse_integer,
)
from reshelve.content.readers.paragraphs import has_only_prompts, read_paragraphs
from reshelve.content.readers.tag_stripper import strip_tags
from reshelve.content.readers.xlsx import Workbook

#: A part's type is the last path segment of the type of the relationship that targets it.
NON_TEXT_TYPES = {
    *("theme", "themeOverride", "styles", "stylesWithEffects", "webSettings", "font"),
    *("fontTable", "numbering", "tableStyles", "viewProps", "presProps", "calcChain"),
    *("printerSettings", "chartStyle", "chartColorStyle", "diagramLayout", "diagramColors"),
    *("diagramQuickStyle", "diagramDrawing", "customXmlProps", "origin", "signature", "ctrlProp"),
    *("commentsExtended", "commentsIds", "commentsExtensible", "xmlMaps", "volatileDependencies"),
}
IMAGE_TYPES = {"image", "hdphoto"}
TEMPLATE_TYPES = {"slideLayout", "slideMaster", "notesMaster", "handoutMaster"}
SHEET_TYPES = {"worksheet", "chartsheet", "dialogsheet", "xlMacrosheet", "xlIntlMacrosheet"}
#: These parts store data in attributes, or in arbitrary elements.
DATA_TYPES = {
    "pivotCacheDefinition",
    "pivotCacheRecords",
    "connections",
    "people",
    "revisionHeaders",
}
METADATA_TYPES = {
    "customXml",
    "revisionLog",
    "externalLink",
    "custom-properties",
    "customProperties",
}
PROPERTY_TAGS = {
    "title",
    "subject",
    "creator",
    "keywords",
    "description",
    "lastModifiedBy",
    "category",
}
_NON_TEXT_PART = re.compile(r"(^|/)(theme|_rels|_xmlsignatures)/|^\[|^docProps/|[sS]tyles\.xml$")
_VML_TEXT = re.compile(r'(<v:textbox\b[^<>]*(?<!/)>.*?</v:textbox>)|\sstring="([^"]*)"', re.DOTALL)


def read_ooxml(state: ExtractionState) -> None:
    _DocumentReader(state).read_document()


class _DocumentReader:
    def __init__(self, state: ExtractionState) -> None:
        self.state, self.package = state, Package(state)
        self.part_names = {name.lower(): name for name in self.package.parts}
        self.visited_parts: set[str] = set()
        self.relations: dict[str, dict[str, tuple[str, str]]] = {}
        self.templates: dict[str, str] = {}
        self.workbook = Workbook(self.package, uses_1904_epoch=False)
        self.has_members = False
        self.main_part = next(iter(self.find_related_parts("", "officeDocument")), "")

    def read_document(self) -> None:
        if not self.main_part.endswith(".xml"):
            raise (
                ExtractionError("failed", DAMAGED_REASON)
                if self.state.errors
                else UnsupportedVariantError
            )
        self.visit_part("officeDocument", self.main_part)
        self.visit_related("")
        for name in self.package.parts:
            # No relationship targets these parts, but they may still contain text.
            if name not in self.visited_parts and not _NON_TEXT_PART.search(name):
                self.visit_part("image" if "/media/" in name else "", name)
        self.workbook.write_unused_strings()
        if self.has_members:
            self.state.extract_members()

    def get_relations(self, source: str) -> dict[str, tuple[str, str]]:
        """Map the relationship IDs of `source` to (type, part); write external targets as
        labels.
        """
        if source in self.relations:
            return self.relations[source]
        relations = self.relations[source] = {}
        directory, _, base_name = source.rpartition("/")
        name = self.part_names.get(posixpath.join(directory, "_rels", f"{base_name}.rels").lower())
        for relation in (
            self.package.parse_part(name).iterchildren("{*}Relationship") if name else ()
        ):
            part_type, target = (
                relation.get("Type", "").rpartition("/")[2],
                relation.get("Target", ""),
            )
            if relation.get("TargetMode") == "External":
                self.state.write_label(unquote(target))
                continue
            path = posixpath.normpath(posixpath.join("/", directory, target.replace("\\", "/")))
            path = path.lstrip("/").lower()
            if part := self.part_names.get(path) or self.part_names.get(unquote(path)):
                relations[relation.get("Id")] = part_type, part
            elif part_type in {
                "slide",
                "sharedStrings",
                "header",
                "footer",
                "footnotes",
                *SHEET_TYPES,
            }:
                self.state.record_error("failed", DAMAGED_REASON)
        return relations

    def find_related_parts(self, source: str, part_type: str) -> list[str]:
        return [
            part
            for related_type, part in self.get_relations(source).values()
            if related_type == part_type
        ]

    @cached_property
    def numbering(self) -> ListNumbering | None:
        styles = next(iter(self.find_related_parts(self.main_part, "styles")), None)
        numbering = self.find_related_parts(self.main_part, "numbering")
        return ListNumbering(self.package, numbering[0], styles) if numbering else None

    def visit_related(self, source: str) -> None:
        for part_type, part in self.get_relations(source).values():
            # Skip links between slides, since each slide is visited in presentation order.
            if part_type != "slide" or source == self.main_part:
                self.visit_part(part_type, part)

    def visit_part(self, part_type: str, name: str) -> None:
        if name in self.visited_parts:
            return
        self.visited_parts.add(name)
        with self.state.capture_errors():
            try:
                self.read_part(part_type, name)
            except SyntaxError, EntityDeclarationError:
                self.state.record_error("failed", DAMAGED_REASON)
                with self.package.open_part(name) as file:
                    markup.read_markup(self.state, file, attributes=False)
        with self.state.capture_errors():
            self.visit_related(name)

    def read_part(self, part_type: str, name: str) -> None:
        state, package = self.state, self.package
        if part_type in NON_TEXT_TYPES or not package.parts[name].size:
            return
        if part_type == "settings" and b"docVar" not in package.read_part_bytes(name):
            return
        if part_type in IMAGE_TYPES:
            package.read_image(name)
        elif part_type == "thumbnail":
            self.read_thumbnail(name)
        elif part_type == "aFChunk":
            state.extract_embedded(posixpath.basename(name), package.read_part_bytes(name))
        elif not name.lower().endswith((".xml", ".vml", ".psmdcp")):
            self.read_binary(part_type, name)
        elif part_type == "core-properties":
            self.read_properties(name)
        elif part_type in ("extended-properties", "extendedProperties"):
            root = package.parse_part(name)
            pages = parse_integer(root.findtext("{*}Pages") or "")
            state.result.pages = state.result.pages or pages or None
            state.write_metadata(
                "\n".join(element.text or "" for element in root.iter("{*}Company", "{*}Manager"))
            )
        elif part_type in SHEET_TYPES:
            self.workbook.read_sheet(name)
        elif part_type in DATA_TYPES:
            with package.open_part(name) as file:
                markup.read_markup(state, file, attributes=True)
        elif part_type == "vmlDrawing":
            # Office writes VML with embedded HTML, which is not well-formed XML.
            for text_box, word_art in _VML_TEXT.findall(self.decode_part(name)):
                state.write_line(strip_tags(text_box or word_art).strip())
        elif part_type in METADATA_TYPES:
            state.write_metadata(strip_tags(self.decode_part(name)).strip())
        elif part_type == "comments" and self.workbook.has_sheets:
            self.workbook.read_comments(name)
        elif part_type in TEMPLATE_TYPES:
            state.write_text(self.get_template_text(name))
        elif name == self.main_part and self.find_related_parts(name, "slideMaster"):
            self.read_presentation()
        elif name == self.main_part and any(
            self.find_related_parts(name, sheet) for sheet in SHEET_TYPES
        ):
            self.read_workbook()
        else:
            read_paragraphs(
                package,
                name,
                state.write_hyphenated_text,
                self.numbering.format_next_number if self.numbering else None,
            )

    def read_binary(self, part_type: str, name: str) -> None:
        if part_type in ("audio", "video", "media"):
            self.state.write_label(posixpath.basename(name))
        elif part_type == "powerPivotData":
            self.state.record_error("unsupported", "the Power Pivot data model is not supported")
        else:
            self.has_members = True

    def decode_part(self, name: str) -> str:
        with self.package.open_part(name) as file:
            return "".join(iter_decoded_chunks(file))

    def read_thumbnail(self, name: str) -> None:
        """Read the first page's text from a metafile thumbnail; never flag it as an unread
        image.
        """
        if name.lower().endswith(("emf", "wmf")):
            had_unread_images = self.state.has_unread_images
            metafiles.write_metafile_text(self.state, self.package.read_part_bytes(name))
            self.state.has_unread_images = had_unread_images

    def read_properties(self, name: str) -> None:
        properties = defaultdict(
            str,
            {
                get_local_name(element): element.text or ""
                for element in self.package.parse_part(name).iter("{*}*")
            },
        )
        result = self.state.result
        result.title, result.author = properties["title"] or None, properties["creator"] or None
        result.created, result.modified = (
            parse_iso_date(properties["created"]),
            parse_iso_date(properties["modified"]),
        )
        self.state.write_metadata(
            "\n".join(value for key, value in properties.items() if key in PROPERTY_TAGS and value)
        )

    def get_template_text(self, name: str) -> str:
        if name not in self.templates:
            texts: list[str] = []
            if not has_only_prompts(self.package.read_part_bytes(name)):
                read_paragraphs(self.package, name, texts.append, is_template=True)
            self.templates[name] = "".join(texts)
        return self.templates[name]

    def read_presentation(self) -> None:
        relations = self.get_relations(self.main_part)
        slide_ids = [
            value
            for slide in self.package.parse_part(self.main_part).iter("{*}sldId")
            for key, value in slide.items()
            if key.endswith("}id")
        ]
        self.state.result.pages = len(slide_ids)
        used_templates: set[str] = set()
        for part_type, slide in (relations[key] for key in slide_ids if key in relations):
            self.visit_part(part_type, slide)
            with self.state.capture_errors():
                # Repeat the text of a layout or master for each slide that uses it.
                for layout in self.find_related_parts(slide, "slideLayout"):
                    for name in (layout, *self.find_related_parts(layout, "slideMaster")):
                        self.state.write_text(
                            self.get_template_text(name) if name in used_templates else ""
                        )
                        used_templates.add(name)

    def read_workbook(self) -> None:
        root, relations = (
            self.package.parse_part(self.main_part),
            self.get_relations(self.main_part),
        )
        uses_1904_epoch = get_attribute(root.find("{*}workbookPr"), "date1904") in ("1", "true")
        self.workbook = Workbook(self.package, uses_1904_epoch)
        readers = {"styles": self.workbook.read_styles, "sharedStrings": self.workbook.read_strings}
        for part_type, name in relations.values():
            if part_type in readers:
                self.visited_parts.add(name)
                with self.state.capture_errors():
                    readers[part_type](name)
        for sheet in root.iter("{*}sheet"):
            self.state.write_metadata(sheet.get("name"))
            if relation := relations.get(get_attribute(sheet, "id")):
                self.visit_part(*relation)
        constants = (name.text or "" for name in root.iter("{*}definedName"))
        self.state.write_label("\n".join(text for text in constants if text.startswith('"')))
