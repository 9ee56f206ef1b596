"""Split a formula, number format or path into syntax and user-defined segments."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from reshelve.redaction.office.schema_names import EXTENSION, ValueKind, is_common_font


class Segment(NamedTuple):
    start: int
    end: int
    #: The unescaped text.
    text: str
    kind: ValueKind
    #: Escapes a replacement text for this position.
    escape: Callable[[str], str] = str


_CELL = r"\$?[A-Z]{1,3}\$?\d+|\$?[A-Z]{1,3}:\$?[A-Z]{1,3}|\$?\d+:\$?\d+"
_QUOTED = r"""  "(?P<text>(?:[^"]|"")*)" | '(?P<quoted>(?:[^']|'')*)'
    | \#(?:N/A|DIV/0!|NAME\?|(?:REF|VALUE|NUM|NULL|SPILL|CALC)!)"""
_NUMBER = r"(?P<number>\d+(?:\.\d+)?(?:E[+-]?\d+)?)(?![\w!])"
_FORMULA = re.compile(
    rf"""{_QUOTED} | \[(?:\d+|\#(?:All|Data|Headers|Totals|This\ Row))\]
    | \[@?(?P<column>(?:[^\[\]']|'.)+)\]
    | (?:{_CELL}|TRUE|FALSE|_xlnm\.\w+)(?![\w.!\[(]) | (?:_xl[a-z]+\.)*[A-Z][A-Z0-9.]*\(
    | {_NUMBER} | (?P<name>[\w\\][\w.\\?]*)""",
    re.VERBOSE,
)
_ODF_FORMULA = re.compile(
    rf"""^(?:of|ooo[wc]?|msoxl): | {_QUOTED} | (?<=\.)(?:{_CELL}|\$?[A-Z]{{1,3}}|\$?\d+)(?![\w.])
    | (?:[A-Z][A-Z0-9._]*|[a-z][a-z-]*)\( | \b(?:and|TRUE|FALSE)\b(?!\.)
    | {_NUMBER}(?!\.) | (?P<name>\w+)""",
    re.VERBOSE,
)
_NUMBER_FORMAT = re.compile(
    r'"(?P<text>[^"]*)"|(?P<escaped>(?:\\.)+)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].'
    r"|(?i:\[(?:black|blue|cyan|green|magenta|red|white|yellow|(?:color|dbnum) ?\d+)\]"
    r"|general|standard|am/pm|a/p|[ymdhsebg]+(?![^\W\d]))|(?P<bare>[^\W\d_]+|[1-9]\d{3,})"
    r"|\[[<>=]+(?P<limit>-?[\d.]+)\]"
)
_HEADER = re.compile(
    r'&"(?P<font>[^",]*)[^"]*"|&K[0-9A-Fa-f+-]{6}|&\d+|(?P<text>(?:[^&]|&&)+)|&.', re.DOTALL
)
_DECLARATION = re.compile(r"\s*[a-z-]+\s*:[-a-z0-9.%#_,()\[\] ]*;?")
#: Images and embedded files are excluded, since their names are extracted as text.
_STANDARD_PART_NAME = re.compile(
    r"(?i)(?:\[Content_Types\]|_rels|docProps|word|xl|ppt|app|core|custom(?:Xml)?|item(?:Props)?"
    r"|document|glossary|styles?(?:WithEffects)?|(?:web)?settings|fonts?(?:Table)?|numbering"
    r"|header|footer|(?:foot|end)notes|comments?(?:Extended|Extensible|Ids|Authors)?|people"
    r"|theme(?:Override)?|media|embeddings|workbook|(?:work|chart)?sheets?|sharedStrings|calcChain"
    r"|tables?(?:Styles)?|(?:vml)?drawings?|charts?|colors|diagrams|data|layout|quickStyle"
    r"|pivot(?:Tables?|Cache(?:Definition|Records)?)|externalLinks?|connections|metadata"
    r"|presentation|(?:pres|view)Props|(?:slide|notes|handout)(?:Layout|Master|Slide)?s?|tags?"
    r"|vbaProject|vbaData|activeX|ctrlProps?|mimetype|META-INF|manifest|content|meta|Pictures"
    r"|Configurations|accelerator|current|Basic|Standard|script-l[bc]|ObjectReplacements)\d{0,4}"
)
#: Impress looks up the styles of a master page by these suffixes.
_STYLE_SUFFIX = re.compile(r"(?:-(?:title|subtitle|outline\d|notes|background(?:objects)?))?$")


def iter_segments(kind: ValueKind, value: str) -> Iterator[Segment]:
    """Yield the TEXT, NAME, LINK, NUMBER and CSS segments of `value`. The rest is syntax."""
    if kind is ValueKind.LINK and value.startswith("#"):
        return _split_anchor(value)
    if kind in _SPLITTERS:
        return _SPLITTERS[kind](value)
    end = _find_suffix_start(_STYLE_SUFFIX, value) if kind is ValueKind.NAME else len(value)
    return iter([Segment(0, end, value[:end], kind)])


