"""The gradients of pointwise ops, and where a pointwise value is sure to be zero."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from ..ir.core import Op
from ..ops.elementwise import Broadcast, Cast, Elementwise, is_call, uniform_value
from .sweep import Gradient, Sweep


def operand_gradients(
    sweep: Sweep, op: Op, gradient: Gradient, values: Mapping[Op, Op]
) -> Iterator[tuple[int, Gradient]]:
    """By the operand's place, and over all the op's dimensions. `values` has the op's and its operands'."""
    if isinstance(op, Cast | Broadcast) and op.source.dtype.is_floating_point:
        yield 0, sweep.widened(gradient, op.source.dtype)
    elif isinstance(op, Elementwise) and op.derivative:
        found = op.derivative(*map(sweep.term, (gradient.value, *(values[x] for x in (op, *op.operands)))))
        for place, term in enumerate(found if isinstance(found, tuple) else [found]):
            if term is not None:
                yield place, gradient._replace(value=term.op).only_where(*filter(None, [term.condition]))


def support(sweep: Sweep, op: Op) -> list[Op]:
    """New conditions, outside which an old value is zero because it is an exponential of a masked score."""
    found, pending, seen = [], [(op, 0.0)], set[tuple[Op, float]]()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        value, outside = item
        if is_call(value, "where"):
            condition, first, second = value.operands
            for holds, kept, other in (True, first, second), (False, second, first):
                if uniform_value(other) == outside:
                    pending.append((kept, outside))
                    if outside:
                        found.append(
                            sweep.new[condition] if holds else sweep.apply("invert", sweep.new[condition])
                        )
        elif is_call(value, "exp", "exp2") and not outside:
            pending.append((value.operands[0], -math.inf))
        else:
            pending += ((x, outside) for x in _absorbing(value, outside))
    return found


def _absorbing(op: Op, number: float) -> tuple[Op, ...]:
    """The operands that make the op 0, or -inf, by being so themselves."""
    if isinstance(op, Cast | Broadcast) or is_call(op, "add" if number else "mul"):
        return op.operands
    if number and is_call(op, "mul", "div"):
        pairs = [op.operands, op.operands[::-1]][: 1 + is_call(op, "mul")]
        return tuple(x for x, factor in pairs if (uniform_value(factor) or 0) > 0)
    return op.operands[:1] if is_call(op, "sub" if number else "div") else ()
