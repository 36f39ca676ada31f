"""Computes the forward's values again in its backward, or reads those that the forward has saved."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..analysis.patterns import match_pattern
from ..ir.core import Buffer, Op, Program, RegionOp
from ..ir.layout import Dim
from ..ops.elementwise import Detach, broadcast
from ..ops.loop import Reduction, While
from ..ops.memory import Write, read
from .activity import late_reads
from .forward import Forward
from .recurrences import trip_count
from .sweep import Sweep
from .temporaries import Temporaries


class Replay(Sweep):
    """The first run has the forward's effects, on copies. All that the gradients do not need dies later.

    A trip of a loop is run again when memory has moved on, so what it reads of that is kept on a tape.
    """

    def __init__(
        self, program: Program, active: Collection[Op], forward: Forward, saved: Mapping[Op, Buffer]
    ) -> None:
        super().__init__(program, active, forward.budget)
        arguments = forward.arguments.values()
        self.saved, self.temporaries, self.late = saved, Temporaries(self, forward.dims), late_reads(program)
        self.detached: Collection[Op] = ()
        """Values that a second derivative can take as fixed, too."""
        self.is_first_run = True
        self._copies = {
            x: self.temporaries.memory(x.dims, x.dtype, True) for x in arguments if x in self.written
        }
        self.written.difference_update(self._copies)
        self._tapes: dict[Op, Buffer] = {}
        self._slots: dict[Op, Dim] = {}
        self._last_writers = {x.writes: top for top in program.body.ops for x in _all_in(top)}

    def first_run(self) -> None:
        for argument, copy in self._copies.items():
            self.temporaries.store(self.add(read(argument)), copy)
        self.copy_ops(self.program.body.ops)
        self.is_first_run = False

    def forwards(self, loop: Reduction, position: Op, state: Sequence[Op], may_exit: bool) -> list[Op]:
        """Computes a trip again, without its effects."""
        self.new.update(zip(loop.body.arguments, (position, *state), strict=True))
        self.copy_ops([op for op in loop.body.ops if may_exit or not isinstance(op, While)])
        return [self.new[x] for x in loop.body.yields]

    def rewrite(self, op: Op) -> Op:
        new = self._value(op)
        if match_pattern(op, ("div", ("exp", Op), Op)):  # any other quotient might be rounded or compared
            new = self.without_division(new)
        return self.add(Detach(new.type, (new,))) if op in self.detached else new

    def _value(self, op: Op) -> Op:
        if op in self.saved:
            return self.add(broadcast(self.add(read(self.saved[op])), op.dims))
        if op in self._tapes:
            return self.add(broadcast(self.temporaries.load(self._tapes[op], self._trip(op)), op.dims))
        if isinstance(op, Write) and not self.is_first_run:
            return self.omitted()
        buffer = op.writes or (op.reads if op in self.late else None)
        new = self.copy(op, buffer=self._copies[buffer]) if buffer in self._copies else self.copy(op)
        if new.reads in self.written and self._is_overtaken(op):
            self._tapes[op] = self.temporaries.memory((*self._trip(op), *op.dims), op.dtype, True)
            self.temporaries.store(new, self._tapes[op], self._trip(op))
        return new

    def _is_overtaken(self, op: Op) -> bool:
        """Whether a read is in a loop, and its memory is written in that loop or later."""
        ops, parents = self.program.body.ops, self.sites[op].parents
        return bool(parents) and ops.index(self._last_writers[op.reads]) >= ops.index(parents[0])

    def _trip(self, op: Op) -> dict[Dim, Op]:
        """Where on its tape a read's value lies."""
        at = {}
        for loop in (x for x in self.sites[op].loops if x.body.dim not in op.dims):
            if loop not in self._slots:
                self._slots[loop] = self.temporaries.dim(f"trips of {loop.body.dim}", trip_count(loop))
            at[self._slots[loop]] = (self.term(self.new[loop.position]) // (loop.step or 1)).op
        return at


def _all_in(op: Op) -> list[Op]:
    return [op, *op.body.walk()] if isinstance(op, RegionOp) else [op]
