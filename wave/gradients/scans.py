"""The gradient of a scan, which is a scan from the other end.

A scan gives `y[t] = combine(y[t - 1], x[t])`. With `A[t]` for the derivative of that by its left side, all
that reaches `y[t]` is `g[t] + A[t + 1] * (all that reaches y[t + 1])`. Such steps compose, so they can be
scanned. For a sum every `A` is 1, and only `g` is scanned.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from ..ir.core import Argument, Block, Op, Type, union
from ..ops.elementwise import Broadcast, broadcast_dims, elementwise, uniform_value
from ..ops.leaves import index, size
from ..ops.reduce import reduce
from ..ops.scan import Scan
from .pointwise import operand_gradients
from .rearrangements import taken
from .sweep import Gradient, Sweep, wide

Apply = Callable[..., Op]


def reverse_scan(sweep: Sweep, op: Scan, gradient: Gradient) -> None:
    ends, new, count = _Ends(sweep, op), sweep.on_new_operands(op), op.count
    results = [sweep.add(new.replace(type=x.type, res_idx=i)) for i, x in enumerate(new.values)]
    step = _Step(sweep, op, [*map(ends.previous, results)], new.values, new.captured)
    slopes = {}
    for j in (j for j, x in enumerate(results) if x.dtype.is_floating_point):
        found = step.gradients({j: Gradient(sweep.constant(1, wide(results[j].dtype)))})
        slopes.update({(i, j): sweep.masked(*x) for i, x in found.items() if i < count})
    # Past the last position that has a gradient there is none, even where a slope is NaN.
    steady = [x for x in gradient.conditions if op.dim not in x.dims]
    if varying := [x for x in gradient.conditions if x not in steady]:
        (reached,) = _scanned(
            sweep, op, lambda f, a, b: [f("or", *a, *b)], [ends.flipped(sweep.all(varying))]
        )
        steady.append(ends.flipped(reached))
        slopes = {key: x if uniform_value(x) else sweep.masked(x, steady[-1:]) for key, x in slopes.items()}
    totals = _reaching(sweep, op, ends, sweep.masked(gradient.value, varying), slopes)
    arriving = {i: Gradient(x).only_where(*steady) for i, x in totals.items()}
    found = step.gradients({i: x.only_where(ends.has_previous) for i, x in arriving.items()})
    for i, x in arriving.items():
        sweep.send(op.values[i], x.only_where(sweep.apply("invert", ends.has_previous)), op.dims)
    for place, x in found.items():
        if place >= count:
            sweep.send(op.operands[place - count], x, op.dims)


class _Ends:
    """Moves values along the scan's dimension: all of it, or the tile of a loop."""

    def __init__(self, sweep: Sweep, op: Scan) -> None:
        self.sweep, self.dim, self.here = sweep, op.dim, sweep.term(sweep.add(index(op.dim)))
        self.is_tile = op.dim in sweep.sites[op].looped
        if self.is_tile:
            ends = (reduce(function, self.here.op, [op.dim]) for function in ("minimum", "maximum"))
            self.first, self.last = (sweep.term(sweep.add(x)) for x in ends)
        else:
            self.first, self.last = sweep.term(sweep.constant(0)), sweep.term(sweep.add(size(op.dim))) - 1
        self.has_previous = (self.here > self.first).op

    def previous(self, value: Op) -> Op:
        in_range = (self.here > self.first) & (self.here <= self.last) if self.is_tile else self.here > 0
        return taken(self.sweep, value, {self.dim: (self.here - 1).op}, {self.dim: in_range.op})

    def flipped(self, value: Op) -> Op:
        in_tile = (
            {self.dim: ((self.here >= self.first) & (self.here <= self.last)).op} if self.is_tile else {}
        )
        return taken(self.sweep, value, {self.dim: (self.first + self.last - self.here).op}, in_tile)

    def flipped_next(self, value: Op) -> Op:
        """What `flipped` would have one place earlier, and 0 in the first place."""
        in_range = (self.here > self.first) & (self.here <= self.last) if self.is_tile else self.here > 0
        at = self.first + self.last + 1 - self.here
        return self.sweep.masked(
            taken(self.sweep, value, {self.dim: at.op}, {self.dim: in_range.op}), [in_range.op]
        )


