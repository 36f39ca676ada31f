"""Reductions that need a whole row's maximum or mean, and that a tile can measure against its own instead.

`argmax` is the first position at which the row's maximum stands. Each tile finds its own maximum and where
that is, and packs both into one integer whose greatest is the answer.

A variance sums squares about the row's mean. The loop sums them about the mean so far, and moves its sums
whenever that changes, as `analysis/merges.py` shows. That is exact for any centre, so a mean that is rounded
costs no digits.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from ...analysis.dependents import varies
from ...analysis.patterns import match_pattern
from ...ir.core import Argument, Op, Type, without
from ...ir.dtypes import f32, f64, i32, i64, limits
from ...ir.layout import Dim
from ...ir.shapes import Shapes
from ...ops.elementwise import broadcast, is_call, unbroadcast
from ...ops.leaves import Index, constant, constant_value, size
from ...ops.reduce import Contraction, Reduce, reduce
from .expressions import Carried, as_dtype, call

_POSITIONS = 1 << 32  # what the lower half of an i64 holds


class Summary(NamedTuple):
    source: Op
    """The value along the loop that it is made from."""
    carried: list[Carried]
    result: Op


def summary(op: Contraction, dims: Sequence[Dim], late: Container[Op], shapes: Shapes) -> Summary | None:
    """`late` is what follows from the reductions over `dims` that might share the loop."""
    if isinstance(op, Reduce) and op.function == "minimum" and op.contracted == tuple(dims) == dims[:1]:
        return _first_of_greatest(op, dims[0], late, shapes)
    if isinstance(op, Reduce) and op.function == "add" and op.dtype in (f32, f64):
        return _squares_about_mean(op, dims, late)
    return None


def _first_of_greatest(op: Reduce, dim: Dim, late: Container[Op], shapes: Shapes) -> Summary | None:
    found = match_pattern(op.source, ("where", ("eq", lambda x: x not in late, Reduce), Index, Op))
    if not found or shapes.largest(dim) >= _POSITIONS:
        return None
    keys, greatest, positions, end = found
    is_past_all = end.key() == size(dim).key() or (constant_value(end) or 0) >= shapes.largest(dim)
    of_tile = reduce("maximum", keys, [dim]) if dim in keys.dims else None
    if not (of_tile and greatest.key() == of_tile.key() and keys.dtype == i32 and is_past_all):
        return None
    if positions.dims != (dim,):
        return None
    first = reduce("minimum", call("where", call("eq", keys, of_tile), positions, end), [dim])
    packed = call("add", call("shl", as_dtype(of_tile, i64), 32), call("sub", _POSITIONS - 1, first))
    best = Argument(packed.type, ())
    position = call("sub", _POSITIONS - 1, call("and", best, _POSITIONS - 1))
    return Summary(keys, [Carried(limits(i64)[0], best, call("maximum", best, packed))], position)


def _squares_about_mean(op: Reduce, dims: Sequence[Dim], late: Container[Op]) -> Summary | None:
    square = op.source
    if not (is_call(square, "mul") and square.operands[0] is square.operands[1]):
        return None
    found = match_pattern(square.operands[0], ("sub", Op, Op)) or [op, op]
    x, mean = found if found[1] in late else found[::-1]
    if x in late or varies(mean, dims) or without(dims, x.dims) or not _is_scaled_sum(mean, x, late):
        return None
    count = Argument(Type((), x.dtype), ())
    total, offsets, squares = (Argument(Type(without(x.dims, dims), x.dtype), ()) for _ in range(3))
    new_count = call("add", count, reduce("add", broadcast(constant(1, x.dtype), dims), dims))
    new_total = call("add", total, reduce("add", x, dims))

    def moved_to(centre: Op) -> tuple[Op, Op]:
        distance = call("sub", call("div", total, call("maximum", count, 1)), centre)
        moved = call("add", offsets, call("mul", count, distance))
        return moved, call("add", squares, call("mul", distance, call("add", offsets, moved)))

    centre = call("div", new_total, call("maximum", new_count, 1))
    centred = call("sub", x, centre)
    terms = (reduce("add", y, dims) for y in (centred, call("mul", centred, centred)))
    news = new_count, new_total, *(call("add", old, term) for old, term in zip(moved_to(centre), terms))
    carried = [Carried(0, old, new) for old, new in zip((count, total, offsets, squares), news)]
    return Summary(x, carried, call("maximum", moved_to(mean)[1], 0))


def _is_scaled_sum(mean: Op, x: Op, late: Container[Op]) -> bool:
    """An infinite element then makes the formula's sum of squares NaN, as it does the loop's."""
    mean = unbroadcast(mean)
    if found := match_pattern(mean, ("mul", Op, Op)) or match_pattern(mean, ("div", Op, Op)):
        mean = found[0] if found[1] not in late else mean
    return isinstance(mean, Reduce) and mean.function == "add" and mean.source is x
