"""What constraints mean on a GPU, and what is refused there."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.backends.gpu.ops import Barrier, Exchange
from wave_dsl.ir.layout import Owner
from wave_dsl.targets import detection
from wave_dsl.targets.names import find_target

M, N, K = wave.symbols("M N K")
SQUARE = torch.empty(1024, 1024, dtype=wave.f16)


@wave.kernel(target="rocm:gfx942")
def product(a: Memory[M, K], b: Memory[N, K]):
    return wave.mma(wave.read(a), wave.read(b), dim=K)


@wave.kernel(target="cuda:sm_80")
def row_sums(x: Memory[M, N]):
    return wave.sum(wave.read(x), dim=N)


def tiled(kernel, **tiles):
    kinds = {"group": wave.WorkgroupConstraint, "wave": wave.WaveConstraint, "step": wave.TilingConstraint}
    pairs = ((name.split("_"), tile) for name, tile in tiles.items())
    return kernel.with_options(
        constraints=[kinds[kind](*wave.symbols(dim), tile) for (kind, dim), tile in pairs]
    )


def test_constraints_set_the_tiles_and_the_waves(stages):
    plan = stages(tiled(product, group_M=96, wave_M=32, group_N=64, wave_N=32, step_K=16), SQUARE, SQUARE)[
        "schedule"
    ]
    assert (plan.waves, plan.steps["K"], plan.threads) == ({"M": 96, "N": 64}, 16, 6 * 64)
    assert [plan.fixed.among(dim, Owner.WAVE) for dim in "MN"] == [3, 2]


def test_a_step_on_another_dimension_leaves_a_crowded_product_its_registers(stages):
    G, D = wave.symbols("G D")

    @wave.kernel(target="cuda:sm_80")
    def grouped(a: Memory[G, M, K], b: Memory[G, K, D]):
        @wave.reduction(G, [wave.Register[M, D, wave.f32](0)] * 3, step=1)
        def totals(*accs):
            left, right = wave.read(a), wave.read(b)
            return [wave.mma(left + i, right, acc) for i, acc in enumerate(accs)]

        return [wave.sum(total, dim=D) for total in totals]

    a, b = torch.empty(2, 4096, 64).half(), torch.empty(2, 64, 128).half()
    assert stages(grouped, a, b)["schedule"].threads == 128


@pytest.mark.parametrize(("chip", "is_accepted"), [("sm_80", False), ("sm_90", True)])
def test_a_workgroup_may_have_all_of_its_chips_shared_memory(chip, is_accepted):
    large = tiled(product, group_M=256, group_N=128, step_K=256).with_options(target=f"cuda:{chip}")
    with nullcontext() if is_accepted else pytest.raises(wave.WaveError, match="shared memory"):
        assert "mma.sync" in large.compile(SQUARE, SQUARE.clone()).asm


def test_too_much_shared_memory_is_refused_with_the_numbers():
    with pytest.raises(wave.WaveError, match=r"needs 131072 bytes of shared memory.* has 65536"):
        tiled(product, group_M=128, group_N=128, step_K=256).compile(SQUARE, SQUARE)


def test_too_many_threads_are_refused_with_the_numbers():
    with pytest.raises(wave.WaveError, match=r"32 waves of 64 lanes, or 2048 threads.* at most 1024"):
        tiled(product, group_M=128, wave_M=16, group_N=64, wave_N=16).compile(SQUARE, SQUARE)


def test_a_global_operand_stays_out_of_shared_memory():
    @wave.kernel(target="rocm:gfx942")
    def half_staged(a: Memory[M, K, wave.GLOBAL], b: Memory[N, K]):
        return wave.mma(wave.read(a), wave.read(b), dim=K)

    shared = half_staged.compile(SQUARE, SQUARE.clone())._jit.launches[-1].interface.shared
    assert [buffer.dims for buffer in shared] == [("N", "K")]


@pytest.mark.parametrize(("length", "barriers"), [(128, 0), (1 << 16, 1)], ids=["one wave", "several waves"])
def test_a_row_meets_by_shuffles_and_only_across_waves_in_shared_memory(length, barriers, stages, find):
    program = stages(row_sums, torch.empty(2048, length))["sink"]
    assert [op.distance for op in find(program, Exchange)] == [1, 2, 4, 8, 16]
    assert len(find(program, Barrier)) == barriers


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rocm:gfx803", "Choose one of gfx90a"),
        ("sim:gfx1", "Choose one of gfx90a"),
        ("cuda:sm_70", "Choose sm_75"),
        ("metal", "unknown target"),
        ("cuda", "name it"),
        ("rocm", "rocm build of PyTorch"),
        ("rocm:gfx942", "sim:gfx942"),
    ],
)
def test_a_target_that_cannot_run_these_tensors_says_what_to_choose(name, message):
    with pytest.raises(wave.WaveError, match=message):
        row_sums.with_options(target=name)(torch.ones(3, 5))


def test_the_tensors_gpu_chooses_the_target(monkeypatch):
    monkeypatch.setattr(detection, "gpu_of", lambda device: detection.Gpu("rocm", "gfx1201", 0))
    gpu = torch.device("cuda", 0)
    assert [detection.target_for(name, gpu).name for name in (None, "rocm")] == ["rocm:gfx1201"] * 2
    with pytest.raises(wave.WaveError, match="no such GPU"):
        detection.target_for("cuda", gpu)


def test_a_dtype_that_the_device_lacks_is_named(monkeypatch):
    modest = dataclasses.replace(find_target("cuda:sm_80"), lacks=frozenset([wave.f64]))
    monkeypatch.setattr(detection, "find_target", lambda name: modest)
    with pytest.raises(wave.WaveError, match="has no f64"):
        row_sums.with_options().compile(torch.ones(3, 5, dtype=wave.f64))


def test_more_tensors_than_a_launch_binds_are_refused_with_the_numbers():
    @wave.kernel(target="sim:gfx942")
    def many(x: Memory[N]):
        return [wave.read(x) for _ in range(512)]

    with pytest.raises(wave.WaveError, match=r"needs 513 buffers.* takes 512"):
        many(torch.ones(3))


def test_a_dynamic_version_takes_rows_of_any_alignment():
    compiled = row_sums.with_options(target="sim:sm_80", dynamic=[M, N]).compile(torch.ones(32, 64))
    assert compiled(torch.ones(20, 66)[:, 1:]).tolist() == [65] * 20


def test_a_version_for_any_size_is_scheduled_for_the_scale_of_each_call(stages):
    def matmul(a: Memory[M, K], b: Memory[N, K]):
        return wave.mma(wave.read(a), wave.read(b), dim=K)

    def tile(kernel, rows):
        return stages(kernel, torch.empty(rows, 256).half(), torch.empty(4096, 256).half())["schedule"].waves

    kernel = wave.kernel(matmul, target="cuda:sm_80")
    tile(kernel, 100)
    assert tile(kernel, 20)["M"] == 32 < tile(kernel, 4000)["M"]
    promised = kernel.with_options(dynamic=[M])
    assert tile(promised, 20) == tile(promised, 4000)


@pytest.mark.parametrize(("bins", "launches"), [(256, 3), (1 << 16, 1)])
def test_crowded_atomics_go_to_copies_of_their_memory(bins, launches):
    @wave.kernel(target="cuda:sm_80")
    def histogram(ids: Memory[N], counts: Memory[K]):
        wave.atomic_add(1, counts, at={K: wave.read(ids)})

    compiled = histogram.compile(torch.empty(1 << 22, dtype=torch.int32), torch.empty(bins))
    assert len(compiled._jit.launches) == launches
