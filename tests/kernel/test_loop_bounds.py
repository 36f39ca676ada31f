"""Loops with a start and a stop, for all rows or for each."""

import math
from itertools import pairwise

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i32

G, M, N, K = wave.symbols("G M N K")


def between(start, stop, n):
    return (start[:, None] <= torch.arange(n)) & (torch.arange(n) < stop[:, None])


def test_scalar_bounds_at_run_time(assert_same):
    @wave.kernel
    def window(x: Memory[M, N], out: Memory[M, N], start: int, stop: int):
        @wave.reduction(N, [Register[M, f32](0), Register[i32](0)], start=start, stop=stop, step=16)
        def results(total, tiles):
            wave.write(wave.read(x), out)
            return wave.sum(wave.read(x), total, dim=N), tiles + 1

        return results

    tiles = {(0, 70): 5, (15, 17): 2, (16, 32): 1, (20, 23): 1, (-9, 500): 5, (5, 5): 0, (40, 35): 0}
    tiles |= {(70, 90): 0, (-9, -2): 0, (-(2**40), 2**40): 5}
    for (start, stop), count in tiles.items():
        live = between(torch.tensor([start]), torch.tensor([stop]), 70)
        x, out = torch.randint(1, 9, (3, 70)).where(live, math.nan), torch.zeros(3, 70)
        assert_same(window(x, out, start, stop), (x.nansum(1), torch.tensor(count, dtype=i32)))
        assert_same(out, x.nan_to_num())


