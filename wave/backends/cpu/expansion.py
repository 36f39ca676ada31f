"""What a CPU adds to expansion: transposes by shuffles, words, and dot-product instructions."""

from __future__ import annotations

from collections.abc import Sequence

from ...expansion.addresses import Coordinates
from ...expansion.expand import Expansion, coordinates
from ...ir.builder import Builder
from ...ir.core import Op, Program
from ...ops.mma import Mma
from ...ops.pieces import Shuffle, piece_type
from ...ops.registers import Relayout
from .ops import ENTRIES, Dot, DotMma, Lookup, Watch, Words

_BLOCK_BYTES = 16  # CPUs interleave elements within blocks of this size, and move the blocks whole


def expand(program: Program) -> Program:
    return _CpuExpansion(program).run()


class _CpuExpansion(Expansion):
    def expand(self, op: Op) -> None:
        if isinstance(op, Watch):
            for at in coordinates(op.words.type.layout):
                self.add(op.replace(words=self.at(op.words, at)))
        elif isinstance(op, Relayout):
            self._transpose(op)
        else:
            super().expand(op)

    def piece(self, op: Op, at: Coordinates) -> Op:
        if isinstance(op, Lookup):
            table, keys = self.at(op.table, {**at, ENTRIES: 0}), self.at(op.keys, at)
            return self.add(Lookup(piece_type(op.dtype, op.type.layout.width), (table, keys)))
        if not isinstance(op, Words):
            return super().piece(op, at)
        (source,), (dim, terms) = op.operands, op.word
        copies = 1 if source.type.layout.vector_dim == dim else terms
        parts = (self.at(source, {**at, dim: at[dim] * copies + i}) for i in range(copies))
        return self.add(op.replace(type=piece_type(op.dtype, op.type.layout.width), operands=tuple(parts)))

    def multiply_add(self, op: Mma, *pieces: Op) -> Op:
        return (
            Dot(pieces[-1].type, pieces, op.dot)
            if isinstance(op, DotMma)
            else super().multiply_add(op, *pieces)
        )

    def _transpose(self, op: Relayout) -> None:
        """Square by square."""
        was, now, width = op.source.type.layout.vector_dim, op.type.layout.vector_dim, op.type.layout.width
        assert was is not None and now is not None
        for at in (at for at in coordinates(op.type.layout) if at[was] % width == 0):
            square = (at | {was: at[was] // width, now: at[now] * width + i} for i in range(width))
            rows = _transposed(self.builder, [self.at(op.source, row) for row in square])
            self.keep(op, ((at | {was: at[was] + i}, row) for i, row in enumerate(rows)))


def _transposed(builder: Builder, rows: Sequence[Op]) -> list[Op]:
    """Rows are interleaved within each block, and then the blocks are dealt out. Neither needs a table."""
    width, rows = len(rows), list(rows)
    block = min(width, _BLOCK_BYTES // rows[0].dtype.itemsize)

    def shuffle(a: int, b: int, picks: Sequence[int]) -> Op:
        return builder.add(Shuffle(rows[a].type, (rows[a], rows[b]), tuple(picks)))

    def interleaved(half: int) -> list[int]:
        return [j - j % block + half * block // 2 + j % block // 2 + j % 2 * width for j in range(width)]

    def dealt(parity: int) -> list[int]:
        return [(j // block * 2 + parity) * block + j % block for j in range(width)]

    for _ in range(block.bit_length() - 1):
        firsts = (i - i % block + i % block // 2 for i in range(width))
        rows = [shuffle(first, first + block // 2, interleaved(i % 2)) for i, first in enumerate(firsts)]
    for _ in range((width // block).bit_length() - 1):
        firsts = (i % (width // 2) // block * 2 * block + i % block for i in range(width))
        rows = [shuffle(first, first + block, dealt(2 * i // width)) for i, first in enumerate(firsts)]
    return rows
