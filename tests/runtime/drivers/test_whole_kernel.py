"""A Wave kernel through IREE's real driver, with the simulator as the GPU behind the stand-in library."""

import ctypes

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.jit.arguments import Layouts, check_call
from wave_dsl.jit.runner import geometry_of
from wave_dsl.runtime.executable import Binding
from wave_dsl.runtime.gpu_launch import GpuLaunch
from wave_dsl.runtime.simulated import SimulatedExecutable
from wave_dsl.runtime.stream import StreamExecutable

M, N = wave.symbols("M N")
TARGETS = {"rocm": "rocm:gfx942", "cuda": "cuda:sm_80"}


@wave.kernel(dynamic=[M, N])
def centre(x: Memory[M, N], out: Memory[M, N], gain: float, shift: wave.i8):
    row = wave.read(x)
    wave.write((row - wave.max(row, dim=N)) * gain + shift, out)


def launch_compiled(compiled, *arguments):
    """Host memory stands in for the GPU's."""
    call, target = check_call(compiled._signature, arguments, {}, None), compiled._target
    geometry = geometry_of(Layouts(compiled._signature, call), compiled._returned, target)
    executable = StreamExecutable(
        compiled._compilation.launchers[0].binary(), target, torch.device("cuda", 0)
    )
    results = {buffer.name: torch.empty_like(arguments[0]) for buffer in compiled._returned.buffers}
    GpuLaunch(executable, compiled._launches[-1].interface, geometry, target).run(
        call.tensors | results, call.scalars
    )


def launch_on_views(machine):
    frames = torch.randint(9, (37, 70)).float(), torch.zeros(37, 70)
    x, out = frames[0][:, 1:], frames[1][:, 3:]
    x = x[:, : out.shape[1]]
    compiled = centre.with_options(target=TARGETS[machine.family]).compile(x, out, 0.5, -3)
    target, interface = compiled._target, compiled._launches[-1].interface
    simulated = SimulatedExecutable(compiled.mlir, target, interface.threads)

    def as_a_gpu_would(launch):
        memories = [
            (ctypes.c_int8 * frame.nbytes).from_address(at) for at, frame in zip(launch.pointers, frames)
        ]
        bindings = [Binding("", torch.frombuffer(memory, dtype=torch.int8), True) for memory in memories]
        simulated.run(bindings, launch.grid[0], launch.words)

    machine.kernel, machine.pointers = as_a_gpu_would, 2
    machine.words = sum(map(len, interface.words().values()))
    launch_compiled(compiled, x, out, 0.5, -3)
    (launch,) = (event[1] for event in machine.log if event[0] == "launch")
    want = torch.nn.functional.pad((x - x.amax(1, keepdim=True)) * 0.5 - 3, (3, 0))
    return (
        launch,
        [frame.data_ptr() for frame in frames],
        interface.threads,
        frames[1].tolist(),
        want.tolist(),
    )


def test_what_the_driver_launches_computes_the_result_in_place(stand_in):
    launch, aligned_addresses, threads, got, want = stand_in.run(launch_on_views)
    assert (launch.pointers, launch.block) == (aligned_addresses, [threads, 1, 1])
    assert got == want


def launch_at_the_limits(machine):
    @wave.kernel(target=TARGETS[machine.family])
    def many(x: Memory[N], count: wave.constexpr):
        return [wave.read(x) + i for i in range(count)]

    x, shifted = torch.ones(8), torch.from_numpy(torch.ones(9).numpy()[1:])
    machine.pointers = 16
    launch_compiled(many.compile(x, 15), x, 15)
    with pytest.raises(wave.WaveError, match="needs 17 buffers"):
        launch_compiled(many.compile(x, 16), x, 16)
    with pytest.raises(wave.WaveError, match="16-byte boundary"):
        launch_compiled(many.compile(shifted, 1), shifted, 1)
    return [event[1].pointers for event in machine.log if event[0] == "launch"]


def test_the_driver_takes_sixteen_buffers_and_gets_no_misaligned_one(stand_in):
    (pointers,) = stand_in.run(launch_at_the_limits)
    assert len(set(pointers)) == 16


def launch_twice_with_constants(machine):
    tables = torch.randn(5), torch.zeros(5)

    @wave.kernel(target=TARGETS[machine.family])
    def affine(x: Memory[N]):
        gain, shift = (wave.read(wave.constant(table, (N,))) for table in tables)
        return wave.read(x) * gain + shift

    seen = []
    machine.pointers = 4
    machine.kernel = lambda launch: seen.append([ctypes.string_at(at, 20) for at in launch.pointers[2:]])
    compiled = affine.compile(torch.ones(5))
    executable = StreamExecutable(
        compiled._compilation.launchers[0].binary(), compiled._target, torch.device("cuda", 0)
    )
    for _ in range(2):
        executable.run([Binding("", torch.zeros(20, dtype=torch.int8), i == 1) for i in range(2)], 1, [])
    return seen, [table.numpy().tobytes() for table in tables], machine.log.count(("allocate",))


def test_constants_are_copied_to_the_gpu_once_and_bound_last(stand_in):
    seen, contents, allocations = stand_in.run(launch_twice_with_constants)
    assert (seen, allocations) == ([contents] * 2, 1)
