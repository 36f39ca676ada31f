"""ROCm's and CUDA's launches, through IREE's real drivers down to the vendor's library."""

import ctypes
import functools
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from wave_dsl.errors import WaveError
from wave_dsl.runtime import stream, torch_gpu
from wave_dsl.runtime.compiler import compile_module
from wave_dsl.runtime.executable import Binding
from wave_dsl.runtime.stream import StreamExecutable
from wave_dsl.targets.cuda import cuda_target
from wave_dsl.targets.detection import architecture_of
from wave_dsl.targets.rocm import rocm_target

TARGETS = {"rocm": rocm_target("gfx942"), "cuda": cuda_target("sm_80")}
THREADS = 256
SHARED_BYTES = 60 << 10  # CUDA allows more than 48 KiB only as dynamic shared memory.


def module(target):
    shared = f"memref<{SHARED_BYTES // 4}xi32, #gpu.address_space<workgroup>>"
    return f"""
stream.executable private @executable {{
  stream.executable.export public @kernel workgroups(%n: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %n, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @kernel(%b0: !stream.binding, %b1: !stream.binding, %w0: i32, %w1: i32) attributes {{
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [{THREADS}, 1, 1] subgroup_size = {target.threads_per_wave}>
    }} {{
      %zero = arith.constant 0 : index
      %size = arith.constant {THREADS} : index
      %x = stream.binding.subspan %b0[%zero] : !stream.binding -> memref<?xi32>{{%size}}
      %y = stream.binding.subspan %b1[%zero] : !stream.binding -> memref<?xi32>{{%size}}
      %shared = memref.alloc() : {shared}
      %thread = gpu.thread_id x
      %own = memref.load %x[%thread] : memref<?xi32>
      memref.store %own, %shared[%thread] : {shared}
      gpu.barrier
      %chosen = arith.index_cast %w0 : i32 to index
      %other = memref.load %shared[%chosen] : {shared}
      %sum = arith.addi %other, %w1 : i32
      memref.store %sum, %y[%thread] : memref<?xi32>
      return
    }}
  }}
}}
func.func @main(%x: tensor<?xi8>, %y: tensor<?xi8>, %n: index, %w0: i32, %w1: i32) -> tensor<?xi8> {{
  %zero = arith.constant 0 : index
  %xs = tensor.dim %x, %zero : tensor<?xi8>
  %ys = tensor.dim %y, %zero : tensor<?xi8>
  %r = flow.dispatch @executable::@kernel[%n](%x, %y, %w0, %w1)
    : (tensor<?xi8>{{%xs}}, tensor<?xi8>{{%ys}}, i32, i32) -> %y{{%ys}}
  return %r : tensor<?xi8>
}}"""


def binary(target):
    return compile_module(module(target), target)


@functools.cache
def executable(family, gpu):
    return StreamExecutable(binary(TARGETS[family]), TARGETS[family], torch.device("cuda", gpu))


def new_bindings():
    """They start 16 bytes into their storage, which is all the alignment there is, and have odd sizes."""
    return [Binding(name, torch.zeros(1041, dtype=torch.int8)[16:], name == "y") for name in "xy"]


def launch(machine, bindings, gpu=0, workgroups=1, words=(0, 0)):
    machine.pointers, machine.words = len(bindings), len(words)
    executable(machine.family, gpu).run(bindings, workgroups, words)
    machine.log.append(("returned",))


def launches(log):
    return [event[1] for event in log if event[0] == "launch"]


def one_launch(machine, workgroups, words):
    launch(machine, new_bindings())  # opens the device
    machine.log.clear()
    bindings = new_bindings()
    launch(machine, bindings, workgroups=workgroups, words=words)
    return machine.log, [binding.data.data_ptr() for binding in bindings]


def test_the_driver_gets_the_grid_the_tensors_own_pointers_and_the_words(stand_in):
    workgroups, words = TARGETS[stand_in.family].most_workgroups, [7, 0xFFFF_FFFE]
    log, pointers = stand_in.run(one_launch, workgroups, words)
    (seen,) = launches(log)
    assert (seen.grid, seen.block) == ([workgroups, 1, 1], [THREADS, 1, 1])
    assert (seen.pointers, seen.words) == (pointers, words)
    # AMD's code objects declare their shared memory themselves.
    assert seen.dynamic_shared_bytes == {"rocm": 0, "cuda": SHARED_BYTES}[stand_in.family]
    # An allocation or a copy would be logged by its name.
    assert {event[0] for event in log} <= {"PyTorch synchronizes", "launch", "kernel done", "returned"}


