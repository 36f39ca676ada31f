"""A cold kernel meets other threads and processes, a failing disk, and Ctrl-C."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.backends.cpu import pipeline
from wave_dsl.runtime import launcher, pages
from wave_dsl.targets.cpu import cpu_target
from wave_dsl.toolchain import cache, compiler
from wave_dsl.tracing.tracer import Tracer
from wave_dsl.tuning import search

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

M, N = wave.symbols("M N")
X = torch.arange(600 * 700.0).view(600, 700) % 1000
FORK = multiprocessing.get_context("fork")
NOBODY = 65534


@wave.kernel
def shift(x: Memory[M, N], by: float, out: Memory[M, N]):
    wave.write(wave.read(x) + wave.max(wave.read(x) * 0 + by, dim=N), out)


def shifts_correctly(kernel, by):
    """Compares in NumPy, since PyTorch's own threads hang in a forked child."""
    out = torch.empty_like(X)
    kernel(X, by, out)
    return bool((out.numpy() == X.numpy() + by).all())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path))
    return tmp_path / "modules"


@pytest.fixture
def cold(folder, monkeypatch):
    monkeypatch.setattr(launcher, "_loaded", {})
    return shift.with_options()


def exit_codes(*functions):
    children = [FORK.Process(target=function, daemon=True) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
        child.kill()
    return [child.exitcode for child in children]


@pytest.fixture
def interrupt():
    """A shell starts a background job with Ctrl-C ignored, and Python then installs no handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *args, **kwargs: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def test_eight_threads_compile_once_and_do_not_mix(cold, lowerings):
    together = threading.Barrier(8)

    def calls(thread):
        together.wait()
        return all(shifts_correctly(cold, 100 * thread + call) for call in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(calls, range(8)))
    assert len(lowerings) == 1


def test_four_processes_leave_one_whole_entry(cold, folder, monkeypatch):
    together = FORK.Barrier(4)

    def child():
        together.wait()
        assert shifts_correctly(cold, os.getpid() % 100)

    assert exit_codes(*[child] * 4) == [0] * 4
    assert len([*folder.iterdir()]) == 1
    monkeypatch.setattr(compiler, "run_compiler", None)
    assert shifts_correctly(cold, 1)


def test_a_data_loaders_workers_run_old_kernels_and_compile_new_ones(set_threads):
    def collate(batch):
        return shifts_correctly(shift, *batch) and shifts_correctly(shift.with_options(dynamic=[M]), *batch)

    set_threads(2)
    assert shifts_correctly(shift, 1)
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=collate, multiprocessing_context=FORK, timeout=120
    )
    assert list(loader) == [True] * 4


def test_a_process_killed_while_it_writes_leaves_no_entry(folder):
    def child():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.cached("key", lambda: b"unfinished")

    assert exit_codes(child) == [-signal.SIGKILL]
    assert [*folder.iterdir()]
    assert [cache.cached("key", lambda made=made: made) for made in (b"second", b"third")] == [b"second"] * 2


def test_a_read_only_cache_is_read_and_done_without(folder):
    def child():
        os.chdir(folder.parent)  # an ordinary user may not pass through the folders above it
        os.environ["WAVE_CACHE_DIR"] = "."
        if os.getuid() == 0:
            os.setuid(NOBODY)
        assert [cache.cached(key, lambda: b"made") for key in ("old", "new")] == [b"kept", b"made"]

    cache.cached("old", lambda: b"kept")
    for path in (*folder.iterdir(), folder, folder.parent):
        path.chmod(0o555)
    assert exit_codes(child) == [0]
    assert len([*folder.iterdir()]) == 1


def test_a_full_disk_costs_the_cache_and_is_named_by_a_compile(cold, folder):
    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert cache.cached("key", lambda: bytes(1000)) == bytes(1000)
        with pytest.raises(wave.WaveError, match="set TMPDIR"):
            shifts_correctly(cold, 1)

    assert exit_codes(child) == [0]
    assert not [*folder.iterdir()]


@pytest.mark.parametrize(
    "owner,step",
    [(Tracer, "execute"), (pipeline, "expand"), (subprocess.Popen, "communicate"), (os, "replace")],
    ids=["tracing", "lowering", "compiling", "storing"],
)
def test_ctrl_c_leaves_nothing_behind_and_the_next_call_works(
    owner, step, interrupt, cold, folder, monkeypatch
):
    children = Path(f"/proc/self/task/{threading.get_native_id()}/children")
    before = children.exists() and children.read_text()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(owner, step, interrupt)
        shifts_correctly(cold, 1)
    assert not [*folder.glob("*")]
    assert before == (children.exists() and children.read_text())
    assert shifts_correctly(cold, 2)


def test_ctrl_c_while_tuning_leaves_the_arguments_and_no_record(interrupt, cold, folder, monkeypatch):
    monkeypatch.setattr(search, "speedup", interrupt)
    out = torch.zeros_like(X)
    with pytest.raises(KeyboardInterrupt):
        cold.autotune(X, 1, out, seconds=1000)
    assert not out.any() and [*folder.parent.iterdir()] == [folder]
    assert shifts_correctly(cold, 2)


def test_python_exits_quietly_with_live_kernels_and_a_first_call_at_exit(tmp_path):
    script = tmp_path / "late.py"
    script.write_text(
        "import atexit, torch, wave_dsl as wave\n"
        "(N,) = wave.symbols('N')\n"
        "@wave.kernel\n"
        "def double(x: wave.Memory[N]): return wave.read(x) * 2\n"
        "cycle = [double.compile(torch.ones(1 << 20))]\n"
        "cycle += [cycle, cycle[0](torch.ones(1 << 20))]\n"
        "atexit.register(lambda: print(double(torch.ones(2)).tolist()))\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("[2.0, 2.0]\n", "")


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("target", ["cpu", "interpret"])
def test_a_tensor_in_read_only_memory_is_read_but_not_written(target, tmp_path):
    numpy.save(tmp_path / "x.npy", X.numpy())
    mapped, out = torch.from_numpy(numpy.load(tmp_path / "x.npy", mmap_mode="r")), torch.empty_like(X)
    kernel = shift.with_options(target=target)
    kernel(mapped, 1, out)
    assert torch.equal(out, X + 1)
    with pytest.raises(wave.WaveError, match="`out` is written, but its memory is read-only"):
        kernel(X, 1, mapped)


def test_writable_memory_that_cannot_be_faulted_in_ahead_is_written(monkeypatch):
    """So it is with a driver's memory, such as a GPU's pinned pages."""
    monkeypatch.setattr(pages, "_can_tell", lambda: True)
    monkeypatch.setattr(pages, "_refuses_advice", lambda page: True)
    out = torch.from_numpy(numpy.zeros_like(X.numpy()))
    shift(X, 1, out)
    assert torch.equal(out, X + 1)


def test_a_failure_of_iree_is_not_blamed_on_the_user(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RuntimeError, match="The fault is ours") as caught:
        compiler.compile_module("this is no MLIR", cpu_target(None))
    (report,) = tmp_path.iterdir()
    assert str(report) in str(caught.value) and report.read_text().endswith("this is no MLIR")


def test_nor_is_a_failure_of_a_pass(cold, monkeypatch):
    monkeypatch.setattr(pipeline, "expand", None)
    with pytest.raises(TypeError, match="The fault is ours"):
        shifts_correctly(cold, 1)
