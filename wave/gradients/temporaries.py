"""The memories and dimensions that a backward makes for itself, and how it reaches them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from ..errors import user_location
from ..ir.core import NO_VALUE, Buffer, Op, Type, union
from ..ir.dtypes import DType, i1
from ..ir.layout import Dim
from ..ops.indexed import Gather, Indexing, Scatter, plain_indexing
from ..ops.leaves import constant
from ..ops.memory import Clear, read, write
from ..tracing.size_rules import Definition
from .sweep import Sweep


class Temporaries:
    def __init__(self, sweep: Sweep, dims: Collection[Dim]) -> None:
        """`dims` are the names that are taken."""
        self.sweep, self._dims = sweep, set(dims)
        self.fills: list[Op] = []
        """The ops that make the memories. They come before all others."""
        self.rules: list[Definition] = []

    def memory(self, dims: Sequence[Dim], dtype: DType, is_overwritten: bool = False) -> Buffer:
        buffer = Buffer(f"temporary {len(self.fills)}", tuple(dims), dtype)
        operands = constant(0, dtype), constant(True, i1)
        self.fills += *operands, Clear(NO_VALUE, operands, buffer, is_overwritten)
        self.sweep.written.add(buffer)
        return buffer

    def dim(self, name: str, size: Op) -> Dim:
        """`size` is an expression that is in no program."""
        dim = next(x for i in itertools.count() if (x := name + "'" * i) not in self._dims)
        self._dims.add(dim)
        self.rules.append(
            Definition(dim, size, "the backward", self.sweep.builder.location or user_location())
        )
        return dim

    def store(self, value: Op, buffer: Buffer, at: Mapping[Dim, Op] = {}) -> None:
        """The positions are in range."""
        self.scatter(value, self.sweep.all(()), buffer, plain_indexing(buffer.dims, [*at]), at)

    def load(self, buffer: Buffer, at: Mapping[Dim, Op] = {}) -> Op:
        return self.gather(self.sweep.all(()), buffer, plain_indexing(buffer.dims, [*at]), at)

    def stored(self, value: Op) -> Buffer:
        self.store(value, buffer := self.memory(value.dims, value.dtype, is_overwritten=True))
        return buffer

    def gather(self, in_range: Op, buffer: Buffer, indexing: Indexing, at: Mapping[Dim, Op]) -> Op:
        if indexing == plain_indexing(buffer.dims):
            return self.sweep.add(read(buffer))
        type = Type(union(indexing.reach(at), in_range.dims), buffer.dtype)
        return self.sweep.add(Gather(type, (in_range, *at.values()), buffer, indexing))

    def scatter(
        self,
        value: Op,
        mask: Op,
        buffer: Buffer,
        indexing: Indexing,
        at: Mapping[Dim, Op],
        atomic: str | None = None,
    ) -> None:
        value = self.sweep.converted(value, buffer.dtype)
        if not atomic and indexing == plain_indexing(buffer.dims):
            self.sweep.add(write(value, mask, buffer))
        else:
            self.sweep.add(Scatter(NO_VALUE, (value, mask, *at.values()), buffer, indexing, atomic))
