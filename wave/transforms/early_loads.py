"""Reads a product's operand from shared memory as soon as the product before it is under way.

The arithmetic between the two, such as a softmax, then hides the wait. LLVM's scheduler for AMD would
read each fragment just before its instruction, to save registers.
"""

from __future__ import annotations

from ..ir.core import NO_VALUE, Block, Op, Program, tree
from ..ir.rewrite import Rewriter
from ..ops.mma import Mma
from ..ops.registers import Load, bytes_per_thread
from ..ops.threads import LoadsIssued

_MOST_BYTES = 128


def load_early(program: Program) -> Program:
    return _LoadEarly(program).run()


class _LoadEarly(Rewriter):
    def copy_ops(self, block: Block) -> None:
        ordered: list[Op] = []
        between: list[Op] | None = None
        for op in block.ops:
            is_product = isinstance(op, Mma) and op.use is not None
            if between is not None and not (is_product or op.has_effect or op.region):
                between.append(op)
                continue
            early = _loads(op, between) if is_product and between else []
            ordered += [*early, *[LoadsIssued(NO_VALUE, ())] * bool(early)]
            ordered += [*(x for x in between or () if x not in early), op]
            between = [] if is_product else None
        super().copy_ops(Block((*ordered, *(between or ()))))


def _loads(product: Op, between: list[Op]) -> list[Op]:
    """Those among `between`, with their addresses."""
    loads = [
        x for x in product.operands if x in between and isinstance(x, Load) and x.buffer.space == "shared"
    ]
    needed = [x for x in tree(loads, lambda x: x not in between) if x in between]
    is_alone = all(x in loads or not (x.dims or x.reads) for x in needed)
    return needed if is_alone and sum(map(bytes_per_thread, loads)) <= _MOST_BYTES else []
