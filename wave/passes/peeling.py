"""Lowers bounds as `bounds.py` does, and also peels the innermost loops that a back end chooses.

The tiles that are whole for every row get a loop of their own, with no masks, between one for the tiles
before them and one for those after. In causal attention only the tiles on the diagonal keep their masks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..analysis.multiples import Multiples
from ..ir.core import Op, RegionOp
from ..ops.loop import Reduction, add_results
from .base import AnyPlan
from .bounds import Bounds, LowerBounds


class PeelBounds(LowerBounds[AnyPlan], ABC):
    @abstractmethod
    def gains_from_peeling(self, loop: Reduction) -> bool: ...

    def _peels(self, loop: Reduction) -> bool:
        is_innermost = not any(isinstance(op, RegionOp) for op in loop.body.ops)
        return is_innermost and not (loop.reverse or loop.early_exit) and self.gains_from_peeling(loop)

    def rounded_down(self, position: Op, multiple: int) -> Op:
        return self.apply(
            "mul", self.apply("quotient", position, self.constant(multiple)), self.constant(multiple)
        )

    def rewrite(self, op: Op) -> Op:
        return self.bounded_loop(op) if isinstance(op, Reduction) and self._peels(op) else super().rewrite(op)

    def loops_between(self, bounds: Bounds, first: Op, last: Op) -> Op:
        if not self._peels(bounds.loop):
            return super().loops_between(bounds, first, last)
        step, inits = bounds.loop.step or 1, [self.new[x] for x in bounds.loop.init_args]

        def edge(start: Op, stop: Op, inits: Sequence[Op]) -> Op:
            masks = bounds.rows_differ
            return self.loop_between(bounds, start, stop, masks, init_args=inits, is_edge=not masks)

        earliest_stop, latest_start = self.widest(bounds.stop, bounds.start, ())
        begin = self.apply("add", latest_start, self.constant(step - 1))
        begin = self.constant(0) if bounds.starts_at_zero else self.rounded_down(begin, step)
        end = self.apply("maximum", begin, self.rounded_down(earliest_stop, step))
        starts_whole = not bounds.rows_differ and Multiples().divides(step, self.new[bounds.loop.start])
        if not (bounds.starts_at_zero or starts_whole):
            inits = add_results(self.builder, edge(first, self.apply("minimum", begin, last), inits))
        interior = self.loop_between(bounds, begin, end, masks=False, init_args=inits)
        return edge(end, last, add_results(self.builder, interior))
