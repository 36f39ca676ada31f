"""Moves loads and broadcasts down to their first use, so that few values are live at once.

Expansion emits all the copies of one op before the next op. For a matrix product that is more
registers than there are, and LLVM's scheduler does not reliably undo it.
"""

from __future__ import annotations

from ..ir.core import Block, Op, Program
from ..ir.rewrite import Rewriter
from ..ops.elementwise import Broadcast
from ..ops.pieces import LoadPiece
from ..ops.registers import Prefetch
from ..ops.words import Watch


def sink_loads(program: Program) -> Program:
    return _Sink(program).run()


class _Sink(Rewriter):
    def copy_ops(self, block: Block) -> None:
        waiting: dict[Op, None] = {}
        ordered: list[Op] = []

        def release(op: Op) -> None:
            for operand in op.operands:
                if operand in waiting:
                    del waiting[operand]
                    release(operand)
            ordered.append(op)

        for op in block.ops:
            if isinstance(op, LoadPiece | Broadcast):
                waiting[op] = None
                continue
            if (op.has_effect and not isinstance(op, Prefetch | Watch)) or op.region is not None:
                ordered += waiting
                waiting.clear()
            release(op)
        super().copy_ops(Block((*ordered, *waiting)))
