"""Classify the values in an XML part as schema-defined structure or as a kind of content.

Any value that is not known to be structure is treated as content.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import cache, lru_cache
from importlib.resources import files


class ValueKind(Enum):
    TEXT = auto()
    #: An identifier that may be referenced, so it must stay valid and unique.
    NAME = auto()
    #: Several identifiers, separated by punctuation.
    NAMES = auto()
    #: The path of a part.
    PATH = auto()
    LINK = auto()
    NUMBER = auto()
    FORMULA = auto()
    ODF_FORMULA = auto()
    NUMBER_FORMAT = auto()
    #: A sheet's header or footer.
    HEADER = auto()
    CSS = auto()


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ODF = (
    r"urn:(?:oasis:names:|org:documentfoundation:|openoffice:)|http://(?:openoffice\.org|sun\.com)/"
)
_STANDARD_URI = re.compile(
    rf"(?:{_ODF}|urn:(?:schemas-microsoft-com:|microsoft\.com/office/)|http://(?:purl\.org"
    r"|schemas\.(?:openxmlformats\.org|microsoft\.com)|purl\.oclc\.org/ooxml|www\.w3\.org"
    r"|docs\.oasis-open\.org|dublincore\.org/schemas)/)[\w/:.#-]*",
    re.ASCII,
)
EXTENSION = re.compile(
    r"(?i)(?:\.(?:xml|vml|rdf|bin|dat|png|jpe?g|gif|tiff?|bmp|svg|[ew]m[fz]|wdp|svm|odttf|fntdata"
    r"|[ot]tf|(?:doc|xls|ppt|vsd|sld)[xmb]?|od[tspg]|pdf|rtf|txt|mht|html?|mp[34]|wav|psmdcp))?"
    r"(?:\.rels)?$"
)
#: These have no namespace in VML.
_HTML_TAGS = _split_words("xml div font span br b i u s sub sup")
_STANDARD_VALUE = re.compile(
    r"true|false|on|off|[01tf]|rId\d+|#?_x0000_[a-z]\d+|\{[0-9A-Fa-f-]{36}\}|_(?:blank|self|top)"
    r"|(?:ooo:)?com\.sun\.star\.[\w.]+|ppaction://[a-z]+(?:\?jump=[a-z]+)?"
)
_BUILT_IN_NAME = re.compile(
    r"_xlnm\.[A-Za-z_]+|(?:Table|Pivot|Slicer|TimeSlicer)Style(?:Light|Medium|Dark|Other)\d+"
)
_BUILT_IN_LAYERS = _split_words("layout background backgroundobjects controls measurelines")
#: Applications add their own properties to OpenDocument styles.
_STYLE_SETTING = re.compile(r"[a-z-]+-properties@(?!.*(?:name|family|marker|-text$|href|char$))")
#: No enumeration or measurement contains an email address, two proper names or non-ASCII text.
_CONTENT_PATTERN = re.compile(r"[A-Z][a-z]+,? [A-Z][a-z]+$|\w@[A-Za-z]{2}|[^\0-\x7f]")
_USER_DEFINED_IDS = ("userId", "styleId")
_FONT = re.compile(r"(?i).*font.*|^(?:typeface|ascii|hAnsi|eastAsia|cs|face|altName)$")
_FONT_WORDS = _split_words(
    """+mj +mn lt ea cs albany andale antiqua aptos arial batang black book bookman calibri cambria
    candara century cjk code comic condensed consolas console constantia corbel courier dejavu
    devanagari display dotum franklin garamond georgia gill gothic gulim helvetica impact jp
    liberation light linotype lohit lucida malgun mangal math medium meiryo microsoft mincho
    mingliu mono ms mt narrow neue new noto old open opensymbol palatino pmingliu roboto roman sans
    sc schoolbook segoe semibold serif simhei simsun style symbol tahoma tc times trebuchet ui
    unicode verdana webdings wingdings yahei yu 2 3"""
)
_ATTRIBUTES = {
    ValueKind.TEXT: """alt altText altTextSummary author comment descr description display
        displayText
        error errorTitle initials prompt promptTitle string title tooltip totalsRowLabel userName
        alias@val default@val helpText@val listEntry@val lvlText@val statusText@val tblCaption@val
        tblDescription@val docVar@val cmAuthor@name author@name refreshedBy instr current-value
        label string-value string-value-if-false string-value-if-true num-prefix num-suffix""",
    ValueKind.NAMES: "xpath prefixMappings class-names nav-order",
    ValueKind.PATH: "PartName full-path about resource",
    ValueKind.LINK: "href althref src url invalidUrl action",
    ValueKind.NUMBER: "n@v minValue maxValue startNum endNum filterVal",
    ValueKind.FORMULA: """location refersTo formula fmlaGroup fmlaLink fmlaRange fmlaTxbx textlink
        macro
        linkedCell listFillRange cellRange cfvo@val""",
    ValueKind.NUMBER_FORMAT: "formatCode",
    ValueKind.CSS: "style",
}
_TEXT_ELEMENTS = {
    ValueKind.FORMULA: """f nf formula formula1 formula2 oldFormula definedName
        calculatedColumnFormula
        totalsRowFormula sqref FmlaGroup FmlaLink FmlaMacro FmlaPict FmlaRange FmlaTxbx""",
    ValueKind.NUMBER_FORMAT: "formatCode",
    ValueKind.HEADER: "oddHeader oddFooter evenHeader evenFooter firstHeader firstFooter",
    ValueKind.NAME: "config-item",
}
_ATTRIBUTE_KINDS = {
    key: value_kind for value_kind, keys in _ATTRIBUTES.items() for key in keys.split()
}
_TEXT_KINDS = {
    key: value_kind for value_kind, keys in _TEXT_ELEMENTS.items() for key in keys.split()
}
_ODF_FORMULA = re.compile(
    r"formula|condition|expression|.*(?:-address|-addresses|-range|-ranges)|.*condition@value"
)
_STRUCTURAL_TEXT = _split_words(
    """align posOffset pctHeight pctWidth pctPosHOffset pctPosVOffset col colOff row rowOff x y
    tableStyleId attrName LockedField LinkType AppVersion Characters CharactersWithSpaces
    DocSecurity HiddenSlides HyperlinksChanged Lines LinksUpToDate MMClips Notes Pages Paragraphs
    ScaleCrop SharedDoc Slides TotalTime Words revision editing-cycles editing-duration language
    SourceType LCID Guid trace"""
)
_VML_CONTROLS = "{urn:schemas-microsoft-com:office:excel}"
_SETTING = re.compile(r"true|false|-?\d{1,10}")


@lru_cache(1 << 12)
def is_standard_name(name: str) -> bool:
    """Return whether `name`, a namespace URI or a `{namespace}tag`, is defined by the format."""
    if name.startswith("{"):
        name = name[1:].rpartition("}")[0]
    return name in _HTML_TAGS or bool(_STANDARD_URI.fullmatch(name))


@cache
def _load_structural_attributes(is_odf: bool) -> frozenset[str]:
    text = files(__package__).joinpath(f"structural_{'odf' if is_odf else 'ooxml'}.txt").read_text()
    return _split_words(re.sub("#.*", "", text))


@lru_cache(1 << 14)
def _classify_by_name(tag: str, key: str) -> tuple[ValueKind | None, str]:
    """Classify the attribute `key` of `tag` by name alone.

    Return its kind and `element@attribute`. The latter is empty for a foreign namespace.
    """
    if not is_standard_name(key if key.startswith("{") else tag):
        return ValueKind.NAME, ""
    name = key.rpartition("}")[2]
    keys = f"{tag.rpartition('}')[2]}@{name}", name
    is_odf = bool(re.search(f"{_ODF}|MathML", tag))
    if not _load_structural_attributes(is_odf).isdisjoint(keys):
        return None, keys[0]
    if is_odf and any(map(_ODF_FORMULA.fullmatch, keys)):
        return ValueKind.ODF_FORMULA, keys[0]
    value_kind = _ATTRIBUTE_KINDS.get(keys[0]) or _ATTRIBUTE_KINDS.get(name, ValueKind.NAME)
    if is_odf and value_kind is ValueKind.LINK:
        return ValueKind.PATH, keys[0]
    return ValueKind.NAME if value_kind is ValueKind.CSS and "vml" not in tag else value_kind, keys[
        0
    ]


def classify_attribute(
    tag: str, key: str, value: str, attributes: Mapping[str, str]
) -> ValueKind | None:
    """Return the kind of `value` in the attribute `key` of `tag`, or None if it is structural."""
    value_kind, attribute_path = _classify_by_name(tag, key)
    if value_kind is None:
        is_structural = (
            value.isdigit() or not _CONTENT_PATTERN.search(value) or "Microsoft" in value
        )
        return None if is_structural else ValueKind.NAME
    if value_kind is ValueKind.TEXT:
        return value_kind
    if attribute_path == "Relationship@Target":
        is_external = attributes.get("TargetMode") == "External" or re.match(r"#|\w+:", value)
        return ValueKind.LINK if is_external else ValueKind.PATH
    if _is_standard_value(tag, attribute_path, value):
        return None
    if value_kind is ValueKind.PATH and attribute_path.endswith(("href", "src", "url", "action")):
        return ValueKind.LINK if re.match(r"[#/]|\.\./|[\w.+-]+:", value) else value_kind
    return value_kind


def _is_standard_value(tag: str, attribute_path: str, value: str) -> bool:
    """Return whether `value` is application-generated, in an attribute that allows any value."""
    element, _, name = attribute_path.partition("@")
    if _BUILT_IN_NAME.fullmatch(value) or (_STANDARD_URI.fullmatch(value) and name != "href"):
        return True
    if attribute_path == "Default@Extension":
        return bool(EXTENSION.fullmatch(f".{value}"))
    if "layer" in (element, name):
        return value in _BUILT_IN_LAYERS
    is_font = _FONT.match(element) or _FONT.match(name) or (element == "name" and "sheet" in tag)
    if is_font and is_common_font(value):
        return True
    is_id = name in ("id", "ID", "spid") or (name.endswith("Id") and name not in _USER_DEFINED_IDS)
    if is_id and re.fullmatch(r"-?\d{1,10}", value):
        return True
    if _STYLE_SETTING.match(attribute_path) and re.fullmatch(r"[-a-z0-9#%. ]*", value):
        return True
    return name not in ("name", "v") and bool(_STANDARD_VALUE.fullmatch(value))


def classify_text(
    tag: str, text: str, parent: str, parent_attributes: Mapping[str, str]
) -> ValueKind | None:
    """Return the kind of the `text` of the element `tag`, or None if it is structural."""
    if not is_standard_name(tag):
        return ValueKind.TEXT
    name, parent_name = tag.rpartition("}")[2], parent.rpartition("}")[2]
    if name == "v" and parent_attributes.get("t") == "s":
        return None if text.strip().isdigit() else ValueKind.TEXT
    if name == "config-item" and _SETTING.fullmatch(text):
        return None
    if name in _TEXT_KINDS:
        return _TEXT_KINDS[name]
    if parent_name == "pivotSource":
        return ValueKind.NAMES if name == "name" else None
    is_structure = (
        name in _STRUCTURAL_TEXT
        or (tag.startswith(_VML_CONTROLS) and name not in ("ListItem", "ScriptText"))
        or (name, parent_name) == ("i4", "variant")
    )
    return None if is_structure and not _CONTENT_PATTERN.search(text) else ValueKind.TEXT


def is_common_font(name: str) -> bool:
    """Return whether `name` is a common font: "Times New Roman" is, but "Roman" may be a person."""
    words = re.findall(r"[^\s,;'\"-]+", name.lower())
    is_personal_name = len(words) == 1 and words[0] in (
        "black",
        "franklin",
        "gill",
        "lucida",
        "roman",
    )
    return _FONT_WORDS.issuperset(words) and not is_personal_name
