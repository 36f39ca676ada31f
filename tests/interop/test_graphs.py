"""A kernel as an op of PyTorch's: in graphs, on tensors with no data, and in the profiler."""

import runpy
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory

M, N = wave.symbols("M N")
X = torch.arange(24.0).view(4, 6) / 8


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@wave.kernel
def pooled(x: Memory[M, N], width: int):
    group, member = wave.dim("group", N // width), wave.dim("member", width)
    taps = wave.constant(torch.tensor([1.0, 2.0]), wave.symbols("TAPS"))
    total = wave.sum(wave.read(taps), dim=taps.dims)
    return wave.sum(wave.read(wave.split(x, N, (group, member))), dim=member) * total


def model(ops):
    def run(x):
        total, store = torch.ones_like(x), x * 3
        ops.accumulate(x + 1, total, rate=0.5)
        old, peaks = ops.swap_out(total, store)
        return ops.scaled_sums(old + store, 2.0, times=3) + peaks

    return run


def expected(x):
    return (x * 3 + 1 + (x + 1) / 2).sum(1) * 6 + (x * 3).amax(1)


@pytest.mark.parametrize(
    "name,arguments",
    [
        ("scaled_sums", lambda: (X.clone(), 2.0, 3)),
        ("accumulate", lambda: (X.clone(), X.clone())),
        ("swap_out", lambda: (X.clone(), X + 1)),
        ("swish", lambda: (X.clone().requires_grad_(), 0.5)),
    ],
)
def test_opcheck(ops, name, arguments):
    class Seen(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append((op, args))
            return op(*args)

    calls, given = [], arguments()
    with Seen():
        getattr(ops, name)(*given)
    ((op, args),) = [call for call in calls if call[0].namespace == "wave"]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile_makes_one_graph(ops, compiled, backend):
    assert_close(compiled(model(ops), backend)(X), expected(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "record",
    [
        lambda f: make_fx(f)(X),
        lambda f: make_fx(f, tracing_mode="symbolic")(X),
        lambda f: torch.export.export(Calls(f), (X,)).module(),
        lambda f: torch.export.export(Calls(f), (X,), strict=True).module(),
        lambda f: torch.export.export(Calls(f), (X,)).run_decompositions().module(),
    ],
)
def test_a_recorded_graph_runs_the_kernels(ops, record):
    assert_close(record(model(ops))(-X), expected(-X))


def test_a_compiled_function_writes_its_arguments(ops, compiled):
    total = torch.ones(4, 12)
    compiled(lambda x, total: ops.accumulate(x, total[:, ::2]))(X, total)
    assert_close(total[:, ::2], X + 1)
    assert total[:, 1::2].eq(1).all()


def test_one_tensor_under_two_names_stays_one(compiled):
    @wave.kernel
    def write_then_read(x: Memory[M, N], out: Memory[M, N]):
        wave.write(7, out)
        return wave.read(x)

    assert compiled(lambda x: write_then_read(x, x))(X.clone()).eq(7).all()


def test_new_sizes_and_scalars_share_a_graph(ops, compiled):
    run = compiled(lambda x, gain, times: ops.scaled_sums(pooled(x, 2), gain, times), dynamic=True)
    for rows, gain, times in [(4, 0.5, 2), (5, 0.25, 3), (9, 0.1, 7)]:
        x = torch.randn(rows, 2 * rows + 2)
        assert_close(run(x, gain, times), x.sum(1) * 3 * gain * times)
    assert len(run.graphs) <= 2  # PyTorch starts over once, for the float


@pytest.mark.parametrize("scalar", [int, torch.tensor])
def test_a_scalar_that_does_not_fit_is_refused_when_the_graph_runs(compiled, scalar):
    @wave.kernel
    def clamp(x: Memory[N], limit: int):
        return wave.minimum(wave.read(x), limit)

    run, x = (
        compiled(lambda x, limit: clamp(x, limit), dynamic=True),
        torch.tensor([5, 100], dtype=torch.int8),
    )
    assert run(x, scalar(50)).tolist() == [5, 50]
    with pytest.raises(wave.WaveError, match="300 does not fit in i8"):
        run(x, scalar(300))


def test_a_symbolic_size_is_computed_once_for_each_of_its_parts(compiled):
    @wave.kernel
    def count(x: Memory[N]):
        size = wave.cast(N, wave.i64)
        for _ in range(40):
            size = wave.maximum(size, size)
        return wave.index(wave.dim("G", size + 1))

    assert compiled(lambda x: count(x), dynamic=True)(torch.ones(3)).tolist() == [0, 1, 2, 3]


def test_an_exported_size_follows_the_kernels_rule():
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Calls(lambda x: pooled(x, 2).flatten() + 0), (X,), dynamic_shapes=sizes)
    x = torch.randn(7, 10)
    assert_close(program.module()(x), x.view(-1, 2).sum(1) * 3)


def test_a_size_that_depends_on_data(ops, compiled):
    assert_close(compiled(lambda x: ops.scaled_sums(x[x[:, 0] > 1]))(X), X[2:].sum(1))


def test_each_constexpr_gets_its_own_graph(ops, compiled):
    @wave.kernel
    def power(x: Memory[M, N], options: wave.constexpr):
        return wave.read(x) ** options[0] if options[0] > 1 else wave.read(x)

    def adding(n):
        return lambda row: row + n

    run = compiled(lambda x, n, function: ops.scaled_sums(power(x, (n, "")), function=function))
    for n in range(1, 4):
        assert_close(run(X, n, adding(n)), (X**n + n).sum(1))
    assert_close(run(X, 3, adding(9)), (X**3 + 9).sum(1))


def test_so_does_each_function_inside_a_constexpr(compiled):
    @wave.kernel
    def apply(x: Memory[M, N], steps: wave.constexpr):
        return steps[0](wave.read(x)) * steps[1]

    run = compiled(lambda x, function: apply(x, (function, 2)))
    for function in map(adding_by_closure, (1, 2)):
        assert_close(run(X, function), function(X) * 2)


def test_kernels_with_options_and_compiled_ones_work_in_a_graph(ops, compiled):
    version, interpreted = ops.scaled_sums.compile(X), ops.scaled_sums.with_options(target="interpret")
    assert_close(compiled(lambda x: version(x) + interpreted(x))(X), 2 * X.sum(1))


def test_making_a_kernel_breaks_the_graph(ops):
    run = torch.compile(lambda x: ops.scaled_sums.with_options(target="interpret")(x + 1), backend="eager")
    assert_close(run(X), (X + 1).sum(1))


def test_a_kernel_that_no_longer_fits_its_graph_is_refused():
    flags = {"reduces": True}

    @wave.kernel
    def fickle(x: Memory[M, N]):
        return wave.sum(wave.read(x), dim=N) if flags["reduces"] else wave.read(x)

    graph = make_fx(lambda x: fickle(x))(X)
    flags["reduces"] = False
    with pytest.raises(wave.WaveError, match="has changed since this graph was made"):
        graph(X)


def test_an_exported_program_loads_where_its_kernel_is_defined(tmp_path):
    (tmp_path / "layers.py").write_text(
        "import torch, wave_dsl as wave\n"
        "@wave.kernel\n"
        "def triple(x: wave.Memory[...], by: wave.constexpr): return wave.read(x) * by[0]\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x): return triple(x, (3, torch.float32))\n"
    )
    model = runpy.run_path(str(tmp_path / "layers.py"), run_name="layers")["Model"]()
    torch.export.save(torch.export.export(model, (torch.ones(2),)), tmp_path / "m.pt2")
    load = (
        "import torch, wave_dsl\n"
        "run = torch.export.load('m.pt2').module()\n"
        "try: run(torch.ones(2))\n"
        "except wave_dsl.WaveError as error: print(error.args[0])\n"
        "import layers; print(run(torch.ones(2)).tolist())"
    )
    output = subprocess.run(
        [sys.executable, "-c", load], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert (
        output.stdout == "this graph uses `layers.triple`, which this process has not defined\n[3.0, 3.0]\n"
    )


@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_meta_tensors_give_shapes_and_compile_nothing(target, lowerings):
    result = pooled.with_options(target=target)(torch.empty(1 << 20, 1 << 20, device="meta").half(), 4)
    assert (result.shape, result.dtype, result.device.type) == ((1 << 20, 1 << 18), torch.float16, "meta")
    assert not lowerings


def test_fake_tensors_are_checked_as_real_ones_are(ops):
    with FakeTensorMode():
        x = torch.empty(4, 6, device="cuda")
        assert (pooled(x, 3).shape, pooled(x, 3).device.type) == ((4, 2), "cuda")
        with pytest.raises(wave.WaveError, match="its factors group x member make 1 x 4"):
            pooled(x, 4)
        with pytest.raises(wave.WaveError, match="N has size 6 in `x` but 5 in `total`"):
            ops.accumulate(x, torch.empty(4, 5, device="cuda"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_only_what_is_written_gets_a_new_version(ops, device):
    x, total = torch.ones(2, 3, device=device), torch.ones(2, 3, device=device)
    ops.accumulate(x, total)
    assert x._version == 0 < total._version


def test_the_profiler_shows_each_kernel_by_name(ops):
    model(ops)(X)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(ops)(X)
    shapes = {event.name: event.input_shapes for event in profile.events() if event.name.startswith("wave::")}
    assert shapes == {
        "wave::accumulate": [[4, 6], [4, 6]],
        "wave::swap_out": [[4, 6], [4, 6]],
        "wave::scaled_sums": [[4, 6]],
    }


@dataclass(frozen=True)
class Adding:
    n: int = 0

    def __call__(self, row):
        return row + self.n


def adding_by_closure(n):
    add = Adding(n)
    return lambda row: add(row)


@pytest.mark.parametrize("adding", [Adding, adding_by_closure])
def test_a_constexpr_made_in_a_compiled_function_breaks_the_graph(ops, compiled, adding):
    def run(x, n):
        return ops.scaled_sums(x, function=adding(n))

    with pytest.raises(torch._dynamo.exc.Unsupported, match="made outside"):
        compiled(run)(X, 2)
    for n in (2, 3):
        assert_close(torch.compile(run, backend="aot_eager")(X, n), (X + n).sum(1))


def test_a_compiled_function_takes_arrays(ops, compiled):
    total = torch.ones(4, 6)
    compiled(lambda x, total: ops.accumulate(x, total))(X.numpy(), total.numpy())
    assert_close(total, X + 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_cuda_graph_may_not_hold_a_call_whose_scalar_is_a_tensor(ops, device):
    def is_capturable(make_gain):
        with FakeTensorMode():
            x, gain = torch.empty(4, 6, device=device), make_gain(2.0)
            nodes = make_fx(lambda x, gain: ops.scaled_sums(x, gain))(x, gain).graph.nodes
        (op,) = (node.target for node in nodes if str(node.target).startswith("wave."))
        return torch.Tag.cudagraph_unsafe not in op.tags

    assert is_capturable(float) and is_capturable(torch.tensor) == (device == "cpu")


def test_a_scalar_may_be_a_meta_tensor_only_among_meta_tensors():
    @wave.kernel
    def scaled(x: wave.Memory[...], factor: float):
        return wave.read(x) * factor

    factor = torch.empty((), device="meta")
    assert scaled(torch.empty(3, device="meta"), factor).shape == (3,)
    with pytest.raises(wave.WaveError, match="`factor` is a meta tensor"):
        scaled(torch.ones(3), factor)
    with pytest.raises(wave.WaveError, match="`factor` is a scalar"):
        scaled(torch.empty(3, device="meta"), "two")
