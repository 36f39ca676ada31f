"""Kernels that mean the same under any schedule, written to meet the compiler's rarer paths."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

M, N, K = wave.symbols("M N K")


@wave.kernel
def column_sums(x: Memory[K, N]):
    @wave.reduction(K, init_args=[Register[N, f32](1)])
    def total(so_far):
        return wave.sum(wave.read(x), so_far, dim=K)

    return total


def test_a_loop_over_an_empty_dimension_gives_its_init_args(assert_same):
    assert_same(column_sums(torch.empty(0, 40)), torch.ones(40))


@pytest.mark.compiled
def test_a_loop_over_an_empty_dimension_loads_nothing():
    assert "LoadPiece" not in column_sums.compile(torch.empty(0, 40)).stages["expand"]
