"""Which loops a formula gets. The interpreter runs each result beside the formula, so IREE is not needed."""

from math import inf, nan

import pytest
import torch
from found_loops import with_loops
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, exp, f16, index, mma, read, where
from wave_dsl.analysis.merges import merges
from wave_dsl.ops.elementwise import is_call
from wave_dsl.ops.indexed import Gather
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.mma import Mma

G, M, N, D, E = wave.symbols("G M N D E")
QUERIES, KEYS = 20, 200


def summed(x):
    return wave.sum(x, dim=N)


def greatest(x):
    return wave.max(x, dim=N)


def weights(s):
    return exp(s - greatest(s))


def attended(s, v):
    return mma(weights(s), v, dim=N) / summed(weights(s))


def loops_of(formula, number=0, keys=KEYS, constraints=(), hidden=None):
    """`formula` takes scores, values, each row's limit and an int. Some rows hold -inf, +inf or NaN."""

    @wave.kernel(constraints)
    def kernel(
        q: Memory[M, D], k: Memory[N, D], v: Memory[N, E], bias: Memory[M, N], limits: Memory[M], n: int
    ):
        return formula(mma(read(q), read(k), dim=D) + read(bias), read(v), read(limits), n)

    q, k, v = (torch.randint(-2, 3, (length, 8)) / 2 for length in (QUERIES, keys, keys))
    bias = torch.zeros(QUERIES, keys)
    bias[3], bias[4, :70], bias[5, 2], bias[6, -1], bias[7, 7] = -inf, -inf, nan, nan, inf
    if hidden:
        bias[hidden] = 0
    arguments = q, k, v, bias, torch.arange(QUERIES, dtype=torch.int32) * 12 - 13, number
    program, looped = with_loops(kernel, *arguments)
    want = kernel.with_options(target="interpret")(*arguments)
    assert_close(looped(*arguments), want, rtol=2e-3, atol=2e-3, equal_nan=True)
    return [op for op in program.body.walk() if isinstance(op, Reduction)]


def has_where(loop):
    return any(is_call(op, "where") for op in loop.body.ops)


def shares_in_f16(w, v):
    return mma((w / summed(w)).to(f16), v.to(f16), dim=N)


def with_a_sink(s, v):
    peak = wave.maximum(greatest(s), 1.5)
    return mma(exp(s - peak), v, dim=N) / (summed(exp(s - peak)) + exp(1.5 - peak))


def as_pytorch_s_logsumexp(s, v):
    peak = where(wave.isinf(greatest(s)), 0, greatest(s))
    return wave.log(summed(exp(s - peak))) + peak


def in_halves(s, v):
    w = weights(s.to(f16))
    return mma(w / summed(w), v.to(f16), dim=N)


def with_empty_rows_at_zero(s, v):
    w = exp(s - where(greatest(s) == -inf, 0, greatest(s)))
    return mma(where(summed(w) == 0, 0, w / summed(w)), v, dim=N)


def with_dropout(s, v):
    kept = where(wave.rand(1, (M, N)) < 0.5, weights(s) * 2, 0)
    return mma(kept.to(f16), v.to(f16), dim=N) / summed(weights(s))


ONE_LOOP = {
    "plain": attended,
    "shares": lambda s, v: shares_in_f16(weights(s), v),
    "base 2, scaled": lambda s, v: summed(wave.exp2((s - greatest(s)) * D**-0.5) * index(N)),
    "scaled apart": lambda s, v: mma(exp(s / 3 - greatest(s) / 3), v, dim=N),
    "logsumexp": lambda s, v: mma(exp(s - (greatest(s) + wave.log(summed(weights(s))))), v, dim=N),
    "dropout": with_dropout,
    "sink": with_a_sink,
    "infinite peaks": as_pytorch_s_logsumexp,
    "halves": in_halves,
    "empty rows": with_empty_rows_at_zero,
    "shares scaled up": lambda s, v: (
        mma((weights(s) / summed(weights(s)) * 2**16).to(f16), v.to(f16), dim=N) / 2**16
    ),
    "no exponential": lambda s, v: mma(wave.sigmoid(s) / summed(wave.sigmoid(s)), v, dim=N),
    "argmax": lambda s, v: wave.argmax(s, dim=N),
    "variance": lambda s, v: summed((s - summed(s) / N) ** 2),
}
TWO_LOOPS = {
    "squared weights": lambda s, v: summed(weights(s) ** 2),
    "a temperature of either sign": lambda s, v: summed(exp((s - greatest(s)) * (index(M) - 9) / 16)),
    "divided by a maximum": lambda s, v: mma(s / greatest(abs(s)), v, dim=N),
    "unbounded in f16": lambda s, v: mma((abs(s) * 1e6 / summed(abs(s) * 1e6)).to(f16), v.to(f16), dim=N),
    "shares of some weights": lambda s, v: shares_in_f16(where(index(N) <= index(M), weights(s * 8), 0), v),
    "shares of scaled weights": lambda s, v: shares_in_f16(weights(s * 8) * (index(N) <= index(M)), v),
    "through fp8": lambda s, v: mma(weights(s).to(wave.f8e5m2), v.to(wave.f8e5m2), dim=N),
    "a peak that may stay finite": lambda s, v: mma(exp(s - wave.minimum(greatest(s), 3)), v + 2, dim=N),
}


