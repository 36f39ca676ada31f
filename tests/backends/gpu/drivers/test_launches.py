"""Launches on ROCm and CUDA, as a user sees them: streams, graphs, threads and saved kernels."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from launched import CASES, N, whole
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import kernels
from wave_dsl.saved.archive import FORMAT
from wave_dsl.targets import detection

SAMPLES = Path(__file__).parents[3] / "saved" / "samples"


@pytest.mark.parametrize("name", CASES)
def test_a_warm_call_returns_while_its_stream_is_still_busy(machine, name):
    case = CASES[name]
    kernel, first, second = case.kernel.with_options(), case.arguments(machine), case.arguments(machine)
    with machine.new_stream():
        case.check(kernel(*first), first)
        with machine.busy() as has_work_left:
            result = kernel(*second)
            assert has_work_left()
        machine.synchronize()
        case.check(result, second)


def test_a_call_takes_its_turn_on_the_current_stream(machine):
    """A kernel on any other stream would run before the op that feeds it."""
    case = CASES["constants"]
    (x, *scalars), fed = case.arguments(machine), machine.place(torch.zeros(7, 5))
    with machine.new_stream():
        case.kernel(fed, *scalars)
        with machine.busy() as has_work_left:
            machine.copy_in_order(fed, x)
            result = case.kernel(fed, *scalars)
            assert has_work_left()
    machine.synchronize()
    case.check(result, [x, *scalars])


def test_a_call_on_another_librarys_array_waits_for_its_kernel(machine):
    case = CASES["logsumexp"]
    (x,) = case.arguments(machine)
    array = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    case.kernel(array)
    with machine.new_stream(), machine.busy() as has_work_left:
        result = case.kernel(array)
        assert not has_work_left()
    case.check(result, [x])


def test_any_number_of_streams_is_taken(machine):
    case = CASES["logsumexp"]
    arguments, results = case.arguments(machine), []
    for _ in range(12):
        with machine.new_stream():
            results.append(case.kernel(*arguments))
    machine.synchronize()
    for result in results:
        case.check(result, arguments)


@pytest.mark.parametrize("name", CASES)
def test_a_graph_replays_on_new_contents(machine, name):
    case = CASES[name]
    arguments = case.arguments(machine)
    case.kernel(*arguments)
    with machine.capture() as replay:
        result = case.kernel(*arguments)
    for _ in range(2):
        arguments[0].copy_(case.draw()[0])
        replay()
        case.check(result, arguments)


def adds(table):
    @wave.kernel
    def add(x: wave.Memory[N]):
        return wave.read(x) + wave.read(wave.constant(table, (N,)))

    return add


def test_a_graph_may_hold_a_kernels_first_call_and_outlive_the_kernel(machine):
    tables, x = torch.randn(3, 13), machine.place(whole(13))
    adds(tables[0])(machine.place(whole(13).double()))
    gc.collect()  # that one's constant is now waiting to be freed
    with machine.capture() as replay:
        result = adds(tables[1])(x)
    gc.collect()
    assert_close(adds(tables[2])(x).cpu(), x.cpu() + tables[2])
    replay()
    assert_close(result.cpu(), x.cpu() + tables[1])


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_refuses_a_kernel_that_prints(machine):
    @wave.kernel
    def show(x: wave.Memory[N]):
        wave.print(wave.read(x))

    x = machine.place(whole(3))
    with machine.capture(), pytest.raises(wave.WaveError, match="prints cannot be captured"):
        show(x)


def test_new_threads_share_a_kernel(machine):
    case = CASES["constants"]
    kernel, (x, *_) = case.kernel.with_options(), case.arguments(machine)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda shift: kernel(x, 1.0, shift), range(24))]
    for shift, result in enumerate(results):
        case.check(result, [x, 1.0, shift])


def test_views_are_read_and_written_in_place_however_they_are_aligned(machine):
    @wave.kernel
    def double(x: wave.Memory[N], out: wave.Memory[N]):
        wave.write(wave.read(x) * 2, out)

    x = machine.place(whole(80))
    for first in (0, 1, 4, 0, 3, 5):
        out = machine.place(torch.zeros(80))
        double(x[first : first + 64], out[first : first + 64])
        assert_close(out, F.pad(2 * x[first : first + 64], (first, 16 - first)))


def test_a_call_with_no_elements_launches_nothing(machine):
    assert CASES["logsumexp"].kernel(machine.place(torch.ones(0, 5))).shape == (0,)


def attention_and_gradients(attend, qkv, grad):
    qkv = [x.detach().requires_grad_() for x in qkv]
    result = attend(*qkv, is_causal=True)
    return result, *torch.autograd.grad(result, qkv, grad)


def check_attention(got, qkv, grad):
    exact = [x.cpu().double() for x in qkv], grad.cpu().double()
    want = attention_and_gradients(F.scaled_dot_product_attention, *exact)
    assert_close([x.cpu().double() for x in got], want, rtol=5e-3, atol=5e-3)


@pytest.mark.slow
def test_the_librarys_attention_and_its_backward_run_and_are_captured(machine):
    *qkv, grad = (machine.place(torch.randn(2, 2, 70, 32).half()) for _ in range(4))
    with machine.new_stream():
        check_attention(attention_and_gradients(kernels.scaled_dot_product_attention, qkv, grad), qkv, grad)
    with machine.capture() as replay:
        got = attention_and_gradients(kernels.scaled_dot_product_attention, qkv, grad)
    for x in (*qkv, grad):
        x.normal_()
    replay()
    check_attention(got, qkv, grad)


@pytest.mark.parametrize("name", [name for name in CASES if name != "40 buffers"])
def test_the_two_launchers_give_the_same_bits(machine, name):
    case = CASES[name]
    arguments = case.arguments(machine)
    through_the_driver = case.kernel.with_options()(*arguments)
    machine.use_iree()
    with machine.new_stream():
        assert torch.equal(case.kernel.with_options()(*arguments), through_the_driver)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_irees_runtime_refuses_what_it_cannot_do(machine):
    machine.use_iree()
    many, plain = CASES["40 buffers"], CASES["logsumexp"]
    with pytest.raises(wave.WaveError, match=r"(?s)needs 4[01] buffers.*Unset WAVE_LAUNCHER"):
        many.kernel.with_options()(*many.arguments(machine))
    arguments = plain.arguments(machine)
    with machine.capture(), pytest.raises(wave.WaveError, match="graph cannot capture"):
        plain.kernel.with_options()(*arguments)


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_the_saved_sample_of_each_format_runs_and_is_captured(machine, format):
    sample = wave.load(SAMPLES / f"format-{format}-{machine.family}.wave")
    p, q, r, s, t = blocks = [machine.place(whole(2, 3, 2, 2, 3, 5)) for _ in range(5)]
    long = machine.place(whole(1 << 21))
    gpu = detection.gpu_of(long.device)
    if not gpu.runs(sample._jit.target):
        pytest.skip(f"the sample is not for {gpu.architecture}")
    assert_close(sample(*blocks, long, 0.5), (p - q * r + s * 0.5 + t * 3, long.sum()))
    with machine.capture() as replay:
        got = sample(*blocks, long, -2.0)
    p.neg_()
    sample(*blocks, long, 7.0)
    replay()
    assert_close(got, (p - q * r - s * 2 + t * 3, long.sum()))


@pytest.mark.only_on("real")
def test_reduce_overhead_replays_kernels_and_their_backwards(machine):
    def model(q, k, v, is_causal):
        return kernels.scaled_dot_product_attention(q * 1, k, v, is_causal=is_causal) * 1

    cases = [CASES[name] for name in ("split-K", "constants", "workspace")]
    attend = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    others = torch.compile(
        lambda groups: [case.kernel(*x) for case, x in zip(cases, groups)], mode="reduce-overhead"
    )
    for _ in range(4):  # the first call warms up, and the second records
        torch.compiler.cudagraph_mark_step_begin()
        *qkv, grad = (machine.place(torch.randn(2, 2, 70, 32).half()) for _ in range(4))
        check_attention(attention_and_gradients(attend, qkv, grad), qkv, grad)
        groups = [case.arguments(machine) for case in cases]
        for case, got, arguments in zip(cases, others(groups), groups):
            case.check(got, arguments)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_container(0).tree_manager.roots


@pytest.mark.only_on("real")
@pytest.mark.parametrize("as_tensor", [False, True])
def test_reduce_overhead_follows_a_scalar_that_changes(machine, as_tensor):
    case = CASES["constants"]
    x, *_ = case.arguments(machine)
    run = torch.compile(lambda x, gain, shift: case.kernel(x * 1, gain, shift) * 1, mode="reduce-overhead")
    for step in range(6):
        gain, shift = step + 0.5, step // 3
        case.check(run(x, torch.tensor(gain) if as_tensor else gain, shift), [x, gain, shift])


@pytest.mark.only_on("real")
def test_an_unmodified_layer_trains_under_accelerate(machine):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).cuda()
    x = machine.place(torch.randn(3, 20, 32))

    def gradients():
        return torch.autograd.grad(layer(x).sin().sum(), [*layer.parameters()])

    with kernels.accelerate(force=True) as report:
        got = gradients()
    assert report.wave == {"linear": 4, "layer_norm": 2, "scaled_dot_product_attention": 1}
    assert_close(got, gradients(), rtol=1e-4, atol=1e-4)


@pytest.mark.only_on("real")
def test_each_gpu_runs_the_kernels_of_its_tensors(machine):
    case = CASES["constants"]
    for index in reversed(range(torch.cuda.device_count())):
        x, *scalars = case.draw()
        result = case.kernel(x.cuda(index), *scalars)
        assert (result.device.index, torch.cuda.current_device()) == (index, 0)
        case.check(result, [x, *scalars])
