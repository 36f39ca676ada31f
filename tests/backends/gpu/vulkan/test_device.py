"""The Vulkan device: how it is chosen and described, and modules run on it."""

import dataclasses
import os
import shutil
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wave_dsl as wave
from wave_dsl.backends.gpu.codegen.emit import thread_counts
from wave_dsl.backends.gpu.vulkan import device as devices, executable as runtime
from wave_dsl.backends.gpu.vulkan.executable import Extent, VulkanExecutable
from wave_dsl.elements import as_bytes
from wave_dsl.errors import WaveError
from wave_dsl.targets import detection, names
from wave_dsl.targets.vulkan import VulkanDevice, choose, describe, vulkan_device, vulkan_target
from wave_dsl.toolchain.compiler import compile_module, run_compiler

THREADS = 128
TYPES = {
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
DISCRETE, INTEGRATED, SOFTWARE = 2, 1, 4
MODEST = VulkanDevice(
    name="Modest",
    uuid="",
    kind=INTEGRATED,
    version=(1, 3),
    is_lavapipe=False,
    driver_version="1",
    subgroup_size=32,
    subgroup_size_range=(8, 32),
    takes_subgroup_size=True,
    has_shuffles=True,
    nan_preserving_widths=(),
    arithmetic=("fp32", "int32", "int64"),
    storage=("b64", "b32"),
    shared_bytes=16384,
    most_threads=128,
    most_workgroups=65535,
    most_bindings=4,
    most_binding_bytes=1 << 27,
    binding_alignment=256,
)


def modest(**changes):
    return dataclasses.replace(MODEST, **changes)


def module(target, element):
    """For `i < count`: `y[i] += x[j]`, where `j` is `i`'s mirror image in its workgroup, with bit 0 flipped.

    The mirror goes through shared memory and a barrier, the flip through a shuffle.
    """
    shared = f"memref<{THREADS}x{element}, #gpu.address_space<workgroup>>"
    add = "addi" if element.startswith("i") else "addf"
    return f"""
module attributes {{{target.module_attributes}}} {{
  stream.executable private @executable {{
    stream.executable.export public @kernel workgroups(%n: index) -> (index, index, index) {{
      %one = arith.constant 1 : index
      stream.return %n, %one, %one : index, index, index
    }}
    builtin.module {{
      func.func @kernel(%b0: !stream.binding, %b1: !stream.binding, %b2: !stream.binding) attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
          {thread_counts(THREADS, target)}>
      }} {{
        %zero = arith.constant 0 : index
        %threads = arith.constant {THREADS} : index
        %last = arith.constant {THREADS - 1} : index
        %size = arith.constant 65536 : index
        %bit = arith.constant 1 : i32
        %width = arith.constant {target.threads_per_wave} : i32
        %x = stream.binding.subspan %b0[%zero] : !stream.binding -> memref<?x{element}>{{%size}}
        %y = stream.binding.subspan %b1[%zero] : !stream.binding -> memref<?x{element}>{{%size}}
        %parameters = stream.binding.subspan %b2[%zero] : !stream.binding -> memref<?xi32>{{%size}}
        %shared = memref.alloc() : {shared}
        %thread = gpu.thread_id x
        %group = gpu.block_id x
        %first = arith.muli %group, %threads : index
        %i = arith.addi %first, %thread : index
        %own = memref.load %x[%i] : memref<?x{element}>
        memref.store %own, %shared[%thread] : {shared}
        gpu.barrier
        %mirror = arith.subi %last, %thread : index
        %mirror_word = arith.index_cast %mirror : index to i32
        %j_word, %valid = gpu.shuffle xor %mirror_word, %bit, %width : i32
        %j = arith.index_cast %j_word : i32 to index
        %other = memref.load %shared[%j] : {shared}
        %count_word = memref.load %parameters[%zero] : memref<?xi32>
        %count = arith.index_cast %count_word : i32 to index
        %inside = arith.cmpi ult, %i, %count : index
        scf.if %inside {{
          %old = memref.load %y[%i] : memref<?x{element}>
          %new = arith.{add} %old, %other : {element}
          memref.store %new, %y[%i] : memref<?x{element}>
        }}
        return
      }}
    }}
  }}
  func.func @main(%x: tensor<?xi8>, %y: tensor<?xi8>, %p: tensor<?xi8>, %n: index) -> tensor<?xi8> {{
    %zero = arith.constant 0 : index
    %xs = tensor.dim %x, %zero : tensor<?xi8>
    %ys = tensor.dim %y, %zero : tensor<?xi8>
    %ps = tensor.dim %p, %zero : tensor<?xi8>
    %r = flow.dispatch @executable::@kernel[%n](%x, %y, %p)
      : (tensor<?xi8>{{%xs}}, tensor<?xi8>{{%ys}}, tensor<?xi8>{{%ps}}) -> %y{{%ys}}
    return %r : tensor<?xi8>
  }}
}}"""


def check(executable, dtype, count=3 * THREADS - 1):
    """An odd count leaves the narrow dtypes short of a whole word."""
    groups = -(-count // THREADS)
    x = torch.randint(-50, 50, (groups, THREADS)).to(dtype)
    storage = torch.randint(-50, 50, (count + 2,)).to(dtype)
    expected = storage.clone()
    expected[1:-1] += x.flip(1)[:, torch.arange(THREADS) ^ 1].flatten()[:count]
    tensors = x, storage[1:-1], torch.tensor([count], dtype=torch.int32)
    bindings = [Extent.fresh(tensor.nbytes) for tensor in tensors]
    for extent, tensor in zip(bindings, tensors):
        extent.allocation.upload(0, as_bytes(tensor))
    executable.run(bindings, groups)
    bindings[1].allocation.download(0, as_bytes(tensors[1]))
    assert torch.equal(storage, expected)


@pytest.fixture(scope="module")
def executable(target):
    return VulkanExecutable(compile_module(module(target, "f32"), target))


def load_and_check():
    loaded = VulkanExecutable(compile_module(module(vulkan_target(), "f32"), vulkan_target()))
    check(loaded, torch.float32)
    return loaded


def in_new_process(script, **environment):
    """Runs with this file's names in scope, and must print nothing to stderr."""
    prelude = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n"
    result = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", "-c", prelude + script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("dtype", TYPES, ids=TYPES.get)
def test_loads_stores_arithmetic_shuffles_and_barriers(target, dtype):
    if dtype in target.lacks:
        pytest.skip(f"{vulkan_device().name} lacks {dtype}")
    check(VulkanExecutable(compile_module(module(target, TYPES[dtype]), target)), dtype)


@pytest.mark.parametrize("element", ["i8", "i16", "i64", "f16", "f64"])
def test_the_spirv_is_valid(target, element, tmp_path):
    if not shutil.which("spirv-val"):
        pytest.skip("spirv-val is not installed")
    capable = describe(
        modest(
            arithmetic=("fp64", "fp32", "fp16", "int64", "int32", "int16", "int8"),
            storage=("b64", "b32", "b16", "b8"),
        )
    )
    run_compiler(module(capable, element), capable, f"--iree-hal-dump-executable-binaries-to={tmp_path}")
    (binary,) = tmp_path.glob("*.spv")
    subprocess.run(["spirv-val", "--target-env", "vulkan1.3", binary], check=True)


def test_threads_share_an_executable(executable):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: check(executable, torch.float32, count), range(1, 2000, 50)))


