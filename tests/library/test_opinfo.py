"""PyTorch's own samples: each matches or is refused by name, as often as docs/kernels.md says."""

import collections
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from wave_dsl import WaveError, kernels

SHARED = [name for name in kernels.__all__ if hasattr(F, name) or hasattr(torch, name)]
SHARED = [name for name in SHARED if name != "scaled_mm"]  # it has no samples in f32
MANUAL = Path(__file__).parents[2] / "docs" / "kernels.md"


def op_infos(name):
    # Importing this takes seconds, which a run of other tests should not pay while it collects them.
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if op.name in (name, f"nn.functional.{name}")]


def arguments(name, sample):
    """For its gradient's sake, a sample of `embedding` has the table first."""
    args = sample.input, *sample.args
    return args[::-1] if name == "embedding" else args


def is_random(name, kwargs):
    p = (
        kwargs.get("p", 0.5) * kwargs.get("training", True)
        if name == "dropout"
        else kwargs.get("dropout_p", 0)
    )
    return 0 < p < 1


@pytest.mark.parametrize("name", SHARED)
def test_samples_match_or_are_refused_by_name(name, target):
    samples = [sample for op in op_infos(name) for sample in op.sample_inputs("cpu", torch.float32)]
    reference, refused = getattr(F, name, None) or getattr(torch, name), collections.Counter()
    for sample in samples:
        args, kwargs = arguments(name, sample), sample.kwargs
        try:
            got = getattr(kernels, name)(*args, **kwargs)
        except WaveError as error:
            refusal = re.fullmatch(r"`(\w+)` is not supported", error.args[0])
            assert refusal and kwargs[refusal[1]], error
            refused[refusal[1]] += 1
            continue
        want = reference(*args, **kwargs)
        if is_random(name, kwargs):  # test_dropout.py has the values
            got, want = got.isfinite(), want.isfinite()
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4, equal_nan=True)
    reasons = ", ".join(f"{count} for `{argument}`" for argument, count in refused.items()) or "0"
    matched = len(samples) - refused.total()
    assert f"| `{name}` | {len(samples)} | {matched} | {reasons} |" in MANUAL.read_text()


@pytest.mark.parametrize("name", ["conv2d", "embedding", "rms_norm"])
def test_what_pytorch_refuses_is_refused(name):
    mistakes = [error.sample_input for op in op_infos(name) for error in op.error_inputs("cpu")]
    assert mistakes
    for sample in mistakes:
        with pytest.raises(WaveError):
            getattr(kernels, name)(*arguments(name, sample), **sample.kwargs)
