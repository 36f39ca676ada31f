"""What Wave asks of the vendors' libraries. The stand-ins refuse any call that breaks a rule of theirs."""

import gc
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from launched import CASES, N, highest_total, whole

import wave_dsl as wave
from wave_dsl.backends.gpu.launch.loaded import open_driver
from wave_dsl.targets import detection
from wave_dsl.targets.detection import Gpu, gpu_of, target_for

pytestmark = pytest.mark.only_on("stand-in")


@pytest.mark.parametrize("name", CASES)
def test_a_warm_call_only_launches_on_the_current_stream(machine, name):
    case, machine.simulates = CASES[name], False
    case.kernel(*case.arguments(machine))
    machine.slow_calls()
    machine.launches.clear()
    with machine.new_stream() as stream:
        case.kernel(*case.arguments(machine))
    assert machine.slow_calls() == []
    assert [launch.stream for launch in machine.launches] == [stream] * (2 if name == "split-K" else 1)


def test_the_cases_need_what_their_names_say(machine):
    def interface(name):
        return CASES[name].kernel.compile(*CASES[name].draw())._jit.launches[0].interface

    assert interface("workspace").workspace and len(interface("constants").constants) == 2
    assert max(place.stop for place in interface("shared memory").shared.values()) > 48 << 10
    assert interface("40 buffers").pointer_count == 40


def test_a_constant_is_copied_once_without_waiting_for_the_users_work_and_is_freed_later(machine):
    def call_a_new_kernel(table, dtype):
        @wave.kernel
        def add(x: wave.Memory[N]):
            return wave.read(x) + wave.read(wave.constant(table, (N,)))

        add(torch.ones(11, dtype=dtype))
        return add

    table = torch.randn(11)
    users = [call_a_new_kernel(table, dtype) for dtype in (torch.float32, torch.float16)]
    calls = [name for name in machine.slow_calls() if name not in ("load", "free")]
    assert calls == ["allocate", "copy", "wait for a private stream"]
    users.clear()
    gc.collect()
    assert machine.slow_calls() == []
    call_a_new_kernel(table + 1, torch.float32)
    assert machine.slow_calls() == ["free", "allocate", "copy", "wait for a private stream"]


