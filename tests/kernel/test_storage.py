"""Tensors whose memory is not all there."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

M, N = wave.symbols("M N")


@wave.kernel
def copy(x: Memory[M, N], out: Memory[M, N]):
    wave.write(wave.read(x), out)


@pytest.mark.not_on("cuda", "rocm")  # the tensors would be copied to the GPU first
@pytest.mark.parametrize("shrunken", ["x", "out"])
def test_a_view_of_shrunken_storage_is_refused_in_a_first_call_and_in_a_later_one(shrunken):
    tensors = {"x": torch.ones(9, 40)[1:, ::2], "out": torch.zeros(9, 40)[1:, ::2]}
    storage, needed = tensors[shrunken].untyped_storage(), (9 * 40 - 1) * 4
    kernel = copy.with_options()
    for _ in range(2):
        storage.resize_(needed - 1)
        with pytest.raises(wave.WaveError, match=f"`{shrunken}` needs 1,436 bytes of its storage"):
            kernel(**tensors)
        storage.resize_(needed)
        tensors["x"].fill_(3)
        kernel(**tensors)
        assert tensors["out"].eq(3).all()


@pytest.mark.compiled
@pytest.mark.not_on("cuda", "rocm")
@pytest.mark.parametrize("count", [1 << 50, 1 << 61])
def test_results_that_no_address_space_holds_are_refused(count):
    @wave.kernel
    def best(x: Memory[N], k: int):
        return wave.topk(wave.read(x), dim=N, into=wave.dim("K", k))

    with pytest.raises(wave.WaveError, match="which no machine has"):
        best(torch.ones(1).expand(1 << 61), count)


@pytest.mark.compiled
@pytest.mark.not_on("cuda", "rocm")
def test_so_is_scratch():
    @wave.kernel
    def mean_of_best(x: Memory[N], k: int):
        values, _ = wave.topk(wave.read(x), dim=N, into=wave.dim("K", k))
        return wave.sum(values, dim=values.dims) / k

    with pytest.raises(wave.WaveError, match="scratch would take"):
        mean_of_best(torch.ones(1).expand(1 << 61), 1 << 60)
