"""A subnormal is a number like any other, except where a Vulkan driver flushes it."""

import math
import operator

import numpy as np
import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f16, f32, f64, read
from wave_dsl.targets.cpu import cpu_target

M, N, K = wave.symbols("M N K")

pytestmark = pytest.mark.not_on("vulkan")

# This machine, and one of each older kind that it can stand in for.
MODELS = [None, *(f"cpu:{name}" for name in ("x86-64-v2", "x86-64-v3") if not cpu_target(name).missing)]


def least(dtype):
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def subnormals(dtype, count=203):
    """From the least one to a little past the least normal number."""
    steps = torch.linspace(0, 1 - math.log2(torch.finfo(dtype).eps), count, dtype=f64).exp2().round()
    return (steps * least(dtype)).to(dtype)


@pytest.mark.parametrize("dtype", [f16, bf16, f32, f64], ids=str)
def test_arithmetic_and_comparisons(dtype, assert_same):
    exact = [operator.add, operator.sub, operator.truediv, operator.lt, operator.eq, operator.floordiv]

    @wave.kernel
    def combine(a: Memory[N], b: Memory[N]):
        x, y = read(a), read(b)
        return *(f(x, y) for f in exact), x * 0.375, wave.maximum(x, y), wave.ceil(x), x.to(wave.i1)

    a, b = subnormals(dtype), subnormals(dtype).flip(0)
    a[::3] *= -1
    wanted = [f(a.to(torch.promote_types(dtype, f32)), b) for f in exact]
    wanted = [x.to(dtype) if x.is_floating_point() else x for x in wanted]
    assert_same(combine(a, b), (*wanted, a * 0.375, a.maximum(b), a.ceil(), a.bool()))


@pytest.mark.compiled
@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_remainders_are_exact(dtype, assert_same):
    @wave.kernel
    def remainders(a: Memory[M], b: Memory[N]):
        return read(a) % read(b)

    x = torch.cat([subnormals(dtype, 20), torch.tensor([0.1, 7, torch.finfo(dtype).max], dtype=dtype)])
    assert_same(remainders(x, x), torch.from_numpy(np.fmod(x[:, None].numpy(), x.numpy())))


@pytest.mark.parametrize("model", MODELS)
def test_casts(model, assert_same):
    dtypes = [f16, bf16, f32, f64]

    @wave.kernel(target=model)
    def casts(a: Memory[N], b: Memory[N], c: Memory[N], d: Memory[N]):
        return tuple(read(x).to(dtype) for x in (a, b, c, d) for dtype in dtypes)

    # In eighths of the least f16, bf16 and f32, which makes ties.
    x = torch.cat([subnormals(f32).double() / least(f32) * least(dtype) / 8 for dtype in dtypes[:3]])
    x = torch.cat([x, -x, torch.tensor([0, 65519, 65520, 1e9, math.inf, math.nan])])
    given = [x.to(dtype) for dtype in dtypes]
    assert_same(casts(*given), tuple(x.to(dtype) for x in given for dtype in dtypes))


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_functions_take_subnormals(dtype):
    names = ["log", "log2", "sqrt", "rsqrt", "tanh", "erf", "sin"]

    @wave.kernel
    def functions(x: Memory[N]):
        return *(getattr(wave, name)(read(x)) for name in names), read(x) ** 0.25

    x = subnormals(dtype)
    wanted = (*(getattr(torch, name)(x.double()).to(dtype) for name in names), x**0.25)
    torch.testing.assert_close(functions(x), wanted, rtol=4 * torch.finfo(dtype).eps, atol=least(dtype))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_exponentials_cover_the_whole_range(dtype, model):
    @wave.kernel(target=model)
    def exponentials(x: Memory[N], y: Memory[N]):
        return wave.exp(read(x)), wave.exp2(read(y)), 2.0 ** read(y)

    info = torch.finfo(dtype)
    low, high = math.log2(least(dtype)), math.log2(info.max)
    spans = [(low - 3, low + 60), (3 * low, 3 * high), (high - 1, high + 0.9)]
    special = torch.tensor([-math.inf, -info.max, 0, info.max, math.inf, math.nan], dtype=dtype)
    y = torch.cat([*(torch.linspace(*span, 2001, dtype=dtype) for span in spans), special])
    x = y * math.log(2)
    got, wanted = exponentials(x, y), (x.double().exp(), y.double().exp2(), y.double().exp2())
    wanted = tuple(result.to(dtype) for result in wanted)
    torch.testing.assert_close(got, wanted, rtol=3 * info.eps, atol=least(dtype), equal_nan=True)
    assert not got[0][y < low - 2].any()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_the_least_weights_of_a_softmax(dtype, model):
    @wave.kernel(target=model)
    def weights(x: Memory[M, N]):
        return wave.exp(read(x) - wave.max(read(x), dim=N))

    x = torch.linspace(1.2 * math.log(least(dtype)), 0, 3001, dtype=dtype).repeat(3, 1)
    x[0, :20], x[1, 9], x[2, 9] = -math.inf, math.inf, math.nan
    got, wanted = weights(x), (x - x.amax(1, keepdim=True)).double().exp().to(dtype)
    torch.testing.assert_close(
        got, wanted, rtol=3 * torch.finfo(dtype).eps, atol=least(dtype), equal_nan=True
    )
    assert not got[0, :20].any()


def test_reductions_and_constants(assert_same):
    @wave.kernel
    def folds(x: Memory[N], scale: f32):
        row = read(x)
        return wave.sum(row, dim=N), wave.argmax(row, dim=N), wave.cumsum(row, dim=N), row + 1e-41 + scale

    x = torch.randperm(100) * least(f32)
    assert_same(folds(x, 1e-42), (x.sum(), x.argmax(), x.cumsum(0), x + 1e-41 + 1e-42))


@wave.kernel
def product(a: Memory[M, K], b: Memory[K, N]):
    return wave.mma(read(a), read(b), dim=K)


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "transposed"),
    [
        (f32, 50, 80, False),
        (bf16, 50, 80, False),
        (bf16, 1, 80, True),
        (bf16, 4, 3, True),
        (bf16, 64, 70, True),
    ],
    ids=str,
)
@pytest.mark.not_on("sim", "cuda", "rocm")  # matrix instructions have their own rules
def test_products(dtype, rows, columns, transposed, assert_same):
    """Small whole numbers times powers of two, so that every sum is exact."""
    for left, right in [(-130, 120), (120, -130), (-130, 0), (0, -130), (-70, -70), (0, 0)]:
        a, b = torch.randint(-7, 8, (rows, 301)).double(), torch.randint(-7, 8, (301, columns)).double()
        # Either every term is so scaled, or a single one among ordinary terms.
        for terms in [slice(None), 5, 300] if left + right == -10 else [slice(None)]:
            x, y = a.clone(), b.T.clone(memory_format=torch.contiguous_format).T if transposed else b.clone()
            x[:, terms] *= 2.0**left
            y[terms] *= 2.0**right
            assert_same(product(x.to(dtype), y.to(dtype)), (x @ y).float())
