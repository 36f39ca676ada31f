"""Which kernels are cut into several launches."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read

M, N = wave.symbols("M N")
LONG = torch.empty(1, 1 << 22, device="meta")


@wave.kernel
def row_sums(x: Memory[M, N]):
    return wave.sum(read(x), dim=N)


@wave.kernel
def softmax(x: Memory[M, N]):
    weights = wave.exp(read(x) - wave.max(read(x), dim=N))
    return weights / wave.sum(weights, dim=N)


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
        (softmax, LONG, 3),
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
