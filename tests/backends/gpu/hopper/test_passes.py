"""What Hopper's passes make of a kernel, and that their mistakes would be noticed. Nothing is compiled."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f16, f32, mma, read
from wave_dsl.backends.gpu.cuda.hopper import ops
from wave_dsl.backends.gpu.cuda.hopper.order import verify_order
from wave_dsl.backends.gpu.ops import Barrier, MatrixMma
from wave_dsl.ir.core import NO_VALUE
from wave_dsl.ir.shared_layout import Swizzle
from wave_dsl.ir.verifier import verify
from wave_dsl.ops.elementwise import is_call
from wave_dsl.ops.loop import Reduction
from wave_dsl.passes.base import Pass
from wave_dsl.targets.detection import Gpu, target_for
from wave_dsl.targets.names import find_target

M, N, K = wave.symbols("M N K")
HOPPER = "cuda:sm_90a"


def blank(*shape):
    return torch.empty(shape, dtype=f16, device="meta")


@wave.kernel(target=HOPPER)
def gemm(a: Memory[M, K], b: Memory[K, N]):
    return mma(read(a), read(b), dim=K).to(f16)


def launch_of(kernel, *arguments):
    (launch,) = kernel.compile(*arguments)._jit.launches
    return launch


@pytest.fixture
def large_gemm():
    return launch_of(gemm, blank(4096, 4096), blank(4096, 4096))


@pytest.fixture
def attention(example):
    kernel = example("attention").attention.with_options(target=HOPPER)
    return lambda is_causal: launch_of(kernel, *(blank(1, 64, 1024, 128) for _ in range(3)), is_causal)


def main_loop(launch, find):
    """The asynchronous work in the first loop that has a product, in order, and its `exp2`."""
    loop = next(
        x for x in find(launch.stages["fences"], Reduction) if ops.WarpgroupMma in map(type, x.body.ops)
    )
    names = {ops.WarpgroupMma: "start", ops.AwaitFull: "full", ops.Release: "release", Barrier: "barrier"}
    steps = (
        f"wait {op.pending}"
        if isinstance(op, ops.AwaitProduct)
        else "exp2"
        if is_call(op, "native_exp2") and "N" in op.dims
        else names.get(type(op))
        for op in loop.body.ops
    )
    return ", ".join(filter(None, steps))


def test_a_gemm_always_has_a_product_in_flight(large_gemm, find):
    assert large_gemm.plan.waves == {"M": 128, "N": 256}
    assert (large_gemm.interface.threads, large_gemm.interface.is_persistent) == (384, True)
    assert main_loop(large_gemm, find) == "full, start, wait 1, release"


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_softmax_runs_beside_the_last_tiles_product(attention, is_causal, find):
    launch = attention(is_causal)
    assert main_loop(launch, find) == "full, start, start, wait 1, release, exp2, full, wait 0, release"
    assert launch.interface.is_persistent != is_causal  # under a causal mask, workgroups differ in length
    assert len(launch.interface.tensor_maps) == 4


@wave.kernel(target=HOPPER)
def gated_sums(a: Memory[M, K], b: Memory[N, K], c: Memory[N, K], shifts: Memory[N]):
    """Like attention's backward, it has two products that need nothing of each other."""

    @wave.reduction(N, [Register[M, K, f32](0)])
    def total(acc):
        slopes = mma(read(a), read(c), dim=K)
        weights = wave.exp(mma(read(a), read(b), dim=K) - read(shifts))
        return mma((slopes * weights).to(f16), read(b), acc)

    return total


def test_independent_products_start_together_and_their_loads_a_trip_early(find):
    launch = launch_of(gated_sums, *(blank(4096, 64) for _ in range(3)), blank(4096))
    assert main_loop(launch, find).startswith("full, start, full, start, wait 1, exp2, wait 0")
    (loop,) = (x for x in find(launch.stages["fences"], Reduction) if x.step > 1)
    (load,) = (op for op in loop.body.ops if op.reads and op.reads.name == "shifts")
    assert load in loop.body.yields


