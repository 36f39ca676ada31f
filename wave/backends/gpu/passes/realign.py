"""Copies a large product's operand to aligned rows, in a launch of its own, if its rows are not.

A GPU takes an unaligned row one element at a time. The copy does so once; the product would for each tile.
Likewise a convolution's operands are copied to have their channels last, if a window slides along their rows.
"""

from __future__ import annotations

from dataclasses import replace

from ....analysis.workload import Workload
from ....ir.builder import Builder
from ....ir.core import Buffer, Op, Program, postorder, without
from ....ir.dtypes import i1
from ....ir.launch import ALIGNMENT, padded_shape
from ....ir.layout import Dim
from ....ir.shapes import Shapes, contiguous_strides
from ....ops.elementwise import POINTWISE
from ....ops.indexed import Gather, indexing_of
from ....ops.leaves import constant
from ....ops.memory import Read, read, write
from ....ops.mma import Mma, own_dims
from ....passes.base import Pass
from ....passes.launches import LaunchProgram
from ....schedule.constraints import Requests

_WORTH_A_LAUNCH = 1 << 32  # multiply-adds: fewer take about as long as a launch
WORTH_A_TRANSPOSE = 1 << 28  # likewise: across channels, each element that is read takes a sector
_WORTH_A_COPY = 512  # uses of each element: four tiles' worth


def realign_operands(program: Program, shapes: Shapes) -> tuple[list[LaunchProgram], Program, Shapes]:
    """The launches that copy, the program that reads the copies, and the shapes with theirs."""
    workload, copies = Workload(program, shapes.sizes), dict[Buffer, Buffer]()
    for product in workload.mmas:
        own = [dim for factor in product.inputs for dim in own_dims(product, factor)]
        for op in postorder(product.operands, lambda x: not isinstance(x, POINTWISE)):
            # A row's scale, say, is too small a part of the operand to matter.
            is_matrix = all(not set(op.dims).isdisjoint(dims) for dims in (product.contracted, own))
            if isinstance(op, Read) and is_matrix and op.buffer not in program.written():
                case = workload, shapes, product, op
                if along := _for_channels(*case) or _for_alignment(*case):
                    dims = (*without(op.buffer.dims, (along,)), along)
                    name = f"aligned copy of {op.buffer.name}"
                    copies[op.buffer] = Buffer(name, dims, op.dtype, is_padded=True)
    if not copies:
        return [], program, shapes
    strides = {
        x: contiguous_strides(padded_shape(x, [*map(shapes.static_size, x.dims)])) for x in copies.values()
    }
    alignment = shapes.alignment._replace(
        rows=shapes.alignment.rows.union(strides),
        small=shapes.alignment.small.union(copy for x, copy in copies.items() if x in shapes.alignment.small),
    )
    launches = [LaunchProgram(copying(program, *pair), Requests(), (pair[1],)) for pair in copies.items()]
    shapes = replace(shapes, strides={**shapes.strides, **strides}, alignment=alignment)
    return launches, _ReadCopies(program, copies).run(), shapes


def _for_alignment(workload: Workload, shapes: Shapes, product: Mma, op: Read) -> Dim | None:
    """The dimension along which to copy a plain operand whose rows are not aligned."""
    along, uses = shapes.unit_dim(op.buffer), workload.points(without(product.space, op.dims))
    pays = workload.points(product.space) >= _WORTH_A_LAUNCH and uses >= _WORTH_A_COPY
    suits = type(op) is Read and along and shapes.sizes[along] >= ALIGNMENT
    return along if pays and suits and not _is_aligned(op.buffer, shapes) else None


def _for_channels(workload: Workload, shapes: Shapes, product: Mma, op: Read) -> Dim | None:
    """The product's deepest dimension, if the operand is contiguous only along a shorter one that it sums."""
    deepest, indexing = max(product.contracted, key=shapes.sizes.__getitem__), indexing_of(op)
    axes = dict(zip(op.buffer.dims, indexing.axes))
    row = axes.get(shapes.unit_dim(op.buffer) or "", ())
    movers = {*row, *(step for along, step in indexing.strides if along in row)}
    is_across = not movers.isdisjoint(without(product.contracted, (deepest,)))
    suits = axes.get(deepest) == (deepest,) and deepest in indexing.own and shapes.sizes[deepest] >= ALIGNMENT
    pays = op.dtype.itemsize <= 2 and workload.points(product.space) >= WORTH_A_TRANSPOSE
    return deepest if is_across and suits and pays else None


def _is_aligned(buffer: Buffer, shapes: Shapes) -> bool:
    return buffer in shapes.alignment.whole and buffer not in shapes.alignment.shifted


def copying(program: Program, source: Buffer, copy: Buffer) -> Program:
    builder = Builder([copy], program.location)
    builder.add(write(builder.add(read(source)), builder.add(constant(True, i1)), copy))
    return Program(program.name, builder.finish())


class _ReadCopies(Pass):
    def __init__(self, program: Program, copies: dict[Buffer, Buffer]) -> None:
        super().__init__(program)
        self.copies = copies

    def rewrite(self, op: Op) -> Op:
        if not (isinstance(op, Read) and (copy := self.copies.get(op.buffer))):
            return self.copy(op)
        if isinstance(op, Gather):
            axes = dict(zip(op.buffer.dims, op.indexing.axes))
            return self.copy(
                op, buffer=copy, indexing=op.indexing._replace(axes=(*map(axes.__getitem__, copy.dims),))
            )
        return self.copy(op, buffer=copy)
