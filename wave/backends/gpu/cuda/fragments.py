"""Loads a matrix instruction's operands from shared memory with NVIDIA's `ldmatrix`.

Each piece of such an operand is a matrix of eight rows of 16 bytes, spread over a wave. One
instruction loads up to four, and can transpose those of 16-bit elements on the way.
"""

from __future__ import annotations

from collections.abc import Iterator

from ....analysis.multiples import Multiples
from ....expansion.addresses import Addresses, Coordinates, Numbers
from ....expansion.expand import coordinates
from ....ir.core import Op, without
from ....ir.layout import Digit, Dim, Layout, Owner
from ....ops.leaves import constant_value
from ....ops.pieces import assemble, piece_type
from ....ops.registers import Load, is_plain
from ..ops import LoadFragments, LoadMatrices

_ROWS, _ROW_BYTES, _LANE_BYTES = 8, 16, 4


def as_fragments(op: Op, fragment: Layout, k: Dim, multiples: Multiples) -> LoadFragments | None:
    """None unless `op` loads whole, aligned rows from shared memory."""
    if type(op) is not Load or op.buffer.address_space != "shared":
        return None
    layout, (own,) = op.type.layout, without(fragment.dims, (k,))
    itemsize = op.dtype.itemsize
    along = next((dim for dim in (k, own) if constant_value(op.strides[dim]) == 1), None)
    steps = (x for dim, x in op.strides.items() if dim != along and layout.extent(dim) > 1)
    if (
        not is_plain(op)
        or along is None
        or (along == own and itemsize != 2)
        or layout.width * itemsize != _LANE_BYTES
        or any(constant_value(limit) != layout.extent(dim) for dim, limit in op.limits.items())
        or not multiples.divides(_ROW_BYTES // itemsize, op.offset, *steps)
    ):
        return None

    # A fragment's registers come first, in order, so that they need no moving.
    across = [dim for dim in reversed(fragment.dims) if fragment.among(dim, Owner.COPY) > 1]
    spare = (dim for dim in (own, k) if layout.among(dim, Owner.COPY) % (2 << across.count(dim)) == 0)
    across = [*across, *spare][:2]

    def digits(dim: Dim) -> list[Digit]:
        waves = [digit for digit in layout.along(dim) if digit.owner == Owner.WAVE]
        copies = Digit(Owner.COPY, layout.among(dim, Owner.COPY) >> across.count(dim))
        matrices = [Digit(Owner.LANE, 2, _ROWS << bit) for bit, x in enumerate(across) if x == dim]
        inner = Digit(Owner.ELEMENT, _ROW_BYTES // itemsize) if dim == along else Digit(Owner.LANE, _ROWS)
        return [*waves, copies, *reversed(matrices), *[inner] * (dim in fragment.dims)]

    rows = Layout.of({dim: digits(dim) for dim in layout.dims})
    return LoadFragments(op.type, op.operands, op.buffer, rows, tuple(across))


def fragment_pieces(
    addresses: Addresses, op: LoadFragments, numbers: Numbers
) -> Iterator[tuple[Coordinates, Op]]:
    builder, width, count = addresses.builder, op.type.layout.width, 1 << len(op.across)
    transposed = op.rows.vector_dim != op.type.layout.vector_dim
    for at in coordinates(op.rows):
        offset, stride, mask, _ = addresses.of(op, op.rows, numbers, at, clamp=False)
        loaded = builder.add(
            LoadMatrices(piece_type(op.dtype, count * width), (offset, stride, mask), op.buffer, transposed)
        )
        for matrix in range(count):
            member = dict(at)
            for bit, dim in reversed(list(enumerate(op.across))):
                member[dim] = 2 * member[dim] + (matrix >> bit & 1)
            yield member, assemble(builder, [(loaded, matrix * width + i) for i in range(width)])
