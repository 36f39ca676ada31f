"""The gradients of `split`, `merge`, `rename`, `take` and the like, which move a register's elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..ir.core import Buffer, Op, Type, union, without
from ..ir.dtypes import DType, i1
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, is_call, uniform_value
from ..ops.indexed import Reshape, Take, plain_indexing
from ..ops.leaves import Index, index
from ..ops.memory import Stage
from .scattering import Scatterer, run_in
from .sweep import Gradient, Sweep, conjuncts, wide


def taken(sweep: Sweep, value: Op, at: Mapping[Dim, Op], in_range: Mapping[Dim, Op]) -> Op:
    """The value's elements at these positions. Along a dimension that it lacks there is nothing to move."""
    if not (at := {dim: x for dim, x in at.items() if dim in value.dims}):
        return value
    indexing, source = plain_indexing(value.dims, [*at]), sweep.add(Stage(value.type, (value,)))
    mask = sweep.all(in_range[dim] for dim in at if dim in in_range)
    return sweep.add(Take(Type(indexing.reach(at), value.dtype), (source, mask, *at.values()), indexing))


def _moved(gradient: Gradient, move: Callable[[Op], Op]) -> Gradient:
    return Gradient(move(gradient.value)).only_where(*map(move, gradient.conditions))


def reverse_reshape(sweep: Sweep, op: Reshape, gradient: Gradient) -> None:
    made, lost = without(op.dims, op.source.dims), without(op.source.dims, op.dims)

    def move(x: Op) -> Op:
        if set(made).isdisjoint(x.dims):
            return x
        dims = tuple(dim for dim in op.source.dims if dim in (*without(x.dims, made), *lost))
        return sweep.add(op.replace(type=Type(dims, x.dtype), operands=(sweep.spread(x, made),)))

    sweep.send(op.source, _moved(gradient, move), op.source.dims)


def reverse_take(scatterer: Scatterer, op: Take, gradient: Gradient) -> None:
    sweep, source, site = scatterer.sweep, op.source, scatterer.sweep.sites[op]
    at = {dim: sweep.new[x] for dim, x in op.positions.items()}
    picks = without(op.dims, op.indexing.own)
    if runs := _runs(op, site.looped):
        sweep.send(source, _run_backwards(sweep, op, gradient, runs), source.dims)
    elif set(at).isdisjoint(op.dims) and not (picks and sweep.budget.fits(source.dims)):
        # Each element asks whether it was picked. That takes no memory, which a large source would.
        matches = (sweep.apply("eq", sweep.add(index(dim)), position) for dim, position in at.items())
        sweep.send(source, gradient.only_where(*matches), union(source.dims, picks))
    else:
        temporaries, in_range = scatterer.temporaries, sweep.new[op.mask]

        def zeros(dtype: DType) -> Buffer:
            memory = temporaries.memory(source.dims, dtype, is_overwritten=bool(site.parents))
            if site.parents:
                temporaries.store(sweep.constant(0, dtype), memory)
            return memory

        scatterer.add(gradient, site, in_range, twin := zeros(wide(source.dtype)), op.indexing, at)
        found = Gradient(temporaries.load(twin))
        if source in sweep.exposed and not {*gradient.conditions} <= {*conjuncts(in_range)}:
            scatterer.mark(gradient, in_range, reached := zeros(i1), op.indexing, at)
            found = found.only_where(temporaries.load(reached))
        sweep.send(source, found, source.dims)


class _Run(NamedTuple):
    """A position that is `sign * index(along)` plus an offset."""

    along: Dim
    sign: int


def _runs(op: Take, looped: Sequence[Dim]) -> dict[Dim, _Run]:
    """One for each dimension that is given positions, or none at all."""
    own, runs = op.indexing.own, {}
    for dim, position in op.positions.items():
        moving, sign = run_in(position, lambda x: bool(without(x.dims, own)))
        if not isinstance(moving, Index) or moving.dims[0] in own or {dim, *moving.dims} & {*looped}:
            return {}
        runs[dim] = _Run(moving.dims[0], sign)
    return runs if len({run.along for run in runs.values()}) == len(runs) else {}


def _run_backwards(sweep: Sweep, op: Take, gradient: Gradient, runs: Mapping[Dim, _Run]) -> Gradient:
    at, in_range = {}, {}
    for dim, (along, sign) in runs.items():
        position = sweep.add(index(dim))
        if offset := _offset(sweep, op.positions[dim], along):
            position = sweep.apply("sub", position, offset)
        at[along] = position if sign > 0 else sweep.apply("neg", position)
        if not uniform_value(op.mask):  # otherwise the two dimensions have one size
            in_range[along] = sweep.is_within(at[along], along)
    return _moved(gradient, lambda x: taken(sweep, x, at, in_range)).only_where(*in_range.values())


def _offset(sweep: Sweep, position: Op, along: Dim) -> Op | None:
    """The new value of a run at position 0. None stands for 0."""
    if along not in position.dims:
        return sweep.new[position]
    offsets = [_offset(sweep, x, along) for x in position.operands]
    if isinstance(position, Broadcast) or not any(offsets):
        return next(iter(offsets), None)
    function = next(name for name in ("add", "sub", "neg") if is_call(position, name))
    return sweep.apply(function, *(x or sweep.constant(0) for x in offsets))
