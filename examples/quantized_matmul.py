"""Tutorial 5: a product with 4-bit weights.

Decoding a token reads every weight once, so its speed is that of memory. Weights of four bits are an eighth
of the bytes of f32, provided that they are unpacked in registers, on their way into the product.

Two weights share a byte, and 128 share a scale. `wave.split` names those parts of K, and moves no data.
"""

import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i32, u8

M, N, K, GROUP, BYTE = wave.symbols("M N K GROUP BYTE")
GROUP_SIZE = 128


@wave.kernel
def int4_matmul(x: Memory[M, K], packed: Memory[N, GROUP, BYTE, u8], scales: Memory[N, GROUP]):
    HALF = wave.dim("HALF", 2)  # no tensor has this dimension, so the kernel gives it its size
    inputs = wave.split(x, K, (GROUP, BYTE, HALF))

    @wave.reduction(GROUP, init_args=[Register[M, N, f32](0)])
    def product(acc):
        # The shift has the dimension HALF, so each byte becomes two values.
        bits = (wave.read(packed).to(i32) >> (4 * wave.index(HALF)).to(i32)) & 15
        weights = (bits.to(f32) - 8) * wave.read(scales)
        return wave.mma(wave.read(inputs), weights, acc)  # over GROUP, BYTE and HALF at once

    return product


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The packed weights, their scales, and the weights that those stand for."""
    groups = weight.unflatten(1, (-1, GROUP_SIZE))
    scales = groups.abs().amax(-1) / 7
    levels = (groups / scales[..., None]).round()
    bits = (levels + 8).to(torch.uint8)
    return bits[..., 0::2] | bits[..., 1::2] << 4, scales, (levels * scales[..., None]).flatten(1)


if __name__ == "__main__":
    x = torch.randn(1, 4096)
    packed, scales, weight = quantize(torch.randn(4096, 4096))
    torch.testing.assert_close(int4_matmul(x, packed, scales), x @ weight.T, rtol=1e-4, atol=1e-3)

    print("one token times 4096 x 4096 weights")
    calls = {"Wave, 4 bits": lambda: int4_matmul(x, packed, scales), "PyTorch, f32": lambda: x @ weight.T}
    for name, seconds in wave.testing.bench(calls, rounds=3).items():
        print(f"  {name:14}{seconds * 1e3:7.2f} ms")
