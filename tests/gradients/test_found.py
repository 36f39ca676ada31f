"""Cases that the fuzzer of gradients has found."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f64, index, read

K, M, N = wave.symbols("K M N")


def summed_over_rows(x, w, ends):
    return wave.where(index(N) < read(ends), wave.sum(wave.sin(read(x)), dim=K), 0)


def within_bounds(x, w, ends):
    return wave.reduction(N, [Register[M, f64](0)], stop=read(ends))(
        lambda total: wave.sum(read(x) * read(x), total, dim=(N, K))
    )


def scored(x, w, ends):
    return wave.where(index(N) < read(ends), wave.tanh(wave.mma(read(w), wave.exp(read(x)), dim=K)), 0)


def multiplied(x, w, ends):
    return wave.where(index(N) < read(ends), wave.mma(read(w), read(x), dim=K), 0)


def from_outside_a_loop(x, w, ends):
    outside = wave.sum(wave.sin(read(x)), dim=K)
    return wave.loop(M, [Register[N, f64](0)])(
        lambda state: wave.tanh(state) + wave.where(index(N) < read(ends), outside, 0)
    )


def reset_in_a_loop(x, w, ends):
    return wave.loop(N, [Register[K, f64](1)], reverse=True)(
        lambda state: wave.where(index(N) == 3, 1, state * wave.sin(read(x)))
    )


def through_memory(x, w, ends):
    wave.write(wave.sin(read(x)), memory := wave.zeros((N, K), f64))
    return read(memory, mask=index(N) < 3)


def taken(x, w, ends):
    return wave.where(index(N) < 3, wave.take(wave.sin(read(x)), at={N: index(N) * index(N) % 4}), 0)


def unused_iter_arg(x, w, ends):
    every, seen = read(x, at={N: 3}), read(x, at={N: 0})
    return wave.loop(2, [seen, seen])(lambda kept, lost: (kept * seen, lost * wave.sin(every)))[0]


@pytest.mark.parametrize(
    "body",
    [
        summed_over_rows,
        within_bounds,
        scored,
        multiplied,
        from_outside_a_loop,
        reset_in_a_loop,
        through_memory,
        taken,
        unused_iter_arg,
    ],
)
def test_a_nan_that_no_result_sees_stays_out(body, leaves, gradients):
    @wave.kernel
    def kernel(x: Memory[N, K], w: Memory[M, K], ends: Memory[M]):
        return body(x, w, ends)

    x, w, ends = leaves((5, 2), (3, 2), torch.tensor([2, 0, 3]))
    spoiled = x.index_fill(0, torch.tensor([3, 4]), math.nan)
    assert_close(gradients(kernel, spoiled, w, ends), gradients(kernel, x, w, ends))


def test_a_key_of_nan_reaches_only_the_queries_that_see_it(leaves, gradients):
    @wave.kernel
    def causal(q: Memory[M, K], k: Memory[N, K]):
        return wave.sum(
            wave.where(index(N) <= index(M), wave.exp(wave.mma(read(q), read(k), dim=K)), 0), dim=N
        )

    q, k = leaves((4, 2), (4, 2))
    got = gradients(causal, q, k.index_fill(0, torch.tensor([2]), math.nan))[0]
    assert_close(got[:2], gradients(causal, q, k)[0][:2])
    assert got[2:].isnan().all()


def test_the_second_derivative_of_an_ordered_gather(check, monkeypatch):
    @wave.kernel
    def picked(x: Memory[N], at: Memory[M]):
        return wave.sin(read(x, at={N: read(at)}))

    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    check(picked, (4,), torch.tensor([0, 1, 1]))


def test_a_forward_that_saves_values_may_have_an_atomic(leaves, same):
    @wave.kernel(target="cpu")
    def counted(x: Memory[M, N]):
        wave.atomic_add(read(x), totals := wave.zeros([N], f64))
        return wave.sin(wave.sum(read(x), dim=N)), totals

    same(lambda x: counted(x)[0], lambda x: x.sum(1).sin(), *leaves((3, 4)))


def test_a_gradient_of_nan_stays_within_its_window(leaves):
    @wave.kernel
    def windows(x: Memory[N], taps: Memory[K], like: Memory[M]):
        return wave.mma(read(x, at={N: index(M) + index(K)}), read(taps), dim=K)

    x, taps, like = leaves((6,), (4,), (3,))
    (got,) = torch.autograd.grad(windows(x, taps, like), x, x.new_tensor([math.nan, 1, 1]))
    assert got.isnan().tolist() == [True] * 4 + [False] * 2
