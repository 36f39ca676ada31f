"""Takes the multiples of `index()` out of positions, so that they become strides.

In `read(x, at={W: 2 * index(OW) + start})`, W gets a stride of 2 along OW, and the position `start`.
What is left is often a scalar, as here, or lacks the dimension along the vectors. The access is then a
plain vector load or store at another offset.
"""

from __future__ import annotations

from typing import NamedTuple

from ..ir.core import Op, Program, postorder, without
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, Elementwise
from ..ops.indexed import Indexed
from ..ops.leaves import Index, constant_value
from .base import Pass
from .canonicalize import remove_dead_code


def extract_strides(program: Program) -> Program:
    return remove_dead_code(_ExtractStrides(program).run())


class _Affine(NamedTuple):
    """`rest` plus each stride times the position along its dimension. That holds even if an i64 wraps."""

    rest: Op
    strides: dict[Dim, Op]


class _ExtractStrides(Pass):
    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, Indexed) or not op.indexing.at:
            return self.copy(op)
        rests: dict[Dim, Op] = {}
        strides: dict[tuple[Dim, Dim], Op] = {}
        for dim, position in self.on_new_operands(op).positions.items():
            rests[dim], found = self._affine(position)
            # A dimension that does not move the position gets a stride of 0: an atomic repeats along it.
            found = dict.fromkeys(without(position.dims, rests[dim].dims), self.constant(0)) | found
            strides |= {(dim, step): stride for step, stride in found.items()}
        indexing = op.indexing._replace(strides=tuple(strides))
        return self.copy(op, positions=rests, strides=strides, indexing=indexing)

    def _affine(self, position: Op) -> _Affine:
        done: dict[Op, _Affine] = {}
        for op in postorder([position], lambda value: not _is_linear(value)):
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
        strides = dict(terms[0].strides)
        for dim, stride in last.strides.items():
            strides[dim] = self.apply("add", strides[dim], stride) if dim in strides else stride
        return _Affine(self.apply("add", terms[0].rest, last.rest), strides)

    def _scaled(self, term: _Affine, factor: Op) -> _Affine:
        rest = term.rest if constant_value(term.rest) == 0 else self.apply("mul", term.rest, factor)
        return _Affine(rest, {dim: self.apply("mul", stride, factor) for dim, stride in term.strides.items()})


def _is_linear(op: Op) -> bool:
    if not op.dims or not isinstance(op, Elementwise):
        return isinstance(op, Broadcast)
    scales = op.function == "mul" and not all(operand.dims for operand in op.operands)
    return scales or op.function in ("add", "sub", "neg")
