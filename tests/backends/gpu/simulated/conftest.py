"""What makes GPU code fast, seen in the simulator. Every test here takes each of its targets in turn."""

import pytest


@pytest.fixture(params=["sim:gfx942", "sim:sm_80"], autouse=True)
def target(request, monkeypatch, _same_start):
    monkeypatch.setenv("WAVE_TARGET", request.param)
    return request.param
