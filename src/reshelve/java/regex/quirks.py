"""Detects constructs whose result depends on implementation details of Java's matcher."""

from collections.abc import Iterator
from math import inf

from reshelve.java.regex import ast
from reshelve.java.regex.ast import Alternation, Backreference, Group, Node, Repeat

#: The `regex` module unrolls each required iteration of a quantifier.
MAX_SIZE = 100_000


def iter_unsupported_constructs(root: Node) -> Iterator[tuple[int, str]]:
    """Yield the position and error message of each construct in `root` that cannot be emulated."""
    if _estimate_compiled_size(root) > MAX_SIZE:
        repeats = [node for node in ast.walk(root) if isinstance(node, Repeat)]
        largest = max(repeats, key=lambda repeat: repeat.min_count, default=None)
        yield largest.position if largest else 0, "repetition counts are too large; use * or +"
    unreliable_groups = find_unreliable_groups(root)
    for node in ast.walk(root):
        if isinstance(node, Group) and node.opener.startswith("?<"):
            yield from _iter_lookbehind_errors(node)
        elif isinstance(node, Backreference) and node.number in unreliable_groups:
            yield node.position, unreliable_groups[node.number]
        elif isinstance(node, Repeat) and _can_end_early(node):
            yield node.position, "Java ends the loop at an empty iteration; unroll the loop"


def _can_end_early(repeat: Repeat) -> bool:
    if repeat.min_count < 2 or repeat.has_atomic_iterations:
        return False
    return ast.get_width_bounds(repeat.body)[0] == 0 and not _always_matches(repeat.body)


def _estimate_compiled_size(node: Node) -> int:
    if isinstance(node, ast.Boundary):
        return 1000
    if isinstance(node, ast.Chars):
        return 1 + len(node.ranges) // 4
    iterations = (
        node.min_count + (node.min_count != node.max_count) if isinstance(node, Repeat) else 1
    )
    return 1 + max(iterations, 1) * sum(map(_estimate_compiled_size, ast.get_children(node)))


def _always_matches(node: Node) -> bool:
    """Return whether `node` can match the empty string anywhere, and only as its last option."""
    match node:
        case Repeat():
            return node.min_count == 0 and not node.mode and ast.get_width_bounds(node.body)[0] > 0
        case Group():
            return node.is_plain and _always_matches(node.body)
        case ast.Concatenation():
            return all(map(_always_matches, node.parts))
    return False


def _iter_lookbehind_errors(group: Group) -> Iterator[tuple[int, str]]:
    if ast.get_width_bounds(group.body)[1] == inf:
        yield group.position, "a look-behind requires a maximum length; use a bound such as {0,50}"
    # Java matches a look-behind forwards and `regex` backwards. The results differ if backtracking
    # is restricted.
    stack = [group.body]
    while stack:
        node = stack.pop()
        if isinstance(node, Group) and node.is_lookaround:
            continue
        stack.extend(ast.get_children(node))
        if isinstance(node, Repeat) and not node.has_atomic_iterations and not node.is_optional:
            yield node.position, "a look-behind cannot repeat a group with alternatives; unroll it"
        elif isinstance(node, Repeat | Group) and _prevents_backtracking(node):
            yield node.position, "a look-behind cannot be possessive or atomic; use the plain form"


def _prevents_backtracking(node: Repeat | Group) -> bool:
    if isinstance(node, Group):
        return node.opener == "?>"
    return node.mode == "+" or any(
        isinstance(descendant, ast.LineBreak) for descendant in ast.walk(node)
    )


def find_unreliable_groups(root: Node) -> dict[int, str]:
    """Map each group in which Java can leave a stale capture after backtracking to a message."""
    messages: dict[int, str] = {}

    def visit_node(node: Node, ancestors: tuple[Node, ...]) -> None:
        if (
            isinstance(node, Group)
            and node.number
            and (cause := _find_unreliable_context(node, ancestors))
        ):
            messages[node.number] = (
                f"group {node.number} is unreliable in Java because it is {cause}; "
                "capture the text outside that construct"
            )
        for child in ast.get_children(node):
            visit_node(child, (*ancestors, node))

    visit_node(root, ())
    return messages


def _find_unreliable_context(group: Group, ancestors: tuple[Node, ...]) -> str | None:
    """Describe the construct among `ancestors` that makes `group` unreliable, or return None."""
    # Java does not undo the captures of a look-around, an atomic group or a completed iteration.
    # That is observable if the match can continue without setting the group again.
    is_skippable = in_loop = in_atomic = False
    for node in ancestors:
        is_optional = isinstance(node, Alternation) or (
            isinstance(node, Repeat) and not node.min_count
        )
        if in_atomic and is_optional:
            return "an optional part of a look-around, atomic group or possessive repeat"
        if isinstance(node, Group) and not node.is_plain:
            if is_skippable or node.opener.endswith("!"):
                return "in a negative look-around, or an optional look-around or atomic group"
            if node.opener == "?<=" and not ast.is_deterministic(node.body):
                return "in a look-behind with alternatives"
            in_atomic = True
        elif isinstance(node, Repeat):
            has_variable_count = node.min_count != node.max_count
            if node.is_loop and ast.get_width_bounds(node.body)[0] == 0:
                return "in a repeat whose iterations can be empty"
            if node.mode == "+":
                if is_skippable or is_optional:
                    return "in an optional possessive repeat"
                in_atomic = True
            elif node.has_atomic_iterations and node.body is group:
                if in_loop:
                    return "repeated within another repeat"
            elif node.has_atomic_iterations and (is_skippable or has_variable_count):
                return "inside a repeated group of fixed length"
            is_skippable |= has_variable_count or node.is_loop
            in_loop |= node.is_loop
        is_skippable |= is_optional
    return None
