"""A repeated call skips the full check, but is never run or accepted where the full check would differ."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, WaveError, read
from wave_dsl.jit import kernel

M, N = wave.symbols("M N")


@wave.kernel
def _axpy(x: Memory[M, N], y: Memory[M, N], out: Memory[M, N], a: float = 2.0, sign: wave.constexpr = 1):
    wave.write(read(x) * a + sign * read(y), out)


@pytest.fixture
def axpy():
    return _axpy.with_options()


@pytest.fixture
def tensors():
    return [torch.randint(1, 9, (4, 4)).float() for _ in range(3)]


@pytest.fixture
def checks(monkeypatch):
    """The target of each call that has had the full check."""
    targets, check = [], kernel.check_call

    def counted(signature, args, kwargs, target):
        targets.append(target)
        return check(signature, args, kwargs, target)

    monkeypatch.setattr(kernel, "check_call", counted)
    return targets


def test_other_tensors_and_scalars_take_it(axpy, tensors, checks):
    axpy(*tensors, 2.0)
    x, y, out = (tensor + 1 for tensor in tensors)
    axpy(x, y, out, 3)
    assert len(checks) == 1 and torch.equal(out, 3 * x + y)


def test_keywords_keep_their_meaning_in_any_order(axpy, tensors, checks):
    x, y, out = tensors
    for _ in range(2):
        axpy(out=out, x=x, y=y)
        assert torch.equal(out, 2 * x + y)
        axpy(out=out, y=x, x=y)
        assert torch.equal(out, 2 * y + x)
    assert len(checks) == 2


def test_constexprs_and_strides_are_told_apart(axpy, tensors):
    x, y, out = tensors
    for first, sign in ((x, 1), (x, -1), (x.T, 1), (x, 1)):
        axpy(first, y, out, sign=sign)
        assert torch.equal(out, 2 * first + sign * y)


def test_tensors_that_were_one_may_be_two_the_next_time(axpy, tensors):
    x, y, out = tensors
    axpy(x, x.detach(), out)
    axpy(x, y, out)
    assert torch.equal(out, 2 * x + y)


def test_calls_that_repeat_a_tensor_leave_room_for_others(axpy, tensors, checks):
    x, y, out = tensors
    axpy(x, y, out)
    for _ in range(20):
        axpy(x, x, out)
    axpy(torch.nn.Parameter(x, requires_grad=False), y, out)
    checks.clear()
    axpy(x, y, out)
    axpy(torch.nn.Parameter(x, requires_grad=False), y, out)
    assert not checks


def test_bad_calls_are_still_refused(axpy, tensors):
    x, y, out = tensors
    axpy(x, y, out, 2.0)
    both, freed = torch.ones(5, 4), torch.ones(5, 4)
    views = freed[:4], freed[1:]
    freed.untyped_storage().resize_(0)
    for message, arguments in [
        ("overlaps", (both[1:], y, both[:4], 2.0)),
        ("no memory", (views[0], y, out, 2.0)),
        ("no memory", (views[1], y, out, 2.0)),
        ("negated", (torch._neg_view(x), y, out, 2.0)),
        ("must be a tensor", (x.tolist(), y, out, 2.0)),
        ("is a scalar", (x, y, out, "2")),
    ]:
        with pytest.raises(WaveError, match=message):
            axpy(*arguments)


def test_grad_mode_is_heeded_at_each_call(axpy, tensors):
    tensors[2].requires_grad_()
    with torch.no_grad():
        axpy(*tensors)
    with pytest.raises(WaveError, match="requires grad"):
        axpy(*tensors)


def test_the_target_and_the_threads_are_heeded(axpy, tensors, checks, set_threads, monkeypatch):
    for threads in (1, 1, 2):
        set_threads(threads)
        axpy(*tensors)
    monkeypatch.setenv("WAVE_TARGET", "interpret")
    axpy(*tensors)
    assert checks == [None, None, "interpret"]


def test_a_sizing_scalar_and_a_closure_may_change():
    factors = [2]

    @wave.kernel
    def ramp(x: Memory[M], length: int):
        return wave.index(wave.dim("L", length)) * factors[0] + wave.sum(read(x), dim=M)

    x = torch.zeros(2, dtype=torch.int64)
    for length, factors[0] in ((3, 2), (5, 2), (5, 3)):
        assert torch.equal(ramp(x, length), torch.arange(length) * factors[0])
