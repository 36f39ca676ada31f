"""Each op's rule."""

import math

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, constexpr, f64, index, read

M, N, K = wave.symbols("M N K")
NAN, INF = math.nan, math.inf


@wave.kernel
def of_one(x: Memory[M, N], function: constexpr):
    return function(read(x))


@wave.kernel
def of_two(x: Memory[M, N], y: Memory[N], function: constexpr):
    return function(read(x), read(y))


UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf sigmoid sinh cosh tanh sin cos tan
asin acos atan abs sign floor ceil trunc round""".split()  # noqa: SIM905
POINTS = torch.tensor([[-2.5, -1, -0.3, 0, 0.3, 1, 2.5, 40]], dtype=f64)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_value(same, name):
    same(lambda x: of_one(x, getattr(wave, name)), getattr(torch, name), POINTS)


BINARY = {
    "arithmetic": lambda lib, a, b: (a - b) * a / (b * b + 1) + -a,
    "mod": lambda lib, a, b: a % (b + 5),
    "pow": lambda lib, a, b: lib.clamp(a, 0) ** (b + 1),
    "constant powers": lambda lib, a, b: a**2 + a**3 + a**0 + 2**b,
    "atan2": lambda lib, a, b: lib.atan2(a, b),
    "maximum": lambda lib, a, b: lib.maximum(a, b),
    "minimum": lambda lib, a, b: lib.minimum(a, b),
    "clamp": lambda lib, a, b: lib.clamp(a, -1, 0.3) + lib.clamp(a, b) + lib.clamp(a, b, b + 1),
    "where": lambda lib, a, b: lib.where(a > b, a * a, b * 3),
    "detach": lambda lib, a, b: a * lib.detach(a * b) + b,
}


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_values_at_its_ties_and_kinks(same, name):
    function, column = BINARY[name], POINTS[:, :-1].T.expand(7, 7)
    ours = lambda a, b: function(wave, a, b)  # noqa: E731
    same(lambda a, b: of_two(a, b, ours), lambda a, b: function(torch, a, b), column, POINTS[0, :-1])


@pytest.mark.parametrize(
    "ours,theirs",
    [(wave.max, torch.amax), (wave.min, torch.amin), (wave.sum, torch.sum), (wave.prod, torch.prod)],
)
def test_a_reduction_of_ties_zeros_and_nan(same, ours, theirs):
    x = torch.tensor([[1, 3, 3, 1], [2, 0, 5, 4], [0, 0, 5, -1], [1, 2, 3, 4], [-INF] * 4, [1, NAN, 2, 3]])
    rows = slice(4 if ours is wave.prod else None)
    same(lambda x: of_one(x, lambda x: ours(x, dim=N)), lambda x: theirs(x, 1), x[rows])


def test_a_product_has_second_derivatives_at_its_zeros(check):
    x = torch.tensor([[2, 0, 5], [0, 0, 3], [1, 2, 3]], dtype=f64, requires_grad=True)
    check(lambda x: of_one(x, _product), x)


def _product(x):
    return wave.prod(x, dim=N)


def twin():
    return wave.dim("twin", N)


def halves():
    return wave.dim("pair", 2), wave.dim("half", N // 2)


def swapped(x):
    pair, half = halves()
    first, second = wave.unbind(wave.split(x, N, (pair, half)), pair)
    return wave.merge(wave.stack([second * first, first], pair), (pair, half), N)


def affine(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def softmax_state(left, right):
    peak = wave.maximum(left[0], right[0])
    return peak, left[1] * wave.exp(left[0] - peak) + right[1] * wave.exp(right[0] - peak)


FORMULAS = {
    "fma": lambda x, y: wave.fma(x, y, x),
    "a mean": lambda x, y: wave.sum(x * y, dim=(M, N)) / (M * N),
    "an init": lambda x, y: wave.max(x, y, dim=M) * wave.sum(x, y, dim=M),
    "a vector product": lambda x, y: wave.mma(x, y, dim=N),
    "a product with itself": lambda x, y: wave.mma(x * y, wave.rename(x, {N: twin()}), dim=M),
    "a product of two dimensions": lambda x, y: wave.mma(x, x * y, dim=(M, N)),
    "the sum of a product": lambda x, y: wave.sum(wave.mma(x, wave.rename(x, {N: twin()}), dim=M), dim=N),
    "split and merge": lambda x, y: swapped(x * y),
    "a shift": lambda x, y: wave.take(x * y, at={N: index(N) - 2}, fill=wave.sum(y, dim=N)),
    "a shift for each row": lambda x, y: wave.take(x * y, at={N: index(M) + 1 - index(N)}),
    "a diagonal": lambda x, y: wave.take(x * y, at={N: index(M)}),
    "repeats": lambda x, y: wave.take(x * y, at={N: index(N) // 2}),
    "picks of a large value": lambda x, y: wave.topk(
        x * wave.rename(y, {N: twin()}), dim=twin(), into=wave.dim("K", 2)
    )[0],
    "topk": lambda x, y: wave.topk(x * y, dim=N, into=wave.dim("K", 3))[0],
    "sort": lambda x, y: wave.sort(x * y, dim=N)[0],
    "cumsum": lambda x, y: wave.cumsum(x * y, dim=N) * wave.cumsum(x, dim=M, reverse=True),
    "a running product": lambda x, y: wave.scan(lambda a, b: a * b, x + y, dim=N),
    "a linear recurrence": lambda x, y: wave.scan(affine, (y, x), dim=N)[1],
    "a running softmax": lambda x, y: wave.scan(softmax_state, (x, y), dim=N, reverse=True)[1],
    "a scan that captures": lambda x, y: wave.scan(lambda a, b: a + b + a * b * y, x, dim=M),
    "a scan that keeps the last": lambda x, y: wave.scan(lambda a, b: b, x * y, dim=N),
    "an unused argument": lambda x, y: x + Register[M, N, f64](1),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula(check, name):
    check(lambda x, y: of_two(x, y, FORMULAS[name]) + 0 * y.sum(), (3, 6), (6,))


def test_scalars_that_are_tensors(check):
    @wave.kernel
    def scaled(x: Memory[M], gain: float, power: wave.f64, unused: float, times: int):
        return wave.abs(read(x) * gain) ** power * times

    check(scaled, (4,), (), (), (), 3)


def test_what_is_masked_gives_no_gradient_though_it_holds_nan(gradients):
    @wave.kernel
    def masked(x: Memory[M, N], w: Memory[K, N], length: int):
        roots = wave.where(read(x) > 0, wave.sqrt(read(x)), 0)
        scores = wave.where(index(K) < length, wave.mma(roots, read(w), dim=N), -INF)
        return wave.log(wave.sum(wave.exp(scores - wave.max(scores, dim=K)), dim=K))

    x, w = torch.randn(3, 4), torch.randn(5, 4)
    want = gradients(masked, x.clamp(min=0), w[:3], 3)
    w[3:] = NAN
    got = gradients(masked, x.where(x > 0, NAN), w, 3)
    assert all(x.isfinite().all() for x in got) and not got[1][3:].any()
    assert_close((got[0], got[1][:3]), want)


@pytest.mark.parametrize("dtype", [wave.f16, wave.bf16])
def test_the_products_of_a_narrow_kernel_stay_narrow(gradients, find, stages, dtype):
    @wave.kernel(target="cuda:sm_80")
    def layer(x: Memory[M, K], w: Memory[N, K]):
        return wave.tanh(wave.mma(read(x), read(w), dim=K)).to(x.dtype)

    x, w, grad = (torch.randn(8, 8).to(dtype) for _ in range(3))
    products = find(stages(layer.backward, grad, x, w)["trace"], wave.ops.mma.Mma)
    assert len(products) == 3 and {x.dtype for op in products for x in op.inputs} == {dtype}
    got = gradients(layer.with_options(target="interpret"), x, w)
    want = gradients(lambda x, w: (x @ w.T).tanh(), x.double(), w.double())
    assert_close(got, tuple(x.to(dtype) for x in want), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "exponent",
    [
        lambda masked, t: masked * t,
        lambda masked, t: (masked - wave.max(masked, dim=N)) / t,
        lambda masked, t: -(t * (wave.max(masked, dim=N) - masked)),
    ],
)
def test_a_temperature_gets_no_gradient_from_scores_that_are_masked(check, exponent):
    @wave.kernel
    def kernel(x: Memory[M, N], temperature: Memory[M]):
        masked = wave.where(index(N) <= index(M), read(x), -math.inf)
        weights = wave.exp(exponent(masked, wave.exp(read(temperature))))
        return weights / wave.sum(weights, dim=N)

    check(kernel, (3, 4), (3,))


@pytest.mark.parametrize("step", [None, 2])
def test_the_scale_of_an_online_softmax_gets_no_gradient_from_its_first_peak(check, step):
    @wave.kernel
    def kernel(x: Memory[M, N], log_scale: Memory[M]):
        scale, start = wave.exp(read(log_scale)), [wave.Register[M, wave.f64](x) for x in (-math.inf, 0)]

        @wave.reduction(N, start, step=step)
        def online(peak, total):
            top = wave.max(read(x), peak, dim=N)
            decayed = total * wave.exp2((peak - top) * scale)
            return top, wave.sum(wave.exp2((read(x) - top) * scale), decayed, dim=N)

        return online[0] * scale + wave.log2(online[1])

    check(kernel, (3, 5), (3,), twice=step is None)
