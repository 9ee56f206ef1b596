"""Rich Text Format, including headers, notes, comments, text boxes, images and objects."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from reshelve.content.charset_detection import FONT_CODE_PAGES, get_code_page_codec
from reshelve.content.readers import DAMAGED_REASON, ExtractionState, metafiles

CHARACTER_WORDS = {
    **dict.fromkeys((b"par", b"line", b"row", b"nestrow", b"sect", b"page", b"column"), "\n"),
    **dict.fromkeys((b"tab", b"cell", b"nestcell"), "\t"),
    **dict.fromkeys((b"emspace", b"enspace", b"qmspace"), " "),
    b"emdash": "—",
    b"endash": "–",
    b"bullet": "•",
    b"lquote": "‘",
    b"rquote": "’",
    b"ldblquote": "“",
    b"rdblquote": "”",
    b"zwj": "\u200d",
    b"zwnj": "\u200c",
}
SYMBOLS = {b"~": "\xa0", b"_": "-", b"\n": "\n", b"\r": "\n", b"\\": "\\", b"{": "{", b"}": "}"}
SYMBOLS[b"-"] = "\xad"
CODE_PAGES = {b"mac": 10000, b"pc": 437, b"pca": 850}
SKIPPED_DESTINATIONS = {
    *(b"colortbl", b"stylesheet", b"listtable", b"listoverridetable", b"nonshppict", b"sn"),
    *(b"pntxta", b"pntxtb", b"filetbl", b"shprslt", b"xe", b"tc", b"printim", b"buptim"),
    *(b"comment", b"listlevel", b"objdata"),
}
#: Their text is buffered separately, so that it does not split the word at the anchor.
STORY_DESTINATIONS = {
    *(side + page for side in (b"header", b"footer") for page in (b"", b"l", b"r", b"f")),
    *(b"footnote", b"annotation", b"shptxt", b"dptxbxtext"),
}
LABEL_DESTINATIONS = {
    *(b"fldinst", b"atnid", b"atnauthor", b"title", b"author", b"subject", b"keywords", b"sv"),
    *(b"doccomm", b"operator", b"company", b"manager", b"category", b"staticval", b"docvar"),
    *(b"ffdeftext", b"ffl", b"revtbl", b"info"),
}
TIME_DESTINATIONS = {b"creatim", b"revtim"}
BUFFERED_DESTINATIONS = (
    STORY_DESTINATIONS | LABEL_DESTINATIONS | TIME_DESTINATIONS | {b"fonttbl", b"pict"}
)
#: Optional destinations that must be entered because they contain the ones above.
PARENT_DESTINATIONS = {
    b"shpinst",
    b"shppict",
    b"do",
    b"userprops",
    b"formfield",
    b"ud",
    b"nesttableprops",
}
TIME_FIELDS = b"yr", b"mo", b"dy", b"hr", b"min"
NUMERIC_WORDS = {*TIME_FIELDS, b"nofpages"}
SHAPE_TEXTS = (b"gtextUNICODE}", b"wzDescription}")
_HANDLED_WORDS = {
    *CHARACTER_WORDS,
    *CODE_PAGES,
    *SKIPPED_DESTINATIONS,
    *BUFFERED_DESTINATIONS,
    *NUMERIC_WORDS,
    b"u",
    b"uc",
    b"f",
    b"bin",
    b"deleted",
}
_HANDLED_WORDS |= {b"fcharset", b"ansicpg", b"deff", b"plain", b"upr"}

# Most of a file is formatting, which the regular expression skips without returning to Python.
_TOKEN = re.compile(
    rb"(?:[\r\n]++|\\(?!(?:%b)(?![a-zA-Z]))[a-zA-Z]++(?:-?\d++)? ?)*+"
    rb"(?:((?:[^\\{}]++|\\'[0-9a-fA-F]{2})++)|(\{(?:\s*\\\*\s*(?=\\([a-zA-Z]+)))?)|(\})"
    rb"|\\([a-zA-Z]+)(-?\d{1,10})? ?|\\(.)|\\?\Z)"
    % b"|".join(
        b"%c(?:%b)" % (first, b"|".join(word[1:] for word in _HANDLED_WORDS if word[0] == first))
        for first in {word[0] for word in _HANDLED_WORDS}
    ),
    re.DOTALL,
)
_BRACE = re.compile(rb"(?:[^\\{}]++|\\(?!bin\d).)*+(?:([{}])|\\bin(\d{1,10}) ?)", re.DOTALL)
_HEX = re.compile(rb"\\'(..)")


def read_rtf(state: ExtractionState) -> None:
    write_rtf_text(state, data := state.read_bytes())
    if b"\\objdata" in data:
        state.extract_members()


def write_rtf_text(state: ExtractionState, data: bytes) -> None:
    _Parser(state, data).parse_document()


def _join_surrogates(fragments: list[str]) -> str:
    """Join `fragments`, combining UTF-16 surrogate pairs into single characters."""
    return "".join(fragments).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class _Parser:
    def __init__(self, state: ExtractionState, data: bytes) -> None:
        self.state, self.data, self.offset = state, data, 0
        self.body: list[str] = []
        self.stories: list[str] = []
        self.deleted: list[str] = []
        self.labels: list[str] = []
        self.binary = b""
        self.numbers: dict[bytes, int] = {}
        self.encodings: dict[int, str] = {}
        self.encoding, self.default_font, self.skip_count = "cp1252", 0, 0
        # This state is scoped to the current group.
        self.destination, self.output, self.font, self.fallback_length, self.is_deleted = (
            b"",
            self.body,
            0,
            1,
            False,
        )
        self.stack: list[tuple[bytes, list[str], int, int, bool]] = []

    def parse_document(self) -> None:
        while self.offset < len(self.data) and (token := _TOKEN.match(self.data, self.offset)):
            self.offset = token.end()
            text, opening, optional_destination, closing, word, number, symbol = token.groups()
            if text:
                self.handle_text(text)
            elif opening:
                self.stack.append(
                    (
                        self.destination,
                        self.output,
                        self.font,
                        self.fallback_length,
                        self.is_deleted,
                    )
                )
                self.skip_count = 0
                if (
                    optional_destination
                    and optional_destination not in BUFFERED_DESTINATIONS
                    and optional_destination not in PARENT_DESTINATIONS
                ):
                    self.skip_group()
            elif closing:
                self.close_group()
            elif word:
                self.handle_control_word(word, int(number) if number else None)
            elif symbol:
                self.append_text(SYMBOLS.get(symbol, ""))
        if self.stack:
            self.state.record_error("failed", DAMAGED_REASON)
        while self.stack:
            self.close_group()
        self.state.write_hyphenated_text(
            _join_surrogates([*self.body, "\n", *self.stories, *self.deleted, "\n"])
        )
        self.state.write_metadata("\n".join(self.labels))
        self.state.result.pages = self.numbers.get(b"nofpages")

    def append_text(self, text: str) -> None:
        (self.deleted if self.is_deleted and not self.destination else self.output).append(text)

    def handle_text(self, text: bytes) -> None:
        if self.destination == b"pict":
            self.output.append(text.decode("latin-1"))
            return
        text = text.translate(None, b"\r\n\0")
        if b"\\" in text:
            text = _HEX.sub(lambda match: bytes([int(match[1], 16)]), text)
        text, self.skip_count = text[self.skip_count :], max(self.skip_count - len(text), 0)
        self.append_text(text.decode(self.encodings.get(self.font, self.encoding), "replace"))

    def handle_control_word(self, word: bytes, number: int | None) -> None:
        value = number or 0
        if word == b"f":
            self.font = value
        elif word in CHARACTER_WORDS:
            self.skip_count = 0
            self.append_text(CHARACTER_WORDS[word])
        elif word == b"u":
            self.append_text(chr(value & 0xFFFF))
            self.skip_count = self.fallback_length
        elif word in (b"plain", b"deleted"):
            self.font = self.default_font if word == b"plain" else self.font
            self.set_deleted(word == b"deleted" and number != 0)
        elif word == b"uc":
            self.fallback_length = max(value, 0)
        elif word in SKIPPED_DESTINATIONS or (word == b"sv" and not self.is_shape_text()):
            self.skip_group()
        elif word in BUFFERED_DESTINATIONS:
            self.destination, self.output = word, []
        elif word == b"fcharset" and (value in FONT_CODE_PAGES or not value):
            self.encodings[self.font] = get_code_page_codec(FONT_CODE_PAGES.get(value, 1252))
        elif word == b"ansicpg" or word in CODE_PAGES:
            self.encoding = get_code_page_codec(CODE_PAGES.get(word, value))
        elif word == b"deff":
            self.font = self.default_font = value
        elif word == b"bin":
            self.binary = self.data[self.offset : self.offset + max(value, 0)]
            self.offset += len(self.binary)
        elif word == b"upr" and self.data[self.offset : self.offset + 1] == b"{":
            # The same text follows in Unicode.
            self.offset += 1
            self.stack.append(
                (self.destination, self.output, self.font, self.fallback_length, self.is_deleted)
            )
            self.skip_group()
        elif word in NUMERIC_WORDS:
            self.numbers[word] = value

    def set_deleted(self, is_deleted: bool) -> None:
        if is_deleted and not self.is_deleted:
            self.deleted.append("\n")
        self.is_deleted = is_deleted

    def is_shape_text(self) -> bool:
        prefix = self.data[max(self.offset - 32, 0) : self.offset]
        value = self.data[self.offset : self.offset + 16].lstrip()
        return any(name in prefix for name in SHAPE_TEXTS) or value.startswith(b"{\\pict")

    def skip_group(self) -> None:
        depth = 1
        while depth and (match := _BRACE.match(self.data, self.offset)):
            self.offset = match.end() + int(match[2] or 0)
            depth += {b"{": 1, b"}": -1}.get(match[1], 0)
        if depth:
            self.offset = len(self.data)
        else:
            self.close_group()

    def close_group(self) -> None:
        if not self.stack:
            return
        destination, output, self.skip_count = self.destination, self.output, 0
        self.destination, self.output, self.font, self.fallback_length, self.is_deleted = (
            self.stack.pop()
        )
        if output is self.output:
            return
        result = self.state.result
        if destination in STORY_DESTINATIONS:
            self.stories += [*output, "\n"]
        elif destination in LABEL_DESTINATIONS:
            self.labels.append(text := _join_surrogates(output).strip())
            if destination in (b"title", b"author"):
                setattr(result, destination.decode(), text or None)
        elif destination in TIME_DESTINATIONS:
            year, month, day, hour, minute = (self.numbers.pop(key, 0) for key in TIME_FIELDS)
            with suppress(ValueError, OverflowError):
                timestamp = datetime(year, month, day, hour, minute, tzinfo=UTC)
                setattr(result, "created" if destination == b"creatim" else "modified", timestamp)
        elif destination == b"pict":
            with self.state.capture_errors():
                digits = "".join("".join(output).split())
                content, self.binary = self.binary, b""
                if content := content or bytes.fromhex(digits[: len(digits) // 2 * 2]):
                    metafiles.read_metafile_or_bitmap(self.state, content)
