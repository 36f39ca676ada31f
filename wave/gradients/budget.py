"""Which values a backward may keep whole, judged by the names of dimensions, since a trace has no sizes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..ir.core import Buffer, Program
from ..ir.layout import Dim
from ..ops.indexed import Reshape, Take, indexing_of
from ..ops.leaves import Index
from ..ops.memory import Read, Write


class MemoryBudget:
    def __init__(self, program: Program, results: Collection[Buffer]) -> None:
        self._memories: list[set[Dim]] = []
        self._results: list[set[Dim]] = []
        for op in program.body.walk():
            if isinstance(op, Read | Write):
                views = [set(op.buffer.dims), set(indexing_of(op).dims)]
                self._memories += views
                self._results += views if op.buffer in results else []
        for op in program.body.walk():
            is_renamed = isinstance(op, Take) and all(isinstance(x, Index) for x in op.positions.values())
            if isinstance(op, Reshape | Take) and (is_renamed or isinstance(op, Reshape)):
                for groups in self._memories, self._results:
                    before, after = set(op.source.dims), set(op.dims)
                    groups += (y for x, y in [(before, after), (after, before)] if x in groups)

    def fits(self, dims: Sequence[Dim]) -> bool:
        """Whether some memory is as large."""
        return any(set(dims) <= group for group in self._memories)

    def is_small(self, dims: Sequence[Dim]) -> bool:
        """Whether a result is as large, or an argument larger. Scores are not small beside their own bias."""
        return any(set(dims) <= x for x in self._results) or any(set(dims) < x for x in self._memories)
