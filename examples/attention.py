"""Tutorial 4: flash attention.

Attention's scores grow with the square of the length. Here they never reach memory: one loop over the keys
carries the online softmax's peak and total, and the weighted sum of the values so far.

Causality is a bound on that loop, of each query's own. Tiles past it are skipped, and no mask is written.
The compiler makes this very loop of the plain formula too: docs/attention.md starts from that.
"""

from functools import partial

import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

B, H, M, N, D = wave.symbols("B H M N D")
LOWEST = torch.finfo(f32).min


# A constexpr is plain Python while the kernel is traced, and each of its values gets code of its own.
@wave.kernel
def attention(
    q: Memory[B, H, M, D], k: Memory[B, H, N, D], v: Memory[B, H, N, D], is_causal: wave.constexpr = False
):
    # What a loop carries may differ in dimensions and dtypes.
    start = [Register[B, H, M, f32](LOWEST), Register[B, H, M, f32](0), Register[B, H, M, D, f32](0)]

    @wave.reduction(N, init_args=start, stop=wave.index(M) + 1 if is_causal else None)
    def online(peak, total, acc):
        # B and H are in both operands and are not summed over, so they are batch dimensions.
        scores = wave.mma(wave.read(q), wave.read(k), dim=D) * D**-0.5
        new_peak = wave.max(scores, peak, dim=N)
        weights, decay = wave.exp(scores - new_peak), wave.exp(peak - new_peak)
        total = wave.sum(weights, total * decay, dim=N)
        return new_peak, total, wave.mma(weights.to(v.dtype), wave.read(v), acc * decay)

    _, total, acc = online
    return (acc / total).to(q.dtype)


if __name__ == "__main__":
    q, k, v = torch.randn(3, 1, 8, 1024, 64)
    for is_causal in (False, True):
        ours = partial(attention, q, k, v, is_causal=is_causal)
        theirs = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=is_causal)
        torch.testing.assert_close(ours(), theirs())

        print(f"{'causal' if is_causal else 'full'} attention of 8 x 1024 x 64")
        for name, seconds in wave.testing.bench({"Wave": ours, "PyTorch": theirs}, rounds=3).items():
            print(f"  {name:10}{seconds * 1e3:7.2f} ms")
