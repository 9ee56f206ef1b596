"""The lexer for Java regexes: quoting, comments, escapes and character classes."""

import re
import unicodedata
from string import ascii_letters, digits, hexdigits, octdigits

from reshelve.errors import Refused
from reshelve.java.regex import char_classes, unicode_properties
from reshelve.java.regex.char_classes import Ranges

MAX_DEPTH = 40
#: The limit on the total range count of all classes. `\p{L}` has about 600.
MAX_RANGES = 60_000
_CONTROL_ESCAPES = {"a": 7, "e": 27, "f": 12, "n": 10, "r": 13, "t": 9}
_TOKEN = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.|.", re.DOTALL)


def build_pattern_error(subject: str, text: str, position: int, message: str) -> Refused:
    """Build the `Refused` for `message` at index `position` of `text`, a pattern of `subject`."""
    excerpt = text if len(text) <= 80 else text[:77] + "..."
    excerpt = excerpt.encode(errors="backslashreplace").decode()
    return Refused(f'{subject} "{excerpt}", position {position + 1}: {message}')


def _expand_quotes(text: str) -> tuple[str, list[int]]:
    r"""Expand `\Q..\E` to escapes, as Java does first. Also return the source indices."""
    characters: list[tuple[str, int]] = []
    for token in _TOKEN.finditer(text):
        if token[1] is None:
            characters += [
                (character, token.start() + offset) for offset, character in enumerate(token[0])
            ]
            continue
        for offset, character in enumerate(token[1]):
            if character in digits:
                escaped = character if offset else r"\x3" + character
            else:
                escaped = (
                    character
                    if character in ascii_letters or not character.isascii()
                    else "\\" + character
                )
            characters += [
                (output_character, token.start(1) + offset) for output_character in escaped
            ]
    return "".join(character for character, _ in characters), [
        *(offset for _, offset in characters),
        len(text),
    ]


