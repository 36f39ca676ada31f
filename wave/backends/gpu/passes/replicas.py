"""Spreads atomics over copies of their memory, where many values would meet in few elements.

A GPU's cache does the atomics on one line one after another. So one launch empties the copies, the kernel
sends neighbouring values to different ones, and a last launch joins them and sends that to the memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ....analysis.crowds import Crowd, crowds
from ....ir.builder import Builder
from ....ir.core import NO_VALUE, Buffer, Op, Program, without
from ....ir.dtypes import computed_in, i1, i64
from ....ir.shapes import Shapes
from ....ops.atomics import neutral
from ....ops.elementwise import cast
from ....ops.indexed import Scatter, plain_indexing
from ....ops.leaves import constant, index
from ....ops.memory import read, write
from ....ops.reduce import REFERENCES, reduce
from ....passes.base import Pass
from ....passes.fission import with_buffers
from ....passes.launches import LaunchProgram
from ....schedule.constraints import Requests
from ....schedule.powers import power_of_two_below

_ELEMENTS = 1 << 16  # in all the copies: enough lines for every slice of the cache
_MOST_ELEMENTS = 1 << 24  # the same, at the largest sizes that the version serves
_UPDATES_PER_ELEMENT = 8  # of the copies: with fewer, emptying and joining them takes as long
_WORTH_TWO_LAUNCHES = 1 << 17  # updates
_FEWEST_COPIES = 4


def spread_atomics(launch: LaunchProgram, shapes: Shapes) -> tuple[list[LaunchProgram], Shapes]:
    """The launches in order, and the shapes with those of the copies."""
    program, copies, before, after = launch.program, dict[Buffer, Buffer](), [], []
    for crowd in crowds(program):
        if crowd.may_regroup and (count := _count(crowd, shapes)) >= _FEWEST_COPIES:
            dim = f"copies {len(shapes.strides)} of {crowd.buffer.name}"
            copies[crowd.buffer] = copy = Buffer(dim, (dim, *crowd.buffer.dims), crowd.buffer.dtype)
            shapes = with_buffers(replace(shapes, sizes={**shapes.sizes, dim: count}), [copy])
            before.append(LaunchProgram(_emptying(program, crowd, copy), Requests(), (copy,)))
            after.append(LaunchProgram(_joining(program, crowd, copy), Requests()))
    if not copies:
        return [launch], shapes
    return [*before, launch._replace(program=_ToCopies(program, copies, shapes).run()), *after], shapes


def _count(crowd: Crowd, shapes: Shapes) -> int:
    updates, bins = crowd.updates(shapes.sizes.__getitem__), crowd.bins(shapes.sizes.__getitem__)
    has_rows = all(without(x.op.space, crowd.buffer.dims) for x in crowd.sites)
    if not (bins and has_rows and updates >= _WORTH_TWO_LAUNCHES and crowd.function in REFERENCES):
        return 0
    most = min(_ELEMENTS, updates // _UPDATES_PER_ELEMENT) // bins
    return power_of_two_below(min(most, _MOST_ELEMENTS // crowd.bins(shapes.largest)))


def _emptying(program: Program, crowd: Crowd, copy: Buffer) -> Program:
    builder = Builder([copy], program.location)
    empty = builder.add(constant(neutral(crowd.function, copy.dtype), copy.dtype))
    builder.add(write(empty, builder.add(constant(True, i1)), copy))
    return Program(program.name, builder.finish())


def _joining(program: Program, crowd: Crowd, copy: Buffer) -> Program:
    builder, buffer = Builder([crowd.buffer], program.location), crowd.buffer
    parts = builder.add(cast(builder.add(read(copy)), computed_in(copy.dtype)))
    joined = builder.add(reduce(crowd.function, parts, copy.dims[:1]))
    operands = builder.add(cast(joined, copy.dtype)), builder.add(constant(True, i1))
    builder.add(Scatter(NO_VALUE, operands, buffer, plain_indexing(buffer.dims), crowd.function))
    return Program(program.name, builder.finish())


class _ToCopies(Pass):
    def __init__(self, program: Program, copies: Mapping[Buffer, Buffer], shapes: Shapes) -> None:
        super().__init__(program)
        self.copies, self.sizes = copies, shapes.sizes

    def rewrite(self, op: Op) -> Op:
        if not (isinstance(op, Scatter) and (copy := self.copies.get(op.buffer))):
            return self.copy(op)
        dim, rows = copy.dims[0], max(without(op.space, op.buffer.dims), key=self.sizes.__getitem__)
        place = self.apply("and", self.add(index(rows)), self.constant(self.sizes[dim] - 1, i64))
        indexing = op.indexing._replace(axes=((dim,), *op.indexing.axes), at=(dim, *op.indexing.at))
        positions = {dim: place, **self.on_new_operands(op).positions}
        return self.copy(op, buffer=copy, indexing=indexing, positions=positions)
