"""GEMM and attention get their innermost loops from tiling and expansion."""

import re

import pytest
import torch

import wave_dsl as wave
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.mma import Mma

M, N, K = wave.symbols("M N K")
CPUS = ["cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:neoverse-n1"]


@pytest.fixture
def models(example):
    return {
        "gemm": (example("gemm").gemm, torch.empty(2, 2048, 2048)),
        "attention": (example("attention").attention, torch.empty(3, 1, 2, 2048, 64)),
    }


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("model", ["gemm", "attention"])
def test_one_register_tile_expands_to_many_vector_accumulators(model, cpu, models, stages, find):
    kernel, arguments = models[model]
    programs = stages(kernel.with_options(target=cpu), *arguments)
    loops = zip(find(programs["tile"], Reduction), find(programs["expand"], Reduction), strict=True)
    hot = [
        (tiled, expanded) for tiled, expanded in loops if any(isinstance(op, Mma) for op in tiled.body.ops)
    ]
    counts = []
    for tiled, expanded in hot:
        (accumulator,) = tiled.iter_args
        layout = accumulator.type.layout
        assert not find(tiled, Reduction) and layout.width >= 4
        counts.append(len(list(layout.pieces())))
        assert [value.type.layout.width for value in expanded.iter_args] == [layout.width] * counts[-1]
        assert [(op.function, op.operands[2]) for op in expanded.body.yields] == [
            ("fma", value) for value in expanded.iter_args
        ]
    assert max(counts) >= 12


@pytest.mark.parametrize("model,tiled", [("gemm", K), ("attention", N)], ids=str)
def test_the_op_count_stays_flat_as_tiles_grow(model, tiled, models, stages):
    kernel, arguments = models[model]

    def op_count(tile):
        constraints = [wave.WorkgroupConstraint(M, tile), wave.WaveConstraint(M, tile)]
        constraints.append(wave.TilingConstraint(tiled, tile))
        programs = stages(kernel.with_options(constraints=constraints, target=CPUS[0]), *arguments)
        return len(list(programs["expand"].body.walk()))

    assert max(op_count(256), op_count(1024)) <= 1.25 * op_count(64)


@pytest.mark.parametrize("cpu,accumulators", list(zip(CPUS, [12, 24, 24])))
def test_the_machine_code_of_gemm_has_a_loop_of_fmas_without_spills(cpu, accumulators, models):
    kernel, arguments = models["gemm"]
    asm = kernel.with_options(target=cpu).compile(*arguments).asm
    # A basic block that branches back to its own label.
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t\S+\t(?:.*, )?\1\n", asm, re.MULTILINE)
    vector = {CPUS[0]: r"vfmadd\w+ps\t.*%ymm", CPUS[1]: r"vfmadd\w+ps\t.*%zmm", CPUS[2]: r"fmla\tv\d+\.4s"}[
        cpu
    ]
    hot = [body for _, body in loops if len(re.findall(vector, body)) >= accumulators]
    assert hot
    for body in hot:
        assert not re.search(r"%[xyz]mm\d+, [^%\n]*\(|\bst(r|p|ur)\b", body), f"the loop stores:\n{body}"
        assert not re.search(r"\(%r[sb]p\)|\[(sp|x29)\b", body), f"the loop reloads:\n{body}"
