"""Emits a syntax tree for the two engines: Rust's, which Polars uses, and the `regex` module."""

from dataclasses import dataclass
from functools import cache

from reshelve.java.regex import ast, char_classes, unicode_properties
from reshelve.java.regex.ast import (
    Alternation,
    Anchor,
    Boundary,
    Chars,
    Group,
    LineBreak,
    Node,
    Repeat,
)
from reshelve.java.regex.char_classes import Ranges

_RUST_NEVER_MATCHES = "[a&&b]"
_TERMINATORS = r"\n\r\x85\u2028\u2029"
_NON_LF_TERMINATOR = r"[\r\x85\u2028\u2029]"
_LINE_BREAK = r"(?:\r\n|[\n-\r\x85\u2028\u2029])"
_NOT_IN_CRLF = r"(?!(?<=\r)\n)"
_ALWAYS_MATCHES = r"(?!\Z.)"
_MAX_LITERAL_RUN_LENGTH = 64

#: By anchor kind and `unix`: the closest Rust anchor, and a regex for the inputs on which it
#: differs from Java's.
_RUST_ANCHORS = {
    ("last_line_end", False): (r"\z", rf"[{_TERMINATORS}]\z"),
    ("last_line_end", True): (r"\z", r"\n\z"),
    ("line_start", False): ("(?m:^)", rf"{_NON_LF_TERMINATOR}|\n\z|\A\z"),
    ("line_start", True): ("(?m:^)", r"\n\z|\A\z"),
    ("line_end", False): ("(?m:$)", _NON_LF_TERMINATOR),
    ("line_end", True): ("(?m:$)", None),
}
_PYTHON_ANCHORS = {
    ("last_line_end", False): rf"(?=(?:\r\n|[{_TERMINATORS}])?\Z){_NOT_IN_CRLF}",
    ("last_line_end", True): r"(?=\n?\Z)",
    ("line_start", False): rf"(?<![^{_TERMINATORS}]){_NOT_IN_CRLF}(?!\Z)",
    ("line_start", True): r"(?<![^\n])(?!\Z)",
    ("line_end", False): rf"(?![^{_TERMINATORS}]){_NOT_IN_CRLF}",
    ("line_end", True): r"(?![^\n])",
}


def _escape_code_point(code_point: int) -> str:
    return (
        chr(code_point)
        if code_point < 128 and chr(code_point).isalnum()
        else rf"\U{code_point:08x}"
    )


def _format_ranges(ranges: Ranges) -> str:
    return "".join(
        _escape_code_point(low)
        if low == high
        else f"{_escape_code_point(low)}-{_escape_code_point(high)}"
        for low, high in ranges
    )


def _format_quantifier(repeat: Repeat) -> str:
    upper_bound = "" if repeat.max_count is None else repeat.max_count
    return f"{{{repeat.min_count},{upper_bound}}}{repeat.mode}"


@dataclass(frozen=True)
class RustRegex:
    """A Rust regex. `text` behaves as in Java on inputs that match no `fallback_triggers`."""

    text: str
    fallback_triggers: tuple[str, ...]


def emit_rust(root: Node) -> RustRegex | None:
    """Translate `root` to a Rust regex, or return None if Rust cannot express it."""
    if not all(map(_is_supported_by_rust, ast.walk(root))):
        return None
    fallback_triggers: set[str] = set()
    # The group stops Polars from treating the pattern and replacement as literals.
    return RustRegex(
        f"(?:{_emit_rust_node(root, fallback_triggers)})", tuple(sorted(fallback_triggers))
    )


def _is_supported_by_rust(node: Node) -> bool:
    if isinstance(node, Repeat):
        # The engines disagree on when an empty iteration ends a loop, and Rust drops groups in {0}.
        has_empty_iterations = node.is_loop and ast.get_width_bounds(node.body)[0] == 0
        return node.mode != "+" and node.max_count != 0 and not has_empty_iterations
    return node.is_plain if isinstance(node, Group) else not isinstance(node, ast.Backreference)


def _emit_rust_class(ranges: Ranges) -> str:
    members = _format_ranges(char_classes.intersect(ranges, char_classes.SCALARS))
    return f"[{members}]" if members else _RUST_NEVER_MATCHES


