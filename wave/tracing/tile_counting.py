"""Finds what a loop without `step=` changes once for each tile, and so as often as the schedule chooses.

If a body is right for any step, then a tile with no elements changes nothing, or at least a second such
tile changes nothing more. So the body is run twice on an empty tile, with sample numbers for all else:

    value / 2                       halves again: refused
    total + sum(tile) + bias        adds the bias again: refused
    total * exp(peak - max(tile, peak)) + sum(...)      multiplies by 1 and adds 0

A value here is one number for each sample, the same along all dimensions. NaN stands for what this model
cannot tell, such as a tile's first element, and is no reason to refuse a value that depends on the tile.

Samples cannot show that a value settles: `v / sum(v, dim=N)` and `where(v > 1e6, v / 2, v)` would seem to.
So one that does not depend on the tile is refused whenever it is computed from itself.
"""

from __future__ import annotations

import math
import random
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir.core import Buffer, Op, postorder
from ..ir.dtypes import DType, f64, i1
from ..ir.layout import Dim
from ..ops.elementwise import FUNCTIONS, POINTWISE, Bitcast, Broadcast, Cast, Elementwise
from ..ops.indexed import Indexed, Reshape, Take, atomic_of
from ..ops.leaves import Constant, Index, Parameter, constant_value
from ..ops.loop import Reduction
from ..ops.memory import Read, Stage, Write
from ..ops.reduce import Contraction, combining_function, identity
from ..ops.scan import Scan

_SIZE = 64  # of every dimension
_SAMPLES = 32
_PLAUSIBLE = _SAMPLES // 2
"""These first samples are at least 1, as a count or a weight that a loop carries may have to be."""
_TOLERANCE = 2e-4  # a body may guard a division with a small epsilon

_EXACT_TOLERANCE = 1e-12  # for values that do not depend on the tile, which only rounding may move
_SETTLING = ("maximum", "minimum", "and", "or", "where", "abs", "floor", "ceil", "round")
_NEUTRAL = {"add": 0, "mul": 1}
# Like a sum, an xor changes its element each time. The atomics that are not here settle as a write does.
_JOINS = {"add": "add", "xor": "add", "maximum": "maximum", "minimum": "minimum"}


class Alias(NamedTuple):
    """`value` is `source`, entering or leaving an inner loop. Such a loop counts as one iteration."""

    value: Op
    source: Op


class Bound(NamedTuple):
    """The start or the stop of an inner loop."""

    value: Op


Event = Op | Alias | Bound


class _Value(NamedTuple):
    numbers: Tensor
    uses_tile: bool = False
    uses_positions: bool = False
    state: frozenset[Hashable] = frozenset()
    """The iter_args and the places in memory that the value depends on."""
    computed_from: frozenset[Hashable] = frozenset()
    """The part of `state` that reaches the value through more than choosing, clamping or rounding."""

    @property
    def varies(self) -> bool:
        return self.uses_tile or bool(self.state)


def changed_by_each_tile(
    dim: Dim, history: Sequence[Event], inits: Sequence[Op], iter_args: Sequence[Op], yields: Sequence[Op]
) -> int | Write | None:
    """The iter_arg's index or the write that counts tiles, if any. `history` is one iteration's."""
    model = _EmptyTile(dim, history)
    for init, iter_arg in zip(inits, iter_args):
        numbers = model.samples(iter_arg, iter_arg.dtype).clone()
        numbers[0] = model.value_of(init).numbers[0]
        model.state[iter_arg] = _Value(numbers, state=frozenset([iter_arg]))
    once, twice = (model.iterate(iter_args, yields) for _ in range(2))
    if model.has_bounds_from_tile:
        return None
    counting = [key for key in once if _keeps_changing(key, once[key], twice[key])]
    return next((model.writes.get(key) or iter_args.index(key) for key in counting), None)


def _keeps_changing(key: Hashable, once: _Value, twice: _Value) -> bool:
    a, b = once.numbers, twice.numbers
    if twice.uses_tile:
        changed = a.isfinite() & b.isfinite() & ~torch.isclose(a, b, _TOLERANCE, _TOLERANCE)
        return bool(changed[:_PLAUSIBLE].any())
    is_same = torch.allclose(a, b, _EXACT_TOLERANCE, 0, equal_nan=key not in twice.state)
    return key in twice.computed_from or not is_same


