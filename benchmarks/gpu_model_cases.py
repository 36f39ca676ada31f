"""The library at the shapes of real models, beside PyTorch's own ops. With no GPU, sizes are cut short."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import irregular_kernels as own
import torch
import torch.nn.functional as F
from gpu_clocks import DEVICE, HAS_GPU
from gpu_speed_cases import SpeedCase, spelled
from torch import Tensor

from wave_dsl import bf16, f32, kernels

Formula = Callable[..., Tensor]
"""Takes the library, and then the tensors."""

_LONGEST_IN_A_REHEARSAL = 32


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    left, right = x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    y = F.linear(x, weight, bias)
    return getattr(F, activation)(y) if activation else y


PYTORCH = SimpleNamespace(
    **{name: getattr(F, name, None) or getattr(torch, name, None) for name in kernels.__all__}
    | {"rope": _rope, "linear": _linear, "swiglu": lambda gate, up: F.silu(gate) * up}
)


def _cut(size: int) -> int:
    return size if HAS_GPU else min(size, _LONGEST_IN_A_REHEARSAL)


def randn(*sizes: int, dtype: torch.dtype = bf16) -> Tensor:
    return torch.randn([*map(_cut, sizes)], dtype=dtype, device=DEVICE)


def indices(limit: int, count: int) -> Tensor:
    return torch.randint(_cut(limit), (_cut(count),), device=DEVICE)


def case(formula: Formula, *tensors: Tensor, trains: bool = False, flops: float = 0) -> SpeedCase:
    """Training is the forward and the backward. Without `flops`, each tensor counts as moved once."""
    result = formula(PYTORCH, *tensors)
    grad = torch.randn_like(result)

    def call(library: Any, grad: Tensor, *tensors: Tensor) -> Any:
        if not trains:
            return formula(library, *tensors)
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        return torch.autograd.grad(formula(library, *leaves), [x for x in leaves if x.requires_grad], grad)

    return SpeedCase(
        "forward and backward " * trains + f"of {', '.join(spelled(*x.shape) for x in tensors)}",
        result.dtype,
        lambda: call(PYTORCH, *(x.double() if x.is_floating_point() else x for x in (grad, *tensors))),
        partial(call, kernels, grad, *tensors),
        {},
        {"eager": partial(call, PYTORCH, grad, *tensors)},
        flops=flops * (3 if trains else 1),
        moved_bytes=sum(x.nbytes for x in (result, *tensors)) * (1 + trains),
    )


def linear(rows: int, depth: int, columns: int, dtype: torch.dtype = bf16, **options: Any) -> SpeedCase:
    flops = 2 * rows * depth * columns * (rows > 128)  # with fewer, memory limits it
    tensors = randn(rows, depth, dtype=dtype), randn(columns, depth, dtype=dtype)
    return case(lambda lib, *x: lib.linear(*x), *tensors, flops=flops, **options)


def gelu_layer(rows: int, depth: int, columns: int, **options: Any) -> SpeedCase:
    tensors = randn(rows, depth), randn(columns, depth) * depth**-0.5, randn(columns)
    flops = 2 * rows * depth * columns
    return case(lambda lib, *x: lib.linear(*x, activation="gelu"), *tensors, flops=flops, **options)


def batched(batch: int, rows: int, depth: int, columns: int) -> SpeedCase:
    tensors = randn(batch, rows, depth), randn(batch, depth, columns)
    return case(lambda lib, a, b: lib.matmul(a, b), *tensors, flops=2 * batch * rows * depth * columns)


def attention(
    batch: int, heads: int, key_heads: int, tokens: int, width: int, is_causal: bool, **options: Any
) -> SpeedCase:
    """Tokens lie before heads, as a model's projections leave them."""

    def attend(lib: Any, *qkv: Tensor) -> Tensor:
        return lib.scaled_dot_product_attention(*qkv, is_causal=is_causal, enable_gqa=key_heads < heads)

    qkv = (randn(batch, tokens, n, width).transpose(1, 2) for n in (heads, key_heads, key_heads))
    return case(attend, *qkv, flops=4 * batch * heads * tokens**2 * width / (1 + is_causal), **options)


