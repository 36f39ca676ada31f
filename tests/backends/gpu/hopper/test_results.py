"""Products by warpgroups give the right numbers. Whole numbers make most of them exact."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, Register, bf16, f8e4m3, f8e5m2, f16, f32, i8, i32, index, kernels, mma, read
from wave_dsl.backends.gpu.cuda.hopper.ops import TensorLoad, TensorStore, WarpgroupMma
from wave_dsl.backends.gpu.ops import AsyncStore, MatrixMma
from wave_dsl.backends.gpu.passes import realign, reordering
from wave_dsl.kernels.convolution import convolve

B, M, N, K, S, E = wave.symbols("B M N K S E")
TILE = [wave.WorkgroupConstraint(M, 128), wave.WorkgroupConstraint(N, 64)]

pytestmark = pytest.mark.usefixtures("target")


def whole(*shape, dtype=f16):
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.fixture
def run(stages):
    """Gives a kernel's result, and the kinds of op that it takes."""

    def run(kernel, *arguments, **options):
        kernel = kernel.with_options(**options)
        found = stages(kernel, *arguments)
        programs = (found[name] for name in ("tile", "pipelining") if name in found)
        kinds = {type(op) for program in programs for op in program.body.walk()}
        assert MatrixMma not in map(type, found["pipelining"].body.walk())
        return kernel(*arguments), kinds

    return run


@wave.kernel
def gemm(a: Memory[M, K], b: Memory[K, N], dtype: wave.constexpr = f16, fast: wave.constexpr = False):
    return mma(read(a), read(b), dim=K, fast_accumulation=fast).to(dtype)


def test_a_persistent_gemm_of_any_size(run):
    kernel = gemm.with_options(constraints=TILE, dynamic=[M, N, K])
    for m, n, k in [(300, 136, 456), (129, 72, 24)]:
        a, b = whole(m, k), whole(k, n)
        got, kinds = run(kernel, a, b)
        assert {WarpgroupMma, TensorLoad, TensorStore} <= kinds
        assert torch.equal(got, (a.float() @ b.float()).half())


def test_transposed_factors_in_narrow_panels(run):
    a, b = whole(96, 64, dtype=bf16).T, whole(40, 96, dtype=bf16).T
    got, kinds = run(gemm, a, b, f32, constraints=[wave.TilingConstraint(K, 16)])
    assert TensorLoad in kinds and torch.equal(got, a.float() @ b.float())


def test_cp_async_feeds_a_launch_that_cannot_take_tensor_maps(run, change_chip):
    change_chip(has_tensor_maps=False)
    a, b = whole(64, 320, dtype=i8), whole(48, 320, dtype=i8).T
    got, kinds = run(gemm, a, b, i32)
    assert {WarpgroupMma, AsyncStore} <= kinds and TensorLoad not in kinds
    assert torch.equal(got, a.int() @ b.int())


def test_the_threads_fetch_a_tensor_that_begins_off_a_boundary(run):
    a, b = whole(64 * 192 + 1)[1:].view(64, 192), whole(192, 64)
    got, _ = run(gemm, a, b)
    assert len(gemm.compile(a, b)._jit.launches[0].interface.tensor_maps) == 2
    assert torch.equal(got, (a.float() @ b.float()).half())


@pytest.mark.parametrize("dtype", [i8, f8e4m3, torch.bool], ids=str)
def test_a_factor_that_is_widened_from_bytes(dtype, run):
    """Sixteen of them are loaded at once, and fill two of a panel's vectors."""

    @wave.kernel
    def widened(a: Memory[M, K], b: Memory[K, N]):
        return mma(read(a), read(b).to(f16), dim=K)

    a, b = whole(128, 256), whole(256, 64, dtype=dtype)
    got, kinds = run(widened, a, b)
    assert WarpgroupMma in kinds and torch.equal(got, a.float() @ b.float())


def test_three_warpgroups_take_a_wide_product_in_two_instructions(run, stages, find):
    tiles = [wave.WorkgroupConstraint(M, 192), wave.WaveConstraint(M, 16), wave.WorkgroupConstraint(N, 256)]
    a, b = whole(192, 128), whole(128, 256)
    got, _ = run(gemm, a, b, f32, constraints=tiles)
    assert torch.equal(got, a.float() @ b.float())
    products = find(stages(gemm.with_options(constraints=tiles), a, b, f32)["fences"], WarpgroupMma)
    assert {op.columns for op in products} == {128}


