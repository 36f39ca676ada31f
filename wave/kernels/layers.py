"""A linear layer with its bias and activation."""

from collections.abc import Set
from typing import Literal

from torch import Tensor

from .. import Memory, Register, constexpr, kernel, mma, read, sum, symbols
from ..torch_internals import is_any_autocast_enabled
from .activations import ACTIVATIONS, DERIVATIVES
from .arguments import FLOATS, check, check_choice
from .autocast import narrowed
from .common import read_wide
from .views import expanded, folded, viewed

N, K = symbols("N K")


@kernel
def fused_linear(
    input: Memory[..., K], weight: Memory[N, K], activation: constexpr, bias: Memory[N] | None = None
) -> Register:
    y = mma(read(input), read(weight), dim=K)
    return ACTIVATIONS[activation](y if bias is None else y + read(bias)).to(input.dtype)


@kernel
def activation_gradient(
    grad: Memory[..., N], input: Memory[..., K], weight: Memory[N, K], activation: constexpr,
    bias: Memory[N] | None = None,
) -> Register:  # fmt: skip
    """The product is computed again, which spares the forward pass a second result."""
    y = mma(read(input), read(weight), dim=K)
    return (DERIVATIVES[activation](y if bias is None else y + read(bias)) * read_wide(grad)).to(input.dtype)


@kernel
def weight_gradient(grad: Memory[..., N], input: Memory[..., K]) -> Register:
    return mma(read(grad), read(input), dim=...).to(input.dtype)


@kernel
def bias_gradient(grad: Memory[..., N]) -> Register:
    """The sum is left wide, since a bias may be wider than its layer. Autograd casts it to fit."""
    return sum(read_wide(grad), dim=...)


@fused_linear.register_backward
def _linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, activation: str | None, bias: Tensor | None, needed: Set[str]
) -> tuple[Tensor | None, ...]:
    if activation is not None:
        grad = activation_gradient(grad, input, weight, activation, bias)
    return (
        fused_linear(grad, weight.T, None) if "input" in needed else None,
        weight_gradient(grad, input) if "weight" in needed else None,
        bias_gradient(grad) if "bias" in needed else None,
    )


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, and then `activation` on the unrounded result."""
    if activation is None and _is_one_sequence(input, weight, bias):
        return fused_linear(input, weight, None, bias)
    input, weight, bias = narrowed(input, weight, bias)
    check("input", input, FLOATS, (..., "in_features"))
    check("weight", weight, [input.dtype])
    matrix = weight[None] if weight.dim() == 1 else weight
    check("weight", matrix, [input.dtype], ("out_features", input.shape[-1]))
    check_choice("activation", activation, ACTIVATIONS)
    if bias is not None:
        check("bias", bias, [input.dtype])
        bias = expanded("bias", bias, matrix.shape[:1])
    rows = fused_linear(*folded(input.dim() - 1, input), matrix, activation, bias)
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
