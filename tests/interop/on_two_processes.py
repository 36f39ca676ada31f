"""Run by test_sharding.py under torchrun. Any placement must give the result of one process."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory

M, N = wave.symbols("M N")
interpreted = wave.kernel(target="interpret")


@interpreted
def numbered(x: Memory[M, N], y: Memory[N], gain: float):
    return wave.read(x) * gain + wave.read(y) * wave.index(M), wave.read(y) / M


@interpreted
def centred(x: Memory[M, N], y: Memory[N], gain: float):
    return wave.read(x) * gain - wave.max(wave.read(x) + wave.read(y), dim=N), wave.read(y)


@interpreted
def tallied(x: Memory[M, N], y: Memory[N], gain: float):
    wave.atomic_add(wave.read(x) * gain, y)
    wave.write(wave.read(x) + 1, x)


def placed(tensor, placement):
    if placement == Partial():
        return DTensor.from_local(tensor / 2, mesh, [placement])
    return distribute_tensor(tensor.clone(), mesh, [placement])


def check_every_placement():
    rows, columns = [Replicate(), Shard(0), Shard(1), Partial()], [Replicate(), Shard(0)]
    for kernel, shape, *placements in itertools.product(
        [numbered, centred, tallied], [(5, 3), (1, 4)], rows, columns
    ):
        whole, gain = [torch.randn(shape), torch.randn(shape[1])], torch.rand(()).item()
        parts = [placed(*pair) for pair in zip(whole, placements)]
        if kernel is tallied and Partial() in placements:
            with pytest.raises(wave.WaveError, match="`x` is written, but is a partial sum"):
                kernel(*parts, gain)
            continue
        got, want = kernel(*parts, gain) or (), kernel(*whole, gain) or ()
        assert_close([x.full_tensor() for x in (*got, *parts)], [*want, *whole])


def check_that_parallel_work_moves_no_data():
    x, y = placed(torch.randn(6, 4), Shard(0)), placed(torch.randn(4), Replicate())
    with CommDebugMode() as traffic:
        result, _ = centred(x, y, 2.0)
    assert (traffic.get_total_counts(), result.placements) == (0, (Shard(0),))
    compiled = torch.compile(centred, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, y, 2.0)[0].full_tensor(), result.full_tensor())
    before = x.full_tensor()
    torch.compile(tallied, backend="aot_eager", fullgraph=True)(x, y, 2.0)
    assert_close(x.full_tensor(), before + 1)
    with pytest.raises(wave.WaveError, match="`x` is a DTensor, but `y` is not"):
        centred(x, torch.randn(4), 2.0)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sharding.py"))["main"](mesh)
check_every_placement()
check_that_parallel_work_moves_no_data()
dist.destroy_process_group()
