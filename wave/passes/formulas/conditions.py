"""The parts of a condition, and what follows once some are known.

`~((j > i) | (j < first))` holds if two facts do: `i < j` is false, and `j < first` is false.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from ...ir.core import Op
from ...ir.dtypes import i1
from ...ops.elementwise import Broadcast, Elementwise, is_call, uniform_value


class Fact(NamedTuple):
    condition: Op
    holds: bool

    def denied(self) -> Fact:
        return Fact(self.condition, not self.holds)


Known = Mapping[Hashable, bool]


def conjuncts(fact: Fact) -> list[Fact]:
    """The simplest facts that together say the same."""
    found, seen, pending = list[Fact](), {fact}, [fact]
    while pending:
        condition, holds = fact = pending.pop()
        if isinstance(condition, Broadcast) or is_call(condition, "invert", "and" if holds else "or"):
            parts = [Fact(x, holds != is_call(condition, "invert")) for x in condition.operands]
            pending += [part for part in parts if part not in seen]
            seen.update(parts)
        else:
            found.append(fact)
    return found


def spelled(fact: Fact) -> tuple[Hashable, bool]:
    """The same for `j <= i` holding as for `i < j` failing."""
    match fact.condition:
        case Elementwise(function="le", operands=(a, b)) if not a.dtype.is_floating_point:
            return ("lt", b, a), not fact.holds
        case Elementwise(function="lt" | "eq" | "ne" as function, operands=(a, b)):
            return ("lt" if function == "lt" else "eq", a, b), fact.holds != (function == "ne")
    return fact


def knowing(facts: Iterable[Fact]) -> Known:
    return dict(spelled(part) for fact in facts for part in conjuncts(fact))


def truths(values: Iterable[Op], known: Known) -> dict[Op, bool]:
    """Those of the values that are conditions and are then settled. Operands must come before their users."""
    settled: dict[Op, bool] = {}
    for op in (x for x in values if x.dtype == i1):
        key, holds = spelled(Fact(op, True))
        parts = [settled.get(x) for x in op.operands]
        if key in known:
            settled[op] = known[key] == holds
        elif (value := uniform_value(op)) is not None:
            settled[op] = bool(value)
        elif is_call(op, "and", "or") and is_call(op, "or") in parts:
            settled[op] = is_call(op, "or")
        elif None not in parts and (isinstance(op, Broadcast) or is_call(op, "and", "or", "invert")):
            settled[op] = parts[0] != is_call(op, "invert")
    return settled
