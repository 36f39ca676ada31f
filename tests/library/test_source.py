"""The library is an example of the language, written with no private help."""

import ast
import inspect
from pathlib import Path

import pytest
import torch.nn.functional as F

import wave_dsl as wave
from wave_dsl import kernels


def test_only_the_public_language_is_imported():
    folder = Path(kernels.__file__).parent
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > len(file.relative_to(folder).parts):
                if node.module == "torch_internals":
                    assert "acceleration" in file.parts or file.stem in ("autocast", "layers"), file
                    continue
                assert node.module is None and {name.name for name in node.names} <= set(wave.__all__), file
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert "wave_dsl" not in ast.unparse(node), file


# `scaled_mm` follows `torch._scaled_mm`.
@pytest.mark.parametrize(
    "name", [x for x in kernels.__all__ if inspect.isfunction(getattr(F, x, None)) and x != "scaled_mm"]
)
def test_the_signature_is_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (kernels, F))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
