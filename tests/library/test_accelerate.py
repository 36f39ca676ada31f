"""Unmodified models under `accelerate`, and training on the library."""

import itertools
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from wave_dsl import kernels
from wave_dsl.jit.kernel import JitKernel

X = torch.arange(24.0).view(2, 3, 4).sin()


@pytest.fixture(autouse=True)
def _interpreted(run_on):
    run_on("interpret")


@pytest.mark.slow
def test_a_language_model_generates_the_same_tokens(example, run_on):
    import transformers  # slow to import

    run_on("cpu")
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(3, 96, (1, 20))}
    greedy_tokens = example("smollm").greedy_tokens
    with kernels.accelerate(force=True) as report:
        tokens = greedy_tokens(model, prompt, 6)
    assert torch.equal(tokens, greedy_tokens(model, prompt, 6)) and len(tokens.unique()) > 3
    assert (report.wave["linear"], report.wave["scaled_dot_product_attention"]) == (6 * 15, 6 * 2)
    assert not {"linear", "scaled_dot_product_attention"} & {name for name, _ in report.pytorch}


@pytest.mark.slow
def test_training_follows_pytorchs_loss(example, run_on):
    run_on("cpu")
    training = example("transformer")
    models = (
        training.Transformer(ops, vocabulary=32, width=32, heads=2, layers=2)
        for ops in (kernels, training.PYTORCH)
    )
    steps = [training.trainer(model, batch=2, length=24) for model in models]
    ours, theirs = (torch.tensor([step() for _ in range(50)]) for step in steps)
    assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert ours[-5:].mean() < 0.8 * ours[0]


CALLS = {
    "matmul": [lambda: X @ X.mT, lambda: X.matmul(other=X.mT), lambda: torch.matmul(X, X[0, 0])],
    "mm": [lambda: X[0].mm(X[1].T)],
    "bmm": [lambda: torch.bmm(X, mat2=X.mT)],
    "addmm": [lambda: torch.addmm(X[0, :, 0], X[0], X[1].T)],
    "softmax": [lambda: X.softmax(1), lambda: torch.softmax(X, 0, torch.float64), lambda: nn.Softmax(2)(X)],
    "log_softmax": [lambda: X.log_softmax(dim=1), lambda: F.log_softmax(X, -1)],
    "layer_norm": [lambda: nn.LayerNorm(4)(X)],
    "rms_norm": [lambda: nn.RMSNorm(4)(X), lambda: torch.rms_norm(X, [4])],
    "cross_entropy": [lambda: nn.CrossEntropyLoss()(X[0], torch.tensor([0, 3, 1]))],
    "embedding": [lambda: F.embedding(torch.tensor([2, 0]), X[0])],
    "conv2d": [
        lambda: F.conv2d(X, X.view(3, 2, 2, 2), padding=1),
        lambda: F.conv2d(X[None], X.view(12, 2, 1, 1), X[0].flatten(), (1, 1), (0, 0), (1, 1)),
    ],
    "max_pool2d": [lambda: nn.MaxPool2d(3, 2, 1)(X[None]), lambda: F.max_pool2d(X[None], (1, 2), dilation=2)],
    "cumsum": [lambda: X.cumsum(1)],
    "topk": [lambda: tuple(X.topk(2))],
}


@pytest.mark.parametrize("name,call", [(name, call) for name in CALLS for call in CALLS[name]])
def test_each_spelling_reaches_the_library(name, call):
    with kernels.accelerate(force=True) as report:
        got = call()
    assert report.wave == {name: 1}
    assert_close(got, call())


class Tagged(torch.Tensor):
    pass


LEFT = {
    "`dropout_p` needs PyTorch's mask": lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=1.0),
    "`input` has dtype torch.complex64": lambda: X.cfloat() @ X.cfloat().mT,
    "unexpected keyword argument 'beta'": lambda: torch.addmm(X[0, :, 0], X[0], X[1].T, beta=2),
    "`bias`": lambda: torch.addmm(X[0, :, :3], X[0], X[1].T),
    "needs a gradient": lambda: X.clone().requires_grad_().cumsum(0),
    "an argument is a Tagged": lambda: X.as_subclass(Tagged).softmax(0).as_subclass(torch.Tensor),
    "transform of torch.func": lambda: torch.func.grad(lambda x: x.softmax(0)[0, 0, 0])(X),
    "under a transform": lambda: torch.vmap(lambda x: x.softmax(0))(X),
    "its own order for equal": lambda: X.round().topk(2).indices,
    "no elements": lambda: X[:0].softmax(1),
}


@pytest.mark.parametrize("reason", LEFT)
def test_the_rest_is_left_to_pytorch_with_a_reason(reason):
    with kernels.accelerate(force=True) as report:
        got = LEFT[reason]()
    assert torch.equal(got, LEFT[reason]())
    assert not report.wave and any(reason in given for _, given in report.pytorch)


def test_pytorchs_errors_stay_its_own():
    with kernels.accelerate(force=True), pytest.raises(RuntimeError, match="batch2"):
        torch.bmm(X, X.mT[:1])


def test_the_report_as_text():
    with kernels.accelerate(force=True) as report:
        torch.cumsum(X.softmax(0).softmax(1) + X.shape[0], 0, out=X.clone())
    assert str(report).splitlines() == [
        "Wave          2 softmax",
        "PyTorch       1 cumsum: `out` is not supported",
        "PyTorch has the rest, for which the library has no function.",
    ]


