"""Chips that share their generation with another, and Turing, which lacks much that later ones have."""

import re
import struct

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, bf16, f16, i8
from wave_dsl.backends.gpu.launch.device_code import device_code
from wave_dsl.targets.names import find_target
from wave_dsl.toolchain.compiler import compile_module

M, N, K, P = wave.symbols("M N K P")

# LLVM's EF_AMDGPU_MACH, by which HIP tells whether a code object is for its GPU.
AMD_MACHINES = {
    "gfx1101": 0x46,
    "gfx1102": 0x47,
    "gfx1103": 0x44,
    "gfx1150": 0x43,
    "gfx1151": 0x4A,
    "gfx1200": 0x48,
}


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


def whole_numbers(*shape, dtype):
    """Their sums are exact in any order."""
    return torch.randint(-8, 8, shape).to(dtype)


def saved_and_loaded(name, path):
    """The machine code of a product, after a trip through a file."""
    a = torch.ones(64, 128, dtype=f16)
    product.with_options(target=name).compile(a, a).save(path)
    return device_code(compile_module(wave.load(path).mlir, find_target(name)))


@pytest.mark.parametrize(("architecture", "machine"), AMD_MACHINES.items())
def test_an_amd_chip_gets_its_own_code_object(architecture, machine, tmp_path):
    image = saved_and_loaded(f"rocm:{architecture}", tmp_path / "kernel").image
    (flags,) = struct.unpack_from("<I", image, 48)  # the ELF header's e_flags
    assert flags & 0xFF == machine


def test_turing_gets_its_own_ptx(tmp_path):
    code = saved_and_loaded("cuda:sm_75", tmp_path / "kernel")
    assert b".target sm_75" in code.image and 0 < code.shared_bytes <= 64 << 10


@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [
        ("sm_75", f16, "m16n8k8"),
        ("sm_75", i8, "m8n8k16"),
        ("sm_75", bf16, None),
        ("gfx1102", f16, "v_wmma_f32_16x16x16_f16"),
    ],
    ids=str,
)
def test_a_chip_that_iree_does_not_know_multiplies(architecture, dtype, instruction):
    a, b = whole_numbers(45, 200, dtype=dtype), whole_numbers(70, 200, dtype=dtype)
    compiled = product.with_options(target=f"sim:{architecture}").compile(a, b)
    assert torch.equal(compiled(a, b).double(), a.double() @ b.double().T)
    assert set(re.findall(r"m\d+n8k\d+|v_wmma\w+", compiled.asm)) == {instruction} - {None}


def test_turing_chains_products_whose_instructions_lay_out_their_results_differently():
    @wave.kernel(target="sim:sm_75")
    def chained(a: Memory[M, K], b: Memory[P, K], c: Memory[P, N]):
        hidden = wave.mma(wave.read(a), wave.read(b), dim=K)
        return wave.mma(wave.cast(hidden, f16), wave.read(c), dim=P)

    (a, b), c = whole_numbers(2, 48, 32, dtype=i8), whole_numbers(48, 40, dtype=f16)
    assert torch.equal(chained(a, b, c).double(), a.double() @ b.double().T @ c.double())


def test_turing_refuses_tiles_beyond_its_shared_memory():
    tiles = [
        wave.WorkgroupConstraint(M, 128),
        wave.WorkgroupConstraint(N, 128),
        wave.TilingConstraint(K, 256),
    ]
    a = torch.empty(1024, 1024, dtype=f16, device="meta")
    with pytest.raises(wave.WaveError, match="cuda:sm_75 has 65536"):
        product.with_options(target="cuda:sm_75", constraints=tiles).compile(a, a)
