"""`sort`, written in terms of integer keys.

A 32-bit key and its position make one i64. Those are all distinct, so any sort of them is stable. Keys of
64 bits are sorted by their lower half, and then by their upper half.
"""

from __future__ import annotations

from typing import Any

from ..errors import WaveError
from ..ir.dtypes import f32, f64, i32, i64, limits, u32
from ..ops.memory import Sorted, Stage
from . import dimensions
from .accesses import take
from .functions import bitcast, cast, ceil, index, log2, maximum, permute, where
from .register import Register, wrap
from .session import current
from .symbols import as_dim
from .values import as_flag, as_value, require


def sort(x: Any, *, dim: Any, descending: bool = False) -> tuple[Register, Register]:
    """The values in order along `dim`, and the positions that they had. It is stable, and NaN is greatest."""
    value, along = as_value(x), as_dim(dim)
    current().check_not_sliced([along])
    if along not in value.dims:
        raise WaveError(
            f"cannot sort along {along}: the value has dimensions [{', '.join(value.dims)}]",
            "Name one of the value's own dimensions in dim=.",
        )
    dimensions.check_whole(value, [along], "sort along", "Split the memory, and loop over the other factor.")
    values = staged(wrap(value))
    positions = sorted_positions(values, dim, dim, as_flag(descending, "descending"), along)
    return permute(_moved(values, dim, positions), values.dims), positions


def sorted_positions(
    x: Register,
    dim: Any,
    into: Any,
    descending: bool,
    name: str,
    among: Register | None = None,
    is_wanted: Any = 1,
) -> Register:
    """The first of the positions that sort `x`, along `into`. Unless `is_wanted` is 1, they cost nothing.

    Only the positions `among` take part, if given. They lie along its last dimension.
    """
    require(as_value(dim * is_wanted), "u32")
    count = dim if among is None else among.dims[-1]
    exponent = levels_of(count) * is_wanted
    levels = dimensions.dim(f"levels of sorting {name}", exponent)
    padded = dimensions.dim(f"padding of {name} to sort", (1 << exponent) * is_wanted)
    entrants = index(padded) if among is None else take(among, at={count: index(padded)}, fill=dim)

    def keys_at(at: Register) -> Register:
        keys = keys_of(take(x, at={dim: at}))
        return where(at < dim, ~keys if descending else keys, limits(keys.dtype)[1])

    def order_by(words: Register, tie: Register) -> Register:
        packed = as_value(words.to(i64) << 32 | tie)
        op = Sorted(packed.type, (packed,), as_dim(padded), levels=as_dim(levels))
        return wrap(current().add(op))

    def positions(order: Register, at: Register) -> Register:
        return _low_half(_moved(order, padded, at))

    if (keys := keys_at(entrants)).dtype == i32:
        return positions(order_by(keys, entrants), index(into))
    by_lower = order_by(_low_half(keys) - (1 << 31), entrants)
    # Staged, or lavapipe would make a mask of the two shifts.
    by_upper = order_by(staged(keys_at(positions(by_lower, index(padded))) >> 32), index(padded))
    return positions(by_lower, positions(by_upper, index(into)))


def sorting_cost(dim: Any) -> Register:
    """For each element, counted in comparisons by a reduction. It is a fit to timings on a CPU."""
    return levels_of(dim) * levels_of(dim) // 8 + 4


def levels_of(dim: Any) -> Register:
    """At least 2. A size of 1 is a class of its own, and would split that of `dim`."""
    return ceil(log2(cast(maximum(dim, 4), f64))).to(i64)


def keys_of(x: Register) -> Register:
    """Integers in the order of the values, with the two zeros equal and NaN above all."""
    if not x.dtype.is_floating_point:
        return x.to(i64 if x.dtype in (u32, i64) else i32)
    wide, integer, infinity = (f64, i64, 0x7FF << 52) if x.dtype == f64 else (f32, i32, 0xFF << 23)
    bits, (least, greatest) = bitcast(x.to(wide), integer), limits(integer)
    magnitude = where(bits < 0, bits - least, bits)
    return where(magnitude > infinity, greatest, where(bits < 0, -magnitude, bits))


def staged(x: Register, is_sampled: bool = False) -> Register:
    value = as_value(x)
    return wrap(current().add(Stage(value.type, (value,), is_sampled=is_sampled)))


def _low_half(x: Register) -> Register:
    """By casts, since a mask of 64 bits crashes lavapipe with subgroups of 16."""
    return x.to(u32).to(i64)


def _moved(x: Register, dim: Any, positions: Register) -> Register:
    """`take` at positions that are known to be in range."""
    return wrap(dimensions.taken(as_value(x), {as_dim(dim): as_value(positions)}, as_value(True)))
