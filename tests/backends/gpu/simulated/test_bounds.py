"""A row with no position in a tile keeps its iter_args."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read

M, N, K = wave.symbols("M N K")


@pytest.mark.parametrize("step", [lambda acc, product: acc + product, lambda acc, product: product + acc])
def test_a_product_from_outside_the_loop_is_not_added_to_an_empty_row(step):
    @wave.kernel
    def kernel(a: Memory[M, K], b: Memory[K, N], lengths: Memory[M]):
        product = wave.mma(read(a), read(b), dim=K)

        @wave.reduction(K, init_args=[Register[M, N, f32](0)], stop=read(lengths), step=16)
        def total(acc):
            return step(acc, product)

        return total

    got = kernel(torch.ones(4, 16), torch.ones(16, 2), torch.tensor([0, 3, 0, 16]))
    assert got.tolist() == [[0, 0], [16, 16], [0, 0], [16, 16]]
