"""The product of fp8 matrices that come with scales."""

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    f8e4m3,
    f8e4m3fnuz,
    f8e5m2,
    f8e5m2fnuz,
    f32,
    fma,
    i32,
    index,
    kernel,
    mma,
    read,
    reduction,
    symbols,
)
from .arguments import FLOATS, check, check_choice, check_optional, refuse
from .views import broadcast

M, N, K, A_ROWS, A_BLOCKS, B_BLOCKS, B_COLUMNS = symbols("M N K A_ROWS A_BLOCKS B_BLOCKS B_COLUMNS")

_FP8 = f8e4m3, f8e5m2, f8e4m3fnuz, f8e5m2fnuz
_BLOCK = 128


@kernel(static=[])
def scaled_gemm(
    input: Memory[M, K], mat2: Memory[K, N], scale_a: Memory[A_ROWS, A_BLOCKS],
    scale_b: Memory[B_BLOCKS, B_COLUMNS], rows_per_scale: constexpr, columns_per_scale: constexpr,
    in_blocks: constexpr, out_dtype: constexpr, bias: Memory[N] | None = None, fast: constexpr = False,
) -> Register:  # fmt: skip
    def scale(block: Register | int) -> Register:
        rows = read(scale_a, at={A_ROWS: index(M) // rows_per_scale, A_BLOCKS: block})
        return rows * read(scale_b, at={B_BLOCKS: block, B_COLUMNS: index(N) // columns_per_scale})

    if in_blocks:

        @reduction(K, init_args=[Register[M, N, f32](0), Register[i32](0)], step=_BLOCK)
        def blocks(acc: Register, block: Register) -> tuple[Register, Register]:
            return fma(mma(read(input), read(mat2), dim=K), scale(block), acc), block + 1

        y = blocks[0]
    else:
        y = mma(read(input), read(mat2), dim=K, fast_accumulation=fast) * scale(0)
    return (y if bias is None else y + read(bias)).to(out_dtype)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch._scaled_mm`: `(input * scale_a) @ (mat2 * scale_b) + bias`, of fp8 matrices [M, K] and [K, N].

    A scale's shape says what each of its elements covers: the whole matrix, a row of `input` or a column
    of `mat2`, 128 elements of such a row or column, or a block of 128 x 128.
    """
    refuse(scale_result=scale_result)
    check("input", input, _FP8, ("M", "K"))
    check("mat2", mat2, _FP8, (input.shape[1], "N"))
    (height, depth), width = input.shape, mat2.shape[1]
    scale_a, rows_per_scale = _as_matrix("scale_a", scale_a, (height, depth), 1)
    scale_b, columns_per_scale = _as_matrix("scale_b", scale_b, (depth, width), 0)
    check_optional("bias", bias, FLOATS, (width,))
    out_dtype = input.dtype if out_dtype is None else out_dtype
    check_choice("out_dtype", out_dtype, (*FLOATS, *_FP8))
    check_choice("use_fast_accum", use_fast_accum, (False, True))
    in_blocks = bool(scale_a.shape[1] > 1 or scale_b.shape[0] > 1)
    if in_blocks:
        blocks = _blocks(depth)
        scale_a, scale_b = broadcast(scale_a, (-1, blocks)), broadcast(scale_b, (blocks, -1))
    sharing = rows_per_scale, columns_per_scale, in_blocks
    return scaled_gemm(input, mat2, scale_a, scale_b, *sharing, out_dtype, bias, fast=use_fast_accum)


def _as_matrix(name: str, scale: Tensor, shape: tuple[int, int], k_axis: int) -> tuple[Tensor, int]:
    """A matrix's scales in two dimensions, and how many of its rows or columns share each one."""
    check(name, scale, [f32])
    order = 1 if k_axis else -1
    lines, depth = shape[::order]
    by_line = (lines, 1)[::order]
    if scale.numel() == 1:
        return broadcast(scale.view(1, 1), by_line), 1
    choices = (by_line, 1), ((lines, _blocks(depth))[::order], 1), (tuple(map(_blocks, shape)), _BLOCK)
    for wanted, shared_by in choices:
        if scale.dim() == 2 and scale.shape == wanted:
            return scale, shared_by
    line, (lines_shape, runs_shape, blocks_shape) = (
        "row" if k_axis else "column",
        (list(x) for x, _ in choices),
    )
    raise WaveError(
        f"`{name}` has shape {list(scale.shape)}, and its matrix {list(shape)}",
        f"Pass one element, {lines_shape} for a scale for each {line}, {runs_shape} for each {_BLOCK} "
        f"elements of a {line}, or {blocks_shape} for each block of {_BLOCK} x {_BLOCK}.",
    )


def _blocks(length: int) -> int:
    return (length + _BLOCK - 1) // _BLOCK
