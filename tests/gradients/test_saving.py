"""What a forward keeps for its derived backward, and what that backward then has to compute."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, constexpr, f32, index, read
from wave_dsl.interop.derivation import derivation_of
from wave_dsl.ops.mma import Mma
from wave_dsl.ops.reduce import Reduce

D, E, M, N = wave.symbols("D E M N")


@pytest.fixture
def kept():
    """A function from a call to its result, and the shapes that autograd keeps for it."""

    def kept(call):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
            return call(), sorted(map(tuple, shapes))

    return kept


def divided_last(scores, v):
    weights = wave.exp(scores() - wave.max(scores(), dim=N))
    return wave.mma(weights, read(v), dim=N) / wave.sum(weights, dim=N)


def divided_first(scores, v):
    weights = wave.exp(scores() - wave.maximum(wave.max(scores(), dim=N), -1e30))
    return wave.mma(weights * (1 / wave.sum(weights, dim=N)), read(v), dim=N)


def by_logsumexp(scores, v):
    peak = wave.max(scores(), dim=N)
    normalizer = peak + wave.log(wave.sum(wave.exp(scores() - peak), dim=N))
    return wave.mma(wave.exp(scores() - normalizer), read(v), dim=N)


def guarded_in_base_two(scores, v):
    peak = wave.max(scores(), dim=N)
    weights = wave.exp2((scores() - wave.where(peak == -math.inf, 0, peak)) * math.log2(math.e))
    total = wave.sum(weights, dim=N)
    return wave.mma(weights, read(v), dim=N) / wave.where(total == 0, 1, total)


def online(scores, v):
    start = [Register[M, f32](-1e30), Register[M, f32](0), Register[M, E, f32](0)]

    @wave.reduction(N, init_args=start, stop=index(M) + 1)
    def carried(peak, total, acc):
        top = wave.max(scores(), peak, dim=N)
        weights, decay = wave.exp(scores() - top), wave.exp(peak - top)
        return top, wave.sum(weights, total * decay, dim=N), wave.mma(weights, read(v), acc * decay)

    return carried[2] / carried[1]


@wave.kernel
def attention(q: Memory[M, D], k: Memory[N, D], v: Memory[N, E], spelling: constexpr):
    return spelling(lambda: wave.where(index(N) <= index(M), wave.mma(read(q), read(k), dim=D), -math.inf), v)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)


def derived(kernel, *arguments):
    """The backward that autograd would run on a compiled target, and the buffers that it is given."""
    operator = kernel._operator
    values = operator.signature.bind(arguments, {})
    derivation = derivation_of(operator, operator.contract(values))
    wanted = tuple(name for name, x in values.items() if torch.is_tensor(x))
    buffers = derivation.kept(wanted, True)
    return derivation._derived(wanted, (0,), buffers, derivation.style({}, True)).program, buffers


@pytest.mark.parametrize("spelling", [divided_last, divided_first, by_logsumexp, guarded_in_base_two, online])
def test_any_spelling_of_attention_takes_five_products_and_no_other_pass(same, find, spelling):
    q, k, v = torch.randn(7, 4), torch.randn(6, 4), torch.randn(6, 3)
    same(lambda *x: attention(*x, spelling), causal, q, k, v)
    program, buffers = derived(attention, q, k, v, spelling)
    assert sorted(x.dims for x in buffers[3:]) == [("M",), ("M",), ("M", "E")]
    assert len(find(program, Mma)) == 5
    assert {op.contracted for op in find(program, Reduce)} == {("E",)}


@pytest.mark.parametrize(
    "formula",
    [
        lambda lib, x, peak: lib.exp(x - peak),
        lambda lib, x, peak: lib.exp(x - peak) / (lib.exp(-peak) + 0.5),
        lambda lib, x, peak: lib.log(lib.exp(x - peak)) + 2 * peak,
        lambda lib, x, peak: lib.exp(x - peak) * lib.exp(x - peak) * lib.exp(peak),
        lambda lib, x, peak: lib.exp((x - peak) * x) * lib.exp(peak),
        lambda lib, x, peak: lib.where(x > 0, lib.exp(x - peak), 1) * lib.exp(peak),
        lambda lib, x, peak: lib.exp(x - peak) * lib.detach(lib.exp(peak)),
    ],
)
def test_a_peak_that_matters_gets_its_gradient(same, formula):
    @wave.kernel
    def kernel(x: Memory[M, N]):
        return formula(wave, read(x), wave.max(read(x), dim=N))

    same(kernel, lambda x: formula(torch, x, x.amax(1, keepdim=True)), torch.randn(3, 5))


def test_a_compiled_forward_saves_statistics_that_survive_large_scores(same, kept, monkeypatch):
    monkeypatch.setenv("WAVE_TARGET", "cpu")
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in [(150, 24), (150, 24), (150, 20)])
    _, shapes = kept(lambda: attention(q, k, v, divided_last))
    assert shapes == [(150,), (150,), (150, 20), (150, 20), (150, 24), (150, 24)]
    same(lambda *x: attention(*x, divided_last), causal, q, k, v, rtol=1e-3, atol=1e-4)
    (of_v,) = torch.autograd.grad(attention(q * 1e5, k * 1e5, v, divided_last).sum(), v)
    assert of_v.sum() == 150 * 20  # each query picks one key, with a weight of exactly 1


def test_an_argument_that_the_backward_does_not_read_is_not_kept():
    @wave.kernel
    def row_sums(x: Memory[M, N], gain: Memory[M]):
        return wave.sum(read(x), dim=N) * read(gain)

    leaf = torch.ones(2, 3, requires_grad=True)
    alive, result = weakref.ref(x := leaf * 1), row_sums(x, torch.tensor([2.0, 3.0]))
    del x
    gc.collect()
    assert alive() is None
    assert torch.autograd.grad(result.sum(), leaf)[0].tolist() == [[2] * 3, [3] * 3]


def test_the_backward_is_that_of_the_trace_that_ran(monkeypatch):
    monkeypatch.setenv("WAVE_TARGET", "cpu")
    gains = iter([2, 3, 5])

    @wave.kernel
    def scaled(x: Memory[M]):
        return read(x) * next(gains)

    x = torch.ones(3, requires_grad=True)
    for result in scaled(x), scaled(x):
        assert_close(torch.autograd.grad(result.sum(), x)[0], result.detach())


@pytest.mark.parametrize("target", ["interpret", "cpu"])
def test_a_backward_follows_a_constant_but_not_one_that_changed_under_it(target):
    table, x = torch.tensor([1.0, 2.0]), torch.ones(2, requires_grad=True)

    @wave.kernel(target=target)
    def weighted(x: Memory[M]):
        return read(x) * read(wave.constant(table, (M,)))

    for _ in range(2):
        assert_close(torch.autograd.grad(weighted(x).sum(), x)[0], table)
        result = weighted(x)
        table *= 3
    with pytest.raises(wave.WaveError, match="has changed since the forward call"):
        result.sum().backward()


def scaled_scores(formula):
    @wave.kernel
    def kernel(q: Memory[M, D], k: Memory[N, D], v: Memory[N, E], scale: Memory[M]):
        return formula(wave.mma(read(q), read(k), dim=D), read(v), read(scale))

    return kernel


def test_no_gradient_reaches_a_divisor_through_integers(same, leaves):
    same(
        scaled_scores(lambda s, v, scale: wave.mma((s / scale).to(wave.i32).to(s.dtype), v, dim=N) * scale),
        lambda q, k, v, scale: (q @ k.T / scale[:, None]).int().double() @ v * scale[:, None],
        *leaves((5, 3), (7, 3), (7, 4), (5,)),
    )


@pytest.mark.parametrize("unused", [0, math.inf, math.nan])
@pytest.mark.parametrize("scaled", [lambda lib, s, x: s / x**0.5, lambda lib, s, x: lib.exp(s - lib.log(x))])
def test_the_scale_of_a_row_that_is_masked_whole_has_no_gradient(gradients, leaves, scaled, unused):
    kernel = scaled_scores(
        lambda s, v, scale: wave.mma(wave.where(index(N) < index(M), scaled(wave, s, scale), 0), v, dim=N)
    )
    tensors, scale = leaves((3, 2), (4, 2), (4, 5)), torch.tensor([1, 2, 3], dtype=torch.float64)
    expected = gradients(lambda q, k, v, x: scaled(torch, q @ k.T, x[:, None]).tril(-1) @ v, *tensors, scale)
    scale[0] = unused
    assert_close(gradients(kernel, *tensors, scale), expected)


def test_a_guard_that_a_negative_total_trips_leaves_the_peak_its_gradient(same):
    @wave.kernel
    def kernel(x: Memory[M, N]):
        weights = wave.exp(read(x) - wave.max(read(x), dim=N))
        total = wave.sum(weights * read(x), dim=N)
        return weights / wave.where(total > 0, total, 1)

    same(kernel, lambda x: (x - x.amax(1, keepdim=True)).exp(), -torch.rand(3, 5))


def test_a_loss_may_be_scaled_in_place(same, monkeypatch):
    @wave.kernel
    def weighted_mean(x: Memory[N], weight: Memory[N]):
        return wave.sum(read(x) * read(weight), dim=N) / wave.sum(read(weight), dim=N)

    monkeypatch.setenv("WAVE_TARGET", "cpu")
    same(lambda *x: weighted_mean(*x).div_(4), lambda x, w: x @ w / w.sum() / 4, *torch.rand(2, 5))
