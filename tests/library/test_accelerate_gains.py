"""Unless it is forced, `accelerate` takes only the calls that the library makes faster."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import kernels
from wave_dsl.kernels.acceleration import gains
from wave_dsl.kernels.acceleration.substitutes import SUBSTITUTES, why_no_gain

SMALL, SLOWER = "it is too small to repay a call", "the library is no faster here"
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _on_a_cpu_that_was_timed(monkeypatch):
    monkeypatch.setattr(gains, "_IS_X86", True)
    monkeypatch.setattr(gains, "_FASTER_DTYPES", (torch.float32,))


@pytest.mark.parametrize(
    "function,shapes,more,reason",
    [
        (F.linear, [(8, 64), (64, 64)], (), SMALL),
        (F.linear, [(4, 100, 384), (384, 384)], (), None),
        (F.linear, [(1, 1, 576), (1536, 576)], (), None),
        (torch.matmul, [(1, 576), (576, 1536)], (), SMALL),
        (torch.matmul, [(4000, 4), (4, 4000)], (), SLOWER),
        (torch.bmm, [(96, 128, 32), (96, 32, 128)], (), None),
        (torch.bmm, [(960, 1, 64), (960, 64, 1024)], (), SLOWER),
        (torch.addmm, [(768,), (256, 768), (768, 768)], (), None),
        (attend, [(1, 12, 24, 32)] * 3, (), SMALL),
        (attend, [(1, 12, 128, 32)] * 3, (), None),
        (F.softmax, [(100, 100)], (-1,), SMALL),
        (F.layer_norm, [(1000, 768)], ([768],), None),
        (torch.cumsum, [(1000, 1000)], (1,), SLOWER),
        (F.conv2d, [(8, 64, 56, 56), (256, 64, 1, 1)], (), None),
        (F.conv2d, [(8, 64, 56, 56), (64, 64, 3, 3)], (), SLOWER),
        (F.conv2d, [(1, 160, 14, 14), (960, 160, 1, 1)], (), None),
        (F.conv2d, [(8, 512, 7, 7), (2048, 512, 1, 1)], (), SLOWER),
        (F.conv2d, [(1, 96, 56, 56), (96, 1, 3, 3)], (None, (1, 1), (1, 1), (1, 1), 96), None),
        (F.conv2d, [(8, 96, 14, 14), (96, 1, 5, 5)], (None, 2, 2, 1, 96), SLOWER),
        (F.max_pool2d, [(1, 64, 112, 112)], (3, 2, 1), None),
    ],
)
def test_the_rule(function, shapes, more, reason):
    assert why_no_gain(function, (*map(torch.empty, shapes), *more), {}) == reason


@pytest.mark.parametrize(
    "function,shapes,more",
    [
        (F.linear, [(1, 576), (1536, 576)], ()),
        (attend, [(1, 12, 128, 32)] * 3, ()),
        (F.softmax, [(1000, 768)], (-1,)),
        (F.layer_norm, [(10000, 768)], ([768],)),
    ],
)
def test_training_takes_more_to_gain(function, shapes, more):
    arguments = *(torch.empty(shape, requires_grad=True) for shape in shapes), *more
    assert why_no_gain(function, arguments, {}) in (SMALL, SLOWER)
    with torch.no_grad():
        assert why_no_gain(function, arguments, {}) is None


def test_a_small_call_stays_with_pytorch_unless_it_is_forced(run_on):
    run_on("interpret")
    x = torch.randn(3, 4)
    with kernels.accelerate() as free:
        assert torch.equal(F.linear(x, x), x @ x.T)
    with kernels.accelerate(force=True) as forced:
        F.linear(x, x)
    assert not free.wave and free.pytorch[("linear", SMALL)] == 1
    assert forced.wave == {"linear": 1} and not forced.pytorch


def test_a_large_call_goes_to_the_library(run_on):
    run_on("cpu")
    x = torch.randn(300, 300)
    with kernels.accelerate() as report:
        got = F.linear(x, x)
    assert report.wave == {"linear": 1}
    assert_close(got, F.linear(x, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", SUBSTITUTES, ids=lambda function: function.__name__)
def test_bad_arguments_meet_pytorchs_own_error(function):
    arguments = torch.ones(()), "two", [3]
    with pytest.raises(Exception) as theirs:
        function(*arguments)
    with kernels.accelerate(), pytest.raises(theirs.type):
        function(*arguments)


def test_the_rule_ties_a_graph_to_no_size(run_on):
    run_on("interpret")
    weight = torch.randn(300, 300)
    model = torch.compile(lambda x: F.linear(x, weight).softmax(1), backend="aot_eager", dynamic=True)
    with kernels.accelerate():
        model(torch.randn(2, 300))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert model(torch.randn(2000, 300)).shape == (2000, 300)


def test_a_graph_is_made_again_when_the_library_is_forced(run_on):
    run_on("interpret")
    model, x = torch.compile(lambda x: x @ x, backend="aot_eager"), torch.eye(3)

    def has_wave(force):
        with kernels.accelerate(force=force):
            model(x)
            with torch.profiler.profile() as seen:
                model(x)
        return any(event.name.startswith("wave::") for event in seen.events())

    assert [has_wave(force) for force in (False, True, False)] == [False, True, False]


def test_force_is_a_bool():
    with pytest.raises(wave.WaveError, match="`force` cannot be"), kernels.accelerate(force="yes"):
        pass
