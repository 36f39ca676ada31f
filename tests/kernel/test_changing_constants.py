"""A constant holds what its tensor does at the call, however that was written."""

import time

import numpy as np
import pytest
import torch
from on_gpu import GPU_TARGETS

import wave_dsl as wave
from wave_dsl import Memory, WaveError, read
from wave_dsl.elements import memory_key
from wave_dsl.tracing import memory

M, N = wave.symbols("M N")


def adding(table):
    @wave.kernel
    def add(x: Memory[N]):
        return read(x) + read(wave.constant(table(), [N]))

    return add


def fused_step(bias):
    bias.grad = torch.full_like(bias, -1.0)
    torch.optim.SGD([bias], lr=1, fused=True).step()


WRITES = {
    "in place": lambda bias: bias.add_(1),
    "through .data": lambda bias: bias.data.add_(1),
    "through NumPy": lambda bias: np.add(bias.detach().numpy(), 1, out=bias.detach().numpy()),
    "by a fused optimizer": fused_step,
    "by other data": lambda bias: setattr(bias, "data", bias + 1),
}


@pytest.mark.parametrize("is_derived", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_each_write_is_seen_without_compiling_each_time(write, is_derived, lowerings, target):
    bias = torch.nn.Parameter(torch.zeros(4))
    add = adding(lambda: bias * 1 if is_derived else bias)
    with torch.no_grad():
        for step in range(4):
            assert add(torch.ones(4)).tolist() == [step + 1] * 4
            WRITES[write](bias)
    # A real GPU has a CPU tensor's elements compiled in.
    assert len(lowerings) <= (4 if target in GPU_TARGETS else 2)


def test_an_inference_tensor_an_array_and_a_constant_made_outside():
    with torch.inference_mode():
        first, second, third = torch.zeros(4), np.zeros(4, np.float32), torch.zeros(4)
        outside = wave.constant(third, [N])

        @wave.kernel
        def total():
            return sum(read(wave.constant(x, [N])) for x in (first, torch.from_numpy(second))) + read(outside)

        assert total().sum() == 0
        for count, table in enumerate((first, second, third), 1):
            table[2] = 1
            assert total().tolist() == [0, 0, count, 0]


@pytest.mark.parametrize("view", [lambda x: x.T[1:, 1:4], lambda x: x[1, 1:4].expand(5, 3)])
def test_a_strided_view(view, assert_same):
    table = torch.zeros(7, 6)

    @wave.kernel
    def copy():
        return read(wave.constant(view(table), [M, N]))

    for _ in range(3):
        table.data.normal_()
        assert_same(copy(), view(table))


def test_another_size_and_dtype():
    layer = torch.nn.Linear(2, 3).requires_grad_(False)
    bias = wave.constant(layer.bias, [N])

    @wave.kernel
    def copy():
        return read(bias).to(bias.dtype)

    for change in (layer.float, layer.half, lambda: layer.bias.resize_(5).fill_(1)):
        change()
        torch.testing.assert_close(copy(), layer.bias.data, rtol=0, atol=0)


def test_a_kernel_that_writes_its_constants_tensor():
    table = torch.arange(3000.0)

    @wave.kernel
    def reverse(out: Memory[N]):
        wave.write(read(wave.constant(table, [N]), at={N: N - 1 - wave.index(N)}), out)

    for _ in range(3):
        want = table.flip(0)
        reverse(table)
        assert torch.equal(table, want)


@pytest.mark.not_on("vulkan", "sim")
def test_a_table_too_large_to_compile_in():
    table = torch.zeros(17 << 20)

    @wave.kernel
    def look_up(ids: Memory[M]):
        return read(wave.constant(table, [N]), at={N: read(ids)})

    ids = torch.tensor([12_345_678])
    assert look_up(ids).item() == 0
    table.numpy()[ids.item()] = 1
    assert look_up(ids).item() == 1


def test_a_random_table_is_drawn_in_each_call(lowerings, target):
    add = adding(lambda: torch.rand(4))
    torch.manual_seed(1)
    got = [add(torch.zeros(4)) for _ in range(3)]
    torch.manual_seed(1)
    assert all(torch.equal(x, torch.rand(4)) for x in got)
    assert len(lowerings) <= (3 if target in GPU_TARGETS else 1)


@pytest.mark.parametrize("is_derived", [False, True])
@pytest.mark.parametrize("argument_needs_grad", [False, True])
def test_a_parameter_is_refused_wherever_it_would_lose_its_gradient(is_derived, argument_needs_grad):
    bias, x = torch.zeros(4), torch.ones(4, requires_grad=argument_needs_grad)
    add = adding(lambda: bias * 1 if is_derived else bias)
    add(x)
    bias.requires_grad_()
    for _ in range(2):
        with pytest.raises(WaveError, match="Pass it as a Memory argument"):
            add(x)
        with torch.no_grad():
            assert add(x).tolist() == [1] * 4
    assert adding(lambda: bias.detach())(x).tolist() == [1] * 4


def test_a_freed_storage_is_refused():
    bias = torch.zeros(4)
    add = adding(lambda: bias)
    add(torch.ones(4))
    bias.untyped_storage().resize_(4)
    with pytest.raises(WaveError, match="freed or shrunk"):
        add(torch.ones(4))


@pytest.mark.parametrize("way", ["in place", "through .data", "through NumPy"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_function_may_not_change_an_outside_tensor_after_making_it_a_constant(way, stride):
    scratch, write = torch.zeros(4 * stride, device="cpu")[::stride], WRITES[way]

    @wave.kernel
    def both():
        first = wave.constant(scratch, [N])
        write(scratch)
        return read(first), read(wave.constant(scratch, [N]))

    with pytest.raises(WaveError, match=r"a \.clone\(\)"):
        both()


@pytest.fixture
def gpu_zeros(target, monkeypatch):
    """With no GPU, it makes a CPU tensor that denies being one."""

    def pretended(size):
        tensor = torch.zeros(size)
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: memory_key(x) != memory_key(tensor)))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        return tensor

    return (lambda size: torch.zeros(size, device="cuda")) if target in GPU_TARGETS else pretended


@pytest.mark.not_on("vulkan", "sim")
@pytest.mark.parametrize("way", [way for way in WRITES if way != "through NumPy"])
@pytest.mark.parametrize("clock", [int, time.time], ids=["watched", "traced in each call"])
def test_a_gpu_constant_keeps_its_elements_when_the_function_refills_its_tensor(way, clock, gpu_zeros):
    scratch, write = gpu_zeros(4), WRITES[way]

    @wave.kernel
    def both():
        clock()
        table = wave.constant(scratch, [N])
        early = read(table)
        write(scratch)
        return early, read(table), read(wave.constant(scratch, [N]))

    for count in range(3):
        assert [x.tolist() for x in both()] == [[count] * 4, [count] * 4, [count + 1] * 4]


@pytest.mark.not_on("vulkan", "sim")
def test_so_does_one_that_was_made_in_inference_mode(gpu_zeros):
    with torch.inference_mode():
        scratch = gpu_zeros(4)

        @wave.kernel
        def both():
            return [read(wave.constant(scratch.fill_(value), [N])) for value in (1, 2)]

        assert [x.tolist() for x in both()] == [[1] * 4, [2] * 4]


@pytest.mark.compiled
@pytest.mark.not_on("vulkan", "sim")
def test_a_gpu_constant_that_the_function_leaves_alone_is_not_copied(gpu_zeros, monkeypatch):
    bias = gpu_zeros(4)
    add = adding(lambda: bias[: len(bias)].detach())
    monkeypatch.delattr(memory, "_copy")
    for count in range(3):
        assert add(torch.ones(4)).tolist() == [count + 1] * 4
        bias.data.add_(1)


@pytest.mark.cpu_suffices
def test_a_function_may_fill_one_column_after_another():
    columns = torch.zeros(4, 2)

    @wave.kernel
    def both():
        return [read(wave.constant(columns[:, i].fill_(i + 1), [N])) for i in range(2)]

    assert [x.tolist() for x in both()] == [[1] * 4, [2] * 4]


@pytest.mark.cpu_suffices
@pytest.mark.not_on("rocm", "cuda")
def test_a_tensor_that_vmap_batches_is_refused():
    with pytest.raises(WaveError, match="under a transform"):
        torch.vmap(lambda bias: adding(lambda: bias)(torch.ones(4)))(torch.ones(2, 4))
