"""Tutorial 6: a kernel of your own in a training loop.

SwiGLU is two operators in PyTorch, which keeps the result of the first for the backward pass. One kernel
computes it here. Wave derives its backward, which gives both gradients from the inputs alone.
"""

import torch
import torch.nn.functional as F

import wave_dsl as wave
from wave_dsl import Memory

M, N = wave.symbols("M N")


@wave.kernel
def swiglu(gate: Memory[M, N], up: Memory[M, N]):
    x = wave.read(gate)
    return x * wave.sigmoid(x) * wave.read(up)


@wave.kernel
def rounded(x: Memory[M, N]):
    return wave.round(wave.read(x))


# Rounding has a gradient of zero. To let gradients pass straight through, attach a backward of your own. It
# asks by name for what it needs, may be a kernel, and returns a gradient for each tensor argument.
@rounded.register_backward
def straight_through(grad):
    return grad


def trainer(activation):
    """A function that takes a step towards `sin`, and gives its loss."""
    torch.manual_seed(0)
    x, first, second = torch.randn(2048, 16), torch.nn.Linear(16, 1024), torch.nn.Linear(512, 16)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=3e-3)

    def step():
        loss = F.mse_loss(second(activation(*first(x).chunk(2, 1))), x.sin())  # the halves are not copied
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


if __name__ == "__main__":
    # No dtype is declared, so the same kernel takes the f64 that gradcheck wants.
    gate, up = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(swiglu, (gate, up))
    assert torch.autograd.grad(rounded(gate).sum(), gate)[0].eq(1).all()

    calls = {"Wave": trainer(swiglu), "PyTorch": trainer(lambda gate, up: F.silu(gate) * up)}
    for step in range(31):
        ours, theirs = (call() for call in calls.values())
        assert abs(ours - theirs) < 1e-3 * theirs
        if step % 10 == 0:
            print(f"step {step:2}: a loss of {ours:.4f}, and {theirs:.4f} with PyTorch's operators")

    print("one step")
    for name, seconds in wave.testing.bench(calls, rounds=3).items():
        print(f"  {name:10}{seconds * 1e3:7.2f} ms")
