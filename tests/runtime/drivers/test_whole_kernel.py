"""A Wave kernel through IREE's real driver, with the simulator as the GPU behind the stand-in library."""

import ctypes

import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.jit.arguments import Layouts, check_call
from wave_dsl.jit.compiled import geometry_of
from wave_dsl.runtime.executable import Binding
from wave_dsl.runtime.gpu_launch import GpuLaunch
from wave_dsl.runtime.simulated import SimulatedExecutable
from wave_dsl.runtime.stream import StreamExecutable

M, N = wave.symbols("M N")


@wave.kernel(dynamic=[M, N])
def centre(x: Memory[M, N], out: Memory[M, N], gain: float, shift: wave.i8):
    row = wave.read(x)
    wave.write((row - wave.max(row, dim=N)) * gain + shift, out)


def launch_on_views(machine):
    frames = torch.randint(9, (37, 70)).float(), torch.zeros(37, 70)
    x, out = frames[0][:, 1:], frames[1][:, 3:]
    x = x[:, : out.shape[1]]
    compiled = centre.with_options(
        target={"rocm": "rocm:gfx942", "cuda": "cuda:sm_80"}[machine.family]
    ).compile(x, out, 0.5, -3)
    target, interface = compiled._target, compiled._lowered.interface
    simulated = SimulatedExecutable(compiled.mlir, target, interface.threads)

    def as_a_gpu_would(launch):
        memories = [
            (ctypes.c_int8 * frame.nbytes).from_address(at) for at, frame in zip(launch.pointers, frames)
        ]
        bindings = [Binding("", torch.frombuffer(memory, dtype=torch.int8), True) for memory in memories]
        simulated.run(bindings, launch.grid[0], launch.words)

    machine.kernel, machine.pointers = as_a_gpu_would, 2
    machine.words = sum(map(len, interface.words().values()))
    call = check_call(centre._signature, (x, out, 0.5, -3), {})
    geometry = geometry_of(Layouts(centre._signature, call), compiled._returned, target)
    executable = StreamExecutable(compiled.mlir, target, torch.device("cuda", 0))
    GpuLaunch(executable, interface, geometry, target).run(call.tensors, call.scalars)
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
