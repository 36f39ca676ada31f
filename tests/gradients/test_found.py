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


def mean_of_rows(x, w):
    return wave.sum(x * w, dim=(M, N)) / M


def mean_of_products(x, w):
    return wave.sum(wave.sin(wave.mma(x, w, dim=N)), dim=M) / M


def peak_of_products(x, w):
    return wave.max(x * w, Register[K, f64](0), dim=(M, N))


def shares_of_columns(x, w):
    return wave.sum(x / wave.sum(x, dim=M) * w, dim=M)


def over_zero(x, w):
    return wave.sum(x / (w - w), dim=M) + wave.sum(x * w, dim=M) / 0


@pytest.mark.parametrize("dynamic", [(), (M,)])
@pytest.mark.parametrize(
    "formula", [mean_of_rows, mean_of_products, peak_of_products, shares_of_columns, over_zero]
)
def test_an_empty_batch_gives_weights_no_gradient(formula, dynamic, leaves, gradients):
    @wave.kernel(dynamic=dynamic)
    def kernel(x: Memory[M, N], w: Memory[N]):
        wave.dim("K", 2)
        return formula(read(x), read(w))

    assert gradients(kernel, *leaves((0, 3), (3,)))[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("count", [0, 0.0, torch.zeros((), dtype=torch.int64), None], ids=repr)
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, w: wave.sum(read(x) * read(w), dim=N),
        lambda x, w: wave.mma(read(x), read(w), dim=N),
        lambda x, w: wave.sum(read(x) / wave.sum(read(w), dim=N), dim=N),
        lambda x, w: wave.mma(
            read(w, at={N: index(M) + index(K)}), wave.sum(read(x), dim=(M, N)) + index(K), dim=K
        ),
    ],
    ids=["sum", "product", "divisor", "window"],
)
def test_the_mean_of_a_batch_that_is_masked_whole_has_no_gradient(loss, count, leaves, gradients):
    def total(x, w, is_kept):
        wave.dim("K", 2)
        return wave.sum(wave.where(read(is_kept), loss(x, w), 0), dim=M)

    def counting(x: Memory[M, N], w: Memory[N], is_kept: Memory[M], count: wave.constexpr):
        return total(x, w, is_kept) / wave.sum(wave.cast(read(is_kept), f64), dim=M)

    def given_a_number(x: Memory[M, N], w: Memory[N], is_kept: Memory[M], count: type(count)):
        return total(x, w, is_kept) / count

    def given_a_tensor(x: Memory[M, N], w: Memory[N], is_kept: Memory[M], count: Memory[()]):
        return total(x, w, is_kept) / read(count)

    mean = counting if count is None else given_a_tensor if torch.is_tensor(count) else given_a_number
    got = gradients(wave.kernel(mean), *leaves((4, 3), (3,)), torch.zeros(4, dtype=torch.bool), count)
    assert not any(x.any() for x in got)


def test_a_learned_scale_reaches_only_the_positions_in_its_windows(leaves, gradients, same):
    @wave.kernel
    def windows(x: Memory[N], taps: Memory[K], like: Memory[M], scale: Memory[()]):
        return wave.mma(read(x, at={N: index(M) + index(K)}), read(taps), dim=K) * read(scale)

    x, taps, like, scale = leaves((8,), (4,), (3,), ())
    same(windows, lambda x, taps, like, scale: x.unfold(0, 4, 1)[:3] @ taps * scale, x, taps, like, scale)
    assert gradients(windows, x, taps, like, scale * math.inf)[0][6:].tolist() == [0, 0]


@pytest.mark.parametrize("step", [1, 2])
def test_a_split_or_merge_may_make_the_dimension_of_its_loop(step, check):
    @wave.kernel
    def splits(x: Memory[N], like: Memory[M, K]):
        return wave.reduction(M, [Register[K, f64](1)], step=step)(
            lambda state: wave.sin(state * wave.sum(wave.split(read(x) * read(x), N, (M, K)), dim=M))
        )

    @wave.kernel
    def merges(like: Memory[N], x: Memory[M, K]):
        return wave.reduction(N, [Register[f64](1)], step=step)(
            lambda state: wave.sin(state * wave.sum(wave.merge(read(x) * state, (M, K), N), dim=N))
        )

    check(splits, (10,), (5, 2))
    check(merges, (9,), (3, 3))


def test_the_second_derivative_of_an_empty_row_s_peak_is_zero(leaves):
    @wave.kernel
    def peaks(x: Memory[M, N]):
        return wave.max(read(x), dim=N)

    x, push = leaves((2, 0), (2,))
    (first,) = torch.autograd.grad(peaks(x), x, push, create_graph=True)
    assert torch.autograd.grad(first.sum(), push)[0].tolist() == [0, 0]


def test_a_learned_scale_of_an_online_softmax_has_a_second_derivative(check):
    """The first peak, -inf, reaches the backward's own backward through a checkpoint."""

    @wave.kernel
    def logsumexp(x: Memory[M, N], scale: Memory[()]):
        @wave.reduction(N, [Register[M, f64](-math.inf), Register[M, f64](0)], step=2)
        def row(peak, total):
            higher = wave.max(read(x), peak, dim=N)
            weights = wave.exp((read(x) - higher) * read(scale))
            return higher, wave.sum(weights, total * wave.exp((peak - higher) * read(scale)), dim=N)

        return row[0] * read(scale) + wave.log(row[1])

    check(logsumexp, (2, 5), torch.tensor(0.7, dtype=torch.float64, requires_grad=True))
