"""Gives all loads by TMA to a wave of their own, which runs ahead of those that compute.

The producer is the kernel with nothing left but its loops and those loads. Each load's buffer becomes a
ring of slots. Both sides count their turns around it, in one more iter_arg of every loop on the way:

    producer: slot = AwaitEmpty(turn); TensorLoad(slot)
    consumer: slot = AwaitFull(turn); read the slot; Release(slot)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .....analysis.sites import sites
from .....ir.core import NO_VALUE, Block, Buffer, Op, Program, RegionOp, Type
from .....ir.dtypes import i32, i64
from .....ops.elementwise import Broadcast, cast
from .....ops.loop import add_results
from .....ops.mma import Mma
from .....ops.registers import Load, Store
from .....passes.base import Pass
from .....passes.canonicalize import remove_dead_code
from ...ops import Barrier
from .ops import (
    AwaitEmpty,
    AwaitFull,
    AwaitProduct,
    PublishShared,
    Release,
    Ring,
    Role,
    SetUpRings,
    SharedFactor,
    TensorLoad,
)
from .plan import LANES, REGISTERS, WARPGROUP

_COUNTER = Type((), i32)
_PRODUCER_REGISTERS = {2 * WARPGROUP: 40, 3 * WARPGROUP: 32}  # what the consumers leave of a processor's


def form_rings(program: Program, slots: Mapping[Buffer, int]) -> list[Ring]:
    """Buffers share mbarriers if they are always loaded together, with no product in between."""
    loads = {op.buffer: op for op in program.body.walk() if isinstance(op, TensorLoad)}
    batches, batch = defaultdict[Buffer, list[object]](list), 0
    for op, parents in sites(program.body):
        batch += isinstance(op, Mma)
        if isinstance(op, TensorLoad):
            batches[op.buffer].append((parents, batch))
    groups = defaultdict[object, list[Buffer]](list)
    for buffer, found in batches.items():
        groups[slots[buffer], *found].append(buffer)
    rings, barriers = [], 0
    for buffers in groups.values():
        rings.append(Ring(tuple(buffers), slots[buffers[0]], sum(loads[x].size for x in buffers), barriers))
        barriers += 2 * rings[-1].slots
    return rings


def as_producer(program: Program, rings: Sequence[Ring], slot_bytes: Mapping[Buffer, int]) -> Program:
    return _Producer(remove_dead_code(_OnlyLoads(program).run()), rings, slot_bytes).run()


def as_consumer(program: Program, rings: Sequence[Ring], slot_bytes: Mapping[Buffer, int]) -> Program:
    return _Consumer(program, rings, slot_bytes).run()


def join_roles(
    consumer: Program, producer: Program, rings: Sequence[Ring], threads: int
) -> tuple[Program, int]:
    """The whole kernel, and its threads. In one program any earlier, ops would be hoisted out of a role."""
    spare = _PRODUCER_REGISTERS.get(threads)
    # Only whole warpgroups trade registers. One consumer has enough without that.
    group = range(threads, threads + (WARPGROUP if spare else LANES))
    roles = (
        Role(NO_VALUE, (), producer.body, group[:LANES], group, spare),
        Role(NO_VALUE, (), consumer.body, range(threads), range(threads), spare and REGISTERS[threads]),
    )
    return Program(consumer.name, Block((SetUpRings(NO_VALUE, (), tuple(rings)), *roles))), group.stop


class _OnlyLoads(Pass):
    """Without effects, all else is dead code. Until it is removed, a zero stands in for a product."""

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, TensorLoad) or not op.has_effect:
            return self.copy(op)
        return self.add(Broadcast(op.type, (self.constant(0, op.dtype),)))


class _Turns(Pass):
    def __init__(self, program: Program, rings: Sequence[Ring], slot_bytes: Mapping[Buffer, int]) -> None:
        super().__init__(program)
        self.rings, self.slot_bytes = {x: ring for ring in rings for x in ring.buffers}, slot_bytes
        self.turns = dict.fromkeys(rings, self.constant(0, i32))
        self.slots: dict[Ring, Op] = {}

    def region(self, op: RegionOp) -> Op:
        loads = (x for x in op.body.walk() if isinstance(x, TensorLoad))
        rings, inits = (
            [*dict.fromkeys(self.rings[x.buffer] for x in loads)],
            [self.new[x] for x in op.init_args],
        )

        def body(*arguments: Op) -> list[Op]:
            own = len(op.body.arguments)
            self.turns.update(zip(rings, arguments[own:]))
            return [*self.copy_block(op.body, *arguments[:own]), *(self.turns[ring] for ring in rings)]

        new = self.copy_region(op, body, init_args=[*inits, *(self.turns[ring] for ring in rings)])
        self.turns.update(zip(rings, add_results(self.builder, new)[len(inits) :]))
        return new

    def take_turn(self, kind: type[AwaitFull | AwaitEmpty], ring: Ring) -> None:
        """A turn counts twice around the ring, since an mbarrier tells only odd phases from even ones."""
        turn, (zero, one, slots) = self.turns[ring], (self.constant(n, i32) for n in (0, 1, ring.slots))
        following = self.apply("add", turn, one)
        if ring.slots.bit_count() == 1:  # so the count may as well wrap around by itself
            slot = self.apply("and", turn, self.constant(ring.slots - 1, i32))
            phase = self.apply(
                "and", self.apply("shr", turn, self.constant(ring.slots.bit_length() - 1, i32)), one
            )
        else:
            is_early = self.apply("lt", turn, slots)
            slot = self.apply(
                "where", is_early, turn, self.apply("add", turn, self.constant(-ring.slots, i32))
            )
            phase = self.apply("where", is_early, zero, one)
            is_inside = self.apply("lt", following, self.constant(2 * ring.slots, i32))
            following = self.apply("where", is_inside, following, zero)
        self.turns[ring], self.slots[ring] = following, self.add(kind(_COUNTER, (slot, phase), ring))

    def offset_of_slot(self, buffer: Buffer) -> Op:
        length = self.constant(self.slot_bytes[buffer] // buffer.dtype.itemsize, i32)
        return self.add(cast(self.apply("mul", self.slots[self.rings[buffer]], length), i64))


class _Producer(_Turns):
    def __init__(self, program: Program, rings: Sequence[Ring], slot_bytes: Mapping[Buffer, int]) -> None:
        super().__init__(program, rings, slot_bytes)
        self.loaded: set[Buffer] = set()

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, RegionOp):
            return self.region(op)
        if not isinstance(op, TensorLoad):
            return self.copy(op)
        ring = self.rings[op.buffer]
        if self.loaded.isdisjoint(ring.buffers):
            self.take_turn(AwaitEmpty, ring)
        self.loaded.add(op.buffer)
        if self.loaded.issuperset(ring.buffers):
            self.loaded -= set(ring.buffers)
        barrier = self.apply("add", self.slots[ring], self.constant(ring.first_barrier, i32))
        return self.copy(op, offset=self.offset_of_slot(op.buffer), barrier=barrier)


class _Consumer(_Turns):
    def copy_ops(self, ops: Sequence[Op]) -> None:
        """In the block that loads it, a slot is awaited before its first use and released after its last."""
        first, last = defaultdict[Op, list[Ring]](list), defaultdict[Op, list[Ring]](list)
        loads = {self.rings[op.buffer]: op for op in ops if isinstance(op, TensorLoad)}
        for ring, load in loads.items():
            start = min(
                i for i, op in enumerate(ops) if isinstance(op, TensorLoad) and op.buffer in ring.buffers
            )
            users = [op for op in ops[start:] if any(uses_ring(x, ring) for x in _within(op))] or [load]
            first[users[0]].append(ring)
            last[users[-1]].append(ring)
        for op in ops:
            self.builder.location = op.location
            for ring in first[op]:
                self.take_turn(AwaitFull, ring)
            if not isinstance(op, TensorLoad):
                super().copy_ops([op])
            for ring in last[op]:
                if any(_is_threads_read(x, ring) for user in ops for x in _within(user)):
                    # One lane releases the slot for its wave, so all must be done with it.
                    self.add(PublishShared(NO_VALUE, ()))
                    self.add(Barrier(NO_VALUE, (), orders_global=False))
                self.add(Release(NO_VALUE, (self.slots[ring],), ring))

    def rewrite(self, op: Op) -> Op:
        if isinstance(op, RegionOp):
            return self.region(op)
        if isinstance(op, Load | Store) and op.buffer in self.rings:
            return self.copy(
                op, offset=self.apply("add", self.new[op.offset], self.offset_of_slot(op.buffer))
            )
        return self.copy(op)


def _within(op: Op) -> list[Op]:
    return [*op.body.walk()] if isinstance(op, RegionOp) else [op]


def uses_ring(op: Op, ring: Ring) -> bool:
    if isinstance(op, AwaitProduct):
        return any(isinstance(x, SharedFactor) and uses_ring(x, ring) for x in op.operands[0].operands)
    return isinstance(op, Load | Store) and op.buffer in ring.buffers


def _is_threads_read(op: Op, ring: Ring) -> bool:
    return isinstance(op, Load) and not isinstance(op, SharedFactor) and op.buffer in ring.buffers
