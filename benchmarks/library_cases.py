"""`wave_dsl.kernels` at the shapes of Llama, BERT and ResNet, and at ragged ones.

They run in one process, as in a model. So all but the first case of a kind get a version for any size.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from case import Case
from torch import bfloat16, float32, int8, randn

from wave_dsl import kernels

NAMES = {float32: "f32", bfloat16: "bf16", int8: "int8"}
DOT_PRODUCTS = {bfloat16: ("avx512_bf16", "amx_bf16"), int8: ("avx512_vnni", "avx_vnni", "amx_int8")}


def has_dot_products(dtype: torch.dtype) -> bool:
    return any(map(torch.cpu.get_capabilities().get, DOT_PRODUCTS.get(dtype, ())))


def one_dnn(
    x: torch.Tensor, weight: torch.Tensor, bias: Any = None, activation: str = "none"
) -> torch.Tensor:
    """It cannot write into a given tensor, so in every product all sides allocate their result."""
    return torch.ops.mkldnn._linear_pointwise(
        x, weight, bias, activation, [], "none" * (activation == "gelu")
    )


def blas_peers(a: torch.Tensor, b: torch.Tensor) -> dict[str, Callable[[], Any]]:
    """Where a CPU has no instructions for a dtype, PyTorch is far faster by way of f32."""
    if a.dtype == float32:
        return {"oneDNN": partial(one_dnn, a, b.T), "OpenBLAS": partial(numpy.matmul, a.numpy(), b.numpy())}
    result = torch.int32 if a.dtype == int8 else a.dtype
    peers = {"eager in f32": lambda: (a.float() @ b.float()).to(result)}
    return peers | (
        {"oneDNN": partial(one_dnn, a, b.T)} if a.dtype == bfloat16 and has_dot_products(a.dtype) else {}
    )


def gemm(m: int, n: int, k: int, dtype: torch.dtype, transposed: str = "", goal: float = 1.0) -> Case:
    def matrix(rows: int, columns: int, name: str) -> torch.Tensor:
        shape = (columns, rows) if name in transposed else (rows, columns)
        # Small enough that the f32 peer's sums are exact.
        x = torch.randint(-63, 64, shape, dtype=int8) if dtype == int8 else randn(shape, dtype=dtype)
        return x.T if name in transposed else x

    a, b = matrix(m, k, "A"), matrix(k, n, "B")
    ours, eager = (
        (kernels.quantized_matmul, torch._int_mm) if dtype == int8 else (kernels.matmul, torch.matmul)
    )
    name = f"{NAMES[dtype]} {m}x{n}x{k}" + f", {transposed} transposed" * bool(transposed)
    flops = 2 * m * n * k
    return Case(
        name, goal, ours, eager, (a, b), flops, 0.85, blas_peers(a, b), lambda: a.double() @ b.double()
    )


def square_gemms() -> Iterator[Case]:
    for dtype in NAMES:
        # Without the instructions, PyTorch's own kernel takes minutes at the largest size.
        sizes = (256, 1024, 4096) if dtype == float32 or has_dot_products(dtype) else (256, 1024)
        yield from (gemm(size, size, size, dtype) for size in sizes)
    yield from (gemm(1024, 1024, 1024, float32, transposed) for transposed in "AB")


def ragged_gemms() -> Iterator[Case]:
    yield from (gemm(*sizes, float32, goal=0.9) for sizes in [(1001, 997, 1013), (197, 3071, 769)])


def skinny_gemms() -> Iterator[Case]:
    yield from (gemm(rows, 4096, 4096, float32, "B") for rows in (1, 4, 16))
    yield from map(int4_linear, (1, 16))


def int4_linear(rows: int, size: int = 4096, group: int = 128) -> Case:
    x, bits = randn(rows, size, dtype=bfloat16), torch.randint(16, (size, size), dtype=torch.int32)
    scales = torch.rand(size, size // group, dtype=bfloat16)
    packed = torch._convert_weight_to_int4pack_for_cpu(bits, 2)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], 2)
    return Case(
        f"int4 {rows}x{size}x{size}",
        1.0,
        kernels.int4_linear,
        lambda x, *_: torch._weight_int4pack_mm_for_cpu(x, packed, group, scales_and_zeros),
        (x, (bits[:, ::2] | bits[:, 1::2] << 4).to(torch.uint8), scales),
        2 * rows * size * size,
        exact=lambda: x.double() @ ((bits - 8) * scales.double().repeat_interleave(group, 1)).T,
    )


def fused_linears() -> Iterator[Case]:
    x, weight, bias = randn(512, 768), randn(3072, 768) / 28, randn(3072)
    yield Case(
        "512x3072x768",
        1.15,
        partial(kernels.linear, activation="gelu"),
        lambda *tensors: F.gelu(F.linear(*tensors)),
        (x, weight, bias),
        2 * x.numel() * len(weight),
        more_peers={"oneDNN": partial(one_dnn, x, weight, bias, "gelu")},
    )


def attention(
    name: str, goal: float, queries: tuple, keys: tuple, dtype: torch.dtype, causal: bool = False
) -> Case:
    options = {"is_causal": causal, "enable_gqa": queries[1] != keys[1]}
    q, (k, v) = randn(queries, dtype=dtype), randn(2, *keys, dtype=dtype)
    ours, eager = (partial(side.scaled_dot_product_attention, **options) for side in (kernels, F))
    flops = 4 * q.numel() * keys[2] // (1 + causal)
    widened = {"eager in f32": lambda: eager(q.float(), k.float(), v.float()).to(dtype)}
    peers = {} if dtype == float32 else widened
    return Case(f"{NAMES[dtype]} {name}", goal, ours, eager, (q, k, v), flops, 0.75, peers)


def prefills() -> Iterator[Case]:
    bert, llama = (4, 12, 512, 64), (1, 32, 1024, 64)
    for dtype in (float32, bfloat16):
        yield attention("full, 48x512x64", 2.0, bert, bert, dtype)
        yield attention("causal, 32x1024x64", 2.0, llama, llama, dtype, causal=True)
        yield attention(
            "causal GQA, 32:8x700x128", 2.0, (1, 32, 700, 128), (1, 8, 700, 128), dtype, causal=True
        )


def decodings() -> Iterator[Case]:
    for dtype in (float32, bfloat16):
        yield attention("4x32:8x2048x128", 1.3, (4, 32, 1, 128), (4, 8, 2048, 128), dtype)


def row_operations() -> Iterator[Case]:
    calls = {
        "softmax 1024x2048": (lambda side, x: side.softmax(x, -1), randn(1024, 2048)),
        "softmax 2364x197": (lambda side, x: side.softmax(x, -1), randn(2364, 197)),
        "layer_norm 2048x768": (
            lambda side, x, *rest: side.layer_norm(x, [768], *rest),
            randn(2048, 768),
            *randn(2, 768),
        ),
        "rms_norm 512x4096": (
            lambda side, x, w: side.rms_norm(x, [4096], w, 1e-6),
            randn(512, 4096),
            randn(4096),
        ),
        "cross_entropy 256x32000": (
            lambda side, *both: side.cross_entropy(*both),
            randn(256, 32000),
            torch.randint(32000, (256,)),
        ),
    }
    for name, (call, *tensors) in calls.items():
        yield Case(name, 1.3, partial(call, kernels), partial(call, F), (*tensors,))


def convolutions() -> Iterator[Case]:
    layers = [(3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (256, 64, 56, 1, 1), (256, 256, 14, 3, 1)]
    for order, format in [("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)]:
        for channels, filters, side, taps, stride in layers:
            shapes = (4, channels, side, side), (filters, channels, taps, taps)
            x, weight = (randn(shape).to(memory_format=format) for shape in shapes)
            ours, eager = (partial(each.conv2d, stride=stride, padding=taps // 2) for each in (kernels, F))
            flops = 2 * len(x) * (side // stride) ** 2 * weight.numel()
            name = f"{order} {taps}x{taps}, {channels} to {filters} at {side}"
            yield Case(name, 0.9, ours, eager, (x, weight), flops)
