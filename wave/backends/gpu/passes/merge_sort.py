"""The launches that sort long rows of keys in memory. Their length is a power of two.

The first sorts short runs, each in a workgroup. Each of the others merges pairs of runs: a key's place is
that in its own run, plus the number of keys before it in the other, which it finds by bisection.
"""

from __future__ import annotations

from dataclasses import replace

from ....ir.core import NO_VALUE, Buffer, Op, Program, Type, union
from ....ir.dtypes import Number, i1, limits
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import broadcast
from ....ops.indexed import Gather, Scatter, Take, plain_indexing
from ....ops.leaves import index, size
from ....ops.memory import Sorted, read
from ....passes.base import Pass
from ....passes.canonicalize import canonicalize
from ....passes.fission import with_buffers
from ....passes.launches import LaunchProgram
from ....schedule.constraints import Requests

_RUN_BITS = 12  # on an H100, a further level in a workgroup takes about as long as a merge
_RUN, _LEVELS = "keys of a run", "levels of sorting a run"


def merge_sort(kernel: Program, keys: Buffer, shapes: Shapes) -> tuple[list[LaunchProgram], Buffer, Shapes]:
    """The launches, the buffer that they leave the rows in, and the shapes with all that they add."""
    along = keys.dims[-1]
    runs, bits = f"runs of {along}", shapes.largest(along).bit_length() - 1
    sizes = {runs: 1 << bits - _RUN_BITS, _RUN: 1 << _RUN_BITS, _LEVELS: _RUN_BITS}
    source, spare = keys._replace(name=f"more {keys.name}"), keys
    shapes = with_buffers(replace(shapes, sizes={**shapes.sizes, **sizes}), [source])
    launches = [LaunchProgram(_Sorting(kernel, keys, source, shapes).runs(runs), Requests(), (source,))]
    for done in range(_RUN_BITS, bits):
        launches.append(LaunchProgram(_Sorting(kernel, source, spare, shapes).merges(1 << done), Requests()))
        source, spare = spare, source
    return launches, source, shapes


class _Sorting(Pass):
    """Makes a program from nothing. Only its name and place are the kernel's."""

    def __init__(self, kernel: Program, source: Buffer, destination: Buffer, shapes: Shapes) -> None:
        super().__init__(kernel)
        self.source, self.destination, self.along = source, destination, source.dims[-1]
        self.length = shapes.static_size(self.along)

    def runs(self, runs: Dim) -> Program:
        within = self.add(index(_RUN))
        positions = self._with("add", self._with("mul", self.add(index(runs)), 1 << _RUN_BITS), within)
        exists = self._is_in_row(positions)
        keys = self._with("where", exists, self._keys_at(positions, exists), limits(self.source.dtype)[1])
        keys = self.add(broadcast(keys, (*self.source.dims[:-1], runs, _RUN)))
        in_order = self.add(Sorted(keys.type, (keys,), _RUN, levels=_LEVELS))
        operands = in_order, self.constant(True, i1), within
        return self._storing(
            self.add(Take(keys.type, operands, plain_indexing(keys.dims, [_RUN]))), positions, exists
        )

    def merges(self, length: int) -> Program:
        """Of two runs of this length into one."""
        keys, position = self.add(read(self.source)), self.add(index(self.along))
        own = self._with("and", position, -length)
        other = self._with("xor", own, length)
        before = self._count_before(keys, other, length, wins_ties=self._with("lt", other, own))
        return self._storing(
            keys, self._with("add", self._with("and", position, ~length), before), self.constant(True, i1)
        )

    def _count_before(self, keys: Op, start: Op, length: int, wins_ties: Op) -> Op:
        """In the run from `start`. A version for any size may find that the row has no such run."""
        exists, found = self._is_in_row(start), start
        for step in (*(length >> n for n in range(1, length.bit_length())), 1):
            other = self._keys_at(self._with("add", found, step - 1), exists)
            is_tied = self._with("and", wins_ties, self._with("eq", other, keys))
            is_before = self._with("or", self._with("lt", other, keys), is_tied)
            found = self._with("where", is_before, self._with("add", found, step), found)
        return self._with("where", exists, self._with("sub", found, start), 0)

    def _is_in_row(self, position: Op) -> Op:
        return (
            self.constant(True, i1) if self.length else self._with("lt", position, self.add(size(self.along)))
        )

    def _keys_at(self, positions: Op, exists: Op) -> Op:
        dims, indexing = self.source.dims, plain_indexing(self.source.dims, [self.along])
        type = Type(union(dims[:-1], positions.dims), self.source.dtype)
        return self.add(Gather(type, (exists, positions), self.source, indexing))

    def _storing(self, keys: Op, positions: Op, exists: Op) -> Program:
        indexing = plain_indexing(self.destination.dims, [self.along])
        self.add(Scatter(NO_VALUE, (keys, exists, positions), self.destination, indexing))
        return canonicalize(Program(self.program.name, self.builder.finish()))

    def _with(self, function: str, *operands: Op | Number) -> Op:
        return self.apply(function, *(x if isinstance(x, Op) else self.constant(x) for x in operands))
