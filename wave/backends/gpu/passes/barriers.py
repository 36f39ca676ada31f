"""Places a barrier wherever one thread may need to see, or not yet see, what another writes."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from ....ir.core import NO_VALUE, Block, Buffer, Op, Program, RegionOp
from ....ops.loop import While
from ....ops.mma import Mma
from ....passes.base import Pass
from ..ops import Barrier


class _Access(NamedTuple):
    op: Op
    buffer: Buffer


def place_barriers(
    program: Program, overlapping: Container[tuple[Buffer, Buffer]], rotating: Container[Buffer]
) -> Program:
    """`overlapping` pairs share addresses. `rotating` buffers have slots, and pipelining's own barriers."""
    placement = _Placement(program, overlapping, rotating)
    placement.visit(program.body, set())
    return _Insert(program, placement.before).run()


class _Placement:
    """Follows the accesses made since the last barrier. All threads take every loop together."""

    def __init__(
        self, program: Program, overlapping: Container[tuple[Buffer, Buffer]], rotating: Container[Buffer]
    ) -> None:
        self.written, self.overlapping, self.rotating = program.written(), overlapping, rotating
        self.before: dict[Op, bool] = {}
        """The ops that get a barrier ahead of them, and whether it must order global memory too."""

    def visit(self, block: Block, pending: set[_Access]) -> set[_Access]:
        """Gives the accesses that may be pending when the block is left, at its end or by a `While`."""
        at_exit: set[_Access] = set()
        for op in block.ops:
            at_exit = pending if isinstance(op, While) else at_exit
            # Ahead of a loop, one barrier serves every iteration.
            accesses = self._accesses(op.body.walk() if isinstance(op, RegionOp) else [op])
            hazards = {a.buffer for a in accesses if any(self._conflict(a, other) for other in pending)}
            if hazards:
                self.before[op] = self.before.get(op, False) or any(
                    b.address_space != "shared" for b in hazards
                )
            orders_global = op.orders_global if isinstance(op, Barrier) else self.before.get(op)
            if orders_global is not None:
                pending = (
                    set() if orders_global else {a for a in pending if a.buffer.address_space != "shared"}
                )
            pending = pending | (self._visit_loop(op.body) if isinstance(op, RegionOp) else set(accesses))
        return pending | at_exit

    def _conflict(self, a: _Access, b: _Access) -> bool:
        # No op conflicts with itself: a store keeps each address in one thread, or has its own barrier.
        same = a.buffer == b.buffer and a.op is not b.op and a.buffer not in self.rotating
        return bool(a.op.writes or b.op.writes) and (same or (a.buffer, b.buffer) in self.overlapping)

    def _visit_loop(self, body: Block) -> set[_Access]:
        """The second visit starts from what the first leaves, as the next iteration does."""
        return self.visit(body, self.visit(body, set()))

    def _accesses(self, ops: Iterable[Op]) -> list[_Access]:
        # A product that runs asynchronously reads its factors itself, however early their loads stand.
        acting = (x for op in ops for x in (op.inputs if isinstance(op, Mma) and op.type.in_flight else [op]))
        touched = ((op, op.reads or op.writes) for op in acting)
        return [
            _Access(op, buffer) for op, buffer in touched if buffer is not None and buffer in self.written
        ]


class _Insert(Pass):
    def __init__(self, program: Program, before: dict[Op, bool]) -> None:
        super().__init__(program)
        self.before = before

    def rewrite(self, op: Op) -> Op:
        if op in self.before:
            self.add(Barrier(NO_VALUE, (), orders_global=self.before[op]))
        return self.copy(op)
