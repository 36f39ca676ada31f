"""A matrix product. Dimensions meet by name, so the same kernel takes `b` in either memory order."""

import torch
from timing import report

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

M, N, K = wave.symbols("M N K")


@wave.kernel
def gemm(a: Memory[M, K], b: Memory[K, N]):
    @wave.reduction(K, init_args=[Register[M, N, f32](0)])
    def product(acc):
        return wave.mma(wave.read(a), wave.read(b), acc)

    return product.to(a.dtype)


if __name__ == "__main__":
    a, b = torch.randn(2, 1024, 1024)
    got, want = gemm(a, b), a @ b
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    report("GEMM 1024x1024x1024", (got - want).abs().max().item(), lambda: gemm(a, b), lambda: a @ b)
