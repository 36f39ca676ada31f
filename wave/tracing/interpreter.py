"""The session that computes each op at once, in PyTorch: the meaning that compiled code must keep.

It shares the type rules with the compiler, and none of the passes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from ..ir.core import Argument, Buffer, Op, union, without
from ..ir.dtypes import DType, Number, cast_tensor, convert
from ..ir.layout import Dim
from ..ops import atomics, mma
from ..ops.elementwise import FUNCTIONS, POINTWISE, Bitcast, Elementwise
from ..ops.indexed import Gather, Indexed, Previous, Reshape, Scatter, Take
from ..ops.leaves import Constant, Index, Parameter
from ..ops.loop import POSITION, While
from ..ops.memory import Read, Sorted, Stage, Write
from ..ops.reduce import REFERENCES, Contraction, Reduce, identity
from ..ops.scan import Scan
from .named import Named, choose, computable
from .session import Inputs, LoopBody, LoopHead, Session

# Where the schedule is free to choose the step. Each tile runs the loop's Python body again, so a long
# dimension gets larger tiles and not more of them.
_LEAST_STEP, _TILES_OF_A_LONG_DIM = 64, 64


class _Tile(NamedTuple):
    """The tile that a loop is at, with each row's bounds within it."""

    positions: range
    start: Named
    stop: Named


class _AllFinished(Exception):
    """Leaves a loop from its `While`."""


