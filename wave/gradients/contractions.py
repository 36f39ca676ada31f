"""The gradients of sums, products, extremes and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..analysis.patterns import match_pattern
from ..ir.core import Op, Type, postorder, without
from ..ir.dtypes import HALVES, STORAGE_ONLY, DType, bf16, i32
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE, Broadcast, Cast, is_call
from ..ops.leaves import Constant
from ..ops.memory import Read
from ..ops.mma import Mma, mma
from ..ops.reduce import Contraction, Reduce, combining_function, reduce
from .pointwise import support
from .sweep import Gradient, Sweep
from .terms import Term


def reverse_reduce(sweep: Sweep, op: Reduce, gradient: Gradient, is_saved: Callable[[Op], bool]) -> None:
    g = sweep.term(gradient.value)
    if op.function == "mul":
        g = g * _product_of_others(sweep, op)
    elif op.function != "add":
        # An extreme from the forward might equal none of the values as they are computed here.
        x = sweep.term(_repeatable(sweep, op.source, is_saved))
        is_extreme = x == sweep.term(sweep.add(op.replace(operands=(x.op,))))
        shares = sweep.term(sweep.converted(is_extreme.op, op.dtype))
        share = g / sweep.term(sweep.add(reduce("add", shares.op, op.contracted)))
        g = sweep.term(sweep.unless_empty(share.op, op.contracted)) * shares
    sweep.send(op.source, gradient._replace(value=g.op), op.space)


def _product_of_others(sweep: Sweep, op: Reduce) -> Term:
    """Zeros are kept out of the division. Their sum stands for a lone one, whose own derivative is 1."""

    def over_row(function: str, x: Term) -> Term:
        return sweep.term(sweep.add(reduce(function, x.op, op.contracted)))

    x = sweep.term(sweep.new[op.source])
    nonzero, zero = (x == 0).where(1, x), (x == 0).where(x, 0)
    count = sweep.term(sweep.converted((x == 0).op, i32))
    zeros = over_row("add", count) - count
    rest = over_row("mul", nonzero) / nonzero
    return (zeros == 0).where(rest, rest * (zeros == 1).where(over_row("add", zero) - zero, 0))


def _repeatable(sweep: Sweep, value: Op, is_saved: Callable[[Op], bool]) -> Op:
    """The new value, with its sums in a fixed order: it may be computed again in several launches."""
    own, values = sweep.frames[-1].own, dict[Op, Op]()
    looped = {loop.body.dim for loop in sweep.sites[value].loops} if value in sweep.sites else set()

    def is_given(op: Op) -> bool:
        is_sum = isinstance(op, Contraction) and looped.isdisjoint(op.contracted)
        return op not in own or is_saved(op) or not (is_sum or isinstance(op, POINTWISE))

    for op in postorder([value], is_given):
        operands = () if is_given(op) else tuple(values[x] for x in op.operands)
        if not operands:
            values[op] = sweep.new[op]
        elif isinstance(op, Contraction) and combining_function(op) == "add" and op.dtype.is_floating_point:
            total, *factors = operands
            for dim in reversed(op.contracted):
                factor = factors.pop() if factors else sweep.filled(1, Type((dim,), op.dtype))
                total = sweep.add(mma(total, factor, [dim], op.dtype).replace(reproducible=True))
            values[op] = total
        else:
            values[op] = sweep.add(op.replace(operands=operands))
    return values[value]


def reverse_mma(sweep: Sweep, op: Mma, gradient: Gradient) -> None:
    for target, other in (op.a, op.b), (op.b, op.a):
        if target in sweep.active:
            dims, dtype = without(op.dims, target.dims), _narrow_dtype(op) or op.dtype
            factor = _peeled(sweep, other)
            if not (dtype in HALVES and _is_read(other)):  # a GPU copies those straight to its instructions
                factor = factor._replace(value=_without_hidden(sweep, op, gradient, factor.value, dims))
            conditions = sweep.in_any_term(target, gradient.only_where(*factor.conditions).conditions, dims)
            sweep.send(
                target, _product(sweep, gradient, factor, dims, dtype).only_where(*conditions), target.dims
            )


def _without_hidden(sweep: Sweep, op: Mma, gradient: Gradient, factor: Op, dims: Sequence[Dim]) -> Op:
    """A factor may lack dimensions of the gradient's conditions, as a key lacks the queries that see it."""
    wider = [x for x in gradient.conditions if set(x.dims) & set(dims) and without(x.dims, factor.dims)]
    if not wider:
        return factor
    if sweep.new[op] in postorder([gradient.value], lambda x: not isinstance(x, POINTWISE)):
        # A NaN still reaches those that see it, through their scores.
        return sweep.masked(
            factor, [(sweep.term(sweep.converted(factor, op.dtype)).call("abs") < math.inf).op]
        )
    return sweep.masked(factor, [sweep.any(seen := sweep.all(wider), without(seen.dims, factor.dims))])


def _narrow_dtype(op: Mma) -> DType | None:
    """The gradient is rounded as the factors are, so that a GPU's matrix instructions can take it."""
    dtypes = {op.a.dtype, op.b.dtype}
    if op.dtype.itemsize > 4 or not dtypes <= {*HALVES, *STORAGE_ONLY} or dtypes == set(HALVES):
        return None
    return next(iter(dtypes & set(HALVES)), bf16)


