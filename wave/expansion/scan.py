"""The loop nest of a scan: a butterfly within each register tile, and a carry from one to the next."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.core import Op
from ..ir.dtypes import i32
from ..ops.elementwise import Broadcast, Elementwise, elementwise
from ..ops.integers import as_op
from ..ops.leaves import Index, constant
from ..ops.registers import Swap
from ..ops.scan import Scan
from .nest import Nest
from .storage import Storage
from .sweep import Spans, View, sweep
from .wave import Wave


class ScanNest(Nest):
    def __init__(self, wave: Wave, op: Scan, target: Storage) -> None:
        super().__init__(wave, op.operands, op.dims, target, scanned=op.dim)
        self.op, self.target = op, target

    def run(self) -> None:
        wave, op, add = self.wave, self.op, self.builder.add
        along = wave.axes(self.shape, [op.dim], shrinks=False)

        def row(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            sized = {**spans, **wave.held_spans(self.shape._replace(held=frozenset([op.dim])), [op.dim])}
            view = View(sized, self.shape.unit)
            unused = (add(constant(0, value.dtype)) for value in op.operands[: op.count])
            sweep(self.builder, along, spans, [self._whole(zero, view) for zero in unused], self._step)
            return ()

        across = wave.axes(self.shape, [dim for dim in op.dims if dim != op.dim], shrinks=True)
        sweep(self.builder, across, wave.held_spans(self.shape, op.dims), (), row)
        self._settle_deferred()

    def _step(self, spans: Spans, before: Sequence[Op]) -> Sequence[Op]:
        """`before` is all that precedes the register tile, at each of its positions."""
        op, add, view = self.op, self.builder.add, View(spans, self.shape.unit)
        tiles = [self._whole(value, view) for value in self._evaluate(op.operands, view)]
        self.builder.location = op.location

        def combine(left: Sequence[Op], right: Sequence[Op]) -> list[Op]:
            def apply(inner: Op, operands: list[Op]) -> Op:
                return add(inner.replace(type=view.type(op.dims, inner.dtype), operands=tuple(operands)))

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
        self.wave.memories.store(
            self.target, where(is_first, prefix, combine(before, prefix))[op.res_idx], view
        )
        return where(is_first, total, combine(before, total))

    def _whole(self, value: Op, view: View) -> Op:
        return self.builder.add(Broadcast(view.type(self.op.dims, value.dtype), (value,)))
