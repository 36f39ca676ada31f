"""Each operation that a kernel spells is rounded, and is the same number wherever it is used."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f16, f32, f64, read

M, N = wave.symbols("M N")


@pytest.mark.parametrize("dtype", [f32, f64, f16, bf16], ids=str)
def test_a_product_is_rounded_before_it_is_added(dtype, assert_same):
    @wave.kernel
    def sums(a: Memory[N], b: Memory[N], c: Memory[N]):
        x, y, z = read(a), read(b), read(c)
        return x * x - z * z, x * y + z, z - y * y, -(y * z) - x

    x, y = torch.randn(2, 300, dtype=dtype)
    z = x.clone()
    assert_same(sums(x, y, z), (torch.zeros_like(x), x * y + z, z - y * y, -(y * z) - x))


@pytest.mark.parametrize("function", ["exp", "erf", "rsqrt", "log"])
def test_a_function_is_rounded_before_it_is_added(function):
    @wave.kernel
    def difference(a: Memory[N], b: Memory[N]):
        return getattr(wave, function)(read(a)) - getattr(wave, function)(read(b))

    x = torch.rand(300) + 0.1
    assert not difference(x, x.clone()).any()


def test_the_greatest_product_is_the_one_that_is_taken_from_it(assert_near):
    @wave.kernel
    def sharp(x: Memory[M, N], sharpness: float):
        scaled = sharpness * read(x)
        powers = wave.exp(scaled - wave.max(scaled, dim=N))
        return powers / wave.sum(powers, dim=N)

    x = torch.randn(5, 77)
    assert_near(sharp(x, 3.3e11), (x * 3.3e11).double().softmax(1))


def test_a_sum_takes_the_rounded_product_if_anything_else_does(assert_same):
    @wave.kernel
    def with_total(a: Memory[M, N], b: Memory[M, N]):
        products = read(a) * read(b)
        return products, wave.sum(products, dim=M)

    a, b = torch.randn(2, 1, 300).repeat(1, 2, 1)
    a[1] *= -1
    assert_same(with_total(a, b), (a * b, torch.zeros(300)))


@wave.kernel
def multiply_add(a: Memory[M, N], b: Memory[N], c: Memory[M, N]):
    return wave.fma(read(a), read(b), read(c))


@pytest.mark.not_on("vulkan")  # a driver may split it
@pytest.mark.parametrize("dtype", [f32, f16], ids=str)
def test_fma_rounds_once(dtype, assert_same):
    a, b = 1 + torch.rand(3, 50, dtype=dtype), 1 + torch.rand(50, dtype=dtype)
    error = (a.double() * b.double() - (a * b).double()).to(dtype)
    assert error.any()
    assert_same(multiply_add(a, b, -(a * b)), error)


def test_fma_promotes_and_broadcasts(assert_same):
    @wave.kernel
    def lines(a: Memory[M], b: Memory[N]):
        return wave.fma(read(a), read(b), 7), wave.fma(0.5, read(a), read(b))

    a, b = torch.arange(3, dtype=torch.int32), torch.arange(-5, 15, dtype=torch.int16)
    assert_same(lines(a, b), (a[:, None] * b + 7, 0.5 * a[:, None] + b))


@wave.kernel
def powers(x: Memory[N]):
    return wave.exp(read(x)), wave.exp2(read(x) * 1.4375)


def test_exponentials_keep_their_digits_at_large_arguments():
    x = torch.cat(
        [torch.linspace(-87, 88.5, 4001), torch.tensor([-math.inf, -1e30, 1e30, math.inf, math.nan])]
    )
    for got, want in zip(powers(x), (x.double().exp(), (x * 1.4375).double().exp2())):
        torch.testing.assert_close(got, want.float(), rtol=3 * 2.0**-23, atol=0, equal_nan=True)


def test_a_products_sums_are_divided_by_their_rows_as_any_numbers_are(assert_same):
    """A GPU does that without its division. Here the sums are whole numbers, zeros and infinities."""
    (K,) = wave.symbols("K")

    @wave.kernel
    def averaged(a: Memory[M, K], b: Memory[N, K], totals: Memory[M], signs: Memory[N]):
        return wave.mma(read(a), read(b), dim=K) * read(signs) / read(totals)

    odd = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 1e-30, -1e-36, 1e30, -3, 49])
    totals, signs = torch.cat([odd, torch.randn(54)]), torch.tensor([1, -1, 0, math.inf]).repeat(8)
    a, b = torch.randint(-4, 5, (64, 16)).half(), torch.randint(-4, 5, (32, 16)).half()
    got, want = averaged(a, b, totals, signs), a.float() @ b.float().T * signs / totals[:, None]
    assert_same(got, want)
