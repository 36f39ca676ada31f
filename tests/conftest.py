"""What holds for every test: a fixed seed, the default target, and IR that verifies after each pass."""

import gc
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from wave_dsl.ir.core import Program
from wave_dsl.ir.verifier import verify
from wave_dsl.jit import lowering, version


def pytest_addoption(parser):
    parser.addoption("--targets", help="what the kernel tests and the library's run on, separated by commas")


def pytest_configure(config):
    """Compiled kernels stay out of the user's own cache."""
    os.environ.setdefault("WAVE_CACHE_DIR", str(config.rootpath / ".kernel_cache"))


def pytest_collection_finish():
    """Otherwise each full collection of garbage scans all of PyTorch and all of the tests."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where drivers are meant to be installed, a skipped Vulkan, simulator or driver test is a failure."""
    report = yield
    required, name = os.environ.get("WAVE_REQUIRE_TARGETS"), item.nodeid.lower()
    needs_a_target = any(word in name for word in ("vulkan", "sim:", "simulator", "drivers/"))
    is_excused = required == "but-vulkan" and "vulkan" in name
    if report.skipped and needs_a_target and required and not is_excused:
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, though WAVE_REQUIRE_TARGETS is set: {report.longrepr[-1]}",
        )
    return report


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    torch.manual_seed(0)
    for variable in ("WAVE_TARGET", "WAVE_DUMP", "WAVE_LAUNCHER"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(autouse=True)
def lowerings(monkeypatch):
    """The name of each kernel lowered so far in this test. Every stage of each is verified."""
    names, lower = [], version.lower

    def verified(trace, *rest):
        lowered = lower(trace, *rest)
        for name, stage in (pair for launch in lowered for pair in launch.stages.items()):
            if isinstance(stage, Program):
                try:
                    verify(stage)
                except AssertionError as error:
                    error.add_note(f"in stage `{name}` of kernel `{trace.name}`")
                    raise
        names.append(trace.name)
        return lowered

    monkeypatch.setattr(version, "lower", verified)
    monkeypatch.setattr(lowering, "cached", lambda key, make: make())  # many tests alter a pass
    return names


@pytest.fixture
def stages():
    """A function from a kernel and its arguments to its program after each pass. IREE is not run."""
    return lambda kernel, *args, **kwargs: kernel.compile(*args, **kwargs)._jit.launches[0].stages


@pytest.fixture
def find():
    """A function from a program or a block, and a kind of op, to all such ops in program order."""
    return lambda where, kind: [op for op in getattr(where, "body", where).walk() if isinstance(op, kind)]


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def example():
    """A function from a name to that module of examples/, imported afresh."""
    folder = Path(__file__).parents[1] / "examples"
    return lambda name: SimpleNamespace(**runpy.run_path(str(folder / f"{name}.py")))
