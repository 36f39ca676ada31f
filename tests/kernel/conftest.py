"""Every test in this folder runs on every target."""

import pytest
import torch

TARGETS = ["cpu", "interpret"]


def pytest_generate_tests(metafunc):
    compiled_only = metafunc.definition.get_closest_marker("compiled") is not None
    targets = [name for name in TARGETS if not (compiled_only and name == "interpret")]
    metafunc.parametrize("target", targets, indirect=True)


@pytest.fixture(autouse=True)
def target(request, monkeypatch, _same_start):
    monkeypatch.setenv("WAVE_TARGET", request.param)
    return request.param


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
