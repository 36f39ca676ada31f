"""Fused operations on each element, or each pair of them."""

import torch
from torch import Tensor

from .. import Memory, Register, WaveError, constexpr, dim, exp, f32, kernel, split, symbols, write
from .arguments import FLOATS, check, expanded, folded
from .common import read_wide

D, PAIRS = symbols("D PAIRS")


@kernel
def gated(gate: Memory[...], up: Memory[...]) -> Register:
    x = read_wide(gate)
    return (x / (1 + exp(-x)) * read_wide(up)).to(gate.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, of two tensors of one shape."""
    check("gate", gate, FLOATS)
    check("up", up, [gate.dtype], gate.shape)
    return gated(*folded(gate.dim(), gate, up)).view(gate.shape)


@kernel
def rotate(
    input: Memory[..., D], cos: Memory[..., PAIRS], sin: Memory[..., PAIRS], out: Memory[..., D],
    interleaved: constexpr,
) -> None:  # fmt: skip
    side = dim("side", 2)
    factors = (PAIRS, side) if interleaved else (side, PAIRS)
    x, y = (read_wide(split(input, D, factors), at={side: i}) for i in range(2))
    c, s = read_wide(cos), read_wide(sin)
    write(x * c - y * s, split(out, D, factors), at={side: 0})
    write(y * c + x * s, split(out, D, factors), at={side: 1})


def rope(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates pairs of the features of `input` [..., D]. `cos` and `sin` broadcast to [..., D / 2].

    Feature i pairs with i + D / 2, or if `interleaved`, 2i with 2i + 1.
    """
    check("input", input, FLOATS, (..., "features"))
    pairs, odd = divmod(input.shape[-1], 2)
    if odd:
        raise WaveError(
            f"`input` has {input.shape[-1]} features, which make no pairs", "Pass an even number."
        )
    check("cos", cos, [input.dtype, f32], (..., pairs))
    check("sin", sin, [input.dtype, f32], (..., pairs))
    shape, out = (*input.shape[:-1], pairs), torch.empty_like(input)
    cos, sin = expanded("cos", cos, shape), expanded("sin", sin, shape)
    rotate(*folded(input.dim() - 1, input, cos, sin, out), bool(interleaved))
    return out