def test_a_loop_never_multiplies_from_registers_that_it_does_not_fill(example, find):
    """`ptxas` would reuse them. With 192 rows for one warpgroup, the queries are in registers."""
    tiles = [wave.WorkgroupConstraint(M, 192), wave.TilingConstraint(N, 32)]
    kernel = example("attention").attention.with_options(target=HOPPER, constraints=tiles)
    program = launch_of(kernel, *(blank(1, 1, 384, 32) for _ in range(3)), False).stages["renewal"]
    (loop,) = find(program, Reduction)
    factors = [x for op in find(loop, ops.WarpgroupMultiply) for x in op.factors]
    assert ops.Renewed in map(type, factors)
    assert all(x in (*loop.body.ops, *loop.iter_args) for x in factors if not isinstance(x, ops.Descriptor))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "workgroups"),
    [(256, 4096, 14336, [128]), (64, 4096, 14336, [112]), (64, 14336, 4096, [128, 512])],
)
def test_a_product_is_cut_only_as_far_as_gives_each_processor_a_workgroup(rows, depth, columns, workgroups):
    launches = gemm.with_options().compile(blank(rows, depth), blank(depth, columns))._jit.launches
    assert [x.plan.tile_count for x in launches] == workgroups


def test_two_products_of_one_tile_share_its_load(find):
    @wave.kernel(target=HOPPER)
    def there_and_back(a: Memory[M, K], b: Memory[N, K]):
        @wave.reduction(N, [Register[M, K, f32](0)])
        def total(acc):
            return mma(mma(read(a), read(b), dim=K).to(f16), read(b), acc)

        return total

    loads = find(launch_of(there_and_back, blank(512, 64), blank(512, 64)).stages["tile"], ops.TensorLoad)
    assert [load.tensor_map.buffer.name for load in loads] == ["a", "b"]


def test_a_few_rows_take_the_older_instruction(find):
    products = find(launch_of(gemm, blank(16, 512), blank(512, 512)).stages["pipelining"], MatrixMma)
    assert {type(op) for op in products} == {MatrixMma}


def test_sm_90a_is_for_a_hopper_whose_driver_knows_it(monkeypatch):
    runs = [Gpu("cuda", chip, 0).runs(find_target(HOPPER)) for chip in ("sm_89", "sm_90", "sm_100")]
    assert runs == [False, True, False]
    drivers = [("sm_90", 12060), ("sm_90", 12070), ("sm_100", 13000)]
    names = [Gpu("cuda", chip, 0, cuda_version=version).target_name for chip, version in drivers]
    assert names == ["cuda:sm_90", HOPPER, "cuda:sm_100"]
    monkeypatch.setenv("WAVE_LAUNCHER", "iree")
    assert not target_for(HOPPER, torch.device("cpu")).has_tensor_maps


def spoiled(program, kind, change):
    class Spoil(Pass):
        def rewrite(self, op):
            return change(self, op) if isinstance(op, kind) else self.copy(op)

    return Spoil(program).run()


def dropped(rewriter, op):
    return op


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        (ops.AwaitProduct, lambda p, op: p.copy(op, pending=op.pending + 1), "leaves its product in flight"),
        (
            ops.AwaitProduct,
            lambda p, op: op if op.type == NO_VALUE else p.copy(op),
            "released while it is read",
        ),
        (ops.AwaitFull, lambda p, op: p.new[op.slot], "used out of its turn"),
        (ops.Release, dropped, "never released"),
        (ops.PublishShared, dropped, "before a fence and a barrier"),
        (Barrier, dropped, "before a fence and a barrier"),
        (ops.AwaitStores, dropped, "store is never awaited"),
    ],
)
def test_work_out_of_order_is_noticed(large_gemm, kind, change, complaint):
    with pytest.raises(AssertionError, match=complaint):
        verify_order(spoiled(large_gemm.stages["last_stores"], kind, change))


def other_swizzle(rewriter, op):
    layout = op.buffer.layout._replace(swizzle=Swizzle(8, (3,)))
    return rewriter.copy(op, buffer=op.buffer._replace(layout=layout))


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        (
            ops.AwaitProduct,
            lambda p, op: p.new[op.operands[0]] if "N" in op.dims else p.copy(op),
            "nothing has waited for",
        ),
        (ops.SharedFactor, other_swizzle, "has another swizzle"),
    ],
)
def test_a_value_in_flight_and_a_layout_are_types(attention, kind, change, complaint):
    program = attention(False).stages["tile"]
    with pytest.raises(AssertionError, match=complaint):
        verify(spoiled(program, kind, change))
