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


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_items_whose_atomics_commute_share_a_total_and_a_launch(target, monkeypatch):
    @wave.kernel(target=target)
    def parity(x: Memory[...], total: Memory[()]):
        wave.atomic_xor(read(x), total)

    launches, run = [], ListLaunch.run
    monkeypatch.setattr(ListLaunch, "run", lambda *args: launches.append(run(*args)))
    total = torch.tensor(0, dtype=torch.int32)
    parity.foreach([torch.full((n,), n, dtype=torch.int32) for n in (3, 5, 7, 9)], total)
    assert (total.item(), len(launches)) == (3 ^ 5 ^ 7 ^ 9, 1)


def test_items_that_use_an_atomics_result_take_turns():
    @wave.kernel(target="cpu")
    def ticket(x: Memory[()], count: Memory[()]):
        return wave.atomic_add(read(x), count)

    assert ticket.foreach([torch.tensor(2) for _ in range(3)], torch.tensor(0)) == [0, 2, 4]
