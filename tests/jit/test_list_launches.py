"""However many items `foreach` gets, and of whatever sizes, they share one version and one launch."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read, write
from wave_dsl.jit.list_launch import ListLaunch


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_a_hundred_tensors_take_one_launch(target, lowerings, monkeypatch):
    @wave.kernel(target=target)
    def double(x: Memory[...]):
        write(read(x) * 2, x)

    launches, run = [], ListLaunch.run
    monkeypatch.setattr(ListLaunch, "run", lambda *args: launches.append(run(*args)))
    tensors = [torch.ones(rows, 4) for rows in (*range(1, 100), 17_000)]
    double.foreach(tensors), double.foreach(tensors[::-1])
    assert all(x.eq(4).all() for x in tensors)
    assert (len(launches), lowerings) == (2, ["double"])
