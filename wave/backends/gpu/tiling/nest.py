"""A GPU's loop nests, in which all of a workgroup's threads share each register tile."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ....analysis.sites import sites
from ....ir.builder import Builder
from ....ir.core import NO_VALUE, Op, Program, Type, without
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ops.indexed import atomic_of, indexing_of
from ....ops.integers import Int
from ....ops.leaves import Index
from ....ops.memory import Stage, Write
from ....ops.reduce import Contraction
from ....passes.canonicalize import remove_dead_code
from ....schedule.plan import PointwiseNest, TileShape
from ....tiling.contraction import InnerLoops, Input
from ....tiling.nest import Nest
from ....tiling.sweep import Axis, Span, Spans, View
from ....tiling.tile import Tiler
from ..cuda.fragments import as_fragments
from ..ops import Barrier, MatrixMma
from ..schedule.plan import GpuPlan
from .storage import GpuMemories

_WAVES = "waves"


def tile(program: Program, plan: GpuPlan) -> tuple[Program, GpuMemories]:
    memories = GpuMemories(Builder(program.written(), program.location), plan)
    return remove_dead_code(GpuTiler(program, memories, GpuNest).run()), memories


class GpuTiler(Tiler):
    plan: GpuPlan

    def tile_numbers(self, workgroup: Int, counts: Mapping[Dim, Int]) -> dict[Dim, Int]:
        return self.plan.order.tiles(workgroup, counts)

    def sorting_digits(self) -> tuple[list[Digit], list[Digit]]:
        lanes = self.plan.target.threads_per_wave
        return [Digit(Owner.WAVE, self.plan.threads // lanes, lanes)], [Digit(Owner.LANE, lanes)]

    def write(self, op: Write, scan: Stage | None = None) -> None:
        super().write(op, scan)
        site = next(site for site in sites(self.program.body) if site.op is op)
        if not atomic_of(op) and without(site.looped, indexing_of(op).own + site.sliced):
            # The next iteration may write these elements again, from other threads.
            self.builder.add(Barrier(NO_VALUE, (), orders_global=True))


class GpuNest(Nest):
    plan: GpuPlan

    def pointwise_shape(self, nest: PointwiseNest) -> TileShape:
        tiles = filter(None, map(self.state.registers.get, self.used))
        return self.plan.pointwise_shape(nest, self.extents, any(x.type.layout.threads > 1 for x in tiles))

    def inner_loops(self, op: Contraction, shape: TileShape, outer: Spans) -> InnerLoops:
        return _GpuLoops(self.plan, self.state, op, shape, outer, self.evaluate)

    def positions(self, type: Type, first: Op) -> Op:
        return self.builder.add(Index(type, (first,)))


class _GpuLoops(InnerLoops):
    def __init__(self, plan: GpuPlan, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.target, self.memories, self.use = plan.target, self.state.memories, plan.matrix_use(self.op)

    def inputs(self, spans: Spans) -> list[Input]:
        """A matrix instruction takes each factor in a layout of its own, and the one with "m" first."""
        if (use := self.use) is None:
            return super().inputs(spans)
        inputs, factors = [], sorted(self.op.inputs, key=lambda factor: use.m not in factor.dims)
        for factor, fragment in zip(factors, use.fragments):
            view = View(spans, use.operand_unit(fragment, self.shape.unit))
            (tile,) = self.evaluate([factor], view)
            if self.target.loads_fragments:
                load = as_fragments(tile, fragment, use.k, self.memories.multiples)
                tile = self.builder.add(load) if load else tile
            inputs.append(Input(factor, view, tile))
        return inputs

    def product(self, operands: tuple[Op, ...], contracted: tuple[Dim, ...]) -> Op:
        if self.use is None:
            return super().product(operands, contracted)
        product = MatrixMma(self.accumulator, operands, contracted, use=self.use)
        if self.use.instruction.longest_sum is None or product.accumulator is self.neutral:
            return product
        # The instruction would drop the total's last bits, so it sums only this tile's terms.
        return self._combined(operands[2], self.builder.add(product.replace(accumulator=self.neutral)))

    def total(self, axes: Sequence[Axis], start: Op) -> Op:
        """Waves that share a contracted dimension leave parts in scratch, which each thread joins."""
        part, unit = super().total(axes, start), self.shape.unit
        digits = tuple(x for dim in self.across for x in unit.along(dim) if x.owner == Owner.WAVE)
        if not digits:
            return part
        sizes = {_WAVES: math.prod(x.radix for x in digits)} | {
            dim: self.outer[dim].size for dim in part.dims
        }
        spans, unit = {dim: Span(0, size, size) for dim, size in sizes.items()}, unit.select(part.dims)
        storage = self.memories.allocate_exactly(sizes, part.dtype)
        self.memories.store(storage, part, View(spans, Layout((*unit.digits, (_WAVES, digits)))))
        return self.reduced(self.memories.load(storage, View(spans, unit)), (_WAVES,))
