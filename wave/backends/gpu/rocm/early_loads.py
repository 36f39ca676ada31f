"""Reads a product's operand from shared memory as soon as the product before it is under way.

The arithmetic between the two, such as a softmax, then hides the wait. LLVM's scheduler for AMD would
read each fragment just before its instruction, to save registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.core import NO_VALUE, Op, Program, RegionOp, postorder
from ....ops.registers import Load
from ....passes.base import Pass
from ..ops import LoadsIssued, MatrixMma, bytes_per_thread

_MOST_BYTES = 128  # in one thread: an eighth of its registers


def load_early(program: Program) -> Program:
    return _LoadEarly(program).run()


class _LoadEarly(Pass):
    def copy_ops(self, ops: Sequence[Op]) -> None:
        ordered: list[Op] = []
        between: list[Op] | None = None
        for op in ops:
            is_product = isinstance(op, MatrixMma)
            if between is not None and not (is_product or op.has_effect or isinstance(op, RegionOp)):
                between.append(op)
                continue
            early = _loads(op, between) if is_product and between else []
            if early:
                ordered += *early, LoadsIssued(NO_VALUE, ())
            ordered += [*(x for x in between or () if x not in early), op]
            between = [] if is_product else None
        super().copy_ops([*ordered, *(between or ())])


def _loads(product: Op, between: list[Op]) -> list[Op]:
    """The product's loads from shared memory among `between`, with their addresses, if they can move."""
    loads = [
        x
        for x in product.operands
        if x in between and isinstance(x, Load) and x.buffer.address_space == "shared"
    ]
    needed = [x for x in postorder(loads, lambda x: x not in between) if x in between]
    needs_only_scalars = all(x in loads or not (x.dims or x.reads) for x in needed)
    return needed if needs_only_scalars and sum(map(bytes_per_thread, loads)) <= _MOST_BYTES else []
