"""Copies a large product's operand to aligned rows, in a launch of its own, if its rows are not.

A GPU takes an unaligned row one element at a time. The copy does so once; the product would for each tile.
"""

from __future__ import annotations

from dataclasses import replace

from ....analysis.workload import Workload
from ....ir.builder import Builder
from ....ir.core import Buffer, Op, Program, postorder, without
from ....ir.dtypes import i1
from ....ir.launch import ALIGNMENT, padded_shape
from ....ir.shapes import Shapes, contiguous_strides
from ....ops.elementwise import POINTWISE
from ....ops.leaves import constant
from ....ops.memory import Read, read, write
from ....ops.mma import own_dims
from ....passes.base import Pass
from ....passes.launches import LaunchProgram
from ....schedule.constraints import Requests

_WORTH_A_LAUNCH = 1 << 32  # multiply-adds: fewer take about as long as a launch
_WORTH_A_COPY = 512  # uses of each element: four tiles' worth


def realign_operands(program: Program, shapes: Shapes) -> tuple[list[LaunchProgram], Program, Shapes]:
    """The launches that copy, the program that reads the copies, and the shapes with theirs."""
    workload, copies = Workload(program, shapes.sizes), dict[Buffer, Buffer]()
    for product in (op for op in workload.mmas if workload.points(op.space) >= _WORTH_A_LAUNCH):
        own = [dim for factor in product.inputs for dim in own_dims(product, factor)]
        for op in postorder(product.operands, lambda x: not isinstance(x, POINTWISE)):
            is_reused = workload.points(without(product.space, op.dims)) >= _WORTH_A_COPY
            # A row's scale, say, is too small a part of the operand to matter.
            is_matrix = all(not set(op.dims).isdisjoint(dims) for dims in (product.contracted, own))
            if type(op) is Read and is_reused and is_matrix and op.buffer not in program.written():
                along = shapes.unit_dim(op.buffer)
                if along and shapes.sizes[along] >= ALIGNMENT and not _is_aligned(op.buffer, shapes):
                    dims = (*without(op.buffer.dims, (along,)), along)
                    copies[op.buffer] = Buffer(
                        f"aligned copy of {op.buffer.name}", dims, op.dtype, is_padded=True
                    )
    if not copies:
        return [], program, shapes
    strides = {
        x: contiguous_strides(padded_shape(x, [*map(shapes.static_size, x.dims)])) for x in copies.values()
    }
    alignment = shapes.alignment._replace(
        rows=shapes.alignment.rows.union(strides),
        small=shapes.alignment.small.union(copy for x, copy in copies.items() if x in shapes.alignment.small),
    )
    launches = [LaunchProgram(_copying(program, *pair), Requests(), (pair[1],)) for pair in copies.items()]
    shapes = replace(shapes, strides={**shapes.strides, **strides}, alignment=alignment)
    return launches, _ReadCopies(program, copies).run(), shapes


def _is_aligned(buffer: Buffer, shapes: Shapes) -> bool:
    return buffer in shapes.alignment.whole and buffer not in shapes.alignment.shifted


def _copying(program: Program, source: Buffer, copy: Buffer) -> Program:
    builder = Builder([copy], program.location)
    builder.add(write(builder.add(read(source)), builder.add(constant(True, i1)), copy))
    return Program(program.name, builder.finish())


class _ReadCopies(Pass):
    def __init__(self, program: Program, copies: dict[Buffer, Buffer]) -> None:
        super().__init__(program)
        self.copies = copies

    def rewrite(self, op: Op) -> Op:
        if type(op) is Read and op.buffer in self.copies:
            return self.copy(op, buffer=self.copies[op.buffer])
        return self.copy(op)
