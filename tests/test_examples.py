"""The kernels in examples/, and the code in the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest

import wave_dsl as wave

ROOT = Path(__file__).parents[1]
TUTORIALS = ["vector_add", "softmax", "gemm", "attention", "quantized_matmul", "training_loop"]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_runs(name, monkeypatch, capsys):
    """It makes its own assertions."""
    monkeypatch.setattr(wave.testing, "best_time", lambda call, *_, **__: (call(), 0.125)[1])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert " 125.00 ms" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    """The blocks make their own assertions. Each keeps its line number, so that a failure can be found."""
    text, code = page.read_text(), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    script = tmp_path / f"{page.name}.py"
    script.write_text(code)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
