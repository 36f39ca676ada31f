"""Compiled kernels among threads, autograd and the rest of a program."""

import copy
import pickle
import threading

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.backends.cpu.launch import launcher, threads
from wave_dsl.targets.cpu import cpu_target

M, N = wave.symbols("M N")
X = torch.arange(600 * 700.0).view(600, 700) % 1000


@wave.kernel
def shift(x: Memory[M, N], by: float, out: Memory[M, N]):
    wave.write(wave.read(x) + wave.max(wave.read(x) * 0 + by, dim=N), out)


def shifts_correctly(kernel, by):
    out = torch.empty_like(X)
    kernel(X, by, out)
    return torch.equal(out, X + by)


@pytest.mark.filterwarnings("error")
def test_compiling_and_calling_print_nothing(capfd):
    assert shifts_correctly(shift.with_options(dynamic=[N]), 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_autograd_notices_that_a_saved_tensor_was_written(target):
    weight, saved = torch.ones(1, requires_grad=True), torch.ones_like(X)
    loss = (weight * saved).sum()
    shift.with_options(target=target)(X, 1, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("target", ["cpu", "interpret"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_are_written_with_autograd_off(mode, target):
    with mode():
        out = torch.zeros_like(X, requires_grad=mode is torch.no_grad)
        shift.with_options(target=target)(X, 1, out)
    assert torch.equal(out, X + 1)


def test_code_for_a_cpu_that_this_is_not_compiles_but_does_not_run():
    foreign = next(f"cpu:{name}" for name in ("neoverse-n1", "x86-64-v3") if cpu_target(name).missing)
    out = torch.zeros_like(X)
    version = shift.with_options(target=foreign).compile(X, 1, out)
    with pytest.raises(wave.WaveError, match=f"cannot run code for {foreign}: it lacks"):
        version(X, 1, out)
    assert not out.any()


def test_plain_threads_finish_before_an_interrupt_is_passed_on():
    interrupted, finished = threading.Event(), []

    def work():
        if threading.current_thread() is caller:
            interrupted.set()
            raise KeyboardInterrupt
        finished.append(interrupted.wait())

    caller = threading.current_thread()
    with pytest.raises(KeyboardInterrupt):
        threads.on_plain_threads(work, 3)
    assert finished == [True, True]


@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_only_the_argument_that_is_written_matters_to_autograd(target, monkeypatch):
    monkeypatch.setenv("WAVE_TARGET", target)
    weights = X.clone().requires_grad_()
    shift(weights, 1.0, weights.detach())
    assert torch.equal(weights, X + 1)
    with pytest.raises(wave.WaveError, match="`out` requires grad"):
        shift(weights.data, 1.0, weights)


def test_a_used_kernel_can_be_copied_and_pickled():
    tiled = shift.with_options(constraints=[wave.WorkgroupConstraint(M, 7)])
    assert shifts_correctly(shift, 1.0)
    assert copy.deepcopy([shift]) == [shift]
    assert pickle.loads(pickle.dumps(shift)) is shift
    again = pickle.loads(pickle.dumps(tiled))
    assert "workgroup tile 7" in again.compile(X, 1.0, X.clone()).stages["schedule"]


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_one_thread_takes_the_queues_of_all_that_do_not_come(workers, monkeypatch, set_threads):
    @wave.kernel
    def count(out: Memory[M, N]):
        wave.write(wave.read(out) + 1, out)

    set_threads(workers)
    monkeypatch.setattr(launcher, "team_address", lambda: 0)
    monkeypatch.setattr(launcher, "on_plain_threads", lambda work, _: work())
    count(out := X.clone())
    assert torch.equal(out, X + 1)
