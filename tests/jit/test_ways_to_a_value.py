"""A call gives what a fresh trace would, however the function came by a value."""

import argparse
import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import math
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from scaling import scaled_by, with_buffer

X = torch.ones(3)
GAIN = 2.0

WAYS = {}


def way(is_guarded):
    """A case gives a function that returns 2, and one that makes it return 3."""
    return lambda case: WAYS.setdefault(case.__name__, (case, is_guarded))


guarded, traced_again = way(True), way(False)


def setting(owner, name, value=3.0):
    return lambda: setattr(owner, name, value)


def storing(owner, key, value=3.0):
    return lambda: operator.setitem(owner, key, value)


@guarded
def buffer_after_loading():
    layer = with_buffer()
    return lambda: float(layer.gain), lambda: layer.load_state_dict({"gain": torch.tensor(3.0)})


@guarded
def buffer_replaced():
    layer = with_buffer()
    return lambda: layer.gain.item(), setting(layer, "gain", torch.tensor(3.0))


@guarded
def buffer_by_a_computed_name():
    layer, name = with_buffer(), "ga"
    return lambda: getattr(layer, name + "in").item(), lambda: layer.gain.data.fill_(3)


@guarded
def parameters_of_a_model():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.constant_(model[0].weight, 2)
    return lambda: next(model.parameters()).tolist()[0][0], lambda: model[0].weight.data.fill_(3)


@guarded
def hook_of_a_layer():
    layer = torch.nn.Identity()
    return lambda: layer(2.0), lambda: layer.register_forward_hook(lambda *_: 3.0)


@guarded
def training_flag():
    layer = torch.nn.Dropout()
    return lambda: 2 if layer.training else 3, layer.eval


@guarded
def tensor_written_through_numpy():
    gains = torch.tensor([5.0, 2.0])
    return lambda: float(gains[1]), storing(gains.numpy(), 1)


@guarded
def tensor_given_other_data():
    gain = torch.tensor(2.0)
    return lambda: float(gain), setting(gain, "data", torch.tensor(3.0))


@guarded
def tensor_in_a_list_given_to_an_op():
    gain = torch.tensor(2.0)
    return lambda: torch.tensor([gain, gain]).mean().item(), lambda: gain.data.fill_(3)


@guarded
def tensor_as_a_slices_bound():
    count = torch.tensor(2)
    return lambda: len(torch.ones(9)[:count]), lambda: count.data.fill_(3)


@guarded
def tensor_as_an_array():
    gain = torch.tensor([2.0])
    return lambda: float(np.asarray(gain)[0]), lambda: gain.data.fill_(3)


@guarded
def tensors_length():
    rows = torch.empty(2)
    return lambda: len(rows), lambda: rows.resize_(3)


@traced_again
def gradient():
    weights = [torch.zeros((), requires_grad=True)]
    weights[0].grad = torch.tensor(2.0)
    return lambda: sum(float(x.grad) for x in weights), lambda: weights[0].grad.fill_(3)


@guarded
def default_dtype():
    return lambda: 1 + torch.ones(1).itemsize // 4, lambda: torch.set_default_dtype(torch.float64)


@guarded
def item_of_an_array():
    gains = np.array([[5.0, 2.0]]).T
    return lambda: float(gains[1, 0]), storing(gains, (1, 0))


@traced_again
def item_of_a_large_array():
    gains = np.full(1 << 18, 2.0)
    return lambda: float(gains[-7]), storing(gains, -7)


@traced_again
def item_of_a_typed_array():
    gains = array.array("d", [2])
    return lambda: gains[0], storing(gains, 0)


@guarded
def deque_rotated():
    gains = collections.deque([2.0, 3.0])
    return lambda: gains[0], gains.rotate


@guarded
def first_of_an_ordered_dict():
    gains = collections.OrderedDict(a=2.0, b=3.0)
    return lambda: next(iter(gains.values())), lambda: gains.move_to_end("a")


@guarded
def key_that_was_missing():
    options = {}
    return lambda: options.get("gain", 2.0), storing(options, "gain")


