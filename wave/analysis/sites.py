"""Where each op stands in a program."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..ir.core import Block, Op, RegionOp, union
from ..ir.layout import Dim
from ..ops.elementwise import pointwise_cost
from ..ops.indexed import Indexed, Take
from ..ops.loop import Reduction
from ..ops.memory import Read, Sorted, Write
from ..ops.reduce import Contraction
from ..ops.scan import Scan

_SORTING_INSTRUCTIONS = 200  # for each element of a row of some hundreds


class Site(NamedTuple):
    """An op, and the ops whose bodies it is in, outermost first."""

    op: Op
    parents: tuple[RegionOp, ...]

    @property
    def loops(self) -> list[Reduction]:
        return [parent for parent in self.parents if isinstance(parent, Reduction)]

    @property
    def space(self) -> tuple[Dim, ...]:
        """A write under per-row bounds runs over the rows, even if its value does not."""
        rows = [loop.bound_dims for loop in self.loops] if isinstance(self.op, Write) else []
        return union(self.op.space, *rows)

    @property
    def looped(self) -> tuple[Dim, ...]:
        return tuple(loop.body.dim for loop in self.loops if loop.body.dim is not None)

    @property
    def steps(self) -> dict[Dim, int]:
        return {loop.body.dim: loop.step for loop in self.loops if loop.body.dim and loop.step}

    @property
    def sliced(self) -> tuple[Dim, ...]:
        """The dimensions that an access takes at the position of their own loop, as in `wave.loop`."""
        if not isinstance(op := self.op, Indexed):
            return ()
        moved = {dim for dim, _ in op.indexing.strides}
        own = {(loop.body.dim, loop.position) for loop in self.loops if loop.step == 1}
        return tuple(dim for dim, at in op.positions.items() if (dim, at) in own and dim not in moved)

    @property
    def instructions(self) -> int:
        """Per point of its space, if nothing were vectorized."""
        if isinstance(self.op, Sorted):
            return _SORTING_INSTRUCTIONS
        if isinstance(self.op, Scan):
            return sum(map(pointwise_cost, self.op.combiner.ops))
        return 1 if isinstance(self.op, Contraction | Read | Write | Take) else pointwise_cost(self.op)


def sites(block: Block, parents: tuple[RegionOp, ...] = ()) -> Iterator[Site]:
    for op in block.ops:
        yield Site(op, parents)
        if isinstance(op, RegionOp):
            yield from sites(op.body, (*parents, op))
