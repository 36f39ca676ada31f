"""Long reductions with little else to spread, which take several launches."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i32, read

K, M, N = wave.symbols("K M N")


@pytest.fixture
def run(target):
    """Calls a kernel, and checks how many launches that takes."""

    def call(kernel, launches, *args):
        assert target == "interpret" or len(kernel.compile(*args)._jit.launches) == launches
        return kernel(*args)

    return call


def test_statistics_of_everything_share_a_launch(run, assert_same):
    @wave.kernel
    def statistics(x: Memory[M, N]):
        return wave.sum(read(x), 5, dim=(M, N)), wave.min(read(x), dim=(M, N))

    x = torch.randint(1, 1000, (1031, 257), dtype=torch.int32)
    assert_same(run(statistics, 2, x), (x.sum() + 5, x.min()))


def test_a_weight_gradient_in_a_loop_counts_its_init_once(run, assert_same):
    @wave.kernel
    def gradient(x: Memory[K, M], y: Memory[K, N]):
        @wave.reduction(K, init_args=[Register[M, N, f32](3)])
        def product(acc):
            return wave.mma(read(x), read(y), acc)

        return product

    x, y = torch.randint(-2, 3, (20011, 6)).half(), torch.randint(-2, 3, (20011, 8)).half()
    assert_same(run(gradient, 2, x, y), x.float().T @ y.float() + 3)


def test_the_rows_before_a_mean_are_spread(run, assert_near):
    @wave.kernel
    def mean_of_maxima(x: Memory[M, N]):
        return wave.sum(wave.max(read(x), dim=N), dim=M) / M

    x = torch.randn(70, 4001)
    assert_near(run(mean_of_maxima, 2, x), x.double().amax(1).mean())


def test_a_reduced_dimension_is_spread_on_request_if_it_ends_in_an_atomic(run, assert_same):
    @wave.kernel([wave.WorkgroupConstraint(K, 32)])
    def squared_sums(x: Memory[M, K], out: Memory[M]):
        wave.atomic_add(wave.sum(read(x), 1, dim=K) ** 2, out)

    @wave.kernel([wave.WorkgroupConstraint(K, 32)])
    def tile_by_tile(x: Memory[M, K], out: Memory[M]):
        @wave.reduction(K)
        def _():
            wave.atomic_add(wave.sum(read(x), dim=K), out)

    x, out = torch.randint(9, (5, 200), dtype=i32), torch.zeros(5, dtype=i32)
    run(squared_sums, 2, x, out)
    run(tile_by_tile, 1, x, out)
    assert_same(out.long(), (x.sum(1) + 1) ** 2 + x.sum(1))
