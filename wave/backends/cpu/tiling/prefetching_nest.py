"""What a CPU's loop nest fetches ahead, and in which of its steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ....ir.core import Buffer, Op, postorder
from ....ir.layout import Dim
from ....ops.indexed import Gather
from ....ops.memory import Read, read
from ....ops.mma import Mma
from ....ops.reduce import Contraction, Reduce
from ....tiling.indexing import locate
from ....tiling.nest import Nest
from ....tiling.storage import Storage
from ....tiling.sweep import Axis, Spans, View
from ....tiling.trees import instructions
from ..schedule.plan import CpuPlan
from .prefetch import prefetch, prefetch_by_steps, prefetch_next_rows
from .storage import packing_of

_PANEL_ROWS_AHEAD = 32  # a row of a panel takes a few cycles, so this many cover the latency of memory
_SHALLOWEST, _SHALLOW = 32, 256  # terms of a product
_HIDES_A_PREFETCH = 8  # instructions per element


class PrefetchingNest(Nest):
    plan: CpuPlan

    def __init__(self, unfetched: list[Buffer], *arguments: Any) -> None:
        """`unfetched` are the tensors whose next row no nest prefetches yet. This one removes its own."""
        super().__init__(*arguments)
        space = self._space_that_prefetches()
        self.prefetched = [buffer for buffer in unfetched if space == set(buffer.dims)]
        unfetched[:] = [buffer for buffer in unfetched if buffer not in self.prefetched]

    def evaluator_for(self, op: Contraction) -> Callable[[Sequence[Op], View], list[Op]]:
        """`evaluate` for the steps of the contraction's inner loops."""
        reads = self.reads(op.operands)
        stream = self.plan.streamed(op, reads, self.extents) or self.plan.streamed_segments(op, reads)
        rows = self.plan.streamed_rows(op, reads, self.extents)
        far = self._far_storages() if op in self.products() and self._is_shallow(op) else []

        def evaluate(roots: Sequence[Op], view: View) -> list[Op]:
            for storage in far if view.spans.keys() >= set(op.contracted) else ():
                prefetch_by_steps(self.builder, storage, view.spans, op.contracted[0])
            if stream is not None:
                self._prefetch(stream.read, self._fetched(view), stream.dim, stream.ahead, stream.into_l1)
            if rows is not None and view.spans.keys() >= set(rows.read.dims):
                storage = self.state.memories.tensor(rows.read.buffer).moved(self.state.tiles)
                prefetch_next_rows(self.builder, storage, view.spans, rows.dim)
            return self.evaluate(roots, view)

        return evaluate

    def before_step(self, axes: Sequence[Axis], spans: Spans) -> None:
        _, panel = packing_of(self.target)
        if panel and len(axes) > 1:
            # A panel takes a short run from each of many rows, which a hardware prefetcher does not follow.
            for source in self.reads(self.values):
                self._prefetch(source, spans, axes[-2].dim, _PANEL_ROWS_AHEAD)
        if axes and self.products() and not self._is_shallow(self.products()[0]):
            for storage in self._far_storages():
                prefetch(self.builder, storage, spans, axes[-1].dim, 0)

    def evaluate(self, roots: Sequence[Op], view: View) -> list[Op]:
        tiles = super().evaluate(roots, view)
        for buffer in self.prefetched:
            self._prefetch(read(buffer), view.spans, self.plan.grid[-1].dim, self.plan.grid[-1].wave)
        return tiles

    def _far_storages(self) -> list[Storage]:
        """Of a product's result and what joins it, such as a residual, those that are beyond L2 by now."""
        reads = (x for x in self.reads(self.values) if self.plan.is_read_once(x, self.space))
        storages = [self.state.memories.tensor(x.buffer).moved(self.state.tiles) for x in reads]
        is_far = not all(self.plan.fits_l2(x, self.extents) for x in self.products())
        return [self.target, *storages] if self.target and is_far else storages

    def _is_shallow(self, op: Contraction) -> bool:
        """Whether its tiles come so fast that a core would drop some of a burst of prefetches for each."""
        is_outer = len(op.contracted) == 1 and self.plan.vector_dim_of(op) in op.dims
        return is_outer and _SHALLOWEST <= self.extents[op.contracted[0]] <= _SHALLOW

    def _space_that_prefetches(self) -> set[Dim] | None:
        """A nest prefetches if it mostly computes, while memory would sit idle, or else if it writes."""
        match self.contractions:
            case [Reduce(space=space)] if instructions(self.inlined) >= _HIDES_A_PREFETCH:
                return set(space)
            case [] if self.target is not None and not self.target.buffer.is_scratch:
                return set(self.space)
        return None

    def products(self) -> list[Mma]:
        return [op for op in self.contractions if isinstance(op, Mma)]

    def reads(self, roots: Sequence[Op]) -> list[Read]:
        return [x for x in postorder(roots, self.is_kept) if isinstance(x, Read) and not self.is_kept(x)]

    def _fetched(self, view: View) -> Spans:
        """A segment's row may be all edge, so its padding is fetched too."""
        if self.plan.segmented and not self.products():
            return {dim: span._replace(limit=span.size) for dim, span in view.spans.items()}
        return view.spans

    def _prefetch(self, op: Read, spans: Spans, dim: Dim, ahead: int, into_l1: bool = False) -> None:
        if isinstance(op, Gather):
            storage = locate(self.state, op).storage
        else:
            storage = self.state.memories.tensor(op.buffer).moved(self.state.tiles)
        prefetch(self.builder, storage, spans, dim, ahead, into_l1)
