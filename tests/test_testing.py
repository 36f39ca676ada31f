"""`wave.testing`."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.tracing.interpreter import Interpreter
from wave_dsl.tuning import timing
from wave_dsl.tuning.sandbox import mismatch

(N,) = wave.symbols("N")


@wave.kernel
def accumulate(x: Memory[N], total: Memory[N], unused: Memory[N] = None):
    wave.write(wave.read(total) + wave.read(x), total)
    return wave.read(x) > 0


def test_check_leaves_the_arguments_alone():
    x, total = torch.randn(40, requires_grad=True), torch.ones(40)
    wave.testing.check(accumulate, x, total=total.numpy())
    assert total.eq(1).all()


@pytest.mark.parametrize("dtype,output", [(torch.float32, "`total`"), (torch.bool, "result 0")])
def test_check_names_the_output_that_differs(dtype, output, monkeypatch):
    execute = Interpreter.execute

    def slightly_wrong(session, op):
        execute(session, op)
        if op.dtype == dtype and getattr(op, "function", None):
            value = session.value_of(op)
            value[7] = value[7] * 1.001 if dtype.is_floating_point else ~value[7]

    monkeypatch.setattr(Interpreter, "execute", slightly_wrong)
    arguments = torch.ones(40), torch.ones(40)
    with pytest.raises(AssertionError, match=rf"(?s){output} of `accumulate` is not.*index \(7,\)"):
        wave.testing.check(accumulate, *arguments)
    if dtype.is_floating_point:
        wave.testing.check(accumulate, *arguments, rtol=0.01)


def test_bench_takes_turns_and_keeps_the_best(monkeypatch):
    clock, order = SimpleNamespace(now=0), []

    def taking(name, *times):
        times = itertools.cycle(times)
        return lambda: (order.append(name), setattr(clock, "now", clock.now + next(times)))

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    calls = {"a": taking("a", 90, 7, 5, 6), "b": taking("b", 2)}
    assert wave.testing.bench(calls, rounds=2, turn=6) == {"a": 5, "b": 2}
    assert "".join(order) == "aabbbaabbb"


MISTAKES = {
    "check needs a kernel": lambda x: wave.testing.check(torch.add, x, x),
    "with itself": lambda x: wave.testing.check(accumulate.with_options(target="interpret"), x, x),
    "share one address": lambda x: wave.testing.check(accumulate, x.clone(), x[:1].expand(40)),
    "a dict of functions": lambda x: wave.testing.bench({"already called": x + x}),
    "0 rounds": lambda x: wave.testing.bench({}, rounds=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises(wave.WaveError, match=message):
        MISTAKES[message](torch.ones(40))


def test_check_suspects_a_loop_that_depends_on_its_step():
    @wave.kernel
    def sum_of_peaks(x: Memory[N]):
        return wave.reduction(N, init_args=[0.0])(lambda total: total + wave.max(wave.read(x), dim=N))

    with pytest.raises(AssertionError, match="Is each body right for any step"):
        wave.testing.check(sum_of_peaks, torch.ones(200))


@pytest.mark.parametrize("fill", [-1e9, torch.finfo().min, -torch.inf])
@pytest.mark.parametrize("masked", [1, 990])
def test_a_masks_fill_does_not_widen_the_tolerance(fill, masked):
    want = torch.randn(1000).index_fill(0, torch.arange(masked), fill)
    assert not mismatch(want + 1e-6, want) and mismatch(want + 1e-2, want)


def test_zeros_are_not_near_8_bit_floats():
    want = torch.randn(100).to(wave.f8e5m2)
    assert not mismatch(want, want) and mismatch(torch.zeros_like(want), want)