@pytest.mark.parametrize("name", ONE_LOOP)
def test_reductions_that_can_be_repaired_share_a_loop_whose_parts_merge(name):
    (loop,) = loops_of(lambda s, v, *_: ONE_LOOP[name](s, v))
    assert merges(loop)


@pytest.mark.parametrize("name", TWO_LOOPS)
def test_the_others_get_a_later_loop(name):
    assert len(loops_of(lambda s, v, *_: TWO_LOOPS[name](s, v))) == 2


def test_a_product_that_two_loops_compare_is_reproducible(find):
    loops = loops_of(lambda s, *_: summed(where(s == greatest(s), 1, 0)))
    assert [op.reproducible for loop in loops for op in find(loop, Mma)] == [True, True]


def ranks(s):
    return summed(s < summed(where(index(N) == index(M), s, 0)))


def test_so_are_the_sums_in_a_value_that_is_compared_with_one_of_its_own_elements(find):
    loops = loops_of(lambda s, v, *_: ranks(s * wave.sum(v * v, dim=E)))
    assert [[op.reproducible for op in find(loop, Mma)] for loop in loops] == [[True, True]] * 2


def test_a_large_sum_that_is_no_product_is_kept_for_such_a_comparison():
    assert not loops_of(lambda s, v, *_: ranks(wave.sum((s - v) ** 2, dim=E)))


EXACT = {
    "causal": lambda i, j, limit, n: j <= i,
    "window": lambda i, j, limit, n: (i * 9 - j < n) & (j <= i * 9),
    "both ways": lambda i, j, limit, n: abs(i * 9 - j) <= n,
    "lengths": lambda i, j, limit, n: limit > j,
    "denied": lambda i, j, limit, n: ~((j > limit) | (j < i)),
    "prefix": lambda i, j, limit, n: (j <= i) | ((i < n) & (j < n)),
    "blocks": lambda i, j, limit, n: j // 16 <= limit // 16,
    "chunks": lambda i, j, limit, n: j // 16 == i // 2,
    "moved up": lambda i, j, limit, n: j + n > limit,
    "moved down": lambda i, j, limit, n: n - j > limit,
    "after a prefix": lambda i, j, limit, n: (j > limit) | (i < n),
    "strided": lambda i, j, limit, n: (3 * j + 1 > limit) & (i < 17),
}
NARROWING = {
    "documents": lambda i, j, limit, n: (j <= limit) & (j % 7 == i % 7),
    "two windows": lambda i, j, limit, n: (abs(j - i) < 3) | (abs(j - limit) < 3),
    "two numbers that may wrap": lambda i, j, limit, n: j + n > i * 9 + n,
    "blocks of any size": lambda i, j, limit, n: j // n <= i // n,
}


def masked(condition):
    return lambda s, v, *rest: attended(where(condition(index(M), index(N), *rest), s, -inf), v)


@pytest.mark.parametrize("name", [*EXACT, *NARROWING])
def test_a_mask_becomes_bounds_and_stays_only_if_they_do_not_say_all(name):
    (loop,) = loops_of(masked((EXACT | NARROWING)[name]), 11)
    assert not loop.covers_dim and has_where(loop) == (name in NARROWING)


@pytest.mark.parametrize("name", ["window", "both ways", "moved up", "moved down", *[*NARROWING][2:]])
@pytest.mark.parametrize("number", [2**63 - 1, 2**63 - 90, -(2**63), 90 - 2**63, -5])
def test_bounds_hold_where_integers_wrap(name, number):
    assert loops_of(masked((EXACT | NARROWING)[name]), number)


MASKINGS = {
    "other branch": lambda s, v, out, n: attended(where(out, -inf, s), v),
    "before a scale": lambda s, v, out, n: attended(where(out, -inf, s) * D**-0.5, v),
    "before a scale of either sign": lambda s, v, out, n: attended(where(out, -inf, s) * (index(M) - n), v),
    "weights too": lambda s, v, out, n: mma(where(out, 0, exp(s - greatest(where(out, -inf, s)))), v, dim=N),
    "weights, then shares": lambda s, v, out, n: mma(
        (w := where(out, 0, weights(where(out, -inf, s)))) / summed(w), v, dim=N
    ),
    "weights, then shares in f16": lambda s, v, out, n: shares_in_f16(
        where(out, 0, weights(where(out, -inf, s))), v
    ),
    "zeros": lambda s, v, out, n: mma(where(out, 0, wave.tanh(s)).to(f16), v.to(f16), dim=N),
    "a given peak": lambda s, v, out, n: summed(exp(where(out, -inf, s) - wave.log(index(M) % n))),
    "as a bias": lambda s, v, out, n: attended(s + where(out, -inf, 0), v),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_mask_is_followed_to_its_reductions(name):
    def formula(s, v, limit, n):
        return MASKINGS[name](s, v, index(N) > limit, n)

    (loop,) = loops_of(formula, 9, hidden=(6, -1) if name == "as a bias" else None)
    assert not loop.covers_dim and not has_where(loop)


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, v, limit, n: attended(where(index(N) <= limit, s, -1e9), v),
        lambda s, v, limit, n: mma(where(index(N) <= limit, weights(s), 0), v, dim=N),
        masked(lambda i, j, limit, n: j % 5 == limit % 5),
        masked(lambda i, j, limit, n: abs(j - i) > 3),
    ],
    ids=["a finite fill", "an unmasked peak", "no range", "a hole"],
)
def test_other_masks_narrow_nothing(formula):
    (loop,) = loops_of(formula)
    assert loop.covers_dim


