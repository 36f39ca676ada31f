"""Inclusive scans under the user's own combining function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ..ir.builder import Builder
from ..ir.core import Block, Op
from ..ir.dtypes import f32, f64
from ..ir.layout import Dim
from ..ir.operands import Operands
from .elementwise import Broadcast, Detach, Elementwise, is_call
from .summation import add_compensated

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

    @property
    def float_functions(self) -> set[str]:
        """What the combiner does with floats: the names of its functions, and of its other ops."""
        ops = (op for op in self.combiner.ops if not isinstance(op, Broadcast | Detach))
        on_floats = (op for op in ops if any(x.dtype.is_floating_point for x in (op, *op.operands)))
        return {op.function if isinstance(op, Elementwise) else type(op).__name__ for op in on_floats}

    @property
    def is_float_sum(self) -> bool:
        """Whether its floats are running sums, perhaps of segments, that `combine_compensated` can take."""
        floats = {x.dtype for x in self.values if x.dtype.is_floating_point}
        return {"add"} <= self.float_functions <= {"add", "where"} and floats <= {f32, f64}

    def combine(
        self, left: Sequence[T], right: Sequence[T], captured: Sequence[T], apply: Callable[[Op, list[T]], T]
    ) -> list[T]:
        """Replays the combiner on values of one shape. `apply` computes one of its ops."""
        values = dict(zip(self.combiner.arguments, (*left, *right, *captured), strict=True))
        for op in self.combiner.ops:
            operands = [values[operand] for operand in op.operands]
            values[op] = operands[0] if isinstance(op, Broadcast | Detach) else apply(op, operands)
        return [values[result] for result in self.combiner.yields]

    def combine_compensated(
        self,
        builder: Builder,
        carried: Sequence[Op],
        exact: Sequence[tuple[Op, Op]],
        apply: Callable[[Op, Sequence[Op]], Op],
    ) -> list[Op]:
        """Replays the combiner on pairs: a value, and what rounding has left out of it.

        `carried` and the result are the values, then what each lacks. `exact` are the other arguments.
        """

        def apply_to_pairs(inner: Op, operands: list[tuple[Op, Op]]) -> tuple[Op, Op]:
            values, lost = zip(*operands)
            if not inner.dtype.is_floating_point:
                return (value := apply(inner, values)), value
            if is_call(inner, "where"):
                return apply(inner, values), apply(inner, [values[0], *lost[1:]])
            return add_compensated(builder, values[0], apply(inner, lost), values[1])

        count = self.count
        pairs = self.combine([*zip(carried, carried[count:])], exact[:count], exact[count:], apply_to_pairs)
        return [x for column in zip(*pairs) for x in column]