def wait_until_idle():
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.01:
            return
    pytest.fail("a thread keeps spinning")


def test_an_idle_device_takes_no_processor_time_and_runs_again(executable):
    for _ in range(2):
        check(executable, torch.float32)
        wait_until_idle()


def test_a_tensor_keeps_its_values_while_the_device_is_idle(target, monkeypatch):
    monkeypatch.setattr(devices, "_IDLE_SECONDS_WITH_TENSORS", 0.05)
    x = wave.to_vulkan(torch.arange(5))
    wait_until_idle()
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_a_failed_launch_leaves_no_buffer_to_outlive_the_device(executable):
    with pytest.raises(ValueError) as failure:
        executable.run([Extent.fresh(4)], 1)  # too few
    wait_until_idle()
    del failure
    check(executable, torch.float32)


def test_a_binding_beyond_the_devices_range_is_refused(target, monkeypatch):
    monkeypatch.setattr(runtime, "vulkan_device", lambda: modest(most_binding_bytes=1023))
    with pytest.raises(WaveError, match="`x` spans 1,536 bytes, and Modest binds at most 1,020"):
        row_sums.with_options()(torch.ones(3, 128))


def test_a_constant_beyond_the_devices_range_is_refused(target, monkeypatch):
    monkeypatch.setattr(runtime, "vulkan_device", lambda: modest(most_binding_bytes=1023))
    (n,) = wave.symbols("N")

    @wave.kernel(target="vulkan")
    def total(x: wave.Memory[()]):
        return wave.sum(wave.read(wave.constant(torch.ones(300), (n,))), wave.read(x), dim=n)

    with pytest.raises(WaveError, match="`constant 0` spans 1,200 bytes"):
        total(torch.tensor(0.0))


