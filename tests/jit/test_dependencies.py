"""A kernel is compiled again when, and only when, something that it reads has changed."""

import dataclasses
import functools
from types import ModuleType, SimpleNamespace

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")
X = torch.ones(3)

FACTOR = 2.0
KEYED = {"factor": 2.0}
OBJECT, MODULE = SimpleNamespace(factor=2.0), ModuleType("settings")
MODULE.factor = 2.0


class Settings:
    factor = 2.0

    def get(self):
        return self.factor


def helper():
    return FACTOR


class Layer(torch.nn.Module):
    def forward(self):
        return FACTOR

    @property
    def factor(self):
        return FACTOR


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 2.0


def factor_of(settings):
    return settings.factor


LAYERS, NORM, SLOTTED = [Layer()], torch.nn.LayerNorm(3, eps=2.0), Slotted()
INSTANCE, PARTIAL = Settings(), functools.partial(helper)

# How the kernel comes by its factor, and how that is changed.
CHANGES = {
    "global": (lambda: FACTOR, lambda patch: patch.setitem(globals(), "FACTOR", 3.0)),
    "global of a helper": (lambda: helper(), lambda patch: patch.setitem(globals(), "FACTOR", 3.0)),
    "global behind a partial": (lambda: PARTIAL(), lambda patch: patch.setitem(globals(), "FACTOR", 3.0)),
    "helper itself": (lambda: helper(), lambda patch: patch.setitem(globals(), "helper", lambda: 3.0)),
    "global of a module's forward": (
        lambda: LAYERS[0](),
        lambda patch: patch.setitem(globals(), "FACTOR", 3.0),
    ),
    "global of a property": (lambda: LAYERS[0].factor, lambda patch: patch.setitem(globals(), "FACTOR", 3.0)),
    "attribute read by a helper": (
        lambda: factor_of(OBJECT),
        lambda patch: patch.setattr(OBJECT, "factor", 3.0),
    ),
    "slot": (lambda: SLOTTED.factor, lambda patch: patch.setattr(SLOTTED, "factor", 3.0)),
    "attribute of a PyTorch layer": (lambda: NORM.eps, lambda patch: patch.setattr(NORM, "eps", 3.0)),
    "item of a dict": (lambda: KEYED["factor"], lambda patch: patch.setitem(KEYED, "factor", 3.0)),
    "module attribute": (lambda: MODULE.factor, lambda patch: patch.setattr(MODULE, "factor", 3.0)),
    "object attribute": (lambda: OBJECT.factor, lambda patch: patch.setattr(OBJECT, "factor", 3.0)),
    "attribute in a method": (lambda: INSTANCE.get(), lambda patch: patch.setattr(Settings, "factor", 3.0)),
}


def factor_in(kernel, *arguments):
    (factor,) = (n for n in (2, 3) if f"value={n}.0" in kernel.compile(X, *arguments).stages["trace"])
    return factor


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, monkeypatch, lowerings):
    factor, change = CHANGES[name]

    @wave.kernel
    def scale(x: Memory[N]):
        return wave.read(x) * factor()

    assert [factor_in(scale), factor_in(scale)] == [2, 2]
    change(monkeypatch)
    assert [factor_in(scale), factor_in(scale)] == [3, 3]
    assert len(lowerings) == 2


def test_a_change_behind_a_constexpr_function_is_seen(monkeypatch):
    @wave.kernel
    def scale(x: Memory[N], factor: wave.constexpr):
        return wave.read(x) * factor()

    assert (factor_in(scale, helper), factor_in(scale, lambda: 3.0)) == (2, 3)
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert factor_in(scale, helper) == 3


def test_a_repeated_call_sees_a_changed_closure_cell_list_and_global(monkeypatch, lowerings):
    first, rest = 1.0, []

    @wave.kernel
    def scale(x: Memory[N]):
        return wave.read(x) * (first + sum(rest)) * FACTOR

    assert scale(X)[0] == 2
    first = float("1")
    assert scale(X)[0] == 2 and len(lowerings) == 1
    first = 2.0
    assert scale(X)[0] == 4
    rest.append(1.0)
    assert scale(X)[0] == 6
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert scale(X)[0] == 9


@pytest.mark.parametrize("inference", [False, True])
def test_a_constant_follows_the_tensor_that_it_was_made_from(inference, lowerings):
    with torch.inference_mode(inference):
        table = torch.ones(3)

        @wave.kernel
        def doubled():
            return wave.read(wave.constant(table * 2, (N,)))

        assert [doubled().sum() for _ in range(2)] == [6, 6]
        table[0] = 5
        assert doubled().sum() == 14
    assert len(lowerings) == 2


def test_a_constant_made_outside_gives_its_size_before_it_is_read():
    table = wave.constant(torch.arange(3.0), (N,))

    @wave.kernel(target="interpret")
    def last():
        return wave.read(table, at={N: N - 1})

    assert last() == 2
    table = wave.constant(torch.arange(5.0), (N,))
    assert last.with_options(target="cpu")() == 4
