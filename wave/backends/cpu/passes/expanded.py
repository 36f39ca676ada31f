"""Reads an expanded tensor without the dimensions along which its stride is 0, where arithmetic takes it.

It is then a broadcast, as if the kernel had been given the tensor before `expand`.
"""

from __future__ import annotations

from ....ir.core import Op, Program, Type, union, without
from ....ir.dtypes import i1
from ....ir.shapes import Shapes
from ....ops.elementwise import Cast, Elementwise
from ....ops.indexed import Gather, plain_indexing
from ....ops.memory import Read
from ....passes.base import Pass
from ....passes.canonicalize import remove_dead_code


def unexpand_reads(program: Program, shapes: Shapes) -> Program:
    if not any(0 in strides for strides in shapes.strides.values()):
        return program
    return remove_dead_code(_Unexpand(program, shapes).run())


class _Unexpand(Pass):
    def __init__(self, program: Program, shapes: Shapes) -> None:
        super().__init__(program)
        self.shapes, self.written = shapes, program.written()
        self.smaller: dict[Op, Op] = {}
        """For some old values, a new one with fewer dimensions that broadcasts to them."""

    def rewrite(self, op: Op) -> Op:
        if type(op) is Read and op.buffer not in self.written and all(map(self.shapes.largest, op.dims)):
            strides = zip(op.buffer.dims, self.shapes.strides.get(op.buffer, ()))
            if same := [dim for dim, stride in strides if stride == 0 and self.shapes.largest(dim) > 1]:
                operands = self.constant(True, i1), *[self.constant(0)] * len(same)
                type_, indexing = Type(without(op.dims, same), op.dtype), plain_indexing(op.buffer.dims, same)
                self.smaller[op] = self.add(Gather(type_, operands, buffer=op.buffer, indexing=indexing))
        elif isinstance(op, Elementwise | Cast) and not self.smaller.keys().isdisjoint(op.operands):
            operands = tuple(self.smaller.get(x) or self.new[x] for x in op.operands)
            dims = tuple(dim for dim in op.dims if dim in union(*(x.dims for x in operands)))
            new = self.add(op.replace(type=Type(dims, op.dtype), operands=operands))
            if dims == op.dims:
                return new
            self.smaller[op] = new
        return self.copy(op)
