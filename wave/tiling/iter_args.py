"""The iter_args that are too large for registers, and live in scratch."""

from __future__ import annotations

from ..ir.core import Op, Program, RegionOp, postorder
from ..ops.memory import Stage
from ..passes.base import PlannedPass
from ..schedule.plan import Plan
from .trees import is_kept


def carried_in_scratch(plan: Plan, op: RegionOp) -> list[int]:
    """The `res_idx` of each iter_arg that lives in scratch, in the order in which they are updated.

    Large ones go first: they tend to depend on the old values of small ones, not the reverse.
    """
    large = [i for i, iter_arg in enumerate(op.iter_args) if not plan.is_resident(iter_arg)]
    return sorted(large, key=lambda i: -len(op.init_args[i].dims))


def protect_iter_args(program: Program, plan: Plan) -> Program:
    return _Protect(program, plan).run()


class _Protect(PlannedPass[Plan]):
    """Iter_args are updated in place, in turn. A yield that needs an overwritten one is staged first."""

    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, RegionOp):
            return self.copy(op)

        def body(*arguments: Op) -> list[Op]:
            yields, overwritten = self.copy_block(op.body, *arguments), set[Op]()
            for res_idx in carried_in_scratch(self.plan, op):
                value = yields[res_idx]
                if overwritten.intersection(postorder([value], lambda x: is_kept(self.plan, x))):
                    yields[res_idx] = self.add(Stage(value.type, (value,)))
                overwritten.add(self.new[op.iter_args[res_idx]])
            return yields

        return self.copy_region(op, body)