@guarded
def attribute_that_was_missing():
    options = types.SimpleNamespace()
    return lambda: getattr(options, "gain", 2.0), setting(options, "gain")


@guarded
def members_of_a_set():
    flags = {"a", "b"}
    return lambda: len(flags), lambda: flags.add("c")


@guarded
def list_in_a_named_tuple():
    options = collections.namedtuple("Options", "gains")([2.0])
    return lambda: max(options.gains), storing(options.gains, 0)


@guarded
def chain_map():
    options = collections.ChainMap({}, {"gain": 2.0})
    return lambda: options["gain"], storing(options, "gain")


@guarded
def sign_of_a_zero():
    zeros = [0.0]
    return lambda: 2.5 - math.copysign(0.5, zeros[0]), storing(zeros, 0, -0.0)


@guarded
def command_line_option():
    options = argparse.Namespace(gain=2.0, log=sys.stdout)
    return lambda: options.gain, setting(options, "gain")


@guarded
def property_beside_a_lock():
    class Options:
        def __init__(self):
            self.half, self.lock = 1.0, threading.Lock()

        @property
        def gain(self):
            return 2 * self.half

    options = Options()
    return lambda: options.gain, setting(options, "half", 1.5)


@guarded
def attribute_from_getattr():
    class Options(dict):
        def __getattr__(self, name):
            return self[name]

    options = Options(gain=2.0)
    return lambda: options.gain, storing(options, "gain")


@guarded
def descriptor():
    class Stored:
        value = 2.0

        def __get__(self, instance, owner):
            return self.value

    options = type("Options", (), {"gain": Stored()})()
    return lambda: options.gain, setting(Stored, "value")


@guarded
def method_of_a_base_class():
    class Base:
        def gain(self):
            return self.stored

    class Options(Base):
        stored = 2.0

        def gain(self):
            return super().gain()

    options = Options()
    return lambda: options.gain(), setting(options, "stored")


@guarded
def method_replaced():
    class Options:
        def gain(self):
            return 2.0

    options = Options()
    return lambda: options.gain(), setting(Options, "gain", lambda self: 3.0)


@guarded
def class_replaced():
    options = type("Two", (), {"__float__": lambda self: 2.0})()
    three = type("Three", (), {"__float__": lambda self: 3.0})
    return lambda: float(options), setting(options, "__class__", three)


@guarded
def class_made_by_exec():
    exec("class Options:\n gain = 2.0", namespace := {})
    options = namespace["Options"]
    return lambda: options().gain, setting(options, "gain")


@guarded
def made_dataclass():
    options = dataclasses.make_dataclass("Options", ["gain"], slots=True)(2.0)
    return lambda: dataclasses.asdict(options)["gain"], setting(options, "gain")


@guarded
def attribute_of_an_enums_member():
    mode = enum.Enum("Mode", "FAST").FAST
    return lambda: getattr(mode, "gain", 2.0), setting(mode, "gain")


@guarded
def helpers_code():
    def helper():
        return 2.0

    return lambda: helper(), setting(helper, "__code__", (lambda: 3.0).__code__)


@guarded
def helpers_default():
    def helper(gain=2.0):
        return gain

    return lambda: helper(), setting(helper, "__defaults__", (3.0,))


@guarded
def helpers_keyword_default():
    def helper(*, gain=2.0):
        return gain

    return lambda: helper(), storing(helper.__kwdefaults__, "gain")


@guarded
def keyword_of_a_partial():
    helper = functools.partial(lambda gain: gain, gain=2.0)
    return helper, storing(helper.keywords, "gain")


@guarded
def generator_behind_a_context_manager():
    gains = [2.0]

    @contextlib.contextmanager
    def scope():
        yield gains[0]

    def gain():
        with scope() as found:
            return found

    return gain, storing(gains, 0)


@guarded
def builtin_shadowed():
    exec("def gain(): return abs(2.0)", namespace := {})
    return namespace["gain"], storing(namespace, "abs", lambda _: 3.0)


@traced_again
def globals_by_name():
    return lambda: globals()["GAIN"], storing(globals(), "GAIN")


