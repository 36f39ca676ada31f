"""Makes one launch do the work of many calls, the *items* of `Kernel.foreach`.

The items' workgroups are numbered one after another. A workgroup searches a table for its item, and reads
from that item's row what a plain launch is given as parameters: sizes, strides and where each tensor lies.
The table holds each item's first workgroup, in `MOST_ITEMS` places, and then the rows.
"""

from __future__ import annotations

from typing import Any

from ..ir.core import Buffer, Op, Program, Type
from ..ir.dtypes import i1, i32, i64
from ..ir.launch import ALIGNMENT, Source
from ..ir.shapes import Shapes
from ..ops.elementwise import cast
from ..ops.integers import Int, as_int, as_op
from ..ops.leaves import Parameter, WorkgroupId
from ..ops.registers import Load
from ..passes.base import Pass
from ..targets.target import Target

MOST_ITEMS = 1 << 10  # in one launch: the search takes a dependent load for each bit
_OF_AN_ITEM = ("size", "stride", "offset", "tile")


class ListShapes(Shapes):
    """What holds for every item of a list."""


def table_for(target: Target) -> Buffer:
    """A device that gets copies of tensors has addresses of 32 bits, and may lack wider integers."""
    return Buffer("table of items", ("entries of the table",), i32 if target.copies_tensors else i64)


def tensors_of(program: Program) -> list[Buffer]:
    """The buffers of which each item has its own."""
    return [x for x in program.buffers() if not x.is_scratch and x.contents is None]


def columns_of(program: Program) -> list[Source]:
    """What a row holds. First come the distances from each binding to the item's tensor."""
    parameters = (op.source for op in program.body.walk() if isinstance(op, Parameter))
    distances = [Source("distance", buffer.name) for buffer in tensors_of(program)]
    return [*distances, *dict.fromkeys(x for x in parameters if x.kind in _OF_AN_ITEM)]


def unit_of_distance(buffer: Buffer, target: Target) -> int:
    """In bytes. Where vectors must be aligned, it is their size, so that the compiler knows that they are."""
    return ALIGNMENT if target.aligns_vectors else buffer.dtype.itemsize


def look_up_items(program: Program, target: Target) -> Program:
    """Takes a program on register tiles."""
    return _LookUp(program, target).run()


class _LookUp(Pass):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program)
        self.target, builder = target, self.builder
        workgroup = self.add(WorkgroupId(Type((), i64), ()))
        item: Int = 0
        for bit in reversed(range(MOST_ITEMS.bit_length() - 1)):
            later = item + (1 << bit)
            has_begun = self.apply("le", self._entry(later), workgroup)
            item = as_int(
                builder, self.apply("where", has_begun, as_op(builder, later), as_op(builder, item))
            )
        self.workgroup = self.apply("sub", workgroup, self._entry(item))
        columns = columns_of(program)
        self.row = {x: self._entry(item * len(columns) + (MOST_ITEMS + i)) for i, x in enumerate(columns)}

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, WorkgroupId):
            return self.workgroup
        if isinstance(op, Parameter) and op.source in self.row:
            return self.row[op.source]
        buffer = op.reads or op.writes
        if buffer is None or (distance := self.row.get(Source("distance", buffer.name))) is None:
            return self.copy(op)
        access: Any = op  # each back end has kinds of its own
        elements = unit_of_distance(buffer, self.target) // buffer.dtype.itemsize
        offset = as_int(self.builder, distance) * elements + as_int(self.builder, self.new[access.offset])
        return self.copy(op, offset=as_op(self.builder, offset))

    def _entry(self, place: Int) -> Op:
        table = table_for(self.target)
        address = self.constant(True, i1), self.constant(0), as_op(self.builder, place)
        return self.add(cast(self.add(Load(Type((), table.dtype), address, table)), i64))
