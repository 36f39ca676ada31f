"""Random numbers that are a function of a seed and a position.

Position `p` takes word `p % 4` of Philox's block for the counter `p // 4`, and the seed is the key. The
upper half of the counter tells `rand` from `randn`, so that one seed may serve both.
"""

from __future__ import annotations

from typing import Any

from ..errors import WaveError
from ..ir.core import union
from ..ir.dtypes import NAMES, f32, i32, i64
from ..ops import leaves
from ..ops.elementwise import broadcast
from .promotion import is_integer
from .register import Register, wrap
from .session import current
from .size_guard import symbol
from .symbols import as_dims
from .values import apply, as_operand

_UNIFORM, _NORMAL = range(2)

# A normal number exceeds (1 - u) P(sqrt(4 - log(u (2 - u))) - 3.5) in size with probability u, for u from
# 2^-32 to 1. P is a weighted least-squares fit, with the constant term first. Relative error: 2.3e-6.
_QUANTILE = (
    3.8257444, 1.7212778, -0.09159784, 0.018182678, 0.0086855935, -0.017649198, 0.016638167, -0.004832621,
    -0.004618883, 0.0028725166, 0.0004004847, -0.00037659175,
)  # fmt: skip


def rand(seed: Any, dims: Any) -> Register:
    """Uniform f32 numbers in [0, 1). Each depends only on `seed` and on its row-major position in `dims`."""
    upper_bits = (_random_word(seed, dims, _UNIFORM).to(i32) >> 8) & 0xFFFFFF  # as many as f32 holds
    return upper_bits.to(f32) * 2.0**-24


def randn(seed: Any, dims: Any) -> Register:
    """Standard normal f32 numbers. Each depends only on `seed` and on its row-major position in `dims`."""
    word = _random_word(seed, dims, _NORMAL).to(i32)
    tail = ((word & 0x7FFFFFFF).to(f32) + 0.5) * 2.0**-31
    t = _call("sqrt", 4 - _call("log", tail * (2 - tail))) - 3.5
    ratio = wrap(current().add(leaves.constant(_QUANTILE[-1], f32)))
    for coefficient in reversed(_QUANTILE[:-1]):
        ratio = _call("fma", t, ratio, coefficient)
    return (1 - tail) * ratio * (word >> 31 | 1).to(f32)


def _random_word(seed: Any, dims: Any, stream: int) -> Register:
    """It has `dims`, and then those that only `seed` has."""
    key, names, add = Register(as_operand(seed)), as_dims(dims), current().add
    if not is_integer(key.dtype):
        raise WaveError(
            f"a seed must be an integer, not {NAMES[key.dtype]}",
            "Pass an `int` argument, or an integer register.",
        )
    position = wrap(add(leaves.constant(0, i64)))
    for name in names:
        position = position * symbol(name) + wrap(add(leaves.index(name)))
    word = as_operand(_call("philox", key.to(i64), position >> 2, stream, position)).op
    return wrap(add(broadcast(word, union(names, word.dims))))


def _call(function: str, *operands: Any) -> Register:
    return Register(apply(function, *map(as_operand, operands)))
