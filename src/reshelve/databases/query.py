"""Parses a user's query: its `#{...}` parameters, its tables, and whether it is read-only."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reshelve.errors import Refused

_FIELD_PATTERN = r"#\{([^{}]*)\}"
_BACKSLASH_ESCAPES = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a"}
_KEYWORDS_AFTER_FROM = {
    *("WHERE", "GROUP", "HAVING", "WINDOW", "ORDER", "LIMIT", "OFFSET", "FETCH"),
    *("UNION", "INTERSECT", "EXCEPT", "MINUS"),
}


@dataclass(frozen=True)
class SqlSyntax:
    """How a database's SQL dialect differs from standard SQL."""

    #: Regexes for additional forms of comment, string literal and quoted identifier.
    comment: str = "(?!)"
    text: str = "(?!)"
    name: str = "(?!)"
    #: Matches the start of a string literal that allows backslash escapes.
    backslashes: str = "(?!)"
    #: Keywords that make a statement not read-only.
    forbidden: Sequence[str] = ()


class Token(NamedTuple):
    kind: str
    text: str
    #: The parenthesis nesting depth.
    depth: int

    @property
    def word(self) -> str:
        return self.text.upper() if self.kind == "word" else ""

    @property
    def name(self) -> str | None:
        return self.text[1:-1] if self.kind == "name" else self.text if self.word else None


class Parameter(NamedTuple):
    """A bare `#{...}`, or a whole string literal that contains at least one."""

    #: Alternating literal text and field names, starting and ending with literal text.
    parts: tuple[str, ...]
    quoted: bool
    #: The type in a literal such as `DATE '#{day}'`.
    prefix: str = ""


class Query:
    def __init__(self, sql: str, syntax: SqlSyntax) -> None:
        self._syntax = syntax
        tokens = _strip_statement(list(_tokenize(sql, syntax)))
        self._tokens = [token for token in tokens if token.kind != "space"]
        self._check_read_only()
        self._top_level_tokens = [token for token in self._tokens if not token.depth]
        #: The SQL before, between and after the parameters.
        self.fragments = [""]
        self.parameters: list[Parameter] = []
        for token in tokens:
            if token.kind in ("field", "text", "name") and re.search(_FIELD_PATTERN, token.text):
                self._add_parameter(token)
            else:
                self.fragments[-1] += token.text

    def _check_read_only(self) -> None:
        tokens = self._tokens
        first_keyword = next((token.word for token in tokens if token.text != "("), "")
        if first_keyword not in ("SELECT", "WITH") or any(token.text == ";" for token in tokens):
            raise Refused("expected one SELECT statement, since database access is read-only")
        for token in tokens:
            if token.word in ("INTO", *self._syntax.forbidden):
                raise Refused(f"{token.word} is not allowed, since database access is read-only")

    def _add_parameter(self, token: Token) -> None:
        if token.kind == "name":
            raise Refused(f"{token.text} is an identifier; only values can be bound: use '...'")
        if token.kind == "field":
            self.parameters.append(Parameter(("", token.text[2:-1], ""), quoted=False))
        else:
            type_prefix = re.search(r"(?i)\b(date|time|timestamp|interval)\s*$", self.fragments[-1])
            if type_prefix:
                self.fragments[-1] = self.fragments[-1][: type_prefix.start()]
            parts = tuple(self._split_literal(token.text))
            self.parameters.append(Parameter(parts, True, type_prefix[1] if type_prefix else ""))
        self.fragments.append("")

    def _split_literal(self, literal: str) -> Iterator[str]:
        """Yield the unescaped text and the field names of the string `literal`, alternately."""
        quote = literal[-1]
        if quote == "$" or re.match("(?i)n?q'", literal):
            raise Refused(f"enclose {literal} in standard single quotes")
        escape = quote * 2 + (r"|\\(.)" if re.match(self._syntax.backslashes, literal) else "")

        def unescape(match: re.Match[str]) -> str:
            if match[0][0] == quote:
                return quote
            # MySQL keeps the backslash before a LIKE wildcard.
            keeps_backslash = match[1] in "%_" and literal[0] not in "eE"
            return match[0] if keeps_backslash else _BACKSLASH_ESCAPES.get(match[1], match[1])

        for index, part in enumerate(
            re.split(_FIELD_PATTERN, literal[literal.index(quote) + 1 : -1])
        ):
            yield part if index % 2 else re.sub(escape, unescape, part, flags=re.DOTALL)

    @property
    def is_ordered_without_limit(self) -> bool:
        words = {token.word for token in self._top_level_tokens}
        return "ORDER" in words and not words & {"LIMIT", "OFFSET", "FETCH"}

    def get_column_tables(self, column_count: int) -> list[str | None]:
        """Return the table of each result column: its qualifier's, else the first in FROM."""
        items, from_tokens = self._split_clauses()
        tables = dict(_iter_table_aliases(from_tokens))
        first_table = next(iter(tables.values()), None)
        column_tables = [tables.get(_get_qualifier(item), first_table) for item in items]
        star_indexes = [index for index, item in enumerate(items) if item and item[-1].text == "*"]
        if star_indexes:
            leading_tables, trailing_tables = (
                column_tables[: star_indexes[0]],
                column_tables[star_indexes[-1] + 1 :],
            )
            star_table = column_tables[star_indexes[0]] if len(star_indexes) == 1 else first_table
            column_tables = [
                *leading_tables,
                *[star_table] * (column_count - len(leading_tables) - len(trailing_tables)),
                *trailing_tables,
            ]
        return column_tables if len(column_tables) == column_count else [first_table] * column_count

    def _split_clauses(self) -> tuple[list[list[Token]], list[Token]]:
        """Return the tokens of each select-list item, and the tokens of the FROM clause."""
        items: list[list[Token]] = []
        from_tokens: list[Token] | None = None
        for previous, token in zip(
            [Token("", "", 0), *self._top_level_tokens], self._top_level_tokens, strict=False
        ):
            if not items:
                items = [[]] if token.word == "SELECT" else []
            elif token.word in _KEYWORDS_AFTER_FROM:
                break
            elif from_tokens is not None:
                from_tokens.append(token)
            elif token.word == "FROM" and previous.word != "DISTINCT":
                from_tokens = []
            elif token.text == ",":
                items.append([])
            elif token.word not in ("DISTINCT", "ALL"):
                items[-1].append(token)
        return items, from_tokens or []


