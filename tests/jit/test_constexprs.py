"""Two constexprs are the same only if their types and bits are, all the way down."""

import collections
import dataclasses
import decimal
import enum
import fractions
import math
import pathlib
import pickle

import numpy as np
import pytest
import sympy
import torch

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.jit.constexprs import constexpr_key

(N,) = wave.symbols("N")
X = torch.ones(3)

Pair = collections.namedtuple("Pair", "first second")
Mode = enum.IntEnum("Mode", "ADD")


@dataclasses.dataclass(frozen=True)
class Options:
    gain: object
    extra: object = dataclasses.field(default=None, compare=False)

    def get(self):
        return self.gain


@dataclasses.dataclass(unsafe_hash=True, slots=True)
class Knob:
    gain: object


class Metres(float):
    pass


def cyclic(gain):
    options = Options(gain, [])
    options.extra.append(options)
    return options


NESTINGS = {
    "bare": lambda x: x,
    "tuple": lambda x: (1, (x,)),
    "named tuple": lambda x: Pair(None, x),
    "frozenset": lambda x: frozenset([x]),
    "dataclass": lambda x: Options(Options((x,))),
    "slots": Knob,
    "field that is not compared": lambda x: Options(1, {"gain": [x]}),
    "method": lambda x: Options(x).get,
}

LOOKALIKES = [
    lambda: (2, 2.0),
    lambda: (1, True),
    lambda: (1, Mode.ADD),
    lambda: (0.0, -0.0),
    lambda: (float("nan"), -float("nan")),
    lambda: (complex(0, 0.0), complex(0, -0.0)),
    lambda: (Metres(0.0), Metres(-0.0)),
    lambda: (np.float32(0.0), np.float32(-0.0)),
    lambda: (np.float64(0.0), np.float64(-0.0)),
    lambda: (np.int8(2), np.int64(2)),
    lambda: (np.dtype("f4"), np.dtype("f8")),
    lambda: (decimal.Decimal("0"), decimal.Decimal("-0")),
    lambda: (fractions.Fraction(2), 2),
    lambda: (range(0), range(2, 2)),
    lambda: (torch.Size([2]), (2,)),
    lambda: (N + sympy.Integer(2), N + sympy.Float(2)),
]


@pytest.mark.parametrize("nesting", NESTINGS)
def test_lookalikes_differ_and_copies_do_not(nesting):
    for make in LOOKALIKES:
        keys, again = ([constexpr_key("c", NESTINGS[nesting](x)) for x in make()] for _ in range(2))
        assert keys[0] != keys[1] and keys == again and len({*keys, *again}) == 2, make()


def test_keys_of_awkward_values():
    assert constexpr_key("c", cyclic(2)) != constexpr_key("c", cyclic(2.0))
    key = constexpr_key("c", (Options(2.0), Mode.ADD, math.sqrt, cyclic))
    assert pickle.loads(pickle.dumps(key)) == key
    path = pathlib.PurePath("a")
    assert constexpr_key("c", path) == constexpr_key("c", path)


@wave.kernel
def _scale(x: Memory[N], options: wave.constexpr):
    return read(x) * options.gain


@pytest.fixture
def scale():
    return _scale.with_options()


def test_each_lookalike_has_its_own_result(scale, lowerings):
    x = torch.tensor([100], dtype=torch.int8)
    for _ in range(2):
        assert [scale(x, Options(gain)).item() for gain in (2, 2.0)] == [-56, 200]
    assert len(lowerings) == 2


@pytest.mark.parametrize("make", [Knob, type("Plain", (), {"__init__": Knob.__init__})])
def test_a_constexpr_that_changes(scale, make):
    first, second = make(2.0), make(2.0)
    assert [scale(X, first)[0], scale(X[1:], second)[0], scale(X[1:], second)[0]] == [2, 2, 2]
    second.gain = 3.0
    assert [scale(X[1:], second)[0], scale(X, first)[0]] == [3, 2]
    first.gain = 3.0
    assert scale(X, first)[0] == 3


def test_a_compiled_kernel_refuses_a_constexpr_that_has_changed(scale):
    knob = Knob(2.0)
    compiled = scale.compile(X, knob)
    knob.gain = 3.0
    assert compiled(X, Knob(2.0))[0] == 2
    with pytest.raises(wave.WaveError, match="was compiled for options="):
        compiled(X, knob)


def test_a_default_that_changes_after_an_equal_argument():
    default = Knob(2.0)

    @wave.kernel
    def scale(x: Memory[N], options: wave.constexpr = default):
        return read(x) * options.gain

    assert [scale(X, Knob(2.0))[0], scale(X)[0]] == [2, 2]
    default.gain = 3.0
    assert scale(X)[0] == 3


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: (x,), Options])
def test_lookalikes_under_torch_compile(nest):
    @wave.kernel
    def scale(x: Memory[N], options: wave.constexpr):
        return read(x) * (options[0] if type(options) is tuple else getattr(options, "gain", options))

    torch.compiler.reset()
    model = torch.compile(lambda x, options: scale(x, options), backend="aot_eager")
    x = torch.ones(3, dtype=torch.int8)
    for gain in (0.0, -0.0, 0, 1.5, 0.0, -0.0):
        got, want = model(x, nest(gain)), x * gain
        assert got.dtype == want.dtype and torch.equal(got.signbit(), want.signbit()), gain
