"""Gives each workgroup bins of its own, where atomics would send many values to few elements.

A locked instruction takes about twenty cycles, and many more when cores want the same cache line. A
workgroup's own bins take plain additions. At its end, those that it has changed go to the tensor by atomics.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ....analysis.crowds import Crowd, crowds
from ....ir.core import Buffer, Op, Program, Type
from ....ir.dtypes import i1
from ....ir.layout import Digit, Layout, Owner
from ....ops.atomics import BITS, neutral
from ....ops.elementwise import Bitcast, Broadcast, Elementwise
from ....ops.integers import Int, greatest, least
from ....ops.leaves import constant
from ....tiling.storage import Extras, Memories, Storage
from ....tiling.sweep import Axis, Spans, View, sweep
from ..schedule.plan import CpuPlan

_MOST_BINS = 1 << 20  # past this they leave the caches, and take much memory on many threads
_UPDATES_PER_BIN = 4  # fewer do not repay clearing the bins and looking through them
_FEWEST_UPDATES = 1 << 12  # fewer take less time than the call does
_BINS = "bins"


def worth_bins(program: Program, plan: CpuPlan) -> list[Crowd]:
    """Those that gain from bins at some of the sizes that the version serves."""
    shapes = plan.shapes

    def smallest(dim: str) -> int:
        return 1 if dim in shapes.dynamic else shapes.sizes[dim]

    return [
        x
        for x in crowds(program)
        if x.may_regroup and x.buffer not in plan.unshared
        if 0 < x.bins(smallest) <= _MOST_BINS
        and x.updates(shapes.largest) >= max(_FEWEST_UPDATES, _UPDATES_PER_BIN * x.bins(smallest))
    ]


class Bins:
    def __init__(self, memories: Memories, found: Sequence[Crowd]) -> None:
        self.memories, self.builder, self.crowds = memories, memories.builder, found
        self.storages: Mapping[Buffer, Storage] = {x.buffer: self._allocate(x) for x in found}

    def are_worthwhile(self) -> Int:
        """1 or 0, for the sizes of the call."""
        size_of = self.memories.size
        answer: Int = 1
        for crowd in self.crowds:
            most = least(crowd.updates(size_of) // _UPDATES_PER_BIN, _MOST_BINS)
            answer = least(answer, greatest(most + 1 - crowd.bins(size_of), 0))
        return answer

    def clear(self) -> None:
        def step(crowd: Crowd, view: View) -> None:
            self.memories.store(self.storages[crowd.buffer], self._empty(crowd, view), view)

        self._for_each_vector(step)

    def hand_over(self) -> None:
        add, memories = self.builder.add, self.memories

        def step(crowd: Crowd, view: View) -> None:
            buffer, own = crowd.buffer, memories.load_tile(self.storages[crowd.buffer], view)
            as_bits = own.type.as_dtype(BITS[own.dtype.itemsize])
            bits = (add(Bitcast(as_bits, (x,))) for x in (own, self._empty(crowd, view)))
            is_changed = add(Elementwise(own.type.as_dtype(i1), tuple(bits), "ne"))
            memories.update(memories.tensor(buffer), crowd.function, [own], view, Extras(is_changed), False)

        self._for_each_vector(step)

    def _allocate(self, crowd: Crowd) -> Storage:
        """As a contiguous copy of the tensor."""
        (_, dims, dtype, *_), memories = crowd.buffer, self.memories
        room = min(crowd.bins(memories.plan.shapes.largest), _MOST_BINS)
        flat = memories.place(Type((_BINS,), dtype), {_BINS: room}, 0, _BINS)
        sizes = [*map(memories.size, dims)]
        strides = {dim: math.prod(sizes[i + 1 :]) for i, dim in enumerate(dims)}
        return replace(flat, dims=dims, strides=strides, unit_dim=self._row(crowd), room={})

    def _row(self, crowd: Crowd) -> str | None:
        shapes = self.memories.plan.shapes
        return next((dim for dim in reversed(crowd.buffer.dims) if shapes.largest(dim) > 1), None)

    def _empty(self, crowd: Crowd, view: View) -> Op:
        (_, dims, dtype, *_), add = crowd.buffer, self.builder.add
        return add(Broadcast(view.type(dims, dtype), (add(constant(neutral(crowd.function, dtype), dtype)),)))

    def _for_each_vector(self, step: Callable[[Crowd, View], None]) -> None:
        for crowd in self.crowds:
            row, width = self._row(crowd), self.memories.plan.width
            unit = Layout.of({row: [Digit(Owner.ELEMENT, width)]} if row else {})
            axes = [
                Axis(dim, width if dim == row else 1, 0, self.memories.size(dim), dim == row, None)
                for dim in crowd.buffer.dims
            ]

            def body(
                spans: Spans, _: Sequence[Op], crowd: Crowd = crowd, unit: Layout = unit
            ) -> Sequence[Op]:
                step(crowd, View(spans, unit))
                return ()

            sweep(self.builder, axes, {}, (), body, interior=False)
