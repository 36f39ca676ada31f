"""The gradients of pointwise ops, and what a mask of -inf makes of a pointwise value."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..ir.core import Buffer, Op, Program, RegionOp
from ..ops.elementwise import Broadcast, Cast, Elementwise, is_call, uniform_value
from ..ops.memory import Write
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


def filled_values(program: Program) -> set[Op]:
    """Those that may hold an infinity of the kernel's own: a mask's fill, or a peak's first value."""
    filled, holding = set[Op](), set[Buffer]()

    def visit(ops: Sequence[Op]) -> None:
        for op in ops:
            if isinstance(op, RegionOp):
                filled.update(x for x, init in zip(op.iter_args, op.init_args) if init in filled)
                visit(op.body.ops)
            elif isinstance(op, Write):  # a backward keeps a loop's first values among its checkpoints
                holding.update([op.buffer] if op.value in filled else [])
            elif op.reads in holding:
                filled.add(op)
            elif isinstance(op, Cast | Broadcast) or is_call(op, "add", "sub", "neg", "mul", "div", "where"):
                filled.update([] if filled.isdisjoint(op.operands) else [op])
            elif uniform_value(op) in (-math.inf, math.inf):
                filled.add(op)

    visit(program.body.ops)
    return filled


def beside_a_fill(sweep: Sweep, op: Op, place: int, filled: Collection[Op]) -> list[Op]:
    """Where a factor or divisor has a gradient. A temperature gets none from the scores that are masked."""
    is_scale = is_call(op, "mul") or (is_call(op, "div") and place == 1)
    if is_scale and (scaled := op.operands[1 - place]) in filled:
        return [(~(sweep.term(sweep.new[scaled]).call("abs") == math.inf)).op]
    return []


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
