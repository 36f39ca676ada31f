"""How long a chain of float additions may be, and the compensated addition that longer ones use.

Each addition rounds at the size of the total so far. Where the terms are alike, as in a sum of 0.1s,
those errors all lean one way, and a chain of n loses about n / 4 units in the last place.
"""

from __future__ import annotations

import math

from ..ir.builder import Builder
from ..ir.core import Op
from .elementwise import elementwise
from .leaves import constant

LONGEST_SUM_CHAIN = 32
"""PyTorch's sums cascade through chains of 16 or more."""

LONGEST_PRODUCT_CHAIN = 256
"""About the depth of a block in the matrix products that PyTorch calls."""
LONGEST_RESCALED_CHAIN = 2048
"""PyTorch's attention rescales and adds once for each 512 keys, and Wave's tiles are shorter."""


_WORTH_DIVIDING = 1.5  # times its limit: dividing a chain that is only a little over gains nothing


def is_too_long(additions: float, longest: float) -> bool:
    return additions > _WORTH_DIVIDING * longest


def add_compensated(builder: Builder, total: Op, lost: Op, term: Op) -> tuple[Op, Op]:
    """One step of Kahan's summation: the new total, and what rounding has left out of it."""

    def apply(function: str, *operands: Op) -> Op:
        return builder.add(elementwise(function, *operands))

    owed = apply("add", lost, term)
    new_total = apply("add", total, owed)
    rest = apply("sub", owed, apply("sub", new_total, total))
    # Beside an infinite total the rest is NaN, which must not reach the next total.
    infinity, zero = (builder.add(constant(x, total.dtype)) for x in (math.inf, 0))
    return new_total, apply("where", apply("lt", apply("abs", rest), infinity), rest, zero)
