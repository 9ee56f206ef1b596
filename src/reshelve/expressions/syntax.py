"""The grammar and parser of the expression language."""

import re
from functools import cache

import lark

from reshelve.errors import Refused

_GRAMMAR = r"""
?start: either
?either: both (OR both)*
?both: equality (AND equality)*
?equality: order (EQUAL order)*
?order: sum (ORDER sum)*
?sum: product (SIGN product)*
?product: unary (TIMES unary)*
?unary: (NOT | SIGN) unary | atom
?atom: TEXT | NUMBER | VARIABLE | NAME | call | "(" either ")"
call: NAME "(" (either ("," either)*)? ")"
OR: "||"
AND: "&&"
EQUAL.2: "==" | "!="
ORDER: "<=" | ">=" | "<" | ">"
SIGN: "+" | "-"
TIMES: "*" | "/" | "%"
NOT: "!"
TEXT: /'[^']*'/ | /"[^"]*"/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
VARIABLE: /#\{[^}]*\}/
NAME: /[^\W\d][\w.]*/
%ignore /\s+/
"""
_MAX_CHARACTERS, _MAX_DEPTH, _MAX_NODES = 20_000, 60, 1_000
_HINTS = {
    "'\"": "unterminated string literal",
    "“”‘’": "use straight quotes",
    "=": "to compare, write ==",
    "&": "for logical AND, write &&",
    "|": "for logical OR, write ||",
    "#{$": "write a variable as #{name}",
}

Node = lark.Tree[lark.Token] | lark.Token


@cache
def _get_parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def format_error_at(text: str, position: int, message: str) -> str:
    """Prefix `message` with the line and column of `position` in `text`, and an excerpt."""
    line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
    location = f"line {line}, column {column}" if "\n" in text.strip() else f"column {column}"
    excerpt = re.sub(r"\s", " ", text[position : position + 16]).strip()
    return f"{location}{f' ({excerpt})' if excerpt else ''}: {message}"


def parse(text: str) -> Node:
    """Return the parse tree of `text`. Raise `Refused` for a syntax error or an exceeded limit."""
    if len(text) > _MAX_CHARACTERS or re.search("[\ud800-\udfff]", text):
        raise Refused(
            f"the expression must be valid Unicode of at most {_MAX_CHARACTERS:,} characters"
        )
    try:
        tree: Node = _get_parser().parse(text)
    except lark.UnexpectedCharacters as error:
        hints = (hint for characters, hint in _HINTS.items() if error.char in characters)
        message = next(hints, "invalid character; quote string literals")
        raise Refused(format_error_at(text, error.pos_in_stream or 0, message)) from None
    except lark.UnexpectedToken as error:
        if error.token.type == "$END":
            message = "unexpected end of expression; a value or a parenthesis is missing"
            raise Refused(format_error_at(text, len(text), message)) from None
        expected_token = "a value" if "NUMBER" in error.expected else "an operator or a parenthesis"
        full_message = f"expected {expected_token}; quote string literals"
        raise Refused(format_error_at(text, error.token.start_pos or 0, full_message)) from None
    level_nodes, node_count = [tree], 0
    for _ in range(_MAX_DEPTH):
        level_nodes = [
            child for node in level_nodes if isinstance(node, lark.Tree) for child in node.children
        ]
        node_count += len(level_nodes)
    if level_nodes or node_count + text.count("#{") > _MAX_NODES:
        raise Refused(
            f"the expression has over {_MAX_NODES:,} nodes or {_MAX_DEPTH} nesting levels; "
            "split it with `set`, or use `lookup`"
        )
    return tree
