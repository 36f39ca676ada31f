"""A linear layer with its bias and activation."""

from typing import Literal

from torch import Tensor

from .. import Memory, Register, constexpr, kernel, mma, read, sum, symbols
from ..torch_internals import is_any_autocast_enabled
from .activations import ACTIVATIONS
from .arguments import FLOATS, check, check_choice
from .autocast import narrowed
from .common import read_wide
from .views import expanded, folded, viewed

N, K = symbols("N K")


def affine(input: Memory[..., K], weight: Memory[N, K], bias: Memory[N] | None) -> Register:
    y = mma(read(input), read(weight), dim=K)
    return y if bias is None else y + read(bias)


@kernel(static=[])
def plain_linear(input: Memory[..., K], weight: Memory[N, K], bias: Memory[N] | None = None) -> Register:
    return affine(input, weight, bias).to(input.dtype)


@kernel(static=[])
def fused_linear(
    input: Memory[..., K], weight: Memory[N, K], activation: constexpr, bias: Memory[N] | None = None
) -> Register:
    return ACTIVATIONS[activation](affine(input, weight, bias)).to(input.dtype)


@kernel(static=[])
def bias_gradient(grad: Memory[..., N]) -> Register:
    """A derived backward would sum it in the launch of the weight's product, which that slows down."""
    return sum(read_wide(grad), dim=...).to(grad.dtype)


plain_linear.register_backward(bias_gradient, "bias")


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, and then `activation` on the unrounded result."""
    if activation is None and _is_one_sequence(input, weight, bias):
        return plain_linear(input, weight, bias)
    input, weight, bias = narrowed(input, weight, bias)
    check("input", input, FLOATS, (..., "in_features"))
    check("weight", weight, [input.dtype])
    matrix = weight[None] if weight.dim() == 1 else weight
    check("weight", matrix, [input.dtype], ("out_features", input.shape[-1]))
    check_choice("activation", activation, (None, *ACTIVATIONS))
    if bias is not None:
        check("bias", bias, [input.dtype])
        bias = expanded("bias", bias, matrix.shape[:1])
    (rows,) = folded(input.dim() - 1, input)
    rows = (
        plain_linear(rows, matrix, bias)
        if activation is None
        else fused_linear(rows, matrix, activation, bias)
    )
    return viewed(rows, input.shape[:-1] + weight.shape[:-1])


def _is_one_sequence(input: object, weight: object, bias: object) -> bool:
    """Whether a call needs no view and no check but the kernel's own. Decoding is mostly such calls."""
    return (
        isinstance(input, Tensor)
        and isinstance(weight, Tensor)
        and input.dtype == weight.dtype in FLOATS
        and not (input.is_nested or is_any_autocast_enabled())
        and (input.dim() == 2 or (input.dim() == 3 and input.shape[0] == 1))
        and weight.dim() == 2
        and (
            bias is None
            or (isinstance(bias, Tensor) and bias.dtype == input.dtype and bias.shape == weight.shape[:1])
        )
    )
