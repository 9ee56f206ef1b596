"""The syntax tree of a regex. Flags are already applied, so no node depends on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Literal

from reshelve.java.regex.char_classes import Ranges


@dataclass(frozen=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True)
class Anchor:
    """`end` is `\\z`; `last_line_end` is `\\Z`. With `unix`, only a line feed ends a line."""

    kind: Literal["start", "end", "last_line_end", "line_start", "line_end"]
    unix: bool = False


@dataclass(frozen=True)
class Boundary:
    negated: bool
    unicode_classes: bool


@dataclass(frozen=True)
class LineBreak:
    pass


@dataclass(frozen=True)
class Backreference:
    number: int
    ignore_case: bool
    position: int


@dataclass(frozen=True)
class Concatenation:
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Alternation:
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Group:
    """`opener` follows the parenthesis, such as `?:` or `?<!`. It is empty for a capturing
    group.
    """

    body: Node
    opener: str
    position: int
    number: int = 0

    @property
    def is_lookaround(self) -> bool:
        return self.opener.endswith(("=", "!"))

    @property
    def is_plain(self) -> bool:
        return self.opener in ("", "?:")


@dataclass(frozen=True)
class Repeat:
    """A quantifier. `mode` is empty if greedy, `?` if reluctant and `+` if possessive."""

    body: Node
    min_count: int
    max_count: int | None
    mode: str
    position: int

    @property
    def is_optional(self) -> bool:
        return (self.min_count, self.max_count) == (0, 1)

    @property
    def is_loop(self) -> bool:
        return self.max_count is None or self.max_count > 1

    @property
    def has_atomic_iterations(self) -> bool:
        """Whether Java matches each iteration atomically, without backtracking into it."""
        if self.mode == "+" or not (isinstance(self.body, Group) and self.body.is_plain):
            return True
        return not self.is_optional and is_deterministic(self.body)


Node = (
    Chars
    | Anchor
    | Boundary
    | LineBreak
    | Backreference
    | Concatenation
    | Alternation
    | Group
    | Repeat
)


def get_children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Concatenation | Alternation):
        return node.parts
    return (node.body,) if isinstance(node, Group | Repeat) else ()


def walk(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants in pre-order."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(get_children(node)))


def get_width_bounds(node: Node) -> tuple[int, float]:
    """Return the minimum and maximum number of characters that `node` can match."""
    match node:
        case Chars():
            return 1, 1
        case LineBreak():
            return 1, 2
        case Backreference():
            return 0, inf
        case Concatenation() | Alternation():
            widths = [get_width_bounds(part) for part in node.parts]
            minimums, maximums = [low for low, _ in widths], [high for _, high in widths]
            if isinstance(node, Concatenation):
                return sum(minimums), sum(maximums)
            return min(minimums), max(maximums)
        case Group() if not node.is_lookaround:
            return get_width_bounds(node.body)
        case Repeat() if node.max_count != 0:
            low, high = get_width_bounds(node.body)
            return low * node.min_count, high and float(high) * (node.max_count or inf)
    return 0, 0


def is_deterministic(node: Node) -> bool:
    """Return whether Java considers `node` deterministic: no alternation or variable quantifier."""
    if isinstance(node, Group) and node.is_lookaround:
        return True
    if isinstance(node, Alternation) or (
        isinstance(node, Repeat) and node.min_count != node.max_count
    ):
        return False
    return all(map(is_deterministic, get_children(node)))


def is_anchored(node: Node) -> bool:
    """Return whether `node` can match only at the start of the input."""
    match node:
        case Anchor():
            return node.kind == "start"
        case Concatenation():
            return any(map(is_anchored, node.parts))
        case Alternation():
            return all(map(is_anchored, node.parts))
        case Group():
            return node.is_plain and is_anchored(node.body)
    return False
