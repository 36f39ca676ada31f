"""Which kernels are cut into several launches."""

from math import inf, nan, prod

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f16, f32, read
from wave_dsl.passes import part_counts

M, N, H, D = wave.symbols("M N H D")
LONG = torch.empty(1, 1 << 22, device="meta")


def count_launches(kernel, *arguments):
    """Keeps the launches out of an assertion: their `repr` spells out every path through a program."""
    return len(kernel.compile(*arguments)._jit.launches)


@wave.kernel
def row_sums(x: Memory[M, N]):
    return wave.sum(read(x), dim=N)


@wave.kernel
def softmax(x: Memory[M, N]):
    weights = wave.exp(read(x) - wave.max(read(x), dim=N))
    return weights / wave.sum(weights, dim=N)


@wave.kernel
def spread_about_peak(x: Memory[M, N]):
    return wave.sum(wave.sqrt(wave.max(read(x), dim=N) - read(x)), dim=N)


@wave.kernel
def recurrence(x: Memory[M, N]):
    @wave.reduction(N, init_args=[Register[M, f32](0)], step=64)
    def smoothed(state):
        return wave.sum(read(x), state * 0.5, dim=N)

    return smoothed


@wave.kernel
def sum_of_what_it_wrote(x: Memory[M, N]):
    wave.write(1, x)
    return wave.sum(read(x), dim=N)


@wave.kernel
def stride_from_each_tile(x: Memory[M, N]):
    @wave.reduction(N, init_args=[Register[M, f32](0)], step=64)
    def total(so_far):
        return so_far + read(x, at={N: wave.index(M) * wave.sum(read(x) > 0, dim=(M, N))})

    return total


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize(
    "kernel,x,launches",
    [
        (row_sums, LONG, 2),
        (row_sums.with_options(dynamic=[N]), LONG[:, :500_000], 2),
        (row_sums, LONG[:, :50_000], 1),
        (row_sums, LONG.repeat(5000, 1), 1),
        (row_sums.with_options(constraints=[wave.WorkgroupConstraint(N, N)]), LONG, 1),
        (softmax, LONG, 2),
        (spread_about_peak, LONG, 3),
        (recurrence, LONG, 1),
        (sum_of_what_it_wrote, LONG, 1),
        (stride_from_each_tile, LONG, 1),
    ],
    ids=[
        "long",
        "dynamic",
        "short",
        "many rows",
        "kept whole",
        "two in one loop",
        "two in turn",
        "ordered",
        "written first",
        "strides",
    ],
)
def test_launches(kernel, x, launches, target):
    stages = kernel.with_options(target=target).compile(x).stages
    assert sum(name.endswith("schedule") for name in stages) == launches


def test_the_result_does_not_depend_on_the_threads(set_threads):
    x, sums = torch.randn(1, 1 << 20), set()
    for threads in (1, 2, 5):
        set_threads(threads)
        sums.add(row_sums(x).item())
    assert len(sums) == 1


@pytest.mark.parametrize("step", [lambda total, x: total + -x, lambda total, x: total - x])
def test_a_loop_that_subtracts_is_cut_like_one_that_adds(step):
    @wave.kernel
    def negated_sums(x: Memory[M, N]):
        @wave.reduction(N, init_args=[Register[M, f32](7)])
        def total(so_far):
            return step(so_far, wave.sum(read(x), dim=N))

        return total

    x = torch.ones(LONG.shape)
    assert "launch 1: sink" in negated_sums.compile(x).stages
    assert negated_sums(x).item() == 7 - x.numel()


@wave.kernel
def running_sums(x: Memory[M, N]):
    return wave.cumsum(read(x), dim=N)


@wave.kernel
def bisected(x: Memory[M, N]):
    @wave.reduction(wave.dim("rounds", 2), init_args=[Register[M, f32](0), Register[M, f32](1)], step=1)
    def bounds(low, high):
        middle = (low + high) / 2
        is_low = 2 * wave.sum(read(x) < middle, dim=N) < N
        return wave.where(is_low, middle, low), wave.where(is_low, high, middle)

    return tuple(bounds)


@wave.kernel
def decode(query: Memory[M, H, D], cache: Memory[M, N, D], lengths: Memory[M]):
    E = wave.dim("E", 512)
    empty = [Register[M, H, f32](-inf), Register[M, H, f32](0), Register[M, H, E, f32](0)]

    @wave.reduction(N, init_args=empty, stop=read(lengths))
    def online(peak, total, acc):
        scores = wave.mma(read(query), read(cache), dim=D) / 24
        top = wave.max(scores, peak, dim=N)
        weights, decay = wave.exp(scores - top), wave.exp(peak - top)
        values = read(cache, at={D: wave.index(E)})
        return top, wave.sum(weights, total * decay, dim=N), wave.mma(weights.to(f16), values, acc * decay)

    return online[2] / online[1]


def decoding(batch, heads, tokens):
    shapes = (batch, heads, 576), (batch, tokens, 576)
    return *(torch.empty(x, dtype=f16, device="meta") for x in shapes), torch.empty(
        batch, dtype=wave.i32, device="meta"
    )


