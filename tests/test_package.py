"""The package as it is imported: its name, which a standard module has too, and what is public in it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wave_dsl as wave
from wave_dsl import kernels

ROOT = Path(__file__).parents[1]


def python(code, folder):
    command = [sys.executable, "-E", "-c", code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_import_wave_from_the_checkout_explains_itself():
    result = python("import wave", ROOT)
    assert result.returncode != 0
    assert "Write `import wave_dsl as wave`" in result.stderr


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_another_system_is_told_which_is_supported(system, tmp_path):
    result = python(f"import sys; sys.platform = {system!r}; import wave_dsl", tmp_path)
    assert f"ImportError: Wave runs only on Linux, and this system is {system}" in result.stderr


def test_the_standard_module_works_elsewhere_beside_ours(tmp_path):
    result = python("import wave_dsl, wave; print(wave.Wave_read.__name__, wave_dsl.f32)", tmp_path)
    assert result.stdout == "Wave_read torch.float32\n", result.stderr


def public_names():
    modules = {"": wave, "testing.": wave.testing, "kernels.": kernels}
    names = {prefix + name: getattr(x, name) for prefix, x in modules.items() for name in x.__all__}
    for name in ("Kernel", "CompiledKernel", "Memory", "Register"):
        names |= {f"{name}.{x}": getattr(names[name], x) for x in dir(names[name]) if x[0] != "_"}
    return names


def test_the_reference_has_exactly_the_public_names():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    listed = {name for row in rows for name in re.findall(r"`([\w.]+)[^`]*`", row)}
    assert listed == public_names().keys()


def test_every_public_name_has_a_docstring():
    """The dtypes are PyTorch's. A dataclass without one is given its signature."""
    documented = {name: x.__doc__ for name, x in public_names().items() if not isinstance(x, torch.dtype)}
    assert [name for name, text in documented.items() if not text or text.startswith(f"{name}(")] == []
