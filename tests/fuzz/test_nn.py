"""A seeded slice of `make fuzz-nn`, and proof that it would notice a difference."""

from collections import Counter

import pytest
import run_nn
import torch
import torch.nn.functional as F
from nn_fuzzer.case import Case
from nn_fuzzer.programs import generate

from wave_dsl import kernels
from wave_dsl.kernels.acceleration.substitutes import SUBSTITUTES


def eager_programs(seeds, device="cpu"):
    """Compiling a graph takes a hundred times as long as the rest."""
    programs = (generate(seed, device) for seed in seeds)
    return (x for x in programs if "compile" not in x.options.get("wrapper", ""))


@pytest.mark.parametrize(
    "target,device,count",
    [("interpret", "cpu", 150), ("cpu", "cpu", 3), *[(None, "cuda", 20)] * torch.cuda.is_available()],
)
def test_generated_programs_behave_the_same(target, device, count, monkeypatch):
    if target:
        monkeypatch.setenv("WAVE_TARGET", target)
    served = Counter()
    for program in eager_programs(range(count), device):
        try:
            served += Case(str(program), device).check().wave
        except AssertionError as fault:
            fault.add_note(str(program))
            raise
    assert served.total() >= count / 2


@pytest.mark.parametrize(
    "function,planted,symptom",
    [
        (F.layer_norm, lambda *args, **kwargs: F.layer_norm(*args, **kwargs) * 1.001, "differ"),
        (F.embedding, kernels.embedding, "and PyTorch IndexError"),
        (F.linear, kernels.linear, "it raised"),
    ],
)
def test_a_planted_difference_is_found_and_shrunk(function, planted, symptom, monkeypatch):
    monkeypatch.setenv("WAVE_TARGET", "interpret")
    monkeypatch.setitem(SUBSTITUTES, function, SUBSTITUTES[function]._replace(run=planted))
    programs = (x for x in eager_programs(range(1000)) if f"F.{function.__name__}(" in str(x))
    failing = next(x for x in programs if run_nn.fault_of(str(x), "cpu"))
    small = run_nn.shrunk(failing, "cpu")
    assert symptom in str(run_nn.fault_of(str(small), "cpu")) and len(str(small)) <= len(str(failing))


TRACED_WITH_OTHER_STRIDES = """
def inputs(make):
    return [torch.ones(20).as_strided((1, 4, 5, 1), (4, 1, 4, 4)), torch.ones(2, 4, 1, 1)]

def forward(see, image, weight):
    return [F.conv2d(image * 1, weight)]

OPTIONS = {"wrapper": "compile"}
"""


@pytest.mark.slow
def test_a_compiled_result_may_have_inductors_layout_and_no_third(monkeypatch):
    monkeypatch.setenv("WAVE_TARGET", "interpret")
    assert run_nn.fault_of(TRACED_WITH_OTHER_STRIDES, "cpu") is None
    planted = SUBSTITUTES[F.conv2d]._replace(run=lambda *args: F.conv2d(*args).repeat(1, 1, 1, 2)[..., :1])
    monkeypatch.setitem(SUBSTITUTES, F.conv2d, planted)
    assert "results[0] is" in str(run_nn.fault_of(TRACED_WITH_OTHER_STRIDES, "cpu"))