@pytest.mark.parametrize(("atomic", "dtype"), [(wave.atomic_max, wave.i64), (wave.atomic_add, wave.f64)])
def test_what_needs_64_bit_atomics_is_refused_at_its_line(target, atomic, dtype):
    (n,) = wave.symbols("N")

    @wave.kernel(target="vulkan")
    def update(x: wave.Memory[n], out: wave.Memory[n]):
        atomic(wave.read(x), out)

    with pytest.raises(WaveError, match=r"(?s)no 64-bit atomics.*atomic\(wave.read\(x\), out\)"):
        update(*torch.zeros(2, 5, dtype=dtype))


def test_a_modest_device_runs_what_it_can_and_names_what_it_cannot(target, monkeypatch):
    real = dataclasses.replace(
        vulkan_device(), arithmetic=MODEST.arithmetic, storage=MODEST.storage, most_bindings=3
    )
    monkeypatch.setattr(detection, "find_target", lambda name: describe(real))
    (n,) = wave.symbols("N")

    @wave.kernel(target="vulkan")
    def clamps(x: wave.Memory[n], count: wave.constexpr):
        return [wave.where(wave.read(x) > i, i, wave.read(x)) for i in range(count)]

    x = torch.arange(50.0)
    torch.testing.assert_close(clamps(x, 2), (x.clamp(max=0), x.clamp(max=1)))
    with pytest.raises(WaveError, match=r"needs 4 buffers.* takes 3"):
        clamps(x, 3)
    with pytest.raises(WaveError, match="has no f16"):
        clamps(x.half(), 1)


def required_subgroup_size(binary):
    """`pipelines[0].subgroup_size` in the FlatBuffer of IREE's vulkan_executable_def.fbs. 0 is none."""

    def read(code, at):
        return struct.unpack_from(code, binary, at)[0]

    def follow(at):
        return at + read("<I", at)

    def field(table, number):
        layout, entry = table - read("<i", table), 4 + 2 * number
        offset = read("<H", layout + entry) if entry < read("<H", layout) else 0
        return offset and table + offset

    executable = follow(binary.rindex(b"VKE1") - 4)
    size = field(follow(follow(field(executable, 0)) + 4), 3)
    return size and read("<I", size)


def with_one_subgroup_size(device, size):
    return dataclasses.replace(
        device, subgroup_size=size, subgroup_size_range=(size, size), takes_subgroup_size=False
    )


M, N = wave.symbols("M N")


@wave.kernel(target="vulkan")
def row_sums(x: wave.Memory[M, N]):
    return wave.sum(wave.read(x), dim=N)


@pytest.mark.parametrize(
    ("device", "required"), [(MODEST, 32), (with_one_subgroup_size(MODEST, 64), 0)], ids=["modest", "GCN"]
)
def test_the_binary_requires_a_subgroup_size_only_where_it_may(device, required, monkeypatch):
    described = describe(choose([device]))
    monkeypatch.setattr(names, "vulkan_target", lambda: described)
    mlir = row_sums.with_options().compile(torch.ones(3, 5000)).mlir
    assert required_subgroup_size(compile_module(mlir, described)) == required


def test_a_device_with_one_subgroup_size_runs_and_keeps_its_saved_kernels_apart(
    target, monkeypatch, tmp_path
):
    device = vulkan_device()
    if device.subgroup_size_range != (device.subgroup_size,) * 2:
        pytest.skip(f"{device.name} has several sizes of subgroup")
    fixed = with_one_subgroup_size(device, device.subgroup_size)
    monkeypatch.setattr(names, "vulkan_target", lambda: describe(fixed))
    x = torch.randint(100, (3, 5000)).float()
    row_sums.with_options().compile(x).save(tmp_path / "kernel")
    loaded = wave.load(tmp_path / "kernel")
    assert "gpu.shuffle" in loaded.mlir and torch.equal(loaded(x), x.sum(1))

    asked = dataclasses.replace(fixed, takes_subgroup_size=True)
    monkeypatch.setattr(names, "vulkan_target", lambda: describe(asked))
    with pytest.raises(WaveError, match="other limits or features"):
        wave.load(tmp_path / "kernel")


