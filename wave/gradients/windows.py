"""Turns a gather's gradient into another gather, where its positions can be solved for.

A convolution reads `x` at `index(O) + 2 * index(W)`. Instead of sending each term of the gradient there by
an atomic, element `n` of `x` collects them: for each `W`, the term at `O = n - 2 * W`. A stride along `O`
would need a division for each term, which costs far more than the atomic.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..ir.core import Op, Program, postorder, union, without
from ..ir.layout import Dim
from ..ops.elementwise import Broadcast, Elementwise, unbroadcast
from ..ops.indexed import Gather, plain_indexing
from ..ops.leaves import Index, constant_value, index
from ..ops.mma import Mma, mma
from ..ops.reduce import Contraction, Reduce, reduce
from ..passes.takes import moved_into_reads
from .sweep import Gradient, Sweep, conjuncts

_SIGNS: dict[str, Sequence[int]] = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def window_dims(program: Program) -> tuple[Dim, ...]:
    """The dimensions of positions that have several. The longest is solved for, and the others are summed."""
    gathers = (op for op in program.body.walk() if isinstance(op, Gather) and op.dtype.is_floating_point)
    strides = (_strides(x) for op in gathers for x in op.positions.values())
    return union(*([*found] for found in strides if len(found) > 1))


def collected(sweep: Sweep, op: Gather, gradient: Gradient, longest_first: Sequence[Dim]) -> Gradient | None:
    """The gradient of the whole buffer, as a value. None if it has to be scattered."""
    own, positions = op.indexing.own, {dim: sweep.new[x] for dim, x in op.positions.items()}
    if op.indexing != plain_indexing(op.buffer.dims, op.indexing.at):
        return None
    at, valid = dict[Dim, Op](), list[Op]()
    for dim, position in positions.items():
        here = sweep.term(sweep.add(index(dim)))
        if not without(position.dims, own):
            valid.append((here == sweep.term(position)).op)
            continue
        shared = union(own, *(x.dims for other, x in positions.items() if other != dim))
        strides = {along: x for along, x in _strides(position).items() if along not in shared}
        if not strides:
            return None
        along = min(strides, key=[*longest_first, *strides].index)
        rest = moved_into_reads(sweep, position, {along: sweep.constant(0)}, {})
        if rest is None or abs(strides[along]) != 1:
            return None
        at[along] = ((here - sweep.term(rest)) * strides[along]).op
    summed = without(op.dims, (*own, *at))
    if not set(positions).isdisjoint(summed):
        return None
    in_range = {along: sweep.is_within(position, along) for along, position in at.items()}
    implied = conjuncts(sweep.all(sweep.is_within(position, dim) for dim, position in positions.items()))
    conditions = [moved_into_reads(sweep, x, at, in_range) for x in gradient.conditions if x not in implied]
    if None in conditions:
        return None
    everywhere = Gradient(gradient.value).only_where(*filter(None, conditions), *valid, *in_range.values())
    return _summed(sweep, everywhere, at, in_range, summed)


def _summed(
    sweep: Sweep, gradient: Gradient, at: Mapping[Dim, Op], in_range: Mapping[Dim, Op], dims: Sequence[Dim]
) -> Gradient | None:
    """The gradient's value is moved here. If it is a product, that takes the sum over the window too."""
    value, factors = sweep.factored(gradient.value, lambda x: not x.dims)
    inner = [x for x in gradient.conditions if not set(dims).isdisjoint(x.dims)]
    new_dims = union(dims, *(x.dims for x in (*at.values(), *inner)))
    is_open = isinstance(value, Contraction) and set(value.contracted).isdisjoint((*new_dims, *at))
    moved = [moved_into_reads(sweep, x, at, in_range) for x in (value.operands if is_open else [value])]
    if len(operands := [x for x in moved if x]) < len(moved):
        return None
    if is_open and isinstance(value, Mma):
        first, second = sorted(operands, key=lambda x: len(without(new_dims, x.dims)))
        if inner and first is not operands[0]:
            return None  # the gradient could not be masked, so a NaN in it would spread beyond its window
        inside = [x for x in dims if x in second.dims]
        if not all(map(sweep.moves_out_of(inside, inner), factors)):
            product = sweep.fold("mul", [sweep.converted(first, value.dtype), *factors])
            first, factors = sweep.converted(product, first.dtype), []
        first = sweep.spread(sweep.masked(first, inner), dims)
        total = sweep.add(mma(first, second, (*value.contracted, *inside), value.dtype))
        operands, factors = [sweep.scaled(total, factors, inside)], []
        gradient = gradient._replace(conditions=tuple(x for x in gradient.conditions if x not in inner))
        dims = without(dims, inside)
    elif is_open and isinstance(value, Reduce):
        operands = [sweep.add(reduce(value.function, operands[0], value.contracted))]
    return sweep.summed(gradient._replace(value=sweep.fold("mul", [*operands, *factors])), dims)


def _strides(position: Op) -> dict[Dim, int]:
    """How far a position moves in a step along each dimension in which it is linear, by a known number."""
    found: dict[Op, dict[Dim, int | None]] = {}
    for op in postorder([position], lambda x: not isinstance(x, Elementwise | Broadcast)):
        function = (
            op.function if isinstance(op, Elementwise) else "add" if isinstance(op, Broadcast) else None
        )
        numbers = [constant_value(unbroadcast(x)) for x in op.operands]
        weights = numbers[::-1] if function == "mul" else _SIGNS.get(function or "", ())
        found[op] = (
            {op.dims[0]: 1} if isinstance(op, Index) else dict.fromkeys(op.dims, 0 if weights else None)
        )
        for operand, weight in zip(op.operands, weights):
            for dim, stride in found[operand].items():
                if (so_far := found[op][dim]) is None or stride is None or weight is None:
                    found[op][dim] = None
                else:
                    found[op][dim] = so_far + stride * int(weight)
    return {dim: stride for dim, stride in found[position].items() if stride}
