"""A derived backward by hand, in a file, and in PyTorch's graphs."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wave_dsl as wave
from wave_dsl import Memory, read

(N,) = wave.symbols("N")


@wave.kernel(dynamic=[..., N])
def rms_norm(x: Memory[..., N], weight: Memory[N] = None, *, eps: float = 0.5):
    normalized = read(x) * wave.rsqrt(wave.sum(read(x) * read(x), dim=N) / N + eps)
    return normalized if weight is None else normalized * read(weight)


def reference(x, weight):
    return torch.rms_norm(x, weight.shape, weight, 0.5)


@pytest.fixture
def case():
    """Arguments, a result's gradient, and the arguments' gradients."""
    x, weight, grad = (torch.randn(shape, requires_grad=True) for shape in [(3, 5), (5,), (3, 5)])
    return x, weight, grad.detach(), torch.autograd.grad(reference(x, weight), (x, weight), grad)


def test_it_can_be_called_and_explained(case):
    x, weight, grad, want = case
    assert_close(rms_norm.backward(grad, x, weight), want)
    assert_close(rms_norm.backward(grad=grad * weight, x=x, eps=0.5), want[0])
    assert "rms_norm_backward" in str(rms_norm.with_options(target="cpu").backward.explain(grad, x, weight))


def test_it_has_a_backward_of_its_own(case):
    x, weight, grad, _ = case
    of_x, _ = torch.autograd.grad(reference(x, weight), (x, weight), grad.requires_grad_(), create_graph=True)
    want = torch.autograd.grad(of_x, (grad, x, weight), x)
    assert_close(rms_norm.backward.backward((x, None), grad, x, weight), want)


@pytest.mark.parametrize(
    "call,message",
    [
        (lambda x: rms_norm.backward(), "needs a gradient"),
        (lambda x: rms_norm.backward((x, x), x), "has 1 result, but its backward is given 2 gradients"),
        (lambda x: rms_norm.backward(x[:2], x), "has size 2 in `grad` but 3 in `x`"),
        (lambda x: rms_norm.backward(x, x.int()), "no gradient to give"),
    ],
)
def test_a_mistaken_call(call, message):
    with pytest.raises(wave.WaveError, match=message):
        call(torch.ones(3, 5))


def test_it_can_be_saved_and_attached_to_a_loaded_kernel(case, tmp_path):
    (x, weight, grad, want), kernel = case, rms_norm.with_options(target="cpu")
    assert_close(torch.autograd.grad(kernel.compile(x, weight)(x, weight), (x, weight), grad), want)
    kernel.compile(x, weight).save(tmp_path / "forward.wave")
    kernel.backward.compile(grad, x, weight).save(tmp_path / "backward.wave")
    loaded = wave.load(tmp_path / "forward.wave")
    with pytest.raises(wave.WaveError, match="no trace to derive one from"):
        loaded(x, weight).backward(grad)
    loaded.register_backward(wave.load(tmp_path / "backward.wave"))
    assert_close(torch.autograd.grad(loaded(x, weight), (x, weight), grad), want)


class Model(torch.nn.Module):
    def forward(self, x, weight):
        return rms_norm(x * 1, weight)


WAYS = {
    "compiled": lambda *_: torch.compile(Model(), backend="aot_eager", fullgraph=True, dynamic=True),
    "exported": lambda *x: torch.export.export(Model(), x).module(),
    "checkpointed": lambda *_: lambda *x: checkpoint(Model(), *x, use_reentrant=False),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_has_the_same_gradients(case, monkeypatch, way):
    monkeypatch.setenv("WAVE_TARGET", "cpu")
    x, weight, grad, want = case
    model = WAYS[way](x.detach(), weight.detach())
    assert_close(torch.autograd.grad(model(x, weight), (x, weight), grad), want)
    torch.compiler.reset()


def test_a_batch_of_gradients(case):
    x, weight, grad, want = case
    got = torch.autograd.grad(
        rms_norm(x, weight), (x, weight), torch.stack([grad, -grad]), is_grads_batched=True
    )
    assert_close(got, tuple(torch.stack([x, -x]) for x in want))


def test_a_list_of_arguments_that_go_only_by_position():
    @wave.kernel
    def square(x: Memory[N], /):
        return read(x) ** 2

    items = [torch.randn(n, requires_grad=True) for n in (2, 3)]
    assert_close(torch.autograd.grad(torch.cat(square.foreach(items)).sum(), items), [2 * x for x in items])
