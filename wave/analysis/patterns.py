"""Matches elementwise expressions, with the operands of commutative functions in either order.

    if found := match_pattern(op, ("exp", ("sub", Op, Reduce))):
        x, peak = found

A tuple is a function's name and a pattern for each operand. A leaf is a class of op, a predicate, a number
that a constant must equal, or the very op that must stand there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir.core import Op
from ..ops.elementwise import COMMUTATIVE, is_call, uniform_value

Leaf = type[Op] | Callable[[Op], object] | int | float | Op
Pattern = Leaf | tuple[Any, ...]


def match_pattern(op: Op, pattern: Pattern) -> list[Op] | None:
    """The op at each leaf, in the pattern's order; None if `op` does not match."""
    if not isinstance(pattern, tuple):
        return [op] if _is_leaf(op, pattern) else None
    function, *parts = pattern
    if not is_call(op, function):
        return None
    for operands in (op.operands, op.operands[::-1])[: 1 + (function in COMMUTATIVE)]:
        found = [match_pattern(*pair) for pair in zip(operands, parts, strict=True)]
        if all(found):
            return [x for leaves in found for x in leaves or ()]
    return None


def choices(op: Op) -> set[Op]:
    """The values among which `op` chooses, through any number of `where`s. Without one, `op` itself."""
    found, pending = {op}, [op]
    while pending:
        if parts := match_pattern(pending.pop(), ("where", Op, Op, Op)):
            _, *branches = parts
            pending += set(branches) - found
            found.update(branches)
    return {x for x in found if not is_call(x, "where")}


def _is_leaf(op: Op, leaf: Leaf) -> bool:
    if isinstance(leaf, type):
        return isinstance(op, leaf)
    return bool(leaf(op)) if callable(leaf) else leaf is op or leaf == uniform_value(op)
