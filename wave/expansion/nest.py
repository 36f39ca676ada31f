"""One loop nest: sweeps a register tile over a wave's tile, computing an expression on the way.

A contraction in the expression becomes inner loops whose iter_args are its accumulators. The
innermost loop of a matrix product is just that; expansion then makes a slot of each vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..ir.builder import Builder
from ..ir.core import Buffer, Op, Type, without
from ..ir.dtypes import DType, Number, i1
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, Cast, Elementwise, cast, elementwise
from ..ops.integers import Int, as_op, least
from ..ops.leaves import Index, constant
from ..ops.memory import Read, Stage
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce, identity
from ..ops.registers import Below
from ..schedule.plan import Plan
from ..schedule.register_tiles import contraction_tile, pointwise_tile, resident_size
from .storage import Memories, Storage
from .sweep import Axis, Span, Spans, Tile, counted_loop, sweep
from .trees import instructions, tree

_LONGEST_CHAIN = 1024  # additions into one float accumulator, before rounding errors pile up
_HIDES_A_PREFETCH = 8  # instructions per element


@dataclass
class Wave:
    """What the nests of one wave share."""

    builder: Builder
    plan: Plan
    memories: Memories
    tiles: dict[Dim, Tile]
    steps: dict[Dim, int] = field(default_factory=dict)
    registers: dict[Op, Op] = field(default_factory=dict)
    stored: dict[Op, Storage] = field(default_factory=dict)
    deferred: dict[Op, Storage] = field(default_factory=dict)
    unfetched: list[Buffer] = field(default_factory=list)
    """Tensors whose next row no nest prefetches yet."""


class Nest:
    def __init__(
        self,
        wave: Wave,
        values: Sequence[Op],
        space: Sequence[Dim],
        target: Storage | None = None,
        panel: int | None = None,
    ) -> None:
        """It computes `values` over `space`, to be stored in `target` or kept in registers."""
        self.wave, self.builder, self.plan = wave, wave.builder, wave.plan
        self.values, self.space = values, space
        self.extents = self.plan.extents(wave.steps)
        self.inlined = [value for value in tree(values, self._is_kept) if not self._is_kept(value)]
        self.storages = [target] * (target is not None) + [
            wave.memories.tensor(value.buffer, wave.tiles)
            for value in self.inlined
            if isinstance(value, Read)
        ]
        cores = sorted(
            (v for v in self.inlined if isinstance(v, Contraction)), key=lambda v: not isinstance(v, Mma)
        )
        if cores:
            self.vector_dim = self.plan.vector_dim(cores[0].space)
            self.sizes = contraction_tile(self.plan, cores[0], self.extents)
        else:
            staged = target is not None and target.buffer.is_scratch
            self.vector_dim = target.unit_dim if target and staged else self.plan.vector_dim(space)
            self.sizes = pointwise_tile(
                self.plan, space, self.vector_dim, self.extents, self._transposed_dim()
            )
            if panel is not None and self.vector_dim is not None:
                self.sizes[self.vector_dim] = panel
        self.prefetched = self._claim_prefetches(cores)

    def store(self, target: Storage, allowed: Op | None = None) -> None:
        """The first value goes to `target`. A second is its mask, which the scalar `allowed` joins."""

        def body(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            value, *mask = self._evaluate(self.values, spans)
            if allowed is not None:
                mask = [self.builder.add(elementwise("and", *mask, allowed))]
            self._store(target, value, spans, *mask)
            return ()

        sweep(self.builder, self._axes(self.space, self.sizes), self._resident_spans(self.space), (), body)
        self._settle_deferred()

    def compute(self) -> Op:
        """The one value, whose dimensions are all resident."""
        (value,) = self._evaluate(self.values, self._resident_spans(self.space))
        self._settle_deferred()
        return value

    def _is_kept(self, value: Op) -> bool:
        return value in self.wave.registers or value in self.wave.stored

    def _transposed_dim(self) -> Dim | None:
        crossing = (s.unit_dim for s in self.storages if s and self.vector_dim in s.buffer.dims)
        return next((dim for dim in crossing if dim not in (None, self.vector_dim)), None)

    def _claim_prefetches(self, cores: Sequence[Contraction]) -> list[Buffer]:
        """Memory would sit idle during a pass that mostly computes, so that pass fetches ahead."""
        if len(cores) != 1 or isinstance(cores[0], Mma) or instructions(self.inlined) < _HIDES_A_PREFETCH:
            return []
        swept = set(cores[0].space)
        claimed = [buffer for buffer in self.wave.unfetched if swept == set(buffer.dims)]
        self.wave.unfetched = [buffer for buffer in self.wave.unfetched if buffer not in claimed]
        return claimed

    def _settle_deferred(self) -> None:
        for value in self.inlined:
            if value in self.wave.deferred:
                self.wave.stored[value] = self.wave.deferred.pop(value)

    def _resident_spans(self, dims: Sequence[Dim]) -> dict[Dim, Span]:
        resident = (dim for dim in dims if dim in self.plan.resident)
        return {dim: Span(0, resident_size(self.plan, dim), self.wave.tiles[dim].extent) for dim in resident}

    def _axes(self, dims: Sequence[Dim], sizes: dict[Dim, int], shrinks: bool = True) -> list[Axis]:
        """The loops, in the order that walks the tensors most nearly as they lie in memory."""
        tensors = [
            s for s in self.storages if s and not s.buffer.is_scratch and set(dims) <= set(s.buffer.dims)
        ]
        innermost = tensors[0].unit_dim if tensors and not self._has_product() else self.vector_dim
        axes = []
        for dim in sorted(
            without(dims, tuple(self.plan.resident)), key=lambda d: (d == innermost, d == self.vector_dim)
        ):
            tile, unit = self.wave.tiles[dim], self.plan.width if dim == self.vector_dim else 1
            shrinks_to = unit if shrinks and dim != self._transposed_dim() else None
            axes.append(Axis(dim, sizes[dim], 0, tile.extent, tile.multiple % sizes[dim] != 0, shrinks_to))
        return axes

    def _has_product(self) -> bool:
        return any(isinstance(value, Contraction) for value in self.inlined)

    def _evaluate(self, roots: Sequence[Op], spans: Spans) -> list[Op]:
        """The register tiles of `roots`."""
        done: dict[Op, Op] = {}
        values = tree(roots, lambda v: self._is_kept(v) or isinstance(v, Contraction))
        # Inner loops need every register, so nothing else is computed before them.
        for value in sorted(values, key=lambda v: not isinstance(v, Contraction)):
            self.builder.location = value.location or self.builder.location
            done[value] = self._compute(
                value, [done.get(operand, operand) for operand in value.operands], spans
            )
        return [done[root] for root in roots]

    def _compute(self, op: Op, operands: Sequence[Op], spans: Spans) -> Op:
        wave, add = self.wave, self.builder.add
        if op in wave.registers:
            return wave.registers[op]
        if op in wave.stored:
            return wave.memories.load(wave.stored[op], spans, self.vector_dim)
        match op:
            case Stage():
                self._store(wave.deferred[op], operands[0], spans)
                return operands[0]
            case Read():
                return wave.memories.load(wave.memories.tensor(op.buffer, wave.tiles), spans, self.vector_dim)
            case Index(dims=(dim,)):
                first = add(cast(as_op(self.builder, wave.tiles[dim].origin + spans[dim].offset), op.dtype))
                return add(elementwise("add", add(Index(self._type(op.dims, op.dtype, spans), ())), first))
            case Contraction():
                return self._contract(op, spans)
            case Elementwise() | Cast() | Broadcast():
                return add(op.replace(type=self._type(op.dims, op.dtype, spans), operands=tuple(operands)))
        raise AssertionError(f"{type(op).__name__} has no place in a loop nest")

    def _store(self, target: Storage, value: Op, spans: Spans, mask: Op | None = None) -> None:
        mask = mask or self.builder.add(constant(True, i1))
        self.wave.memories.store(target, value, mask, spans, self.vector_dim)

    def _type(self, dims: Sequence[Dim], dtype: DType, spans: Spans) -> Type:
        return Type.laid_out(self.plan.layout({dim: spans[dim].size for dim in dims}, self.vector_dim), dtype)

    def _contract(self, op: Contraction, outer: Spans) -> Op:
        """Along the vectors, each element accumulates by itself, and they are combined at the end."""
        add = self.builder.add
        function = op.function if isinstance(op, Reduce) else "add"
        sizes = (
            contraction_tile(self.plan, op, self.extents) if isinstance(op, Mma) else self._reduce_tile(op)
        )
        outer = {**outer, **self._resident_spans(op.contracted)}
        across = tuple(dim for dim in op.contracted if dim == self.vector_dim)
        # Pieces come in the order of the dimensions. Row by row, a broadcast value lives only briefly.
        dims = sorted(op.dims, key=lambda dim: dim == self.vector_dim)
        shape = {dim: outer[dim].size for dim in dims} | {dim: sizes[dim] for dim in across}
        carried = Type.laid_out(self.plan.layout(shape, self.vector_dim), op.dtype)
        neutral = identity(function, op.dtype)
        start = add(Broadcast(carried, (add(constant(neutral, op.dtype)),)))

        def step(spans: Spans, state: Sequence[Op]) -> Sequence[Op]:
            operands = [
                self._without_padding(x, op, spans, neutral) for x in self._evaluate(op.operands, spans)
            ]
            self.builder.location = op.location
            self._prefetch(spans)
            folded = without(op.contracted, across)
            if isinstance(op, Mma):
                return [add(Mma(carried, (*operands, *state), folded))]
            (x,) = operands
            if folded:
                x = add(Reduce(self._type(without(x.dims, folded), x.dtype, spans), (x,), folded, function))
            return [add(Elementwise(carried, (*state, x), function))]

        axes = self._axes(op.contracted, sizes, shrinks=False)
        if function == "add" and op.dtype.is_floating_point:
            total = self._sum_in_parts(axes, outer, start, step)
        else:
            (total,) = sweep(self.builder, axes, outer, [start], step)
        if across:
            total = add(Reduce(self._type(op.dims, op.dtype, outer), (total,), across, function))
        return total

    def _reduce_tile(self, op: Contraction) -> dict[Dim, int]:
        """A product inlined into the reduction has already set the tile."""
        if all(dim in self.sizes for dim in op.contracted) and any(
            isinstance(v, Mma) for v in tree(op.operands, self._is_kept) if not self._is_kept(v)
        ):
            return self.sizes | {
                dim: resident_size(self.plan, dim) for dim in op.contracted if dim in self.plan.resident
            }
        return contraction_tile(self.plan, op, self.extents)

    def _sum_in_parts(
        self,
        axes: Sequence[Axis],
        outer: Spans,
        zero: Op,
        step: Callable[[Spans, Sequence[Op]], Sequence[Op]],
    ) -> Op:
        """A long float sum is a sum of shorter ones, or small terms would vanish beside the total."""
        capacities = [self.wave.tiles[axis.dim].capacity or math.inf for axis in axes]
        trips = [capacity / axis.size for capacity, axis in zip(capacities, axes)]
        if math.prod(trips) <= _LONGEST_CHAIN or 0 in (axis.end for axis in axes):
            return sweep(self.builder, axes, outer, [zero], step)[0]
        first, inner = axes[0], axes[1:]
        length = first.size * int(_LONGEST_CHAIN // max(math.prod(trips[1:]), 1))

        def plus(state: Sequence[Op], part: Op) -> Sequence[Op]:
            return [self.builder.add(elementwise("add", *state, part))]

        def part(begin: Int, state: Sequence[Op]) -> Sequence[Op]:
            axis = first._replace(begin=begin, end=least(begin + length, first.end))
            return plus(state, sweep(self.builder, [axis, *inner], outer, [zero], step)[0])

        def row(spans: Spans, state: Sequence[Op]) -> Sequence[Op]:
            return plus(state, self._sum_in_parts(inner, spans, zero, step))

        if length > first.size:
            return counted_loop(self.builder, 0, first.end, length, [zero], part)[0]
        return sweep(self.builder, [first], outer, [zero], row)[0]

    def _without_padding(self, x: Op, op: Contraction, spans: Spans, neutral: Number) -> Op:
        add = self.builder.add
        for dim in op.contracted:
            _, size, limit = spans[dim]
            if limit != size:
                live = add(Below(self._type((dim,), i1, spans), (as_op(self.builder, limit),)))
                x = add(Elementwise(x.type, (live, x, add(constant(neutral, x.dtype))), "where"))
        return x

    def _prefetch(self, spans: Spans) -> None:
        for buffer in self.prefetched:
            storage, row = self.wave.memories.tensor(buffer, self.wave.tiles), self.plan.grid[-1]
            if storage.unit_dim is not None and spans[storage.unit_dim].limit == spans[storage.unit_dim].size:
                for ahead in range(row.wave, 2 * row.wave):
                    offset = storage.offset(spans) + ahead * storage.strides[row.dim]
                    self.wave.memories.prefetch(storage, offset, spans[storage.unit_dim].size)
