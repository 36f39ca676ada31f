"""Moves the loads that lead a loop with products into the trip before, to just after their values' last use.

They are a row's statistics, in attention's backward. No TMA brings them, and a thread would wait for memory.
"""

from __future__ import annotations

from itertools import takewhile

from .....ir.core import Op, Program, RegionOp, postorder
from .....ir.dtypes import DType
from .....ops.integers import as_int
from .....ops.loop import Reduction
from .....ops.registers import Load
from ...ops import bytes_per_thread
from ...passes.look_ahead import LookAhead
from .ops import WarpgroupMma

_MOST_BYTES_AHEAD = 192  # in one thread's registers


def load_a_trip_ahead(program: Program, counter: DType) -> Program:
    return _LoadAhead(program, counter).run()


class _LoadAhead(LookAhead):
    def rewrite(self, op: Op) -> Op:
        loads = self._leading_loads(op) if isinstance(op, Reduction) else []
        return self._with_loads_carried(op, loads) if isinstance(op, Reduction) and loads else self.copy(op)

    def _leading_loads(self, loop: Reduction) -> list[Op]:
        ops, inside = loop.body.ops, set(loop.body.ops)
        kinds = {type(op) for op in ops}
        if loop.runs_at_most_once or WarpgroupMma not in kinds or any(issubclass(x, RegionOp) for x in kinds):
            return []

        def follows_position(load: Op) -> bool:
            sources = postorder(load.operands, lambda x: x not in inside)
            return not any(x in loop.iter_args or (x in inside and x.reads) for x in sources)

        leading = takewhile(lambda op: not op.has_effect, ops)
        loads = [op for op in leading if isinstance(op, Load) and not self.builder.is_pinned(op)]
        loads = [op for op in loads if follows_position(op) and op not in loop.body.yields]
        return [*loads] if sum(map(bytes_per_thread, loads)) <= _MOST_BYTES_AHEAD else []

    def _with_loads_carried(self, loop: Reduction, loads: list[Op]) -> Op:
        new, ops = self.on_new_operands(loop), loop.body.ops
        start, stop = (as_int(self.builder, x) for x in new.controls)
        last_uses = {load: next(op for op in reversed(ops) if load in op.operands) for load in loads}

        def body(position: Op, *iter_args: Op) -> list[Op]:
            self.new.update(zip((*loop.body.arguments, *loads), (position, *iter_args)))
            following, ahead = self.following(new, as_int(self.builder, position)), dict[Op, Op]()
            for op in (op for op in ops if op not in loads):
                self.copy_ops([op])
                done = [load for load in loads if last_uses[load] is op]
                ahead.update(zip(done, map(self.add, self.at(loop, following, done))))
            return [*(self.new[x] for x in loop.body.yields), *(ahead[load] for load in loads)]

        first = map(self.add, self.at(loop, start, loads, self.is_before(start, stop)))
        return self.copy_region(loop, body, init_args=[*new.init_args, *first])
