"""Kernels that memory limits move each byte once, 16 at a time."""

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory

M, N = wave.symbols("M N")


def assert_moved_once(counts, x):
    traffic = counts.loads + counts.stores
    assert ([*traffic.widths], traffic.efficiency, traffic.bytes) == ([128], 1, 2 * x.nbytes)


@pytest.mark.parametrize("name", ["whole_row_softmax", "online_softmax"])
@pytest.mark.parametrize("width,dynamic", [(512, False), (32768, False), (8192, True)])
def test_softmax(name, width, dynamic, example):
    x, out = torch.randn(2, 20, width)
    counts = getattr(example("softmax"), name).with_options(dynamic=[M, N] * dynamic).simulate(x, out)
    assert_close(out, x.softmax(1))
    assert_moved_once(counts, x)


def test_a_compiled_version_takes_rows_past_its_ceiling(example):
    version = example("softmax").whole_row_softmax.with_options(dynamic=[N]).compile(*torch.empty(2, 3, 200))
    for width in (200, 257, 40000):
        x, out = torch.randn(2, 3, width)
        version(x, out)
        assert_close(out, x.softmax(1))


@pytest.mark.parametrize("dtype", [wave.f16, wave.f32], ids=str)
def test_transpose(dtype):
    @wave.kernel
    def transpose(x: Memory[M, N]):
        return wave.permute(wave.read(x), (N, M))

    x = torch.randn(128, 192).to(dtype)
    counts = transpose.simulate(x)
    assert torch.equal(counts.result, x.T)
    assert_moved_once(counts, x)
