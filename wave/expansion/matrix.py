"""Expands a product of register tiles into matrix instructions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from ..ir.builder import Builder
from ..ir.core import Op, without
from ..ir.layout import Layout, Owner
from ..ops.mma import MatrixUse, Mma
from ..ops.pieces import Shuffle, piece_type
from ..ops.threads import MatrixMultiply
from .addresses import Coordinates


def matrix_pieces(
    builder: Builder, op: Mma, use: MatrixUse, piece_of: Callable[[Op, Coordinates], Op]
) -> Iterator[tuple[Coordinates, Op]]:
    """Each piece of the result. An instruction takes a fragment of each operand: one piece, or a few."""
    (a, b, acc), (a_fragment, b_fragment, c_fragment) = op.operands, use.fragments

    def fragments(value: Op, fragment: Layout, dims: Sequence[str]) -> list[Coordinates]:
        layout = value.type.layout
        counts = [layout.among(dim, Owner.COPY) // fragment.among(dim, Owner.COPY) for dim in dims]
        return [dict(zip(dims, at)) for at in itertools.product(*map(range, counts))]

    def members(fragment: Layout, at: Coordinates) -> Iterator[Coordinates]:
        for piece in fragment.pieces():
            inner = {
                dim: at[dim] * fragment.among(dim, Owner.COPY) + i for dim, i in zip(fragment.dims, piece)
            }
            yield {**at, **inner}

    def joined(value: Op, fragment: Layout, at: Coordinates) -> Op:
        parts = [piece_of(value, member) for member in members(fragment, at)]
        while len(parts) > 1:
            width = 2 * parts[0].type.layout.width
            pairs = zip(parts[::2], parts[1::2])
            parts = [
                builder.add(Shuffle(piece_type(value.dtype, width), pair, tuple(range(width))))
                for pair in pairs
            ]
        return parts[0]

    results = fragments(acc, c_fragment, op.dims)
    totals = [joined(acc, c_fragment, at) for at in results]
    # Depth goes outermost, so that an operand's fragment is soon done with.
    for depth in fragments(a, a_fragment, without(a.dims, op.dims)):
        for i, at in enumerate(results):
            factors = joined(a, a_fragment, {**at, **depth}), joined(b, b_fragment, {**at, **depth})
            totals[i] = builder.add(MatrixMultiply(totals[i].type, (*factors, totals[i]), use.instruction))
    width = c_fragment.width
    for at, total in zip(results, totals):
        for i, member in enumerate(members(c_fragment, at)):
            picks = tuple(range(i * width, (i + 1) * width))
            yield member, builder.add(Shuffle(piece_type(op.dtype, width), (total, total), picks))
