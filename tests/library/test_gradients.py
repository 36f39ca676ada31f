"""Each backward against PyTorch's, in float64; and the functions under autocast and in graphs."""

from functools import partial
from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import kernels


def x(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def by_token(batch, heads, tokens, width):
    return x(batch, tokens, heads, width).transpose(1, 2)


def labels(*shape):
    return torch.randint(7, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def linear(input, weight, bias=None, activation=None):
    functions = {None: torch.clone, "gelu_tanh": partial(F.gelu, approximate="tanh")}
    return (functions.get(activation) or getattr(F, activation))(F.linear(input, weight, bias))


def rope(input, cos, sin, interleaved=False):
    a, b = (input[..., ::2], input[..., 1::2]) if interleaved else input.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)


def attention(query, key, value, attn_mask=None, window_size=None, softcap=None, **options):
    if window_size is None:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    scores = (query @ key.mT / query.shape[-1] ** 0.5 / softcap).tanh() * softcap + attn_mask
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(-window_size[0]).tril(window_size[1])
    return scores.masked_fill(~seen, -inf).softmax(-1) @ value


def with_a_blind_row(value):
    return torch.zeros(9, 11, dtype=torch.float64).index_fill(0, torch.tensor(2), value)


REFERENCES = {
    "matmul": torch.matmul,
    "linear": linear,
    "rope": rope,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "scaled_dot_product_attention": attention,
}
SDPA = "scaled_dot_product_attention"

# The first case of each function is also compiled.
CASES = [
    ("matmul", lambda: (x(2, 19, 21), x(2, 21, 17)), {}),
    ("matmul", lambda: (x(3, 1, 4, 5), x(2, 5, 6)), {}),
    ("matmul", lambda: (x(3, 2, 4, 5).transpose(0, 1), x(5, 6)), {}),
    ("matmul", lambda: (x(5), x(5)), {}),
    ("matmul", lambda: (x(0, 5), x(5, 3).detach()), {}),
    ("linear", lambda: (x(2, 19, 21), x(17, 21), x(17)), {"activation": "gelu"}),
    *[("linear", lambda: (x(4, 5), x(6, 5), x(1)), {"activation": a}) for a in ("relu", "gelu_tanh", "silu")],
    ("linear", lambda: (x(3, 2, 5).transpose(0, 1), x(6, 5)), {}),
    ("linear", lambda: (x(5), x(6, 5).detach(), x(6)), {}),
    ("linear", lambda: (x(0, 5), x(6, 5), x(6)), {}),
    *[
        (name, arguments, {})
        for name in ("softmax", "log_softmax")
        for arguments in (
            lambda: (x(5, 37), -1),
            lambda: (x(2, 3, 4, 5), 1),
            lambda: (x(3, 4).T, 0),
            lambda: (x(), 0),
        )
    ],
    ("layer_norm", lambda: (x(3, 7, 37), [37], x(37), x(37)), {}),
    ("layer_norm", lambda: (x(3, 4, 5), [4, 5], None, x(4, 5)), {"eps": 0.1}),
    ("rms_norm", lambda: (x(3, 7, 37), [37], x(37)), {"eps": 1e-3}),
    ("rms_norm", lambda: (x(5), [5]), {}),
    ("cross_entropy", lambda: (x(19, 7), labels(19), x(7).detach().abs()), {"label_smoothing": 0.1}),
    *[
        ("cross_entropy", lambda: (x(3, 7, 4), labels(3, 4)), {"reduction": r})
        for r in ("mean", "sum", "none")
    ],
    ("cross_entropy", lambda: (x(5, 7), x(5, 7).softmax(1), x(7).detach().abs()), {"label_smoothing": 0.2}),
    ("cross_entropy", lambda: (x(7), x(7).softmax(0)), {}),
    ("embedding", lambda: (torch.randint(5, (3, 9)), x(7, 19)), {"padding_idx": -4}),
    ("embedding", lambda: (torch.randint(5, (20,)), x(7, 3)), {"padding_idx": 1, "scale_grad_by_freq": True}),
    ("swiglu", lambda: (x(5, 37), x(5, 37)), {}),
    ("rope", lambda: (by_token(2, 3, 5, 12), x(5, 6), x(5, 6)), {}),
    ("rope", lambda: (x(2, 5, 12), x(5, 6), x(1, 6)), {"interleaved": True}),
    (
        SDPA,
        lambda: (by_token(2, 4, 70, 8), by_token(2, 2, 70, 8), by_token(2, 2, 70, 12)),
        {"is_causal": True, "enable_gqa": True},
    ),
    (SDPA, lambda: (x(2, 3, 9, 8), x(3, 11, 8), x(3, 11, 4), x(3, 1, 11)), {"scale": 0.7}),
    (SDPA, lambda: (x(9, 8), x(5, 8), x(5, 4)), {"is_causal": True}),
    (SDPA, lambda: (x(2, 5, 8), x(2, 9, 8).detach(), x(2, 9, 4)), {"is_causal": True}),
    (SDPA, lambda: (x(2, 9, 8), x(2, 11, 8), x(2, 11, 4), x(9, 11)), {"window_size": (2, 1), "softcap": 1.5}),
    (SDPA, lambda: (x(2, 9, 8), x(2, 11, 8), x(2, 11, 4), with_a_blind_row(1) == 0), {}),
    (SDPA, lambda: (x(2, 9, 8), x(2, 11, 8), x(2, 11, 4), with_a_blind_row(-1e300)), {}),
]
FIRSTS = [*{case[0]: case for case in reversed(CASES)}.values()]


def reference(name):
    return REFERENCES.get(name) or getattr(F, name)


def with_gradients(function, arguments, options):
    result = function(*arguments, **options)
    inputs = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    grad = torch.linspace(-1, 2, result.numel()).view(result.shape).sin().bfloat16().to(result.dtype)
    return result, *torch.autograd.grad(result, inputs, grad)


@pytest.mark.parametrize("name,arguments,options", [pytest.param(*case, id=case[0]) for case in CASES])
def test_the_gradients_are_pytorchs(name, arguments, options, target):
    given = arguments()
    got, want = (with_gradients(f, given, options) for f in (getattr(kernels, name), reference(name)))
    assert_close(got, want, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name,arguments,options", [pytest.param(*case, id=case[0]) for case in FIRSTS])
def test_compiled_gradients_are_pytorchs(name, arguments, options, run_on):
    run_on("cpu")
    test_the_gradients_are_pytorchs(name, arguments, options, None)


@pytest.mark.parametrize("name,arguments,options", [pytest.param(*case, id=case[0]) for case in FIRSTS])
def test_half_precision_gradients_on_strided_input(name, arguments, options, target):
    """Their worst error is at most twice that of PyTorch's own in bf16."""

    def converted(tensors, dtype):
        floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in tensors]
        return [
            x.detach().to(dtype).requires_grad_(x.requires_grad) if f else x for x, f in zip(tensors, floats)
        ]

    given = converted(arguments(), torch.bfloat16)
    exact = with_gradients(reference(name), converted(given, torch.float64), options)
    theirs = getattr(F, name) if name == SDPA else reference(name)
    ours, theirs = (with_gradients(f, given, options) for f in (getattr(kernels, name), theirs))
    for got, peer, want in zip(ours, theirs, exact):
        assert got.dtype == torch.bfloat16
        assert (got - want).abs().max() <= 2 * (peer - want).abs().max()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_the_functions_and_their_gradients_make_one_graph(dynamic, run_on):
    run_on("interpret")

    def everything(arguments):
        return sum(
            getattr(kernels, name)(*x, **options).sum() for (name, _, options), x in zip(FIRSTS, arguments)
        )

    arguments = [
        [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in case[1]()]
        for case in FIRSTS
    ]
    inputs = [x for group in arguments for x in group if getattr(x, "requires_grad", False)]
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_close(*(torch.autograd.grad(f(arguments), inputs) for f in (compiled, everything)))


def test_the_functions_with_no_backward_make_one_graph_and_refuse_a_gradient(run_on):
    run_on("interpret")
    offsets = torch.tensor([0, 2, 6])

    def everything(a):
        heads, octets = a.view(6, 2, 4), (a * 9).to(torch.int8)
        return (
            kernels.conv2d(a.view(1, 2, 4, 6), a[:3].view(3, 2, 2, 2), padding=1),
            kernels.cumsum(a, 0),
            kernels.topk(a, 2).values,
            kernels.grouped_matmul(a, a.view(2, 8, 3), offsets),
            kernels.varlen_attention(heads, heads, heads, offsets, offsets),
            kernels.quantized_matmul(octets, octets.T),
        )

    a = x(6, 8)
    assert_close(torch.compile(everything, backend="aot_eager", fullgraph=True)(a.detach()), everything(a))
    for result in everything(a)[:-1]:
        with pytest.raises(wave.WaveError, match=r"no backward|no gradient"):
            (result.sum() + a.sum()).backward()


@pytest.mark.parametrize("name,arguments,options", [pytest.param(*case, id=case[0]) for case in FIRSTS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_autocast_gives_pytorchs_dtypes(name, arguments, options, dtype, run_on):
    run_on("interpret")
    given = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments()]
    with torch.autocast("cpu", torch.bfloat16):
        got, want = (with_gradients(f, given, options) for f in (getattr(kernels, name), reference(name)))
    assert [x.dtype for x in got] == [x.dtype for x in want]
    assert_close(got[0], want[0], rtol=0.05, atol=0.05)


def test_attention_keeps_nothing_of_quadratic_size(run_on):
    run_on("interpret")
    sizes, query = [], x(1, 100, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        kernels.scaled_dot_product_attention(query, query, query)
    assert max(sizes) == query.numel()


def test_a_model_exports_for_any_batch_and_length(example, run_on):
    run_on("interpret")
    model = example("transformer").Transformer(kernels, vocabulary=16, width=8, heads=2, layers=1)
    sizes = ({0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("length", min=3)},)
    program = torch.export.export(model, (torch.randint(16, (3, 9)),), dynamic_shapes=sizes).module()
    tokens = torch.randint(16, (5, 21))
    assert_close(*(torch.autograd.grad(f(tokens), model.blocks[0].key) for f in (program, model)))
