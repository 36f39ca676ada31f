"""Sums along different dimensions of one large product, or of one tensor, share a sweep over it."""

from math import inf, nan

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, f32, index, mma, read, where
from wave_dsl.backends.cpu.passes import crossings, row_sweeps
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.mma import Mma

B, D, G, M, N = wave.symbols("B D G M N")


@pytest.fixture(autouse=True)
def two_processors(monkeypatch):
    for module in crossings, row_sweeps:
        monkeypatch.setattr(module, "processors", lambda: 2)


@wave.kernel
def both_ways(q: Memory[B, G, M, D], k: Memory[B, N, D], lengths: Memory[B], mask: wave.constexpr):
    weights = wave.exp(mma(read(q), read(k), dim=D) / D)
    weights = where(mask(index(M), index(N), read(lengths)), weights, 0)
    factor = weights.to(q.dtype)
    return mma(factor, read(k), dim=N), mma(factor, read(q), dim=(G, M)) * 2, wave.sum(weights, dim=N)


def window(m, n, length):
    return (n <= m) & (m - n < 70) & (n < length)


def scattered(m, n, length):
    return (m + n) % 3 == 0


def inputs(batch=2, groups=1, rows=211, columns=173, dtype=f32):
    q, k = torch.randn(batch, groups, rows, 24), torch.randn(batch, columns, 24)
    return q.to(dtype), k.to(dtype), torch.randint(100, 150, (batch,))


def reference(q, k, lengths, mask):
    q, k = q.double(), k.double()
    seen = mask(torch.arange(q.shape[2])[:, None], torch.arange(k.shape[1]), lengths.view(-1, 1, 1, 1))
    weights = (q @ k[:, None].mT / 24).exp() * seen
    return weights @ k[:, None], (weights.mT @ q).sum(1) * 2, weights.sum(3)


def programs(kernel, *arguments):
    return [launch.stages["launches"] for launch in kernel.compile(*arguments)._jit.launches]


def count_scores(find, kernel, *arguments):
    return sum(op.contracted == ("D",) for x in programs(kernel, *arguments) for op in find(x, Mma))


@pytest.mark.parametrize(
    "shape,mask,dynamic",
    [
        ({}, window, []),
        ({"batch": 1, "groups": 3}, window, [M, N]),
        pytest.param(
            {"batch": 3, "groups": 2, "rows": 40, "columns": 500}, scattered, [], marks=pytest.mark.slow
        ),
    ],
    ids=["by batch", "in parts", "short rows"],
)
def test_the_product_is_computed_once(shape, mask, dynamic, find):
    kernel, arguments = both_ways.with_options(dynamic=dynamic), (*inputs(**shape), mask)
    assert count_scores(find, kernel, *arguments) == 1
    torch.testing.assert_close(
        kernel(*arguments), reference(*arguments), rtol=1e-4, atol=1e-4, check_dtype=False
    )


def test_rows_that_the_masks_leave_out_may_hold_anything():
    q, k, lengths = inputs()
    want = both_ways(q, k, lengths, window)
    k[:, 150:] = torch.tensor([nan, inf] * 12)
    torch.testing.assert_close(both_ways(q, k, lengths, window), want, rtol=0, atol=0)


def test_masks_bound_the_inner_loop(find):
    loops = [x for program in programs(both_ways, *inputs(), window) for x in find(program, Reduction)]
    assert [loop.covers_dim for loop in loops] == [True, False]


