"""Softmax, twice: on whole rows, and online, with a loop that carries two values."""

import torch
from timing import report

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

M, N = wave.symbols("M N")
LOWEST = torch.finfo(f32).min  # finite, so that a tile of -inf gives no NaN


@wave.kernel
def whole_row_softmax(x: Memory[M, N], out: Memory[M, N]):
    row = wave.read(x).to(f32)
    weights = wave.exp(row - wave.max(row, dim=N))
    wave.write(weights / wave.sum(weights, dim=N), out)


@wave.kernel
def online_softmax(x: Memory[M, N], out: Memory[M, N]):
    @wave.reduction(N, init_args=[Register[M, f32](LOWEST), Register[M, f32](0)])
    def stats(peak, total):
        tile = wave.read(x).to(f32)
        new_peak = wave.max(tile, peak, dim=N)
        # What was summed so far was relative to the old peak.
        return new_peak, wave.sum(wave.exp(tile - new_peak), total * wave.exp(peak - new_peak), dim=N)

    peak, total = stats

    @wave.reduction(N)
    def _():
        wave.write(wave.exp(wave.read(x).to(f32) - peak) / total, out)


if __name__ == "__main__":
    x, out = 4 * torch.randn(4096, 4096), torch.empty(4096, 4096)
    want = x.softmax(1)
    for title, kernel in [("online softmax", online_softmax), ("whole-row softmax", whole_row_softmax)]:
        kernel(x, out.zero_())
        torch.testing.assert_close(out, want, rtol=1e-5, atol=1e-9)
        error = (out - want).abs().max().item()
        report(f"{title} 4096x4096", error, lambda k=kernel: k(x, out), lambda: torch.softmax(x, 1, out=out))
