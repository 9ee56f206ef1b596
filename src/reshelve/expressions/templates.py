"""Splits a template into literal text and values, so that each value can be escaped."""

import re

import lark

from reshelve.errors import Refused
from reshelve.expressions.compiler import Compiler
from reshelve.expressions.conversion import Value
from reshelve.expressions.scope import Scope
from reshelve.expressions.syntax import Node, parse

_VARIABLE = re.compile(r"(#\{[^}]*\})")
_EXPRESSION_START = re.compile(r"\s*(?:'|[A-Za-z][\w.]*\(.*\)\s*(?:\+|$))", re.DOTALL)


def _is_markup(token: Node) -> bool:
    return (
        isinstance(token, lark.Token) and re.match(r"""['"]\s*(?:\{|\["|<\w)""", token) is not None
    )


def split_template(text: str, scope: Scope) -> list[str | Value]:
    """Split the template `text` into literal strings and values compiled in `scope`.

    `text` is an expression if it starts with `'` or a function call, and otherwise plain text
    with `#{...}` variables.
    """
    compiler = Compiler(text, scope)

    def split_plain_text(plain_text: str) -> list[str | Value]:
        segments = _VARIABLE.split(plain_text)
        if any("#{" in segment for segment in segments[::2]):
            raise Refused("unterminated variable; add }")
        return [
            Compiler(segment, scope).compile_node(parse(segment), allow_null=True)
            if index % 2
            else segment
            for index, segment in enumerate(segments)
            if segment
        ]

    def split_node(node: Node) -> list[str | Value]:
        if isinstance(node, lark.Token) and node.type == "TEXT":
            return split_plain_text(node[1:-1])
        if isinstance(node, lark.Tree) and any(node.scan_values(_is_markup)):
            raise Refused("markup inside a function cannot be escaped; concatenate it with +")
        return [compiler.compile_node(node)]

    if not _EXPRESSION_START.match(text):
        return split_plain_text(text)
    tree = parse(text)
    if isinstance(tree, lark.Tree) and tree.data == "sum" and set(tree.children[1::2]) == {"+"}:
        first_operand = tree.children[0]
        if isinstance(first_operand, lark.Token) and first_operand.type == "TEXT":
            return [segment for node in tree.children[::2] for segment in split_node(node)]
    return split_node(tree)
