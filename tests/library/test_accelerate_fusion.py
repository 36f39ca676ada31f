"""Under `torch.compile`, products take over the elementwise ops around them, and results stay the same."""

import os
import random
from collections import Counter
from math import inf

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from on_gpu import GPU_TARGETS
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch.testing import assert_close

from wave_dsl import kernels
from wave_dsl.kernels.acceleration import gains
from wave_dsl.kernels.acceleration.fusion import ops
from wave_dsl.kernels.acceleration.fusion.rewrite import fuse

SHAPES = {"x": (2, 5, 8), "w": (8, 8), "u": (8, 8), "b": (8,), "q": (2, 3, 5, 4), "image": (2, 8, 3, 5)}
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


def device():
    return "cuda" if os.environ["WAVE_TARGET"] in GPU_TARGETS else "cpu"


def inputs_of(model, dtype=torch.float64):
    names = model.__code__.co_varnames[: model.__code__.co_argcount]
    return [torch.randn(SHAPES[name]).to(device(), dtype) for name in names]


def compiled(model, left, **options):
    """Inductor's steps up to the pass, without its slow C++. `left` counts the ops that remain."""

    def backend(module, _):
        view_to_reshape(module)
        remove_noop_ops(module.graph)
        fuse(module.graph)
        module.graph.lint()
        module.recompile()
        left.update(str(x.target).split(".")[1] for x in module.graph.nodes if hasattr(x.target, "namespace"))
        return make_boxed_func(module)

    torch.compiler.reset()
    both = aot_autograd(fw_compiler=backend, decompositions=select_decomp_table())
    return torch.compile(model, backend=both, fullgraph=True, **options)


def ops_left(model, dtype=torch.float64, tolerance=None, **options):
    inputs, left = inputs_of(model, dtype), Counter()
    with kernels.accelerate(force=True):
        got = compiled(model, left, **options)(*inputs)
    assert_close(got, model(*inputs), rtol=tolerance, atol=tolerance, equal_nan=True, check_stride=True)
    return {
        op: n
        for op, n in left.items()
        if op not in ("reshape", "permute", "expand", "sym_size", "clone", "unsqueeze")
    }


def normalized(image, b):
    return F.batch_norm(image, b, b.abs(), b, b, eps=1e-5)


