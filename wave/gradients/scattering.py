"""Adds a gradient to memory, at the positions from which the forward took its value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ..analysis.dependents import dependents
from ..analysis.sites import Site
from ..ir.core import Buffer, Op, union, without
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, is_call
from ..ops.indexed import Indexed, Indexing, indexing_of, reach
from ..ops.leaves import Index, index, size
from ..ops.loop import add_loop
from ..ops.memory import Read, Write
from ..ops.reduce import reduce
from ..passes.takes import moved_into_reads
from .sweep import Gradient
from .temporaries import Temporaries

Slice = Callable[[Mapping[Dim, Op]], Op]
"""Gives a value's slice at these positions."""


def run_in(position: Op, moves: Callable[[Op], bool]) -> tuple[Op, int]:
    """Strips a position of the terms that do not move. Gives what is left, and its sign."""
    sign = 1
    while isinstance(position, Broadcast) or is_call(position, "add", "sub", "neg"):
        moving = [x for x in position.operands if moves(x)]
        if len(moving) != 1:
            break
        sign *= -1 if is_call(position, "sub", "neg") and moving[0] is position.operands[-1] else 1
        (position,) = moving
    return position, sign


def is_one_to_one(site: Site) -> bool:
    """Whether an access reaches no element twice, in all the trips of its loops."""
    op = site.op
    assert isinstance(op, Read | Write)
    own, loops = indexing_of(op).own, site.loops
    inside = {x for loop in loops[:1] for x in dependents(loop.body, _changes_by_trip(site))}

    def moves(x: Op) -> bool:
        return x in inside or bool(without(x.dims, own))

    runs = [run_in(x, moves)[0] for x in op.positions.values()] if isinstance(op, Indexed) else []
    apart = union(own, *(x.dims for x in runs if isinstance(x, Index)))
    return not without(reach(op), apart) and all(x.body.dim in apart or x.position in runs for x in loops)


def _changes_by_trip(site: Site) -> list[Op]:
    arguments = [x for loop in site.loops for x in loop.body.arguments]
    written = {op.writes for loop in site.loops for op in loop.body.walk() if op.writes}
    return [*arguments, *(op for loop in site.loops for op in loop.body.walk() if op.reads in written)]


class Scatterer:
    def __init__(self, temporaries: Temporaries, is_ordered: bool, has_slow_atomics: bool) -> None:
        """With `is_ordered`, what goes to one element is added in a fixed order, and not by atomics."""
        self.temporaries, self.sweep = temporaries, temporaries.sweep
        self.is_ordered, self.has_slow_atomics = is_ordered, has_slow_atomics

    def add(
        self,
        gradient: Gradient,
        site: Site,
        in_range: Op,
        buffer: Buffer,
        indexing: Indexing,
        at: Mapping[Dim, Op],
    ) -> None:
        """`site` is the forward's access, and the rest is new."""
        sweep, dims = self.sweep, site.op.dims
        value, mask = sweep.spread(gradient.value, dims), sweep.all([in_range, *gradient.conditions])
        # Whole rows are added by vectors, where atomics would take their elements one by one.
        takes_rows = indexing.dims[-1:] == indexing.own[-1:] and sweep.budget.fits(dims)
        if not (self.is_ordered or (self.has_slow_atomics and takes_rows and not site.parents)):
            self.temporaries.scatter(value, mask, buffer, indexing, at, atomic="add")
        elif colliding := without(dims, indexing.own):
            slices = [self._sliced(x, colliding, site) for x in (value, mask, *at.values())]
            self._in_turn(colliding, site, {}, slices, buffer, indexing)
        else:
            self._read_and_write(value, mask, buffer, indexing, at)

    def mark(
        self, gradient: Gradient, in_range: Op, flags: Buffer, indexing: Indexing, at: Mapping[Dim, Op]
    ) -> None:
        """Sets the flags of the elements that `add` reaches, which tells where their sum exists."""
        mask = self.sweep.all([in_range, *gradient.conditions])
        self.temporaries.scatter(self.sweep.all(()), mask, flags, indexing, at)

    def _sliced(self, value: Op, dims: Sequence[Dim], site: Site) -> Slice:
        """The value comes straight from the memories that it is made of, or else through a temporary."""
        sweep, anywhere = self.sweep, dict.fromkeys(dims, self.sweep.constant(0))
        if not site.parents and moved_into_reads(sweep, value, anywhere, {}):
            return lambda places: moved_into_reads(sweep, value, places, {}) or value
        buffer = self.temporaries.stored(value)
        return lambda places: self.temporaries.load(buffer, {x: places[x] for x in dims if x in value.dims})

    def _in_turn(
        self,
        dims: Sequence[Dim],
        site: Site,
        places: Mapping[Dim, Op],
        slices: Sequence[Slice],
        buffer: Buffer,
        indexing: Indexing,
    ) -> list[Op]:
        """One trip for each position of `dims`. The loops are over twins, as others may be open."""
        sweep = self.sweep
        if not dims:
            value, mask, *at = (slice_of(places) for slice_of in slices)
            self._read_and_write(value, mask, buffer, indexing, dict(zip(indexing.at, at)))
            return []
        dim, *others = dims
        bounds = sweep.constant(0), sweep.add(size(dim))
        if dim in site.looped:
            first, last = (sweep.add(reduce(f, sweep.add(index(dim)), [dim])) for f in ("minimum", "maximum"))
            bounds = first, (sweep.term(last) + 1).op

        def trip(position: Op) -> list[Op]:
            return self._in_turn(others, site, {**places, dim: position}, slices, buffer, indexing)

        add_loop(sweep.builder, bounds, 1, [], trip, self.temporaries.dim(f"turns of {dim}", size(dim)))
        return []

    def _read_and_write(
        self, value: Op, mask: Op, buffer: Buffer, indexing: Indexing, at: Mapping[Dim, Op]
    ) -> None:
        in_range = self.sweep.all(self.sweep.is_within(position, dim) for dim, position in at.items())
        before = self.temporaries.gather(in_range, buffer, indexing, at)
        self.temporaries.scatter(self.sweep.apply("add", before, value), mask, buffer, indexing, at)
