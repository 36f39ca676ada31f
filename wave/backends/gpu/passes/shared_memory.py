"""Lays buffers out in a GPU's shared memory. Those that are never live together take turns in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ....ir.core import Block, Buffer, Op, Program, RegionOp
from ....ir.dtypes import DType
from ....ops.mma import Mma
from ..schedule.plan import GpuPlan
from ..tiling.storage import SharedBudget, arena_of
from .pipelining import pipeline_loops

_DEPTHS_ALONE = 6, 4


class _Life(NamedTuple):
    first: int
    last: int
    home: Op | None
    """The innermost loop around all its accesses."""

    def meets(self, other: _Life) -> bool:
        # Within one loop, taking turns would cost barriers in every iteration.
        same_loop = self.home is not None and self.home is other.home
        return same_loop or (self.first <= other.last and other.first <= self.last)


class SharedMemory(NamedTuple):
    places: dict[Buffer, range]
    total: int
    overlapping: set[tuple[Buffer, Buffer]]
    rotating: set[Buffer]
    """The buffers that have several slots."""


def pipeline_within_budget(
    program: Program, plan: GpuPlan, budget: SharedBudget
) -> tuple[Program, SharedMemory]:
    """Pipelines as deeply as asked, or as leaves room for a second workgroup, or else as fits at all."""
    target, named = plan.target, {buffer.name: buffer for buffer in program.buffers() if buffer.is_scratch}
    sizes = {
        named[name]: size for name, size in budget.sizes.items() if isinstance(name, str) and name in named
    }
    is_async, whole = target.copies_asynchronously, budget.limit
    share = whole - target.shared_bytes // 2 * budget.shares_processor
    # With two products in an iteration, the barrier before each already frees the other's operands.
    bodies = (op.body.ops for op in program.body.walk() if isinstance(op, RegionOp))
    usual = 3 if is_async or all(sum(isinstance(x, Mma) for x in ops) < 2 for ops in bodies) else 2
    deepest = (plan.pipeline_depth, is_async, whole) if plan.pipeline_depth else (usual, is_async, share)
    # With few workgroups, only their own loads can hide the memory's latency.
    is_alone = is_async and not plan.pipeline_depth and plan.tile_count <= target.processors
    deeper = [(depth, True, whole) for depth in _DEPTHS_ALONE if is_alone]
    # Even with no more slots it may not fit: stores move up in the loop, so their buffers live longer.
    for depth, copies, limit in (
        *deeper,
        deepest,
        (2, is_async, whole),
        (2, False, whole),
        (1, False, whole),
    ):
        pipelined, slots = pipeline_loops(program, depth, sizes, copies, plan.shapes.counter)
        memory = _lay_out(pipelined, plan, sizes, slots)
        if memory.total <= limit:
            break
    assert memory.total <= whole
    return pipelined, memory


def _lay_out(
    program: Program, plan: GpuPlan, sizes: Mapping[Buffer, int], slots: Mapping[Buffer, int]
) -> SharedMemory:
    """In the order of `sizes`, each buffer takes the first gap among those that are live with it."""
    lives, places = _lives(program), dict[Buffer, range]()
    ends: Counter[DType | None] = Counter()
    overlapping: set[tuple[Buffer, Buffer]] = set()
    for buffer in (buffer for buffer in sizes if buffer in lives):
        arena, start, size = arena_of(plan, buffer.dtype), 0, sizes[buffer] * slots.get(buffer, 1)
        others = {x: place for x, place in places.items() if arena_of(plan, x.dtype) == arena}
        for other, taken in sorted(others.items(), key=lambda item: item[1].start):
            if lives[other].meets(lives[buffer]) and start + size > taken.start:
                start = max(start, taken.stop)
        places[buffer], ends[arena] = range(start, start + size), max(ends[arena], start + size)
        for other in (x for x, taken in others.items() if taken.start < start + size and start < taken.stop):
            overlapping |= {(buffer, other), (other, buffer)}
    return SharedMemory(places, ends.total(), overlapping, set(slots))


def _lives(program: Program) -> dict[Buffer, _Life]:
    """A buffer lives through the whole of any loop that has some of its accesses, but not all."""
    spans: dict[Op, tuple[int, int]] = {}
    paths: dict[Buffer, list[tuple[Op, ...]]] = {}

    def visit(block: Block, loops: tuple[Op, ...], clock: int) -> int:
        for op in block.ops:
            begin = clock
            clock = visit(op.body, (*loops, op), clock + 1) if isinstance(op, RegionOp) else clock + 1
            spans[op] = begin, clock - 1
            if (buffer := op.reads or op.writes) and buffer.address_space == "shared":
                paths.setdefault(buffer, []).append((*loops, op))
        return clock

    visit(program.body, (), 0)
    lives = {}
    for buffer, (first, *others) in paths.items():
        last = others[-1] if others else first
        depth = next((i for i, (a, b) in enumerate(zip(first, last)) if a is not b), len(first) - 1)
        lives[buffer] = _Life(
            spans[first[depth]][0], spans[last[depth]][1], first[depth - 1] if depth else None
        )
    return lives