def test_a_kernel_runs_on_its_tensors_gpu_and_leaves_the_current_one_alone(machine):
    case, library = CASES["constants"], machine.library

    def call_on(index):
        machine.put_tensors_on(index)
        before, arguments = library.current_gpu(), case.draw()
        with machine.new_stream():
            case.check(case.kernel.with_options()(*arguments), arguments)
        assert (library.current_gpu(), library.current_capture_mode()) == (before, 0)

    for index in (1, 0, 1):
        call_on(index)
        with ThreadPoolExecutor(1) as new_thread:
            new_thread.submit(call_on, index).result()
    assert [launch.gpu for launch in machine.launches] == [1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("call", ["load", "allocate", "copy", "launch"])
def test_a_drivers_error_is_named_and_leaves_the_kernel_usable(machine, call):
    table, x = torch.randn(5), whole(5)

    @wave.kernel
    def scale(x: wave.Memory[N]):
        return wave.read(x) * wave.read(wave.constant(table, (N,))) + (call == "load")

    machine.fail(call, 2)
    with pytest.raises(
        wave.WaveError, match=r"(cu\w+ failed with CUDA_ERROR_OUT_OF|hip\w+ .* hipErrorOutOf)"
    ):
        scale(x)
    assert machine.family == "cuda" or not machine.library.take_last_error()
    assert machine.library.current_capture_mode() == 0
    machine.fail("", 0)
    torch.testing.assert_close(scale(x), x * table + (call == "load"))


def test_a_storage_off_a_16_byte_boundary_is_refused_even_after_a_call_like_it(machine):
    kernel = CASES["logsumexp"].kernel
    kernel(torch.ones(11, 813))
    with pytest.raises(wave.WaveError, match="16-byte boundary"):
        kernel(torch.from_numpy(torch.ones(11 * 813 + 1).numpy()[1:]).view(11, 813))
    assert len(machine.launches) == 1


def test_words_go_by_value_unless_irees_runtime_is_to_pass_them(machine):
    Block, blocks = wave.Memory[...], [whole(2, 2, 2, 2, 2, 3) for _ in range(5)]

    @wave.kernel(dynamic=[...])
    def total(a: Block, b: Block, c: Block, d: Block, e: Block):
        return wave.read(a) + wave.read(b) + wave.read(c) + wave.read(d) + wave.read(e)

    assert torch.equal(total(*blocks), sum(blocks)) and len(machine.launches[-1].words) > 64
    machine.use_iree()
    assert torch.equal(total.with_options()(*blocks), sum(blocks)) and not machine.launches[-1].words


def test_saved_code_runs_wherever_it_fits(machine, tmp_path):
    def saved(name, length):
        highest_total.with_options(target=name).compile(whole(2, length)).save(tmp_path / "kernel")
        return wave.load(tmp_path / "kernel")

    if machine.family == "rocm":
        with pytest.raises(wave.WaveError, match=r"target is rocm:gfx90a, .* which is rocm:gfx942"):
            saved("rocm:gfx90a", 7000)(whole(2, 7000))
        return
    x = whole(2, 7000)
    for architecture in ("sm_86", "sm_89", "sm_120", "sm_121"):
        machine.put_tensors_on(0, architecture, 99 << 10)
        assert torch.equal(saved("cuda:sm_80", 7000)(x), x.cumsum(1).amax(1))
    assert torch.equal(saved("cuda:sm_75", 7000)(x), x.cumsum(1).amax(1))
    with pytest.raises(wave.WaveError, match=r"needs 161,920 bytes .* an sm_121, has 101,376"):
        saved("cuda:sm_80", 20_000)(whole(2, 20_000))
    machine.put_tensors_on(0, "sm_80")
    with pytest.raises(wave.WaveError, match=r"target is cuda:sm_86, .* which is cuda:sm_80"):
        saved("cuda:sm_86", 7000)(x)


def test_a_forked_child_is_refused(machine):
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, from Python 3.12
    case = CASES["logsumexp"]
    arguments = case.draw()
    case.kernel(*arguments)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            case.kernel(*arguments)
        except wave.WaveError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("family", "advice"), [("rocm", "ROCm build"), ("cuda", "NVIDIA's driver")])
def test_a_missing_driver_says_what_to_install(family, advice, monkeypatch):
    def absent(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr("ctypes.CDLL", absent)
    with pytest.raises(wave.WaveError, match=advice):
        open_driver(family, 0)


LIMITS = {"shared_memory_per_block_optin": 7, "multi_processor_count": 5}


@pytest.mark.parametrize(
    ("hip", "properties", "expected"),
    [
        ("7.0", {"gcnArchName": "gfx942:sramecc+:xnack-", "major": 9, "minor": 4}, Gpu("rocm", "gfx942", 1)),
        (None, {"major": 9, "minor": 0, **LIMITS}, Gpu("cuda", "sm_90", 1, 7, 5, 12040)),
        (None, {"major": 12, "minor": 1, **LIMITS}, Gpu("cuda", "sm_121", 1, 7, 5, 12040)),
    ],
)
def test_a_gpu_is_what_its_properties_say(hip, properties, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(**properties))
    monkeypatch.setattr(detection, "_cuda_version", lambda: 12040)
    device = torch.device("cuda", 1)
    assert gpu_of(device) == expected
    assert target_for(None, device).shared_bytes == (expected.shared_bytes or 64 << 10)


def test_an_unknown_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("WAVE_LAUNCHER", "fast")
    with pytest.raises(wave.WaveError, match="WAVE_LAUNCHER cannot be 'fast'"):
        target_for("cuda:sm_80", torch.device("cpu"))
