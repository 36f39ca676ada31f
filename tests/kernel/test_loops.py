"""Loops that carry values."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f16, f32, f64, i1, i32, i64

M, N, K, P = wave.symbols("M N K P")
SMALL_TILES = [wave.WorkgroupConstraint(M, 4), wave.TilingConstraint(N, 16)]


@pytest.mark.parametrize(
    "count,m,n,constraints",
    [
        *(pytest.param(count, 11, 75, SMALL_TILES, id=f"{count}-tiled") for count in (1, 2, 3, 5)),
        pytest.param(5, 1, 1, [], id="5-one"),
        *(pytest.param(count, 70, 1500, [], id=f"{count}-free") for count in (1, 5)),
    ],
)
def test_iter_args_of_different_shapes_and_dtypes(count, m, n, constraints):
    @wave.kernel(constraints)
    def statistics(x: Memory[M, N], w: Memory[N, P]):
        kinds = [
            (Register[M, f32](-math.inf), lambda c: wave.max(wave.read(x), c, dim=N)),
            (Register[M, P, f32](1), lambda c: wave.mma(wave.read(x), wave.read(w), c)),
            (Register[M, i32](2), lambda c: wave.sum(wave.read(x) > 0, c, dim=N)),
            (Register[P, f64](3), lambda c: wave.sum(wave.read(w), c, dim=N)),
            (Register[i64](-1), lambda c: wave.max(wave.index(N), c, dim=N)),
        ][:count]

        @wave.reduction(N, init_args=[init for init, _ in kinds])
        def results(*carried):
            return [update(value) for (_, update), value in zip(kinds, carried)]

        return results if count > 1 else (results,)

    x, w = torch.randn(m, n), torch.randn(n, 21) / n**0.5
    product = (x.double() @ w.double() + 1).float()
    want = x.amax(1), product, (x > 0).sum(1).int() + 2, w.double().sum(0) + 3, torch.tensor(n - 1)
    assert_close(statistics(x, w), want[:count])


def test_results_are_indexed_sliced_and_unpacked(assert_same):
    @wave.kernel(SMALL_TILES)
    def pick(x: Memory[M, N]):
        @wave.reduction(N, init_args=[Register[M, f32](start) for start in (100, 200, 300)])
        def three(*totals):
            return [wave.sum(wave.read(x), total, dim=N) for total in totals]

        @wave.reduction(N, init_args=[Register[M, f32](400)])
        def one(total):
            return wave.sum(wave.read(x), total, dim=N)

        (first, *_), (only,) = three, one
        return three[2], three[-3], first, *three[1:], one + 1, one[-1], only

    x = torch.randint(9, (6, 40)).float()
    assert_same(pick(x), [x.sum(1) + start for start in (300, 100, 100, 200, 300, 401, 400, 400)])


@pytest.mark.parametrize("dims", [(M,), (M, P)], ids=["small", "large"])
def test_iter_args_that_rotate_all_see_the_old_values(dims, assert_same):
    counts = 2, 3, 5

    @wave.kernel
    def rotate(x: Memory[M, N], seed: Memory[dims]):
        def turn(first, *rest):
            return *rest, first * 2 + wave.sum(wave.read(x), dim=N)

        starts = ([wave.read(seed) + i for i in range(count)] for count in counts)
        return [value for start in starts for value in wave.reduction(N, start, step=8)(turn)]

    x, seed = torch.randint(9, (5, 53)).float(), torch.randint(9, (5, 150)[: len(dims)]).float()
    rings = [[seed + i for i in range(count)] for count in counts]
    for tile in x.split(8, 1):
        rings = [[*rest, first * 2 + tile.sum(1, keepdim=len(dims) == 2)] for first, *rest in rings]
    assert_same(rotate(x, seed), [value for ring in rings for value in ring])


def test_iter_args_that_are_passed_through_replaced_or_unused(assert_same):
    @wave.kernel(SMALL_TILES)
    def mixed(x: Memory[M, N], seed: Memory[M, P]):
        starts = [Register[M, f32](0), wave.read(seed), Register[M, i1](False), Register[f16](0)]

        @wave.reduction(N, init_args=[*starts, Register[P, M, f32](0)])
        def results(unused, kept, seen, replaced, total):
            peak = wave.max(wave.read(x), dim=N)
            return unused + peak, kept, seen | (peak > 97), 7, kept * wave.sum(wave.read(x), dim=N) + total

        return results[1:]

    x, seed = torch.randint(100, (9, 50)).float(), torch.randint(9, (9, 3)).float()
    assert_same(mixed(x, seed), (seed, x.amax(1) > 97, torch.tensor(7, dtype=f16), seed.T * x.sum(1)))


def test_an_iter_arg_whose_result_is_unused_still_feeds_the_others(assert_same):
    @wave.kernel
    def fibonacci(x: Memory[N]):
        @wave.reduction(N, init_args=[0, 1], step=1)
        def pair(a, b):
            return b, a + b

        return pair[0]

    assert_same(fibonacci(torch.empty(60)), torch.tensor(1548008755920))


@pytest.mark.parametrize("dynamic", [[], [N]], ids=["static", "dynamic"])
@pytest.mark.parametrize("step", [1, 7, 64])
def test_step_is_part_of_the_algorithm(step, dynamic, assert_near):
    @wave.kernel(dynamic=dynamic)
    def decay(x: Memory[M, N], out: Memory[M, N]):
        @wave.reduction(N, init_args=[Register[M, f32](0)], step=step)
        def state(before):
            after = before * 0.5 + wave.max(wave.read(x), dim=N)
            wave.write(after, out)
            return after

        return state

    x, out, state, want = torch.randn(10, 45), torch.empty(10, 45), 0, []
    for tile in x.double().split(step, 1):
        state = state * 0.5 + tile.amax(1, keepdim=True)
        want.append(state.expand_as(tile))
    assert_near(decay(x, out), state[:, 0])
    assert_near(out, torch.cat(want, 1))


def test_nested_loops(assert_near):
    @wave.kernel([wave.TilingConstraint(N, 16), wave.TilingConstraint(K, 8)])
    def nearest(a: Memory[M, K], b: Memory[N, K]):
        @wave.reduction(N, init_args=[Register[M, f32](math.inf), Register[M, f32](0)])
        def outer(best, total):
            @wave.reduction(K, init_args=[Register[M, N, f32](0), total])
            def inner(distance, total):
                squares = (wave.read(a) - wave.read(b)) ** 2
                return wave.sum(squares, distance, dim=K), wave.sum(squares, total, dim=(N, K))

            return wave.min(inner[0], best, dim=N), inner[1]

        return outer

    a, b = torch.randn(9, 21), torch.randn(37, 21)
    distances = ((a.double()[:, None] - b) ** 2).sum(2)
    best, total = nearest(a, b)
    assert_near(best, distances.amin(1))
    assert_near(total, distances.sum(1))


def test_a_loop_starts_from_the_results_of_the_one_before(assert_near):
    @wave.kernel(SMALL_TILES)
    def two_passes(x: Memory[M, N]):
        @wave.reduction(N, init_args=[Register[M, f32](0), Register[M, f32](0)])
        def first(mean, spread):
            return mean + wave.sum(wave.read(x), dim=N) / N, spread

        @wave.reduction(N, init_args=first)
        def second(mean, spread):
            return mean, spread + wave.sum((wave.read(x) - first[0]) ** 2, dim=N) / N

        return second

    x = torch.randn(10, 53) + 3
    mean, variance = two_passes(x)
    assert_near(mean, x.double().mean(1))
    assert_near(variance, x.double().var(1, correction=0))


def test_a_loop_over_nothing_gives_its_init_args_and_writes_nothing(assert_same):
    @wave.kernel
    def idle(x: Memory[M, N], seed: Memory[M, P], out: Memory[M]):
        @wave.reduction(N, init_args=[wave.read(seed), Register[M, i32](4)])
        def results(value, count):
            wave.write(1, out)
            return wave.maximum(value, 9), count | 1

        return results

    seed, out = torch.randn(3, 40), torch.zeros(3)
    assert_same(idle(torch.empty(3, 0), seed, out), (seed, torch.full((3,), 4, dtype=i32)))
    assert not out.any()
