"""Tutorial 3: a matrix product, and its constraints.

The kernel says what to compute. The schedule says how: which tile each workgroup takes, and how far a loop
steps. The compiler chooses one, constraints fix parts of it, and only speed and rounding depend on it.
"""

import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32

M, N, K = wave.symbols("M N K")


# Dimensions meet by name, so the same kernel takes `b` in either memory order.
@wave.kernel
def gemm(a: Memory[M, K], b: Memory[K, N]):
    @wave.reduction(K, init_args=[Register[M, N, f32](0)])
    def product(acc):
        # It sums over what the operands share and the accumulator lacks.
        return wave.mma(wave.read(a), wave.read(b), acc)

    return product.to(a.dtype)


# A tile is a number, or a symbol that `subs` gives a value. `autotune` searches those that are left open.
BLOCK_M, BLOCK_N, BLOCK_K = wave.symbols("BLOCK_M BLOCK_N BLOCK_K")
tiled_gemm = gemm.with_options(
    constraints=[
        wave.WorkgroupConstraint(M, BLOCK_M),
        wave.WorkgroupConstraint(N, BLOCK_N),
        wave.WaveConstraint(M, BLOCK_M / 2),  # two waves share a workgroup's rows
        wave.TilingConstraint(K, BLOCK_K),
    ],
    subs={BLOCK_M: 192, BLOCK_N: 128, BLOCK_K: 256},
)

if __name__ == "__main__":
    a, b = torch.randn(2, 1024, 1024)
    for kernel in (gemm, tiled_gemm):
        torch.testing.assert_close(kernel(a, b), a @ b, rtol=1e-4, atol=1e-3)

    print(tiled_gemm.explain(a, b))
    # To see what a GPU would do takes no GPU.
    print(gemm.with_options(target="cuda:sm_80").explain(a.half(), b.half()))

    print("GEMM of 1024 x 1024 x 1024")
    calls = {"default": lambda: gemm(a, b), "tiled": lambda: tiled_gemm(a, b), "PyTorch": lambda: a @ b}
    for name, seconds in wave.testing.bench(calls, rounds=3).items():
        print(f"  {name:10}{seconds * 1e3:7.2f} ms")