def _settles(op: Op) -> bool:
    """Whether applying `op` to its own result changes nothing."""
    if not isinstance(op, Elementwise):
        return isinstance(op, Cast | Broadcast | Stage)
    if op.function in _NEUTRAL:
        parts = postorder(op.operands, lambda x: not isinstance(x, Cast))
        return _NEUTRAL[op.function] in map(constant_value, parts)
    return op.function in _SETTLING


class _EmptyTile:
    def __init__(self, dim: Dim, history: Sequence[Event]) -> None:
        self.dim, self.history = dim, history
        writes = [op for op in history if isinstance(op, Write)]
        self.written = {op.buffer for op in writes}
        self.written_by_tiles = {op.buffer for op in writes if dim in op.space}
        self.values: dict[Op, _Value] = {}
        self.state: dict[Hashable, _Value] = {}
        self.writes: dict[Hashable, Write] = {}
        self.has_bounds_from_tile = False
        """An inner loop may then run once for each element, which one iteration cannot stand for."""
        self._samples: dict[Hashable, Tensor] = {}
        self._random = random.Random(0)

    def iterate(self, iter_args: Sequence[Op], yields: Sequence[Op]) -> dict[Hashable, _Value]:
        """The iter_args and the written places after one more run of the body."""
        self.values |= {iter_arg: self.state[iter_arg] for iter_arg in iter_args}
        for event in self.history:
            if isinstance(event, Alias):
                self.values[event.value] = self.value_of(event.source)
            elif isinstance(event, Bound):
                self.has_bounds_from_tile |= self.value_of(event.value).uses_tile
            elif isinstance(event, Write):
                self._write(event)
            elif not isinstance(event, Reduction):
                self.values[event] = self._compute(event, [*map(self.value_of, event.operands)])
        self.state |= {iter_arg: self.value_of(value) for iter_arg, value in zip(iter_args, yields)}
        return dict(self.state)

    def value_of(self, value: Op) -> _Value:
        """Pointwise ops outside the loop are computed too, so that a scale and its inverse still cancel."""
        for op in postorder([value], lambda x: x in self.values or not isinstance(x, POINTWISE)):
            if op in self.values:
                continue
            if isinstance(op, (*POINTWISE, Constant, Parameter, Index)):
                self.values[op] = self._compute(op, [self.values[x] for x in op.operands])
            else:
                self.values[op] = _Value(self.samples(op.reads or op, op.dtype))
        return self.values[value]

    def samples(self, key: Hashable, dtype: DType) -> Tensor:
        if key not in self._samples:
            draw = self._random.uniform
            plausible = [2 ** draw(0, i) for i in range(1, _PLAUSIBLE + 1)]
            others = [(-1) ** i * 2 ** draw(-3, i) for i in range(_SAMPLES - _PLAUSIBLE)]
            numbers = [*plausible, *others] if dtype != i1 else [draw(0, 1) < 0.5 for _ in range(_SAMPLES)]
            self._samples[key] = _as_dtype(torch.tensor(numbers, dtype=f64, device="cpu"), dtype)
        return self._samples[key]

    def _compute(self, op: Op, operands: Sequence[_Value]) -> _Value:
        value = _joined(_uniform(math.nan), operands)
        if not _settles(op):
            value = value._replace(computed_from=value.state)
        if isinstance(op, Index | Scan | Take | Reshape):
            value = value._replace(uses_positions=True)
        if self.dim in op.dims:
            return self._tile(op, value, operands)
        if isinstance(op, Read) and op.buffer in self.written:
            return self._stored(self._place(op), op.buffer)
        numbers = self._numbers(op, value, operands)
        if not value.varies:  # the same in every iteration, so any number will do for an unknown one
            key = op.source if isinstance(op, Parameter) else op.dims if isinstance(op, Index) else op
            numbers = numbers.where(~numbers.isnan(), self.samples(op.reads or key, op.dtype))
        return value._replace(numbers=numbers)

    def _tile(self, op: Op, value: _Value, operands: Sequence[_Value]) -> _Value:
        """A value with the loop's dimension: 0, or NaN if `op` may single out a position, as the first."""
        parts = [(self.dim in x.dims, operand) for x, operand in zip(op.operands, operands)]
        singles_out = isinstance(op, Scan | Take) or any(
            bool(x.numbers[0].isnan()) if is_tile else value.uses_positions and x.varies
            for is_tile, x in parts
        )
        return value._replace(numbers=_uniform(math.nan if singles_out else 0), uses_tile=True)

    def _numbers(self, op: Op, value: _Value, operands: Sequence[_Value]) -> Tensor:
        numbers = [x.numbers for x in operands]
        match op:
            case Constant():
                return _uniform(op.value)
            case Parameter(source=source) if source.kind == "size":
                return _uniform(_SIZE)
            case Contraction() if self.dim in op.contracted:
                return _uniform(identity(combining_function(op), f64)) + math.prod(numbers) * 0
            case Contraction() if not value.uses_positions:
                term, count = math.prod(numbers, start=_uniform(1)), float(_SIZE ** len(op.contracted))
                return {"add": term * count, "mul": term**count}.get(combining_function(op), term)
            case Elementwise(function=function):
                # What a tile's length or bounds compare to says nothing of a tile that has elements.
                is_unknown = FUNCTIONS[function].domain == "compare" and value.uses_tile
                return value.numbers if is_unknown else _as_dtype(_applied(op, numbers), op.dtype)
            case _ if isinstance(op, (*POINTWISE, Stage)) and not isinstance(op, Bitcast):
                return _as_dtype(numbers[0], op.dtype)
        return value.numbers

    def _write(self, op: Write) -> None:
        new, mask, place = self.value_of(op.value), self.value_of(op.mask), self._place(op)
        if self.dim in op.space or place is None:
            return
        old = self._stored(place, None if atomic_of(op) else op.buffer)
        join = _JOINS.get(atomic_of(op) or "")
        numbers = FUNCTIONS[join].reference(old.numbers, new.numbers) if join else new.numbers
        self.state[place] = _joined(_chosen(mask.numbers, numbers, old.numbers), [old, new, mask])
        self.writes[place] = op

    def _place(self, op: Read | Write) -> Hashable:
        """A key for the elements that `op` accesses, or None if they differ between iterations."""
        positions = [*map(self.value_of, op.positions.values())] if isinstance(op, Indexed) else []
        if any(x.varies for x in positions):
            return None
        return op.buffer, *(tuple(x.numbers.tolist()) for x in positions)

    def _stored(self, place: Hashable, read_from: Buffer | None) -> _Value:
        if place is None or read_from in self.written_by_tiles:
            return _Value(_uniform(math.nan), uses_tile=True)
        return self.state.get(place) or _Value(self.samples(place, f64).floor(), state=frozenset([place]))