class Lexer:
    """A cursor over the regex `text`, with the flags in effect at the current offset."""

    def __init__(self, text: str) -> None:
        self.original = text
        self.text, self._source_positions = _expand_quotes(text)
        self.offset = 0
        self.flags: frozenset[str] = frozenset()
        self._range_count = 0

    @property
    def position(self) -> int:
        """The current index in the original text, before quote expansion."""
        return self._source_positions[self.offset]

    def build_error(self, position: int, message: str) -> Refused:
        return build_pattern_error("regex", self.original, position, message)

    def peek_raw(self, character_count: int = 1) -> str:
        """Return the next `character_count` characters, including whitespace that `(?x)` skips."""
        return self.text[self.offset : self.offset + character_count]

    def consume_raw(self) -> str:
        character = self.peek_raw()
        self.offset += len(character)
        return character

    def peek(self) -> str:
        """Skip whitespace and comments under `(?x)`, and return the next character."""
        while "x" in self.flags and self.peek_raw() and self.peek_raw() in " \t\n\v\f\r#":
            if self.consume_raw() == "#":
                terminators = "\0\n" if "d" in self.flags else "\0\n\r\x85\u2028\u2029"
                while self.peek_raw() and self.peek_raw() not in terminators:
                    self.offset += 1
        return self.peek_raw()

    def consume(self, allowed_characters: str | None = None) -> str:
        """Consume and return the next character, or return "" if not in `allowed_characters`."""
        character = self.peek()
        return (
            self.consume_raw()
            if allowed_characters is None or character in allowed_characters
            else ""
        )

    def consume_while(self, allowed_characters: str, max_length: int = 100) -> str:
        consumed_text = ""
        while len(consumed_text) < max_length and (character := self.consume(allowed_characters)):
            consumed_text += character
        return consumed_text

    def track_ranges(self, ranges: Ranges) -> Ranges:
        """Return `ranges` after adding their count to the total. Raise above `MAX_RANGES`."""
        self._range_count += len(ranges)
        if self._range_count > MAX_RANGES:
            raise self.build_error(
                self.position, "too many large character classes; split the regex"
            )
        return ranges

    def get_literal_ranges(self, code_point: int, in_literal_run: bool = False) -> Ranges:
        """Return the ranges that the literal `code_point` matches under the current flags."""
        if "i" in self.flags:
            return char_classes.get_case_variants(code_point, "u" in self.flags, in_literal_run)
        return ((code_point, code_point),)

    def parse_escape(self, start: int) -> int | Ranges:
        """Parse the escape whose backslash is at `start`. Return a code point or a class."""
        letter = self.consume_raw()
        if not letter:
            raise self.build_error(start, r"trailing backslash; write \\ to match one")
        if letter in _CONTROL_ESCAPES:
            return _CONTROL_ESCAPES[letter]
        if letter in "dDhHsSvVwW":
            return self.track_ranges(unicode_properties.get_shorthand_class(letter, self.flags))
        if letter in "pP":
            name = self._read_braced(start) if self.peek_raw() == "{" else self.consume_raw()
            if (ranges := unicode_properties.get_named_class(name, self.flags)) is None:
                hint = r"use one such as \p{Alpha}, \p{Lu} or \p{IsLatin}"
                raise self.build_error(start, f'the class "{name}" is not supported; {hint}')
            return self.track_ranges(ranges if letter == "p" else char_classes.negate(ranges))
        if letter in "0cxuN":
            code_point = self._parse_code_point(letter, start)
            if 0xD800 <= code_point <= 0xDFFF:
                hint = r"write the whole character, as in \x{1F600} or [\x{10000}-\x{10FFFF}]"
                raise self.build_error(start, f"unpaired surrogate; {hint}")
            return code_point
        if letter in ascii_letters + digits:
            raise self.build_error(
                start, rf"\{letter} is not supported here; write \\ to match a backslash"
            )
        return ord(letter)

    def _read_braced(self, start: int) -> str:
        end = self.text.find("}", self.offset)
        if self.peek_raw() != "{" or end < 0:
            raise self.build_error(
                start, "the escape requires a name or number in braces; add { and }"
            )
        content, self.offset = self.text[self.offset + 1 : end], end + 1
        return content

    def _parse_code_point(self, letter: str, start: int) -> int:
        if letter == "0":
            if not (number_text := self.consume_while(octdigits, 2)):
                raise self.build_error(start, r"\0 requires octal digits, as in \011")
            return int(number_text + (self.consume(octdigits) if number_text[0] < "4" else ""), 8)
        if letter == "c":
            if not (control := self.consume()):
                raise self.build_error(start, r"\c requires a letter, as in \cA")
            return ord(control) ^ 64
        if letter == "N":
            try:
                return ord(unicodedata.lookup(self._read_braced(start).strip()))
            except KeyError, TypeError:
                raise self.build_error(start, r"unknown character name; use \x{...}") from None
        if letter == "x" and self.peek_raw() == "{":
            number_text = self._read_braced(start)
            if (
                not re.fullmatch("[0-9a-fA-F]+", number_text)
                or int(number_text, 16) > char_classes.MAX_CODE_POINT
            ):
                raise self.build_error(start, r"invalid code point; use the form \x{1F600}")
            return int(number_text, 16)
        digit_count = 2 if letter == "x" else 4
        if len(number_text := self.consume_while(hexdigits, digit_count)) < digit_count:
            hint = r"write \\ to match a backslash"
            raise self.build_error(
                start, rf"\{letter} requires {digit_count} hexadecimal digits; {hint}"
            )
        code_point = int(number_text, 16)
        if 0xD800 <= code_point < 0xDC00 and re.fullmatch(
            r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", self.peek_raw(6)
        ):
            code_point = (
                0x10000 + ((code_point - 0xD800) << 10) + int(self.peek_raw(6)[2:], 16) - 0xDC00
            )
            self.offset += 6
        return code_point

    def parse_class(self, start: int, depth: int) -> Ranges:
        """Parse the rest of the character class whose `[` is at `start`."""
        if depth > MAX_DEPTH:
            raise self.build_error(start, f"nesting depth exceeds {MAX_DEPTH}; simplify the regex")
        is_negated = self.peek_raw() == "^" and self.consume_raw()
        operands: list[list[Ranges]] = [[]]
        while True:
            character, position = self.peek(), self.position
            if not character:
                raise self.build_error(start, r"unclosed [; add ], or write \[ to match it")
            self.offset += 1
            if character == "]" and operands[-1]:
                break
            if character == "[":
                operands[-1].append(self.parse_class(position, depth + 1))
            elif character == "&" and self.consume("&"):
                if not operands[-1] or self.peek() in ("]", "&"):
                    raise self.build_error(
                        position, r"&& requires a class on each side; write \& for &"
                    )
                operands.append([])
            elif character == "&" and (len(operands) > 1 or "x" in self.flags):
                raise self.build_error(
                    position, r"Java parses a single & inconsistently here; write \&"
                )
            else:
                operands[-1].append(self._parse_class_member(character, position))
        ranges = char_classes.intersect(*(char_classes.union(*members) for members in operands))
        return self.track_ranges(char_classes.negate(ranges) if is_negated else ranges)

    def _parse_class_member(self, character: str, start: int) -> Ranges:
        low = self._parse_range_endpoint(character, start, self.peek_raw(2) == "v-")
        if not isinstance(low, int):
            return low
        if self.peek() != "-" or self.peek_raw(2) in ("-", "-[", "-]"):
            return self.get_literal_ranges(low)
        self.offset += 1
        high = self._parse_range_endpoint(self.consume() or "\0", start, True)
        if not isinstance(high, int) or high < low:
            raise self.build_error(
                start, r"invalid range; put the lower bound first, or write \- for -"
            )
        if "i" in self.flags:
            return char_classes.get_range_case_variants(low, high, "u" in self.flags)
        return ((low, high),)

    def _parse_range_endpoint(self, character: str, start: int, in_range: bool) -> int | Ranges:
        if character != "\\":
            return ord(character)
        # At either end of a range, \v keeps its old meaning of a vertical tab.
        if in_range and self.peek_raw() == "v":
            self.offset += 1
            return ord("\v")
        return self.parse_escape(start)
