"""Turns per-row loop bounds into one range for the wave's tile, and masks.

Afterwards a loop's start and stop are scalars within its dimension. Its tiles are cut to that
range, so bounds that do not differ among a wave's rows need no mask at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.core import Op, Program, union, without
from ..ir.dtypes import Number, i64
from ..ir.layout import Dim
from ..ir.rewrite import Rewriter
from ..ops.elementwise import Cast, broadcast, cast, elementwise
from ..ops.leaves import constant, constant_value, index, size
from ..ops.loop import Reduction, add_loop
from ..ops.memory import Write
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce, identity, reduce
from ..schedule.plan import Plan


def lower_bounds(program: Program, plan: Plan) -> Program:
    return _LowerBounds(program, plan).run()


class _Bounds(NamedTuple):
    """Of an open loop. A row with an empty range has start = size and stop = 0."""

    dim: Dim
    start: Op
    stop: Op
    starts_at_zero: bool
    row_is_live: Op | None
    """Whether the row has a position in the current tile; None if the wave's rows all agree."""


class _LowerBounds(Rewriter):
    def __init__(self, program: Program, plan: Plan) -> None:
        super().__init__(program)
        self.plan = plan
        self.open: list[_Bounds] = []

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if isinstance(op, Reduction) and not op.covers_dim:
            return self._loop(op, operands)
        if isinstance(op, Reduce):
            operands = (self._masked(operands[0], op, op.space, identity(op.function, op.dtype)),)
        elif isinstance(op, Mma):
            operands = self._masked_factors(op, *operands)
        elif isinstance(op, Write):
            operands = operands[0], self._write_mask(op, operands[1]), *operands[2:]
        return super().rewrite(op, operands)

    def _loop(self, loop: Reduction, operands: tuple[Op, ...]) -> Op:
        dim, step = loop.body.dim, loop.step
        assert dim is not None and step is not None
        zero, whole = self.builder.add(constant(0, i64)), self.builder.add(size(dim))
        start, stop = (
            self._apply("minimum", self._apply("maximum", bound, zero), whole) for bound in operands[:2]
        )
        some = self._apply("lt", start, stop)
        start, stop = self._apply("where", some, start, whole), self._apply("where", some, stop, zero)
        rows_differ = any(self.plan.extents({})[row] != 1 for row in loop.bound_dims)

        def body(position: Op, *iter_args: Op) -> list[Op]:
            end = self._apply("add", position, self.builder.add(constant(step, i64)))
            live = self._apply(
                "lt", self._apply("maximum", start, position), self._apply("minimum", stop, end)
            )
            self.open.append(
                _Bounds(dim, start, stop, constant_value(operands[0]) == 0, live if rows_differ else None)
            )
            yields = self.copy_block(loop.body, position, *iter_args)
            self.open.pop()
            if not rows_differ:
                return yields
            kept = (self._apply("where", live, new, old) for new, old in zip(yields, iter_args))
            return [self.builder.add(broadcast(value, old.dims)) for value, old in zip(kept, iter_args)]

        first, last = self._widest(start, stop, ())
        first = zero if constant_value(operands[0]) == 0 else first
        return add_loop(self.builder, (first, last), step, operands[2:], body, dim)

    def _widest(self, start: Op, stop: Op, kept: Sequence[Dim]) -> tuple[Op, Op]:
        """The bounds that cover every row along the dimensions that are not kept."""
        dims = without(start.dims, kept)
        if not dims:
            return start, stop
        return self.builder.add(reduce("minimum", start, dims)), self.builder.add(
            reduce("maximum", stop, dims)
        )

    def _live(self, bounds: _Bounds, kept: Sequence[Dim]) -> Op | None:
        start, stop = self._widest(bounds.start, bounds.stop, kept)
        if bounds.row_is_live is None or not start.dims:
            return None
        position = self.builder.add(index(bounds.dim))
        before_stop = self._apply("lt", position, stop)
        return (
            before_stop
            if bounds.starts_at_zero
            else self._apply("and", self._apply("le", start, position), before_stop)
        )

    def _masked(self, x: Op, op: Contraction, kept: Sequence[Dim], neutral: Number) -> Op:
        if isinstance(x, Cast) and neutral == 0:
            # Masked before it is rounded, it may be the very value that a sum takes too.
            return self.builder.add(cast(self._masked(x.operands[0], op, kept, neutral), x.dtype))
        for bounds in self.open:
            if bounds.dim in x.dims and set(op.contracted) & {bounds.dim, *bounds.start.dims}:
                live = self._live(bounds, kept)
                if live is not None:
                    x = self._apply("where", live, x, self.builder.add(constant(neutral, x.dtype)))
        return x

    def _masked_factors(self, op: Mma, a: Op, b: Op) -> tuple[Op, Op]:
        """One operand takes every row's bounds; the other is masked as far as its dimensions allow."""
        rows = union(*(bounds.start.dims for bounds in self.open if bounds.dim in op.contracted))
        first = len(without(rows, a.dims)) <= len(without(rows, b.dims))
        return self._masked(a, op, op.space if first else a.dims, 0), self._masked(
            b, op, b.dims if first else op.space, 0
        )

    def _write_mask(self, op: Write, mask: Op) -> Op:
        space = union(op.space, *(bounds.start.dims for bounds in self.open))
        for bounds in self.open:
            live = self._live(bounds, space) if bounds.dim in space else bounds.row_is_live
            mask = mask if live is None else self._apply("and", mask, live)
        # Each row writes for itself, so the mask must name the rows even where it is all true.
        return self.builder.add(broadcast(mask, union(mask.dims, without(space, op.space))))

    def _apply(self, function: str, *operands: Op) -> Op:
        return self.builder.add(elementwise(function, *operands))
