"""When a kernel's function runs again, and what graphs and debuggers see of that."""

import functools
import itertools
import math
import random
import sys
import types

import numpy as np
import pytest
import torch
from scaling import scaled_by, with_buffer

import wave_dsl as wave
from wave_dsl import Memory, kernels, read

M, N = wave.symbols("M N")
X = torch.ones(3)
GAIN = 2.0


def test_an_iterator_advances_once_in_each_call_and_old_code_is_used_again(lowerings):
    gains = itertools.cycle([2.0, 3.0])
    scale = scaled_by(lambda: next(gains))
    assert [scale(X)[0] for _ in range(5)] == [2, 3, 2, 3, 2]
    assert len(lowerings) == 2


def test_a_function_that_changes_what_it_reads():
    calls = 0

    def gain():
        nonlocal calls
        calls += 1
        return 2.0 if calls < 4 else 3.0

    scale = scaled_by(gain)
    assert [scale(X)[0] for _ in range(5)] == [2, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, lambda: random.choice([2.0, 3.0])),
        (np.random.seed, lambda: float(np.random.randint(2, 4))),
        (torch.manual_seed, lambda: float(torch.randint(2, 4, ()))),
        (torch.manual_seed, lambda: float(torch.zeros(()).random_(2, 4))),
    ],
)
def test_random_numbers_are_drawn_in_each_call(seed, draw):
    scale = scaled_by(draw)
    seed(0)
    want = [draw() for _ in range(12)]
    seed(0)
    assert [scale(X)[0] for _ in range(12)] == want and len(set(want)) == 2


def test_a_cache_that_the_function_fills_takes_one_more_trace(runs, lowerings):
    scale = scaled_by(functools.cache(lambda: 2.0))
    assert [scale(X)[0] for _ in range(4)] == [2] * 4
    assert (len(runs), len(lowerings)) == (2, 1)


def test_a_log_and_an_equal_number_cause_no_trace(runs):
    log, options = [], types.SimpleNamespace(gain=2.0, steps=0)
    scale = scaled_by(lambda: log.append("traced") or options.gain)
    for options.steps in range(3):
        options.gain = float("2")
        assert scale(X)[0] == 2
    assert log == ["traced"] and len(runs) == 1


def test_a_value_that_is_gone_is_the_functions_own_error():
    options = {"gain": 2.0}
    scale = scaled_by(lambda: options["gain"])
    scale(X)
    options.clear()
    with pytest.raises(KeyError, match="gain"):
        scale(X)


def test_a_reloaded_kernel_function():
    @wave.kernel
    def scale(x: Memory[N]):
        return read(x) * 2.0

    scale(X)
    scale.__wrapped__.__code__ = (lambda x: read(x) * 3.0).__code__
    assert scale(X)[0] == 3


def test_equal_traces_of_loops_scans_and_gathers_share_their_code(lowerings, runs):
    @wave.kernel
    def mixed(x: Memory[M, N]):
        @wave.reduction(M, init_args=[wave.Register[N, wave.f32](math.nan)])
        def peak(best):
            return wave.max(read(x, at={N: N - 1 - wave.index(N)}), best, dim=M)

        return wave.cumsum(peak * globals()["GAIN"], dim=N), *wave.topk(read(x), dim=N, into=wave.dim("K", 2))

    for _ in range(2):
        mixed.compile(torch.ones(4, 5))
    assert (len(runs), len(lowerings)) == (2, 1)


def test_the_librarys_kernels_have_no_guards_to_check():
    kernels.softmax(X, 0)
    assert {len(trace.guards) for trace in kernels.softmaxes.softmax_along._jit._traces.values()} == {0}


def test_a_debuggers_trace_function_stays_in_place():
    lines, before = [], sys.gettrace()

    def follow(frame, event, _):
        if frame.f_code.co_name == "scale":
            lines.append(event)
            return follow

    sys.settrace(follow)
    try:
        scaled_by(lambda: 2.0).compile(X)
        assert sys.gettrace() is follow
    finally:
        sys.settrace(before)
    assert lines == ["call", "line", "return"]


def test_a_compiled_graph_sees_a_change():
    layer = with_buffer()
    scale = scaled_by(lambda: float(layer.gain))
    model = torch.compile(lambda x: scale(x) + 1, backend="aot_eager", fullgraph=True)
    assert [model(X)[0] for _ in range(2)] == [3, 3]
    layer.gain.data.fill_(3)
    assert model(X)[0] == 4


def test_a_graph_refuses_a_kernel_whose_results_have_other_sizes():
    count = torch.tensor(2)

    @wave.kernel
    def repeat(x: Memory[N]):
        return read(x) + wave.index(wave.dim("COPIES", int(count)))

    model = torch.compile(lambda x: repeat(x).flatten(), backend="aot_eager", fullgraph=True)
    assert len(model(X)) == 6
    count.data.fill_(3)
    with pytest.raises(wave.WaveError, match="has changed since this graph was made"):
        model(X)


def test_only_a_kernel_that_reads_data_stays_out_of_inductors_cuda_graphs():
    def reads_data(gain):
        return scaled_by(gain)._operator.contract({"x": X}).reads_data

    assert reads_data(lambda: GAIN) and reads_data(lambda: random.random())
    assert not reads_data(lambda gain=2: gain * math.pi * torch.finfo(wave.f16).eps)

    @wave.kernel
    def scale(x: Memory[N], gains: wave.constexpr):
        return read(x) * gains[0] * max(gains)

    assert not scale._operator.contract({"x": X, "gains": (2.0, 3)}).reads_data