def norm(name: str, rows: int, width: int, **options: Any) -> SpeedCase:
    def normalize(lib: Any, x: Tensor, *vectors: Tensor) -> Tensor:
        return getattr(lib, name)(x, x.shape[1:], *vectors, eps=1e-5)

    vectors = (randn(width) for _ in range(1 + (name == "layer_norm")))
    return case(normalize, randn(rows, width), *vectors, **options)


def convolution(
    batch: int, channels: int, side: int, layout: torch.memory_format = torch.channels_last, **options: Any
) -> SpeedCase:
    x, weight = randn(batch, side, side, channels), randn(channels, 3, 3, channels)
    flops = 2 * x.numel() * channels * 9
    tensors = (tensor.permute(0, 3, 1, 2).contiguous(memory_format=layout) for tensor in (x, weight))
    return case(lambda lib, *x: lib.conv2d(*x, padding=1), *tensors, flops=flops, **options)


def softmax(rows: int, width: int, **options: Any) -> SpeedCase:
    return case(lambda lib, x: lib.softmax(x, 1), randn(rows, width), **options)


def cross_entropy(rows: int, classes: int, **options: Any) -> SpeedCase:
    tensors = randn(rows, classes), indices(classes, rows)
    return case(lambda lib, *x: lib.cross_entropy(*x, reduction="none"), *tensors, **options)


def swiglu(**options: Any) -> SpeedCase:
    return case(lambda lib, *x: lib.swiglu(*x), randn(4096, 14336), randn(4096, 14336), **options)


