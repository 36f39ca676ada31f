"""A kernel that reads a tensor from outside keeps its place among a graph's writes to that tensor."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")
TABLE = torch.zeros(4)


@wave.kernel
def shift(x: Memory[N]):
    return wave.read(x) + wave.read(wave.constant(TABLE, [N]))


@wave.kernel
def shift_in_place(x: Memory[N]):
    wave.write(wave.read(x) + float(TABLE[0]), x)


shift.register_backward(lambda grad: grad)


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return shift(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


def overwritten(x):
    x = x.detach()
    shift_in_place(x)
    return x


CALLS = {
    "plain": shift,
    "writing": overwritten,
    "in a Function": Shift.apply,
    "in a checkpoint": lambda x: checkpoint(shift, x, use_reentrant=False),
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    TABLE.zero_()


@pytest.mark.parametrize("call", CALLS)
def test_a_later_write_comes_after_the_call(call):
    def model(x):
        result = CALLS[call](x * 2)
        TABLE.add_(x.detach())  # Inductor would fuse this with the product, which reads `x` too
        return result

    run, x = torch.compile(model, fullgraph=True), torch.ones(4, requires_grad=True)
    results = [run(x) for _ in range(2)]
    assert [result[0] for result in results] == [2, 3]
    if call != "writing":
        assert_close(torch.autograd.grad(results[1].sum(), x)[0], 2 * x)


@pytest.mark.parametrize("call", CALLS)
def test_an_earlier_write_comes_before_the_call(call):
    def model(x):
        TABLE.add_(1)
        return CALLS[call](x * 2)

    run, x = torch.compile(model, backend="aot_eager"), torch.ones(4, requires_grad=True)
    assert [run(x)[0] for _ in range(2)] == [3, 4]


class Counting(torch.nn.Module):
    """Its kernel reads `table`. It adds to one buffer before the call, and to `table` after it."""

    def __init__(self, first):
        super().__init__()
        self.first = first
        self.register_buffer("table", TABLE)
        self.register_buffer("unread", torch.zeros(4))

    def forward(self, x):
        getattr(self, self.first).add_(1)
        result = shift(x)
        self.table.add_(x)
        return result


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_may_write_the_tensor_only_after_the_call(strict):
    x = torch.ones(4)
    run = torch.export.export(Counting("unread"), (x,), strict=strict).run_decompositions().module()
    assert [run(x)[0] for _ in range(2)] == [1, 2]
    with pytest.raises(Exception, match="pass that to the kernel as an argument"):
        torch.export.export(Counting("table"), (x,), strict=strict)
