"""Every case of a test in this folder runs on `cpu`, on `interpret` and on a real GPU, if there is one.

The three `SLOW` targets share the cases. A test with three cases or more gives each of them one: an early,
a middle and a late one. With fewer, the targets take turns: case i of a file's test n runs on
`SLOW[(n + i) % 3]`, counting from 0. A test's name plays no part.

The marks `not_on` and `cpu_suffices` leave targets out. With --targets, every case runs on each one named.
"""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
from on_gpu import GPU_TARGETS, PRESENT, on_the_gpu

import wave_dsl as wave
from wave_dsl.targets.names import find_target

SLOW = ["sim:gfx942", "sim:sm_80", "vulkan"]
EVERYWHERE = ["cpu", "interpret", *SLOW]


def pytest_generate_tests(metafunc):
    given = metafunc.config.getoption("targets")
    targets = given.split(",") if given else EVERYWHERE + PRESENT
    if metafunc.definition.get_closest_marker("compiled"):
        targets = [name for name in targets if name != "interpret"]
    for marker in metafunc.definition.iter_markers("not_on"):
        targets = [name for name in targets if name.partition(":")[0] not in marker.args]
    metafunc.parametrize("target", targets, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("targets"):
        return
    dropped, tests = set(), defaultdict(lambda: defaultdict(list))
    for item in items:
        if item.path.parent == Path(__file__).parent and (target := item.callspec.params["target"]) in SLOW:
            dropped.add(item)
            if not item.get_closest_marker("cpu_suffices"):
                tests[item.module, item.originalname][target].append(item)
    for (module, name), cases in tests.items():
        position = [x for x in vars(module) if x.startswith("test_")].index(name)
        dropped -= shared_out([cases[target] for target in SLOW if target in cases], position)
    config.hook.pytest_deselected(items=[*dropped])
    items[:] = [item for item in items if item not in dropped]


def shared_out(cases, position):
    """The cases that run, of the test at that position in its file. `cases[t][i]` is case i on target t."""
    targets, count = len(cases), min(map(len, cases))
    if count < targets:
        return {cases[(position + i) % targets][i] for i in range(count)}
    # The cases are dealt to the targets like cards, and each keeps one: from the first, middle or last round.
    last_round = count // targets - 1
    return {cases[t][t + targets * (t * last_round // 2)] for t in range(targets)}


@pytest.fixture(autouse=True)
def target(request, monkeypatch, _same_start):
    name = request.param
    if name == "vulkan":
        try:
            find_target(name)
        except wave.WaveError as error:
            pytest.skip(f"{error.args[0]}. {error.args[1]}")
    if name in GPU_TARGETS:
        for method in ("__call__", "compile"):
            monkeypatch.setattr(wave.Kernel, method, unless_it_names_a_target(getattr(wave.Kernel, method)))
        monkeypatch.setattr(wave.CompiledKernel, "__call__", on_the_gpu(wave.CompiledKernel.__call__))
        monkeypatch.setattr(wave.testing, "check", unless_it_names_a_target(wave.testing.check))
    monkeypatch.setenv("WAVE_TARGET", name)
    return name


def unless_it_names_a_target(method):
    moved = on_the_gpu(method)
    return lambda kernel, *args, **kwargs: (method if kernel._jit.options.target else moved)(
        kernel, *args, **kwargs
    )


@pytest.fixture
def assert_near():
    """Compares with a float64 reference. `tolerance` is both relative and absolute."""

    def check(got, want, tolerance=1e-5, dtype=torch.float32):
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance, equal_nan=True)

    return check


@pytest.fixture
def assert_same():
    """Compares values, shapes and dtypes exactly, of tensors or of sequences or dicts of them."""
    return lambda got, want: torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