@pytest.mark.parametrize(
    "kernel,arguments,bulk",
    [
        (decode, decoding(1, 16, 4096), [0]),
        (decode, decoding(8, 128, 32768), [0]),
        (bisected, [LONG.view(32, -1)[:4]], [0, 1]),
        (running_sums, [LONG], [0, 2]),
    ],
    ids=["few heads", "many heads", "bisection", "scan"],
)
def test_a_gpu_is_filled_with_no_global_scratch(kernel, arguments, bulk):
    launches = kernel.with_options(target="cuda:sm_90").compile(*arguments)._jit.launches
    for launch in (launches[i] for i in bulk):
        sizes, tiles = launch.shapes.sizes, launch.plan.waves
        assert prod(-(-sizes[dim] // tile) for dim, tile in tiles.items()) >= 132
    assert not any(launch.interface.workspace for launch in launches)


def test_a_version_for_any_number_of_rows_keeps_its_partial_results_small():
    launch, _ = (
        decode.with_options(target="rocm:gfx942", dynamic=[H])
        .compile(*decoding(1, 99, 1 << 22))
        ._jit.launches
    )
    elements = sum(prod(map(launch.shapes.largest, x.dims)) for x in launch.partials)
    assert elements <= 1 << 27


@pytest.mark.parametrize("kernel", [running_sums, bisected])
def test_a_cpu_takes_no_cut_that_adds_passes_or_launches_for_each_round(kernel):
    assert count_launches(kernel, LONG) == 1


def simulated(kernel, launches, *arguments):
    kernel = kernel.with_options(target="sim:sm_80")
    assert count_launches(kernel, *arguments) == launches
    return kernel.simulate(*arguments).result


def test_wide_heads_in_parts_of_each_rows_own_length():
    query, cache = torch.randn(2, 9, 576).half(), torch.randn(2, 256, 576).half()
    cache[1, 37:] = nan
    got = simulated(decode, 2, query, cache, torch.tensor([256, 37]))
    for row, length in enumerate([256, 37]):
        keys = cache[row, :length].float()
        want = (query[row].float() @ keys.T / 24).softmax(1) @ keys[:, :512]
        torch.testing.assert_close(got[row], want, rtol=1e-3, atol=1e-3)


def test_each_round_of_a_bisection_is_a_launch():
    x = torch.rand(2, 140_000) * torch.tensor([[0.8], [1.8]])
    assert [bound.tolist() for bound in simulated(bisected, 3, x)] == [[0.25, 0.75], [0.5, 1]]


def test_a_scan_of_segments_in_parts_keeps_its_order_and_its_digits(monkeypatch):
    """Each part has many tiles, as in a row that is too long to simulate, and the last parts have none."""
    monkeypatch.setattr(part_counts, "WORTH_A_LAUNCH", 1)
    monkeypatch.setattr(part_counts, "for_scan", lambda *_: part_counts.Count(3, 32))

    def combine(left, right):
        return wave.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

    @wave.kernel(dynamic=[N], target="sim:sm_80")
    def segment_sums(x: Memory[N], begins: Memory[N]):
        sums, _ = wave.scan(combine, (read(x), read(begins)), dim=N)
        return sums, wave.sum(sums < 1.05, dim=N)

    x, begins = torch.full((20_001,), 0.1), torch.zeros(20_001, dtype=torch.bool)
    begins[777] = True
    assert count_launches(segment_sums, x, begins) == 4
    for length in (20_001, 40):
        sums, count = segment_sums(x[:length], begins[:length])
        want = torch.cat([part.double().cumsum(0) for part in x[:length].tensor_split([777])])
        torch.testing.assert_close(sums.double(), want, rtol=1e-6, atol=0)
        assert count == (want < 1.05).sum()


def test_each_round_has_a_scan_of_its_own():
    @wave.kernel(target="cuda:sm_80")
    def rounds(x: Memory[M, N]):
        @wave.reduction(wave.dim("rounds", 2), init_args=[Register[M, f32](1)], step=1)
        def result(scale):
            terms = read(x) * scale
            return wave.sum(terms, dim=N) + wave.max(wave.cumsum(terms, dim=N), dim=N)

        return result

    # In each round, one for the sum and three for the scan.
    assert count_launches(rounds, LONG) == 2 * 4 + 1


def test_a_merged_value_that_follows_from_a_loop_with_the_long_dimension():
    @wave.kernel
    def normalized_logsumexp(x: Memory[D], weight: Memory[N, D]):
        @wave.reduction(D, init_args=[Register[N, f32](0), Register[f32](0)], step=4)
        def sums(products, squares):
            squares /= 2  # a recurrence, so that this loop stays whole
            return wave.mma(read(weight), read(x), products), wave.sum(read(x) ** 2, squares, dim=D)

        scale = wave.rsqrt(sums[1])
        peak = wave.max(sums[0], dim=N) * scale
        return peak + wave.log(wave.sum(wave.exp(sums[0] * scale - peak), dim=N))

    x, weight = torch.randn(4), torch.randn(200_000, 4)
    assert count_launches(normalized_logsumexp, x, weight) == 3
    torch.testing.assert_close(normalized_logsumexp(x, weight), (weight @ x / x.norm()).logsumexp(0))
