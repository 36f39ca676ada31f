"""The compile cache on disk."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy
import pytest
import torch

import wave_dsl as wave
from wave_dsl.jit import lowering
from wave_dsl.targets.cpu import cpu_target
from wave_dsl.toolchain import cache, compiler

SCRIPT = """
import sys, torch, wave_dsl as wave
if sys.argv[1] == "warm":
    wave.toolchain.compiler.run_compiler = wave.jit.version.lower = None
(N,) = wave.symbols("N")
@wave.kernel
def double(x: wave.Memory[N]):
    return wave.read(x) * 2
print(double(torch.ones(3)).tolist())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "modules"


def test_a_second_process_neither_lowers_nor_compiles():
    for start in ("cold", "warm"):
        assert subprocess.check_output([sys.executable, "-Pc", SCRIPT, start]) == b"[2.0, 2.0, 2.0]\n"


RESTART = """
import sys, torch
from wave_dsl import kernels, toolchain
if sys.argv[1] == "-1":
    toolchain.compiler.run_compiler = None
    linear = lambda *arguments: kernels.linear(*arguments)  # called from another line
else:
    linear = kernels.linear
torch.manual_seed(0)
weight, inputs = torch.randn(40, 300), [torch.randn(rows, 300) for rows in (20, 31, 50)]
order = slice(None, None, int(sys.argv[1]))
print([linear(x, weight).tolist() for x in inputs[order]][order])
"""


def test_a_restart_in_another_order_compiles_nothing_and_gives_the_same_bits():
    first, second = (
        subprocess.check_output([sys.executable, "-Pc", RESTART, order]) for order in ("1", "-1")
    )
    assert first == second


def test_whatever_lowering_depends_on_is_in_its_key(monkeypatch, lowerings):
    monkeypatch.setattr(lowering, "cached", cache.cached)
    N, T = wave.symbols("N T")

    def lower(factor=2.0, x=torch.ones(100), table=(1, 2), **options):  # noqa: B008
        @wave.kernel(**options)
        def scale(x: wave.Memory[N]):
            return wave.read(x) / factor + wave.sum(wave.read(wave.constant(torch.tensor(table), T)), dim=T)

        scale.compile(x)

    variations = [
        {},
        *({"factor": factor} for factor in (0.0, -0.0)),
        *({"x": x} for x in (torch.ones(101), torch.ones(200)[::2], torch.ones(100).half())),
        {"table": (1, 3)},
        {"constraints": [wave.WorkgroupConstraint(N, 8)]},
        {"constraints": [wave.WorkgroupConstraint(N, 8, axis=numpy.int64(0))]},
        {"dynamic": [N]},
        {"reciprocal_division": True},
        {"target": "cuda:sm_80"},
    ]
    for variation in variations * 2:
        lower(**variation)
    assert len(lowerings) == len(variations)
    monkeypatch.setattr(os, "cpu_count", lambda: 1000)
    lower()
    monkeypatch.setattr(lowering, "_SOURCE", hashlib.sha256(b"the next release"))
    lower()
    assert len(lowerings) == len(variations) + 2


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data.upper()])
def test_a_damaged_entry_is_made_again(damage, folder):
    cache.cached("key", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.cached("key", lambda made=made: made) for made in (b"second", b"third")] == [b"second"] * 2


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.parent.write_text("a file in the way")
    assert [cache.cached("key", lambda made=made: made) for made in (b"a", b"b")] == [b"a", b"b"]


def test_the_least_recently_used_are_evicted_and_other_files_left(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        before = set(folder.glob("*"))
        cache.cached(key, lambda: bytes(1000))
        os.utime(*set(folder.glob("*")) - before, (age, age))
    (folder / "notes").write_bytes(bytes(5000))
    os.utime(folder / "notes", (0, 0))
    for key in "ad":
        cache.cached(key, lambda: bytes(1000))
    assert [len(cache.cached(key, bytes)) for key in "abcd"] == [1000, 0, 1000, 1000]
    assert (folder / "notes").exists()


def test_writers_and_readers_at_once_see_only_whole_entries(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250_000)
    products = [bytes([key % 4]) * 100_000 for key in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda made: cache.cached(str(made[0]), lambda: made), products)) == products


def test_the_key_holds_the_text_the_target_the_host_and_the_compiler(monkeypatch):
    runs, target = [], cpu_target(None)
    monkeypatch.setattr(compiler, "run_compiler", lambda *_, **__: runs.append(None) or b"module")
    for mlir, flags in [("a", ()), ("a", ()), ("b", ()), ("a", ("--other",))]:
        compiler.compile_module(mlir, replace(target, compiler_flags=flags))
    assert len(runs) == 3
    for owner, name, value in [(compiler, "_version", "next"), (compiler.torch.cpu, "get_capabilities", {})]:
        monkeypatch.setattr(owner, name, lambda value=value: value)
        compiler.compile_module("a", replace(target, compiler_flags=()))
    assert len(runs) == 5
