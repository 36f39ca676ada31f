"""Turns a take of one position in each row of a product into a reduction, which a loop can do by tiles.

    take(logits - shift, at={V: labels})    becomes    max(where(index(V) == labels, logits, -inf)) - shift

A take needs all of a row at once. A maximum gives the same bits, where a sum would lose the sign of a zero.
"""

from __future__ import annotations

import math

from ..analysis.dependents import cone, dependents
from ..ir.core import Op, Program, Type, postorder, union, without
from ..ir.dtypes import STORAGE_ONLY, i64
from ..ir.shapes import Shapes
from ..ops.elementwise import POINTWISE, broadcast, cast
from ..ops.indexed import Take
from ..ops.leaves import index
from ..ops.memory import Stage
from ..ops.mma import Mma
from ..ops.reduce import Contraction, reduce
from .base import Pass
from .canonicalize import canonicalize
from .formulas import groups


def reduce_picks(program: Program, shapes: Shapes) -> Program:
    picks = {op for op in program.body.ops if isinstance(op, Take) and _is_pick(op, shapes)}
    return canonicalize(_ReducePicks(program, picks).run()) if picks else program


def _is_pick(op: Take, shapes: Shapes) -> bool:
    stage, at = op.source, op.indexing.at
    if type(stage) is not Stage or len(at) != 1 or {*op.dims} != {*without(stage.dims, at)}:
        return False
    if shapes.largest(*at) <= groups.LONGEST_WHOLE:
        return False
    values = cone([stage.source], at)
    return any(isinstance(x, Mma) for x in values) and not any(isinstance(x, Stage) for x in values)


class _ReducePicks(Pass):
    def __init__(self, program: Program, picks: set[Take]) -> None:
        super().__init__(program)
        self.picks = picks

    def rewrite(self, op: Op) -> Op:
        if not (isinstance(op, Take) and op in self.picks):
            return self.copy(op)
        (dim,), (row,) = op.indexing.at, op.source.operands
        # What needs a reduction of the row is computed after the pick, so that the two share a loop.
        late = dependents(self.program.body, lambda x: isinstance(x, Contraction) and dim in x.contracted)
        after = {x for x in cone([row], [dim]) if x in late and isinstance(x, POINTWISE)}
        values = [x for x in postorder([row], lambda x: x not in after) if dim in x.dims]
        if any(not x.dtype.is_floating_point or x.dtype in STORAGE_ONLY for x in values if x not in after):
            return self.copy(op)
        position = self.add(cast(self.new[op.positions[dim]], i64))
        is_picked, picked = self.apply("eq", self.add(index(dim)), position), dict[Op, Op]()
        for x in values:
            if x in after:
                operands = tuple(picked.get(y, self.new[y]) for y in x.operands)
                dims = union(without(x.dims, [dim]), *(y.dims for y in operands))
                picked[x] = self.add(x.replace(type=Type(dims, x.dtype), operands=operands))
            else:
                chosen = self.apply("where", is_picked, self.new[x], self.constant(-math.inf, x.dtype))
                picked[x] = self.add(reduce("maximum", chosen, [dim]))
        return self.add(broadcast(picked[row], op.dims))
