"""Keeps the tensor cores busy while the threads do other work.

A loop's last product is only needed by the next iteration. So the loop is rotated: each iteration starts its
own first product, and only then finishes the tail of the one before. In a GEMM the tail is just the wait. In
attention it is the product with the values, which then runs beside the next tile's softmax:

    scores = start(q, k[j]);  acc = start(weights, v[j - 1], acc)
    weights, decay = softmax(wait(scores));  acc = wait(acc) * decay
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .....ir.core import NO_VALUE, Op, Program, RegionOp, uses
from .....ops.elementwise import Cast, Elementwise
from .....ops.loop import Reduction, add_loop, add_results
from .....ops.registers import Store
from .....passes.base import Pass
from ...ops import Barrier, bytes_per_thread
from .ops import AwaitFull, AwaitProduct, OnlyIf, Release, Ring, SharedFactor, WarpgroupMma
from .plan import LIGHT_WORKING_REGISTERS, REGISTERS, WARPGROUP

# Beside two products in flight: with fewer, a softmax spills. Three warpgroups only get light ones.
_SPARE_REGISTERS = {WARPGROUP: 64, 2 * WARPGROUP: 64, 3 * WARPGROUP: LIGHT_WORKING_REGISTERS}


def rotate_loops(program: Program, threads: int) -> Program:
    return _Rotate(program, threads).run()


def await_late(program: Program) -> Program:
    """Moves each wait down to where it is needed, and lets it leave the later products in flight."""
    return _AwaitLate(program).run()


def _needs_products_done(op: Op) -> bool:
    """Whether it may overwrite a factor, or let another wave do so."""
    return isinstance(op, Barrier | RegionOp) or (isinstance(op, Store) and op.buffer.is_scratch)


def _reads(product: Op, ring: Ring) -> bool:
    return any(isinstance(x, SharedFactor) and x.buffer in ring.buffers for x in product.operands)


class _Rotate(Pass):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self.register_bytes = 4 * (REGISTERS[threads] - _SPARE_REGISTERS[threads])

    def rewrite(self, op: Op) -> Op:
        tail = self._tail(op) if isinstance(op, Reduction) else []
        return _Rotation(self, op, tail).add() if isinstance(op, Reduction) and tail else self.copy(op)

    def _tail(self, loop: Reduction) -> list[Op]:
        """The ops that move to the next iteration, if any can."""
        ops = loop.body.ops
        waits = [op for op in ops if isinstance(op, AwaitProduct)]
        if loop.runs_at_most_once or not waits or any(map(_needs_products_done, ops)):
            return []
        counts, products = uses(loop.body), [wait.operands[0] for wait in waits]
        carried = {x: iter_arg for x, iter_arg in zip(loop.body.yields, loop.iter_args) if counts[x] == 1}

        def adds_in_place(wait: Op) -> bool:
            a, _, accumulator = wait.operands[0].operands
            return (
                isinstance(a, SharedFactor) and carried.get(wait) is accumulator and counts[accumulator] == 1
            )

        def with_releases(tail: Iterable[Op], late: Sequence[Op]) -> set[Op]:
            return {
                *tail,
                *(x for x in ops if isinstance(x, Release) and any(_reads(p, x.ring) for p in late)),
            }

        if all(map(adds_in_place, waits)):
            tail = with_releases(waits, products)
            return [op for op in ops if op in tail]
        held = {x for product in products for x in (product, product.operands[0]) if not x.reads}
        if (
            len(waits) < 2
            or ops.index(products[1]) < ops.index(waits[0])  # its own products already overlap
            or waits[-1] not in carried
            or sum(map(bytes_per_thread, held)) > self.register_bytes
        ):
            return []
        if any(op.has_effect for op in _following(ops, [carried[waits[-1]]]) - {waits[-1], products[-1]}):
            return []
        tail = with_releases([waits[-1], products[-1]], products[-1:])
        for op in reversed(ops):
            # What only the tail needs goes with it, so that few values cross from one iteration to the next.
            is_address = isinstance(op, SharedFactor) or (isinstance(op, Elementwise | Cast) and not op.dims)
            if is_address and counts[op] == sum(x.operands.count(op) for x in tail) > 0:
                tail.add(op)
        return [op for op in ops if op in tail]


def _following(ops: Sequence[Op], sources: Iterable[Op]) -> set[Op]:
    """Those of `ops` that depend on the sources, or are among them."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.operands):
            found.add(op)
    return found.intersection(ops)


