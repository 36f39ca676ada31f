"""Gives narrow products to a CPU's dot-product instructions.

`mma(a, b)` of bf16 becomes a `DotMma` of `Words(a)` and `Words(b)`, each word two neighbours along K.
"""

from __future__ import annotations

import math

from ....ir.core import Op, Program, Type, without
from ....ir.dtypes import i8, i32, u8
from ....ops.elementwise import bitcast, broadcast, cast
from ....ops.mma import Mma
from ....passes.base import PlannedPass
from ....passes.canonicalize import remove_dead_code
from ....targets.dots import DotInstruction
from ..ops import DotMma, Word, Words
from ..schedule.plan import CpuPlan

_TOP_BIT = {u8: 128, i8: -128}


def use_dots(program: Program, plan: CpuPlan) -> Program:
    return remove_dead_code(_UseDots(program, plan).run())


class _UseDots(PlannedPass[CpuPlan]):
    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, Mma) or (found := self.plan.dot(op)) is None:
            return self.copy(op)
        add, (dot, word), operands = self.add, found, self.on_new_operands(op).operands
        if dot.terms == 2:
            return self._product(op, dot, word, *(add(cast(x, dot.factors[0])) for x in operands))
        # If a byte must change its signedness, it is `b`'s: the factor along the vectors, which is packed
        # anyway, or else the larger, since `a` must then be summed.
        vector_dim, sizes = self.plan.vector_dim_of(op), self.plan.shapes.sizes
        a, b = sorted(
            operands, key=lambda x: (vector_dim in x.dims, math.prod(map(sizes.__getitem__, x.dims)))
        )
        (wanted,) = set(dot.factors) - {a.dtype} or {a.dtype}
        if b.dtype == wanted:
            return self._product(op, dot, word, a, b)
        # Flipping its top bit gives a byte the other signedness by adding c, and ab = a(b + c) - ac.
        top_bit = self.constant(_TOP_BIT[wanted], wanted)
        flipped = self.apply("xor", add(bitcast(b, wanted)), top_bit)
        factors = a, add(broadcast(top_bit, op.contracted))
        sums = op.replace(type=Type(without(a.dims, op.contracted), op.dtype), operands=factors)
        excess = self._product(sums, dot, word, *factors) if self.plan.vector_dim_of(sums) else add(sums)
        return self.apply("sub", self._product(op, dot, word, a, flipped), excess)

    def _product(self, op: Mma, dot: DotInstruction, word: Word, a: Op, b: Op) -> Op:
        ordered = (a, b) if a.dtype == dot.factors[0] else (b, a)
        # Where the instruction flushes subnormals, each side's exponents are watched.
        words = tuple(
            self.add(Words(x.type.as_dtype(i32), (x,), word, side if dot.flushes else None))
            for side, x in enumerate(ordered)
        )
        return self.add(DotMma(op.type, words, op.contracted, masked=op.masked, dot=dot, word=word))
