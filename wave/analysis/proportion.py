"""Which values may be stored whole, with memory staying in proportion to the arguments and results.

Attention's row sums may, since the queries have all their dimensions. Its scores may not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..ir.core import Op, Program, without
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.elementwise import POINTWISE
from ..ops.indexed import indexing_of
from ..ops.memory import Read, Write
from ..ops.mma import Mma
from ..ops.reduce import Reduce

_MOST_GROWTH = 4  # a product's result that outgrows its factors by more is cheaper to compute than to fetch


class Proportion:
    def __init__(self, program: Program, shapes: Shapes) -> None:
        self.shapes, self.buffers = shapes, program.buffers()
        accesses = (op for op in program.body.walk() if isinstance(op, Read | Write))
        self.memories = [*dict.fromkeys(x for op in accesses for x in (op.buffer.dims, indexing_of(op).dims))]
        self.large: set[Op] = set()
        """The values outside loops that must be computed by tiles wherever they are needed."""
        for op in program.body.ops:
            if self._is_large(op):
                self.large.add(op)

    def holder(self, dims: Sequence[Dim]) -> tuple[Dim, ...] | None:
        """The dimensions of a memory that has all of these."""
        long = {dim for dim in dims if self.shapes.largest(dim) > 1}
        return next((memory for memory in self.memories if long <= set(memory)), None)

    def is_outweighed(self, dims: Sequence[Dim]) -> bool:
        """Whether in every call some memory has as many elements, whatever its dimensions are."""
        return self.holder(dims) is not None or any(self._holds(x, dims) >= 1 for x in self.memories)

    def room_for(self, dims: Sequence[Dim]) -> float:
        """How many such values have as many elements as all of the memories, at the least."""
        return sum(self._holds(buffer.dims, dims) for buffer in self.buffers)

    def points(self, dims: Sequence[Dim]) -> int:
        return math.prod(self.shapes.sizes[dim] for dim in dims)

    def _holds(self, memory: Sequence[Dim], dims: Sequence[Dim]) -> float:
        least = (
            1 if (size := self.shapes.static_size(dim)) is None else size for dim in without(memory, dims)
        )
        return math.prod(least) / max(1, math.prod(map(self.shapes.largest, without(dims, memory))))

    def _is_large(self, op: Op) -> bool:
        if self.holder(op.dims) is None:
            return True
        if isinstance(op, Mma):
            return self.points(op.dims) > _MOST_GROWTH * sum(self.points(x.dims) for x in op.inputs)
        is_same_size = isinstance(op, Reduce) and all(self.shapes.largest(dim) == 1 for dim in op.contracted)
        return (is_same_size or isinstance(op, POINTWISE)) and not self.large.isdisjoint(op.operands)
