"""Lets a launch have fewer workers than workgroups: worker w takes workgroups w, w + workers, and so on."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import Op, Program
from ....ir.launch import ceil_div
from ....ops.integers import as_int, as_op
from ....ops.leaves import WorkerId, WorkgroupId, parameter
from ....ops.loop import POSITION, add_loop
from ....passes.base import Pass


def loop_over_workgroups(program: Program) -> Program:
    return _Loop(program).run()


class _Loop(Pass):
    workgroup: Op

    def run(self) -> Program:
        builder = self.builder
        leaves = WorkerId(POSITION, ()), parameter("workers"), parameter("workgroups")
        worker, workers, workgroups = (as_int(builder, builder.add(op)) for op in leaves)

        def body(turn: Op) -> Sequence[Op]:
            self.workgroup = as_op(builder, as_int(builder, turn) * workers + worker)
            return self.copy_block(self.program.body)

        add_loop(
            builder, (as_op(builder, 0), as_op(builder, ceil_div(workgroups - worker, workers))), 1, (), body
        )
        return Program(self.program.name, builder.finish())

    def rewrite(self, op: Op) -> Op:
        return self.workgroup if isinstance(op, WorkgroupId) else self.copy(op)