class _Step:
    """The combiner, applied to each position and the result before it."""

    def __init__(self, sweep: Sweep, op: Scan, *arguments: Sequence[Op]) -> None:
        self.sweep, self.block = sweep, op.combiner
        self.values = dict(zip(self.block.arguments, itertools.chain(*arguments), strict=True))
        for inner in self.block.ops:
            operands = tuple(self.values[x] for x in inner.operands)
            new = inner.replace(type=Type(broadcast_dims(operands), inner.dtype), operands=operands)
            self.values[inner] = operands[0] if isinstance(inner, Broadcast) else sweep.add(new)

    def gradients(self, of_results: Mapping[int, Gradient]) -> dict[int, Gradient]:
        """By the place of the combiner's argument."""
        sweep, found = self.sweep, defaultdict[Op, list[Gradient]](list)
        for res_idx, gradient in of_results.items():
            found[self.block.yields[res_idx]].append(gradient)
        for op in reversed(self.block.ops):
            if found[op]:
                for place, gradient in operand_gradients(sweep, op, sweep.total(found[op]), self.values):
                    found[op.operands[place]].append(gradient)
        return {i: sweep.total(found[x]) for i, x in enumerate(self.block.arguments) if found[x]}


def _reaching(
    sweep: Sweep, op: Scan, ends: _Ends, gradient: Op, slopes: Mapping[tuple[int, int], Op]
) -> dict[int, Op]:
    """All that reaches each result. `slopes[i, j]` is how result `j` changes with left value `i`."""
    rows = [op.res_idx]
    for row in rows:
        rows += dict.fromkeys(i for i, j in slopes if j == row and i not in rows)
    pairs = {(i, j) for i, j in slopes if j in rows}
    pairs |= {(i, i) for i in rows}
    for k, i, j in itertools.product(rows, repeat=3):  # what products of such matrices fill in
        pairs |= {(i, j)} if {(i, k), (k, j)} <= pairs else set()
    dtype = max((wide(op.values[i].dtype) for i in rows), key=lambda x: x.itemsize)
    zero, entries = sweep.constant(0, dtype), sorted(pairs)
    if len(rows) == 1 and uniform_value(slopes.get(entries[0], zero)) == 1:
        (total,) = _scanned(sweep, op, lambda f, a, b: [f("add", *a, *b)], [ends.flipped(gradient)])
        return {op.res_idx: ends.flipped(total)}

    def combine(apply: Apply, later: Sequence[Op], earlier: Sequence[Op]) -> list[Op]:
        (vector, matrix), (own, factor) = (
            (dict(zip(rows, side)), dict(zip(entries, side[len(rows) :]))) for side in (later, earlier)
        )

        def dot(i: int, column: Mapping[int, Op], *more: Op) -> Op:
            total, *terms = (
                *(apply("mul", factor[i, k], x) for k, x in column.items() if (i, k) in factor),
                *more,
            )
            for term in terms:
                total = apply("add", total, term)
            return total

        def column(j: int) -> dict[int, Op]:
            return {k: matrix[k, j] for k in rows if (k, j) in matrix}

        return [*(dot(i, vector, own[i]) for i in rows), *(dot(i, column(j)) for i, j in entries)]

    values = [ends.flipped(sweep.converted(gradient, dtype)), *[zero] * (len(rows) - 1)]
    values += (ends.flipped_next(sweep.converted(slopes.get(key, zero), dtype)) for key in entries)
    totals = _scanned(sweep, op, combine, values)
    return {i: sweep.converted(ends.flipped(x), wide(op.values[i].dtype)) for i, x in zip(rows, totals)}


def _scanned(
    sweep: Sweep,
    like: Scan,
    combine: Callable[[Apply, Sequence[Op], Sequence[Op]], list[Op]],
    values: Sequence[Op],
) -> list[Op]:
    dims, ops = union(*(x.dims for x in values), [like.dim]), list[Op]()
    dims = tuple(dim for dim in like.dims if dim in dims)
    left, right = ([Argument(Type(dims, x.dtype), ()) for x in values] for _ in range(2))

    def apply(function: str, *operands: Op) -> Op:
        ops.append(elementwise(function, *operands))
        return ops[-1]

    yields = combine(apply, left, right)
    combiner = Block(tuple(ops), (*left, *right), tuple(yields))
    operands = tuple(sweep.dense(Gradient(x), dims) for x in values)
    return [sweep.add(Scan(x.type, operands, like.dim, combiner, i)) for i, x in enumerate(operands)]