def launches_on_streams(machine, streams):
    machine.kernel = lambda launch: time.sleep(0.01)  # long enough for a launch that did not wait to return
    for machine.stream in streams:
        launch(machine, new_bindings())
    return [event for event in machine.log if event != ("hipHostMalloc",)]


def test_launches_keep_the_order_of_the_current_stream(stand_in):
    default, *others = 0, *range(0x7F00_0000_1000, 0x7F00_0000_1006)
    streams = [default, *others, default, others[0]]
    # HIP launches on PyTorch's first four streams. Otherwise PyTorch's is waited for, and IREE uses its own.
    shared = [default, *others[:3]] if stand_in.family == "rocm" else []
    log = stand_in.run(launches_on_streams, streams)
    for current in streams:
        if current not in shared:
            assert log.pop(0) == ("PyTorch synchronizes", current)
        (step, seen), *later_steps = log[:3]
        del log[:3]
        assert (step, later_steps) == ("launch", [("kernel done",), ("returned",)])
        assert seen.stream == current if current in shared else seen.stream not in streams
    assert log == []


def launches_on_gpus(machine, gpus):
    machine.library.set_current_gpu(0)
    current = []
    for gpu in gpus:
        launch(machine, new_bindings(), gpu=gpu)
        current.append(machine.library.current_gpu())
    return machine.log, current


def test_a_kernel_runs_on_its_tensors_gpu_and_leaves_the_current_one_alone(stand_in):
    log, current = stand_in.run(launches_on_gpus, [1, 0, 1])
    assert [seen.gpu for seen in launches(log)] == [1, 0, 1]
    assert current == [0, 0, 0]


def launches_from_new_threads(machine, count):
    target = TARGETS[machine.family]
    unloaded = StreamExecutable(binary(target), target, torch.device("cuda", 0))
    machine.pointers, machine.words = 2, 2
    machine.kernel = lambda launch: ctypes.memset(launch.pointers[1], launch.words[1], 1)

    def work(number):
        bindings = new_bindings()
        unloaded.run(bindings, 1, (0, number % 100))
        return int(bindings[1].data[0])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(count)))


def test_threads_share_an_executable(stand_in):
    assert stand_in.run(launches_from_new_threads, 300) == [number % 100 for number in range(300)]


def references_after_launches(machine):
    counts = set()
    for _ in range(50):
        bindings = new_bindings()
        launch(machine, bindings)
        counts.update(binding.data._use_count() for binding in bindings)
    return counts


def test_the_driver_keeps_no_tensor_after_the_launch(stand_in):
    """Its thread would need the GIL to let go of one, and abort the process if Python were exiting."""
    assert stand_in.run(references_after_launches) == {1}


def launch_while_capturing(machine):
    machine.is_capturing_graph = True
    with pytest.raises(WaveError, match="CUDA graph"):
        launch(machine, new_bindings())
    return machine.log


def test_graph_capture_is_refused(stand_in):
    assert stand_in.run(launch_while_capturing) == []


def launch_in_forked_child(machine):
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, from Python 3.12
    launch(machine, new_bindings())
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            launch(machine, new_bindings())
        except WaveError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_is_refused(stand_in):
    assert stand_in.run(launch_in_forked_child) == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
@pytest.mark.parametrize(("family", "advice"), [("rocm", "ROCm build"), ("cuda", "NVIDIA's driver")])
def test_a_missing_driver_says_what_to_install(family, advice, monkeypatch, capfd):
    absent_gpu = 99  # in case the library is installed after all
    idle_stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    monkeypatch.setattr(torch_gpu, "made_current", nullcontext)
    monkeypatch.setattr(torch_gpu, "is_capturing_graph", lambda: False)
    monkeypatch.setattr(torch_gpu, "current_stream", lambda: idle_stream)
    monkeypatch.setattr(stream, "claim_drivers", lambda: None)
    with pytest.raises(WaveError, match=advice):
        executable(family, absent_gpu).run(new_bindings(), 1, (0, 0))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("hip", "properties", "expected"),
    [
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-", "major": 9, "minor": 4}, ("rocm", "gfx942")),
        (None, {"gcnArchName": "NVIDIA H100", "major": 9, "minor": 0}, ("cuda", "sm_90")),
        (None, {"gcnArchName": "NVIDIA RTX 5090", "major": 12, "minor": 0}, ("cuda", "sm_120")),
    ],
)
def test_the_architecture_comes_from_the_devices_properties(hip, properties, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(**properties))
    assert architecture_of(torch.device("cuda", 0)) == expected
