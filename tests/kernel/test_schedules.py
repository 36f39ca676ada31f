"""Kernels that mean the same under any schedule, written to meet the compiler's rarer paths."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

M, N, K = wave.symbols("M N K")


@pytest.mark.compiled
def test_a_loop_over_an_empty_dimension_loads_nothing():
    @wave.kernel
    def column_sums(x: Memory[K, N]):
        @wave.reduction(K, init_args=[Register[N, f32](1)])
        def total(so_far):
            return wave.sum(wave.read(x), so_far, dim=K)

        return total

    assert "LoadPiece" not in column_sums.compile(torch.empty(0, 40)).stages["expand"]


def test_a_tensor_whose_loads_all_fold_away_may_still_be_prefetched(assert_same):
    @wave.kernel([wave.WorkgroupConstraint(K, 2)])
    def kernel(x: Memory[K, M], nothing: Memory[K, N]):
        score = wave.sum(wave.read(nothing), dim=N) + wave.index(M)
        return wave.read(x) + wave.read(nothing), wave.sum(wave.exp(score * 0), dim=M)

    empty, total = kernel(torch.ones(521, 33), torch.ones(521, 0))
    assert empty.numel() == 0
    assert_same(total, torch.full((521,), 33.0))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_costly_yield_that_another_iter_arg_uses_sees_the_old_values(transposed, assert_same):
    @wave.kernel([wave.WaveConstraint(M, 64)])
    def recurrence(x: Memory[M, N], times: Memory[K]):
        @wave.reduction(K, init_args=[wave.read(x), Register[M, f32](0)], step=1)
        def state(table, _):
            residue = wave.sum(table, dim=N) % 7
            return table + residue, residue

        return tuple(state)

    table = torch.randint(0, 4, (70, 50)).float()
    table = table.T if transposed else table
    got = recurrence(table, torch.empty(3))
    for _ in range(3):
        residue = table.sum(1) % 7
        table = table + residue[:, None]
    assert_same(got, (table, residue))


@wave.kernel([wave.HardwareConstraint(vector_shapes={M: 1})])
def centre(x: Memory[M, N], rounds: wave.constexpr):
    columns = wave.read(x)
    for _ in range(rounds):
        columns = columns - wave.max(columns, dim=M) + 1
    return columns


def test_a_long_chain_of_reductions(assert_same):
    x = torch.randint(0, 100, (50, 70)).float()
    assert_same(centre(x, 12), x - x.amax(0) + 1)


@pytest.mark.compiled
def test_code_grows_linearly_with_a_chain_of_reductions():
    short, long = (len(centre.compile(torch.empty(50, 70), rounds).mlir) for rounds in (15, 30))
    assert long < 2.2 * short


def test_more_sizes_and_strides_than_a_launch_takes_by_value(assert_same):
    dims = wave.symbols("A B C D E F G")
    Seven = Memory[dims]

    @wave.kernel(dynamic=dims)
    def total(a: Seven, b: Seven, c: Seven, d: Seven, scale: f32):
        return (wave.read(a) + wave.read(b) + wave.read(c) + wave.read(d)) * scale

    terms = torch.randint(0, 9, (4, 2, 2, 2, 2, 2, 2, 3)).float()
    assert_same(total(*terms, 3.0), terms.sum(0) * 3)


@pytest.mark.not_on("cpu", "interpret", "sim", "rocm", "cuda")
def test_more_tensors_than_vulkan_takes_are_refused():
    @wave.kernel
    def multiples(x: Memory[N]):
        return tuple(wave.read(x) * i for i in range(40))

    with pytest.raises(wave.WaveError, match="needs 41 buffers"):
        multiples(torch.ones(3))


def test_the_last_iteration_to_write_an_element_wins_when_tiles_shift(assert_same):
    @wave.kernel
    def stairs(times: Memory[K], y: Memory[N]):
        @wave.reduction(K, init_args=[Register[wave.i64](0)], step=1)
        def _(first):
            @wave.reduction(N, start=first)
            def _():
                wave.write(first, y)

            return first + 1

    y = torch.zeros(600)
    stairs(torch.empty(20), y)
    assert_same(y, torch.arange(600.0).clamp(max=19))


def test_the_last_iteration_to_write_an_element_wins_when_rows_take_turns(assert_same):
    @wave.kernel
    def rows_backwards(x: Memory[M, N], times: Memory[K], y: Memory[N]):
        turn = M - 1 - wave.index(M)

        @wave.reduction(K, start=turn, stop=turn + 1, step=1)
        def _():
            wave.write(wave.read(x), y)

    x, y = torch.randn(16, 8), torch.zeros(8)
    rows_backwards(x, torch.empty(16), y)
    assert_same(y, x[0])


def test_a_long_chain_of_elementwise_ops_in_a_loop(assert_same):
    @wave.kernel
    def flips(x: Memory[M, K]):
        @wave.reduction(K, init_args=[Register[M, f32](0)], step=4)
        def total(so_far):
            so_far = wave.sum(wave.read(x), so_far, dim=K)
            for _ in range(600):
                so_far = 1 - so_far
            return so_far

        return wave.mma(total, total, dim=M)

    assert_same(flips(torch.ones(8, 4)), torch.tensor(128.0))


def test_a_transpose_that_the_compiler_chose_never_exceeds_shared_memory(assert_same):
    @wave.kernel([wave.WorkgroupConstraint(M, 256), wave.WorkgroupConstraint(N, 256)])
    def transpose(x: Memory[M, N]):
        return wave.permute(wave.read(x), (N, M))

    x = torch.randn(260, 270)
    assert_same(transpose(x), x.T)


@pytest.mark.not_on("vulkan")  # lavapipe is slow to compile it
def test_shared_operands_are_read_in_place_where_the_compilers_tiles_do_not_fit(assert_same):
    @wave.kernel
    def products(a: Memory[M, K, wave.SHARED], b: Memory[N, K, wave.SHARED]):
        return sum(wave.mma(wave.read(a) + i, wave.read(b) - i, dim=K) for i in range(5))

    a, b = torch.randint(0, 4, (2, 70, 16)).double()
    assert_same(products(a, b), sum((a + i) @ (b - i).T for i in range(5)))


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


def test_tiles_that_fit_shared_memory_only_without_padding(assert_same):
    tiles = [wave.WorkgroupConstraint(M, 2), wave.WorkgroupConstraint(N, 2), wave.TilingConstraint(K, 2048)]
    a, b = torch.randint(0, 3, (2, 6, 4100)).half()
    assert_same(product.with_options(constraints=tiles)(a, b), a.float() @ b.float().T)


@pytest.mark.not_on("cpu", "interpret")
def test_rows_in_registers_count_towards_a_sweeps_unrolling():
    @wave.kernel([wave.WaveConstraint(M, 4)])
    def row_sums(x: Memory[M, N]):
        return wave.sum(wave.read(x), dim=N)

    assert row_sums.compile(torch.empty(64, 1 << 16)).stages["expand"].count("LoadPiece") == 4
