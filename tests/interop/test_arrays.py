"""NumPy's arrays and other DLPack producers as arguments."""

import numpy as np
import pytest
import torch

import wave_dsl as wave


class Producer:
    """Of DLPack before 1.0."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def numbers():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


def misaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    copy[:] = array
    return copy


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "view",
    [np.asarray, np.transpose, np.flip, misaligned, read_only, lambda x: np.broadcast_to(x[0], (3, 4))],
)
def test_any_array_can_be_read(ops, view):
    x = view(numbers())
    assert ops.scaled_sums(x).tolist() == x.sum(1).tolist()


def test_arrays_are_written_in_place(ops):
    array, tensor = np.ones((4, 6), np.float32), torch.ones(3, 4)
    ops.accumulate(numbers(), total=array.T[::2])
    ops.accumulate(array.T[::2], Producer(tensor))
    assert (array.T[::2] == numbers() + 1).all() and (array.T[1::2] == 1).all()
    assert (tensor.numpy() == numbers() + 2).all()


def test_a_backward_sees_an_array_as_it_was_at_the_call():
    (N,) = wave.symbols("N")

    @wave.kernel
    def weighted(x: wave.Memory[N], weights: wave.Memory[N]):
        return wave.read(x) * wave.read(weights)

    weighted.register_backward(lambda grad, weights: grad * weights, "x")
    x, weights = torch.ones(3, requires_grad=True), np.full(3, 2, np.float32)
    result = weighted(x, weights)
    weights[:] = 5
    result.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_kernel_compiles_for_arrays(ops):
    assert ops.scaled_sums.compile(numbers())(numbers()).tolist() == [6, 22, 38]


@pytest.mark.parametrize(
    "view,message",
    [
        (read_only, "the array is read-only"),
        (np.flip, "the array is reversed"),
        (misaligned, "not aligned"),
        (lambda x: x.astype(">f4"), "cannot be viewed as a tensor"),
        (lambda x: x.astype(object), "cannot be viewed as a tensor"),
    ],
)
def test_an_array_that_cannot_be_written(ops, view, message):
    total = view(numbers())
    with pytest.raises(wave.WaveError, match=message):
        ops.accumulate(numbers(), total)
    assert (total == view(numbers())).all()
