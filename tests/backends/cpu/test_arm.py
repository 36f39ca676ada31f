"""The code for an Arm host. Nothing here runs it; `make test-arm` does."""

import re

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.targets import names
from wave_dsl.targets.cpu import cpu_target
from wave_dsl.toolchain.compiler import dumps

M, N, K = wave.symbols("M N K")


@pytest.mark.parametrize("has_dot", [True, False])
def test_a_core_needs_no_known_name(has_dot, monkeypatch):
    @wave.kernel
    def product(a: Memory[M, K], b: Memory[K, N]):
        return wave.mma(wave.read(a), wave.read(b), dim=K)

    capabilities = {"architecture": "arm64", "cpu_name": "Unknown", "neon": True, "dot": has_dot}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(names, "cpu_target", cpu_target.__wrapped__)
    a = torch.empty(32, 32, dtype=torch.int8)
    assert ("sdot" in product.compile(a, a).asm) == has_dot


def test_indirect_jumps_suit_branch_target_protection():
    @wave.kernel(target="cpu:neoverse-n1")
    def copy(x: Memory[N]):
        return wave.read(x)

    mlir, flags = copy.compile(torch.empty(8)).mlir, ["--iree-hal-dump-executable-intermediates-to={folder}"]
    (whole_module,) = dumps(mlir, cpu_target("neoverse-n1"), flags, ["*.s"])
    assert re.findall(r"\bbr\s+(\w+)", whole_module) == ["x16", "x16"]


def test_a_fused_sum_keeps_its_accumulators_order_of_dimensions():
    """Only a schedule with narrow vectors makes the term's order differ from it."""

    @wave.kernel(target="cpu:neoverse-n1")
    def nearest(x: Memory[M, K], codes: Memory[N, K]):
        return wave.argmax(-wave.sum((wave.read(x) - wave.read(codes)) ** 2, dim=K), dim=N)

    assert "fmla" in nearest.compile(torch.empty(21, 5), torch.empty(70, 5)).asm
