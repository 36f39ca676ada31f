"""A test that takes `machine` runs against both stand-in libraries, and on a GPU if PyTorch sees one.

A stand-in has a process of its own, to which the test is sent.
"""

import os
import pickle
import select
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from stand_in import library

PATIENCE_SECONDS = 300
BUSY_CYCLES = 6 * 10**9  # about three seconds, which is ample for a call on a busy host


def pytest_generate_tests(metafunc):
    if "machine" in metafunc.fixturenames:
        names = ["stand-in:cuda", "stand-in:rocm", "real"]
        for marker in metafunc.definition.iter_markers("only_on"):
            names = [name for name in names if name.startswith(marker.args)]
        metafunc.parametrize("machine", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        dropped = {x for x in items if hasattr(x, "callspec") and x.callspec.params.get("machine") == "real"}
        config.hook.pytest_deselected(items=[*dropped])
        items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if isinstance(process := arguments.pop("machine", None), subprocess.Popen):
        pickle.dump((str(pyfuncitem.path), pyfuncitem.originalname, arguments), process.stdin)
        process.stdin.flush()
        if not select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]:
            process.kill()
            pytest.fail("it hangs")
        if failure := pickle.load(process.stdout):
            pytest.fail(failure, pytrace=False)
        return True


class RealMachine:
    """It has those methods of the stand-in's `Machine` that PyTorch can provide."""

    family = "rocm" if torch.version.hip else "cuda"

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def place(self, tensor):
        return tensor.cuda()

    def copy_in_order(self, target, source):
        target.copy_(source)

    def synchronize(self):
        torch.cuda.synchronize()

    def new_stream(self):
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())

    @contextmanager
    def busy(self):
        torch.cuda._sleep(BUSY_CYCLES)
        yield lambda: not torch.cuda.current_stream().query()

    @contextmanager
    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay

    def use_iree(self):
        self._monkeypatch.setenv("WAVE_LAUNCHER", "iree")


@pytest.fixture
def machine(request, monkeypatch):
    if request.param == "real":
        return RealMachine(monkeypatch)
    return request.getfixturevalue(request.param.removeprefix("stand-in:") + "_process")


@pytest.fixture(scope="session")
def cuda_process(tmp_path_factory):
    yield from stand_in_process("cuda", tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="session")
def rocm_process(tmp_path_factory):
    yield from stand_in_process("rocm", tmp_path_factory.mktemp("rocm"))


def stand_in_process(family, folder):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in libraries are built with gcc")

    def before(variable, path):
        return {variable: os.pathsep.join([str(path), *filter(None, [os.environ.get(variable)])])}

    # The stand-in hides any real driver.
    changes = before("LD_LIBRARY_PATH", folder) | before("PYTHONPATH", Path(library.__file__).parents[1])
    command = [sys.executable, "-Pm", "stand_in", family, library.build(family, folder)]
    with (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=os.environ | changes
        )
    yield process
    try:
        process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.kill()
    assert (process.returncode, (folder / "stderr").read_text()) == (0, ""), "the process should exit cleanly"
