"""What each integer is sure to be a multiple of. Wide accesses and loops of whole tiles need to know."""

from __future__ import annotations

import math

from ..ir.core import Op, Program, postorder
from ..ir.dtypes import i32, i64
from ..ir.layout import Layout
from ..ops.elementwise import Cast, Elementwise, uniform_value
from ..ops.integers import Int, Unknown
from ..ops.leaves import Constant, constant_value
from ..ops.loop import Reduction
from ..ops.registers import Load, Store


class Multiples:
    """Zero is a multiple of everything, and gives 0."""

    def __init__(self, program: Program | None = None) -> None:
        self._known: dict[Op, int] = {}
        for op in program.body.walk() if program else ():
            if isinstance(op, Reduction):
                self.enter_loop(op.position, op.start, op.step or 1)

    def enter_loop(self, position: Op, start: Op, step: int) -> None:
        self._known[position] = math.gcd(self.of(start), step)

    def of(self, value: Op | Int) -> int:
        if isinstance(value, int):
            return abs(value)
        op, known = value.op if isinstance(value, Unknown) else value, self._known
        if op not in known:
            for x in postorder([op], lambda x: x in known or not isinstance(x, Elementwise | Cast)):
                known[x] = known[x] if x in known else self._rule(x)
        return known[op]

    def divides(self, divisor: int, *values: Op | Int) -> bool:
        return all(self.of(value) % divisor == 0 for value in values)

    def has_aligned_vectors(self, op: Load | Store, layout: Layout) -> bool:
        """Whether each vector of an access in this layout is contiguous, and aligned to its length."""
        rows = [x for dim, x in op.strides.items() if dim != layout.vector_dim and layout.extent(dim) > 1]
        return (
            layout.vector_dim is not None
            and constant_value(op.strides[layout.vector_dim]) == layout.element_step == 1
            and uniform_value(op.displacement) == 0
            and self.divides(layout.width, op.offset, *rows)
        )

    def _rule(self, op: Op) -> int:
        if op.dtype not in (i32, i64) or not isinstance(op, Constant | Elementwise | Cast):
            return 1
        if isinstance(op, Constant):
            return abs(int(op.value))
        operands = [self._known[x] for x in op.operands]
        if isinstance(op, Cast):
            return math.gcd(*operands, 1 << 31)
        match op.function:
            case "mul":
                # Where the product wraps around, only its powers of two are left.
                product = math.prod(operands)
                return product if product < 1 << 31 else math.gcd(product, 1 << 31)
            case "add" | "sub" | "minimum" | "maximum":
                return math.gcd(*operands)
            case "where":
                return math.gcd(*operands[1:])
            case "xor":
                return math.gcd(*(n & -n for n in operands))
            case "and":
                return math.lcm(*(n & -n for n in operands))
        return 1