FUSED_LINEARS = {
    "gelu and a residual": lambda x, w, b: F.gelu(F.linear(x, w, b)) + x,
    "gelu by tanh, spelled out": lambda x, w: (lambda y: 0.5 * y * (1 + torch.tanh(y + 0.04 * y**3)))(x @ w),
    "a scale for each column": lambda x, w, b: x - F.relu6(F.linear(x, w)) * b,
    "a gated layer": lambda x, w, u, b: F.silu(F.linear(x, w)) * F.linear(x, u, b),
    "a transposed result": lambda x, w: F.linear(x, w).mT.sigmoid() / x.mT,
    "a pointwise convolution": lambda image, w: (F.conv2d(image, w[..., None, None]) + image).relu(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUSED_LINEARS)
def test_a_linear_layer_becomes_one_op(name, dynamic, target):
    assert ops_left(FUSED_LINEARS[name], dynamic=dynamic) == {"fused_linear": 1}


def test_a_convolution_takes_its_batch_norm_and_feeds_the_next(target):
    def model(image, w, b):
        first = normalized(F.conv2d(image, w[..., None, None], stride=2), b).relu()
        return normalized(F.conv2d(first, w[..., None, None]), b) + first

    left = ops_left(model)
    assert left["fused_linear"] == 2 and not left.keys() & {"sub", "relu", "linear", "convolution"}


ATTENTIONS = {
    "plain": lambda q: (q @ q.mT).softmax(-1) @ q,
    "masked": lambda q: F.softmax((q @ q.mT / 2).masked_fill(CAUSAL.to(q.device), -inf), dim=-1) @ q,
    "with rows that see nothing": lambda q: (q @ q.mT).masked_fill(~CAUSAL.to(q.device), -inf).softmax(3) @ q,
    "capped and biased": lambda q, x: ((q @ q.mT).tanh() * 5 + x[:, None, :, :5]).softmax(-1) @ q,
    "with shared keys": lambda q: (q @ q[:, :1].mT).softmax(-1) @ q[:1],
    "by bmm": lambda x: torch.bmm(F.dropout(torch.bmm(x, x.mT).softmax(-1), training=False), x),
}


@pytest.mark.also_on("cpu")
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_that_is_spelled_out_becomes_one_op(name, target):
    left = ops_left(ATTENTIONS[name])
    assert left["fused_attention"] == 1 and not left.keys() & {"matmul", "softmax", "where", "add"}


@pytest.mark.also_on("cpu")
def test_narrow_floats_are_widened_as_a_model_asks(target):
    def model(x, w, u):
        h = F.silu(F.linear(x, w / 4)) * F.linear(x, u / 4)
        return F.softmax(h @ h.mT * 0.1, -1, dtype=torch.float32).to(h.dtype) @ h

    assert ops_left(model, torch.bfloat16, 0.05).keys() == {"div", "fused_linear", "fused_attention"}


LEFT_APART = {
    "a value on the way is used elsewhere": lambda x, w: (lambda y: (y, y.relu()))(x @ w),
    "an operand varies by row alone": lambda x, w: (x @ w) * x[..., :1],
    "the result grows": lambda x, w: (x[0] @ w) + x,
    "a view mixes rows and columns": lambda x, w: (x @ w).view(2, 8, 5).exp(),
    "a view reorders the rows": lambda x, w: (x @ w).transpose(0, 1).exp(),
    "it meets its own transpose": lambda w: (lambda y: y + y.T)(F.linear(w, w)),
    "a sum has a factor": lambda x, w: torch.add(x @ w, x, alpha=3),
    "a quotient is rounded": lambda x, w: torch.div(x @ w, x, rounding_mode="floor"),
    "it is empty": lambda x, w, b: (x[:0] @ w) * b,
    "it becomes an integer": lambda x, w: (x @ w).long(),
    "the weights are returned": lambda q: (lambda p: (p, p @ q))((q @ q.mT).softmax(-1)),
    "softmax is over the queries": lambda q: (q @ q.mT).mT.softmax(-1) @ q,
    "the weights are the second factor": lambda q: q.mT @ (q @ q.mT).softmax(-1),
    "a mask meets transposed scores": lambda q: (
        (q @ q.flip(2).mT).mT.masked_fill(CAUSAL.to(q.device), 0).mT.softmax(-1) @ q
    ),
}


@pytest.mark.parametrize("name", LEFT_APART)
def test_what_a_kernel_cannot_take_stays_apart(name, target):
    assert not ops_left(LEFT_APART[name]).keys() & {"fused_linear", "fused_attention"}


def test_a_number_that_overflows_stays_with_inductor(target):
    assert "fused_linear" not in ops_left(lambda x, w: x @ w - 1e39, torch.float32)


def test_fused_attention_of_any_size_gives_zeros_for_no_keys(target):
    q, none = (torch.ones(2, length, 4, device=device()) for length in (3, 0))
    assert torch.equal(ops.fused_attention('[["product", 0]]', q, none.mT, none, []), q * 0)


def test_a_backward_graph_is_fused_too(target):
    def model(x, w, u):
        return x + F.linear(F.gelu(F.linear(x, w)), u)

    inputs, left = [x.requires_grad_() for x in inputs_of(model)], Counter()
    with kernels.accelerate(force=True):
        got = torch.autograd.grad(compiled(model, left)(*inputs).sin().sum(), inputs)
    assert_close(got, torch.autograd.grad(model(*inputs).sin().sum(), inputs))
    assert left["fused_linear"] == 3  # the residual, GELU's slope, and the sum of two gradients


STEPS = [
    "F.linear({a}, w, b)", "F.linear({a}, u)", "{a} @ w", "F.gelu({a})", "F.silu({a})", "{a}.relu()",
    "{a} + {c}", "{a} * {c}", "{c} - {a}", "{a} * b", "{a} * b[:, None]", "{a} / 3", "2 - {a}", "{a} ** 2",
    "{a}.mT", "{a}.transpose(0, 1)", "{a}.contiguous()", "{a}.reshape(4, 16, 8).tanh().view(8, 8, 8)",
    "{a}.clamp(-1, 2)", "torch.where({c} > 0, {a}, b)", "{a}.softmax(-1)", "{a} @ {c}.mT",
    "({a} @ {c} + w).softmax(-1) @ {c}", "{a}.clone().add_({c})", "{a}.as_strided((8, 8, 8), (8, 1, 1))",
    "F.conv2d({a}[None], w[..., None, None])[0]",
]  # fmt: skip


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 100))]
)
def test_random_graphs_of_cubes_keep_their_results(seed, run_on, monkeypatch):
    """All sizes are equal, so that no check of shapes can stand in for one of axes."""
    run_on("interpret")
    monkeypatch.setitem(SHAPES, "x", (8, 8, 8))
    draw, names, lines = random.Random(seed), ["x"], ["def model(x, w, u, b):", " w, u = w / 4, u / 4"]
    for number in range(12):
        step = draw.choice(STEPS[:3] if number % 3 == 0 else STEPS)
        lines.append(f" v{number} = {step.format(a=names[-1], c=draw.choice(names))}")
        names.append(f"v{number}")
    scope = {"torch": torch, "F": F}
    exec("\n".join([*lines, f" return {names[-1]}, {draw.choice(names)}"]), scope)
    assert ops_left(scope["model"], dynamic=seed % 4 == 3)


@pytest.mark.slow
def test_inductor_runs_the_fused_ops(run_on):
    run_on("cpu")
    block = nn.Sequential(
        nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=1)
    ).eval()

    def model(image, q):
        return block(image).as_strided((5, 2), (1, 3)), ATTENTIONS["masked"](q)

    inputs, fast = inputs_of(model, torch.float32), torch.compile(model, fullgraph=True)
    with kernels.accelerate(force=True), torch.no_grad():
        fast(*inputs)
        with torch.profiler.profile() as seen:
            got = fast(*inputs)
    assert_close(got, model(*inputs))
    assert {"wave::fused_linear", "wave::fused_attention"} <= {event.name for event in seen.events()}


@pytest.mark.slow
def test_a_convolution_after_a_fused_one_keeps_its_layout(run_on, monkeypatch):
    run_on("cpu")
    monkeypatch.setattr(gains, "_CONVOLUTION", 0)
    monkeypatch.setattr(gains, "_of_product", lambda *_: None)

    def model(image, w):
        depthwise = F.conv2d(F.conv2d(image, w[..., None, None]).relu(), w.view(8, 1, 2, 4), groups=8)
        return depthwise.as_strided((4, 4), (3, 1)) * 1, torch.view_as_complex(depthwise).abs()

    inputs, fast = inputs_of(model, torch.float32), torch.compile(model, fullgraph=True)
    with kernels.accelerate():
        fast(*inputs)
        with torch.profiler.profile() as seen:
            got = fast(*inputs)
    assert_close(got, model(*inputs))
    assert {"wave::fused_linear", "aten::convolution"} <= {event.name for event in seen.events()}
