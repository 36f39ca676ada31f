"""`argmax` and `topk`, written in terms of reductions over integer keys."""

from __future__ import annotations

from typing import Any

from ..errors import WaveError, user_location
from ..ir.core import Op, Type, union, without
from ..ir.dtypes import f32, f64, i32, i64, limits, u32
from ..ops.indexed import Take, plain_indexing
from ..ops.memory import Read, Stage
from . import dimensions, reductions
from .functions import bitcast, index, permute, where
from .loops import reduction
from .register import Register, filled, wrap
from .session import current
from .size_rules import Selection
from .symbols import as_dim, symbol
from .values import as_value


def argmax(x: Any, *, dim: Any) -> Register:
    """The position of the greatest element in the whole of `dim`: the first of equals, and NaN wins."""
    value = as_value(x)
    # It takes two passes, and arithmetic that was done twice might round differently.
    keys = _keys(value) if isinstance(value, Read) else _kept(_keys(value))
    greatest = reductions.max(keys, dim=symbol(as_dim(dim)))
    current().require(Selection(as_dim(dim), None, user_location()))
    return _first(keys == greatest, dim)


def topk(x: Any, *, dim: Any, into: Any) -> tuple[Register, Register]:
    """The greatest values along `dim` and their positions, descending along `into`, by `argmax`'s rule."""
    session, value, along, count = current(), as_value(x), as_dim(dim), as_dim(into)
    if along not in value.dims or count in value.dims:
        raise WaveError(
            f"topk cannot pick along {along} into {count} from a value over [{', '.join(value.dims)}]",
            "dim= is one of the value's dimensions, and into= is a new one, such as wave.dim makes.",
        )
    session.check_sized(count)
    session.require(Selection(along, count, user_location()))
    value = session.add(Stage(value.type, (value,)))
    keys, rows = _kept(_keys(value)), union(without(value.dims, (along,)), session.bound_dims((along,)))
    least, greatest = limits(keys.dtype)
    start = [filled(greatest, rows, keys.dtype), filled(-1, rows, i64), filled(-1, (*rows, count), i64), 0]

    @reduction(dimensions.dim(f"{count} rounds", into), init_args=start, step=1)
    def rounds(last_key: Register, last: Register, found: Register, turn: Register) -> tuple[Register, ...]:
        left = (keys < last_key) | ((keys == last_key) & (index(dim) > last))
        key = reductions.max(where(left, keys, least), dim=dim)
        position = _first(left & (keys == key), dim)
        return key, position, where((index(into) == turn) & (position < dim), position, found), turn + 1

    dims = union([count if name == along else name for name in value.dims], rows)
    positions = permute(rounds[2], [symbol(name) for name in dims])
    exists = positions >= 0  # a loop's tile may have too few
    operands = value, as_value(exists), as_value(positions)
    taken = session.add(Take(Type(dims, value.dtype), operands, plain_indexing(value.dims, (along,))))
    return where(exists, wrap(taken), limits(value.dtype)[0]), positions


def _first(condition: Register, dim: Any) -> Register:
    return reductions.min(where(condition, index(dim), dim), dim=dim)


def _keys(value: Op) -> Register:
    """Integers in the order of the values, with the two zeros equal and NaN above all."""
    x, dtype = wrap(value), value.dtype
    if not dtype.is_floating_point:
        return x.to(i64 if dtype in (u32, i64) else i32)
    wide, integer, infinity = (f64, i64, 0x7FF << 52) if dtype == f64 else (f32, i32, 0xFF << 23)
    bits, (least, greatest) = bitcast(x.to(wide), integer), limits(integer)
    magnitude = where(bits < 0, bits - least, bits)
    return where(magnitude > infinity, greatest, where(bits < 0, -magnitude, bits))


def _kept(x: Register) -> Register:
    value = as_value(x)
    return wrap(current().add(Stage(value.type, (value,))))
