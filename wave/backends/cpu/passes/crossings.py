"""Finds sums that run along different dimensions of one large product, and plans one sweep for all.

With `scores[M, N]`, attention's backward sums along N for the queries, and along M for the keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

from ....analysis.dependents import dependents
from ....analysis.proportion import Proportion
from ....ir.core import Op, Program, postorder, without
from ....ir.dtypes import STORAGE_ONLY
from ....ir.launch import ceil_div, round_up
from ....ir.layout import Dim
from ....ir.shapes import Shapes
from ....ops.elementwise import POINTWISE, unbroadcast, uniform_value
from ....ops.leaves import Index
from ....ops.memory import Read, Write
from ....ops.mma import is_reproducible
from ....ops.reduce import Contraction, Reduce, combining_function, reduce
from ....passes.formulas.conditions import Fact, spelled
from ....passes.formulas.masks import find_masks
from ....schedule.constraints import Requests, tiles_of
from ..schedule.plan import processors

_STEPS = 64, 48  # outer and inner: a few tiles of the product stay in L1, and they fill register tiles
_DEEP_STEPS = 384, 192  # where the factors are long, and larger tiles must repay fetching them
_DEEP = 256  # terms; beyond that if there are masks, whose edges waste more of a larger tile
_LONGEST_STEP = 512  # a tile of the product would leave L2
_MOST_TILES = 1024  # that are added up in memory, as PyTorch's product of some 200,000 terms adds its blocks
_PARTS_THAT_ALWAYS_FIT = 4  # so many copies of one result are in proportion, whatever else there is
_UNEVEN_PER_PROCESSOR = 4  # workgroups: so that the last keeps the other processors waiting only briefly


class Side(NamedTuple):
    """Sums over the same dimensions."""

    sums: list[Contraction]
    dim: Dim
    """The one that is taken by tiles."""
    before: tuple[Dim, ...]
    """Those that are taken a position at a time. Any others are taken whole."""

    @property
    def contracted(self) -> tuple[Dim, ...]:
        return self.sums[0].contracted

    @property
    def looped(self) -> tuple[Dim, ...]:
        return (*self.before, self.dim)


class Crossing(NamedTuple):
    outer: Side
    """The outer loops run over its dimensions, so its sums are added up in memory."""
    inner: Side
    """Its sums are the iter_args of the inner loops."""
    batch: tuple[Dim, ...]
    steps: dict[Dim, int]
    parts: int
    """Into which the outer dimension is divided, each with a copy of the outer sums."""
    given: list[Op]
    """Costly values that an earlier launch must store."""
    masks: list[Fact]
    """The conditions outside which every sum meets only zeros."""
    across: Side | None = None
    """Sums over some of the batch, such as a shared bias's gradient. The outermost loops run over that."""
    large_writes: tuple[Write, ...] = ()
    """Those of a value for each point of the product. Outside the masks it is 0."""

    @property
    def in_memory(self) -> list[Contraction]:
        return [*self.outer.sums, *(self.across.sums if self.across else ())]


def find_crossing(program: Program, proportion: Proportion, requests: Requests) -> Crossing | None:
    """Of those that keep every processor busy, the one that takes in most work and adds least to memory."""
    found = (
        (crossing, shared)
        for shared in program.body.ops
        if isinstance(shared, Contraction) and shared in proportion.large
        if requests.unspread.isdisjoint(shared.dims) and all(map(proportion.shapes.largest, shared.space))
        for outer, inner in permutations(_sides(program, shared, proportion), 2)
        if _can_cross(shared, outer, inner)
        if (given := _given(program, [outer, inner], proportion)) is not None
        if (crossing := _planned(shared, outer, inner, given, proportion, requests))
    )

    def cost(candidate: tuple[Crossing, Op]) -> tuple[int, int]:
        crossing, _ = candidate
        work = sum(proportion.points(x.space) for x in (*crossing.outer.sums, *crossing.inner.sums))
        return -work, sum(proportion.points(x.dims) for x in crossing.outer.sums)

    best = min(found, key=cost, default=None)
    return best and _with_the_rest(*best, program, proportion)


def _with_the_rest(crossing: Crossing, shared: Op, program: Program, proportion: Proportion) -> Crossing:
    """Takes in what else needs the product, where that changes neither the bounds nor the parts."""
    outer, inner, shapes = crossing.outer, crossing.inner, proportion.shapes

    def can_join(side: Side) -> bool:
        given, masks = _given(program, [outer, inner, side], proportion), _masks(side, outer, inner, shapes)
        return (
            given is not None
            and {*given} == {*crossing.given}
            and {*map(spelled, crossing.masks)} <= {*masks}
        )

    for found in _sides(program, shared, proportion) if crossing.parts == 1 else ():
        side = found._replace(before=without(found.contracted, [found.dim]))
        batch = without(crossing.batch, side.contracted)
        is_busy = _parts(proportion.points(batch), are_even=not crossing.masks) == 1
        is_short = math.prod(map(shapes.largest, side.looped)) <= _MOST_TILES
        if {*side.contracted} <= {*crossing.batch} and is_busy and is_short and can_join(side):
            steps = crossing.steps | dict.fromkeys(side.looped, 1)
            return crossing._replace(across=side, batch=batch, steps=steps)
    accessed = [buffer for op in program.body.walk() for buffer in (op.reads, op.writes)]
    writes = (
        op
        for op in program.body.ops
        if type(op) is Write and uniform_value(op.mask) and accessed.count(op.buffer) == 1
        if {*op.value.dims} == {*op.space} <= {*shared.dims} and op.value.dtype not in STORAGE_ONLY
        if all(shapes.largest(dim) == 1 for dim in without(shared.dims, op.space))
        if {*outer.looped, *inner.contracted} <= {*op.space}
        if shared in postorder([op.value], lambda x: x not in proportion.large)
        if can_join(inner._replace(sums=[reduce("add", _unsqueezed(op.value, shapes), inner.contracted)]))
    )
    return crossing._replace(large_writes=tuple(writes))


