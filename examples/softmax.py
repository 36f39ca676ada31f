"""Tutorial 2: softmax, on whole rows and then online, with a loop that carries two values.

A reduction takes a dimension away, and values broadcast by name, so the textbook formula is a kernel already.
It keeps a whole row at hand. The online form keeps only a tile, and two running values. That is what flash
attention builds on.
"""

import torch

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
    # The function runs once for each tile of N. It takes one argument for each of init_args, and returns
    # their next values. Inside it, a read gives the current tile.
    @wave.reduction(N, init_args=[Register[M, f32](LOWEST), Register[M, f32](0)])
    def stats(peak, total):
        tile = wave.read(x).to(f32)
        new_peak = wave.max(tile, peak, dim=N)
        # What was summed so far was relative to the old peak.
        return new_peak, wave.sum(wave.exp(tile - new_peak), total * wave.exp(peak - new_peak), dim=N)

    # The function's name has become the loop's results: unpack it, or index it.
    peak, total = stats

    # A loop that carries nothing runs for its writes.
    @wave.reduction(N)
    def _():
        wave.write(wave.exp(wave.read(x).to(f32) - peak) / total, out)


if __name__ == "__main__":
    x, out = 4 * torch.randn(4096, 4096), torch.empty(4096, 4096)
    for kernel in (whole_row_softmax, online_softmax):
        kernel(x, out.zero_())
        torch.testing.assert_close(out, x.softmax(1), rtol=1e-5, atol=1e-9)

    print("softmax of 4096 x 4096")
    calls = {
        "whole rows": lambda: whole_row_softmax(x, out),
        "online": lambda: online_softmax(x, out),
        "PyTorch": lambda: torch.softmax(x, 1, out=out),
    }
    for name, seconds in wave.testing.bench(calls, rounds=3).items():
        print(f"  {name:12}{seconds * 1e3:7.2f} ms")
