"""The parser for Java regexes: alternations, groups, quantifiers and flags."""

from string import ascii_letters, digits

from reshelve.java.regex import ast, char_classes, unicode_properties
from reshelve.java.regex.ast import Anchor, Chars, Group, Node, Repeat
from reshelve.java.regex.lexer import MAX_DEPTH, Lexer, build_pattern_error

MAX_LENGTH = 20_000
MAX_COUNT = 100_000


class Parser(Lexer):
    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            message = f"the length exceeds {MAX_LENGTH:,} characters; split the regex"
            raise build_pattern_error("regex", text, MAX_LENGTH, message)
        super().__init__(text)
        self.group_count = 0
        self.group_names: dict[str, int] = {}
        self._closed_groups: set[int] = set()

    def parse(self) -> Node:
        for position, character in enumerate(self.original):
            if "\ud800" <= character <= "\udfff":
                raise self.build_error(position, "unpaired surrogate; remove the character")
        root = self._parse_alternation(0)
        if self.peek():
            raise self.build_error(self.position, r"unmatched ); write \) to match it")
        return root

    def _parse_alternation(self, depth: int) -> Node:
        parts = [self._parse_sequence(depth)]
        while self.consume("|"):
            parts.append(self._parse_sequence(depth))
        return parts[0] if len(parts) == 1 else ast.Alternation(tuple(parts))

    def _parse_sequence(self, depth: int) -> Node:
        parts: list[Node] = []
        literal_run: list[int] = []

        def flush_literal_run() -> None:
            parts.extend(
                Chars(self.get_literal_ranges(code_point, len(literal_run) > 1))
                for code_point in literal_run
            )
            literal_run.clear()

        while self.peek() not in ("", "|", ")"):
            if self.peek() == "(":
                flush_literal_run()
            atom = self._parse_atom(depth)
            if isinstance(atom, int) and self.peek() not in ("?", "*", "+", "{"):
                literal_run.append(atom)
            elif atom is not None:
                flush_literal_run()
                parts.append(
                    self._parse_quantifier(
                        Chars(self.get_literal_ranges(atom)) if isinstance(atom, int) else atom
                    )
                )
        flush_literal_run()
        return parts[0] if len(parts) == 1 else ast.Concatenation(tuple(parts))

    def _parse_atom(self, depth: int) -> Node | int | None:
        """Return a node, the code point of a literal, or None for a group that only sets flags."""
        start, character, unix = self.position, self.consume(), "d" in self.flags
        match character:
            case "(":
                return self._parse_group(start, depth + 1)
            case "[":
                return Chars(self.parse_class(start, depth + 1))
            case "\\":
                return self._parse_escaped_atom(start)
            case "^":
                return Anchor("line_start" if "m" in self.flags else "start", unix)
            case "$":
                return Anchor("line_end" if "m" in self.flags else "last_line_end", unix)
            case "." if "s" in self.flags:
                return Chars(char_classes.ANY)
            case ".":
                return Chars(
                    char_classes.negate(
                        char_classes.build_ranges("\n") if unix else char_classes.TERMINATORS
                    )
                )
            case "?" | "*" | "+" | "{":
                hint = rf"write \{character} to match it"
                if character == "*":
                    hint += ", or .* for any text"
                raise self.build_error(start, f"quantifier {character} has no operand; {hint}")
        return ord(character)

    def _parse_escaped_atom(self, start: int) -> Node | int:
        letter = self.peek_raw()
        if not letter or letter not in "AZzbBRGXk123456789":
            escaped = self.parse_escape(start)
            return escaped if isinstance(escaped, int) else Chars(escaped)
        self.offset += 1
        if letter in "GX" or (letter == "b" and self.peek_raw(2) == "{g"):
            hint = r"use ^" if letter == "G" else r"\P{M}\p{M}* matches most graphemes"
            syntax = r"\b{g}" if letter == "b" else "\\" + letter
            raise self.build_error(start, f"{syntax} is not supported; {hint}")
        match letter:
            case "A":
                return Anchor("start")
            case "z":
                return Anchor("end")
            case "Z":
                return Anchor("last_line_end", "d" in self.flags)
            case "b" | "B":
                self.track_ranges(unicode_properties.get_boundary_word_class("U" in self.flags))
                return ast.Boundary(letter == "B", "U" in self.flags)
            case "R":
                return ast.LineBreak()
        return self._parse_backreference(letter, start)

    def _parse_backreference(self, letter: str, start: int) -> Node:
        if letter == "k":
            group_number = (
                self.group_names.get(self._parse_group_name(start), 0) if self.consume("<") else 0
            )
        else:
            group_number = int(letter)
            while (
                (next_digit := self.peek())
                and next_digit in digits
                and group_number * 10 + int(next_digit) <= self.group_count
            ):
                group_number = group_number * 10 + int(self.consume())
        if group_number not in self._closed_groups:
            raise self.build_error(
                start, "invalid back-reference; refer to a group that is already closed"
            )
        if {"i", "u"} <= self.flags:
            raise self.build_error(
                start, r"a back-reference under (?iu) is not supported; use (?-u:\1)"
            )
        return ast.Backreference(group_number, "i" in self.flags, start)

    def _parse_group_name(self, start: int) -> str:
        name = self.consume_while(ascii_letters + digits, MAX_LENGTH)
        if not name[:1].isalpha() or not self.consume(">"):
            hint = "use a letter, then only letters and digits, then >"
            raise self.build_error(start, f"invalid group name; {hint}")
        return name

    def _parse_group(self, start: int, depth: int) -> Node | None:
        if depth > MAX_DEPTH:
            raise self.build_error(start, f"nesting depth exceeds {MAX_DEPTH}; simplify the regex")
        outer_flags, opener, group_number = self.flags, "", 0
        if not self.consume("?"):
            group_number = self.group_count = self.group_count + 1
        elif self.peek_raw() in (":", "=", "!", ">"):
            opener = "?" + self.consume_raw()
        elif self.peek_raw() == "<":
            self.offset += 1
            if lookbehind_kind := self.consume("=!"):
                opener = "?<" + lookbehind_kind
            elif (name := self._parse_group_name(start)) in self.group_names:
                raise self.build_error(start, f'duplicate group name "{name}"; rename one group')
            else:
                group_number = self.group_names[name] = self.group_count = self.group_count + 1
        else:
            self._set_flags()
            if self.consume(")"):
                return None
            if not self.consume(":"):
                hint = "use the flags i, d, m, s, u, x and U, or (?<name>...) to name a group"
                raise self.build_error(start, f"unsupported group syntax; {hint}")
            opener = "?:"
        body = self._parse_alternation(depth)
        if not self.consume(")"):
            raise self.build_error(start, r"unclosed (; add ), or write \( to match it")
        self.flags = outer_flags
        if group_number:
            self._closed_groups.add(group_number)
        return Group(body, opener, start, group_number)

    def _set_flags(self) -> None:
        while flag := self.consume("idmsuxU"):
            self.flags |= {flag, flag.lower()}
        if self.consume("-"):
            while flag := self.consume("idmsuxU"):
                self.flags -= {flag, flag.lower()}

    def _parse_quantifier(self, body: Node) -> Node:
        """Return `body` wrapped in the quantifier that follows it, if there is one."""
        quantifier, start = self.peek(), self.position
        if not self.consume("?*+{"):
            return body
        min_count, max_count = (
            self._parse_bounds(start) if quantifier == "{" else (int(quantifier == "+"), None)
        )
        return Repeat(
            body, min_count, 1 if quantifier == "?" else max_count, self.consume("?+"), start
        )

    def _parse_bounds(self, start: int) -> tuple[int, int | None]:
        min_text = self.consume_while(digits) if self.peek_raw().isdigit() else ""
        max_text = self.consume_while(digits) if self.consume(",") else min_text
        if not min_text or not self.consume("}") or int(max_text or min_text) < int(min_text):
            hint = r"use the form {2}, {2,} or {2,5}, or write \{ to match a brace"
            raise self.build_error(start, f"invalid repetition count; {hint}")
        if int(max_text or min_text) > MAX_COUNT:
            raise self.build_error(start, f"the repetition count exceeds {MAX_COUNT:,}; use * or +")
        return int(min_text), int(max_text) if max_text else None
