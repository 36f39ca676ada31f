"""The session that records a kernel as tile IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..errors import WaveError, user_location
from ..ir.core import NO_VALUE, Argument, Block, Op, Program
from ..ir.limits import MOST_OPS
from ..ops.loop import POSITION, Reduction, get_result
from .session import Inputs, LoopBody, LoopHead, Session
from .size_rules import Definition, Rule


class Tracer(Session):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self._blocks: list[list[Op]] = [[]]
        self._ops = 0

    def count(self) -> None:
        self._ops += 1
        if self._ops > MOST_OPS:
            raise WaveError(
                f"the kernel has more than {MOST_OPS:,} operations",
                "A Python `for` repeats its body. Use @wave.loop or @wave.reduction, or split the kernel.",
            )

    def execute(self, op: Op) -> None:
        self._blocks[-1].append(op)

    def loop(self, head: LoopHead, init_args: Sequence[Op], body: LoopBody) -> Callable[[int], Op]:
        position, iter_args = Argument(POSITION, ()), [Argument(init.type, ()) for init in init_args]
        self._blocks.append([])
        with self.inside(head, [position, *iter_args]):
            yields = tuple(body(position, iter_args))
        block = Block(tuple(self._blocks.pop()), (position, *iter_args), yields, head.dim)
        loop = self.add(
            Reduction(NO_VALUE, (*head.bounds, *init_args), block, head.step, reverse=head.reverse)
        )
        scope, ops = self.scopes[-1], self._blocks[-1]

        def result(res_idx: int) -> Op:
            # The result belongs beside its loop, even when a later loop's body asks for it.
            op = get_result(loop, res_idx).replace(location=user_location())
            ops.append(op)
            scope.values.add(op)
            return op

        return result

    def describe(self, op: Op) -> str:
        return f"Register({op.type})"

    def program(self, name: str) -> Program:
        (ops,) = self._blocks
        return Program(name, Block(tuple(ops)))


class SizelessTracer(Tracer):
    """For tensors whose sizes may be symbolic. It notes what is asked of sizes, and checks none of it."""

    def require(self, rule: Rule) -> None:
        if isinstance(rule, Definition):
            self.sizes.setdefault(rule.dim, 0)
        self.rules.append(rule)
