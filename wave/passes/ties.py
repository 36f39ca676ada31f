"""Keeps a value equal to itself where two loops or launches each compute it.

    scores = mma(x, centres, dim=D)
    counts = sum(scores == max(scores, dim=N), dim=M)

One launch finds the maxima, and the next computes the scores again. If it added their terms in another order,
most rows would have no score that equals the maximum. So such sums become reproducible products.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from ..analysis.dependents import inputs
from ..analysis.proportion import Proportion
from ..ir.core import Op, Program, Type, postorder, union, without
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.elementwise import POINTWISE, cast, is_call
from ..ops.loop import GetResult
from ..ops.memory import Stage
from ..ops.mma import Mma, is_reproducible, mma, widened_dtypes
from ..ops.reduce import Contraction, combining_function
from ..ops.scan import Scan
from .base import Pass


def tied_values(program: Program) -> set[Op]:
    """Values whose bits depend on the schedule, and that reach a comparison's two sides by different ways."""
    upstream: dict[Op, frozenset[Op]] = {}

    def sources(values: Iterable[Op]) -> frozenset[Op]:
        return frozenset().union(*(upstream[x] for x in values))

    def ends(x: Op) -> list[Op]:
        ops = postorder([x], lambda y: not isinstance(y, POINTWISE))
        return [y for y in ops if not isinstance(y, POINTWISE) and upstream[y]]

    tied: set[Op] = set()
    for op in program.body.ops:
        upstream[op] = sources(x for x in inputs(op) if x in upstream) | {*filter(_depends_on_order, [op])}
        # An `argmax` stages its keys, and they stay in one loop with their maximum.
        if is_call(op, "eq", "ne", "lt", "le") and not any(isinstance(x, Stage) for x in op.operands):
            a, b = op.operands
            if upstream[a] & upstream[b]:
                tied.update(*(upstream[x] & upstream[y] for x in ends(a) for y in ends(b) if x is not y))
    return tied


def _depends_on_order(op: Op) -> bool:
    if isinstance(op, Contraction) and (is_reproducible(op) or combining_function(op) not in ("add", "mul")):
        return False
    return isinstance(op, Contraction | GetResult | Scan) and op.dtype.is_floating_point


def is_sum(op: Op) -> bool:
    return isinstance(op, Contraction) and combining_function(op) == "add"


def order_large_sums(program: Program, shapes: Shapes) -> Program:
    """For a kernel that may be split. A large value is computed again for each way that it is reduced."""
    if not (sums := {*filter(is_sum, tied_values(program))}):
        return program
    large, ways = Proportion(program, shapes).large, defaultdict[Op, list[set[Dim]]](list)
    for op in program.body.ops:
        if op not in large and (dims := {dim for x in inputs(op) & large for dim in x.dims} - {*op.dims}):
            for x in sums.intersection(postorder(inputs(op), lambda x: x not in large), large):
                ways[x].append(dims)
    return in_fixed_order(program, [x for x, dims in ways.items() if not set.intersection(*dims)])


def in_fixed_order(program: Program, sums: Collection[Op]) -> Program:
    return _InFixedOrder(program, sums).run() if sums else program


class _InFixedOrder(Pass):
    def __init__(self, program: Program, sums: Collection[Op]) -> None:
        super().__init__(program)
        self.sums = sums

    def rewrite(self, op: Op) -> Op:
        if not (isinstance(op, Contraction) and op in self.sums):
            return self.copy(op)
        factors = [self.new[x] for x in op.inputs]
        if isinstance(op, Mma):  # some fp8 instructions drop digits of their sums
            dtypes = widened_dtypes(op.a.dtype, op.b.dtype)
            factors = [
                x if x.dtype == dtype else self.add(cast(x, dtype)) for x, dtype in zip(factors, dtypes)
            ]
        for dim in reversed(op.contracted):  # a reproducible product takes one
            a, b = factors if len(factors) == 2 else (*factors, self.filled(1, Type((dim,), op.dtype)))
            product = mma(a, b, [dim], op.dtype)
            dims = union(without(product.dims, op.dims), op.dims)
            factors = [self.add(product.replace(type=Type(dims, op.dtype), reproducible=True))]
        return factors[0]