def test_only_this_thread_and_this_block_are_accelerated():
    with kernels.accelerate(force=True) as report:
        thread = threading.Thread(target=lambda: X.softmax(0))
        thread.start()
        thread.join()
    X.softmax(0)
    assert not report.wave


def test_pytorchs_own_transformer_layer_trains():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def gradients():
        return torch.autograd.grad(layer(X).sin().sum(), [*layer.parameters()])

    with kernels.accelerate(force=True) as report:
        got = gradients()
    assert report.wave == {"linear": 4, "layer_norm": 2, "scaled_dot_product_attention": 1}
    assert_close(got, gradients())


def test_a_compiled_model_is_one_graph_with_the_kernels_in_it():
    def model(x):
        return (
            F.scaled_dot_product_attention(x, x, (x @ x.mT).softmax(1), dropout_p=1.0) + x.softmax(2)[..., :3]
        )

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with kernels.accelerate(force=True):
        got = compiled(X)
    assert_close(got, model(X))
    with (
        kernels.accelerate(force=True),
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile() as seen,
    ):
        compiled(X)
    names = [event.name for event in seen.events()]
    assert [names.count(f"wave::{op}") for op in ("matmul", "softmax", "call_1")] == [1, 1, 1]


@pytest.mark.parametrize("is_training", [False, True])
def test_a_compiled_model_has_the_library_for_each_function(is_training):
    def model(x):
        heads = F.rms_norm(F.layer_norm(F.linear(x, x[0].T @ x[1]), [4]), [4])[None]
        return F.cross_entropy(F.scaled_dot_product_attention(heads, heads, heads)[0, 0], torch.arange(3))

    x = X.clone().requires_grad_(is_training)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with (
        kernels.accelerate(force=True),
        mock.patch.object(JitKernel, "run", autospec=True, side_effect=JitKernel.run) as run,
    ):
        got = compiled(x)
    assert_close(got, model(x))
    assert run.call_count == (5 if is_training else 6)  # a graph that trains has PyTorch's attention


@pytest.mark.parametrize("how", ["plain", "reentrant", "compiled"])
def test_a_checkpointed_block_has_pytorchs_gradients(how):
    def block(a, b):
        return checkpoint(lambda a, b: (a @ b).softmax(1), a, b, use_reentrant=how == "reentrant")

    def gradients(block):
        a, b = X[0, :, :3].clone().requires_grad_(), X[1, :, :3].clone().requires_grad_()
        (block(a, b) @ b).sin().sum().backward()
        return a.grad, b.grad

    with kernels.accelerate(force=True) as report:
        got = gradients(torch.compile(block, backend="aot_eager") if how == "compiled" else block)
    assert_close(got, gradients(block))
    assert report.wave["matmul"] == (2 if how == "reentrant" else 1)


@pytest.mark.parametrize("name,call", [(name, CALLS[name][0]) for name in CALLS if name != "topk"])
def test_a_frozen_layers_result_can_be_changed_in_place(name, call):
    shift = torch.zeros((), requires_grad=True)
    with kernels.accelerate(force=True), torch.no_grad():
        result = call()
    result.add_(shift).sum().backward()
    assert shift.grad == result.numel()


@pytest.mark.parametrize(
    "rest",
    [
        lambda x: (x, x),
        lambda x: (x, x[..., :2]),
        lambda x: (x[:1], x[:1]),
        lambda x: (x[:, :1], x[:, :1]),
        lambda x: (x[0], x[0]),
        lambda x: (x, x, torch.ones(4, 4)),
        lambda x: (x, x, torch.ones(3, 4, 4)),
        lambda x: (x, x, torch.ones(4, 4, requires_grad=True)),
    ],
)
def test_attention_is_laid_out_as_pytorchs(rest):
    for order in itertools.permutations(range(4)):
        x = torch.empty_permuted((2, 3, 4, 5), order).normal_()
        with kernels.accelerate(force=True):
            got = F.scaled_dot_product_attention(x, *rest(x))
        assert_close(got, F.scaled_dot_product_attention(x, *rest(x)), check_stride=True)


def test_unfused_attention_can_be_changed_in_place_before_its_backward():
    def gradient(x):
        return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x).mul_(2).sin().sum(), x)

    with kernels.accelerate(force=True):
        got = gradient(X.clone().requires_grad_())
    assert_close(got, gradient(X.clone().requires_grad_()))


def test_a_compiled_block_inside_a_checkpoint_has_pytorchs_gradients():
    def gradients(block):
        a, b = X[0, :, :3].clone().requires_grad_(), X[1, :, :3].clone().requires_grad_()
        return torch.autograd.grad((block(a, b) * checkpoint(block, a, b, use_reentrant=False)).sum(), (a, b))

    with kernels.accelerate(force=True):
        got = gradients(torch.compile(lambda a, b: a @ b, backend="aot_eager", fullgraph=True))
    assert_close(got, gradients(torch.matmul))


def test_a_model_compiled_for_any_size_is_one_graph():
    def model(x, k):
        heads = x.view(*x.shape[:2], 2, 2).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).topk(k, 2).values

    with kernels.accelerate(force=True):
        got = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(X, 2)
    assert_close(got, model(X, 2))
