"""Software pipelining: a loop fetches a later iteration's tiles while it computes on this one's.

What is fetched ahead is whatever goes from tensors to shared memory and depends on nothing but the
loop's position. The loop's own iter_args are untouched, however many there are.

| Depth  | Through registers                        | By asynchronous copy |
|--------|------------------------------------------|----------------------|
| 2      | The next iteration's loads are more iter_args | Two slots            |
| 3      | The same, and two slots                  | Three slots          |

With several slots, an iteration fills one while it reads another, so one barrier is enough for it.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ....analysis.multiples import Multiples
from ....ir.core import NO_VALUE, Buffer, Op, Program, postorder
from ....ir.dtypes import DType
from ....ops.integers import Int, as_int, as_op
from ....ops.loop import Reduction, add_loop
from ....ops.mma import Mma
from ....ops.registers import Load, Store, is_plain
from ..ops import AsyncStore, AwaitCopies, Barrier, CommitCopies, as_copy, bytes_per_thread
from .look_ahead import LookAhead

_ASYNC_BYTES = (4, 8, 16)  # what `cp.async` can copy
_MOST_BYTES_AHEAD = 256  # in one thread's registers: a quarter of them


class Pipelined(NamedTuple):
    program: Program
    slots: dict[Buffer, int]
    """For each buffer that now holds several iterations' tiles, how many."""


def pipeline_loops(
    program: Program, depth: int, slot_bytes: dict[Buffer, int], is_async: bool, counter: DType
) -> Pipelined:
    """`is_async` allows asynchronous copies."""
    pipeliner = _Pipeliner(program, depth, slot_bytes, is_async, counter)
    return Pipelined(pipeliner.run(), pipeliner.slots) if depth > 1 else Pipelined(program, {})


class _Fetches(NamedTuple):
    copies: list[Store]
    """The stores that become asynchronous copies."""
    stores: dict[Store, list[Op]]
    """The stores that go through registers, each with the loads that it needs."""


