"""The plan: what is asked for is heeded, and the rest is chosen soundly."""

from dataclasses import replace

import pytest
import torch

import wave_dsl as wave
from wave_dsl import GLOBAL, SHARED, Memory
from wave_dsl.ir.launch import Spread
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.memory import Stage
from wave_dsl.ops.mma import Mma
from wave_dsl.targets import names
from wave_dsl.targets.cpu import cpu_target

M, N, K, BLOCK = wave.symbols("M N K BLOCK")
A, B = torch.empty(2, 512, 512)


@pytest.fixture(autouse=True)
def fixed_caches(monkeypatch):
    """Tiles follow the caches, and even a named CPU is given those of the machine that compiles."""
    caches = {"l1_bytes": 32 << 10, "l2_bytes": 512 << 10}
    monkeypatch.setattr(names, "cpu_target", lambda model: replace(cpu_target(model), **caches))


@wave.kernel(target="cpu:x86-64-v3")
def double(x: Memory[M, N], out: Memory[M, N]):
    wave.write(2 * wave.read(x), out)


def test_constraints_and_subs_set_the_tiles(example, stages):
    tiles = [wave.WorkgroupConstraint(M, BLOCK), wave.WaveConstraint(M, BLOCK / 2)]
    gemm = example("gemm").gemm.with_options(constraints=[*tiles, wave.TilingConstraint(K, K / 4)])
    plan = stages(gemm.with_options(subs={BLOCK: 48}), A, B)["schedule"]
    assert Spread("M", 24, 0, 48) in [spread._replace(granule=0) for spread in plan.grid]
    assert plan.steps["K"] == 128


def test_only_dimensions_that_are_not_reduced_are_spread(example, stages):
    gemm = example("gemm").gemm
    assert stages(gemm, A, B)["schedule"].waves.keys() == {"M", "N"}
    whole_rows = gemm.with_options(constraints=[wave.WorkgroupConstraint(N, N)])
    assert stages(whole_rows, A, B)["schedule"].waves.keys() == {"M"}


def test_vectors_lie_along_what_is_contiguous(stages):
    assert stages(double, A, B)["schedule"].vector_dims[0] == "N"
    assert stages(double, A.T, B.T)["schedule"].vector_dims[0] == "M"


def test_vector_shapes_override_the_direction_and_the_width(stages):
    kernel = double.with_options(constraints=[wave.HardwareConstraint(vector_shapes={M: 4, N: 1})])
    plan = stages(kernel, A, B)["schedule"]
    assert (plan.vector_dims, plan.width) == (("M",), 4)


@pytest.mark.parametrize(
    "cpu,dtype,width",
    [
        ("x86-64-v3", wave.f32, 8),
        ("x86-64-v4", wave.f64, 8),
        ("x86-64-v4", wave.f16, 16),
        ("neoverse-n1", wave.f32, 4),
    ],
    ids=str,
)
def test_a_vector_fills_a_register_in_the_type_that_is_computed(cpu, dtype, width, stages):
    kernel = double.with_options(target=f"cpu:{cpu}")
    assert stages(kernel, A.to(dtype), B.to(dtype))["schedule"].width == width


@pytest.mark.parametrize("left,right,staged", [(SHARED, GLOBAL, "a"), (GLOBAL, SHARED, "b")], ids=str)
def test_the_address_space_decides_which_operand_is_staged(left, right, staged, stages, find):
    @wave.kernel
    def product(a: Memory[M, K, left], b: Memory[K, N, right]):
        return wave.mma(wave.read(a), wave.read(b), dim=K)

    assert [op.operands[0].buffer.name for op in find(stages(product, A, B)["pack"], Stage)] == [staged]


def test_a_product_shares_a_nest_with_a_dimension_that_it_lacks(stages):
    (heads,) = wave.symbols("heads")

    @wave.kernel(target="cpu:x86-64-v3")
    def biased(a: Memory[M, K], b: Memory[K, N], bias: Memory[heads]):
        return wave.mma(wave.read(a), wave.read(b), dim=K) + wave.read(bias)

    assert "heads" in stages(biased, A[:4, :8], B[:8, :100], torch.empty(1))["schedule"].resident


def test_a_recurrence_takes_few_rows_at_once_where_they_are_strided_or_may_finish(stages):
    @wave.kernel(target="cpu:x86-64-v3")
    def running(x: wave.Memory[M, N], most: wave.constexpr):
        until = (lambda total: total > most) if most else None
        return wave.loop(N, [wave.Register[M, wave.f32](0)], until=until)(
            lambda a: wave.exp(a) + wave.read(x)
        )

    rows, columns = torch.empty(4096, 99), torch.empty(99, 4096).T
    tiles = [
        stages(running, *call)["schedule"].waves["M"] for call in ((rows, 0), (columns, 9), (columns, 0))
    ]
    assert tiles == [8, 32, 1024]


def test_a_loop_over_positions_is_costed_once_for_each_of_them(stages):
    @wave.kernel(target="cpu:x86-64-v3")
    def decaying(x: wave.Memory[M, N], rates: wave.Memory[M, K]):
        out = wave.zeros((N, M), wave.f32)

        @wave.loop(N, [wave.Register[M, K, wave.f32](0)])
        def _(state):
            state = wave.exp(wave.read(x) * wave.read(rates)) * state + 1
            wave.write(wave.sum(state, dim=K), out)
            return state

        return out

    assert stages(decaying, torch.empty(999, 512), torch.empty(999, 16))["schedule"].vector_dims[0] == "M"


@pytest.mark.parametrize("width,outermost", [(64, 4), (1024, 16)])
def test_panels_that_outgrow_the_cache_are_read_once_for_all_rows(width, outermost, stages, find):
    """32 rows go by fours, since sixes would leave a sliver. A panel is 16 wide."""

    @wave.kernel(target="cpu:x86-64-v3", constraints=[wave.WaveConstraint(N, width)])
    def product(a: Memory[M, K], b: Memory[K, N]):
        return wave.mma(wave.read(a), wave.read(b), dim=K)

    tiled = stages(product, A[:32, :256], torch.empty(256, 2048))["tile"]
    steps = [loop.step for loop in find(tiled, Reduction) if find(loop, Mma)]
    assert [step for step in steps if step in (4, 6, 16)][:2] == [outermost, 20 - outermost]


def test_rows_that_a_loop_only_bounds_take_long_steps(stages):
    @wave.kernel(target="cpu:x86-64-v3")
    def first_rows(a: Memory[M, K], b: Memory[K, N], out: Memory[M, N], count: int):
        wave.reduction(M, stop=count)(lambda: wave.write(wave.mma(wave.read(a), wave.read(b), dim=K), out))

    tall, out = torch.empty(2, 4096, 512)
    assert stages(first_rows, tall, B, out, 9)["schedule"].steps["M"] > 256
