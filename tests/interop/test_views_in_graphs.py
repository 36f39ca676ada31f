"""Arguments that share memory behave in a graph as they do in a plain call."""

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")


@wave.kernel
def bump_twice(x: Memory[N], out: Memory[N]):
    for _ in range(2):
        wave.write(wave.read(x) + 1, out)


@wave.kernel
def bump_both(a: Memory[N], b: Memory[N]):
    wave.write(wave.read(a) + 1, a)
    wave.write(wave.read(b) * 3, b)
    return wave.read(a)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(function, *inputs):
    return torch.export.export(Calls(function), inputs).run_decompositions().module()


@pytest.fixture(params=["aot_eager", "inductor", "export"])
def in_graph(request, compiled):
    """A function from a function and sample inputs to its graph."""
    if request.param == "export":
        return exported
    return lambda function, *_: compiled(function, request.param)


def numbers():
    return torch.arange(12.0).view(3, 4)


def test_views_and_copies_share_what_they_do_in_a_plain_call(in_graph):
    def model(y):
        rows, flat, columns, detached, twins, both, cloned = (y + shift for shift in range(7))
        bump_twice(rows[0], rows[0])
        bump_twice(rows[1], rows[2])
        bump_twice(flat.view(-1)[4:8], flat[1])
        bump_twice(columns[:, 0], columns[:, 1])
        bump_twice(detached[0].detach(), detached[0])
        bump_both(twins[0], twins.detach()[1])
        result = bump_both(both[1], both[1])
        bump_twice(cloned[0].clone(), cloned[0])
        bump_twice(cloned[1, 1:].clone(), cloned[1, :-1])
        bump_twice(y[2], y[2])
        return rows, flat, columns, detached, twins, both, cloned, result

    got, want = numbers(), numbers()
    assert_close(in_graph(model, numbers())(got), model(want))
    assert_close(got, want)


@pytest.mark.parametrize("kernel", [bump_twice, bump_both])
def test_views_that_overlap_are_refused(in_graph, kernel):
    def model(y):
        kernel(y[:-1], y[1:])
        return y

    y = torch.zeros(5)
    with pytest.raises(wave.WaveError, match="overlaps"):
        in_graph(model, y.clone())(y)
    assert not y.any()


def test_overlap_through_another_dtype_is_refused_as_the_graph_is_made():
    with pytest.raises(wave.WaveError, match="`out` is written, and overlaps `x`"):
        exported(lambda y: bump_twice(y.view(torch.int32), y), torch.zeros(5))


def test_inputs_that_share_memory_only_in_a_later_call(in_graph):
    samples = torch.ones(4), torch.ones(4)
    run, got, want = in_graph(lambda a, b: bump_twice(a, b) or b, *samples), numbers(), numbers()
    run(*samples)
    run(got[1], got[1])
    bump_twice(want[1], want[1])
    with pytest.raises(wave.WaveError, match="overlaps"):
        run(got.flatten()[:4], got.flatten()[1:5])
    assert_close(got, want)


def test_two_written_inputs_that_a_graph_copies_apart_cannot_become_one(compiled):
    run, y = compiled(lambda a, b: bump_both(a, b)), numbers()
    run(torch.ones(4), torch.ones(4))
    with pytest.raises(wave.WaveError, match="`a` and `b` are the same memory"):
        run(y[1], y[1])
    assert_close(y, numbers())


def test_views_at_symbolic_offsets(compiled):
    def model(y, first, second):
        y = y + 1
        bump_twice(y[first], y[second])
        return y

    run = compiled(model, dynamic=True)
    for places in (2, 3), (3, 3), (4, 2), (2, 2):
        assert_close(run(torch.ones(5, 6), *places), model(torch.ones(5, 6), *places))
