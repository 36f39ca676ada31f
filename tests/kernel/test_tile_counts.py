"""A loop without `step=` may not depend on how many tiles it has."""

import contextlib
import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i64, index, maximum, read, where

M, N = wave.symbols("M N")


def total(x):
    return wave.sum(read(x), dim=N)


def length():
    return wave.sum(Register[N, f32](1), dim=N)


def in_an_inner_loop(x, out, a, b):
    return wave.reduction(wave.dim("I", 3), [a], step=1)(lambda value: value + 1)[0], b


def through_memory(x, out, a, b):
    wave.write(read(out) * 2, out)
    return a + total(x), b


def by_atomics(x, out, a, b):
    wave.atomic_add(total(x) + 1, out)
    return a, b


COUNTING = {
    "halving": lambda x, out, a, b: (a / 2, b),
    "counter beside a sum": lambda x, out, a, b: (a + total(x), b + 1),
    "swap": lambda x, out, a, b: (b, a),
    "decay": lambda x, out, a, b: (a * 0.999 + total(x), b),
    "bias": lambda x, out, a, b: (a + total(x) + read(out), b),
    "bias in a masked sum": lambda x, out, a, b: (wave.sum(where(index(N) > 2, read(x), 0), a, dim=N) + 1, b),
    "mean taken too early": lambda x, out, a, b: ((a + total(x)) / N, b),
    "rising maximum": lambda x, out, a, b: (wave.max(read(x), a + 1, dim=N), b),
    "conditional count": lambda x, out, a, b: (where(a < 0, a + 1, a), b),
    "pointer": lambda x, out, a, b: (read(out, at={M: a.to(i64)}), b),
    "halving of the huge": lambda x, out, a, b: (where(a > 1e9, a / 2, a), b),
    "tiny increment": lambda x, out, a, b: (maximum(a, 1) + 1e-20, b),
    "states": lambda x, out, a, b: (where(a == 7, 8, where(a == 8, 9, a)), b),
    "smoothing": lambda x, out, a, b: ((a + wave.sum(a, dim=M) / M) / 2, b),
    "power iteration": lambda x, out, a, b: (a * read(out) / wave.max(a * read(out), dim=M), b),
    "sharpening in memory": lambda x, out, a, b: (
        wave.write(read(out) ** 2 / wave.max(read(out), dim=M), out) or (a, b)
    ),
    "inner loop": in_an_inner_loop,
    "memory": through_memory,
    "atomic": by_atomics,
}


def looping(body, constraints=(), step=None):
    @wave.kernel(constraints)
    def kernel(x: Memory[M, N], out: Memory[M]):
        start = [Register[M, f32](0)] * 2
        return wave.reduction(N, start, step=step)(lambda a, b: body(x, out, a, b))

    return kernel


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("name", COUNTING)
def test_a_body_that_counts_tiles_is_refused(name):
    out = torch.ones(3)
    with pytest.raises(wave.WaveError, match=r"(?s)once for each tile of N.*step=1"):
        looping(COUNTING[name])(torch.ones(3, 5), out)
    assert out.eq(1).all()


def test_with_a_step_it_runs_once_for_each_tile():
    _, count = looping(COUNTING["counter beside a sum"], step=2)(torch.ones(3, 5), torch.ones(3))
    assert count.tolist() == [3, 3, 3]


@pytest.mark.cpu_suffices
def test_a_first_call_with_no_tiles_lets_no_later_one_through():
    @wave.kernel
    def halve(x: Memory[M], times: int):
        return wave.reduction(wave.dim("I", times), [read(x)])(lambda value: value / 2)

    with contextlib.suppress(wave.WaveError):  # the interpreter never sees the body
        halve(torch.ones(3), 0)
    with pytest.raises(wave.WaveError, match="once for each tile of I"):
        halve(torch.ones(3), 10)


@pytest.mark.cpu_suffices
def test_a_loop_over_one_position_needs_no_step():
    @wave.kernel
    def halve_if(x: Memory[M], wanted: int):
        return wave.reduction(wave.dim("ONCE", 1), [read(x)], stop=wanted)(lambda value: value / 2)

    assert [halve_if(torch.ones(1), wanted).item() for wanted in (0, 1)] == [1, 0.5]


def online_softmax(x, out, peak, weight):
    top = wave.max(read(x), peak, dim=N)
    return top, wave.sum(wave.exp(read(x) - top), weight * wave.exp(peak - top), dim=N)


def running_mean(x, out, mean, count):
    return (mean * count + total(x)) / maximum(count + length(), 1), count + length()


def welford(x, out, mean, count):
    return mean + (total(x) / length() - mean) * length() / (count + length()), count + length()


def path_length(x, out, last, so_far):
    """It picks the tile's first and last elements by their positions."""
    first, final = (
        wave.sum(where(index(N) == end(index(N), dim=N), read(x), 0), dim=N) for end in (wave.min, wave.max)
    )
    steps = wave.sqrt(1 + (read(x) - read(x, at={N: index(N) - 1})) ** 2)
    inside = wave.sum(where(index(N) > wave.min(index(N), dim=N), steps, 0), dim=N)
    return final, so_far + wave.sqrt(1 + (first - last) ** 2) + inside


def element_by_element(x, out, a, b):
    ends = {"start": wave.min(index(N), dim=N), "stop": wave.max(index(N), dim=N) + 1}
    return wave.reduction(wave.dim("I", N), [a], **ends, step=1)(lambda value: value + 2)[0], b


def divided_at_the_end(x, out, a, seen):
    return where(seen + length() >= N, (a + total(x)) / N, a + total(x)), seen + length()


def rescaled(x, out, a, b):
    return (a * read(out) + total(x)) * (1 / read(out)), wave.sqrt(b * b + wave.sum(read(x) ** 2, dim=N))


ANY_STEP = [
    online_softmax,
    running_mean,
    welford,
    path_length,
    element_by_element,
    divided_at_the_end,
    rescaled,
    pytest.param(lambda x, out, a, b: (maximum(a, read(out)), a * 0 + math.pi), id="settles"),
    pytest.param(lambda x, out, a, b: (where(read(out) > 1, a * 1, 3), maximum(b + 0, 2)), id="kept"),
    pytest.param(lambda x, out, a, b: (a * 0.9 ** length() + 0, (b + length()) % 7), id="by_length"),
    pytest.param(lambda x, out, a, b: wave.write(read(out) + total(x), out) or (a, b), id="in_memory"),
]


@pytest.mark.cpu_suffices
@pytest.mark.parametrize("body", ANY_STEP)
def test_a_body_that_is_right_for_any_step_is_accepted(body):
    x, outs = torch.randn(3, 21), torch.full((2, 3), 2.0)
    whole = looping(body, step=21).with_options(target="interpret")(x, outs[0])
    assert_close(looping(body, [wave.TilingConstraint(N, 4)])(x, outs[1]), whole)
    assert_close(outs[1], outs[0])
