"""The library's tests run on the interpreter, on the targets that their `also_on` mark lists, and on a GPU.

With --targets, all of them run on each of those instead.
"""

import pytest
from on_gpu import GPU_TARGETS, PRESENT, on_the_gpu

import wave_dsl as wave
from wave_dsl import kernels
from wave_dsl.targets.names import find_target


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        given = metafunc.config.getoption("targets")
        marked = [name for mark in metafunc.definition.iter_markers("also_on") for name in mark.args]
        targets = given.split(",") if given else ["interpret", *marked, *PRESENT]
        metafunc.parametrize("target", targets, indirect=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("targets"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("only_compiled")])
        items[:] = [x for x in items if not x.get_closest_marker("only_compiled")]


@pytest.fixture
def run_on(monkeypatch, set_threads, _same_start):
    def choose(name):
        if name == "vulkan":
            try:
                find_target(name)
            except wave.WaveError as error:
                pytest.skip(f"{error.args[0]}. {error.args[1]}")
        if name in GPU_TARGETS:
            for function in set(kernels.__all__) - {"AdamW", "accelerate", "adamw"}:
                monkeypatch.setattr(kernels, function, on_the_gpu(getattr(kernels, function)))
        if name != "cpu":
            set_threads(1)  # PyTorch's others would only spin between the many small operations
        monkeypatch.setenv("WAVE_TARGET", name)

    return choose


@pytest.fixture
def target(request, run_on):
    run_on(request.param)
    return request.param
