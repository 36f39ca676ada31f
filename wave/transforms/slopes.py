"""Takes the multiples of `index()` out of positions, so that they become strides.

What is left of a position is often a scalar, or lacks the dimension along the vectors. The access is
then a plain vector load or store at another offset.
"""

from __future__ import annotations

from typing import NamedTuple

from ..ir.core import Op, Program, tree, without
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, Elementwise
from ..ops.indexed import Indexed
from ..ops.leaves import Index, constant_value
from .base import Pass


def extract_slopes(program: Program) -> Program:
    return _Slopes(program).run()


class _Affine(NamedTuple):
    """`rest` plus each slope times the position along its dimension. That holds even if an i64 wraps."""

    rest: Op
    slopes: dict[Dim, Op]


class _Slopes(Pass):
    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if not isinstance(op, Indexed) or not op.indexing.at:
            return super().rewrite(op, operands)
        rests: list[Op] = []
        slopes: dict[tuple[Dim, Dim], Op] = {}
        for dim, position in op.indexing.positions(operands).items():
            rest, found = self._affine(position)
            # A dimension that only a broadcast gave still counts, for an atomic.
            found = dict.fromkeys(without(position.dims, rest.dims), self.constant(0)) | found
            rests.append(rest)
            slopes |= {(dim, step): slope for step, slope in found.items()}
        others = operands[: -len(rests)]
        indexing = op.indexing._replace(slopes=tuple(slopes))
        return self.builder.add(op.replace(operands=(*others, *rests, *slopes.values()), indexing=indexing))

    def _affine(self, position: Op) -> _Affine:
        done: dict[Op, _Affine] = {}
        for op in tree([position], lambda value: not _is_linear(value)):
            if isinstance(op, Index):
                done[op] = _Affine(self.constant(0), {op.dims[0]: self.constant(1)})
            elif _is_linear(op):
                done[op] = self._combined(op, *(done[operand] for operand in op.operands))
            else:
                done[op] = _Affine(op, {})
        return done[position]

    def _combined(self, op: Op, *terms: _Affine) -> _Affine:
        if not isinstance(op, Elementwise):
            return terms[0]
        if op.function == "mul":
            scalar = 1 if op.operands[0].dims else 0
            return self._scaled(terms[1 - scalar], op.operands[scalar])
        last = terms[-1] if op.function == "add" else self._scaled(terms[-1], self.constant(-1))
        if op.function == "neg":
            return last
        slopes = dict(terms[0].slopes)
        for dim, slope in last.slopes.items():
            slopes[dim] = self.apply("add", slopes[dim], slope) if dim in slopes else slope
        return _Affine(self.apply("add", terms[0].rest, last.rest), slopes)

    def _scaled(self, term: _Affine, factor: Op) -> _Affine:
        rest = term.rest if constant_value(term.rest) == 0 else self.apply("mul", term.rest, factor)
        return _Affine(rest, {dim: self.apply("mul", slope, factor) for dim, slope in term.slopes.items()})


def _is_linear(op: Op) -> bool:
    if not op.dims or not isinstance(op, Elementwise):
        return isinstance(op, Broadcast)
    scales = op.function == "mul" and not all(operand.dims for operand in op.operands)
    return scales or op.function in ("add", "sub", "neg")
