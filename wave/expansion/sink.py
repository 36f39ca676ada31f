"""Moves loads and broadcasts down to their first use, so that few values are live at once.

Expansion emits all the copies of one op before the next op. For a matrix product that is more
registers than there are, and LLVM's scheduler does not reliably undo it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.core import Op, Program, RegionOp
from ..ops.elementwise import Broadcast
from ..ops.pieces import LoadPiece
from ..passes.base import Pass


def sink_loads(program: Program) -> Program:
    return _Sink(program).run()


class _Sink(Pass):
    def copy_ops(self, ops: Sequence[Op]) -> None:
        waiting: dict[Op, None] = {}
        ordered: list[Op] = []

        def release(op: Op) -> None:
            for operand in op.operands:
                if operand in waiting:
                    del waiting[operand]
                    release(operand)
            ordered.append(op)

        for op in ops:
            if isinstance(op, LoadPiece | Broadcast):
                waiting[op] = None
                continue
            if (op.has_effect and not op.is_hint) or isinstance(op, RegionOp):
                ordered += waiting
                waiting.clear()
            release(op)
        super().copy_ops([*ordered, *waiting])
