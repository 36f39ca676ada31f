"""Loops that fetch ahead. Whole numbers make every result exact."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import SHARED, Memory, Register, f16, f32, i32, read
from wave_dsl.backends.gpu.ops import AsyncStore
from wave_dsl.ops.loop import Reduction

M, N, K, G = wave.symbols("M N K G")
STEP = 32


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).half()


@wave.kernel
def carrying(a: Memory[M, K], b: Memory[K, N], start: int, stop: int):
    inits = [Register[M, N, f32](1), Register[M, N, f32](2), Register[i32](0), Register[M, f32](7)]

    @wave.reduction(K, inits, start=start, stop=stop, step=STEP)
    def results(even, odd, count, unused):
        return odd, wave.mma(read(a), read(b), even), count + 1, unused

    return results


def fetches_ahead(version, find):
    stages = version._jit.launches[-1].stages
    before, after = (
        sum(len(x.iter_args) for x in find(stages[name], Reduction)) for name in ("tile", "pipelining")
    )
    return after > before


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_any_number_of_iterations_at_any_depth(stages, find):
    a, b = whole_numbers(32, 8 * STEP), whole_numbers(8 * STEP, 32)
    version = wave.CompiledKernel(
        carrying.compile(a, b, 0, 0)._jit.with_choices({("stages", "K"): stages}), {}
    )
    assert fetches_ahead(version, find) == (stages > 1)
    for start, stop in [(0, 0), (0, 5), (0, 32), (32, 96), (160, 256), (7, 250), (0, 256), (300, 400)]:
        live = (start <= torch.arange(8 * STEP)) & (torch.arange(8 * STEP) < stop)
        accs, count = [torch.ones(32, 32), torch.full((32, 32), 2.0)], 0
        for tile in (tile for tile in torch.arange(8 * STEP).split(STEP) if live[tile].any()):
            accs, count = [accs[1], accs[0] + (a * live)[:, tile].float() @ b[tile].float()], count + 1
        got = version(a.where(live, math.nan), b.where(live[:, None], math.nan), start, stop)
        assert_close(got, (*accs, torch.tensor(count, dtype=i32), torch.full((32,), 7.0)), rtol=0, atol=0)


def test_a_loop_that_carries_nothing(find):
    @wave.kernel
    def panels(a: Memory[M, K], b: Memory[N, K], out: Memory[M, N]):
        @wave.reduction(N, step=STEP)
        def _():
            wave.write(wave.mma(read(a), read(b), dim=K), out)

    a, b, out = whole_numbers(32, 32), whole_numbers(5 * STEP + 8, 32), torch.zeros(32, 5 * STEP + 8)
    assert fetches_ahead(panels.compile(a, b, out), find)
    panels.simulate(a, b, out)
    assert torch.equal(out, a.float() @ b.float().T)


def test_a_pipelined_loop_inside_another():
    @wave.kernel
    def squares(a: Memory[G, M, K], b: Memory[G, N, K]):
        @wave.reduction(G, [Register[M, N, f32](0)], step=1)
        def total(so_far):
            @wave.reduction(K, [Register[G, M, N, f32](0)], step=STEP)
            def product(acc):
                return wave.mma(read(a), read(b), acc)

            return wave.sum(product * product, so_far, dim=G)

        return total

    a, b = whole_numbers(2, 3, 64, 4 * STEP)
    assert torch.equal(squares.simulate(a, b).result, (a.float() @ b.float().mT).square().sum(0))


def test_shared_memory_that_is_too_full_to_fetch_ahead():
    @wave.kernel([wave.WorkgroupConstraint(M, 64), wave.WorkgroupConstraint(G, 128)])
    def chain(a: Memory[M, K, SHARED, f16], b: Memory[K, N, SHARED, f16], c: Memory[N, G, SHARED, f16]):
        @wave.reduction(N, [Register[M, G, f32](0)], step=64)
        def total(so_far):
            @wave.reduction(K, [Register[M, N, f32](0)], step=224)
            def product(acc):
                return wave.mma(read(a), read(b), acc)

            return wave.mma(product.to(f16), read(c), so_far)

        return total

    a, b, c = whole_numbers(64, 448), whole_numbers(448, 128), whole_numbers(128, 128)
    assert torch.equal(chain(a, b, c), a.float() @ b.float() @ c.float())


def test_what_the_loop_writes_is_not_read_ahead():
    @wave.kernel
    def powers(a: Memory[M, K], b: Memory[N, K], steps: Memory[G]):
        @wave.reduction(G, [Register[M, N, f32](0)], step=1)
        def total(so_far):
            product = wave.mma(read(a), read(b), so_far, dim=K)
            wave.write(read(a) + wave.sum(read(steps), dim=G), a)
            return product

        return total

    (a, b), steps = whole_numbers(2, 32, 32), torch.ones(4).half()
    want = sum((a.float() + i) @ b.float().T for i in range(4))
    assert torch.equal(powers(a, b, steps), want)


def test_only_nvidia_copies_past_the_registers(target, stages, find):
    program = stages(carrying, whole_numbers(32, 256), whole_numbers(256, 32), 0, 0)["pipelining"]
    assert bool(find(program, AsyncStore)) == (target == "sim:sm_80")


def test_a_depth_that_ends_within_a_vector_reads_no_other_slot():
    @wave.kernel
    def peaks(a: Memory[K, M], b: Memory[K, N]):
        @wave.reduction(N, [Register[M, f32](-math.inf)], step=64)
        def peak(before):
            return wave.max(wave.mma(read(a), read(b) + 1, dim=K), before, dim=N)

        return peak

    a, b = whole_numbers(5, 64), whole_numbers(5, 256)
    assert torch.equal(peaks(a, b), (a.float().T @ (b.float() + 1)).amax(1))
