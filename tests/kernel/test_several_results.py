"""Kernels that are split into a launch for each result give what the interpreter does."""

import pytest
import several_results as kernels
import torch

import wave_dsl as wave
from wave_dsl.passes import fission

pytestmark = pytest.mark.compiled


def make(shape, name):
    return torch.randint(0, 20, shape) if name == "labels" else torch.randn(shape)


@pytest.mark.parametrize(
    "kernel,sizes",
    [
        pytest.param(kernels.of_activated_product, {"M": 261, "N": 19, "K": 5}, marks=pytest.mark.slow),
        pytest.param(kernels.of_norm, {"M": 19, "N": 261}, marks=pytest.mark.slow),
        (kernels.of_attention, {"B": 2, "M": 37, "N": 41, "D": 5, "E": 3}),
        pytest.param(
            kernels.of_bias_and_slope, {"B": 2, "M": 37, "N": 41, "D": 5, "E": 3}, marks=pytest.mark.slow
        ),
        pytest.param(kernels.product_then_scatter, {"M": 261, "N": 21, "K": 5}, marks=pytest.mark.slow),
        (kernels.scatter_then_product, {"M": 261, "N": 21, "K": 5}),
        (kernels.step_in_place, {"M": 261, "N": 19, "K": 5}),
        pytest.param(kernels.summed_recurrence, {"B": 3, "T": 9, "D": 7, "N": 4}, marks=pytest.mark.slow),
        pytest.param(kernels.summed_area, {"M": 19, "N": 261}, marks=pytest.mark.slow),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_launches_compute_the_whole(kernel, sizes, monkeypatch):
    monkeypatch.setattr(fission, "_WORTH_SPLITTING", 0)
    kernel, arguments = kernel.with_options(), kernels.arguments(kernel, make, **sizes)
    assert sum("fission" in x.stages for x in kernel.compile(*arguments)._jit.launches) > 1
    wave.testing.check(kernel, *arguments)
