"""The kernels as the examples write them, with no constraints."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from case import Case
from library_cases import blas_peers

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from attention import attention
from gemm import gemm
from softmax import online_softmax, whole_row_softmax


def softmax_into(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, 1, out=out)


def example_cases() -> Iterator[Case]:
    """Each has a kernel of its own, which has compiled nothing yet."""
    for size in (1024, 2048):
        for order in ("[K, N]", "[N, K]"):
            a, b = torch.randn(2, size, size)
            b = b.T if order == "[N, K]" else b
            name, peers = f"GEMM {size}^3, B as {order}", blas_peers(a, b)
            yield Case(name, 0.85, gemm.with_options(), torch.matmul, (a, b), 2 * size**3, more_peers=peers)
    sdpa, qkv = torch.nn.functional.scaled_dot_product_attention, (*torch.randn(3, 1, 8, 1024, 64),)
    yield Case("attention 8x1024x64", 1.5, attention.with_options(), sdpa, qkv, 4 * 8 * 1024 * 1024 * 64, 0.7)
    for name, kernel in [("online", online_softmax), ("whole-row", whole_row_softmax)]:
        # Both sides write into one tensor: faulting in a fresh one would take longer than the work.
        tensors = 4 * torch.randn(4096, 4096), torch.empty(4096, 4096)
        yield Case(f"softmax 4096x4096, {name}", 1.0, kernel.with_options(), softmax_into, tensors)