def test_a_short_product_gets_a_loop_for_its_mask():
    (loop,) = loops_of(masked(EXACT["causal"]), keys=100)
    assert not loop.covers_dim


def test_these_are_left_whole():
    assert not loops_of(lambda s, *_: weights(s) / summed(weights(s)))
    assert not loops_of(lambda s, v, *_: attended(s, v), keys=100)

    @wave.kernel
    def logsumexp(x: Memory[M, N]):
        return wave.log(summed(weights(read(x)))) + greatest(read(x))

    def launches(*sizes):
        stages = logsumexp.with_options(target="cpu").compile(torch.empty(sizes, device="meta")).stages
        return [text.count("Reduction") for name, text in stages.items() if name.endswith("formulas")]

    assert launches(64, 4096) == [0] and launches(1, 2**24) == [1]


def test_a_tiling_constraint_reaches_the_loop(stages, find):
    @wave.kernel([wave.TilingConstraint(N, 48)])
    def kernel(q: Memory[M, D], k: Memory[N, D]):
        return greatest(mma(read(q), read(k), dim=D))

    program = stages(kernel, torch.empty(QUERIES, 8), torch.empty(KEYS, 8))["steps"]
    assert [loop.step for loop in find(program, Reduction)] == [48]


def test_a_product_over_two_dimensions_gets_a_loop_for_each(find):
    @wave.kernel
    def gradients(q: Memory[G, M, D], k: Memory[N, D], starts: Memory[G]):
        scores = where(index(M) - index(N) >= read(starts), wave.tanh(mma(read(q), read(k), dim=D)), 0)
        return mma(scores, read(q), dim=(G, M)), wave.sum(scores, dim=(G, M, N))

    arguments = torch.randn(3, 150, 8), torch.randn(30, 8), torch.tensor([0, 70, -9], dtype=torch.int32)
    program, looped = with_loops(gradients, *arguments)
    assert_close(
        looped(*arguments), gradients.with_options(target="interpret")(*arguments), rtol=1e-4, atol=1e-4
    )
    outer, inner = find(program, Reduction)
    assert (outer.body.dim, outer.step, inner.body.dim, inner.bound_dims) == ("G", 1, "M", ("N",))
    assert not has_where(inner)


def test_a_read_keeps_its_mask_within_the_bounds(find):
    @wave.kernel
    def band(x: Memory[E], scale: Memory[N, M]):
        at = index(M) - index(N)
        return summed(where((at >= 0) & (at > -9), read(x, at={E: at}) * read(scale), 0))

    arguments = torch.randn(QUERIES), torch.randn(KEYS, QUERIES)
    program, looped = with_loops(band, *arguments)
    assert_close(looped(*arguments), band.with_options(target="interpret")(*arguments))
    (loop,) = find(program, Reduction)
    (gather,) = find(loop, Gather)
    assert is_call(gather.mask, "and") and not loop.covers_dim


def test_a_loop_waits_for_what_the_kernel_writes(find):
    @wave.kernel
    def kernel(q: Memory[M, D], k: Memory[N, D], peaks: Memory[M]):
        scores = mma(read(q), read(k), dim=D)
        wave.write(summed(scores), peaks)
        return greatest(scores + read(peaks))

    q, k = torch.randn(QUERIES, 8), torch.randn(KEYS, 8)
    program, looped = with_loops(kernel, q, k, torch.zeros(QUERIES))
    assert_close(
        looped(q, k, torch.zeros(QUERIES)), (q @ k.T).sum(1) + (q @ k.T).amax(1), rtol=1e-4, atol=1e-4
    )
    assert len(find(program, Reduction)) == 2


def test_an_argmax_leaves_the_order_of_its_product_open(stages, find):
    @wave.kernel
    def nearest(x: Memory[M, D], centres: Memory[N, D]):
        return wave.argmax(mma(read(x), read(centres), dim=D), dim=N)

    x = torch.empty(500, 64, device="meta")
    assert [op.reproducible for op in find(stages(nearest, x, x)["ties"], Mma)] == [False]
