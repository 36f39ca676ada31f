"""The ops that stand for the library's products and softmax in a compiled graph, and their fused forms."""

import hashlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .... import Memory, Register, constexpr, exp, kernel, max, mma, read, sum, symbols
from ... import layers, products, softmaxes
from ...online_softmax import average
from ...views import batch_shape
from .formulas import evaluate, from_text

M, N, K, E = symbols("M N K E")

MOST_OPERANDS = 6  # a batch norm has four, and a residual and its scale two more


@kernel(static=[])
def linear_with_formula(
    formula: constexpr, dtype: constexpr, input: Memory[M, K], weight: Memory[N, K],
    bias: Memory[N] | None = None, second_weight: Memory[N, K] | None = None,
    second_bias: Memory[N] | None = None, a: Memory[M, N] | None = None, b: Memory[M, N] | None = None,
    c: Memory[M, N] | None = None, d: Memory[M, N] | None = None, e: Memory[M, N] | None = None,
    f: Memory[M, N] | None = None,
) -> Register:  # fmt: skip
    pairs = (weight, bias), (second_weight, second_bias)
    sums = [layers.affine(input, *pair) for pair in pairs if pair[0] is not None]
    return evaluate(formula, sums, (a, b, c, d, e, f)).to(dtype)


@kernel(static=[])
def attention_with_formula(
    formula: constexpr, query: Memory[..., M, K], key: Memory[..., K, N], value: Memory[..., N, E],
    a: Memory[..., M, N] | None = None, b: Memory[..., M, N] | None = None,
    c: Memory[..., M, N] | None = None, d: Memory[..., M, N] | None = None,
    e: Memory[..., M, N] | None = None, f: Memory[..., M, N] | None = None,
) -> Register:  # fmt: skip
    scores = evaluate(formula, [mma(read(query), read(key), dim=K)], (a, b, c, d, e, f))
    weights = exp(scores - max(scores, dim=N))
    return average(sum(weights, dim=N), mma(weights.to(value.dtype), read(value), dim=N)).to(value.dtype)


# Inductor's cache goes by a graph's ops, and must not hand out what other rules once made of them.
_SOURCE = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
_OVERLOAD = f"v{hashlib.sha256(_SOURCE).hexdigest()[:8]}"
_library: Any = torch.library.Library("wave", "FRAGMENT")  # type: ignore[no-untyped-call]


def _op(function: Callable[..., Tensor], pretend: Callable[..., Tensor] | None = None) -> Any:
    """`pretend` gives a blank result. By default the function itself does, and checks its arguments."""
    name = f"{function.__name__.lstrip('_')}.{_OVERLOAD}"
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    for device in ("CPU", "CUDA"):
        _library.impl(name, function, device)
    torch.library.register_fake(f"wave::{name}", pretend or function, lib=_library)
    return attrgetter(name)(torch.ops.wave)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of a matrix."""
    return layers.plain_linear._jit.run((input, weight, bias), {})


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    return products.matmul(input, other)


def _softmax(input: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Along the last dimension."""
    return softmaxes.softmax(input, -1, dtype=dtype)


def _fused_linear(
    formula: str, dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None,
    second_weight: Tensor | None, second_bias: Tensor | None, operands: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    arguments = from_text(formula), dtype, input, weight, bias, second_weight, second_bias, *operands
    return linear_with_formula._jit.run(arguments, {})


def _fused_attention(
    formula: str, query: Tensor, key: Tensor, value: Tensor, operands: Sequence[Tensor]
) -> Tensor:
    batch = batch_shape(query=query.shape[:-2], key=key.shape[:-2], value=value.shape[:-2])
    factors = (x.expand(*batch, -1, -1) for x in (query, key, value))
    others = (x.expand(*batch, query.shape[-2], key.shape[-1]) for x in operands)
    return attention_with_formula(from_text(formula), *factors, *others)


def _blank_rows(formula: str, dtype: torch.dtype, input: Tensor, weight: Tensor, *_: object) -> Tensor:
    return input.new_empty((input.shape[0], weight.shape[0]), dtype=dtype)


linear = _op(_linear, layers.linear)
fused_linear = _op(_fused_linear, _blank_rows)
matmul, softmax, fused_attention = _op(_matmul), _op(_softmax), _op(_fused_attention)
