"""Pooling, which only `accelerate` calls: where elements tie, a derived gradient would not be PyTorch's."""

from math import inf

from .. import Memory, Register, constexpr, dim, kernel, max, permute, read
from .convolution import KH, KW, Axis, B, C, H, W


@kernel(static=[])
def max_pool(input: Memory[B, C, H, W], window: constexpr) -> Register:
    """`window` has an `Axis` as a tuple for the height, and one for the width."""
    down, across = (Axis(*axis) for axis in window)
    dim("KH", down.taps), dim("KW", across.taps)
    rows, columns = dim("OH", down.outputs(H)), dim("OW", across.outputs(W))
    seen = read(input, at={H: down.position(rows, KH), W: across.position(columns, KW)}, fill=-inf)
    return permute(max(seen, dim=(KH, KW)), (B, C, rows, columns))
