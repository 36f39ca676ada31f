"""A reproducible product has the same bits whatever surrounds it."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read

M, N, K = wave.symbols("M N K")


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(read(a), read(b), dim=K, reproducible=True)


@pytest.mark.parametrize(("depth", "dtype"), [(40, torch.bfloat16), (300, torch.float32)], ids=str)
def test_under_other_shapes_strides_and_schedules(depth, dtype, assert_same, assert_near):
    a, b = torch.randn(35, depth, dtype=dtype), torch.randn(70, depth, dtype=dtype)
    whole = product(a, b)
    assert_near(whole, a.double() @ b.double().T, 1e-4)
    assert_same(product(a[:1], b), whole[:1])
    assert_same(product(a[:1], b[:1]), whole[:1, :1])
    other = product.with_options(constraints=[wave.TilingConstraint(K, 16)], dynamic=[K])
    assert_same(other(b.T.contiguous().T, a), whole.T)


@pytest.mark.cpu_suffices
def test_of_more_terms_than_are_added_plainly(assert_same, assert_near):
    a, b = torch.rand(2, 3, 20011)
    assert_near(whole := product(a, b), a.double() @ b.double().T, 1e-6)
    assert_same(product.with_options(dynamic=[K])(a[:1], b), whole[:1])


def test_of_pairs_of_rows(assert_same):
    @wave.kernel
    def paired(a: Memory[M, K], b: Memory[M, K]):
        return wave.mma(read(a), read(b), dim=K, reproducible=True)

    a, b = torch.randn(2, 70, 100)
    assert_same(paired(a[:2], b[:2]), paired(a, b)[:2])
