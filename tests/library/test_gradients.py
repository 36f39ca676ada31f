"""Each backward against PyTorch's, in float64; and the functions under autocast and in graphs."""

from functools import partial
from math import inf

import pytest
import torch
import torch.nn.functional as F
from library_references import REFERENCES
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import kernels


def x(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def by_token(batch, heads, tokens, width):
    return x(batch, tokens, heads, width).transpose(1, 2)


def labels(*shape):
    return torch.randint(7, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def channels_last(*shape):
    return x(*shape).detach().to(memory_format=torch.channels_last).requires_grad_()


def offsets(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def octets(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def packed(queries, keys):
    return x(sum(queries), 4, 8), x(sum(keys), 2, 8), x(sum(keys), 2, 6), offsets(*queries), offsets(*keys)


def paged():
    """The last two sequences share a page."""
    table, lengths = torch.tensor([[4, 0, 1], [2, 3, 0], [2, 0, 0]]), torch.tensor([11, 6, 3])
    return x(3, 4, 8), x(6, 4, 2, 8), x(6, 4, 2, 6), table, lengths


def experts():
    return x(3, 5, 8), x(4, 8), x(4, 10, 8), x(4, 10, 8), x(4, 8, 10), 2


def mamba(length):
    (u, delta, z), (b, c) = x(3, 2, 5, length), x(2, 2, length, 3).mT
    return u, delta, -x(5, 3).abs(), b, c, x(5), z, x(5)


def delta_net(length):
    (q, k), (g, beta) = F.normalize(x(2, 1, length, 2, 8), dim=-1), x(2, 1, length, 2).sigmoid()
    return q, k, x(1, length, 2, 6), -g / 8, beta


def attention(query, key, value, attn_mask=None, window_size=None, softcap=None, **options):
    if window_size is None:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    scores = (query @ key.mT / query.shape[-1] ** 0.5 / softcap).tanh() * softcap + attn_mask
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(-window_size[0]).tril(window_size[1])
    return scores.masked_fill(~seen, -inf).softmax(-1) @ value


def with_a_blind_row(value):
    return torch.zeros(9, 11, dtype=torch.float64).index_fill(0, torch.tensor(2), value)


SDPA = "scaled_dot_product_attention"

# The first case of each function is also compiled, and run in bf16.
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
    ("conv2d", lambda: (x(2, 6, 9, 11), x(4, 3, 3, 2), x(4)), {"stride": (2, 1), "padding": 1, "groups": 2}),
    ("conv2d", lambda: (channels_last(2, 4, 7, 6), x(6, 2, 3, 3), x(6)), {"padding": 1, "groups": 2}),
    ("conv2d", lambda: (x(3, 7, 6), x(2, 3, 2, 3)), {"padding": "same", "dilation": (2, 1)}),
    ("conv2d", lambda: (channels_last(2, 3, 12, 13), x(2, 3, 5, 1)), {"stride": 3, "padding": (0, 4)}),
    (
        "conv2d",
        lambda: (x(1, 2, 19, 17), x(2, 2, 3, 4)),
        {"stride": (4, 3), "dilation": (6, 2), "padding": 2},
    ),
    ("conv2d", lambda: (x(1, 2, 1, 2), x(2, 2, 1, 3)), {"stride": 5, "padding": (2, 3)}),
    ("conv2d", lambda: (x(0, 2, 4, 4), x(2, 2, 2, 2), x(2)), {"stride": 2}),
    ("cumsum", lambda: (x(3, 37, 5), 1), {}),
    ("cumsum", lambda: (x(), 0), {}),
    ("topk", lambda: (x(3, 37, 5), 4, 1), {}),
    ("topk", lambda: (x(4, 9).T, 2), {"largest": False}),
    ("sort", lambda: (x(3, 37, 5),), {"dim": 1}),
    ("sort", lambda: (x(3, 9) * torch.arange(9).remainder(2),), {"descending": True}),
    ("grouped_matmul", lambda: (x(80, 21), x(4, 21, 17), offsets(7, 0, 70, 3)), {}),
    ("grouped_matmul", lambda: (x(5, 4).detach(), x(2, 3, 4).mT, offsets(1, 4)), {}),
    ("grouped_matmul", lambda: (x(0, 4), x(2, 4, 3), offsets(0, 0)), {}),
    ("varlen_attention", lambda: packed((70, 0, 5, 2), (70, 3, 9, 2)), {"is_causal": True}),
    ("varlen_attention", lambda: packed((9, 1, 7), (12, 70, 7)), {"window_size": (3, 1), "softcap": 1.5}),
    ("varlen_attention", lambda: packed((9, 3), (4, 5)), {"is_causal": True, "scale": 0.7}),
    ("varlen_attention", lambda: packed((9, 3), (4, 5)), {}),
    ("paged_attention", paged, {}),
    ("paged_attention", paged, {"window_size": (4, -1), "softcap": 1.5}),
    ("mixture_of_experts", experts, {}),
    ("mixture_of_experts", experts, {"renormalize": False}),
    ("selective_scan", lambda: mamba(11), {"delta_softplus": True}),
    ("gated_delta_rule", lambda: delta_net(37), {}),
    ("gated_delta_rule", lambda: (*delta_net(5), None, x(1, 2, 8, 6), True), {}),
    ("int4_linear", lambda: (x(2, 5, 24), octets(0, 256, 7, 12), x(7, 3), x(7)), {}),
    ("mxfp4_linear", lambda: (x(5, 64), octets(0, 256, 7, 32), octets(124, 129, 7, 2), x(7)), {}),
]
FIRSTS = [*{case[0]: case for case in reversed(CASES)}.values()]
SLOW_TO_COMPILE = (
    "conv2d", "gated_delta_rule", "int4_linear", "mixture_of_experts", "mxfp4_linear", "paged_attention",
    "selective_scan", "sort", "topk", "varlen_attention",
)  # fmt: skip


def each(cases, slow=()):
    marked = [pytest.param(*case, id=case[0], marks=[pytest.mark.slow] * (case[0] in slow)) for case in cases]
    return pytest.mark.parametrize("name,arguments,options", marked)


def reference(name):
    return attention if name == SDPA else REFERENCES.get(name) or getattr(F, name)


def floats(result):
    """Several results become one."""
    if isinstance(result, torch.Tensor):
        return result
    return torch.cat([x.flatten() for x in result if x is not None and x.is_floating_point()])


def learned(arguments):
    return [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]


def like(result):
    return torch.linspace(-1, 2, result.numel()).view(result.shape).sin().bfloat16().to(result.dtype)


def with_gradients(function, arguments, options):
    result = floats(function(*arguments, **options))
    return result, *torch.autograd.grad(result, learned(arguments), like(result), retain_graph=True)


@each(CASES)
def test_the_gradients_are_pytorchs(name, arguments, options, target):
    given = arguments()
    got, want = (with_gradients(f, given, options) for f in (getattr(kernels, name), reference(name)))
    assert_close(got, want, rtol=1e-11, atol=1e-12)


@each(FIRSTS, slow=SLOW_TO_COMPILE)
def test_compiled_gradients_are_pytorchs(name, arguments, options, run_on):
    run_on("cpu")
    test_the_gradients_are_pytorchs(name, arguments, options, None)


@each(FIRSTS)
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
            floats(getattr(kernels, name)(*x, **options)).sin().sum()
            for (name, _, options), x in zip(FIRSTS, arguments)
        )

    arguments = [
        [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in case[1]()]
        for case in FIRSTS
    ]
    inputs = [x for group in arguments for x in group if getattr(x, "requires_grad", False)]
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_close(*(torch.autograd.grad(f(arguments), inputs) for f in (compiled, everything)))


@each(FIRSTS, slow=("gated_delta_rule",))
def test_a_second_derivative_is_pytorchs(name, arguments, options, run_on):
    def second(function):
        result, inputs = floats(function(*given, **options)), learned(given)
        firsts = torch.autograd.grad(result.sin(), inputs, like(result), create_graph=True)
        return torch.autograd.grad(sum((x * like(x)).sum() for x in firsts), inputs, materialize_grads=True)

    run_on("interpret")
    given = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments()]
    assert_close(second(getattr(kernels, name)), second(reference(name)), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    "name,arguments,spoiled",
    [
        ("varlen_attention", lambda: packed((5, 9), (5, 9)), [slice(5, None)] * 3),
        ("grouped_matmul", lambda: (x(9, 4), x(2, 4, 3), offsets(5, 4)), [slice(5, None), 1]),
        ("paged_attention", paged, [slice(0), (1, 3), 5]),
    ],
)
def test_a_nan_of_another_sequence_or_in_no_use_reaches_no_gradient(name, arguments, spoiled, target):
    given = arguments()
    _, *clean = with_gradients(getattr(kernels, name), given, {})
    for tensor, place in zip(given, spoiled):
        tensor.detach()[place] = torch.nan
    result = getattr(kernels, name)(*given)
    gradients = torch.autograd.grad(result, learned(given), like(result) + result * 0)
    for got, want, tensor in zip(gradients, clean, given):
        assert_close(got[~tensor.isnan()], want[~tensor.isnan()])


def test_the_scales_and_the_bias_of_an_fp8_product_have_gradients(target):
    a, b = (torch.randint(-4, 5, shape).float() for shape in [(5, 200), (200, 7)])
    given = [torch.rand(shape, requires_grad=True) for shape in [(5, 2), (1, 7), (7,)]]

    def ours(*tensors):
        return kernels.scaled_mm(a.to(wave.f8e4m3), b.to(wave.f8e4m3), *tensors, out_dtype=torch.float32)

    def theirs(scale_a, scale_b, bias):
        return (a * scale_a.repeat_interleave(128, 1)[:, :200]) @ (b * scale_b) + bias

    assert_close(*(with_gradients(f, given, {}) for f in (ours, theirs)), rtol=1e-4, atol=1e-4)


def test_the_weights_of_classes_have_a_gradient(target):
    """PyTorch gives one only with a target of probabilities."""
    logits, classes = x(9, 7), labels(9)
    loss = partial(kernels.cross_entropy, logits, classes, label_smoothing=0.1)
    assert torch.autograd.gradcheck(loss, x(7).detach().exp().requires_grad_(), fast_mode=True)


def test_the_gradient_of_a_sparse_embedding_is_dense():
    rows = kernels.embedding(torch.tensor([1]), table := x(3, 1), sparse=True)
    assert torch.autograd.grad(rows.sum(), table)[0].tolist() == [[0], [1], [0]]


@each([case for case in FIRSTS if hasattr(torch, case[0]) or hasattr(F, case[0])])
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
