"""Substitutes for the matrix products."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...torch_internals import is_any_autocast_enabled, untracked_view
from .. import layers, products
from ..arguments import FLOATS, refuse
from ..autocast import narrowed
from ..views import batch_shape, expanded
from .fusion import ops
from .gradients import suits_the_library, without_base
from .obstacles import (
    PLAIN,
    Declined,
    allows_less_precision,
    needs_gradient,
    require_full_precision,
)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require_full_precision(input)
    is_recorded, dtype = needs_gradient(input, weight, bias), input.dtype
    # Decoding is mostly calls on one token. They need no view, nor the checks that the mode has just made,
    # and the kernel itself checks their shapes.
    if (
        type(input) is Tensor
        and not (is_recorded or is_any_autocast_enabled())
        and (input.dim() == 2 or (input.dim() == 3 and input.shape[0] == 1))
        and dtype is weight.dtype in FLOATS
        and (bias is None or bias.dtype is dtype)
    ):
        result = layers.plain_linear._jit.run((input, weight, bias), {})
        if result is not NotImplemented:
            return result
    if weight.dim() != 2:
        raise Declined("`weight` is not a matrix")
    if not is_recorded:
        return _linear(input, weight, bias)
    input, weight, bias = narrowed(input, weight, bias)
    if input.dim() == 2:
        return _product(input, weight.T, bias)
    rows, shape = _product(_rows(input), weight.T, bias), (*input.shape[:-1], weight.shape[0])
    return rows.view(shape) if bias is not None and input.is_contiguous() else untracked_view(rows, shape)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if type(input) in PLAIN:
        return layers.linear(input, weight, bias)
    input, weight, bias = narrowed(input, weight, bias)
    bias = None if bias is None else expanded("bias", bias, weight.shape[:1])
    return ops.linear(_rows(input), weight, bias).view(*input.shape[:-1], weight.shape[0])


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(a, b) if type(a) in PLAIN else ops.matmul(*narrowed(a, b))


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    if not mat1.dim() == mat2.dim() == 2:
        raise Declined("the operands are not of rank 2")
    return linear(mat1, mat2.T, input)


def of_rank(rank: int) -> Callable[..., Tensor]:
    """The substitute for `mm` or `bmm`."""

    def product(input: Tensor, mat2: Tensor) -> Tensor:
        if not input.dim() == mat2.dim() == rank or input.shape[:-2] != mat2.shape[:-2]:
            raise Declined(f"the operands are not alike, or not of rank {rank}")
        return matmul(input, mat2)

    return product


def matmul(input: Tensor, other: Tensor, *, out: None = None) -> Tensor:
    require_full_precision(input)
    if not (input.is_cpu or input.is_floating_point()):
        raise Declined("PyTorch has no product of integers on a GPU")
    if min(input.dim(), other.dim()) < 2 and is_any_autocast_enabled():
        raise Declined("it is a product with a vector, under autocast")
    refuse(out=out)
    if not needs_gradient(input, other):
        is_layer = type(input) not in PLAIN and input.dim() > other.dim() == 2 and input.is_floating_point()
        return _linear(input, other.T, None) if is_layer else _matmul(input, other)
    return _recorded_matmul(*narrowed(input, other))


def _recorded_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Reshapes the operands as PyTorch does. Where that copies one, the model may change it afterwards."""
    if a.dim() == b.dim() == 2:
        return _product(a, b)
    if b.dim() <= 2:
        rows = _product(_rows(a), b if b.dim() == 2 else b[:, None])
        return untracked_view(rows, (*a.shape[:-1], *b.shape[1:]))
    if a.dim() <= 2 and a.requires_grad:
        transposed = _recorded_matmul(b.mT, a.t())
        return transposed.mT.contiguous() if a.dim() == 2 else transposed
    if a.dim() == b.dim() == 3 and a.shape[0] != b.shape[0]:
        if a.shape[0] == 1 and a.requires_grad:
            return _recorded_matmul(a[0], b)
        if b.shape[0] == 1 and b.requires_grad:
            return _recorded_matmul(a, b[0])
    batch = batch_shape(input=a.shape[:-2], other=b.shape[:-2])
    matrices = _product(_stacked(a[None] if a.dim() == 1 else a, batch), _stacked(b, batch))
    return untracked_view(matrices, (*batch, *a.shape[-2:-1], b.shape[-1]))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _stacked(x: Tensor, batch: Sequence[int]) -> Tensor:
    return x.expand(*batch, -1, -1).reshape(prod(batch), *x.shape[-2:])


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Product.apply(a, b, bias)  # type: ignore[no-untyped-call]


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear(a, b.T, bias) if a.dim() == 2 else _matmul(a, b)


class _Product(torch.autograd.Function):
    """The product of two matrices, or of two stacks. An operand is saved only for the other's gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        result = without_base(_multiply(a, b, bias))
        of_a, of_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if of_b else None, b if of_a else None)
        ctx.is_in_graph = type(result) is not Tensor
        ctx.by_column = [x.dim() == 2 and x.stride(0) == 1 and x.stride(1) == x.shape[0] for x in (a, b)]
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        a, b = ctx.saved_tensors
        if grad is None:
            return None, None, None
        is_ours = suits_the_library(grad, ctx.is_in_graph) and not allows_less_precision(grad)

        def gradient(left: Tensor, right: Tensor, by_column: bool) -> Tensor:
            """A gradient, laid out as its operand is, so that autograd need not copy it."""
            multiply = _multiply if is_ours else torch.mm if left.dim() == 2 else torch.bmm
            return multiply(right.mT, left.mT).mT if by_column else multiply(left, right)

        of_a, of_b, of_bias = ctx.needs_input_grad
        return (
            gradient(grad, b.mT, ctx.by_column[0]) if of_a else None,
            gradient(a.mT, grad, ctx.by_column[1]) if of_b else None,
            (layers.bias_gradient(grad) if is_ours else grad.sum(0)) if of_bias else None,
        )