def _joined(numbers: Tensor, operands: Iterable[_Value]) -> _Value:
    value = _Value(numbers)
    for x in operands:
        flags = value.uses_tile or x.uses_tile, value.uses_positions or x.uses_positions
        value = _Value(numbers, *flags, value.state | x.state, value.computed_from | x.computed_from)
    return value


def _applied(op: Elementwise, operands: Sequence[Tensor]) -> Tensor:
    reference, domain, *_ = FUNCTIONS[op.function]
    if op.function == "where":
        return _chosen(*operands)
    if domain not in ("bits", "integer", "compare"):
        return reference(*operands)
    # These would hide a NaN, or need whole numbers.
    known = torch.stack([x.abs() <= (math.inf if domain == "compare" else 2**53) for x in operands]).all(0)
    if domain != "compare":
        operands = [x.where(known, 0).to(i1 if op.dtype == i1 else torch.int64) for x in operands]
    return reference(*operands).to(f64).where(known, math.nan)


def _chosen(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition.isnan(), math.nan, torch.where(condition != 0, a, b))


def _as_dtype(numbers: Tensor, dtype: DType) -> Tensor:
    """Floats do not round here, and integers do not wrap."""
    if dtype == i1:
        return _chosen(numbers, _uniform(1), _uniform(0))
    return numbers if dtype.is_floating_point else numbers.trunc()


def _uniform(number: float) -> Tensor:
    return torch.full((_SAMPLES,), float(number), dtype=f64, device="cpu")
