"""Kernels in a module whose annotations are postponed."""

from __future__ import annotations

import torch

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")


def test_annotations_may_name_globals_and_locals():
    (rows,), dtype = wave.symbols("ROWS"), wave.f64

    @wave.kernel
    def bare(x: Memory[rows, N, dtype], gain: float, n: int, flip: wave.constexpr):
        return wave.read(x) * (-gain if flip else gain) + n

    @wave.kernel([], target="interpret")
    def with_options(x: Memory[rows, N], gain: dtype):
        return gain

    x = torch.ones(1, 2, dtype=dtype)
    assert bare.with_options(target="interpret")(x, 0.5, 3, True).tolist() == [[2.5, 2.5]]
    assert with_options(x, 0.5).dtype == dtype
