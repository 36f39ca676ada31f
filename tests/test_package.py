"""The source folder is called `wave`, as is a module of the standard library."""

import subprocess
import sys
from pathlib import Path


def python(code, folder):
    command = [sys.executable, "-E", "-c", code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_import_wave_from_the_checkout_explains_itself():
    result = python("import wave", Path(__file__).parents[1])
    assert result.returncode != 0
    assert "Write `import wave_dsl as wave`" in result.stderr


def test_the_standard_module_works_elsewhere_beside_ours(tmp_path):
    result = python("import wave_dsl, wave; print(wave.Wave_read.__name__, wave_dsl.f32)", tmp_path)
    assert result.stdout == "Wave_read torch.float32\n", result.stderr
