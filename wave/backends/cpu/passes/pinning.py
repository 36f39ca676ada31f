"""Fixes the order of an inner loop whose accumulators nearly fill the registers.

LLVM moves loads up to hide their latency, runs out of registers and spills accumulators, which can halve the
loop's speed. A core that executes out of order hides that latency itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from ....ir.core import Block, Op, Program, RegionOp, postorder
from ....ir.dtypes import i1
from ....ops.loop import Reduction
from ....passes.base import Pass
from ....targets.cpu import CpuTarget
from ....targets.dots import BF16_BY_FMA
from ..ops import Dot, Pinned, Prefetch

_CROWDED = 0.5  # the share of the registers that accumulate


def pin_accumulators(program: Program, target: CpuTarget) -> Program:
    return _Pin(program, target).run() if target.features[0] == "x86_64" else program


class _Pin(Pass):
    def __init__(self, program: Program, target: CpuTarget) -> None:
        super().__init__(program)
        self.target = target

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, Reduction) and (order := self._order(op.body)):
            return self.copy_region(op, partial(self._pinned, op.body, order))
        return self.copy(op)

    def _order(self, body: Block) -> list[Op] | None:
        """One accumulator after another, each with what it needs, if the registers suffice for that."""
        registers, inside = self.target.vector_registers, set(body.ops)
        # A vector of bools is a mask, which may lie in a register in any of several forms.
        widths = {x.type.layout.width * x.dtype.itemsize * (x.dtype != i1) for x in body.yields}
        if len(body.yields) < _CROWDED * registers or widths != {self.target.vector_bytes}:
            return None
        effects = [op for op in body.ops if op.has_effect or isinstance(op, RegionOp)]
        if not all(isinstance(op, Prefetch) for op in effects) or not inside.issuperset(body.yields):
            return None
        if any(isinstance(op, Dot) and op.instruction == BF16_BY_FMA for op in body.ops):
            return None  # its halves take registers that the count does not see
        order = [op for op in postorder([*effects, *body.yields], lambda x: x not in inside) if op in inside]
        return order if _most_live(order, body) <= registers else None

    def _pinned(self, body: Block, order: Sequence[Op], *arguments: Op) -> list[Op]:
        self.new.update(zip(body.arguments, arguments))
        for op in order:
            self.copy_ops([op])
            if op in body.yields:
                self.new[op] = self.add(Pinned(op.type, (self.new[op],)))
        return [self.new[x] for x in body.yields]


def _most_live(order: Sequence[Op], body: Block) -> int:
    """Of the vectors. One from before the loop stays for all its trips."""
    own = {*order, *body.arguments}
    uses = Counter(x for x in (*(x for op in order for x in op.operands), *body.yields) if x.dims)
    live = most = len(uses.keys() - set(order))
    for op in order:
        uses.subtract(op.operands)
        live += bool(op.dims) - sum(bool(x.dims) and x in own and not uses[x] for x in set(op.operands))
        most = max(most, live)
    return most