class Interpreter(Session):
    binds_gpu_constants = False  # nothing watches what an interpreted function writes

    def __init__(
        self,
        inputs: Inputs,
        step_of: Callable[[Dim, Mapping[Dim, int]], int | None],
        tensors: Mapping[str, torch.Tensor],
        device: torch.device,
    ) -> None:
        """`step_of` gives the step that the constraints ask of a dimension, from the sizes known so far."""
        super().__init__(inputs)
        self.read: set[Buffer] = set()
        self.written: dict[Buffer, torch.Tensor] = {}
        """Copies take the writes, so that a kernel that fails half-way has changed nothing."""
        self._step_of, self._tensors, self._device = step_of, dict(tensors), device
        self._values: WeakKeyDictionary[Op, torch.Tensor] = WeakKeyDictionary()
        self._tiles: dict[Dim, _Tile] = {}

    def describe(self, op: Op) -> str:
        return f"Register({op.type}, {self._values[op]})" if op in self._values else f"Register({op.type})"

    def value_of(self, op: Op) -> torch.Tensor:
        return self._values[op]

    def open_tiles(self) -> dict[Dim, range]:
        return {dim: tile.positions for dim, tile in self._tiles.items()}

    def execute(self, op: Op) -> None:
        if isinstance(op, Write):
            self._write(op)
        elif isinstance(op, While):
            if not self._values[op.unfinished].any():
                raise _AllFinished
        else:
            self._values[op] = self._expanded(self._compute(op), op.dims).to(op.dtype)

    def loop(self, head: LoopHead, init_args: Sequence[Op], body: LoopBody) -> Callable[[int], Op]:
        dim, bounds, step, reverse = head
        size = self.sizes[dim]
        step = step or self._step_of(dim, self.sizes) or max(_LEAST_STEP, size // _TILES_OF_A_LONG_DIM)
        rows = union(*(bound.dims for bound in bounds))
        start, stop = (self._expanded(self._named(bound), rows) for bound in bounds)
        carried = [self._values[init] for init in init_args]
        some = start < stop
        least, most = (int(start[some].min()), int(stop[some].max())) if some.any() else (0, 0)
        for first in range(max(least, 0) // step * step, min(most, size), step)[:: -1 if reverse else 1]:
            positions = range(first, min(first + step, size))
            low, high = start.clamp(min=first), stop.clamp(max=positions.stop)
            live_rows = Named(low < high, rows)
            if not live_rows.tensor.any():
                continue
            self._tiles[dim] = _Tile(positions, Named(low, rows), Named(high, rows))
            iter_args = self._arguments(init_args, carried)
            self._values[position := Argument(POSITION, ())] = self._scalar(first, POSITION.dtype).tensor
            try:
                with self.inside(head, [position, *iter_args]):
                    yields = body(position, iter_args)
            except _AllFinished:
                break
            finally:
                del self._tiles[dim]
            carried = [
                choose(live_rows.over(new.dims), self._values[new], old) for new, old in zip(yields, carried)
            ]
        results = self._arguments(init_args, carried)
        self.scopes[-1].values.update(results)
        return results.__getitem__

    def _arguments(self, like: Sequence[Op], tensors: Sequence[torch.Tensor]) -> list[Op]:
        arguments: list[Op] = [Argument(op.type, ()) for op in like]
        self._values.update(zip(arguments, tensors))
        return arguments

    def _compute(self, op: Op) -> Named:
        match op:
            case Constant():
                return self._scalar(op.value, op.dtype)
            case Parameter(source=source):
                values = self.sizes if source.kind == "size" else self.scalars
                return self._scalar(values[source.name], op.dtype)
            case Index():
                return self._index(*op.dims)
            case Gather():
                return self._gather(op, self._contents(op.buffer))
            case Take():
                return self._gather(op, self._values[op.source])
            case Read(buffer=buffer):
                return Named(self._contents(buffer)[self._window(buffer.dims)].clone(), buffer.dims)
            case Previous(update=update):
                return Named(self._values[update], union(update.space, self.bound_dims()))
            case Sorted(along=str(along)):
                return Named(self._named(op.source).over(op.dims).sort(op.dims.index(along)).values, op.dims)
            case Stage():
                return self._named(op.source)
            case _ if isinstance(op, POINTWISE):
                return Named(_pointwise(op, [self._named(x).over(op.dims) for x in op.operands]), op.dims)
            case Reshape():
                return self._reshape(op)
            case Scan():
                return self._scan(op)
            case Reduce():
                return self._reduce(op)
            case mma.Mma():
                return self._mma(op)
        raise AssertionError(f"{type(op).__name__} has no reference meaning")

    def _reduce(self, op: Reduce) -> Named:
        neutral = identity(op.function, op.dtype)
        x = self._without_padding(self._named(op.source), op, op.space, neutral)
        flat = computable(self._expanded(x, op.space))[..., None].flatten(len(op.dims))
        if flat.shape[-1] == 0:
            return self._scalar(neutral, op.dtype)
        return Named(REFERENCES[op.function](flat, -1), op.dims)

    def _mma(self, op: mma.Mma) -> Named:
        a, b = (Named(computable(self._values[x].to(op.dtype)), x.dims) for x in (op.a, op.b))
        # Each operand is masked as far as its own dimensions allow; then one takes every row's bounds.
        a, b = (self._without_padding(x, op, x.dims, 0) for x in (a, b))
        rows = self.bound_dims(op.contracted)
        if len(without(rows, a.dims)) <= len(without(rows, b.dims)):
            a = self._without_padding(a, op, op.space, 0)
        else:
            b = self._without_padding(b, op, op.space, 0)
        dims = without(union(a.dims, b.dims), op.contracted)
        reference = mma.reference_in_order if mma.is_reproducible(op) else mma.reference
        return Named(reference(*a, *b, dims), dims)

    def _scan(self, op: Scan) -> Named:
        """Hillis and Steele's scan: each round doubles how many elements a position has combined."""
        dims = union((op.dim,), op.dims)
        values = [self._expanded(self._named(x), dims) for x in op.values]
        captured = [self._named(x).over(dims) for x in op.captured]
        distance = 1
        while distance < len(values[0]):
            left, right = [x[:-distance] for x in values], [x[distance:] for x in values]
            combined = op.combine(left, right, captured, _pointwise)
            values = [
                torch.cat([x[:distance], new.expand_as(x[distance:])]) for x, new in zip(values, combined)
            ]
            distance *= 2
        return Named(values[op.res_idx], dims)

    def _reshape(self, op: Reshape) -> Named:
        x = self._named(op.source)
        old, new = ((op.whole,), op.parts) if op.whole in x.dims else (op.parts, (op.whole,))
        others = without(x.dims, old)
        ordered = x.over((*old, *others))
        shape = (*(self.sizes[dim] for dim in new), *ordered.shape[len(old) :])
        return Named(ordered.reshape(shape)[self._window(new)], (*new, *others))

    def _gather(self, op: Gather | Take, source: torch.Tensor) -> Named:
        if not source.numel():
            return self._scalar(0, op.dtype)
        offsets = torch.where(self._named(op.mask).over(op.dims), self._offsets(op, op.dims), 0)
        return Named(computable(source).take(offsets), op.dims)

    def _offsets(self, op: Indexed, dims: Sequence[Dim]) -> torch.Tensor:
        """The row-major offsets of the elements that `op` accesses. A Take's source is the current tile."""
        offsets = self._scalar(0, torch.int64).over(dims)
        for dim in op.indexing.dims:
            held = self._positions(dim) if isinstance(op, Take) else range(self.sizes[dim])
            position = self._named(op.positions[dim]) if dim in op.positions else self._index(dim)
            offsets = offsets * len(held) + position.over(dims) - held.start
        return offsets

    def _without_padding(self, x: Named, op: Contraction, kept: Sequence[Dim], neutral: Number) -> Named:
        for dim, tile in self._tiles.items():
            if dim in x.dims and set(op.contracted) & {dim, *tile.start.dims}:
                live = self._live(dim, kept)
                dims = union(x.dims, live.dims)
                padding = self._scalar(neutral, x.tensor.dtype).tensor
                x = Named(choose(live.over(dims), x.over(dims), padding), dims)
        return x

    def _live(self, dim: Dim, kept: Sequence[Dim]) -> Named:
        """Which positions of the tile are within bounds. Along rows that `kept` lacks, the widest count."""
        _, start, stop = self._tiles[dim]
        rows = tuple(row for row in start.dims if row in kept)
        low, high = (
            bound.over(union(rows, start.dims))[..., None].flatten(len(rows)) for bound in (start, stop)
        )
        empty = low >= high
        low, high = low.masked_fill(empty, self.sizes[dim]), high.masked_fill(empty, 0)
        position = self._index(dim).tensor
        return Named(
            (low.amin(-1, keepdim=True) <= position) & (position < high.amax(-1, keepdim=True)), (*rows, dim)
        )

    def _write(self, op: Write) -> None:
        buffer, value, mask = op.buffer, self._named(op.value), self._named(op.mask)
        space = union(op.space, self.bound_dims())
        extra = without(space, buffer.dims)
        dims = space if isinstance(op, Scatter) else extra + buffer.dims
        allowed = mask.over(dims)
        for dim, (_, start, stop) in self._tiles.items():
            live = self._live(dim, dims) if dim in dims else Named(start.tensor < stop.tensor, start.dims)
            allowed = allowed & live.over(dims)
        if buffer not in self.written:
            self.written[buffer] = self._fresh_copy(buffer)
        whole = self.written[buffer]
        values, allowed = self._expanded(value, dims), self._expanded(Named(allowed, dims), dims)
        if isinstance(op, Scatter):
            self._scatter(op, dims, values, allowed)
            return
        target = whole[self._window(buffer.dims)]
        for row in itertools.product(*(range(len(self._positions(dim))) for dim in extra)):
            target.copy_(choose(allowed[row], values[row], target))

    def _scatter(
        self, op: Scatter, dims: tuple[Dim, ...], values: torch.Tensor, allowed: torch.Tensor
    ) -> None:
        whole, values = self.written[op.buffer], computable(values)
        flat, sent = computable(whole).flatten().contiguous(), values[allowed]
        offsets = self._expanded(Named(self._offsets(op, dims), dims), dims)[allowed]
        if op.atomic is None:
            flat[offsets] = sent
        else:
            if op.expected is None:
                found = atomics.update(flat, offsets, sent, op.atomic)
            else:
                expected = computable(self._expanded(self._named(op.expected), dims))[allowed]
                found = atomics.compare_exchange(flat, offsets, sent, expected)
            self._values[op] = values.new_zeros(values.shape).masked_scatter(allowed, found)
        whole.copy_(flat.view(whole.shape).clone())

    def _contents(self, buffer: Buffer) -> torch.Tensor:
        self.read.add(buffer)
        if buffer in self.constants and buffer.name not in self._tensors:
            self._tensors[buffer.name] = self.constants[buffer].tensor.to(self._device).resolve_neg()
        return self.written[buffer] if buffer in self.written else self._tensors[buffer.name]

    def _fresh_copy(self, buffer: Buffer) -> torch.Tensor:
        if buffer.name in self._tensors:
            return self._tensors[buffer.name].clone()
        return torch.empty([self.sizes[dim] for dim in buffer.dims], dtype=buffer.dtype, device=self._device)

    def _positions(self, dim: Dim) -> range:
        return self._tiles[dim].positions if dim in self._tiles else range(self.sizes[dim])

    def _window(self, dims: Sequence[Dim]) -> tuple[slice, ...]:
        return tuple(slice(p.start, p.stop) for p in map(self._positions, dims))

    def _index(self, dim: Dim) -> Named:
        positions = self._positions(dim)
        return Named(torch.arange(positions.start, positions.stop, device=self._device), (dim,))

    def _scalar(self, value: Number, dtype: DType) -> Named:
        return Named(torch.tensor(convert(value, dtype), dtype=dtype, device=self._device), ())

    def _named(self, op: Op) -> Named:
        return Named(self._values[op], op.dims)

    def _expanded(self, value: Named, dims: Sequence[Dim]) -> torch.Tensor:
        return value.over(dims).expand([len(self._positions(dim)) for dim in dims])


def _pointwise(op: Op, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    if isinstance(op, Elementwise):
        return FUNCTIONS[op.function].reference(*map(computable, operands)).to(op.dtype)
    return operands[0].view(op.dtype) if isinstance(op, Bitcast) else cast_tensor(operands[0], op.dtype)
