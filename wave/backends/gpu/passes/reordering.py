"""Writes a large product's result in the order of its tiles, and reorders it in a launch of its own.

A convolution's tile may run along the batch and the filters. With channels first, neither is contiguous in
the result, and each element would take a sector of memory to itself.
"""

from __future__ import annotations

from collections.abc import Mapping

from ....analysis.workload import Workload
from ....ir.core import Buffer, Op, Program, postorder, without
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import POINTWISE, uniform_value
from ....ops.indexed import Gather
from ....ops.memory import Write
from ....ops.mma import Mma, own_dims
from ....passes.base import Pass
from ....passes.fission import with_buffers
from ....passes.launches import LaunchProgram
from ....schedule.constraints import Requests
from .realign import WORTH_A_TRANSPOSE, copying

_SHORTEST_SIDE = 16  # a thinner product, such as a depthwise one, follows its memory anyway
_WORTH_A_LAUNCH = 1 << 20  # elements of the result


def reorder_results(launch: LaunchProgram, shapes: Shapes) -> tuple[list[LaunchProgram], Shapes]:
    """The launches in order, and the shapes with those of the results as they are first written."""
    program, copies = launch.program, dict[Buffer, Buffer]()
    workload = Workload(program, shapes.sizes)
    touched = [site.op.reads or site.op.writes for site in workload.sites]
    for op in program.body.ops:
        is_whole = type(op) is Write and uniform_value(op.mask) and touched.count(op.buffer) == 1
        if isinstance(op, Write) and is_whole and (along := _better_row(op, workload, shapes)):
            dims = (*without(op.buffer.dims, (along,)), along)
            copies[op.buffer] = Buffer(f"{op.buffer.name} before reordering", dims, op.buffer.dtype)
    if not copies:
        return [launch], shapes
    first = launch._replace(
        program=_ToCopies(program, copies).run(), partials=(*launch.partials, *copies.values())
    )
    rest = (LaunchProgram(copying(program, copy, buffer), Requests()) for buffer, copy in copies.items())
    return [first, *rest], with_buffers(shapes, copies.values())


def _better_row(op: Write, workload: Workload, shapes: Shapes) -> Dim | None:
    """A side of the product's tiles, if the memory is contiguous along neither."""
    products = [x for x in _sources(op.value) if isinstance(x, Mma)]
    if len(products) != 1 or workload.points(products[0].space) < WORTH_A_TRANSPOSE:
        return None
    if workload.points(op.buffer.dims) < _WORTH_A_LAUNCH:
        return None
    (product,) = products
    factors = sorted(product.inputs, key=lambda x: any(isinstance(y, Gather) for y in _sources(x)))
    sides = [max(own_dims(product, x), key=shapes.sizes.__getitem__, default=None) for x in factors]
    has_tiles = all(dim in op.buffer.dims and shapes.sizes[dim] >= _SHORTEST_SIDE for dim in sides)
    is_across = has_tiles and shapes.unit_dim(op.buffer) not in sides
    return sides[0] if is_across and product.a.dtype.itemsize <= 2 else None


def _sources(value: Op) -> list[Op]:
    return postorder([value], lambda x: not isinstance(x, POINTWISE))


class _ToCopies(Pass):
    def __init__(self, program: Program, copies: Mapping[Buffer, Buffer]) -> None:
        super().__init__(program)
        self.copies = copies

    def rewrite(self, op: Op) -> Op:
        copy = op.writes and self.copies.get(op.writes)
        return self.copy(op, buffer=copy) if copy else self.copy(op)
