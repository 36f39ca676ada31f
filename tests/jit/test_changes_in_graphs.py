"""A kernel under torch.compile sees what the compiled function changed before the call."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read

(N,) = wave.symbols("N")
X = torch.ones(3)
SHIFT = 0.0


def raise_shift():
    global SHIFT
    SHIFT = SHIFT + 1


class Layer(torch.nn.Module):
    def __init__(self, change):
        super().__init__()
        self.register_buffer("table", torch.zeros(3))
        self.register_buffer("unread", torch.zeros(3))
        self.change, self.shift, self.shifts, self.calls = change, 0.0, [0.0], 0
        self.options = type("Options", (), {"shift": 0.0})()

        @wave.kernel
        def add(x: Memory[N], options: wave.constexpr, sign: wave.constexpr):
            shift = SHIFT + self.shift + self.shifts[0] + options.shift
            return read(x) + read(wave.constant(self.table, [N])) + sign * shift

        self.add = add

    def forward(self, x):
        self.change(self)
        return self.add(x, self.options, 1)


CHANGES = {
    "tensor": lambda layer: layer.table.add_(1),
    "view of a tensor": lambda layer: layer.table[:2].add_(1),
    "tensor's data": lambda layer: layer.table.data.add_(1),
    "buffer replaced": lambda layer: setattr(layer, "table", layer.table + 1),
    "attribute": lambda layer: setattr(layer, "shift", layer.shift + 1),
    "item": lambda layer: layer.shifts.insert(0, layer.shifts[0] + 1),
    "constexpr": lambda layer: setattr(layer.options, "shift", layer.options.shift + 1),
    "global": lambda layer: raise_shift(),
}


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setitem(globals(), "SHIFT", 0.0)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_comes_before_the_call(change):
    model = torch.compile(Layer(CHANGES[change]), backend="aot_eager")
    assert [model(X)[0] for _ in range(2)] == [2, 3]


def test_a_write_in_inference_mode_does_too():
    with torch.inference_mode():
        model = torch.compile(Layer(CHANGES["tensor"]), backend="aot_eager")
        assert [model(X)[0] for _ in range(2)] == [2, 3]


def test_a_change_to_something_else_leaves_the_graph_whole():
    def change(layer):
        layer.unread.add_(1)
        layer.calls += 1

    layer = Layer(change)
    layer.table += 1
    assert torch.compile(layer, backend="aot_eager", fullgraph=True)(X)[0] == 2
