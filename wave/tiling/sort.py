"""The loop nest of a sort: a bitonic network, in place in scratch.

Level n merges runs of 2**n keys, by comparing those whose positions differ in one bit, from bit n - 1 down
to bit 0. A register tile is eight units of neighbouring keys, a power of two apart, so one pass over scratch
does three bits. A level's last pass also does the bits within a unit, by swaps.

Every comparison is ascending: a run that has to descend is kept with its bits inverted. The tile's rows lie
end to end and are sorted together, since no level reaches from one into the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..ir.core import Op
from ..ir.dtypes import i64
from ..ir.launch import Scratch, round_up
from ..ir.layout import Digit, Layout
from ..ops.elementwise import Broadcast, elementwise
from ..ops.integers import Int, as_int, as_op, greatest, least
from ..ops.leaves import Index
from ..ops.memory import Sorted
from ..ops.registers import Swap
from .state import TilingState
from .storage import Extras, Storage
from .sweep import Span, View, counted_loop

_WAVES, _UNITS, _KEYS = "waves", "units", "keys"
_BITS_IN_A_PASS = 3  # eight vectors, and as many temporaries, fill the registers of AVX2


class SortLoops:
    def __init__(self, state: TilingState, op: Sorted, waves: Sequence[Digit], keys: Sequence[Digit]) -> None:
        """`keys` are the digits of a unit, and each of the `waves` takes a register tile of its own."""
        self.state, self.builder, self.op = state, state.builder, op
        unit = Layout.of({_WAVES: waves, _KEYS: keys})
        sizes = {_WAVES: unit.extent(_WAVES), _UNITS: 1 << _BITS_IN_A_PASS, _KEYS: unit.extent(_KEYS)}
        self.view = View({dim: Span(0, size, size) for dim, size in sizes.items()}, unit)
        self.unit, self.step = sizes[_KEYS], math.prod(sizes.values())
        self.unit_bits = self.unit.bit_length() - 1
        self.row = state.tiles[op.along or ""].extent
        self.length: Int = math.prod(state.tiles[dim].extent for dim in op.dims)
        self.storage = self._allocate()

    def run(self, store: Callable[[Storage], object]) -> Storage:
        """`store` puts the keys in scratch. Past the last row, zeros fill up the last step."""
        builder, memories = self.builder, self.state.memories

        def clear(first: Int, _: Sequence[Op]) -> Sequence[Op]:
            storage, extras = self._tiles_at(first // (1 << _BITS_IN_A_PASS), self.unit)
            zeros = Broadcast(self.view.type(storage.dims, i64), (as_op(builder, 0),))
            memories.store(storage, builder.add(zeros), self.view, extras)
            return ()

        def level(number: Int, _: Sequence[Op]) -> Sequence[Op]:
            bits = greatest(number - self.unit_bits, 1)
            return counted_loop(
                builder, 0, bits, _BITS_IN_A_PASS, (), lambda done, _: self._pass(number, done)
            )

        counted_loop(builder, self.length // self.step * self.step, self.length, self.step, (), clear)
        store(self.storage)
        builder.location = self.op.location
        counted_loop(builder, 0, memories.size(self.op.levels) + 1, 1, (), level)  # level 0 only inverts
        return self.storage

    def _allocate(self) -> Storage:
        state, op = self.state, self.op
        capacities = {dim: state.plan.capacity(dim, state.steps) for dim in op.dims}
        unbounded = [dim for dim, capacity in capacities.items() if capacity is None]
        known = math.prod(capacity for capacity in capacities.values() if capacity is not None)
        scratch = Scratch(i64, (*unbounded, known if unbounded else round_up(known, self.step)), self.step)
        buffer, base = state.memories.reserve(state.memories.new_buffer(op.type), scratch)
        order = sorted(op.dims, key=lambda dim: dim == op.along)
        strides = {
            dim: math.prod(state.tiles[x].extent for x in order[i + 1 :]) for i, dim in enumerate(order)
        }
        return Storage(buffer, op.dims, base, strides, op.along)

    def _pass(self, level: Int, done: Int) -> Sequence[Op]:
        """Does the bits of a level that come after the first `done`."""
        memories, top = self.state.memories, level - done
        lowest = greatest(top - _BITS_IN_A_PASS, self.unit_bits)
        distance = as_int(self.builder, self._apply("shl", 1, lowest))

        def step(first: Int, _: Sequence[Op]) -> Sequence[Op]:
            storage, extras = self._tiles_at(first, distance)
            keys = memories.load_tile(storage, self.view, extras)
            for bit in reversed(range(_BITS_IN_A_PASS)):
                keys = self._if_positive(top - lowest - bit, keys, partial(self._order_units, bit))
            assert extras.displacement is not None
            finish = partial(self._finish_level, level, extras.displacement)
            memories.store(
                storage, self._if_positive(self.unit_bits + 1 - lowest, keys, finish), self.view, extras
            )
            return ()

        end, stride = (x // (1 << _BITS_IN_A_PASS) for x in (round_up(self.length, self.step), self.step))
        return counted_loop(self.builder, 0, end, stride, (), step)

    def _tiles_at(self, first: Int, distance: Int) -> tuple[Storage, Extras]:
        """`first` counts only the keys of first units. The displacement is each wave's first position."""
        own = self._apply("add", self._apply("mul", self._index(_WAVES), self.unit), first)
        within_run = self._apply("and", own, distance - 1)
        runs = self._apply("mul", self._apply("sub", own, within_run), 1 << _BITS_IN_A_PASS)
        strides = {_WAVES: 0, _UNITS: distance, _KEYS: 1}
        storage = replace(self.storage, dims=tuple(strides), strides=strides, unit_dim=_KEYS)
        return storage, Extras(displacement=self._apply("add", runs, within_run))

    def _order_units(self, bit: int, keys: Op) -> Op:
        other, is_upper = self.builder.add(Swap(keys.type, (keys,), _UNITS, 1 << bit)), self._has(_UNITS, bit)
        greater, lesser = (self._apply(function, keys, other) for function in ("maximum", "minimum"))
        return self._apply("where", is_upper, greater, lesser)

    def _order_keys(self, bit: int, keys: Op) -> Op:
        other = self.builder.add(Swap(keys.type, (keys,), _KEYS, 1 << bit))
        takes_other = self._apply("xor", self._apply("lt", other, keys), self._has(_KEYS, bit))
        return self._apply("where", takes_other, other, keys)

    def _finish_level(self, level: Int, first: Op, keys: Op) -> Op:
        for bit in reversed(range(self.unit_bits)):
            keys = self._if_positive(level - bit, keys, partial(self._order_keys, bit))
        within = self._apply("add", self._apply("mul", self._index(_UNITS), self.unit), self._index(_KEYS))
        # The two parts of a position have no bit in common, so each can be asked alone.
        for part in (first, within):
            keys = self._apply("xor", keys, self._turns(part, level))
        return keys

    def _turns(self, position: Op, level: Int) -> Op:
        """All ones where the run goes the other way in the next level. It descends if bit `level` is set."""
        in_row = self._apply("and", position, (self.row - 1) & -2)
        differences = self._apply("xor", in_row, self._apply("shr", in_row, 1))
        return self._apply("neg", self._apply("and", self._apply("shr", differences, level), 1))

    def _if_positive(self, number: Int, keys: Op, change: Callable[[Op], Op]) -> Op:
        def body(_: Int, carried: Sequence[Op]) -> Sequence[Op]:
            return [self.builder.add(Broadcast(keys.type, (change(carried[0]),)))]

        return counted_loop(self.builder, 0, least(number, 1), 1, [keys], body)[0]

    def _has(self, dim: str, bit: int) -> Op:
        return self._apply("lt", 0, self._apply("and", self._index(dim), 1 << bit))

    def _index(self, dim: str) -> Op:
        return self.builder.add(Index(self.view.type((dim,), i64), ()))

    def _apply(self, function: str, *operands: Op | Int) -> Op:
        ops = (x if isinstance(x, Op) else as_op(self.builder, x) for x in operands)
        return self.builder.add(elementwise(function, *ops))
