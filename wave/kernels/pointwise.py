"""Fused operations on each element, or each pair of them."""

from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    dim,
    f32,
    index,
    kernel,
    merge,
    permute,
    sigmoid,
    split,
    symbols,
    where,
)
from .arguments import FLOATS, check
from .common import read_wide
from .views import expanded, folded, is_transposed, viewed

D, PAIRS = symbols("D PAIRS")


@kernel(static=[])
def gated(gate: Memory[...], up: Memory[...]) -> Register:
    x = read_wide(gate)
    return (x * sigmoid(x) * read_wide(up)).to(gate.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, of two tensors of one shape."""
    check("gate", gate, FLOATS)
    check("up", up, [gate.dtype], gate.shape)
    return viewed(gated(*folded(gate.dim(), gate, up)), gate.shape)


def pairs_of(features: Memory[..., D], interleaved: bool) -> tuple[Register, Register]:
    side = dim("side", 2)
    sides = split(features, D, (PAIRS, side) if interleaved else (side, PAIRS))
    return read_wide(sides, at={side: 0}), read_wide(sides, at={side: 1})


@kernel(static=[])
def rotate(
    input: Memory[..., D], cos: Memory[..., PAIRS], sin: Memory[..., PAIRS], interleaved: constexpr,
    backwards: constexpr = False,
) -> Register:  # fmt: skip
    (x, y), side = pairs_of(input, interleaved), dim("side", 2)
    c, s = read_wide(cos), -read_wide(sin) if backwards else read_wide(sin)
    factors = (PAIRS, side) if interleaved else (side, PAIRS)
    turned = permute(where(index(side) == 0, x * c - y * s, y * c + x * s), (..., *factors))
    return merge(turned, factors, D).to(input.dtype)


def _rotate_back(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Tensor:
    """A derived backward would add up the gradients of the two reads in memory."""
    return rotate(grad, cos, sin, interleaved, not backwards)


rotate.register_backward(_rotate_back, "input")


def rope(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates pairs of the features of `input` [..., D]. `cos` and `sin` broadcast to [..., D / 2].

    Feature i pairs with i + D / 2, or if `interleaved`, 2i with 2i + 1.
    """
    check("input", input, FLOATS, (..., "features"))
    pairs = input.shape[-1] // 2
    if input.shape[-1] % 2:
        raise WaveError(
            f"`input` has {input.shape[-1]} features, which make no pairs", "Pass an even number."
        )
    check("cos", cos, [input.dtype, f32], (..., pairs))
    check("sin", sin, [input.dtype, f32], (..., pairs))
    shape, is_swapped = (*input.shape[:-1], pairs), is_transposed(input)
    tensors = [input, expanded("cos", cos, shape), expanded("sin", sin, shape)]
    if is_swapped:
        tensors = [x.transpose(-2, -3) for x in tensors]
    out = viewed(rotate(*folded(input.dim() - 1, *tensors), bool(interleaved)), tensors[0].shape)
    return out.transpose(-2, -3) if is_swapped else out
