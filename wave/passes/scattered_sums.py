"""Lets atomics add to a value, where they would add to zeros that the value is added to afterwards.

    total = zeros(...)                                  write(product, result)
    atomic_add(rows, total, at=...)          becomes    atomic_add(rows, result, at=...)
    write(product + read(total), result)

That is the gradient of a table that is both multiplied and looked up. It saves two passes over the table.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..ir.core import Buffer, Op, Program, uses
from ..ir.dtypes import i1
from ..ir.shapes import Shapes
from ..ops.elementwise import broadcast, is_call, unbroadcast, uniform_value
from ..ops.indexed import atomic_of
from ..ops.memory import Clear, Read, Write, write
from .base import Pass
from .canonicalize import canonicalize


class _Sum(NamedTuple):
    atomics: list[Op]
    read: Read
    addition: Op
    home: Buffer
    """The memory that the sum is written to, if the atomics can go there, or else their own."""


def scatter_into_sums(program: Program, shapes: Shapes) -> Program:
    while found := next(_sums(program, shapes), None):
        program = canonicalize(_Reorder(program, found).run())
    return program


def _sums(program: Program, shapes: Shapes) -> Iterator[_Sum]:
    ops = program.body.ops

    def accesses(buffer: Buffer) -> list[Op]:
        return [op for op in program.body.walk() if buffer in (op.reads, op.writes) and type(op) is not Clear]

    for buffer in (op.buffer for op in ops if isinstance(op, Clear) and op.buffer not in shapes.strides):
        found = accesses(buffer)
        if {*map(atomic_of, found[:-1])} != {"add"} or not set(found) <= set(ops):
            continue
        *atomics, read = found
        if type(read) is not Read:
            continue
        addition = next((op for op in ops if read in op.operands), read)
        if (
            uses(program.body)[read] > 1
            or not is_call(addition, "add")
            or len(addition.dims) > len(read.dims)
        ):
            continue
        homes = (
            op.buffer
            for op in ops
            if type(op) is Write and unbroadcast(op.value) is addition and uniform_value(op.mask)
            if op.buffer.dims == buffer.dims and accesses(op.buffer) == [op]
        )
        yield _Sum(atomics, read, addition, next(homes, buffer))


class _Reorder(Pass):
    def __init__(self, program: Program, found: _Sum) -> None:
        super().__init__(program)
        self.found = found

    def rewrite(self, op: Op) -> Op:
        atomics, read, addition, home = self.found
        if op.writes in (read.buffer, home) and not (isinstance(op, Clear) and op.buffer == home):
            return self.omitted()
        if op is not addition:
            return self.copy(op)
        (term,) = (self.new[x] for x in op.operands if x is not read)
        self.add(write(term, self.constant(True, i1), home))
        for atomic in atomics:
            self.copy(atomic, buffer=home)
        return self.add(broadcast(self.copy(read, buffer=home), op.dims))
