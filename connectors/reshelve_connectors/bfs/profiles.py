"""The constraints of each target system. The output satisfies them; `check` tests them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from reshelve.connector import NameRule

ProfileName = Literal["alfresco", "pmonks", "3sixty", "sharepoint", "windows"]
#: How an importer handles a problem: it stops the import, drops an item or value, or silently
#: misreads it.
Effect = Literal["stop", "drop", "misread"]

XML_SUFFIX, PROPERTIES_SUFFIX = ".metadata.properties.xml", ".metadata.properties"
#: In order of precedence, for an item with several sidecars.
SIDECAR_SUFFIXES = (XML_SUFFIX, PROPERTIES_SUFFIX + ".properties", PROPERTIES_SUFFIX)
VERSION_SUFFIX = r"\.v[0-9]+(?:\.[0-9]+)?"
#: The limit for a name on disk, so that its sidecar's name fits in 255 bytes.
MAX_FILE_NAME_BYTES = 255 - len(XML_SUFFIX)
MAX_TITLE_LENGTH = 255


class NameRestriction(NamedTuple):
    """Names that match `pattern` are invalid; substituting `replacement` makes them valid."""

    pattern: str
    replacement: str
    problem: str
    directories_only: bool = False


# Bytes that are not UTF-8; see `reshelve.storage.spelling`.
_NOT_UNICODE = NameRestriction(r"\x{fffd}([89A-F][0-9A-F])", "%${1}", "is not UTF-8")
_FORBIDDEN_CHARACTERS = NameRestriction(
    r'["*:<>?/\\|\x00-\x1f\x7f\x{fffe}\x{ffff}]',
    "_",
    'contains one of " * : < > ? / \\ | or a control character',
)
_TRAILING_DOT_OR_SPACE = NameRestriction(r"[. ]+$", "", "ends with a dot or a space")
_BLANK = NameRestriction(r"^\s*$", "_", "is blank")
_COMMON_RESTRICTIONS = (_NOT_UNICODE, _FORBIDDEN_CHARACTERS, _TRAILING_DOT_OR_SPACE, _BLANK)

_HIDDEN = NameRestriction(r"^\.", "_", "starts with a dot, so it is skipped")
_ENDS_WITH_VERSION_SUFFIX = NameRestriction(
    r"(?i)\.(v[0-9]+(?:\.[0-9]+)?)$", "_${1}", "ends with a version suffix"
)
_ENDS_WITH_XML_SUFFIX = NameRestriction(
    r"(?i)(\.metadata)\.(properties\.xml)$", "${1}_${2}", "ends with a sidecar suffix"
)
_ENDS_WITH_PROPERTIES_SUFFIX = _ENDS_WITH_XML_SUFFIX._replace(
    pattern=r"(?i)(\.metadata)\.(properties(?:\.properties)?)$"
)


@dataclass(frozen=True)
class Profile:
    #: The name used in messages.
    display_name: str
    #: The restrictions on names in the target, and the additional ones on names on disk.
    title_restrictions: Sequence[NameRestriction] = _COMMON_RESTRICTIONS
    file_name_restrictions: Sequence[NameRestriction] = (
        _ENDS_WITH_VERSION_SUFFIX,
        _ENDS_WITH_XML_SUFFIX,
    )
    max_path_length: int | None = None
    #: The target is the output tree itself, so the path limit applies to sidecars too.
    stores_sidecars: bool = False
    max_directory_items: int = 2_000

    #: The target parses sidecars with Java's XML reader, and treats keys as model properties.
    is_alfresco: bool = False
    special_keys: Sequence[str] = ("type", "aspects", "separator")
    #: How the `separator` entry is interpreted. With None, lists are split at commas.
    separator: Literal["text", "regex"] | None = "text"
    #: The default types of a document and of a directory.
    default_types: tuple[str, str] = ("cm:content", "cm:folder")
    #: The regex for valid version labels.
    version_label_pattern: str = r"[0-9]+(?:\.[0-9]+)?"
    #: The latest version needs no content file, and a directory may have versions.
    accepts_metadata_only: bool = True
    unreadable_sidecar: Effect = "drop"
    keeps_unknown_keys: bool = True
    #: The values accepted as a date besides ISO 8601, and as a number besides digits.
    extra_date_literals: Sequence[str] = ()
    extra_number_literals: Sequence[str] = ()

    def build_title_rule(self) -> NameRule:
        return NameRule(
            [restriction[:2] for restriction in self.title_restrictions],
            2 * MAX_TITLE_LENGTH,
            "utf-16-le",
        )

    def build_file_name_rule(self, sidecar_suffix: str) -> NameRule:
        extra_restrictions = [_ENDS_WITH_PROPERTIES_SUFFIX] if sidecar_suffix != XML_SUFFIX else []
        return NameRule(
            [
                restriction[:2]
                for restriction in (*self.file_name_restrictions, *extra_restrictions)
            ],
            MAX_FILE_NAME_BYTES,
            "utf-8",
        )


_ALFRESCO = Profile(
    "Alfresco's importer",
    file_name_restrictions=(_HIDDEN, _ENDS_WITH_VERSION_SUFFIX, _ENDS_WITH_XML_SUFFIX),
    is_alfresco=True,
    special_keys=("type", "aspects"),
    separator=None,
    version_label_pattern=r"0*[0-9]{1,9}",
    accepts_metadata_only=False,
    unreadable_sidecar="stop",
    keeps_unknown_keys=False,
    extra_date_literals=("",),
    extra_number_literals=("",),
)

PROFILES: dict[ProfileName, Profile] = {
    "alfresco": _ALFRESCO,
    "pmonks": Profile(
        "the pmonks importer",
        file_name_restrictions=_ALFRESCO.file_name_restrictions,
        is_alfresco=True,
        special_keys=(
            "type",
            "aspects",
            "separator",
            "namespace",
            "parentAssociation",
            "versionComment",
        ),
        separator="regex",
        extra_date_literals=("NOW",),
    ),
    "3sixty": Profile(
        "3Sixty",
        special_keys=("type", "aspects", "separator", "folderpath"),
        default_types=("document", "folder"),
    ),
    "sharepoint": Profile(
        "SharePoint",
        title_restrictions=(
            _NOT_UNICODE,
            _FORBIDDEN_CHARACTERS,
            _TRAILING_DOT_OR_SPACE._replace(directories_only=True),
            NameRestriction(r"^ +| +$", "", "starts or ends with a space"),
            NameRestriction(r"^~\$", "_$$", "starts with ~$"),
            NameRestriction(r"(?i)_(vti)_", "_${1}-", "contains _vti_"),
            NameRestriction(
                r"(?i)^(\.lock|desktop\.ini|CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9])$",
                "_${1}",
                "is reserved",
            ),
            _BLANK,
        ),
        max_path_length=400,
        max_directory_items=5_000,
    ),
    "windows": Profile(
        "Windows",
        title_restrictions=(
            *_COMMON_RESTRICTIONS,
            NameRestriction(
                r"(?i)^((?:CON|PRN|AUX|NUL|COM[1-9]|LPT[1-9]) *(?:\.|$))",
                "_${1}",
                "is a reserved device name",
            ),
        ),
        max_path_length=259,
        stores_sidecars=True,
        max_directory_items=100_000,
    ),
}
