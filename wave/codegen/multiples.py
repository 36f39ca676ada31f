"""What each offset is sure to be a multiple of. A GPU's wide loads and stores need to know."""

from __future__ import annotations

import math

from ..ir.core import Op, Program
from ..ir.dtypes import i64
from ..ops.elementwise import Elementwise
from ..ops.leaves import Constant
from ..ops.loop import Reduction

_MOST = 16


def known_multiples(program: Program) -> dict[Op, int]:
    """Powers of two, for the integer scalars of which anything is known."""
    multiples: dict[Op, int] = {}
    for op in program.body.walk():
        operands = [multiples.get(operand, 1) for operand in op.operands]
        if isinstance(op, Reduction):
            multiples[op.body.arguments[0]] = math.gcd(operands[0], op.step or 1)
        elif op.dtype != i64 or op.dims:
            continue
        elif isinstance(op, Constant):
            multiples[op] = math.gcd(int(op.value), _MOST)
        elif isinstance(op, Elementwise) and op.function == "mul":
            multiples[op] = min(math.prod(operands), _MOST)
        elif isinstance(op, Elementwise) and op.function in ("add", "sub", "minimum", "maximum"):
            multiples[op] = math.gcd(*operands)
        elif isinstance(op, Elementwise) and op.function == "where":
            multiples[op] = math.gcd(*operands[1:])
    return multiples