def test_an_fp8_sum_keeps_its_digits_unless_it_is_asked_not_to(run):
    a, b = torch.full((64, 4096), 1.875).to(f8e4m3), torch.full((8, 4096), 1.75).to(f8e5m2).T
    careful, fast = (run(gemm, a, b, f32, x)[0][0, 0] / (4096 * 1.875 * 1.75) for x in (False, True))
    assert abs(careful - 1) < 2e-3 < abs(fast - 1)


def test_what_lies_outside_a_loops_bounds_does_not_count(run):
    """TMA fetches whole boxes, which here hold NaN."""

    @wave.kernel
    def between(a: Memory[B, M, K], b: Memory[K, N], ends: Memory[B]):
        @wave.reduction(K, [Register[B, M, N, f32](1)], start=72, stop=read(ends))
        def total(acc):
            return mma(read(a), read(b), acc)

        return total

    a, b, ends = whole(4, 64, 400), whole(400, 32), torch.tensor([0, 100, 128, 333])
    is_live = (torch.arange(400) >= 72) & (torch.arange(400) < ends[:, None, None])
    want = 1 + (a * is_live).float() @ b.float()
    b[:72], b[333:] = math.nan, math.nan
    got, kinds = run(between, a.masked_fill(~is_live, math.nan), b, ends)
    assert TensorLoad in kinds and torch.equal(got, want)


def test_a_shifted_read_of_a_chosen_matrix_has_zeros_out_of_range(run):
    @wave.kernel
    def shifted(a: Memory[M, K], b: Memory[E, S, N], chosen: Memory[B], shifts: Memory[B]):
        return mma(read(a), read(b, at={E: read(chosen), S: index(K) + read(shifts)}), dim=K)

    a, b = whole(1, 72).expand(64, 72), whole(3, 90, 32)
    chosen, shifts = torch.tensor([2, 0, 3, 1, 1]), torch.tensor([-5, 30, 0, 2**32, 0])
    padded = F.pad(b, (0, 0, 100, 100, 0, 1))
    tiles = torch.stack([padded[e, 100 + min(shift, 90) :][:72] for e, shift in zip(chosen, shifts)])
    got, _ = run(shifted, a, b, chosen, shifts)
    (tensor_map,) = (
        x
        for x in shifted.compile(a, b, chosen, shifts)._jit.launches[0].interface.tensor_maps
        if x.buffer.name == "b"
    )
    assert [axis.dim for axis in tensor_map.axes] == ["N", "S", "E"]
    assert torch.equal(got.transpose(0, 1), a.float() @ tiles.float())


def test_a_factor_from_an_earlier_product_lasts_through_a_loop(run):
    """It stays in registers, as does the loop's own. On a card, `ptxas` gave both the same ones."""

    @wave.kernel
    def chained(x: Memory[M, S], w: Memory[S, K], keys: Memory[N, K], values: Memory[N, E]):
        queries = mma(read(x), read(w), dim=S).to(f16)

        @wave.reduction(N, [Register[M, E, f32](0)], step=64)
        def total(acc):
            return mma(wave.clamp(mma(queries, read(keys), dim=K), -3, 3).to(f16), read(values), acc)

        return total

    x, w, keys, values = whole(128, 16), whole(16, 64), whole(256, 64), whole(256, 64)
    got, kinds = run(chained, x, w, keys, values)
    assert WarpgroupMma in kinds
    assert torch.equal(got, (x.float() @ w.float() @ keys.float().T).clamp(-3, 3) @ values.float())