@pytest.mark.parametrize("dynamic", [[], [N]], ids=["static", "dynamic"])
def test_bounds_that_are_integers_and_size_expressions(dynamic, assert_same):
    @wave.kernel(dynamic=dynamic)
    def parts(x: Memory[M, N]):
        def part(**bounds):
            loop = wave.reduction(N, [Register[M, f32](0)], **bounds)
            return loop(lambda total: wave.sum(wave.read(x), total, dim=N))

        return part(start=3), part(stop=N // 2), part(start=N - 5, stop=N + 5), part(start=9, stop=2)

    x = torch.randint(9, (6, 203)).float()
    assert_same(parts(x), [part.sum(1) for part in (x[:, 3:], x[:, :101], x[:, -5:], x[:, 9:2])])


@pytest.mark.parametrize("m,n", [(1, 5), (37, 150)])
def test_each_row_has_bounds_of_its_own(m, n, assert_same):
    @wave.kernel
    def ragged(x: Memory[M, N], shared: Memory[N], start: Memory[M], stop: Memory[M], out: Memory[M, N]):
        inits = [Register[M, f32](-1), Register[M, f32](0), Register[M, i32](0)]

        @wave.reduction(N, inits, start=wave.read(start), stop=wave.read(stop), step=16)
        def results(peak, total, tiles):
            wave.write(wave.read(x), out)
            return wave.max(wave.read(x), peak, dim=N), wave.sum(wave.read(shared), total, dim=N), tiles + 1

        return results

    start = torch.randint(-5, n, (m,), dtype=i32)
    stop = start + torch.randint(-8, n, (m,))
    start[0], stop[0] = 1, 4
    live = between(start, stop, n)
    x, shared = torch.randint(1, 99, (m, n)).where(live, math.nan), torch.randint(9, (n,)).float()
    out, tiles = torch.zeros(m, n), sum(tile.any(1).int() for tile in live.split(16, 1))
    assert_same(
        ragged(x, shared, start, stop, out), (x.nan_to_num(-1).amax(1), (shared * live).sum(1), tiles)
    )
    assert_same(out, x.nan_to_num())


def test_a_product_gains_the_dimensions_of_the_bounds(assert_near):
    @wave.kernel
    def prefixes(a: Memory[M, K], b: Memory[K, N], stop: Memory[G]):
        @wave.reduction(K, [Register[G, M, N, f32](0)], stop=wave.read(stop))
        def product(acc):
            return wave.mma(wave.read(a), wave.read(b), acc)

        return product

    a, b, stops = torch.randn(9, 70), torch.randn(70, 20), [0, 1, 33, 70]
    want = torch.stack([a[:, :stop].double() @ b[:stop].double() for stop in stops])
    assert_near(prefixes(a, b, torch.tensor(stops)), want, 2e-5)


@pytest.mark.parametrize("edges", [[0, 1, 1, 4, 6], [2, 30, 30, 31, 140]], ids=["tiny", "ragged"])
def test_a_grouped_product_writes_each_row_from_its_own_group(edges, assert_near):
    @wave.kernel
    def grouped(x: Memory[M, K], w: Memory[G, K, N], start: Memory[G], stop: Memory[G], out: Memory[M, N]):
        @wave.reduction(M, start=wave.read(start), stop=wave.read(stop))
        def _():
            wave.write(wave.mma(wave.read(x), wave.read(w), dim=K), out)

    m = edges[-1] + 3
    x, w, out = torch.randn(m, 24), torch.randn(4, 24, 35), torch.full((m, 35), 9.0)
    want = out.double()
    for group, (start, stop) in enumerate(pairwise(edges)):
        want[start:stop] = x[start:stop].double() @ w[group].double()
    grouped(x, w, torch.tensor(edges[:-1]), torch.tensor(edges[1:]), out)
    assert_near(out, want)


def test_a_row_with_no_live_position_writes_nothing(assert_same):
    @wave.kernel
    def mark(x: Memory[M, N], length: Memory[M], visited: Memory[M]):
        @wave.reduction(N, stop=wave.read(length), step=8)
        def _():
            wave.write(wave.read(visited) + 1, visited)

    visited = torch.zeros(5)
    mark(torch.empty(5, 30), torch.tensor([0, 1, 8, 9, 99]), visited)
    assert_same(visited, torch.tensor([0.0, 1, 1, 2, 4]))


@pytest.mark.parametrize("step", [20, 32])
def test_a_sliding_window_of_products_over_many_tiles(step, assert_same):
    """Its first and last tiles are cut, and those between are whole for every row."""

    @wave.kernel([wave.WorkgroupConstraint(M, 24)])
    def banded(q: Memory[M, K], k: Memory[N, K], v: Memory[N, G]):
        inits = [Register[M, f32](0), Register[M, G, f32](0)]

        @wave.reduction(N, inits, start=wave.index(M) + 7, stop=wave.index(M) + 130, step=step)
        def results(total, acc):
            scores = wave.mma(wave.read(q), wave.read(k), dim=K)
            return wave.sum(scores, total, dim=N), wave.mma(scores.to(v.dtype), wave.read(v), acc)

        return results

    q, k, v = (torch.randint(-2, 3, (rows, 16)).float() for rows in (50, 170, 170))
    scores = q @ k.T * between(torch.arange(50) + 7, torch.arange(50) + 130, 170)
    k[:7] = v[:7] = math.nan
    assert_same(banded(q.half(), k.half(), v.half()), (scores.sum(1), scores @ v.nan_to_num()))


@pytest.mark.parametrize("shift", [0, 1, -31, 40])
@pytest.mark.parametrize("side", ["start", "stop"])
def test_a_diagonal_that_meets_or_misses_the_corners_of_tiles(side, shift, assert_same):
    @wave.kernel([wave.WorkgroupConstraint(M, 32)])
    def banded(a: Memory[M, K], b: Memory[K, N]):
        @wave.reduction(K, [Register[M, N, f32](0)], step=16, **{side: wave.index(M) + shift})
        def total(acc):
            return wave.mma(wave.read(a), wave.read(b), acc)

        return total

    a, b = torch.randint(-3, 4, (96, 80)).half(), torch.randint(-3, 4, (80, 16)).half()
    is_past = torch.arange(80) >= torch.arange(96)[:, None] + shift
    assert_same(banded(a, b), (a * (is_past == (side == "start"))).float() @ b.float())


@pytest.mark.parametrize("stop", [None, 1000])
def test_a_loop_that_stops_with_its_dimension_takes_none_of_a_ragged_tiles_padding(stop, assert_same):
    """No position of N can reach either stop, but one of the padding can."""

    @wave.kernel
    def counted(a: Memory[M, K], b: Memory[N, K]):
        bounds = {"start": wave.index(M)} | ({"stop": wave.index(M) + stop} if stop else {})

        @wave.reduction(N, [Register[M, f32](0)], step=64, **bounds)
        def total(count):
            return wave.sum(wave.mma(wave.read(a), wave.read(b), dim=K) + 1, count, dim=N)

        return total

    assert_same(counted(torch.zeros(64, 16).half(), torch.zeros(188, 16).half()), 188 - torch.arange(64.0))


def test_a_long_product_over_the_rows_of_an_open_loops_bounds(assert_same):
    """A long product is blocked by a loop of the compiler's, but these bounds lie outside that loop."""

    @wave.kernel
    def gram(a: Memory[M, K], b: Memory[M, G], x: Memory[N], out: Memory[N, K, G]):
        @wave.reduction(N, stop=wave.index(M) * 0 + 2)
        def _():
            wave.write(wave.mma(wave.read(a) * wave.read(x), wave.read(b), dim=M), out)

    a, b = torch.randint(-2, 3, (2, 1100, 16)).float()
    out = torch.zeros(3, 16, 16)
    gram(a, b, torch.ones(3), out)
    assert_same(out, a.T @ b * torch.tensor([1.0, 1, 0])[:, None, None])


@pytest.mark.parametrize(
    "fold",
    [
        lambda tile, ones: wave.sum(tile, dim=M),
        lambda tile, ones: wave.mma(ones, tile, dim=M),
        lambda tile, ones: wave.mma(tile, ones, dim=M),
    ],
    ids=["sum", "second factor", "first factor"],
)
def test_a_tile_is_reduced_over_some_rows_only_if_it_has_them_all(fold, assert_same):
    """Otherwise it would take the widest bounds of whichever rows a workgroup has."""

    @wave.kernel
    def columns(stops: Memory[G, M], out: Memory[G, N], dims: wave.constexpr):
        @wave.reduction(N, stop=wave.read(stops))
        def _():
            wave.write(fold(Register[*dims, f32](1), Register[G, M, f32](1)), out)

    stops, out = torch.tensor([[3, 1], [1, 2]]), torch.zeros(2, 3)
    with pytest.raises(wave.WaveError, match="vary along G, which this tile lacks"):
        columns(stops, out, (M, N))
    columns(stops, out, (G, M, N))
    assert_same(out, torch.tensor([[2.0, 1, 1], [2, 1, 0]]))


@pytest.mark.parametrize("dynamic", [[], [M, N]])
@pytest.mark.parametrize("bounded", [["start"], ["stop"], ["start", "stop"]])
def test_bounds_for_no_rows_take_no_iteration(bounded, dynamic, assert_same):
    @wave.kernel(dynamic=dynamic)
    def scores(bound: Memory[M], q: Memory[M, K], keys: Memory[N, K, wave.SHARED], other: Memory[G]):
        bounds = dict.fromkeys(bounded, wave.read(bound))

        @wave.reduction(N, init_args=[Register[M, f32](0)], step=4, **bounds)
        def total(so_far):
            return wave.sum(wave.mma(wave.read(q), wave.read(keys), dim=K), so_far, dim=N)

        return total, wave.read(other) + 1  # the second gives the launch some work

    q, keys = torch.ones(0, 127).half(), torch.ones(24, 127).half()
    results = scores(torch.zeros(0, dtype=torch.int32), q, keys, torch.ones(5))
    assert_same(results, (torch.zeros(0), torch.full((5,), 2.0)))
