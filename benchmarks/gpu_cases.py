"""The examples' kernels on a GPU, at sizes that fill one, beside Triton."""

from collections.abc import Iterator
from functools import partial

import torch
import triton_kernels
from case import Case
from example_cases import attention, gemm, online_softmax, softmax_into, whole_row_softmax

randn = partial(torch.randn, device="cuda")


def softmaxes() -> Iterator[Case]:
    for name, kernel, rows, width in [
        ("whole-row", whole_row_softmax, 16, 16),
        ("online", online_softmax, 32768, 4096),
        ("whole-row", whole_row_softmax, 32768, 4096),
    ]:
        tensors = (*randn(2, rows, width),)
        peers = {"Triton": partial(triton_kernels.softmax, *tensors)}
        yield Case(
            f"f32 {rows}x{width}, {name}", 1.0, kernel.with_options(), softmax_into, tensors, more_peers=peers
        )


def gemms() -> Iterator[Case]:
    for dtype in (torch.float16, torch.float32):
        tensors = (*randn(2, 8192, 8192, dtype=dtype),)
        name, peers = f"f{8 * dtype.itemsize} 8192^3", {"Triton": partial(triton_kernels.matmul, *tensors)}
        yield Case(name, 1.0, gemm.with_options(), torch.matmul, tensors, more_peers=peers)


def attentions() -> Iterator[Case]:
    tensors = (*randn(3, 4, 16, 4096, 64, dtype=torch.float16),)
    for name, is_causal in [("full", False), ("causal", True)]:
        sides = attention.with_options(), torch.nn.functional.scaled_dot_product_attention
        ours, eager = (partial(side, is_causal=is_causal) for side in sides)
        peers = {"Triton": partial(triton_kernels.attention, *tensors, is_causal)}
        yield Case(f"f16 {name}, 64x4096x64", 1.0, ours, eager, tensors, more_peers=peers)


GROUPS = {"softmax": softmaxes, "GEMM": gemms, "attention": attentions}