def _find_suffix_start(suffix: re.Pattern[str], text: str) -> int:
    match = suffix.search(text, max(len(text) - 20, 0))
    return match.start() if match else len(text)


def _build_quoted_segment(match: re.Match[str], group: str, quote: str, kind: ValueKind) -> Segment:
    """Return the segment for `group` of `match`, in which `quote` is escaped by doubling."""
    text = match[group].replace(quote * 2, quote)
    return Segment(
        *match.span(group), text, kind, lambda new_text: new_text.replace(quote, quote * 2)
    )


def _split_formula(
    value: str, pattern: re.Pattern[str] = _FORMULA, offset: int = 0
) -> Iterator[Segment]:
    for match in pattern.finditer(value, offset):
        match match.lastgroup:
            case "text":
                yield _build_quoted_segment(match, "text", '"', ValueKind.TEXT)
            case "quoted" if "/" in match["quoted"]:
                yield _build_quoted_segment(match, "quoted", "'", ValueKind.LINK)
            case "quoted":
                # As in '[1]First sheet:Last sheet'.
                names = re.compile(r"\[\d+\]|([^\[\]:]+)").finditer(value, *match.span("quoted"))
                for name in (name for name in names if name[1]):
                    text = name[1].replace("''", "'")
                    yield Segment(
                        *name.span(),
                        text,
                        ValueKind.NAME,
                        lambda new_text: new_text.replace("'", "''"),
                    )
            case "column":
                text = re.sub("'(.)", r"\1", match["column"])
                yield Segment(*match.span("column"), text, ValueKind.NAME, _escape_column_name)
            case "number":
                # A placeholder number would give a plausible but wrong result, so write a string.
                yield Segment(*match.span(), match[0], ValueKind.TEXT, '"{}"'.format)
            case "name":
                yield Segment(*match.span(), match[0], ValueKind.NAME)


def _escape_column_name(name: str) -> str:
    return re.sub(r"[\[\]#'@]", r"'\g<0>", name)


def _split_anchor(value: str) -> Iterator[Segment]:
    if "!" in value:
        return _split_formula(value, offset=1)
    suffix = re.search(r"\|[a-z]+$|\.\$?[A-Z]{1,3}\$?\d+(?::[.$A-Z\d]+)?$|$", value)
    end = suffix.start() if suffix else len(value)
    quote_length = int(value.startswith("#'") and value[end - 1] == "'")
    return iter(
        [
            Segment(
                1 + quote_length,
                end - quote_length,
                value[1 + quote_length : end - quote_length],
                ValueKind.NAME,
            )
        ]
    )


def _split_number_format(value: str) -> Iterator[Segment]:
    for match in _NUMBER_FORMAT.finditer(value):
        if match.lastgroup in ("text", "currency"):
            yield Segment(*match.span(match.lastgroup), match[match.lastgroup], ValueKind.TEXT)
        elif match["limit"]:
            yield Segment(*match.span("limit"), match["limit"], ValueKind.NUMBER)
        elif match.lastgroup:
            text = match[0][1::2] if match["escaped"] else match[0]
            yield Segment(
                *match.span(),
                text,
                ValueKind.TEXT,
                lambda new_text: re.sub("(.)", r"\\\1", new_text),
            )


def _split_header(value: str) -> Iterator[Segment]:
    for match in _HEADER.finditer(value):
        if match["text"]:
            yield _build_quoted_segment(match, "text", "&", ValueKind.TEXT)
        elif match["font"] and not is_common_font(match["font"]):
            yield Segment(*match.span("font"), match["font"], ValueKind.NAME)


def _split_css(value: str) -> Iterator[Segment]:
    for match in re.finditer("[^;]+;?", value):
        name, _, setting = match[0].strip().partition(":")
        if not (is_common_font(setting) if "family" in name else _DECLARATION.fullmatch(match[0])):
            yield Segment(*match.span(), match[0], ValueKind.CSS)


def _split_path(value: str) -> Iterator[Segment]:
    for match in re.finditer(r"[^/\\]+", value):
        stem = match[0][: _find_suffix_start(EXTENSION, match[0])]
        if stem and not _STANDARD_PART_NAME.fullmatch(stem):
            yield Segment(match.start(), match.start() + len(stem), stem, ValueKind.NAME)


def _split_names(value: str) -> Iterator[Segment]:
    for match in re.finditer(r"[^\[\]!/:='\"]+", value):
        yield Segment(*match.span(), match[0], ValueKind.NAME)


_SPLITTERS: dict[ValueKind, Callable[[str], Iterator[Segment]]] = {
    ValueKind.FORMULA: _split_formula,
    ValueKind.ODF_FORMULA: lambda value: _split_formula(value, _ODF_FORMULA),
    ValueKind.NUMBER_FORMAT: _split_number_format,
    ValueKind.HEADER: _split_header,
    ValueKind.CSS: _split_css,
    ValueKind.PATH: _split_path,
    ValueKind.NAMES: _split_names,
}
