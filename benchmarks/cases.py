"""What is measured: each kernel as the examples write it, with no constraints, beside its peers."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from attention import attention
from gemm import gemm
from softmax import online_softmax, whole_row_softmax

M, N, K = wave.symbols("M N K")


@dataclass
class Case:
    name: str
    kernel: wave.Kernel
    arguments: tuple[torch.Tensor, ...]
    peers: dict[str, Callable[[], Any]]
    expected: Callable[[], torch.Tensor]
    """In float64."""
    tolerance: dict[str, float]
    goal: float
    flops: int = 0
    share_of_peak_goal: float | None = None

    def ours(self) -> torch.Tensor:
        returned = self.kernel(*self.arguments)
        return self.arguments[-1] if returned is None else returned


@wave.kernel
def linear(a: Memory[M, K], b: Memory[N, K]):
    @wave.reduction(K, init_args=[Register[M, N, f32](0)])
    def product(acc):
        return wave.mma(wave.read(a), wave.read(b), acc)

    return product


def gemm_case(size: int, transposed: bool) -> Case:
    """oneDNN cannot write into a given tensor, so every side allocates its result."""
    a, stored = torch.randn(2, size, size)
    b = stored.T if transposed else stored
    peers = {
        "torch.matmul": partial(torch.matmul, a, b),
        "oneDNN": partial(torch.ops.mkldnn._linear_pointwise, a, b.T, None, "none", [], ""),
        "OpenBLAS": partial(numpy.matmul, a.numpy(), b.numpy()),
    }
    return Case(
        f"GEMM {size}^3, B as {'[N, K]' if transposed else '[K, N]'}",
        (linear if transposed else gemm).with_options(),
        (a, stored),
        peers,
        lambda: a.double() @ b.double(),
        {"rtol": 1e-4, "atol": 1e-3},
        goal=0.85,
        flops=2 * size**3,
    )


def attention_case() -> Case:
    q, k, v = torch.randn(3, 1, 8, 1024, 64)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return Case(
        "attention 8x1024x64",
        attention.with_options(),
        (q, k, v),
        {"SDPA": partial(sdpa, q, k, v)},
        lambda: sdpa(q.double(), k.double(), v.double()),
        {"rtol": 2e-5, "atol": 2e-5},
        goal=1.5,
        flops=4 * 8 * 1024 * 1024 * 64,
        share_of_peak_goal=0.7,
    )


def softmax_case(name: str, kernel: wave.Kernel) -> Case:
    """Both sides write into one tensor: faulting in a fresh one would take longer than the work."""
    x, out = 4 * torch.randn(4096, 4096), torch.empty(4096, 4096)
    return Case(
        f"softmax 4096x4096, {name}",
        kernel.with_options(),
        (x, out),
        {"torch.softmax": partial(torch.softmax, x, 1, out=out)},
        lambda: x.double().softmax(1),
        {"rtol": 1e-5, "atol": 1e-9},
        goal=1.0,
    )


def cases() -> Iterator[Case]:
    """Each has a kernel of its own, which has compiled nothing yet."""
    for size in (1024, 2048):
        for transposed in (False, True):
            yield gemm_case(size, transposed)
    yield attention_case()
    yield softmax_case("online", online_softmax)
    yield softmax_case("whole-row", whole_row_softmax)
