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
from ..ir.dtypes import DType, Number, i64, u32
from ..ir.layout import Dim
from ..ops import mma
from ..ops.elementwise import FUNCTIONS, Broadcast, Cast, Elementwise
from ..ops.leaves import Constant, Index, Parameter
from ..ops.memory import Read, Write
from ..ops.reduce import REFERENCES, Contraction, Reduce, identity
from .session import LoopBody, Session


class Named(NamedTuple):
    tensor: torch.Tensor
    dims: tuple[Dim, ...]

    def over(self, dims: Sequence[Dim]) -> torch.Tensor:
        """With its axes in the order of `dims`, and of length 1 where it lacks one."""
        ordered = self.tensor.permute([self.dims.index(dim) for dim in dims if dim in self.dims])
        return ordered[tuple(slice(None) if dim in self.dims else None for dim in dims)]


class _Tile(NamedTuple):
    """The tile that a loop is at, with each row's bounds within it."""

    positions: range
    start: Named
    stop: Named


class Interpreter(Session):
    def __init__(
        self,
        sizes: Mapping[Dim, int],
        subs: Mapping[str, int],
        steps: Mapping[Dim, int],
        tensors: Mapping[str, torch.Tensor],
        scalars: Mapping[str, Number],
        device: torch.device,
    ) -> None:
        super().__init__(sizes, subs)
        self.read: set[Buffer] = set()
        self.written: dict[Buffer, torch.Tensor] = {}
        """Copies take the writes, so that a kernel that fails half-way has changed nothing."""
        self._steps, self._tensors, self._scalars, self._device = steps, tensors, scalars, device
        self._values: WeakKeyDictionary[Op, torch.Tensor] = WeakKeyDictionary()
        self._tiles: dict[Dim, _Tile] = {}

    def describe(self, op: Op) -> str:
        return f"Register({op.type}, {self._values[op]})" if op in self._values else f"Register({op.type})"

    def execute(self, op: Op) -> None:
        if isinstance(op, Write):
            self._write(op)
        else:
            self._values[op] = self._expanded(self._compute(op), op.dims).to(op.dtype)

    def loop(
        self, dim: Dim, bounds: Sequence[Op], step: int | None, init_args: Sequence[Op], body: LoopBody
    ) -> Callable[[int], Op]:
        size = self.sizes[dim]
        step = step or self._steps.get(dim) or max(64, size // 64)
        rows = union(*(bound.dims for bound in bounds))
        start, stop = (self._expanded(self._named(bound), rows) for bound in bounds)
        carried = [self._values[init] for init in init_args]
        for first in range(0, size, step):
            positions = range(first, min(first + step, size))
            low, high = start.clamp(min=first), stop.clamp(max=positions.stop)
            live_rows = Named(low < high, rows)
            if not live_rows.tensor.any():
                continue
            self._tiles[dim] = _Tile(positions, Named(low, rows), Named(high, rows))
            iter_args = self._arguments(init_args, carried)
            with self.inside(dim, bounds, iter_args):
                yields = body(iter_args)
            del self._tiles[dim]
            carried = [
                _where(live_rows.over(new.dims), self._values[new], old) for new, old in zip(yields, carried)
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
                values = self.sizes if source.kind == "size" else self._scalars
                return self._scalar(values[source.name], op.dtype)
            case Index():
                return self._index(*op.dims)
            case Read(buffer=buffer):
                self.read.add(buffer)
                whole = self.written.get(buffer, self._tensors[buffer.name])
                return Named(whole[self._window(buffer)].clone(), buffer.dims)
            case Cast() | Broadcast():
                return self._named(*op.operands)
            case Elementwise():
                operands = (_computable(self._named(operand).over(op.dims)) for operand in op.operands)
                return Named(FUNCTIONS[op.function].reference(*operands), op.dims)
            case Reduce():
                return self._reduce(op)
            case mma.Mma():
                return self._mma(op)
        raise AssertionError(f"{type(op).__name__} has no reference meaning")

    def _reduce(self, op: Reduce) -> Named:
        neutral = identity(op.function, op.dtype)
        x = self._without_padding(self._named(*op.operands), op, op.space, neutral)
        flat = _computable(self._expanded(x, op.space))[..., None].flatten(len(op.dims))
        if flat.shape[-1] == 0:
            return self._scalar(neutral, op.dtype)
        return Named(REFERENCES[op.function](flat, -1), op.dims)

    def _mma(self, op: mma.Mma) -> Named:
        a, b = (Named(_computable(self._values[x].to(op.dtype)), x.dims) for x in op.operands)
        # Each operand is masked as far as its own dimensions allow; then one takes every row's bounds.
        a, b = (self._without_padding(x, op, x.dims, 0) for x in (a, b))
        rows = self.bound_dims(op.contracted)
        if len(without(rows, a.dims)) <= len(without(rows, b.dims)):
            a = self._without_padding(a, op, op.space, 0)
        else:
            b = self._without_padding(b, op, op.space, 0)
        dims = without(union(a.dims, b.dims), op.contracted)
        return Named(mma.reference(*a, *b, dims), dims)

    def _without_padding(self, x: Named, op: Contraction, kept: Sequence[Dim], neutral: Number) -> Named:
        for dim, tile in self._tiles.items():
            if dim in x.dims and set(op.contracted) & {dim, *tile.start.dims}:
                live = self._live(dim, kept)
                dims = union(x.dims, live.dims)
                x = Named(
                    _where(live.over(dims), x.over(dims), self._scalar(neutral, x.tensor.dtype).tensor), dims
                )
        return x

    def _live(self, dim: Dim, kept: Sequence[Dim]) -> Named:
        """Which positions of the tile are within bounds: the widest, over rows that `kept` lacks."""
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
        buffer, (value, mask) = op.buffer, map(self._named, op.operands)
        extra = without(union(op.space, self.bound_dims()), buffer.dims)
        dims = extra + buffer.dims
        allowed = mask.over(dims)
        for dim, (_, start, stop) in self._tiles.items():
            live = self._live(dim, dims) if dim in dims else Named(start.tensor < stop.tensor, start.dims)
            allowed = allowed & live.over(dims)
        if buffer not in self.written:
            self.written[buffer] = self._fresh_copy(buffer)
        target = self.written[buffer][self._window(buffer)]
        values, allowed = self._expanded(value, dims), self._expanded(Named(allowed, dims), dims)
        for row in itertools.product(*(range(len(self._positions(dim))) for dim in extra)):
            target.copy_(_where(allowed[row], values[row], target))

    def _fresh_copy(self, buffer: Buffer) -> torch.Tensor:
        if buffer.name in self._tensors:
            return self._tensors[buffer.name].clone()
        return torch.empty([self.sizes[dim] for dim in buffer.dims], dtype=buffer.dtype, device=self._device)

    def _positions(self, dim: Dim) -> range:
        return self._tiles[dim].positions if dim in self._tiles else range(self.sizes[dim])

    def _window(self, buffer: Buffer) -> tuple[slice, ...]:
        return tuple(slice(p.start, p.stop) for p in map(self._positions, buffer.dims))

    def _index(self, dim: Dim) -> Named:
        positions = self._positions(dim)
        return Named(torch.arange(positions.start, positions.stop, device=self._device), (dim,))

    def _scalar(self, value: Number, dtype: DType) -> Named:
        return Named(torch.tensor(value, dtype=dtype, device=self._device), ())

    def _named(self, op: Op) -> Named:
        return Named(self._values[op], op.dims)

    def _expanded(self, value: Named, dims: Sequence[Dim]) -> torch.Tensor:
        return value.over(dims).expand([len(self._positions(dim)) for dim in dims])


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has few ops on uint32. Its results are the low bits of int64's."""
    return tensor.to(i64) if tensor.dtype == u32 else tensor


def _where(condition: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(condition, _computable(a), _computable(b)).to(a.dtype)