def test_the_threads_change_no_bit(set_threads):
    kernel, arguments = both_ways.with_options(dynamic=[M, N]), (*inputs(1, 3, 700, 600), window)
    results = [(set_threads(n), kernel(*arguments))[1] for n in (1, 3)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_with_too_many_processors_each_sum_has_a_launch(find, monkeypatch):
    monkeypatch.setattr(crossings, "processors", lambda: 64)
    assert count_scores(find, both_ways.with_options(), *inputs(), window) == 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(dtype):
    wave.testing.check(both_ways, *inputs(dtype=dtype), window, rtol=4 * torch.finfo(dtype).eps + 1e-11)


@pytest.mark.slow
def test_a_sum_that_is_scattered_into_afterwards(find):
    @wave.kernel
    def of_loss(x: Memory[M, D], w: Memory[N, D], labels: Memory[M]):
        weights, of_w = wave.exp(mma(read(x), read(w), dim=D) / D), wave.zeros((N, D), f32)
        weights = weights / wave.sum(weights, dim=N)
        wave.write(mma(weights, read(x), dim=M), of_w)
        wave.atomic_add(-read(x), of_w, at={N: read(labels)})
        return mma(weights, read(w), dim=N) - read(w, at={N: read(labels)}), of_w

    arguments = torch.randn(201, 300), torch.randn(900, 300), torch.randint(0, 900, (201,))
    assert count_scores(find, of_loss, *arguments) == 2  # once more for the rows' totals
    wave.testing.check(of_loss, *arguments)


@wave.kernel
def rows_and_columns(grad: Memory[B, M, N], x: Memory[B, M, N], per_batch: wave.constexpr):
    scaled = read(x) / wave.max(abs(read(x)), dim=N)
    return scaled + read(grad), wave.sum(read(grad) * scaled, dim=M if per_batch else (B, M))


@pytest.mark.parametrize(
    "per_batch,dynamic",
    [(False, [B, M]), pytest.param(True, [], marks=pytest.mark.slow)],
    ids=["all", "per batch"],
)
def test_columns_are_summed_in_the_pass_that_writes_the_rows(per_batch, dynamic):
    kernel, arguments = (
        rows_and_columns.with_options(dynamic=dynamic),
        (*torch.randn(2, 3, 701, 403), per_batch),
    )
    reading = [x for x in programs(kernel, *arguments) if any(buffer.name == "x" for buffer in x.buffers())]
    assert len(reading) == 1
    wave.testing.check(kernel, *arguments)
    if dynamic:  # most parts are empty
        wave.testing.check(kernel, *torch.randn(2, 2, 17, 403), per_batch)


def test_a_table_that_is_multiplied_and_looked_up_gets_its_gradient_in_place():
    @wave.kernel
    def loss(x: Memory[M, D], w: Memory[N, D], labels: Memory[M]):
        chosen = wave.sum(read(x) * read(w, at={N: read(labels)}), dim=D)
        return wave.log(wave.sum(wave.exp(mma(read(x), read(w), dim=D)), dim=N)) - chosen

    grad, x, w, labels = (
        torch.randn(99),
        torch.randn(99, 40),
        torch.randn(900, 40) / 6,
        torch.randint(9, [99]),
    )
    launches = loss.backward.compile(grad, x, w, labels)._jit.launches
    assert [buffer for launch in launches for buffer in launch.partials if buffer.dims == ("N", "D")] == []
    wide = [tensor.double().requires_grad_() for tensor in (x, w)]
    exact = torch.nn.functional.cross_entropy(wide[0] @ wide[1].T, labels, reduction="none")
    want = torch.autograd.grad(exact, wide, grad.double())
    torch.testing.assert_close(
        loss.backward(grad, x, w, labels), want, rtol=1e-4, atol=1e-5, check_dtype=False
    )


@wave.kernel
def with_bias(q: Memory[B, G, M, D], k: Memory[B, G, N, D], bias: Memory[G, M, N]):
    weights = where(index(N) <= index(M), wave.tanh(mma(read(q), read(k), dim=D) + read(bias)), 0)
    return mma(weights, read(k), dim=N), mma(weights, read(q), dim=M), wave.sum(weights, dim=B)


@pytest.mark.parametrize("batch,heads", [(3, 2), pytest.param(1, 3, marks=pytest.mark.slow)])
def test_a_result_as_large_as_the_product_joins_the_sweep(batch, heads, find):
    arguments = *torch.randn(2, batch, heads, 190, 12), torch.randn(heads, 190, 190)
    assert count_scores(find, with_bias.with_options(), *arguments) == 1
    wave.testing.check(with_bias.with_options(), *arguments)


def test_sums_that_outgrow_the_cache_are_fetched_ahead():
    def prefetches(width):
        q, k = torch.empty(2, 1, 1024, width), torch.empty(2, 1024, width)
        kernel = both_ways.with_options(target="cpu")
        return kernel.compile(q, k, torch.tensor([9, 9]), scattered).mlir.count("prefetch")

    assert prefetches(4096) > prefetches(264)
