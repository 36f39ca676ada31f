"""Orders a loop's body so that each product starts as soon as it can.

Attention's backward has two products that need nothing of each other. Both start at once, and the threads
work on the result of the first while the second runs:

    scores = start(k, q);  slopes = start(v, grad)
    weights = exp(wait(scores));  start(weights, grad, dv)
    start(weights * wait(slopes), q, dk)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from .....ir.core import Op, Program, RegionOp, postorder
from .....ops.elementwise import pointwise_cost
from .....ops.loop import Reduction
from .....ops.registers import Load
from .....passes.base import Pass
from .ops import AwaitFull, AwaitProduct, Release, WarpgroupMma
from .producer import uses_ring


def start_products_early(program: Program) -> Program:
    return _StartEarly(program).run()


class _StartEarly(Pass):
    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, Reduction):
            return self.copy(op)
        body = replace(op.body, ops=tuple(_reordered(op.body.ops)))
        return self.copy_region(op, partial(self.copy_block, body))


def _reordered(ops: Sequence[Op]) -> Sequence[Op]:
    effects, own = [op for op in ops if op.has_effect or isinstance(op, RegionOp)], set(ops)
    rings = [op.ring for op in effects if isinstance(op, AwaitFull)]
    if len(set(rings)) < len(rings) or not all(
        isinstance(op, AwaitFull | AwaitProduct | Release | WarpgroupMma) for op in effects
    ):
        return ops

    def with_operands(roots: Iterable[Op]) -> list[Op]:
        return [op for op in postorder(roots, lambda x: x not in own) if op in own]

    products = [op for op in effects if isinstance(op, WarpgroupMma)]
    needs = {op: [x for x in with_operands(op.operands) if x in products] for op in products}
    later = sorted(filter(needs.get, products), key=lambda op: len(needs[op]))
    # Results that meet in a later product would be in registers together anyway.
    first = [*dict.fromkeys(x for op in later for x in needs[op] if not needs[x])]
    if len(first) < 2 or not any(set(first) <= set(needs[op]) for op in later):
        return ops
    fetches = [op for op in ops if isinstance(op, Load) and not op.buffer.is_scratch]
    fetches = [op for op in fetches if set(with_operands([op])).isdisjoint(effects)]
    # The arithmetic that needs one product alone can run beside the others. So the one with the most leads.
    sources = {op: set(with_operands([op])).intersection(products) for op in ops}
    private = {x: [op for op in ops if sources[op] == {x} and not op.has_effect] for x in first}
    first.sort(key=lambda x: -sum(map(pointwise_cost, private[x])))
    waits = (op for x in later for op in effects if isinstance(op, AwaitProduct) and x in op.operands)
    rest = (op for op in ops if not isinstance(op, Release))
    order = with_operands([*fetches, *first, *private[first[0]], *later, *waits, *rest])
    for release in (op for op in effects if isinstance(op, Release)):
        users = (i for i, op in enumerate(order) if op is release.slot or uses_ring(op, release.ring))
        order.insert(max(users) + 1, release)
    return order
