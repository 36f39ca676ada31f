"""Writes out a short loop of rounds, such as a bisection, so that each round can be cut into launches."""

from __future__ import annotations

from dataclasses import replace

from ..ir.core import Block, Op, Program
from ..ir.shapes import Shapes
from ..ops.loop import GetResult, Reduction
from ..ops.scan import Scan
from .base import Pass
from .canonicalize import canonicalize


def rounds_of(loop: Reduction, shapes: Shapes) -> int | None:
    """How often the loop runs, if that is known and its dimension only counts the rounds."""
    dim = loop.body.dim or ""
    only_counts = all(dim not in op.space and not op.has_effect for op in loop.body.walk())
    return shapes.static_size(dim) if only_counts and loop.covers_dim and loop.step == 1 else None


def unrolled(program: Program, loop: Reduction, rounds: int) -> Program:
    return canonicalize(_Unroll(program, loop, rounds).run())


class _Unroll(Pass):
    def __init__(self, program: Program, loop: Reduction, rounds: int) -> None:
        super().__init__(program)
        self.loop, self.rounds, self.carried = loop, rounds, list[Op]()
        self.combiners: dict[Block, Block] = {}
        """This round's own copies. Ops that share a combiner are taken for the results of one scan."""

    def rewrite(self, op: Op) -> Op:
        if op is self.loop:
            self.carried = [self.new[x] for x in self.loop.init_args]
            for position in range(self.rounds)[:: -1 if self.loop.reverse else 1]:
                scans = (x for x in self.loop.body.walk() if isinstance(x, Scan))
                self.combiners = {x.combiner: replace(x.combiner) for x in scans}
                self.carried = self.copy_block(self.loop.body, self.constant(position), *self.carried)
            return op
        if isinstance(op, Scan):
            return self.copy(op, combiner=self.combiners.get(op.combiner, op.combiner))
        return (
            self.carried[op.res_idx]
            if isinstance(op, GetResult) and op.source is self.loop
            else self.copy(op)
        )
