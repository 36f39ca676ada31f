"""Matrix products: plain, grouped and quantized."""

from collections.abc import Callable, Set
from math import nan
from typing import Any

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    bitcast,
    constexpr,
    dim,
    f32,
    i8,
    i32,
    index,
    kernel,
    maximum,
    mma,
    read,
    reduction,
    rescale,
    split,
    sum,
    symbols,
    u8,
    where,
    write,
    zeros,
)
from .arguments import FLOATS, INDICES, NUMBERS, check, check_optional, integer, refuse
from .autocast import narrowed
from .common import EDGES, read_wide, segments, working
from .views import batch_shape, broadcast, folded, viewed

M, N, K, E, BYTES, GROUPS = symbols("M N K E BYTES GROUPS")

_MX_GROUP = 32  # weights for each scale
_FEW_ROWS = 4  # as many as a CPU's register tile of dot products takes


@kernel(static=[])
def gemm(input: Memory[..., M, K], other: Memory[..., K, N]) -> Register:
    return mma(read(input), read(other), dim=K).to(input.dtype)


def matmul(input: Tensor, other: Tensor, *, out: None = None) -> Tensor:
    """`torch.matmul`."""
    refuse(out=out)
    input, other = narrowed(input, other)
    if _are_matrices(input, other):
        return gemm(input, other)
    check("input", input, NUMBERS, (..., "K"))
    a, b, shape = _matrices(input, other, [input.dtype])
    return viewed(gemm(a, b), shape)


def _are_matrices(input: Any, other: Any) -> bool:
    """Whether a call needs no view and no further check, which would show in a small product."""
    return (
        type(input) is type(other) is Tensor
        and input.dtype == other.dtype in NUMBERS
        and input.layout == other.layout == torch.strided
        and not (input.is_nested or other.is_nested)
        and input.dim() == other.dim() == 2
        and input.shape[1] == other.shape[0]
    )


def _matrices(
    input: Tensor, other: Tensor, dtypes: list[torch.dtype]
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """`torch.matmul`'s operands as [..., M, K] and [..., K, N], and the shape of their product."""
    check("other", other, dtypes)
    depth = input.shape[-1]
    check("other", other, dtypes, (..., depth, "N") if other.dim() > 1 else (depth,))
    if input.dim() == other.dim() == 2:
        return input, other, (input.shape[0], other.shape[1])
    batch = batch_shape(input=input.shape[:-2], other=other.shape[:-2])
    shape = (*batch, *input.shape[-2:-1], *(other.shape[-1:] if other.dim() > 1 else ()))
    a, b = input if input.dim() > 1 else input[None], other if other.dim() > 1 else other[:, None]
    if b.dim() == 2:  # one matrix for all, so the batch is only more rows
        (a,) = folded(a.dim() - 1, a)
        batch = a.shape[:-2]
    if batch:
        a, b = folded(len(batch), broadcast(a, (*batch, -1, -1)), broadcast(b, (*batch, -1, -1)))
    return a, b, shape


@kernel(static=[])
def grouped_gemm(
    input: Memory[M, K], weight: Memory[E, K, N], offsets: Memory[EDGES], step: constexpr
) -> Memory:
    (first_row, valid), out = segments(offsets, M), zeros((M, N), input.dtype)

    @reduction(M, start=first_row(index(E)), stop=first_row(index(E) + 1), step=step)
    def _() -> None:
        write(where(valid, mma(read(input), read(weight), dim=K), nan), out)

    return out


@kernel(static=[])
def group_sums(left: Memory[M, K], right: Memory[M, N], offsets: Memory[EDGES]) -> Register:
    """For each group of rows, `left.T @ right`."""
    (first_row, valid), groups = segments(offsets, M), dim("E", EDGES - 1)
    empty, begin = Register[groups, K, N, working(left.dtype)](0), first_row(index(groups))

    # Counted from the group's own first row, so that neither factor is shared with another group.
    @reduction(M, init_args=[empty], stop=first_row(index(groups) + 1) - begin)
    def total(acc: Register) -> Register:
        own = {M: begin + index(M)}
        return mma(read(left, at=own), read(right, at=own), acc)

    return where(valid, total, nan).to(left.dtype)


@grouped_gemm.register_backward
def _grouped_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offsets: Tensor, needed: Set[str]
) -> tuple[Tensor | None, ...]:
    """A derived backward would multiply every row by every expert, and mask the results."""
    of_input = grouped_gemm(grad, weight.mT, offsets, None) if "input" in needed else None
    if "weight" not in needed:
        return of_input, None
    # Laid out as the weights are, so that autograd need not copy it.
    by_column = weight.stride(1) < weight.stride(2)
    return of_input, group_sums(grad, input, offsets).mT if by_column else group_sums(input, grad, offsets)


