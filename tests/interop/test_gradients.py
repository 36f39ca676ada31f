"""Attached backward kernels, and the errors where there is none."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import wave_dsl as wave
from wave_dsl import Memory

M, N, K = wave.symbols("M N K")


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch, _same_start):
    monkeypatch.setenv("WAVE_TARGET", "interpret")


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def product():
    @wave.kernel
    def matmul(a: Memory[M, K], b: Memory[K, N]):
        return wave.mma(wave.read(a), wave.read(b), dim=K)

    return matmul


@wave.kernel
def of_a(grad: Memory[M, N], b: Memory[K, N]):
    return wave.mma(wave.read(grad), wave.read(b), dim=N)


@wave.kernel
def of_b_transposed(grad: Memory[M, N], a: Memory[M, K]):
    return wave.mma(wave.read(grad), wave.read(a), dim=M)


@pytest.mark.parametrize("target", ["interpret", "cpu"])
def test_an_attached_kernel_gives_the_gradient(ops, target):
    assert torch.autograd.gradcheck(lambda x: ops.swish.with_options(target=target)(x, 0.5), [leaf(3, 4)])


def test_a_compiled_kernel_has_its_kernels_backward(ops):
    x = leaf(3, 4)
    assert torch.autograd.gradcheck(ops.swish.with_options(target="cpu").compile(x), [x])


def test_gradients_are_transposed_by_name():
    matmul = product()
    matmul.register_backward(of_a, "a")
    matmul.register_backward(of_b_transposed, "b")
    assert torch.autograd.gradcheck(matmul, [leaf(3, 3), leaf(3, 3)])


def test_gradients_are_broadcast_by_name():
    @wave.kernel
    def row_sums(x: Memory[M, N], rows: Memory[M], bias: Memory[M] = None):
        return wave.sum(wave.read(x), dim=N) * wave.read(rows)

    @row_sums.register_backward
    @wave.kernel
    def _(grad: Memory[M], rows: Memory[M]):
        return wave.read(grad) * wave.read(rows)

    assert torch.autograd.gradcheck(row_sums, [leaf(3, 3), torch.arange(3)])


def test_only_the_backwards_in_demand_run_and_keep_tensors():
    matmul, seen = product(), []
    matmul.register_backward(lambda grad, a: seen.append("b"), "b")
    matmul.register_backward(lambda grad, b, needed: seen.append(needed) or grad @ b.T, "a")
    a = leaf(2, 3) * 1
    alive, result = weakref.ref(a), matmul(a, leaf(3, 4).detach())
    del a
    gc.collect()
    assert alive() is None
    result.sum().backward()
    assert seen == [{"a"}]


def test_several_results_and_a_second_derivative():
    @wave.kernel
    def both(x: Memory[M]):
        return wave.exp(wave.read(x)), wave.read(x) * 3, wave.index(M)

    both.register_backward(lambda grad0, grad1, result0: grad0 * result0 + grad1 * 3)
    assert torch.autograd.gradcheck(both, [leaf(4)])
    assert torch.autograd.gradgradcheck(both, [leaf(4)])


def test_a_saved_argument_that_changes_is_noticed(ops):
    x = leaf(2, 3) * 1
    result = ops.swish(x)
    with torch.no_grad():
        ops.accumulate(result, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("way", ["compiled", "exported", "checkpointed"])
def test_a_graph_has_the_same_gradient(ops, compiled, way):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.swish(x * 2, 0.5).sum()

    x = leaf(3, 4)
    run = {
        "compiled": lambda: compiled(Model()),
        "exported": lambda: torch.export.export(Model(), (x.detach(),)).module(),
        "checkpointed": lambda: lambda x: checkpoint(Model(), x, use_reentrant=False),
    }[way]()
    assert_close(*(torch.autograd.grad(y, x) for y in (run(x), (2 * x * x.sigmoid()).sum())))


def written(ops, x):
    out = torch.zeros(4, 4, dtype=x.dtype)
    ops.accumulate(x, out[:3])
    return out.sum()


def overwritten(ops, x):
    out = x * 2
    ops.accumulate(x.detach(), out)
    return out.sum()


@wave.kernel
def any_row(x: Memory[M, N]):
    wave.atomic_exchange(wave.read(x), row := wave.zeros(N, x.dtype))
    return row


MISSING = {
    "through an atomic exchange": lambda ops, x: any_row(x).sum(),
    "writes `total`, and no gradient flows through a write": written,
    "kernel `accumulate` writes `total`": overwritten,
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("message", MISSING)
def test_no_backward_is_an_error_only_when_it_is_needed(ops, compiled, message, is_compiled):
    def run(x):
        return MISSING[message](ops, x) + x.sum(), x.sum()

    x, run = leaf(3, 4), compiled(run) if is_compiled else run
    run(x)[1].backward()
    assert x.grad.eq(1).all()
    with pytest.raises(wave.WaveError, match=message):
        run(x)[0].backward()


def test_what_an_attached_backward_leaves_out_is_derived(ops):
    assert torch.autograd.gradcheck(ops.swish, [leaf(3, 4), leaf(())])
    assert torch.autograd.gradgradcheck(ops.swish, [leaf(3, 4), leaf(())])


def test_a_result_whose_gradient_the_backward_ignores():
    @wave.kernel
    def twice(x: Memory[M]):
        return wave.read(x), wave.read(x)

    twice.register_backward(lambda grad0: grad0)
    twice(leaf(3))[0].sum().backward()
    with pytest.raises(wave.WaveError, match="does not take grad1"):
        sum(twice(leaf(3))).sum().backward()


def test_forward_mode_is_refused(ops):
    with forward_ad.dual_level(), pytest.raises(wave.WaveError, match="no forward-mode derivative"):
        ops.swish(forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2)))


def test_a_write_that_autograd_forbids_is_refused_before_it_happens(ops):
    base = torch.zeros(4, 4, dtype=torch.float64)
    with pytest.raises(wave.WaveError, match="autograd does not allow a write to `total`"):
        ops.accumulate(leaf(2, 4), base.chunk(2)[0])
    assert not base.any()


@pytest.mark.parametrize(
    "backward,of,message",
    [
        (3, (), "a backward cannot be a int"),
        (of_a, ("c",), "has no gradient of 'c'"),
        (lambda dy, a: None, (), "nothing to give its backward's parameter `dy`"),
        (lambda grad1: None, (), "takes `grad1`, which this call does not have"),
        (of_a, (), "returns 1 values, for the gradients of a, b"),
        (lambda grad: (grad, grad), (), r"gives shape \[2, 4\] for `a`, of shape \[2, 3\]"),
        (lambda grad: (None, None), (), "gives None for `a`"),
    ],
)
def test_a_mistaken_backward(backward, of, message):
    matmul = product()
    with pytest.raises(wave.WaveError, match=message):
        matmul.register_backward(backward, *of)
        matmul(leaf(2, 3), leaf(3, 4)).sum().backward()


def test_a_refused_write_leaves_its_tensor_as_it_was(ops):
    x = torch.ones(2, 3, requires_grad=True)
    with torch.no_grad():
        frozen_view = torch.zeros(4, 3)[:2]
    with torch.inference_mode():
        inferred = torch.zeros(2, 3)
    for total in (torch.zeros(2, 4), frozen_view, torch.zeros(2, 2, 3).unbind()[0], inferred):
        with pytest.raises(wave.WaveError, match="`total`"):
            ops.accumulate(x, total)
        assert not total.requires_grad and not total.any()
        assert total is inferred or total._version == 0


@pytest.mark.parametrize("is_detached", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_kernel_that_keeps_a_running_mean_trains_for_several_steps(is_detached, is_compiled):
    @wave.kernel
    def centred(x: Memory[M, N], running: Memory[N]):
        mean = wave.sum(wave.read(x), dim=M) / M
        wave.write(wave.read(running) / 2 + (wave.detach(mean) if is_detached else mean), running)
        return wave.read(x) - mean

    def step(x, running):
        return centred(x, running if is_detached or not is_compiled else running.detach())

    step = torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step
    x, running = leaf(3, 4), torch.zeros(4, dtype=torch.float64)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(step(x.sin(), running).square().sum(), x)
    assert_close(gradient, 2 * (x.sin() - x.sin().mean(0)) * x.cos())
    assert_close(running, 1.75 * x.sin().mean(0))
    assert running.requires_grad == (not is_detached and not is_compiled)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: torch.sgn(y).sum(),
        lambda y: torch.nn.functional.embedding(torch.tensor([0, 2, 0]), y, sparse=True).sum(),
        lambda y: y.register_hook(torch._neg_view) and y.square().sum(),
    ],
    ids=["zeros without memory", "sparse", "lazily negated"],
)
def test_a_gradient_that_is_no_plain_tensor(loss):
    @wave.kernel
    def doubled(x: Memory[M, N]):
        return wave.read(x) * 2

    x = leaf(3, 4)
    (ours,), (theirs,) = (torch.autograd.grad(loss(y), x) for y in (doubled(x), x * 2))
    assert_close(ours, theirs.to_dense())
