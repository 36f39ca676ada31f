"""Inclusive scans under the user's own combining function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..ir.core import Block, Op
from ..ir.layout import Dim
from ..ir.operands import Operands
from .elementwise import Broadcast

T = TypeVar("T")


class Scan(Op):
    """Result `res_idx` of a scan.

    The combiner is a closed, pointwise function. It takes the left values, the right ones and the captured.
    """

    dim: Dim
    combiner: Block
    res_idx: int
    values = Operands(lambda op: op.count)
    captured = Operands()

    @property
    def count(self) -> int:
        return len(self.combiner.yields)

    def combine(
        self, left: Sequence[T], right: Sequence[T], captured: Sequence[T], apply: Callable[[Op, list[T]], T]
    ) -> list[T]:
        """Replays the combiner on values of one shape. `apply` computes one of its ops."""
        values = dict(zip(self.combiner.arguments, (*left, *right, *captured), strict=True))
        for op in self.combiner.ops:
            operands = [values[operand] for operand in op.operands]
            values[op] = operands[0] if isinstance(op, Broadcast) else apply(op, operands)
        return [values[result] for result in self.combiner.yields]