def grouped_matmul(input: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies rows `offsets[e]` up to `offsets[e + 1]` of `input` [M, K] by `weight[e]` [K, N].

    Unless `offsets` rise from 0 to M, the whole result is NaN.
    """
    check("input", input, FLOATS, ("rows", "K"))
    check("weight", weight, [input.dtype], ("experts", input.shape[1], "N"))
    check("offsets", offsets, INDICES, (weight.shape[0] + 1,))
    if input.shape[0] and not weight.shape[0]:
        raise WaveError("`weight` has no experts for the rows of `input`", "Pass at least one.")
    return grouped_gemm(input, weight, offsets, step_for_groups(input.shape[0], weight))


def step_for_groups(rows: int, weight: Tensor) -> int | None:
    """The compiler cannot see that groups are short, as in decoding, and a CPU would multiply padding."""
    are_dot_products = weight.is_cpu and weight.stride(1) == 1
    are_few = are_dot_products and rows <= _FEW_ROWS * weight.shape[0]
    if torch.compiler.is_exporting():  # one program must take any number of rows
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        are_few = statically_known_true(are_few)
    return _FEW_ROWS if are_few else None


@kernel(static=[])
def int8_gemm(
    input: Memory[..., M, K], other: Memory[..., K, N], input_zero: i32, other_zero: i32, nonzero: constexpr,
    narrow: constexpr, multiplier: i32, shift: i32, output_zero: i32,
) -> Register:  # fmt: skip
    a, b = read(input), read(other)
    # Subtracting the zero points first would leave 8 bits, and so the matrix instructions.
    y = mma(a, b, dim=K)
    if nonzero[0]:
        y -= input_zero * (sum(b, Register[i32](0), dim=K) - other_zero * K)
    if nonzero[1]:
        y -= other_zero * sum(a, Register[i32](0), dim=K)
    return rescale(y, multiplier, shift, output_zero) if narrow else y


def quantized_matmul(
    input: Tensor,
    other: Tensor,
    *,
    input_zero_point: int = 0,
    other_zero_point: int = 0,
    multiplier: int | None = None,
    shift: int | None = None,
    output_zero_point: int = 0,
) -> Tensor:
    """`(input - input_zero_point) @ (other - other_zero_point)` of 8-bit integers, as int32.

    With `multiplier` and `shift`, the result is the int8 that `wave.rescale` makes of that.
    """
    check("input", input, [i8, u8], (..., "K"))
    a, b, shape = _matrices(input, other, [i8, u8])
    input_zero = _zero_point("input_zero_point", input_zero_point, a.dtype)
    other_zero = _zero_point("other_zero_point", other_zero_point, b.dtype)
    output_zero = _zero_point("output_zero_point", output_zero_point, i8)
    narrow = multiplier is not None or shift is not None or output_zero != 0
    multiplier = integer("multiplier", multiplier, 0, 2**31 - 1) if narrow else 0
    shift = integer("shift", shift, 0, 62) if narrow else 0
    nonzero = input_zero != 0, other_zero != 0
    product = int8_gemm(a, b, input_zero, other_zero, nonzero, narrow, multiplier, shift, output_zero)
    return viewed(product, shape)


def _zero_point(name: str, value: int, dtype: torch.dtype) -> int:
    return integer(name, value, *((0, 255) if dtype == u8 else (-128, 127)))


def _four_bit_linear(
    input: Memory,
    weight: Memory,
    bias: Memory | None,
    group_bytes: int,
    decode: Callable[[Register], Register],
) -> Register:
    """`decode` makes a tile of weights from their four bits, which it gets as i32."""
    byte, half = dim("byte", group_bytes), dim("half", 2)
    inputs, packed = split(input, K, (GROUPS, byte, half)), split(weight, BYTES, (GROUPS, byte))

    @reduction(GROUPS, init_args=[Register[..., N, working(input.dtype)](0)])
    def y(acc: Register) -> Register:
        weights = decode((read(packed).to(i32) >> (index(half) * 4).to(i32)) & 15)
        return mma(read(inputs), weights.to(input.dtype), acc)

    return (y if bias is None else y + read(bias)).to(input.dtype)


@kernel(static=[N, K, BYTES, GROUPS])
def int4_gemm(
    input: Memory[..., K], weight: Memory[N, BYTES], scales: Memory[N, GROUPS], group_bytes: constexpr,
    bias: Memory[N] | None = None,
) -> Register:  # fmt: skip
    def decode(nibbles: Register) -> Register:
        return (nibbles.to(working(input.dtype)) - 8) * read_wide(scales)

    return _four_bit_linear(input, weight, bias, group_bytes, decode)


def int4_linear(input: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with 4-bit weights: two to a byte of `weight` [N, K / 2], the first in the low bits.

    Each stands for `(bits - 8) * scale`, where `scales` [N, groups] divides K into equal, even groups.
    """
    check("input", input, FLOATS, (..., "in_features"))
    check("scales", scales, [input.dtype, f32], ("out_features", "groups"))
    depth, (width, groups) = input.shape[-1], scales.shape
    if not groups or depth % (2 * groups):
        raise WaveError(
            f"`scales` has {groups} groups, and `input` has {depth} features",
            "Give each group the same, even number of features.",
        )
    check("weight", weight, [u8], (width, depth // 2))
    check_optional("bias", bias, [input.dtype], (width,))
    rows = int4_gemm(*folded(input.dim() - 1, input), weight, scales, depth // groups // 2, bias)
    return viewed(rows, (*input.shape[:-1], width))


@kernel(static=[N, K, BYTES, GROUPS])
def mxfp4_gemm(
    input: Memory[..., K], weight: Memory[N, BYTES], scales: Memory[N, GROUPS], bias: Memory[N] | None = None
) -> Register:
    def decode(nibbles: Register) -> Register:
        return _from_e2m1(nibbles).to(working(input.dtype)) * _from_e8m0(read(scales).to(i32))

    return _four_bit_linear(input, weight, bias, _MX_GROUP // 2, decode)


def _from_e2m1(bits: Register) -> Register:
    """A sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6. From 1 on, the bits are an f32's with a smaller bias."""
    size = bits & 7
    pattern = where(size < 2, size * (126 << 23), (size << 22) + (126 << 23))
    return bitcast(pattern | (bits & 8) << 28, f32)


def _from_e8m0(bits: Register) -> Register:
    """`2 ** (bits - 127)`, or NaN for 255. Only the least of those is subnormal in f32."""
    return where(bits == 255, nan, bitcast(maximum(bits << 23, 1 << 22), f32))


def mxfp4_linear(input: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with MXFP4 weights: two e2m1 to a byte of `weight` [N, K / 2], the first in the low bits.

    `scales` [N, K / 32] has an e8m0 for each 32 of them. Both may be given as uint8.
    """
    check("input", input, FLOATS, (..., "in_features"))
    depth = input.shape[-1]
    if depth % _MX_GROUP:
        raise WaveError(f"`input` has {depth} features", f"Pad it and `weight` to a multiple of {_MX_GROUP}.")
    check("weight", weight, [u8, torch.float4_e2m1fn_x2], ("out_features", depth // 2))
    width = weight.shape[0]
    check("scales", scales, [u8, torch.float8_e8m0fnu], (width, depth // _MX_GROUP))
    check_optional("bias", bias, [input.dtype], (width,))
    weight, scales = (x if x.dtype == u8 else x.view(u8) for x in (weight, scales))
    rows = mxfp4_gemm(*folded(input.dim() - 1, input), weight, scales, bias)
    return viewed(rows, (*input.shape[:-1], width))