def _emit_rust_node(node: Node, fallback_triggers: set[str]) -> str:
    """Return the Rust syntax for `node`, adding to `fallback_triggers` where it is inexact."""
    match node:
        case Chars():
            return _emit_rust_class(node.ranges)
        case Anchor(kind="start" | "end"):
            return r"\A" if node.kind == "start" else r"\z"
        case Anchor():
            anchor, trigger = _RUST_ANCHORS[node.kind, node.unix]
            fallback_triggers.update([trigger] if trigger else [])
            return anchor
        case Boundary():
            fallback_triggers.add(
                rf"[\w~~{_emit_rust_class(unicode_properties.get_boundary_word_class(node.unicode_classes))}]"
            )
            return r"\B" if node.negated else r"\b"
        case LineBreak():
            fallback_triggers.add(r"\r\n")
            return _LINE_BREAK
        case Group():
            return f"({node.opener}{_emit_rust_node(node.body, fallback_triggers)})"
        case Repeat():
            return f"(?:{_emit_rust_node(node.body, fallback_triggers)}){_format_quantifier(node)}"
        case Alternation():
            parts = [_emit_rust_node(part, fallback_triggers) for part in node.parts]
            # Rust rewrites `a?a|a?b` to `a?(?:a|b)`, which prefers a different match, unless one
            # alternative lacks the common prefix.
            return "|".join(
                parts
                if any(map(_has_single_match_path, node.parts))
                else [*parts, _RUST_NEVER_MATCHES]
            )
    return "".join(_emit_rust_node(part, fallback_triggers) for part in ast.get_children(node))


def _has_single_match_path(node: Node) -> bool:
    return ast.is_deterministic(node) and not any(
        isinstance(descendant, LineBreak) for descendant in ast.walk(node)
    )


def emit_python(node: Node) -> str:
    """Translate `node` for the `regex` module with the flags V0 and ASCII."""
    match node:
        case Chars():
            return _emit_python_class(node.ranges)
        case Anchor(kind="start" | "end"):
            return r"\A" if node.kind == "start" else r"\Z"
        case Anchor():
            return _PYTHON_ANCHORS[node.kind, node.unix]
        case Boundary():
            return _emit_python_boundary(node)
        case LineBreak():
            return _LINE_BREAK
        case ast.Backreference():
            return rf"(?{'i' if node.ignore_case else ''}:\g<{node.number}>)"
        case Group():
            return f"({node.opener}{emit_python(node.body)})"
        case Repeat():
            is_atomic = node.has_atomic_iterations and not isinstance(node.body, Chars)
            return (
                f"(?{'>' if is_atomic else ':'}{emit_python(node.body)}){_format_quantifier(node)}"
            )
        case Alternation():
            # As in Rust, a common prefix would be factored out of the alternatives.
            return "|".join([*map(emit_python, node.parts), "(?!)"])
    return _emit_python_sequence(ast.get_children(node))


def _emit_python_sequence(parts: tuple[Node, ...]) -> str:
    """Split long literal runs, which `regex` compiles in cubic time and with no timeout."""
    fragments, run_length = [], 0
    for part in parts:
        character_count = sum(isinstance(node, Chars) for node in ast.walk(part))
        if run_length + character_count > _MAX_LITERAL_RUN_LENGTH:
            fragments.append(_ALWAYS_MATCHES)
            run_length = 0
        fragments.append(emit_python(part))
        run_length += character_count
    return "".join(fragments)


def _emit_python_class(ranges: Ranges) -> str:
    if not ranges:
        return "(?!)"
    if len(ranges) < 20:
        return f"[{_format_ranges(ranges)}]"
    # `regex` tests ranges sequentially, so ASCII input bypasses the long non-ASCII list.
    ascii_ranges = char_classes.intersect(ranges, ((0, 127),))
    non_ascii_ranges = char_classes.intersect(ranges, ((128, char_classes.MAX_CODE_POINT),))
    non_ascii_class = (
        rf"(?![\x00-\x7f])[{_format_ranges(non_ascii_ranges)}]" if non_ascii_ranges else "(?!)"
    )
    return (
        f"(?:[{_format_ranges(ascii_ranges)}]|{non_ascii_class})"
        if ascii_ranges
        else f"(?:{non_ascii_class})"
    )


@cache
def _emit_python_boundary(node: Boundary) -> str:
    word_class = _emit_python_class(
        unicode_properties.get_boundary_word_class(node.unicode_classes)
    )
    preceding_word = following_word = word_class
    if not node.unicode_classes:
        # A combining mark is a word character if its base is a letter or digit, which Java searches
        # for by UTF-16 code unit.
        bmp_ranges = ((0, 0xFFFF),)
        mark_ranges = char_classes.get_unicode_ranges(r"\p{Mn}")
        base_class = _emit_python_class(
            char_classes.intersect(char_classes.get_unicode_ranges(r"\p{L}\p{Nd}"), bmp_ranges)
        )
        mark_class = _emit_python_class(char_classes.intersect(mark_ranges, bmp_ranges))
        preceding_word = f"{word_class}|{base_class}{mark_class}+"
        following_word = (
            f"{word_class}|(?={_emit_python_class(mark_ranges)})(?<={base_class}{mark_class}*)"
        )
    word_follows, no_word_follows = f"(?={following_word})", f"(?!{following_word})"
    return (
        f"(?(?<={preceding_word}){word_follows}|{no_word_follows})"
        if node.negated
        else f"(?(?<={preceding_word}){no_word_follows}|{word_follows})"
    )