class _Rotation:
    """If the loop runs at all: its first iteration's head, a loop over the others, and the last's tail."""

    def __init__(self, rewriter: Pass, loop: Reduction, tail: Sequence[Op]) -> None:
        self.rewriter, self.loop, self.tail = rewriter, loop, tail
        self.head = [op for op in loop.body.ops if op not in tail]
        own = {*self.head, *loop.body.arguments}
        needed = (*(x for op in tail for x in op.operands), *loop.body.yields)
        self.crossing = [x for x in dict.fromkeys(needed) if x in own]
        """The values of one iteration's head that its tail or the next iteration needs."""

    def add(self) -> Op:
        rewriter, loop = self.rewriter, self.loop
        new, step = rewriter.on_new_operands(loop), loop.step or 1

        def iteration(position: Op, *crossing: Op) -> list[Op]:
            return self._iteration(position, dict(zip(self.crossing, crossing)))

        def all_iterations(*_: Op) -> list[Op]:
            first = dict(zip(loop.body.arguments, (new.start, *new.init_args)))
            self._copy(self.head, first)
            bounds = rewriter.apply("add", new.start, rewriter.constant(step)), new.stop
            rest = add_loop(rewriter.builder, bounds, step, [first[x] for x in self.crossing], iteration)
            last = dict(zip(self.crossing, add_results(rewriter.builder, rest)))
            self._copy(self.tail, last)
            return [self._value(x, last) for x in loop.body.yields]

        body = rewriter.builder.block([x.type for x in new.init_args], all_iterations)
        return rewriter.add(OnlyIf(NO_VALUE, (rewriter.apply("lt", *new.controls), *new.init_args), body))

    def _iteration(self, position: Op, before: dict[Op, Op]) -> list[Op]:
        loop, now, late = self.loop, {self.loop.position: position}, dict[Op, Op]()
        for iter_arg, yielded in zip(loop.iter_args, loop.body.yields):
            if yielded not in self.tail:
                now[iter_arg] = self._value(yielded, before)
            elif yielded.operands[0] in self.head:  # the next product adds to it in flight
                now[iter_arg] = before[yielded.operands[0]]
            else:
                late[iter_arg] = yielded
        # A factor in registers is still being read, so its successor is made last, in the same registers.
        factors = (op.a for op in self.tail if isinstance(op, WarpgroupMma) and isinstance(op.a, Cast))
        blocked = _following(self.head, [*late, *factors])
        blocked = _following(self.head, late) if any(op.has_effect for op in blocked) else blocked
        free = [op for op in self.head if op not in blocked]
        # `ptxas` would move the tail's wait up past the arithmetic, but not past the loop that awaits a slot.
        used = {x for op in self.head for x in op.operands}
        free.sort(key=lambda op: isinstance(op, AwaitFull) and op not in used)
        started = next(i for i, op in enumerate(free) if isinstance(op, WarpgroupMma)) + 1
        awaited = next(i for i, op in enumerate(self.tail) if isinstance(op, AwaitProduct))
        self._copy(free[:started], now)
        self._copy(self.tail[:awaited], before)
        self._copy(free[started:], now)
        self._copy(self.tail[awaited:], before)
        now |= {iter_arg: before[yielded] for iter_arg, yielded in late.items()}
        self._copy([op for op in self.head if op in blocked], now)
        return [now[x] for x in self.crossing]

    def _copy(self, ops: Sequence[Op], values: dict[Op, Op]) -> None:
        for op in ops:
            values[op] = self.rewriter.add(
                op.replace(operands=tuple(self._value(x, values) for x in op.operands))
            )

    def _value(self, old: Op, values: dict[Op, Op]) -> Op:
        return values.get(old) or self.rewriter.new[old]


class _AwaitLate(Pass):
    def copy_ops(self, ops: Sequence[Op]) -> None:
        waiting: list[Op] = []
        started: list[Op] = []

        def finish(count: int) -> None:
            """The first `count` of what is waiting, and the releases right after them."""
            while waiting and (count > 0 or isinstance(waiting[0], Release)):
                op, count = waiting.pop(0), count - 1
                self.builder.location = op.location
                self.new[op] = self._wait(op, started) if isinstance(op, AwaitProduct) else self.copy(op)

        for op in ops:
            if isinstance(op, AwaitProduct) or (isinstance(op, Release) and waiting):
                waiting.append(op)
                continue
            needed = (i + 1 for i, x in enumerate(waiting) if x in op.operands or _needs_products_done(op))
            finish(max(needed, default=0))
            super().copy_ops([op])
            started = [] if isinstance(op, RegionOp) else started + [op] * isinstance(op, WarpgroupMma)
        finish(len(waiting))

    def _wait(self, op: AwaitProduct, started: Sequence[Op]) -> Op:
        """`started` are the block's products since its last region. Any other is older than those."""
        (product,) = op.operands
        pending = len(started) - (started.index(product) + 1 if product in started else 0)
        return self.copy(op, pending=pending, type=op.type if self.uses[op] else NO_VALUE)