@traced_again
def evaluated():
    return lambda: eval("GAIN"), storing(globals(), "GAIN")


@traced_again
def globals_of_another_function():
    exec("gain = 2.0\ndef helper(): pass", namespace := {})
    helper = namespace["helper"]
    return lambda: helper.__globals__["gain"], storing(namespace, "gain")


@traced_again
def imported_inside():
    sys.modules["tuning_knobs"] = knobs = types.ModuleType("tuning_knobs")
    knobs.gain = 2.0

    def gain():
        from tuning_knobs import gain

        return gain

    return gain, setting(knobs, "gain")


@guarded
def environment():
    return lambda: float(os.environ.get("KERNEL_GAIN", "2")), storing(os.environ, "KERNEL_GAIN", "3")


@guarded
def getenv():
    return lambda: float(os.getenv("KERNEL_GAIN", "2")), storing(os.environ, "KERNEL_GAIN", "3")


@guarded
def result_of_a_bounded_cache():
    cached = functools.lru_cache(2)(lambda size: torch.full((size,), 2.0))
    table = cached(1)
    return lambda: float(cached(1)), lambda: table.data.fill_(3)


def refilling(maxsize, evict):
    gains = [2.0]
    cached = functools.lru_cache(maxsize)(lambda _: gains[0])
    cached(0)
    return cached, lambda: (gains.insert(0, 3.0), evict(cached), cached(0))


@guarded
def cache_cleared():
    cached, refill = refilling(None, lambda cached: cached.cache_clear())
    return lambda: cached(0), refill


@guarded
def bounded_cache_cleared():
    cached, refill = refilling(4, lambda cached: cached.cache_clear())
    return lambda: cached(0), refill


@guarded
def cache_overflowed():
    cached, refill = refilling(1, lambda cached: cached(1))
    return lambda: cached(0), refill


@guarded
def mapping_proxy():
    options = {"gain": 2.0}
    frozen = types.MappingProxyType(options)
    return lambda: frozen["gain"], storing(options, "gain")


@guarded
def command_line_options_whole():
    options = argparse.Namespace(gain=2.0)
    return lambda: getattr(options, "gain", None), setting(options, "gain")


@guarded
def numpy_functions_written_in_python():
    gains = [2.0]
    polyval = np.polynomial.polynomial.polyval
    return lambda: float(polyval(np.ones(1), gains)[0]), storing(gains, 0)


@guarded
def helper_without_gradients():
    gain = torch.tensor(2.0)

    @torch.no_grad()
    def helper(value: torch.Tensor):
        return float(torch.Tensor([value])) if isinstance(value, torch.Tensor) else value

    return lambda: helper(gain), lambda: gain.data.fill_(3)


@guarded
def default_dtype_by_name():
    return lambda: 1 + torch.get_default_dtype().itemsize // 4, lambda: torch.set_default_dtype(torch.float64)


@traced_again
def context_variable():
    gain = contextvars.ContextVar("gain", default=2.0)
    return lambda: gain.get(), lambda: gain.set(3.0)


@guarded
def thread_local():
    options = threading.local()
    options.gain = 2.0
    return lambda: options.gain, setting(options, "gain")


@traced_again
def weak_reference():
    layer = with_buffer()
    reference = weakref.ref(layer)
    return lambda: float(reference().gain), lambda: layer.gain.fill_(3)


@pytest.fixture(autouse=True)
def _undo_changes(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    yield
    torch.set_default_dtype(torch.float32)
    os.environ.pop("KERNEL_GAIN", None)
    sys.modules.pop("tuning_knobs", None)


@pytest.mark.parametrize("name", WAYS)
def test_a_change_is_seen_and_nothing_else_compiles(name, runs, lowerings):
    case, is_guarded = WAYS[name]
    gain, change = case()
    scale = scaled_by(gain)
    assert [scale(X)[0] for _ in range(3)] == [2, 2, 2]
    change()
    assert [scale(X)[0] for _ in range(3)] == [3, 3, 3]
    assert (len(runs), len(lowerings)) == (2 if is_guarded else 6, 2)
