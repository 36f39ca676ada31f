"""Loops that move a register tile across a wave's tile. Interior steps carry no masks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.builder import Builder
from ..ir.core import Op, Type
from ..ir.dtypes import HALVES, DType, Number, f32, i1
from ..ir.launch import round_up
from ..ir.layout import Digit, Dim, Layout, Owner
from ..ops.elementwise import Cast, Elementwise, cast
from ..ops.integers import Int, as_int, as_op, greatest, least
from ..ops.leaves import constant
from ..ops.loop import add_loop, add_results
from ..ops.registers import Below


class Tile(NamedTuple):
    """The part of a dimension that a wave is working on."""

    origin: Int
    extent: Int
    multiple: int
    """The extent is always a multiple of this."""


class Span(NamedTuple):
    """The part of a Tile that is in registers. Positions from `limit` on are padding."""

    offset: Int
    size: int
    limit: Int


class Axis(NamedTuple):
    """One loop of a sweep: from `begin` to `end` within the tile, `size` at a time."""

    dim: Dim
    size: int
    begin: Int
    end: Int
    ragged: bool
    shrinks_to: int | None
    """An edge of known length may use a smaller register tile, a multiple of this."""
    ends_shorter: bool = False
    """Whether the last few steps are each one position shorter, so that none of them is mostly padding."""


Spans = Mapping[Dim, Span]


class View(NamedTuple):
    """A register tile's place in the current tile, and how threads and vectors divide it."""

    spans: Spans
    unit: Layout

    def type(self, dims: Sequence[Dim], dtype: DType) -> Type:
        return Type.laid_out(self.unit.tiled({dim: self.spans[dim].size for dim in dims}), dtype)

    def along(self, dim: Dim, width: int) -> View:
        """The same register tile in one thread's vectors along `dim`."""
        return View(self.spans, Layout.of({dim: [Digit(Owner.ELEMENT, width)]}))


def without_padding(builder: Builder, x: Op, view: View, dims: Sequence[Dim], neutral: Number) -> Op:
    add = builder.add
    if isinstance(x, Cast) and x.dtype in HALVES and x.source.dtype == f32 and neutral == 0:
        # Halves lie in pairs, which a mask would have to part. A sum may want the same masked floats, too.
        return add(cast(without_padding(builder, x.source, view, dims, 0), x.dtype))
    for dim in dims:
        _, size, limit = view.spans[dim]
        if limit != size:
            live = add(Below(view.type((dim,), i1), (as_op(builder, limit),)))
            x = add(Elementwise(x.type, (live, x, add(constant(neutral, x.dtype))), "where"))
    return x


def row_major_tiles(workgroup: Int, counts: Mapping[Dim, Any]) -> dict[Dim, Int]:
    """Which of the `counts` tiles along each dimension a workgroup takes, if the last varies fastest."""
    numbers = {}
    for dim in reversed([*counts]):
        numbers[dim], workgroup = workgroup % counts[dim], workgroup // counts[dim]
    return numbers


Body = Callable[[Spans, Sequence[Op]], Sequence[Op]]


def counted_loop(
    builder: Builder,
    begin: Int,
    end: Int,
    step: int,
    init_args: Sequence[Op],
    body: Callable[[Int, Sequence[Op]], Sequence[Op]],
) -> Sequence[Op]:
    """Adds a loop, or its body alone if that is known to run at most once. Gives the results."""
    if isinstance(begin, int) and isinstance(end, int) and end - begin <= step:
        return body(begin, init_args) if begin < end else init_args
    bounds = as_op(builder, begin), as_op(builder, end)
    loop = add_loop(builder, bounds, step, init_args, lambda at, *carried: body(as_int(builder, at), carried))
    return add_results(builder, loop)


def only_if(builder: Builder, count: Int, work: Callable[[], object]) -> None:
    """Adds work that is done `count` times, which is 0 or 1."""

    def body(*_: object) -> Sequence[Op]:
        work()
        return ()

    counted_loop(builder, 0, count, 1, (), body)


def sweep(
    builder: Builder,
    axes: Sequence[Axis],
    spans: Spans,
    init_args: Sequence[Op],
    body: Body,
    interior: bool = True,
) -> Sequence[Op]:
    """Calls `body` for the interior and once for each axis's edge, so code grows linearly with rank."""
    if not axes:
        return body(spans, init_args)
    (dim, size, begin, end, ragged, shrinks_to, ends_shorter), inner = axes[0], axes[1:]
    edge_size = size - 1 if ends_shorter and interior else size

    def whole_step(offset: Int, carried: Sequence[Op]) -> Sequence[Op]:
        return sweep(builder, inner, {**spans, dim: Span(offset, size, size)}, carried, body, interior)

    def edge_step(offset: Int, carried: Sequence[Op]) -> Sequence[Op]:
        limit = least(end - offset, edge_size)
        shrunk = round_up(limit, shrinks_to) if shrinks_to and isinstance(limit, int) else edge_size
        # With no whole step before it, this edge is all there is, and its inner loops are the hot ones.
        alone = interior and isinstance(limit, int) and offset == begin
        return sweep(builder, inner, {**spans, dim: Span(offset, shrunk, limit)}, carried, body, alone)

    if not ragged:
        return counted_loop(builder, begin, end, size, init_args, whole_step)
    if not interior:
        return counted_loop(builder, begin, end, size, init_args, edge_step)
    if ends_shorter:
        # 56 is 6 * 6 + 4 * 5. A length that is no such sum, as 13 is not, takes only short steps.
        short_steps = round_up(end - begin, size) - (end - begin)
        edge = greatest(end - short_steps * edge_size, begin)
    else:
        edge = begin + (end - begin) // size * size
    init_args = counted_loop(builder, begin, edge, size, init_args, whole_step)
    return counted_loop(builder, edge, end, edge_size, init_args, edge_step)