@pytest.mark.parametrize("rows", [192, 256])
def test_attention_with_its_queries_in_registers(rows, run, example):
    q, k, v = torch.randn(3, 1, 1, 256, 64).half()
    tiles = [wave.WorkgroupConstraint(M, rows), wave.TilingConstraint(N, 64)]
    got, _ = run(example("attention").attention, q, k, v, False, constraints=tiles)
    assert_close(
        got.float(), F.scaled_dot_product_attention(*(x.float() for x in (q, k, v))), rtol=2e-3, atol=2e-3
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_on_three_warpgroups(is_causal, run, example):
    kernel, (q, k, v) = example("attention").attention, torch.randn(3, 1, 1, 380, 64).half()
    got, _ = run(kernel, q, k, v, is_causal)
    assert kernel.compile(q, k, v, is_causal)._jit.launches[0].plan.threads == 384
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=is_causal)
    assert_close(got.float(), want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("batch", "side", "stride"), [(40, 3, 2), (1, 36, 1)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_tma_brings_a_convolution_one_tap_at_a_time(batch, side, stride, layout, monkeypatch):
    monkeypatch.setattr(realign, "WORTH_A_TRANSPOSE", 0)
    x, weight = (x.contiguous(memory_format=layout) for x in (whole(batch, 72, 3, side), whole(40, 72, 3, 3)))
    arguments = x[:, None], weight[None], (1, *weight.shape), ((stride,) * 2, (1, 1), (2, 2)), True
    kernel = convolve.with_options()
    *copies, product = kernel.compile(*arguments)._jit.launches
    assert len(copies) == 2 * (layout == torch.contiguous_format)
    assert len([x for x in product.interface.tensor_maps if x.buffer not in product.interface.written]) == 2
    want = F.conv2d(x.float(), weight.float(), stride=stride, padding=1)
    assert torch.equal(kernel(*arguments)[:, :, :, 0].permute(0, 3, 1, 2), want.half())


def test_causal_attention_whose_keys_are_shared_by_expanding(run, example):
    q, (k, v) = (
        torch.randn(1, 2, 264, 64).half(),
        torch.randn(2, 1, 1, 300, 64).half().expand(-1, -1, 2, -1, -1),
    )
    options = {"constraints": [TILE[0], wave.TilingConstraint(N, 64)], "dynamic": [M, N]}
    got, kinds = run(example("attention").attention, q, k, v, True, **options)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    assert TensorLoad in kinds
    assert_close(got.float(), want, rtol=2e-3, atol=2e-3)


def test_a_bound_that_takes_all_waves_to_compute_is_not_left_to_a_producer(run):
    @wave.kernel
    def prefix(a: Memory[M, K], b: Memory[K, N], kept: Memory[S]):
        @wave.reduction(S, [Register[f32](0)], step=256)
        def count(so_far):
            return wave.sum(read(kept), so_far, dim=S)

        @wave.reduction(K, [Register[M, N, f32](0)], stop=count.to(i32))
        def total(acc):
            return mma(read(a), read(b), acc)

        return total

    a, b = whole(64, 512), whole(512, 32)
    got, kinds = run(prefix, a, b, (torch.arange(512) < 320).float())
    assert TensorLoad not in kinds and torch.equal(got, a[:, :320].float() @ b[:320].float())


def test_a_factor_is_not_refilled_while_another_warpgroup_reads_it(run):
    """The threads convert `a`, and each writes rows that both warpgroups read."""

    @wave.kernel
    def by_rows(a: Memory[M, K], b: Memory[K, N], out: Memory[M, N]):
        @wave.reduction(M, step=128)
        def _():
            rows = read(a).to(f16)

            @wave.reduction(N, step=128)
            def _():
                wave.write(mma(rows, read(b).to(f16), dim=K), out)

    a, b, out = whole(256, 256, dtype=f32).T, whole(256, 256, dtype=f32), torch.zeros(256, 256)
    run(by_rows, a, b, out)
    assert torch.equal(out, a @ b)


def test_a_factor_that_overflows_into_the_workspace_has_no_stale_padding():
    """Shared memory is full by the time that this backward stages the factors of its last product."""
    tensors = [torch.randn(2, 70, *shape).bfloat16().transpose(1, 2) for shape in [(4, 8), (2, 8), (2, 12)]]
    push = torch.randn(2, 4, 70, 12).bfloat16()

    def gradients(attention, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(attention(*leaves, enable_gqa=True), leaves, push.to(dtype))

    got = gradients(kernels.scaled_dot_product_attention, torch.bfloat16)
    want = gradients(F.scaled_dot_product_attention, torch.float64)
    assert_close(got, want, rtol=0.02, atol=0.02, check_dtype=False)


def test_a_convolution_with_channels_first_is_reordered_afterwards(monkeypatch):
    monkeypatch.setattr(reordering, "WORTH_A_TRANSPOSE", 0)
    monkeypatch.setattr(reordering, "_WORTH_A_LAUNCH", 0)
    x, weight, bias = whole(40, 16, 3, 5), whole(24, 16, 3, 3), whole(24)
    arguments = x[:, None], weight[None], (1, *weight.shape), ((1, 1), (1, 1), (2, 2)), False, bias[None]
    kernel = convolve.with_options()
    product, _ = kernel.compile(*arguments)._jit.launches
    assert [x.dims[-1] for x in product.interface.written] == ["F"]
    want = F.conv2d(x.float(), weight.float(), bias.float(), padding=1)
    assert torch.equal(kernel(*arguments)[:, 0], want.half())


def test_a_depthwise_convolution_is_not_reordered():
    x, weight = (torch.empty(shape).half() for shape in [(64, 96, 1, 56, 56), (96, 1, 1, 7, 7)])
    compiled = convolve.with_options().compile(x, weight, (*weight.shape,), ((1, 1), (1, 1), (6, 6)), False)
    assert len(compiled._jit.launches) == 1