def _unsqueezed(value: Op, shapes: Shapes) -> Op:
    """The value before any sum over a batch of one, which hides its masks."""
    value = unbroadcast(value) if len(unbroadcast(value).dims) == len(value.dims) else value
    is_squeeze = isinstance(value, Reduce) and all(shapes.largest(x) == 1 for x in value.contracted)
    return value.operands[0] if is_squeeze else value


def _sides(program: Program, shared: Op, proportion: Proportion) -> Iterator[Side]:
    """The small sums that need the large value, and that need none of one another."""
    sums = [
        op
        for op in program.body.ops
        if isinstance(op, Contraction) and op not in proportion.large
        if shared in postorder(op.inputs, lambda x: x not in proportion.large)
    ]
    needed = set(postorder([x for op in sums for x in op.operands], lambda _: False))
    by_dims: dict[frozenset[Dim], list[Contraction]] = {}
    for op in sums:
        is_plain = combining_function(op) == "add" and not is_reproducible(op)
        if (
            is_plain
            and op not in needed
            and op.dtype.itemsize >= 4
            and set(op.contracted) <= set(shared.dims)
        ):
            by_dims.setdefault(frozenset(op.contracted), []).append(op)
    for dims, group in by_dims.items():
        order = [dim for dim in shared.dims if dim in dims]
        dim = max(reversed(order), key=lambda dim: min(proportion.shapes.sizes[dim], max(_STEPS)))
        before = (x for x in order[: order.index(dim)] if proportion.shapes.largest(x) > 1)
        yield Side(group, dim, tuple(before))


def _can_cross(shared: Contraction, outer: Side, inner: Side) -> bool:
    sums = *outer.sums, *inner.sums
    return set(outer.contracted).isdisjoint(inner.contracted) and all(
        set(shared.dims) <= set(x.space) for x in sums
    )


def _planned(
    shared: Contraction, outer: Side, inner: Side, given: list[Op], proportion: Proportion, requests: Requests
) -> Crossing | None:
    shapes, points = proportion.shapes, proportion.points
    batch = without(shared.dims, (*outer.contracted, *inner.contracted))
    of_outer, of_inner = (_masks(side, outer, inner, shapes) for side in (outer, inner))
    masks = [fact for key, fact in of_outer.items() if key in of_inner]
    steps = dict.fromkeys((*outer.before, *inner.before), 1)
    is_deep = points(shared.contracted) >= _DEEP + bool(masks)
    for side, step in zip((outer, inner), _DEEP_STEPS if is_deep else _STEPS):
        steps[side.dim] = max(1, step // points(without(side.contracted, side.looped)))
    positions = math.prod(map(shapes.largest, outer.looped))
    wanted = max(_parts(points(batch), are_even=not masks), ceil_div(positions, _MOST_TILES * _LONGEST_STEP))
    room = int(min(proportion.room_for(x.dims) for x in outer.sums) / len(outer.sums))
    parts = min(
        wanted, max(room, _PARTS_THAT_ALWAYS_FIT), ceil_div(shapes.sizes[outer.dim], steps[outer.dim])
    )
    if (shortest := ceil_div(positions, parts * _MOST_TILES)) > steps[outer.dim]:
        steps[outer.dim] = round_up(shortest, _STEPS[0])
    if points(batch) * parts < processors() or steps[outer.dim] > _LONGEST_STEP:
        return None
    asked = tiles_of(requests.with_choices_made().steps)
    return Crossing(outer, inner, batch, {x: asked.get(x, n) for x, n in steps.items()}, parts, given, masks)


def _parts(batch: int, are_even: bool) -> int:
    """The fewest that give the processors equal shares, or else so many that a last one matters little."""
    even = processors() // math.gcd(batch, processors())
    many = ceil_div(_UNEVEN_PER_PROCESSOR * processors(), batch)
    return min(even, many) if are_even or even == 1 else many


def _given(program: Program, sides: Sequence[Side], proportion: Proportion) -> list[Op] | None:
    """What the sums need and no tile can compute. None if some of that cannot be had before the kernel."""
    written, looped = program.written(), [dim for side in sides for dim in side.looped]
    operands = [x for side in sides for op in side.sums for x in op.operands]
    if not dependents(program.body, lambda op: op.has_effect or op.reads in written).isdisjoint(operands):
        return None

    def is_given(op: Op) -> bool:
        is_by_tiles = isinstance(op, Contraction) and set(op.contracted).isdisjoint(looped)
        return not (isinstance(op, (*POINTWISE, Index, Read)) or (is_by_tiles and op in proportion.large))

    given = [op for op in postorder(operands, is_given) if op.operands and is_given(op)]
    return given if proportion.large.isdisjoint(given) else None


def _masks(side: Side, outer: Side, inner: Side, shapes: Shapes) -> dict[Hashable, Fact]:
    """The conditions outside which the side's sums meet only zeros, by how they are spelled."""
    found = (mask for dim in (outer.dim, inner.dim) for mask in find_masks(side.sums, (), dim, (), shapes))
    return {spelled(mask.fact): mask.fact for mask in found if not mask.skipped}
