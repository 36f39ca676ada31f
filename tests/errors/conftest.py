import inspect
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import wave_dsl as wave

INTERNALS = re.compile(
    r"(?i:mlir|sympy|iree|llvm)|%\d|object at 0x|<class|Symbol|MemoryType|Results|Relational|Operand|__\w+__"
)


@pytest.fixture(params=["cpu", "interpret"])
def target(request, monkeypatch, _same_start):
    monkeypatch.setenv("WAVE_TARGET", request.param)


@pytest.fixture
def blamed():
    """Expects a WaveError that points into `culprit`: at a lambda itself, or at the line marked `# here`."""

    @contextmanager
    def expect(culprit, message):
        file, line = culprit.__code__.co_filename, culprit.__code__.co_firstlineno
        source = Path(file).read_text().splitlines()
        if culprit.__name__ != "<lambda>":
            body, first = inspect.getsourcelines(culprit)
            (line,) = (first + offset for offset, text in enumerate(body) if text.rstrip().endswith("# here"))
        with pytest.raises(wave.WaveError) as caught:
            yield
        cause, place, way_out = str(caught.value).splitlines()
        assert message in f"{cause} {way_out}"
        assert not INTERNALS.search(f"{cause} {way_out}")
        assert place.strip() == f"{Path(file).name}:{line}    {source[line - 1].strip()}"

    return expect


@pytest.fixture
def refused_in_a_kernel(blamed, target):
    """Runs `mistake(x, out)` on Memory[M, N] arguments, after a write that must come to nothing."""
    m, n = wave.symbols("M N")

    def check(mistake, message):
        @wave.kernel
        def host(x: wave.Memory[m, n], out: wave.Memory[m]):
            wave.write(1, out)
            mistake(x, out)

        out = torch.zeros(3)
        with blamed(mistake, message):
            host(torch.ones(3, 5), out)
        assert not out.any()

    return check