class _Pipeliner(LookAhead):
    def __init__(
        self, program: Program, depth: int, slot_bytes: dict[Buffer, int], is_async: bool, counter: DType
    ) -> None:
        super().__init__(program, counter)
        self.depth, self.slot_bytes, self.is_async = depth, slot_bytes, is_async
        self.multiples = Multiples(program)
        self.writers = Counter(op.writes for op in program.body.walk())
        self.slots: dict[Buffer, int] = {}
        self.current: dict[Buffer, Int] = {}
        """The slot that this iteration reads."""

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, Reduction) and any(fetches := self._fetches(op)):
            return self._pipelined(op, fetches)
        if isinstance(op, Load | Store) and op.buffer in self.current:
            return self.add(self._in_slot(self.on_new_operands(op), self.current[op.buffer]))
        return self.copy(op)

    def _fetches(self, loop: Reduction) -> _Fetches:
        fetches = _Fetches([], {})
        # An early exit would leave copies in flight.
        if (
            loop.runs_at_most_once
            or loop.early_exit
            or not any(isinstance(op, Mma) for op in loop.body.walk())
        ):
            return fetches
        late, inside, held = set(loop.iter_args), set(loop.body.ops), 0
        for op in loop.body.ops:
            is_plain_store = isinstance(op, Store) and not op.atomic
            if not late.isdisjoint(op.operands) or (self.builder.is_pinned(op) and not is_plain_store):
                late.add(op)
            elif (
                isinstance(op, Store) and op.buffer.address_space == "shared" and self.writers[op.buffer] == 1
            ):
                sources = postorder([op.value], lambda x: x not in inside or isinstance(x, Load))
                loads = [x for x in sources if x in inside and isinstance(x, Load)]
                if not loads or not self._is_local(op.buffer, loop) or self._is_overread(op.buffer, loop):
                    continue
                size = sum(map(bytes_per_thread, loads))
                if self.is_async and self._can_copy(op, inside):
                    fetches.copies.append(op)
                elif held + size <= _MOST_BYTES_AHEAD:
                    fetches.stores[op], held = [*loads], held + size
        return fetches

    def _is_local(self, buffer: Buffer, loop: Reduction) -> bool:
        """Whether no iteration sees what another has stored in it."""
        counts = (sum(op.reads == buffer for op in block.walk()) for block in (self.program.body, loop.body))
        return len(set(counts)) == 1

    def _is_overread(self, buffer: Buffer, loop: Reduction) -> bool:
        """A vector that crosses a limit reads element 0 for what is past it, and so from another slot."""
        loads = (op for op in loop.body.walk() if isinstance(op, Load) and op.buffer == buffer)
        cuts = ((op.tile.width, op.limits[op.tile.vector_dim]) for op in loads if op.tile.vector_dim)
        return not all(self.multiples.divides(width, limit) for width, limit in cuts)

    def _can_copy(self, store: Store, inside: set[Op]) -> bool:
        (load, live), layout = as_copy(store.value) or (None, None), store.layout
        if load is None or set(load.type.layout.digits) != set(layout.digits):
            return False
        if live and layout.vector_dim in live.dims and not self.multiples.divides(layout.width, live.limit):
            return False
        # Its address is worked out even for iterations past the end, so that must take no load.
        if any(x.reads for x in postorder(load.operands, lambda x: x not in inside) if x in inside):
            return False
        return layout.width * load.dtype.itemsize in _ASYNC_BYTES and all(
            is_plain(access)
            and self.multiples.has_aligned_vectors(access, access.tile)
            and self.multiples.divides(layout.width, access.limits[layout.vector_dim or ""])
            for access in (load, store)
        )

    def _pipelined(self, loop: Reduction, fetches: _Fetches) -> Op:
        builder, (copies, stores), step = self.builder, fetches, loop.step or 1
        new = self.on_new_operands(loop)
        start, stop = as_int(builder, new.start), as_int(builder, new.stop)
        count = self.depth if copies else min(self.depth - 1, 2)
        rotating = copies or [*stores] * (count > 1)
        self.slots |= {store.buffer: count for store in rotating}
        loads = list(dict.fromkeys(load for group in stores.values() for load in group))

        def copy(position: Int, slot: Int) -> None:
            exists = self.is_before(position, stop)
            for store in self.at(loop, position, copies):
                assert isinstance(store, Store)
                operands = self._in_slot(store, slot).replace(mask=exists).operands
                builder.add(AsyncStore(NO_VALUE, operands, store.buffer, store.layout))
            builder.add(CommitCopies(NO_VALUE, ()))

        def body(position: Op, *iter_args: Op) -> list[Op]:
            at, ahead = as_int(builder, position), dict[Op, Op]()
            slot = as_int(builder, iter_args[-1]) if rotating else 0
            self.new.update(zip((*loop.body.arguments, *loads), (position, *iter_args)))
            self.current |= {store.buffer: slot for store in rotating}
            if copies:
                builder.add(AwaitCopies(NO_VALUE, (), count - 2))
                builder.add(Barrier(NO_VALUE, (), orders_global=False))
                copy(at + (count - 1) * step, self._turned(slot, count - 1, count))
            following = self.following(new, at)
            inside, order = set(loop.body.ops), loop.body.ops
            if not copies:
                order = tuple(dict.fromkeys([*postorder(stores, lambda x: x not in inside), *order]))
            for op in (op for op in order if op in inside and op not in loads and op not in copies):
                self.copy_ops([op])
                if isinstance(op, Store) and op in stores:
                    waiting = [load for load in stores[op] if load not in ahead]
                    ahead.update(zip(waiting, map(builder.add, self.at(loop, following, waiting))))
                    if rotating and not copies and op is rotating[-1]:
                        builder.add(Barrier(NO_VALUE, (), orders_global=False))
            turned = [as_op(builder, self._turned(slot, 1, count))] if rotating else []
            return [
                *(self.new[value] for value in loop.body.yields),
                *(ahead[load] for load in loads),
                *turned,
            ]

        for iteration in range(count - 1 if copies else 0):
            copy(start + iteration * step, iteration)
        first = [builder.add(x) for x in self.at(loop, start, loads, self.is_before(start, stop))]
        inits = [*new.init_args, *first, *[as_op(builder, 0)] * bool(rotating)]
        pipelined = add_loop(builder, new.controls, step, inits, body)
        if rotating:
            # What comes next may be this loop again, which begins by filling the first slots.
            builder.add(Barrier(NO_VALUE, (), orders_global=False))
        return pipelined

    def _in_slot(self, op: Load | Store, slot: Int) -> Load | Store:
        length = self.slot_bytes[op.buffer] // op.buffer.dtype.itemsize
        return op.replace(offset=as_op(self.builder, as_int(self.builder, op.offset) + slot * length))

    def _turned(self, slot: Int, by: int, count: int) -> Int:
        if count == 2:
            return slot ^ 1
        choices = (as_op(self.builder, slot + n) for n in (by, by - count))
        return as_int(self.builder, self.apply("where", self.is_before(slot, count - by), *choices))