def rope() -> SpeedCase:
    x = randn(4, 32, 4096, 128)
    tables = (randn(4096, x.shape[-1] // 2) for _ in range(2))
    return case(lambda lib, *x: lib.rope(*x), x, *tables)


def embedding(**options: Any) -> SpeedCase:
    """As many tokens as rows, so that about as much is read as the table holds."""
    return case(lambda lib, *x: lib.embedding(*x), indices(32000, 32000), randn(32000, 2048), **options)


def along_rows(formula: Formula, rows: int, width: int) -> SpeedCase:
    return case(formula, randn(rows, width, dtype=f32))


def either(ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *tensors: Tensor) -> SpeedCase:
    return case(lambda lib, *x: (theirs if lib is PYTORCH else ours)(*x), *tensors)


def segment_sums() -> SpeedCase:
    tensors = own.segments(_cut(65536), _cut(128), 40, DEVICE)
    return either(own.segment_sums, partial(own.bags, torch.arange(len(tensors[0]), device=DEVICE)), *tensors)


def histogram(bins: int, count: int = 1 << 24) -> SpeedCase:
    """By `index_add_`, since `bincount` waits for the GPU to find the greatest id."""
    return either(
        lambda ids, weights: own.histogram(ids, _cut(bins), weights),
        lambda ids, weights: weights.new_zeros(_cut(bins)).index_add_(0, ids, weights),
        indices(bins, count),
        randn(count, dtype=f32).sign(),  # whose sums are exact in any order
    )


def stencil(edge: str) -> SpeedCase:
    ours, theirs = (partial(side, edge=edge) for side in (own.five_points, own.five_points_of_padded))
    return either(ours, theirs, randn(8192, 8192, dtype=f32))


def depthwise(layout: torch.memory_format) -> SpeedCase:
    x = randn(64, 96, 56, 56).contiguous(memory_format=layout)
    weight = randn(96, 1, 7, 7)
    return case(lambda lib, *x: lib.conv2d(*x, padding=3, groups=_cut(96)), x, weight)


CASES: dict[str, Callable[[], SpeedCase]] = {
    **{f"linear-{rows}": partial(linear, rows, 4096, 14336) for rows in (1, 16, 64, 256, 1024, 8192)},
    **{f"linear-down-{rows}": partial(linear, rows, 14336, 4096) for rows in (1, 64, 256)},
    **{f"linear-cube-{side}": partial(linear, side, side, side) for side in (512, 1024, 2048)},
    "linear-f32": partial(linear, 2048, 2048, 2048, f32),
    "linear-trained": partial(linear, 4096, 2048, 5632, trains=True),
    "linear-gelu": partial(gelu_layer, 8192, 768, 3072),
    "linear-gelu-trained": partial(gelu_layer, 8192, 768, 3072, trains=True),
    "batched": partial(batched, 96, 512, 64, 512),
    "bert": partial(attention, 16, 12, 12, 512, 64, False),
    "bert-trained": partial(attention, 16, 12, 12, 512, 64, False, trains=True),
    "vit": partial(attention, 64, 12, 12, 197, 64, False),
    "gpt2-trained": partial(attention, 8, 12, 12, 1024, 64, True, trains=True),
    "llama": partial(attention, 1, 32, 8, 2048, 128, True),
    "llama-trained": partial(attention, 1, 32, 8, 2048, 128, True, trains=True),
    "gemma": partial(attention, 2, 16, 8, 2048, 256, True),
    "layer_norm-768": partial(norm, "layer_norm", 32768, 768),
    "layer_norm-trained": partial(norm, "layer_norm", 32768, 768, trains=True),
    "rms_norm-trained": partial(norm, "rms_norm", 8192, 4096, trains=True),
    "softmax-short": partial(softmax, 1 << 19, 128),
    "softmax-long": partial(softmax, 32, 128256),
    "softmax-trained": partial(softmax, 16384, 2048, trains=True),
    "cross_entropy": partial(cross_entropy, 2048, 50257),
    "cross_entropy-trained": partial(cross_entropy, 2048, 32000, trains=True),
    "swiglu": swiglu,
    "swiglu-trained": partial(swiglu, trains=True),
    "rope": rope,
    "embedding": embedding,
    "embedding-trained": partial(embedding, trains=True),
    "conv2d-64": partial(convolution, 64, 64, 56),
    "conv2d-256": partial(convolution, 64, 256, 14),
    "conv2d-batch-8": partial(convolution, 8, 128, 28),
    "conv2d-nchw": partial(convolution, 64, 128, 28, torch.contiguous_format),
    "conv2d-trained": partial(convolution, 64, 128, 28, trains=True),
    "depthwise": partial(depthwise, torch.channels_last),
    "depthwise-nchw": partial(depthwise, torch.contiguous_format),
    "segment-sums": segment_sums,
    **{f"histogram-{bins}": partial(histogram, bins) for bins in (256, 65536)},
    **{f"stencil-{edge}": partial(stencil, edge) for edge in own.PADDINGS},
    "cumsum-long": partial(along_rows, lambda lib, x: lib.cumsum(x, 1), 1, 1 << 24),
    "cumsum": partial(along_rows, lambda lib, x: lib.cumsum(x, 1), 4096, 4096),
    "topk": partial(along_rows, lambda lib, x: lib.topk(x, _cut(50))[0], 32, 128256),
    "topk-long": partial(along_rows, lambda lib, x: lib.topk(x, _cut(50))[0], 1, 1 << 22),
    "topk-router": partial(along_rows, lambda lib, x: lib.topk(x, 8)[0], 16384, 256),
    "sort": partial(along_rows, lambda lib, x: lib.sort(x)[0], 4096, 1024),
    "sort-vocabulary": partial(along_rows, lambda lib, x: lib.sort(x)[0], 16, 128256),
    "sort-long": partial(along_rows, lambda lib, x: lib.sort(x)[0], 1, 1 << 22),
}
