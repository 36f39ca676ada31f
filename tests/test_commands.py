"""`python -m wave_dsl`."""

import re
import runpy

import pytest
import torch

from wave_dsl.commands import doctor
from wave_dsl.toolchain import cache, compiler


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["wave_dsl", *arguments])
        with pytest.raises(SystemExit) as caught:
            runpy.run_module("wave_dsl", run_name="__main__")
        return caught.value.code, capsys.readouterr().out

    return run


def test_the_doctor_says_what_works_and_how_to_get_the_rest(command):
    status, text = command("doctor")
    assert status == 0 and {"cpu", "sim:gfx942", "sim:sm_80"} <= {*re.findall(r"(\S+) +works", text)}
    assert torch.version.hip or re.search(r"rocm +no: PyTorch .* sees no such GPU\s+Install AMD's", text)


def test_the_doctor_fails_where_nothing_works(command, monkeypatch, tmp_path):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(doctor, "SAMPLES", ["cpu:x86-64-v2"])
    monkeypatch.setattr(compiler, "_FLAGS", ["--no-such-flag"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    status, text = command("doctor")
    assert status == 1 and "broken" in text


def test_clearing_the_cache_keeps_records_and_other_files(command, monkeypatch, tmp_path):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path))
    assert re.search(r"modules +0,", command("cache")[1])
    cache.cached("key", lambda: bytes(1 << 20))
    kept = [tmp_path / "modules" / "notes", tmp_path / "tuning" / "kernel.json"]
    for path in kept:
        cache.write_whole(path, b"{}")
    assert re.search(r"modules +1, in 1.0 of 512 MiB\ntuning records +1", command("cache", "show")[1])
    assert command("cache", "clear")[0] == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == kept
