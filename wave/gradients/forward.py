"""What a forward saves for its backward: the values that are costly to compute again, and small to keep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..ir.core import Buffer, Op, Program, postorder, union
from ..ir.dtypes import DType, i1
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE, unbroadcast
from ..ops.indexed import Take
from ..ops.loop import GetResult, Reduction, get_result
from ..ops.memory import Clear, Sorted, Write, write
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce
from ..passes.base import Pass
from ..passes.partials import results_of
from ..tracing.size_rules import Definition, Rule
from .budget import MemoryBudget

Saved = Mapping[Op | tuple[Op, int], Buffer]
"""Where a backward finds some of the forward's values. A loop's result goes by the loop and its `res_idx`."""


@dataclass(frozen=True)
class Forward:
    trace: Program
    arguments: Mapping[str, Buffer]
    scalars: Mapping[str, DType]
    results: Sequence[Buffer]
    rules: Sequence[Rule]

    @property
    def dims(self) -> tuple[Dim, ...]:
        made = [rule.dim for rule in self.rules if isinstance(rule, Definition)]
        return union(*(x.dims for x in self.arguments.values()), made)

    @cached_property
    def budget(self) -> MemoryBudget:
        return MemoryBudget(self.trace, self.results)

    @cached_property
    def program(self) -> Program:
        """The trace, in which scores that the backward computes again have the same bits in both.

        Where they are large, one ulp between a score and its saved peak would change its weight.
        """
        return _Reproducible(self.trace, self.budget).run()

    @cached_property
    def returned(self) -> list[Buffer]:
        """What a backward reads the results from."""
        return [x._replace(name=f"returned {i}") for i, x in enumerate(self.results)]

    @cached_property
    def savable(self) -> Saved:
        ops, is_small = self.program.body.ops, self.budget.is_small
        loops = [op for op in ops if isinstance(op, Reduction)]
        costly = [*filter(_is_costly, ops), *(x for loop in loops for x in results_of(loop))]
        saved = {
            _key(x): Buffer(f"saved {i}", x.dims, x.dtype) for i, x in enumerate(costly) if is_small(x.dims)
        }
        # A result is there anyway, and may make a value as large as itself needless.
        # One number is not worth it: a loss is often scaled in place.
        usable = {x for x in self.results if x.dims} - {op.buffer for op in ops if isinstance(op, Clear)}
        for op in (op for op in ops if isinstance(op, Write) and op.buffer in usable):
            sources = postorder([value := unbroadcast(op.value)], lambda x: not isinstance(x, POINTWISE))
            if any(_key(x) in saved and len(x.dims) == len(op.buffer.dims) for x in sources):
                saved[_key(value)] = self.returned[self.results.index(op.buffer)]
        return saved

    def saving(self, saved: Saved) -> Program:
        """The program that also writes these."""
        rewriter = Pass(self.program)
        rewriter.copy_ops(self.program.body.ops)
        add, new = rewriter.add, rewriter.new
        for key, buffer in saved.items():
            value = new[key] if isinstance(key, Op) else add(get_result(new[key[0]], key[1]))
            add(write(value, rewriter.constant(True, i1), buffer))
        return Program(self.program.name, rewriter.builder.finish())


def _key(value: Op) -> Op | tuple[Op, int]:
    return (value.source, value.res_idx) if isinstance(value, GetResult) else value


def _is_costly(op: Op) -> bool:
    return isinstance(op, Contraction) or (isinstance(op, Take) and isinstance(op.source, Sorted))


class _Reproducible(Pass):
    def __init__(self, program: Program, budget: MemoryBudget) -> None:
        super().__init__(program)
        self.budget = budget
        extremes = (
            op for op in self.sites if isinstance(op, Reduce) and op.function in ("maximum", "minimum")
        )
        self.scores = set(postorder([op.source for op in extremes], lambda x: not isinstance(x, POINTWISE)))

    def rewrite(self, op: Op) -> Op:
        if not isinstance(op, Mma) or op not in self.scores or op.fast_accumulation:
            return self.copy(op)
        site = self.sites[op]
        is_saved = not site.parents and self.budget.is_small(op.dims)
        is_possible = len(op.contracted) == 1 and op.contracted[0] not in site.looped
        # Nothing in a loop with a step is saved.
        return self.copy(op, reproducible=op.reproducible or (is_possible and not (is_saved or site.steps)))
