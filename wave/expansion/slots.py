"""Loop slots that are too large for registers, and live in scratch."""

from __future__ import annotations

from ..ir.core import Op, Program, tree
from ..ops.loop import Reduction
from ..ops.memory import Stage
from ..schedule.plan import Plan
from ..transforms.base import PlannedPass
from .trees import is_kept


def scratch_slots(plan: Plan, loop: Reduction) -> list[int]:
    """The loop's slots that live in scratch, in the order in which they are updated.

    Large ones go first: they tend to depend on the old values of small ones, not the reverse.
    """
    slots = [i for i, slot in enumerate(loop.iter_args) if not plan.is_resident(slot)]
    return sorted(slots, key=lambda i: -len(loop.init_args[i].dims))


def protect_slots(program: Program, plan: Plan) -> Program:
    return _ProtectSlots(program, plan).run()


class _ProtectSlots(PlannedPass[Plan]):
    """Slots are updated in place, in turn. A yield that needs an overwritten one is computed first."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if not isinstance(op, Reduction):
            return super().rewrite(op, operands)

        def body(position: Op, *iter_args: Op) -> list[Op]:
            yields = self.copy_block(op.body, position, *iter_args)
            overwritten: set[Op] = set()
            for slot in scratch_slots(self.plan, op):
                value = yields[slot]
                if overwritten.intersection(tree([value], lambda v: is_kept(self.plan, v))):
                    yields[slot] = self.builder.add(Stage(value.type, (value,)))
                overwritten.add(iter_args[slot])
            return yields

        return self.copy_loop(op, operands, body)
