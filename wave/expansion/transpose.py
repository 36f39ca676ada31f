"""Transposes a square of vectors by the shuffles that need no table of indices."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.builder import Builder
from ..ir.core import Op
from ..ops.pieces import Shuffle

_BLOCK_BYTES = 16  # CPUs interleave elements within blocks of this size, and move the blocks whole


def transposed(builder: Builder, rows: Sequence[Op]) -> list[Op]:
    """Rows are interleaved within each block, and then the blocks are dealt out."""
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
