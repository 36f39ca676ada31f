"""The kernels in examples/, and the code in the README and the docs."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("name", ["online_softmax", "whole_row_softmax"])
def test_softmax(name, example):
    x, out = 4 * torch.randn(9, 700), torch.empty(9, 700)
    getattr(example("softmax"), name)(x, out)
    assert_close(out, x.double().softmax(1).float(), rtol=1e-5, atol=1e-9)


def test_gemm(example):
    a, b = torch.randn(33, 20), torch.randn(45, 20).T
    assert_close(example("gemm").gemm(a, b), (a.double() @ b.double()).float())


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(is_causal, example):
    qkv = torch.randn(3, 2, 3, 50, 16)
    want = torch.nn.functional.scaled_dot_product_attention(*qkv.double(), is_causal=is_causal)
    assert_close(example("attention").attention(*qkv, is_causal=is_causal), want.float())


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
