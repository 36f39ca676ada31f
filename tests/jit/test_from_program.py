"""A kernel that is built from another's trace behaves as that one does."""

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read
from wave_dsl.jit.options import Options
from wave_dsl.passes.canonicalize import canonicalize
from wave_dsl.tracing.replay import signature_of, tensor_parameter

M, N, K = wave.symbols("M N K")


@wave.kernel
def moments(x: Memory[M, N], gain: float, shift: wave.i8):
    @wave.reduction(N, init_args=[Register[M, f32](0), Register[M, f32](-99), Register[f32](0)])
    def loop(total, peak, everything):
        tile = read(x) * gain + shift
        return (
            wave.sum(tile, total, dim=N),
            wave.max(tile, peak, dim=N),
            everything + wave.sum(tile, dim=(M, N)),
        )

    return loop[2], loop[0] - loop[1]


@wave.kernel
def prefix_product(x: Memory[M, N], w: Memory[N, K], lengths: Memory[M]):
    @wave.reduction(N, init_args=[Register[M, K, f32](0)], stop=read(lengths))
    def product(acc):
        return wave.mma(read(x), read(w), acc, dim=N)

    return wave.permute(product, (K, M))


@wave.kernel
def gather_and_count(x: Memory[M, N], places: Memory[K], counts: Memory[N]):
    wave.atomic_add(1, counts, at={N: read(places)})
    return read(x, at={N: read(places)}, fill=-1)


@wave.kernel
def scan_in_place(x: Memory[..., N], floor: Memory[...]):
    least = read(floor)
    wave.write(wave.scan(lambda a, b: wave.maximum(wave.maximum(a, b), least), read(x), dim=N), x)


@wave.kernel
def best_pairs(x: Memory[M, N]):
    half, two = wave.dim("half", N // 2), wave.dim("two", 2)
    weights = read(wave.constant(torch.tensor([1.0, 3.0]), (two,)))
    return [wave.argmax(wave.sum(wave.split(read(x), N, (half, two)) * weights, dim=two), dim=half)]


@wave.kernel
def suffix_sums(x: Memory[M, N]):
    sums, unreturned = wave.zeros((M, N), f32), wave.zeros(M, f32)
    wave.write(read(x, at={N: 1}), unreturned)

    @wave.loop(N, init_args=[Register[M, f32](0)], until=lambda total: total > 9, reverse=True)
    def _(total):
        wave.write(total, sums)
        return total + read(x)

    return sums, read(unreturned)


@wave.kernel
def bump_then_read(x: Memory[M, N], y: Memory[M, N]):
    wave.write(read(x) + 1, x)
    return read(y)


def whole(*shape):
    """Small integers add up exactly in any order."""
    return torch.randint(-4, 5, shape).float()


CASES = {
    moments: lambda m, n: [whole(m, n), 0.5, -3],
    prefix_product: lambda m, n: [whole(m, n), whole(n, 5), torch.randint(0, n, (m,))],
    gather_and_count: lambda m, n: [whole(m, n), torch.randint(-1, n + 1, (9,)), torch.zeros(n).int()],
    scan_in_place: lambda m, n: [whole(m, n), whole(m)],
    best_pairs: lambda m, n: [whole(m, n)],
    suffix_sums: lambda m, n: [whole(m, n)],
}
each_kernel = pytest.mark.parametrize("kernel", CASES, ids=lambda kernel: kernel.__name__)


def rebuilt(kernel, *arguments, change=lambda program: program):
    version = kernel.compile(*arguments)._jit
    signature, buffers, returned = version.signature, version.admission.buffers, version.returned
    parameters = [
        tensor_parameter(x, buffers[x]) if x in buffers else signature.parameters[x] for x in signature.names
    ]
    results = returned.buffers if returned.as_tuple else next(iter(returned.buffers), None)
    again = signature_of(change(version.lowering.trace), parameters, buffers, results, returned.rules)
    return wave.Kernel(again, Options())


def assert_same_effect(function, kernel, arguments):
    """Both what is returned and what is written."""
    copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    want = kernel.with_options(target="interpret")(*copies)
    assert_close((function(*arguments), arguments), (want, copies), rtol=0, atol=0)


@each_kernel
@pytest.mark.parametrize("target", ["interpret", "cpu", "sim:sm_80", "sim:gfx942"])
def test_it_runs_on_any_target_at_other_sizes(kernel, target):
    again = rebuilt(kernel, *CASES[kernel](3, 4)).with_options(target=target)
    assert_same_effect(again, kernel, CASES[kernel](7, 150))


@each_kernel
def test_the_program_may_have_been_through_a_pass(kernel):
    again = rebuilt(kernel, *CASES[kernel](3, 4), change=canonicalize).with_options(target="interpret")
    assert_same_effect(again, kernel, CASES[kernel](7, 150))


@each_kernel
def test_it_goes_into_a_graph(kernel):
    again = rebuilt(kernel, *CASES[kernel](3, 4)).with_options(target="interpret")
    torch.compiler.reset()
    compiled = torch.compile(lambda *xs: again(*xs), backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in (7, 150), (5, 20):
        assert_same_effect(compiled, kernel, CASES[kernel](*sizes))


@pytest.mark.parametrize("kernel", [best_pairs, suffix_sums], ids=lambda kernel: kernel.__name__)
def test_it_is_traced_once_and_can_be_saved(kernel, runs, tmp_path):
    again, arguments = rebuilt(kernel, whole(3, 4)), [whole(7, 150)]
    runs.clear()
    again(*arguments)
    again.compile(*arguments).save(tmp_path / "again.wave")
    assert runs == [kernel.__name__]
    assert_same_effect(wave.load(tmp_path / "again.wave"), kernel, arguments)


def test_two_parameters_may_be_one_tensor():
    again, x = rebuilt(bump_then_read, whole(3, 4), whole(3, 4)), torch.zeros(3, 4)
    assert again(x, x).eq(1).all() and x.eq(1).all()


def test_it_may_be_a_backward():
    @wave.kernel(target="interpret")
    def double(x: Memory[M]):
        return read(x) * 2

    @wave.kernel
    def backward(grad: Memory[M]):
        return read(grad) * 2

    double.register_backward(rebuilt(backward, whole(3)).with_options(target="interpret"))
    x = torch.ones(5, requires_grad=True)
    double(x).sum().backward()
    assert x.grad.eq(2).all()


def test_bad_arguments_are_refused():
    again = rebuilt(best_pairs, whole(3, 4))
    for x, message in (
        (whole(3, 5), "its factors"),
        (whole(3, 4).double(), "declared f32"),
        (whole(4), "rank"),
    ):
        with pytest.raises(wave.WaveError, match=message):
            again(x)