def test_the_devices_subgroup_sizes_are_read(target):
    device = vulkan_device()
    assert device.takes_subgroup_size or not device.is_lavapipe
    assert 0 < device.subgroup_size_range[0] <= device.subgroup_size <= device.subgroup_size_range[1]


def test_a_forked_child_is_refused_and_both_exit_cleanly(target):
    output = in_new_process("""
executable = load_and_check()
kept = wave.to_vulkan(torch.ones(3))
if os.fork() == 0:
    del kept
    try:
        check(executable, torch.float32)
    except WaveError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0 and kept.tolist() == [1, 1, 1]
check(executable, torch.float32)
""")
    assert "spawn" in output


def test_the_device_is_closed_before_its_driver_ends(target):
    """Only on a card is it still open by then. A handler that comes even later gets an error."""
    output = in_new_process("""
devices.Queue._close_later = lambda *_: None
kept = wave.to_vulkan(torch.ones(3))
assert kept.cpu().tolist() == [1, 1, 1]
import atexit; atexit._run_exitfuncs()
assert devices.queue._device is None
try:
    kept.cpu()
except WaveError as error:
    print(error)
devices.queue.shut_down()
""")
    assert "Python is exiting" in output


def test_a_missing_driver_says_what_to_install(tmp_path):
    missing = str(tmp_path / "missing.json")
    script = "try: vulkan_target()\nexcept WaveError as error: print(error)"
    assert "mesa-vulkan-drivers" in in_new_process(script, VK_DRIVER_FILES=missing, VK_ICD_FILENAMES=missing)


def test_a_missing_loader_says_what_to_install(monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr("ctypes.CDLL", missing)
    with pytest.raises(WaveError, match="libvulkan1"):
        vulkan_device.__wrapped__()


def test_a_discrete_gpu_is_preferred_then_an_integrated_one():
    software, integrated, discrete = (modest(kind=kind) for kind in (SOFTWARE, INTEGRATED, DISCRETE))
    assert choose([software, integrated, discrete]) == discrete
    assert choose([software, integrated]) == integrated
    assert choose([modest(kind=DISCRETE, has_shuffles=False), software]) == software


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": (1, 2)}, "offers Vulkan 1.2"),
        ({"arithmetic": ("fp32", "int32")}, "no 64-bit integers"),
        ({"has_shuffles": False}, "no subgroup shuffles"),
        ({"takes_subgroup_size": False}, "subgroups of 8 to 32 lanes"),
        ({"is_lavapipe": True, "subgroup_size": 32}, "LP_NATIVE_VECTOR_WIDTH"),
        ({"is_lavapipe": True, "subgroup_size": 8, "driver_version": "Mesa 22.3.6 (LLVM 15.0.6)"}, "65,535"),
    ],
)
def test_an_unfit_device_is_refused(changes, message):
    with pytest.raises(WaveError, match=message):
        choose([modest(**changes)])


def test_another_device_is_taken_in_place_of_one_that_cuts_loops_short():
    old, new = (modest(is_lavapipe=True, subgroup_size=8, driver_version=f"Mesa {n}.0.1") for n in (25, 26))
    assert choose([old, new]) is new


def test_a_dtype_needs_both_its_arithmetic_and_its_storage():
    device = modest(arithmetic=("fp32", "int32", "int64", "int16", "int8"), storage=("b64", "b32", "b16"))
    one_byte = {torch.bool, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2}
    one_byte |= {torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
    assert describe(device).lacks == one_byte | {torch.float16, torch.float64}


def test_what_threads_hand_each_other_through_a_tensor_is_coherent(target, disassembly):
    """Otherwise a driver may keep an earlier read of it across the barrier."""

    @wave.kernel(target="vulkan")
    def bumped(x: wave.Memory[N]):
        wave.atomic_add(wave.read(x), x)
        return wave.read(x)

    assert "Coherent" in disassembly(bumped, torch.ones(37))
