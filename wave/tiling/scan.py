"""The loop nest of a scan: a butterfly within each register tile, and a carry from one to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..ir.core import Block, Op
from ..ir.dtypes import DType, f32, f64, i32
from ..ops.elementwise import POINTWISE, Broadcast, Elementwise, cast, elementwise
from ..ops.integers import as_op
from ..ops.leaves import Constant, Index, Parameter, constant
from ..ops.memory import Read, Stage, Write
from ..ops.registers import Swap
from ..ops.scan import Scan
from ..schedule.plan import Plan
from .nest import Nest
from .sweep import Spans, View, sweep


def write_in_step(stage: Stage, block: Block, uses: Counter[Op], plan: Plan) -> Write | None:
    """The write that is all that a staged scan is for, if the scan's nest can make it and need no scratch."""
    following, seen = set[Op]([stage]), Counter[Op]()
    for op in block.ops[block.ops.index(stage) + 1 :]:
        seen.update(op.operands)
        follows = not following.isdisjoint(op.operands)
        if type(op) is Write:
            is_all = all(seen[x] == uses[x] for x in following)
            return op if follows and is_all and {*op.space} == {*op.buffer.dims} == {*stage.dims} else None
        is_inlined = isinstance(op, (*POINTWISE, Constant, Parameter, Index)) or type(op) is Read
        if not is_inlined or (follows and plan.is_resident(op)):
            return None
        if follows:
            following.add(op)
    return None


class ScanLoops:
    def __init__(self, nest: Nest, op: Scan, keep: Callable[[Op, View], None], has_fast_f64: bool) -> None:
        """`nest` computes the scan's operands, and `keep` takes each register tile of its result."""
        self.nest, self.state, self.builder, self.shape = nest, nest.state, nest.builder, nest.shape
        self.op, self.keep = op, keep
        floats = [x.dtype for x in op.values if x.dtype.is_floating_point]
        self.is_widened = has_fast_f64 and floats == [f32] and op.float_functions <= {"add", "mul", "where"}
        """Whether a running sum or product of f32 is kept in f64, as PyTorch does on a CPU."""
        self.is_compensated = op.is_float_sum and not self.is_widened
        """Otherwise a running sum's carry comes with what rounding has left out of it."""

    def run(self) -> None:
        state, op, add = self.state, self.op, self.builder.add
        along = state.axes(self.shape, [op.dim], shrinks=False)

        def row(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            sized = {**spans, **state.held_spans(self.shape._replace(held=frozenset([op.dim])), [op.dim])}
            view = View(sized, self.shape.unit)
            zeros = (add(constant(0, self._working(value.dtype))) for value in op.values)
            carried = [self._whole(zero, view) for zero in zeros] * (1 + self.is_compensated)
            sweep(self.builder, along, spans, carried, self._step)
            return ()

        across = state.axes(self.shape, [dim for dim in op.dims if dim != op.dim], shrinks=True)
        sweep(self.builder, across, state.held_spans(self.shape, op.dims), (), row)
        self.nest.settle_deferred()

    def _step(self, spans: Spans, carried: Sequence[Op]) -> Sequence[Op]:
        """`carried` begins with all that precedes the register tile, at each of its positions."""
        op, add, view = self.op, self.builder.add, View(spans, self.shape.unit)
        values = self.nest.evaluate(op.operands, view)
        self.builder.location = op.location
        tiles = [self._whole(add(cast(x, self._working(x.dtype))), view) for x in values]

        def apply(inner: Op, operands: Sequence[Op]) -> Op:
            type = view.type(op.dims, self._working(inner.dtype))
            return add(inner.replace(type=type, operands=tuple(operands)))

        def combine(left: Sequence[Op], right: Sequence[Op]) -> list[Op]:
            return op.combine(left, right, tiles[op.count :], apply)

        def where(condition: Op, a: Sequence[Op], b: Sequence[Op]) -> list[Op]:
            return [add(Elementwise(x.type, (condition, x, y), "where")) for x, y in zip(a, b)]

        # In blocks that double in length: each position's scan of its block, and the whole block's result.
        prefix = total = tiles[: op.count]
        position = add(Index(view.type((op.dim,), i32), ()))
        for distance in (1 << level for level in range(spans[op.dim].size.bit_length() - 1)):
            bit = add(elementwise("and", position, add(constant(distance, i32))))
            is_upper = add(elementwise("ne", bit, add(constant(0, i32))))
            other = [add(Swap(x.type, (x,), op.dim, distance)) for x in total]
            prefix = where(is_upper, combine(other, prefix), prefix)
            total = combine(where(is_upper, other, total), where(is_upper, total, other))

        # The function need not have an identity, so the first tile does without a carry.
        is_first = add(elementwise("lt", as_op(self.builder, spans[op.dim].offset), as_op(self.builder, 1)))
        result = where(is_first, prefix, combine(carried[: op.count], prefix))[op.res_idx]
        self.keep(add(cast(result, op.dtype)), view)
        if not self.is_compensated:
            return where(is_first, total, combine(carried, total))
        nothing = [self._whole(add(constant(0, x.dtype)), view) for x in tiles]
        exact = [*zip([*total, *tiles[op.count :]], nothing)]
        carry = op.combine_compensated(self.builder, carried, exact, apply)
        return where(is_first, [*total, *nothing[: op.count]], carry)

    def _working(self, dtype: DType) -> DType:
        return f64 if self.is_widened and dtype == f32 else dtype

    def _whole(self, value: Op, view: View) -> Op:
        return self.builder.add(Broadcast(view.type(self.op.dims, value.dtype), (value,)))
