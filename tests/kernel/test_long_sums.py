"""Sums of many equal terms, whose rounding errors all lean one way, are as accurate as PyTorch's."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read

B, M, N, K = wave.symbols("B M N K")

TENTH = torch.tensor(0.1).item()
SUM_ERROR = 1e-6  # PyTorch's own is up to 4e-7 on these
PRODUCT_ERROR = 6e-6


@pytest.fixture
def length(target):
    """What the target gets through in a moment. A plain chain is off by 1e-5 after 2,000 terms."""
    return 300_001 if target == "cpu" else 8001


def assert_within(got, want, error):
    want = torch.as_tensor(want, dtype=torch.float64).expand(got.shape)
    torch.testing.assert_close(got.double(), want, rtol=error, atol=0)


@pytest.mark.parametrize("dynamic", [[], [M]], ids=["static", "dynamic"])
@pytest.mark.parametrize("width", [1, 5, 200])
def test_columns(width, dynamic, length):
    @wave.kernel(dynamic=dynamic)
    def totals(x: Memory[M, N]):
        return wave.sum(read(x), dim=M)

    x = torch.full((length + width, 1), 0.1).as_strided((length, width), (1, 1))
    assert_within(totals(x), length * TENTH, SUM_ERROR)


@pytest.mark.parametrize("dims", [(N,), (M, N), (K, M)], ids=str)
def test_rows_and_several_axes(dims, length):
    @wave.kernel([wave.WorkgroupConstraint(B, 1)])  # which keeps it to one launch
    def totals(x: Memory[B, K, M, N]):
        return wave.sum(read(x), dim=dims)

    sizes = {K: 2, M: 3, N: 8 * length} if dims == (N,) else {K: 60, M: length // 60, N: 20}
    x = torch.full((1, *sizes.values()), 0.1)
    assert_within(totals(x), math.prod(sizes[dim] for dim in dims) * TENTH, SUM_ERROR)


@pytest.mark.compiled
@pytest.mark.parametrize(("rows", "transposed"), [(1, True), (2, False), (20, False)])
def test_deep_products(rows, transposed, length):
    @wave.kernel([wave.WorkgroupConstraint(N, 32)])
    def product(a: Memory[M, K], b: Memory[K, N]):
        return wave.mma(read(a), read(b), dim=K)

    b = torch.ones(24, length).T if transposed else torch.ones(length, 24)
    assert_within(product(torch.full((rows, length), 0.1), b), length * TENTH, PRODUCT_ERROR)


@pytest.mark.compiled
def test_a_loop_with_bounds_and_other_iter_args(assert_same):
    @wave.kernel
    def window(x: Memory[M, N], start: Memory[M]):
        inits = [Register[M, f32](7), Register[M, f32](-math.inf), Register[M, f32](0)]

        @wave.reduction(N, init_args=inits, start=read(start), stop=N - 3, step=4)
        def folded(total, peak, debt):
            return (
                wave.sum(read(x), total, dim=N),
                wave.max(read(x), peak, dim=N),
                debt - wave.sum(read(x), dim=N),
            )

        return tuple(folded)

    x, start = torch.full((3, 9001), 0.1), torch.tensor([0, 1234, 9000])
    total, peak, debt = window(x, start)
    wanted = (8998 - start).clamp(min=0).double() * TENTH
    assert_within(total, 7 + wanted, SUM_ERROR)
    assert_within(debt, -wanted, SUM_ERROR)
    assert_same(peak, torch.tensor([0.1, 0.1, -math.inf]))


@pytest.mark.compiled
def test_a_total_that_the_loop_also_reads():
    @wave.kernel
    def running(x: Memory[M, N], out: Memory[M, N]):
        @wave.reduction(M, init_args=[Register[N, f32](0)], step=2)
        def total(before):
            wave.write(before + wave.cumsum(read(x), dim=M), out)
            return wave.sum(read(x), before, dim=M)

    x = torch.full((3000, 3), 0.1)
    x[2000, 1] = math.inf
    running(x, out := torch.empty_like(x))
    assert_within(out, x.double().cumsum(0), SUM_ERROR)


@pytest.mark.compiled
def test_a_total_that_goes_through_nested_loops():
    @wave.kernel
    def everything(x: Memory[M, N]):
        @wave.reduction(M, init_args=[Register[f32](0)], step=1)
        def rows(so_far):
            @wave.reduction(N, init_args=[so_far], step=1)
            def columns(total):
                return wave.sum(read(x), total, dim=(M, N))

            return columns[0]

        return rows[0]

    assert_within(everything(torch.full((200, 20), 0.1)), 4000 * TENTH, SUM_ERROR)


@pytest.mark.compiled
def test_a_total_that_is_rescaled():
    @wave.kernel
    def normalizer(x: Memory[N]):
        @wave.reduction(N, init_args=[Register[f32](-math.inf), Register[f32](0)], step=2)
        def online(peak, total):
            top = wave.max(read(x), peak, dim=N)
            return top, wave.sum(wave.exp(read(x) - top), total * wave.exp(peak - top), dim=N)

        return online[1]

    x = torch.full((6000,), -2.3)
    x[[0, 3000]] = torch.tensor([0, 0.5])
    assert_within(normalizer(x), (x.double() - 0.5).exp().sum(), SUM_ERROR)


def test_infinities_and_nan_come_through(length, assert_same):
    @wave.kernel([wave.WorkgroupConstraint(N, 4)])
    def totals(x: Memory[M, N]):
        return wave.sum(read(x), dim=M), wave.cumsum(read(x), dim=M)

    x = torch.ones(length // 4, 4)
    x[5] = torch.tensor([math.inf, math.inf, math.nan, 1])
    x[-900, 1] = -math.inf
    assert_same(totals(x), (x.sum(0), x.cumsum(0)))


@pytest.mark.parametrize("along", [M, N], ids=str)
def test_running_sums(along, length):
    @wave.kernel
    def running(x: Memory[M, N]):
        return wave.cumsum(read(x), dim=along)

    x = torch.full((length // 4, 16) if along == M else (1, 4 * length), 0.1)
    assert_within(running(x), x.double().cumsum(int(along == N)), SUM_ERROR)


def test_running_sums_of_segments(length):
    @wave.kernel
    def running(x: Memory[N], begins: Memory[N]):
        def combine(left, right):
            return wave.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

        return wave.scan(combine, (read(x), read(begins)), dim=N)[0]

    x, begins = torch.full((4 * length,), 0.1), torch.arange(4 * length) == 777
    wanted = torch.cat([part.double().cumsum(0) for part in x.tensor_split([777])])
    assert_within(running(x, begins), wanted, SUM_ERROR)


@pytest.mark.compiled
@pytest.mark.not_on("sim", "vulkan", "cuda", "rocm")
def test_a_cpus_running_sum_keeps_its_digits_where_terms_cancel():
    @wave.kernel
    def running(x: Memory[N]):
        return wave.cumsum(read(x), dim=N)

    x = torch.cat([torch.tensor([1e8, 1, -1e8]), torch.randn(500_000)])
    torch.testing.assert_close(running(x), x.cumsum(0))