def _peeled(sweep: Sweep, factor: Op) -> Gradient:
    """A computed factor without its masks, and those. Factors may then be moved under them."""
    conditions, inner = support(sweep, factor), factor
    while not _is_read(inner):
        if found := match_pattern(inner, ("where", Op, Op, 0)):
            conditions.append(sweep.new[found[0]])
            inner = found[1]
        elif isinstance(inner, Cast) and inner.dtype in HALVES and inner.source.dtype.is_floating_point:
            inner = inner.source
        else:
            break
    return Gradient(sweep.spread(sweep.new[inner], factor.dims)).only_where(*conditions)


def _is_read(value: Op) -> bool:
    """Whether a product can take the value from memory, with nothing to compute."""
    while isinstance(value, Cast | Broadcast) or match_pattern(value, ("where", Op, Op, Constant)):
        value = value.operands[is_call(value, "where")]
    return isinstance(value, Read)


def _product(
    sweep: Sweep, gradient: Gradient, other: Gradient, dims: Sequence[Dim], dtype: DType
) -> Gradient:
    """The sum over `dims` of the gradient times the other factor, whose conditions are its masks."""
    conditions, wide = gradient.only_where(*other.conditions).conditions, gradient.value.dtype
    if not dims:
        return Gradient(sweep.apply("mul", gradient.value, sweep.converted(other.value, wide)), conditions)
    inner = [x for x in conditions if not set(dims).isdisjoint(x.dims)]
    left, outside = sweep.factored(gradient.value, sweep.moves_out_of(dims, inner))
    right = other.value
    if not _is_read(right) and right.dtype == wide and not any(without(x.dims, right.dims) for x in inner):
        # In attention, 1 / total goes to the weights: the gradient then comes straight from memory.
        rest, factors = sweep.factored(
            left, lambda x: set(x.dims) < set(right.dims) and not _is_whole(x, left)
        )
        if _is_read(rest):
            left, right = rest, sweep.fold("mul", [right, *factors])
    operands = []
    for value, own in (sweep.spread(left, dims), gradient.conditions), (right, other.conditions):
        # A zero on one side would not absorb a NaN on the other.
        masks = [x for x in inner if x in own or not without(x.dims, value.dims)]
        value = sweep.converted(value, dtype) if dtype != wide and _is_read(value) else value
        value = sweep.masked(value, masks)
        operands.append(value if dtype == wide else sweep.converted(value, dtype))
    total = sweep.add(mma(operands[0], operands[1], dims, wide))
    return Gradient(sweep.scaled(total, outside, dims), tuple(x for x in conditions if x not in inner))


def _is_whole(factor: Op, product: Op) -> bool:
    return len(factor.dims) == len(product.dims)


class RowScale(NamedTuple):
    """A sum's terms are all divided by `value`, or by its exponential, as operand `place` of `user`."""

    user: Op
    place: int
    value: Op
    is_exponent: bool
    is_masked: bool
    """Whether a `where` drops terms after they are scaled."""


def row_scales(sweep: Sweep, op: Contraction, operand: Op) -> Iterator[RowScale]:
    """Such a scale divides the sum too, so its gradient needs no pass over the terms.

    For `out = mma(weights / total, v)` that is `-sum(gradient * out) / total`.
    """

    def is_per_row(x: Op) -> bool:
        return x in sweep.active and not without(x.dims, op.dims)

    pending = [(operand, False)]
    while pending:
        x, is_masked = pending.pop()
        if x not in sweep.active or sweep.uses[x] != 1 or x not in sweep.frames[-1].own:
            continue
        if isinstance(x, Cast | Broadcast):
            pending.append((x.source, is_masked))
        elif found := match_pattern(x, ("where", Op, Op, 0)):
            pending.append((found[1], True))
        elif is_call(x, "div"):
            pending.append((x.operands[0], is_masked))
            if is_per_row(x.operands[1]):
                yield RowScale(x, 1, x.operands[1], False, is_masked)
        elif is_call(x, "mul"):
            for place, factor in enumerate(x.operands):
                inverse = match_pattern(factor, ("reciprocal", Op)) or match_pattern(
                    factor, ("div", Constant, Op)
                )
                if inverse and is_per_row(inverse[-1]):
                    yield RowScale(x, place, inverse[-1], False, is_masked)
                else:
                    pending.append((factor, is_masked))
        elif (found := match_pattern(x, ("exp", ("sub", Op, is_per_row)))) and sweep.uses[x.operands[0]] == 1:
            yield RowScale(x.operands[0], 1, found[1], True, is_masked)


def reverse_row_scale(sweep: Sweep, op: Contraction, gradient: Gradient, scale: RowScale) -> None:
    total, value = sweep.term(sweep.new[op]), sweep.term(sweep.converted(sweep.new[scale.value], op.dtype))
    change = -(sweep.term(gradient.value) * total)
    is_usable = value.call("abs") < math.inf
    if not scale.is_exponent:
        change, is_usable = change / value, is_usable & ~(value == 0)
    if scale.is_masked:  # a row without terms may have any scale, and asking the mask would take a pass
        gradient = gradient.only_where(((is_usable & (change.call("abs") < math.inf)) | ~(total == 0)).op)
    sweep.send(scale.value, gradient._replace(value=sweep.unless_empty(change.op, op.contracted)), op.dims)
