"""Lets scatters add to a value, where they would add to zeros that the value is added to afterwards.

    total = zeros(...)                                  write(product, result)
    atomic_add(rows, total, at=...)          becomes    atomic_add(rows, result, at=...)
    write(product + read(total), result)

That is the gradient of a table that is both multiplied and looked up. It saves two passes over the table.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..analysis.sites import sites
from ..ir.core import Buffer, Op, Program, RegionOp, postorder, uses
from ..ir.dtypes import i1
from ..ir.shapes import Shapes
from ..ops.elementwise import POINTWISE, Broadcast, Cast, broadcast, is_call, unbroadcast, uniform_value
from ..ops.indexed import Gather, Scatter, atomic_of
from ..ops.loop import GetResult
from ..ops.memory import Clear, Read, Write, write
from .base import Pass
from .canonicalize import canonicalize
from .tasks import ops_within
from .ties import is_sum


class _Sum(NamedTuple):
    scatters: list[Op]
    """Atomics, or loops that only add to the zeros."""
    read: Read
    addition: Op
    home: Buffer
    """The memory that the sum is written to, if the scatters can go there, or else their own."""


def scatter_into_sums(program: Program, shapes: Shapes) -> Program:
    while found := next(_sums(program, shapes), None):
        program = canonicalize(_Reorder(program, found).run())
    return program


def _sums(program: Program, shapes: Shapes) -> Iterator[_Sum]:
    ops = program.body.ops

    def touching(buffer: Buffer) -> list[Op]:
        found = (op for op in ops if any(buffer in (x.reads, x.writes) for x in ops_within(op)))
        return [op for op in found if not isinstance(op, Clear)]

    for buffer in (op.buffer for op in ops if isinstance(op, Clear) and op.buffer not in shapes.strides):
        if len(found := touching(buffer)) < 2:
            continue
        *scatters, read = found
        if type(read) is not Read or not all(_only_adds(op, buffer, program) for op in scatters):
            continue
        addition = next((op for op in ops if read in op.operands), read)
        if (
            uses(program.body)[read] > 1
            or not is_call(addition, "add")
            or len(addition.dims) > len(read.dims)
            or not _may_join(addition, read)
        ):
            continue
        homes = (
            op.buffer
            for op in ops
            if type(op) is Write and unbroadcast(op.value) is addition and uniform_value(op.mask)
            if op.buffer.dims == buffer.dims and touching(op.buffer) == [op]
        )
        yield _Sum(scatters, read, addition, next(homes, buffer))


def _may_join(addition: Op, read: Read) -> bool:
    """Each scatter would be rounded to the other term's digits. Only a sum of 32 bits or more expects that.

    People gather small updates in zeros so that a large weight does not swallow them one by one.
    """
    (term,) = (x for x in addition.operands if x is not read)
    sums: set[Op] = set()
    for op in postorder([term], lambda x: not isinstance(x, POINTWISE)):
        has = [x in sums for x in op.operands]
        is_combined = isinstance(op, Cast | Broadcast) or is_call(op, "add", "sub", "neg")
        is_scaled = is_call(op, "mul", "div", "where") and any(has)
        if is_sum(op) or isinstance(op, GetResult) or is_scaled or (is_combined and all(has)):
            sums.add(op)
    return not read.dtype.is_floating_point or (term in sums and read.dtype.itemsize >= 4)


def _only_adds(op: Op, buffer: Buffer, program: Program) -> bool:
    """Whether all that the op does is add to the memory, and it would add the same at any later time."""
    if not isinstance(op, RegionOp):
        return atomic_of(op) == "add"
    written, counts = program.written(), uses(program.body)
    accesses = [x for x in op.body.walk() if x.has_effect or x.reads in written]
    if op.init_args or any(buffer not in (x.reads, x.writes) for x in accesses):
        return False
    match accesses:
        case [Gather() as old, Scatter(atomic=None) as new]:
            is_same_place = (old.indexing, old.positions) == (new.indexing, new.positions)
            is_sum = is_call(new.value, "add") and old in new.value.operands
            return (
                is_same_place
                and is_sum
                and counts[old] == counts[new.value] == 1
                and _are_together(op, old, new)
            )
    return {*map(atomic_of, accesses)} == {"add"}


def _are_together(loop: RegionOp, *ops: Op) -> bool:
    return len({site.parents for site in sites(loop.body) if site.op in ops}) == 1


class _Reorder(Pass):
    def __init__(self, program: Program, found: _Sum) -> None:
        super().__init__(program)
        self.found = found

    def rewrite(self, op: Op) -> Op:
        scatters, read, addition, home = self.found
        if self.sites[op].parents:
            return self._at_home(op)
        if op in scatters or (
            op.writes in (read.buffer, home) and not (isinstance(op, Clear) and op.buffer == home)
        ):
            return self.omitted()
        if op is not addition:
            return self.copy(op)
        (term,) = (self.new[x] for x in op.operands if x is not read)
        self.add(write(term, self.constant(True, i1), home))
        for scatter in scatters:
            self._at_home(scatter)
        return self.add(broadcast(self._at_home(read), op.dims))

    def _at_home(self, op: Op) -> Op:
        is_access = self.found.read.buffer in (op.reads, op.writes)
        return self.copy(op, buffer=self.found.home) if is_access else self.copy(op)
