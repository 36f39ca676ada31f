"""Places a barrier wherever one thread may need to see, or not yet see, what another writes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ..ir.core import NO_VALUE, Block, Buffer, Op, Program
from ..ir.rewrite import Rewriter
from ..ops.threads import Barrier


class _Access(NamedTuple):
    op: Op
    buffer: Buffer

    def conflicts(self, other: _Access) -> bool:
        # A store that runs again gives each address to the same thread, or comes with its own barrier.
        return (
            self.buffer == other.buffer
            and self.op is not other.op
            and bool(self.op.writes or other.op.writes)
        )


def place_barriers(program: Program) -> Program:
    placement = _Placement(program)
    placement.visit(program.body, set())
    return _Insert(program, placement.before).run()


class _Placement:
    """Follows the accesses made since the last barrier. All threads take every loop together."""

    def __init__(self, program: Program) -> None:
        self.written = program.written()
        self.before: dict[Op, bool] = {}
        """The ops that get a barrier ahead of them, and whether it must order global memory too."""

    def visit(self, block: Block, pending: set[_Access]) -> set[_Access]:
        for op in block.ops:
            # Ahead of a loop, one barrier serves every trip.
            accesses = self._accesses([op] if op.region is None else op.region.walk())
            hazards = {
                access.buffer for access in accesses if any(access.conflicts(other) for other in pending)
            }
            if hazards:
                self.before[op] = self.before.get(op, False) or any(b.space != "shared" for b in hazards)
            if op in self.before:
                pending = set() if self.before[op] else {a for a in pending if a.buffer.space != "shared"}
            pending = pending | (set(accesses) if op.region is None else self._visit_loop(op.region))
        return pending

    def _visit_loop(self, body: Block) -> set[_Access]:
        """The second visit starts from what the first leaves, as the next trip does."""
        return self.visit(body, self.visit(body, set()))

    def _accesses(self, ops: Iterable[Op]) -> list[_Access]:
        touched = ((op, op.reads or op.writes) for op in ops)
        return [
            _Access(op, buffer) for op, buffer in touched if buffer is not None and buffer in self.written
        ]


class _Insert(Rewriter):
    def __init__(self, program: Program, before: dict[Op, bool]) -> None:
        super().__init__(program)
        self.before = before

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        if op in self.before:
            self.builder.add(Barrier(NO_VALUE, (), orders_global=self.before[op]))
        return super().rewrite(op, operands)
