"""On a real GPU, `foreach` reaches all the tensors of a list where they lie."""

import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, kernels, read, write

pytestmark = pytest.mark.only_on("real")


@wave.kernel
def descend(weight: Memory[...], grad: Memory[...], rate: float):
    write(read(weight) - rate * read(grad), weight)
    return wave.max(read(grad), dim=...)


def tensors(machine):
    wholes = [
        machine.place(torch.randn(shape)) for shape in [(), (7,), (33, 65), (4, 5, 3, 3), (1 << 21,)] * 3
    ]
    return wholes + [machine.place(torch.randn(50))[first:] for first in (3, 1, 2, 4)]


def test_lists_in_any_allocations_on_any_stream(machine):
    weights = tensors(machine)
    for _ in range(3):
        grads = tensors(machine)
        want = [weight - 0.5 * grad for weight, grad in zip(weights, grads)], [x.max() for x in grads]
        with machine.new_stream():
            peaks = descend.foreach(weights, grads, 0.5)
        machine.synchronize()
        assert_close((weights, peaks), want, rtol=0, atol=0)


def test_a_graph_replays_a_list(machine):
    weights, grads = tensors(machine), tensors(machine)
    for weight, grad in zip(weights, grads):
        descend(weight, grad, 0.5)
    want = [weight - grad for weight, grad in zip(weights, grads)]
    with machine.capture() as replay:
        descend.foreach(weights, grads, 0.5)
    replay(), replay()
    assert_close(weights, want)


def test_each_replay_of_a_graph_drops_other_elements(machine):
    x = machine.place(torch.ones(2, 64, 64))

    def dropped():
        return kernels.dropout(x), kernels.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    dropped()
    with machine.capture() as replay:
        results = dropped()
    replay()
    first = [result.clone() for result in results]
    replay()
    assert not any(map(torch.equal, first, results))
