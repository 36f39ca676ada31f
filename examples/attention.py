"""Flash attention: one loop carries three values of two shapes, and the scores never reach memory."""

from functools import partial

import torch
from timing import report

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

B, H, M, N, D = wave.symbols("B H M N D")
LOWEST = torch.finfo(f32).min


@wave.kernel
def attention(
    q: Memory[B, H, M, D], k: Memory[B, H, N, D], v: Memory[B, H, N, D], is_causal: wave.constexpr = False
):
    start = [Register[B, H, M, f32](LOWEST), Register[B, H, M, f32](0), Register[B, H, M, D, f32](0)]

    @wave.reduction(N, init_args=start, stop=wave.index(M) + 1 if is_causal else None)
    def online(peak, total, acc):
        scores = wave.mma(wave.read(q), wave.read(k), dim=D) * D**-0.5
        new_peak = wave.max(scores, peak, dim=N)
        weights, decay = wave.exp(scores - new_peak), wave.exp(peak - new_peak)
        total = wave.sum(weights, total * decay, dim=N)
        return new_peak, total, wave.mma(weights.to(v.dtype), wave.read(v), acc * decay)

    _, total, acc = online
    return (acc / total).to(q.dtype)


if __name__ == "__main__":
    q, k, v = torch.randn(3, 1, 8, 1024, 64)
    for title, is_causal in [("flash attention", False), ("causal attention", True)]:
        ours = partial(attention, q, k, v, is_causal=is_causal)
        theirs = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=is_causal)
        torch.testing.assert_close(ours(), theirs())
        report(f"{title} 8x1024x64", (ours() - theirs()).abs().max().item(), ours, theirs)
