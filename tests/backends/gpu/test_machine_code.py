"""The machine code for each GPU. Nothing here runs it."""

import re
import shutil
import subprocess

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

M, N, K = wave.symbols("M N K")
AMD = ["rocm:gfx90a", "rocm:gfx942", "rocm:gfx950", "rocm:gfx1100", "rocm:gfx1102", "rocm:gfx1201"]
MATRIX_INSTRUCTION = r"v_mfma|v_wmma|mma\.sync"


def blank(*shape, dtype=wave.f16):
    return torch.empty(shape, dtype=dtype, device="meta")


def loops(asm):
    """The text from each label to a branch back to it."""
    labels = re.finditer(r"(?m)^(\S*BB\d+_\d+):", asm)
    found = (
        re.match(rf"(?s).*(?:branch\w*|bra\S*)\s+{re.escape(at[1])}\b", asm[at.end() :]) for at in labels
    )
    return [match[0] for match in found if match]


@pytest.fixture(params=["gemm", "attention", "causal attention"])
def assembly(request, example):
    if request.param == "gemm":
        kernel, arguments = example("gemm").gemm, (blank(4096, 4096), blank(4096, 4096))
    else:
        kernel = example("attention").attention
        arguments = (*[blank(2, 8, 4096, 64)] * 3, request.param != "attention")
    return lambda target: kernel.with_options(target=target).compile(*arguments).asm


@pytest.mark.parametrize("target", AMD)
def test_amd_main_loops_use_matrix_instructions_and_do_not_spill(assembly, target):
    asm = assembly(target)
    assert any(re.search(MATRIX_INSTRUCTION, loop) for loop in loops(asm))
    spills = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", asm)
    assert spills == ["0"] * 3


def test_gfx942_spends_few_instructions_on_each_matrix_instruction(assembly):
    """The bounds are near what Triton reaches. One 32 x 32 x 8 instruction is two units of 16 x 16 x 16."""
    asm = assembly("rocm:gfx942")
    found = (re.findall(r"(?m)^\s+([a-z]\w+)", loop) for loop in loops(asm) if "v_mfma" in loop)
    per_unit = min(len(loop) / (2 * loop.count("v_mfma_f32_32x32x8_f16")) for loop in found)
    assert per_unit <= (4.1 if "v_exp" in asm else 2)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
def test_nvidia_main_loops_use_matrix_instructions_and_do_not_spill(assembly, architecture, tmp_path):
    ptx = assembly(f"cuda:{architecture}")
    assert any(re.search(MATRIX_INSTRUCTION, loop) for loop in loops(ptx))
    assert ".local" not in ptx
    if not shutil.which("ptxas"):
        pytest.skip("PTX has no spills of its own; only ptxas, which allocates the registers, can tell")
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = ["ptxas", "--verbose", "--gpu-name", architecture, "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report


@wave.kernel
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


@pytest.mark.parametrize("target", ["rocm:gfx942", "rocm:gfx1100", "cuda:sm_80"])
@pytest.mark.parametrize("dtype", [wave.bf16, wave.i8, wave.f32], ids=str)
def test_narrow_products_use_matrix_instructions_and_f32_does_not(dtype, target):
    operand = blank(256, 256, dtype=dtype)
    asm = product.with_options(target=target).compile(operand, operand).asm
    assert bool(re.search(MATRIX_INSTRUCTION, asm)) == (dtype != wave.f32)
    assert not re.search(r"satfinite|v_wmma.*clamp", asm)  # integers wrap


@pytest.mark.parametrize(
    ("target", "load", "wide", "shuffle"),
    [
        ("rocm:gfx942", r"(?:global|buffer)_load_\w+", "dwordx4", r"ds_swizzle|ds_bpermute|_dpp"),
        ("cuda:sm_80", r"ld\.global\S+", "v4", r"shfl\.sync"),
    ],
)
def test_a_row_is_read_in_wide_vectors_and_reduced_by_shuffles(example, target, load, wide, shuffle):
    x = blank(512, 4096, dtype=wave.f32)
    asm = example("softmax").whole_row_softmax.with_options(target=target).compile(x, x).asm
    loads = re.findall(load, asm)
    assert loads and all(wide in instruction for instruction in loads)
    assert re.search(shuffle, asm)


def test_a_chip_that_iree_does_not_know_gets_older_ptx():
    assert ".target sm_80" in product.with_options(target="cuda:sm_90").compile(blank(8, 8), blank(8, 8)).asm
