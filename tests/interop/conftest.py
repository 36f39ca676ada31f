"""Kernels of each kind that PyTorch tells apart."""

from types import SimpleNamespace

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

M, N = wave.symbols("M N")


@wave.kernel
def scaled_sums(x: Memory[..., N], gain: float = 1.0, times: int = 1, function: wave.constexpr = None):
    row = wave.read(x) if function is None else function(wave.read(x))
    return wave.sum(row, dim=N) * gain * times


@wave.kernel
def accumulate(x: Memory[M, N], total: Memory[M, N], rate: float = 1.0):
    wave.write(wave.read(total) + wave.read(x) * rate, total)


@wave.kernel
def swap_out(x: Memory[M, N], store: Memory[M, N]):
    old = wave.read(store)
    wave.write(wave.read(x), store)
    return old, wave.max(old, dim=N)


@wave.kernel
def swish(x: Memory[M, N], beta: float = 1.0):
    return wave.read(x) * wave.sigmoid(wave.read(x) * beta)


@swish.register_backward
@wave.kernel
def swish_backward(grad: Memory[M, N], x: Memory[M, N], beta: float):
    share = wave.sigmoid(wave.read(x) * beta)
    return wave.read(grad) * share * (1 + wave.read(x) * beta * (1 - share))


@pytest.fixture
def ops():
    return SimpleNamespace(scaled_sums=scaled_sums, accumulate=accumulate, swap_out=swap_out, swish=swish)


@pytest.fixture
def compiled():
    """`torch.compile` with no graph breaks. What it gives has the `graphs` made so far."""

    def compile(function, backend="aot_eager", **options):
        graphs = []

        def counting(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        result = torch.compile(function, backend=counting, fullgraph=True, **options)
        result.graphs = graphs
        return result

    yield compile
    torch.compiler.reset()
