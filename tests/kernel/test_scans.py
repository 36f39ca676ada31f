"""`scan` and `cumsum`."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, index, read

M, N = wave.symbols("M N")


def affine(left, right):
    """Composes x -> a * x + b, which does not commute."""
    return left[0] * right[0], left[1] * right[0] + right[1]


@pytest.mark.parametrize("dynamic", [[], [M, N]], ids=["static", "dynamic"])
def test_running_sums_along_and_across_memory(dynamic, assert_same):
    @wave.kernel(dynamic=dynamic)
    def sums(x: Memory[M, N]):
        return wave.cumsum(read(x), dim=N), wave.cumsum(read(x).to(wave.bf16), dim=M)

    x = torch.randint(-100, 100, (19, 301), dtype=torch.int8)
    assert_same(sums(x), (x.cumsum(1), x.cumsum(0).bfloat16()))


def test_pairs_are_combined_in_order(assert_same):
    @wave.kernel
    def recur(a: Memory[N], b: Memory[M, N], cap: Memory[M]):
        capped = wave.scan(lambda x, y: wave.minimum(wave.maximum(x, y), read(cap)), read(b), dim=N)
        return *wave.scan(affine, (read(a), read(b)), dim=N), capped

    a = torch.randint(50, (270,), dtype=torch.int32) * 2 + 1
    b, cap = torch.randint(1000, (3, 270), dtype=torch.int32), torch.tensor([999, 990, 2000]).int()
    want = b.clone()
    for n in range(1, 270):
        want[:, n] += want[:, n - 1] * a[n]
    capped = torch.cat([b[:, :1], b.cummax(1).values.minimum(cap[:, None])[:, 1:]], 1)
    assert_same(recur(a, b, cap), (a.cumprod(0, dtype=torch.int32).expand(3, -1), want, capped))


def test_padding_never_enters_a_scan_in_a_loop(assert_near):
    @wave.kernel
    def suffixes(x: Memory[M, N], out: Memory[M, N]):
        @wave.reduction(N, init_args=[Register[M, f32](0)], start=index(M) * 37, stop=N - index(M))
        def _(before):
            wave.write(wave.cumsum(read(x), dim=N) + before, out)
            return wave.sum(read(x), before, dim=N)

    rows, columns = torch.arange(5)[:, None], torch.arange(140)
    live = (columns >= rows * 37) & (columns < 140 - rows)
    x, out = torch.rand(5, 140).where(live, math.nan), torch.zeros(5, 140)
    suffixes(x, out)
    assert_near(out, x.double().nan_to_num().cumsum(1) * live)


def test_a_scan_is_written_as_it_goes(target, assert_same):
    @wave.kernel
    def running(x: Memory[M, N], out: Memory[M, N]):
        total = wave.cumsum(wave.read(x), dim=N)
        wave.write(total + wave.read(x) * wave.index(M), out, mask=total != 3)

    x = torch.randint(-2, 3, (3, 300_001 if target == "cpu" else 1500)).float()
    out, total = torch.full(x.shape[::-1], 0.5).T, x.cumsum(1)
    running(x, out)
    assert_same(out, (total + x * torch.arange(3)[:, None]).where(total != 3, 0.5))