def _tokenize(sql: str, syntax: SqlSyntax) -> Iterator[Token]:
    token_patterns = {
        "field": _FIELD_PATTERN,
        "hint": r"/\*\+.*?\*/",
        "space": rf"\s+|--[^\n]*|/\*.*?\*/|{syntax.comment}",
        "text": rf"{syntax.text}|[nN]?'(?:[^']|'')*+'",
        "name": rf'{syntax.name}|"(?:[^"]|"")*+"',
        "open": r"""['"]|/\*|\#\{""",
        "word": r"[\w$]+",
        "sign": ".",
    }
    depth = 0
    pattern = "|".join(f"(?P<{token_kind}>{regex})" for token_kind, regex in token_patterns.items())
    for match in re.finditer(pattern, sql, re.DOTALL):
        token_kind, text = match.lastgroup or "", match[0]
        depth -= text == ")"
        if token_kind == "open" or depth < 0:
            raise Refused(
                f"the {text} at character {match.start() + 1} is unmatched; add its delimiter"
            )
        # Comments are removed, since a line comment would include the closing parenthesis that
        # follows the query in a batch.
        yield Token(
            token_kind.replace("hint", "space"), " " if token_kind == "space" else text, depth
        )
        depth += text == "("
    if depth:
        raise Refused("a ( is unmatched; add the closing )")


def _strip_statement(tokens: list[Token]) -> list[Token]:
    """Return `tokens` without a trailing semicolon or enclosing parentheses."""
    while tokens and (tokens[-1].kind == "space" or tokens[-1].text == ";"):
        tokens.pop()
    if [token.text for token in tokens if not token.depth and token.kind != "space"] != ["(", ")"]:
        return tokens
    return _strip_statement(
        [token._replace(depth=token.depth - 1) for token in tokens if token.depth]
    )


def _get_qualifier(item: Sequence[Token]) -> str:
    """Return the `t` of `t.column`, `schema.t.column` or `t.*`, or an empty string."""
    end = 0
    while end + 2 < len(item) and item[end + 1].text == ".":
        end += 2
    return (item[end - 2].name or "").lower() if end else ""


def _iter_table_aliases(from_tokens: Sequence[Token]) -> Iterator[tuple[str, str]]:
    """Yield `(name or alias, table name)` for each table in `from_tokens`."""
    starts = [
        index + 1
        for index, token in enumerate(from_tokens)
        if token.text == "," or token.word == "JOIN"
    ]
    for start in (0, *starts):
        remaining_tokens = [
            from_token
            for from_token in from_tokens[start:]
            if from_token.word not in ("AS", "ONLY", "LATERAL")
        ]
        while len(remaining_tokens) > 2 and remaining_tokens[1].text == ".":
            del remaining_tokens[:2]
        # A subquery has only its alias.
        names = [token.name for token in remaining_tokens if token.text not in "()"][:2]
        if (
            names
            and (table := names[0])
            and (remaining_tokens[0].name or remaining_tokens[2].word != "JOIN")
        ):
            yield from ((name.lower(), table) for name in names if name)
