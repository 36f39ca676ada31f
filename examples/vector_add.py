"""Tutorial 1: vector add, and what fusing buys.

A kernel is a Python function over named dimensions. It has no pointers, program ids or masks: `wave.read(x)`
stands for all of `x`, and the compiler divides that among threads and vectors, whatever the size.

PyTorch makes a pass over memory for each operator. A kernel makes one, however many it has.
"""

import torch

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")


# Arguments that name the same dimension must agree on its size. What is returned becomes a new tensor.
@wave.kernel
def add(x: Memory[N], y: Memory[N]):
    return wave.read(x) + wave.read(y)


# A kernel can also write into an argument. A new value of a scalar does not compile it again.
@wave.kernel
def scaled_add_relu(x: Memory[N], y: Memory[N], alpha: float, out: Memory[N]):
    wave.write(wave.maximum(wave.read(x) + alpha * wave.read(y), 0), out)


if __name__ == "__main__":
    x, y, out = torch.randn(3, 4_000_003)

    # The first call compiles. Later ones, and later processes, find the code again.
    assert torch.equal(add(x, y), x + y)
    scaled_add_relu(x, y, 0.5, out)
    torch.testing.assert_close(out, (x + 0.5 * y).relu())

    # With no reference at hand, the interpreter is one: it runs the same function in PyTorch.
    wave.testing.check(scaled_add_relu, x, y, 0.5, out)

    print("relu(x + alpha * y) of 4 million elements")
    calls = {
        "Wave": lambda: scaled_add_relu(x, y, 0.5, out),
        "PyTorch": lambda: torch.add(x, y, alpha=0.5, out=out).relu_(),
    }
    for name, seconds in wave.testing.bench(calls, rounds=3).items():
        print(f"  {name:10}{seconds * 1e3:7.2f} ms")
