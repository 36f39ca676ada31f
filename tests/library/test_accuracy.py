"""Each function against float64: its worst error is at most twice that of PyTorch in the same dtype."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from library_references import REFERENCES
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from wave_dsl import Kernel, Memory, bf16, f16, f32, f64, kernel, kernels, mma, read, symbols

M, N, K = symbols("M N K")

# A case is a call's arguments, with functions that draw a tensor in place of the tensors.


def call(*args, **kwargs):
    return args, kwargs


def normal(*shape, mean=0.0, spread=1.0):
    return lambda dtype: (mean + spread * torch.randn(shape)).to(dtype)


def uniform(*shape):
    return lambda dtype: torch.rand(shape).to(dtype)


def integers(low, high, *shape, dtype=torch.int64):
    return lambda _: torch.randint(low, high, shape).to(dtype)


def offsets(*lengths):
    return lambda _: torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def given(*values):
    return lambda _: torch.tensor(values, dtype=torch.int64)


def channels_last(*shape):
    return lambda dtype: normal(*shape)(dtype).to(memory_format=torch.channels_last)


def qkv(query, key, width):
    return normal(*query), normal(*key), normal(*key[:-1], width)


int8s = partial(integers, -128, 128, dtype=torch.int8)
octets = partial(integers, 0, 256, dtype=torch.uint8)
booleans = partial(integers, 0, 2, dtype=torch.bool)

SOFTMAXES = {
    "ragged": call(normal(3, 7, 203, spread=3), -1),
    "long": call(normal(5, 33001), 1),
    "middle": call(normal(3, 37, 21, mean=100), dim=1),
    "tiny": call(normal(2), 0),
    "scalar": call(normal(), 0),
    "empty": call(normal(3, 0), 1),
}

TESTED_ELSEWHERE = (
    "AdamW", "accelerate", "adamw", "argsort", "dropout", "gated_delta_rule", "mixture_of_experts",
    "mxfp4_linear", "sample", "scaled_mm", "selective_scan", "sort",
)  # fmt: skip
FUNCTIONS = [name for name in kernels.__all__ if name not in TESTED_ELSEWHERE]
CASES = {
    "matmul": {
        "ragged": call(normal(3, 37, 70), normal(3, 70, 45)),
        "wide": call(normal(200, 1000), normal(1000, 200)),
        "one block deep": call(normal(200, 512), normal(512, 200)),
        "deep": call(normal(17, 4099), normal(4099, 19)),
        "broadcast": call(normal(2, 1, 9, 21), normal(3, 21, 10)),
        "vector": call(normal(3, 50, 301), normal(301)),
        "tiny": call(normal(3), normal(3)),
        "empty": call(normal(0, 4), normal(4, 3)),
        "empty-sum": call(normal(2, 0), normal(0, 3)),
    },
    "linear": {
        "ragged": call(normal(3, 13, 70), normal(45, 70, spread=0.1), normal(45), activation="gelu"),
        "plain": call(normal(39, 70), normal(45, 70)),
        **{
            name: call(normal(39, 9), normal(45, 9, spread=0.5), normal(1), activation=name)
            for name in ("relu", "gelu_tanh", "silu")
        },
        "one-row": call(normal(1, 1031), normal(301, 1031), normal(301)),
        "tiny": call(normal(2), normal(2), normal()),
        "empty": call(normal(0, 4), normal(3, 4), normal(3)),
        "empty-sum": call(normal(2, 0), normal(3, 0), normal(3)),
    },
    "grouped_matmul": {
        "ragged": call(normal(150, 37), normal(5, 37, 29), offsets(7, 0, 130, 1, 12)),
        "tiny": call(normal(1, 2), normal(1, 2, 1), offsets(1)),
        "empty": call(normal(0, 4), normal(2, 4, 3), offsets(0, 0)),
    },
    "quantized_matmul": {
        "ragged": call(
            int8s(2, 19, 70),
            int8s(2, 70, 33),
            input_zero_point=-7,
            other_zero_point=11,
            multiplier=1518500250,
            shift=40,
            output_zero_point=-3,
        ),
        "int32": call(int8s(2, 19, 70), int8s(70, 33)),
        "unsigned": call(octets(19, 70), int8s(70, 33), input_zero_point=255),
        "tiny": call(int8s(2), int8s(2), other_zero_point=-128),
        "empty": call(int8s(0, 4), int8s(4, 3)),
        "empty-sum": call(int8s(2, 0), int8s(0, 3), multiplier=1, shift=0, output_zero_point=5),
    },
    "int4_linear": {
        "ragged": call(normal(2, 9, 90), octets(37, 45), normal(37, 5), normal(37)),
        "one-row": call(normal(1024), octets(300, 512), normal(300, 8)),
        "tiny": call(normal(1, 2), octets(1, 1), normal(1, 1)),
        "empty": call(normal(0, 8), octets(3, 4), normal(3, 2)),
    },
    "softmax": SOFTMAXES,
    "log_softmax": SOFTMAXES,
    "layer_norm": {
        "ragged": call(normal(3, 7, 203), [203], normal(203), normal(203)),
        "long": call(normal(5, 33001), [33001]),
        "off-centre": call(normal(201, 7, 29, mean=100), [7, 29], None, normal(7, 29), 0.1),
        "tiny": call(normal(3), [3], normal(3)),
        "empty": call(normal(0, 4), [4]),
        "empty-rows": call(normal(4, 0), [0]),
    },
    "rms_norm": {
        "ragged": call(normal(3, 7, 203), [203], normal(203), 1e-6),
        "long": call(normal(5, 33001), [33001], None, 1e-6),
        "large": call(normal(21, 7, 29, spread=1000), [7, 29], normal(7, 29), 0.1),
        "tiny": call(normal(2), [2], None, 1e-6),
        "empty": call(normal(0, 4), [4]),
    },
    "cross_entropy": {
        "ragged": call(
            normal(37, 203), integers(0, 9, 37), uniform(203), ignore_index=3, label_smoothing=0.1
        ),
        "mean": call(normal(1031, 19), integers(0, 19, 1031)),
        "long": call(normal(2, 9001), integers(0, 9001, 2), reduction="sum"),
        "image": call(normal(3, 21, 9, 10), integers(0, 21, 3, 9, 10), ignore_index=0, reduction="none"),
        "probabilities": call(normal(7, 21, 5), uniform(7, 21, 5), uniform(21), label_smoothing=0.2),
        "tiny": call(normal(2), integers(0, 2)),
        "empty": call(normal(0, 4), integers(0, 4, 0), reduction="sum"),
    },
    "swiglu": {
        "ragged": call(normal(3, 7, 203, spread=4), normal(3, 7, 203)),
        "tiny": call(normal(), normal()),
        "empty": call(normal(3, 0), normal(3, 0)),
    },
    "rope": {
        "ragged": call(normal(2, 3, 19, 42), uniform(19, 21), uniform(19, 21)),
        "interleaved": call(normal(19, 3, 42), uniform(19, 1, 21), uniform(19, 1, 21), interleaved=True),
        "tiny": call(normal(2), uniform(1), uniform(1)),
        "empty": call(normal(0, 4), uniform(2), uniform(2)),
    },
    "embedding": {
        "ragged": call(integers(0, 50, 3, 7), normal(50, 37)),
        "tiny": call(integers(0, 1, dtype=torch.int32), normal(1, 1)),
        "empty": call(integers(0, 5, 0, 2), normal(5, 3)),
    },
    "cumsum": {
        "ragged": call(normal(3, 7, 203), -1),
        "long": call(uniform(33001), 0),
        "first": call(normal(37, 3, 21), 0),
        "integers": call(int8s(3, 203), 1),
        "tiny": call(normal(), 0),
        "empty": call(normal(3, 0), 1),
    },
    "topk": {
        "ragged": call(normal(3, 7, 203), 5),
        "smallest": call(normal(3, 37, 5), 37, 1, False),
        "integers": call(int8s(3, 1000), 9, -1, False),
        "tiny": call(normal(1), 1),
        "empty": call(normal(3, 4), 0),
    },
    "scaled_dot_product_attention": {
        "ragged": call(*qkv((2, 4, 77, 24), (2, 2, 90, 24), 20), is_causal=True, enable_gqa=True),
        "plain": call(*qkv((1, 2, 150, 64), (1, 2, 1100, 64), 64)),
        "more-queries": call(*qkv((1, 2, 90, 16), (1, 2, 33, 16), 16), is_causal=True, scale=0.4),
        "boolean-mask": call(*qkv((2, 3, 37, 16), (2, 3, 70, 16), 16), booleans(2, 1, 37, 70)),
        "additive-mask": call(*qkv((2, 3, 37, 16), (1, 70, 16), 16), normal(3, 1, 70)),
        "window": call(*qkv((1, 2, 200, 16), (1, 2, 150, 16), 16), window_size=(20, 3)),
        "capped": call(
            *qkv((2, 150, 16), (2, 150, 16), 16), is_causal=True, window_size=(70, 9), softcap=2.0
        ),
        "decoding": call(*qkv((2, 8, 1, 32), (2, 2, 301, 32), 32), enable_gqa=True),
        "tiny": call(*qkv((1, 2), (2, 2), 1)),
        "empty": call(*qkv((2, 0, 4), (2, 3, 4), 4)),
        "no-keys": call(*qkv((2, 3, 4), (2, 0, 4), 4)),
    },
    "varlen_attention": {
        "ragged": call(
            *qkv((160, 4, 24), (160, 2, 24), 20), *[offsets(5, 0, 131, 1, 23)] * 2, is_causal=True
        ),
        "cross": call(*qkv((137, 2, 16), (110, 2, 16), 16), offsets(64, 0, 70, 3), offsets(9, 11, 90, 0)),
        "window": call(
            *qkv((100, 2, 16), (170, 1, 16), 16),
            offsets(70, 30),
            offsets(150, 20),
            window_size=(25, 2),
            softcap=2.0,
        ),
        "tiny": call(*qkv((1, 1, 2), (2, 1, 2), 1), offsets(1), offsets(2), scale=1.0),
        "empty": call(*qkv((0, 2, 4), (0, 2, 4), 4), offsets(0), offsets(0)),
    },
    "paged_attention": {
        "ragged": call(*qkv((4, 6, 24), (40, 12, 2, 24), 20), integers(0, 40, 4, 50), given(600, 1, 0, 257)),
        "window": call(
            *qkv((3, 2, 16), (9, 64, 2, 16), 16),
            integers(0, 9, 3, 16),
            given(1000, 7, 400),
            window_size=(300, 0),
            softcap=2.0,
        ),
        "long": call(*qkv((1, 8, 32), (90, 128, 1, 32), 32), integers(0, 90, 1, 80), given(9001)),
        "tiny": call(*qkv((1, 1, 2), (1, 2, 1, 2), 1), integers(0, 1, 1, 1), given(2), scale=1.0),
        "empty": call(*qkv((0, 2, 4), (3, 2, 2, 4), 4), integers(0, 3, 0, 2), given()),
    },
    "conv2d": {
        "ragged": call(normal(2, 10, 13, 19), normal(18, 5, 3, 2), normal(18), (2, 1), (1, 2), (1, 2), 2),
        "channels-last": call(channels_last(2, 35, 9, 11), channels_last(18, 35, 3, 3), padding=1),
        "depthwise": call(channels_last(2, 19, 9, 11), normal(19, 1, 3, 3), normal(19), 2, 1, groups=19),
        "pointwise": call(normal(2, 35, 9, 11), channels_last(18, 35, 1, 1), padding="valid"),
        "same": call(normal(3, 9, 11), normal(4, 3, 2, 4), padding="same", dilation=(3, 1)),
        "tiny": call(normal(1, 1, 1, 2), normal(1, 1, 1, 2)),
        "empty": call(normal(0, 2, 4, 4), normal(3, 2, 3, 3)),
    },
}

ENOUGH = 256
"""Over fewer values than this, the ratio of two worst errors is luck. A small case is drawn again."""
MOST_DRAWS = 32
MORE_IN_F32 = 4
"""There the order of sums decides the error, and not one last rounding, so it varies more."""


def strided(tensor):
    """The same values with the axes reversed in memory, an offset, and NaN or junk between them."""
    junk = math.nan if tensor.is_floating_point() else 99
    holder = torch.full([*(size + 1 for size in tensor.shape[::-1]), 2], junk, dtype=tensor.dtype)
    view = holder[(*[slice(1, None)] * tensor.dim(), 1)].permute(list(range(tensor.dim()))[::-1])
    return view.copy_(tensor)


def check_accuracy(name, case, dtype, layout=None):
    reference = REFERENCES.get(name) or getattr(F, name)
    ours, theirs, more = [], [], MORE_IN_F32 if dtype == f32 else 1
    while len(ours) < more or (len(ours) < MOST_DRAWS * more and sum(map(len, ours)) < ENOUGH * more):
        args, kwargs = CASES[name][case]
        args = [draw(dtype) if callable(draw) else draw for draw in args]
        wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
        args = tree_map_only(torch.Tensor, layout, args) if layout else args
        got, peer = getattr(kernels, name)(*args, **kwargs), reference(*args, **kwargs)
        assert type(got) is type(peer)
        got, peer, exact = map(tree_leaves, (got, peer, reference(*wide, **kwargs)))
        assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in peer]
        for errors, results in (ours, got), (theirs, peer):
            errors.append(torch.cat([(x.double() - y).abs().flatten() for x, y in zip(results, exact)]))
        if not len(ours[0]):
            return
    assert torch.cat(ours).max() <= 2 * torch.cat(theirs).max()


def short(value):
    return str(value).removeprefix("torch.")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name,case,dtype",
    [
        pytest.param(name, case, dtype, marks=[pytest.mark.only_compiled] * (dtype == (f16, bf16)[i % 2]))
        for name in FUNCTIONS
        for i, case in enumerate(CASES[name])
        for dtype in (f32, f16, bf16)
    ],
    ids=short,
)
def test_dense_input(name, case, dtype, target):
    check_accuracy(name, case, dtype)


@pytest.mark.parametrize("dtype", [f32, f16, bf16], ids=short)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_strided_input(name, dtype, target):
    check_accuracy(name, "ragged", dtype, strided)


@pytest.mark.parametrize(
    "name,where,dtype",
    [
        pytest.param(name, *where, marks=[pytest.mark.slow] * ("attention" in name and "vulkan" in where))
        for i, name in enumerate(FUNCTIONS)
        for where in [("cpu", f32), [("vulkan", f32), ("sim:gfx942", f16)][i % 2]]
    ],
    ids=short,
)
def test_compiled(name, where, dtype, run_on, pytestconfig):
    if pytestconfig.getoption("targets"):
        pytest.skip("--targets runs the whole matrix")
    run_on(where)
    check_accuracy(name, "ragged", dtype)


@pytest.mark.parametrize("case", ["wide", "one block deep"])
def test_a_compiled_product_adds_up_in_short_chains(case, run_on):
    run_on("cpu")
    check_accuracy("matmul", case, f32)


def test_a_gpus_deep_product_adds_up_in_short_chains(run_on):
    run_on("vulkan")
    check_accuracy("matmul", "deep", f32)


def test_a_gpus_product_of_dynamic_depth_adds_up_in_short_chains(run_on):
    """Such a version has one workgroup for the whole depth."""

    @kernel(dynamic=(M, N, K))
    def matmul(a: Memory[M, K], b: Memory[K, N]):
        return mma(read(a), read(b), dim=K)

    run_on("vulkan")
    a, b = torch.randn(17, 4099), torch.randn(4099, 19)
    ours, theirs = ((x - a.double() @ b.double()).norm() for x in (matmul(a, b), a @ b))
    assert ours <= theirs


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_is_computed_in_float64(name, target):
    args, kwargs = CASES[name]["ragged"]
    args = [draw(f64) if callable(draw) else draw for draw in args]
    want = (REFERENCES.get(name) or getattr(F, name))(*args, **kwargs)
    torch.testing.assert_close(getattr(kernels, name)(*args, **kwargs), want, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("layout", [torch.clone, strided], ids=["dense", "strided"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_outside_its_kernels_a_function_only_allocates_and_makes_views(name, layout, monkeypatch, run_on):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.is_view or "empty" in op.name()
            return op(*args, **kwargs or {})

    def unrecorded(*args, run=Kernel.__call__, **kwargs):
        with _disable_current_modes():
            return run(*args, **kwargs)

    run_on("interpret")
    monkeypatch.setattr(Kernel, "__call__", unrecorded)
    args, kwargs = CASES[name]["ragged"]
    args = [layout(draw(f32)) if callable(draw) else draw for draw in args]
    with Recorder():
        getattr(kernels, name)(*args, **kwargs)
