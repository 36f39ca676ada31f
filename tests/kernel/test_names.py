"""Names are text, wherever they end up."""

import runpy

import pytest
import torch

import wave_dsl as wave

SOURCE = r"""
import wave_dsl as wave

行, ODD = wave.symbols('行 ")}\\%0<b>')

def größe(données: wave.Memory[行, ODD], λ: float):
    return wave.sum(wave.read(données), dim=ODD) * λ

größe.__name__ = größe.__qualname__ = '../größe "\n} loc(\'{0}'
kernel = wave.kernel(größe, dynamic=[行, ODD])
"""
X = torch.arange(60.0).view(3, 20)


@pytest.fixture
def kernel(tmp_path):
    path = tmp_path / "it's \"ñ\\ {x}.py"
    path.write_text(SOURCE)
    return runpy.run_path(str(path))["kernel"]


def test_quotes_and_other_alphabets(kernel, assert_same):
    assert_same(kernel(données=X, λ=2), 2 * X.sum(1))


@pytest.mark.compiled
@pytest.mark.not_on("vulkan", "sim", "cuda", "rocm")
def test_they_name_no_other_file(kernel, tmp_path, monkeypatch, assert_same):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path / "cache"))
    kernel.autotune(X, 2, seconds=0).compile(X, 2).save(tmp_path / "größe.wave")
    assert_same(wave.load(tmp_path / "größe.wave")(X, λ=2), 2 * X.sum(1))
    files = [path.relative_to(tmp_path / "cache") for path in (tmp_path / "cache").rglob("*.*")]
    assert sorted(str(path.parent) for path in files) == ["modules", "tuning"]
