"""Which kernels are split by their results, and what the launches hand on."""

import pytest
import several_results as kernels
import torch
from several_results import B, D, E, K, M, N, arguments

import wave_dsl as wave
from wave_dsl import Memory, mma, read
from wave_dsl.ops.loop import Reduction

SIZES = {"B": 3, "M": 1500, "N": 1200, "K": 700, "D": 64, "E": 48, "T": 90}


def on_meta(shape, name):
    return torch.empty(shape, device="meta", dtype=torch.int64 if name == "labels" else torch.float32)


def launches(kernel, target="cpu", **sizes):
    compiled = kernel.with_options(target=target).compile(*arguments(kernel, on_meta, **SIZES | sizes))
    return compiled._jit.launches


def grids(kernel, **sizes):
    return ["".join(spread.dim for spread in x.plan.grid) for x in launches(kernel, **sizes)]


def handed_on(kernel, **sizes):
    partials = (buffer for x in launches(kernel, "cuda:sm_80", **sizes) for buffer in x.partials)
    return sorted("".join(x.dims) for x in partials if x.name.endswith("handed on"))


@pytest.mark.parametrize(
    "kernel,wanted",
    [
        (kernels.of_product, ["MK", "KN"]),
        (kernels.of_product.with_options(dynamic=[M, N, K]), ["MK", "KN"]),
        (kernels.product_then_scatter, ["NK", "NMK"]),  # the scatter's workgroups own ranges of N
        (kernels.summed_area, ["M", "N"]),
    ],
    ids=["product", "dynamic", "scatter", "scans"],
)
def test_each_launch_spreads_what_the_other_reduces(kernel, wanted):
    assert grids(kernel) == wanted


def test_a_recurrence_keeps_the_batch_that_its_result_is_summed_over():
    assert "B" in grids(kernels.summed_recurrence, N=100, T=200)[0]


@pytest.mark.parametrize(
    "kernel,wanted",
    [
        (kernels.of_product, []),
        (kernels.of_activated_product, ["MN"]),
        (kernels.of_norm, ["M"]),
        (kernels.of_attention, ["BM"] * 3),
        (kernels.of_attention.with_options(dynamic=[B, M, N, D, E]), ["BM"] * 3),
        (kernels.of_bias_and_slope, ["BM"] * 4),
        (kernels.step_in_place, ["KN"]),
    ],
    ids=["product", "costly factor", "norm", "attention", "dynamic", "bias", "overwritten"],
)
def test_costly_values_are_handed_on_and_large_ones_are_not(kernel, wanted):
    assert handed_on(kernel) == wanted


@pytest.mark.parametrize(
    "dtype,wanted", [(torch.float32, ["result 0"] * 2), (torch.float16, ["zeros 0", "zeros 0", "result 0"])]
)
def test_atomics_add_to_the_product_that_their_sum_would_be_added_to(dtype, wanted):
    tensors = arguments(kernels.scatter_then_product, on_meta, **SIZES)
    found = kernels.scatter_then_product.compile(*tensors, dtype)._jit.launches
    assert [buffer.name for x in found for buffer in x.interface.written] == wanted


def test_a_small_kernel_stays_whole():
    assert grids(kernels.of_product, M=300, N=300, K=8) == ["K"]


def test_a_grid_that_the_user_gives_is_kept():
    assert grids(kernels.of_attention.with_options(constraints=[wave.WorkgroupConstraint(B, 1)])) == ["B"]


@wave.kernel
def normalized_product(a: Memory[M, K], b: Memory[K, N]):
    product = mma(read(a), read(b), dim=K)
    return product / wave.sum(product, dim=N)


@wave.kernel
def two_layers(x: Memory[M, K], up: Memory[K, N], down: Memory[N, K]):
    return mma(wave.tanh(mma(read(x), read(up), dim=K)), read(down), dim=N)


@wave.kernel
def probabilities(q: Memory[B, M, D], k: Memory[B, N, D]):
    weights = wave.exp(mma(read(q), read(k), dim=D))
    return weights / wave.sum(weights, dim=N)


@pytest.mark.parametrize("kernel", [normalized_product, two_layers, probabilities])
def test_a_row_and_its_reductions_stay_together(kernel):
    assert len(grids(kernel)) == 1


def test_small_updates_are_added_up_before_they_meet_a_large_weight():
    @wave.kernel
    def step(table: Memory[N, D], updates: Memory[M, D], rows: Memory[M]):
        total = wave.zeros((N, D), table.dtype)
        wave.atomic_add(read(updates), total, at={N: read(rows)})
        return read(table) + read(total)

    tensors = torch.ones(16, 128), torch.full((2**16, 128), 2.0**-26), torch.arange(2**16) % 16
    assert step.with_options(target="cpu")(*tensors).unique().tolist() == [1 + 2.0**-14]


def test_a_gate_s_scan_goes_first_so_that_attention_gets_its_loop(find):
    @wave.kernel
    def forgetting(q: Memory[B, M, D], k: Memory[B, N, D], gates: Memory[B, N]):
        kept = wave.cumsum(read(gates), dim=N)
        scores = mma(read(q), read(k), dim=D) + wave.rename(kept, {N: M}) - kept
        return mma(wave.where(wave.index(N) <= wave.index(M), wave.exp(scores), 0), read(k), dim=N)

    *_, last = launches(forgetting, N=1500)
    assert [loop.bound_dims for loop in find(last.stages["formulas"], Reduction)] == [("M",)]
