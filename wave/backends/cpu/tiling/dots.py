"""A CPU's inner loops, and those of a product by dot-product instructions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ....ir.core import Op, Type
from ....ir.dtypes import i64
from ....ir.layout import Dim
from ....ops.elementwise import elementwise
from ....ops.integers import Int, as_int
from ....ops.mma import Mma
from ....ops.reduce import Reduce
from ....targets.dots import BF16_BY_FMA
from ....tiling.contraction import InnerLoops, Input
from ....tiling.sweep import Axis, Spans, View, counted_loop, sweep
from ..ops import DotMma, MayHaveFlushed, Words, in_words
from .storage import view_in_words

_LONGEST_CHAIN_OF_WORDS = 4096  # their 16-bit factors' own rounding is far larger


class CpuLoops(InnerLoops):
    def piece_order(self) -> list[Dim]:
        """Where both sides are vectors, those of the side with fewer stay in registers."""
        dims = super().piece_order()
        return sorted(dims, key=lambda dim: -self.outer[dim].size) if self.across else dims


class DotLoops(CpuLoops):
    op: DotMma
    _is_redone = False

    def accumulators(self, dim: Dim) -> int:
        return in_words(self.shape.sizes, self.op.word)[dim]

    def longest_chain(self) -> int:
        return _LONGEST_CHAIN_OF_WORDS

    def inputs(self, spans: Spans) -> list[Input]:
        view = view_in_words(View(spans, self.shape.unit), self.op.word)
        return [x._replace(view=view) for x in super().inputs(spans)]

    def product(self, operands: tuple[Op, ...], contracted: tuple[Dim, ...]) -> Mma:
        dot = BF16_BY_FMA if self._is_redone else self.op.dot
        return DotMma(self.accumulator, operands, contracted, dot=dot, word=self.op.word)

    def total(self, axes: Sequence[Axis], start: Op) -> Op:
        compute = partial(super().total, axes, start)
        total = compute()
        if self.op.dot.flushes:
            # In the rare case that its factors are tiny, the product is computed again by multiply-adds.
            repeats, self._is_redone = self._may_have_flushed(total), True
            (total,) = counted_loop(self.builder, 0, repeats, 1, [total], lambda *_: [compute()])
        return total

    def _may_have_flushed(self, total: Op) -> Int:
        add, question = self.builder.add, MayHaveFlushed(Type((), i64), ())
        for side, factor in enumerate(self.op.operands):
            if isinstance(factor, Words) and factor.watched_side is None:
                sizes = add(elementwise("abs", total))
                least_size = add(Reduce(Type((), total.dtype), (sizes,), total.dims, "minimum"))
                question = question.replace(least_result=least_size, only_side=1 - side)
            elif isinstance(factor, Words) and self.shape.unit.vector_dim not in factor.dims:
                self._watch(factor)
        return as_int(self.builder, add(question))

    def _watch(self, factor: Words) -> None:
        """Watches a factor that the inner loop has just read word by word, and so brought into the cache."""
        (dim, terms), width = factor.word, self.state.plan.width

        def body(spans: Spans, _: Sequence[Op]) -> Sequence[Op]:
            self.evaluate([factor], View(spans, self.shape.unit).along(dim, width))
            return ()

        shape = self.shape._replace(
            sizes=self.shape.sizes | {dim: terms * width}, held=self.shape.held - {dim}
        )
        sweep(self.builder, self.state.axes(shape, self.op.contracted, shrinks=False), self.outer, (), body)
