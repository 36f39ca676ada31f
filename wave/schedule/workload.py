"""What a traced kernel asks of each dimension."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..ir.core import Block, Op, Program, union, without
from ..ir.layout import Dim
from ..ops.elementwise import pointwise_cost
from ..ops.loop import Reduction
from ..ops.memory import Read, Write
from ..ops.mma import Mma
from ..ops.reduce import Contraction


class Site(NamedTuple):
    """An op, and the loops around it."""

    op: Op
    loops: tuple[Reduction, ...]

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
    def instructions(self) -> int:
        """Per point of its space, if nothing were vectorized."""
        return 1 if isinstance(self.op, Contraction | Read | Write) else pointwise_cost(self.op)


class Workload:
    def __init__(self, program: Program, sizes: Mapping[Dim, int]) -> None:
        self.sizes = sizes
        self.sites = list(sites(program.body))
        self.dims = union(*(site.space + site.looped for site in self.sites))
        self.loops = [site.op for site in self.sites if isinstance(site.op, Reduction)]
        self.looped = union([loop.body.dim for loop in self.loops if loop.body.dim is not None])
        self.contractions = [site.op for site in self.sites if isinstance(site.op, Contraction)]
        self.contracted = union(*(op.contracted for op in self.contractions))
        mmas = (op for op in self.contractions if isinstance(op, Mma))
        self.mmas = sorted(mmas, key=lambda op: -self.points(op.space))
        self.serial = self._serial_dims()
        """Dimensions that workgroups cannot share, each with the reason."""

    def points(self, dims: tuple[Dim, ...]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def work(self, lacking: Dim | None = None) -> int:
        return sum(s.instructions * self.points(s.space) for s in self.sites if lacking not in s.space)

    def held_dims(self) -> tuple[Dim, ...]:
        """Dimensions that some loop carries whole from one tile to the next."""
        carried = union(*(init.dims for loop in self.loops for init in loop.init_args))
        return tuple(dim for dim in carried if dim in self.serial and dim not in self.looped)

    def _serial_dims(self) -> dict[Dim, str]:
        reasons = dict.fromkeys(self.contracted, "the kernel reduces over it")
        reasons |= dict.fromkeys(self.looped, "the kernel loops over it")
        touches = Counter(site.op.reads or site.op.writes for site in self.sites)
        for site in self.sites:
            buffer = site.op.writes
            if buffer is None:
                continue
            # Workgroups along a dimension that a buffer lacks all meet at the same elements.
            if touches[buffer] > 1:
                for dim in without(self.dims, buffer.dims):
                    reasons.setdefault(
                        dim, f"`{buffer.name}` lacks it, and is written and also read or rewritten"
                    )
            rows_apart = union(*(loop.bound_dims for loop in site.loops if loop.body.dim in buffer.dims))
            for dim in without(site.space, buffer.dims + rows_apart):
                reasons.setdefault(dim, f"`{buffer.name}` lacks it, and every row of it writes there")
        return reasons


def sites(block: Block, loops: tuple[Reduction, ...] = ()) -> Iterator[Site]:
    for op in block.ops:
        yield Site(op, loops)
        if isinstance(op, Reduction):
            yield from sites(op.body, (*loops, op))
