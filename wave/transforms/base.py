"""What passes share beyond the Rewriter, which knows no ops and no plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Generic, TypeVar

from ..ir.core import Op, Program, Type, uses
from ..ir.dtypes import DType, Number, i64
from ..ir.rewrite import Rewriter
from ..ops.elementwise import broadcast, elementwise
from ..ops.leaves import constant
from ..ops.loop import Reduction, add_loop
from ..schedule.plan import Plan
from ..schedule.workload import Site, sites

AnyPlan = TypeVar("AnyPlan", bound=Plan)


class Pass(Rewriter):
    """Its properties describe the old program, and its methods add to the new one."""

    @cached_property
    def sites(self) -> dict[Op, Site]:
        return {site.op: site for site in sites(self.program.body)}

    @cached_property
    def uses(self) -> Counter[Op]:
        return uses(self.program.body)

    def apply(self, function: str, *operands: Op) -> Op:
        return self.builder.add(elementwise(function, *operands))

    def constant(self, value: Number, dtype: DType = i64) -> Op:
        return self.builder.add(constant(value, dtype))

    def filled(self, value: Number, type: Type) -> Op:
        return self.builder.add(broadcast(self.constant(value, type.dtype), type.dims))

    def copy_loop(
        self, loop: Reduction, operands: Sequence[Op], body: Callable[..., Sequence[Op]] | None = None
    ) -> Op:
        """Its slots take the types of the new init_args."""
        body = body or partial(self.copy_block, loop.body)
        return add_loop(
            self.builder, operands[:2], loop.step, operands[2:], body, loop.body.dim, loop.is_edge
        )


class PlannedPass(Pass, Generic[AnyPlan]):
    def __init__(self, program: Program, plan: AnyPlan) -> None:
        super().__init__(program)
        self.plan = plan
