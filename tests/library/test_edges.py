"""NaN, infinity, positions out of range, and the layout of results."""

from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from wave_dsl import WaveError, bf16, f16, f32, i32, kernels
from wave_dsl.kernels import attention
from wave_dsl.ops.loop import Reduction

assert_close = partial(torch.testing.assert_close, equal_nan=True)
assert_same = partial(assert_close, rtol=0, atol=0)

BAD_OFFSETS = [[1, 30, 40, 100], [0, 30, 40, 99], [0, 30, 40, 101], [0, 40, 30, 100], [0, -5, 2**40, 100]]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_class_out_of_range_has_a_loss_of_nan(reduction, target):
    logits, weight = torch.randn(3, 5), torch.rand(5)
    want = F.cross_entropy(logits, torch.tensor([4, -100, 0]), weight, reduction="none")
    want[2] = nan
    for label in (5, -1, 2**32):
        got = kernels.cross_entropy(logits, torch.tensor([4, -100, label]), weight, reduction=reduction)
        assert_close(got, want if reduction == "none" else want.mean())


@pytest.mark.parametrize("labels", [[1, -100], [-100, -100], [0, -100]])
def test_cross_entropy_of_masked_classes_and_ignored_rows(labels, target):
    logits, labels = torch.tensor([[-inf, 1, 2], [nan, 0, 0]]), torch.tensor(labels)
    assert_close(kernels.cross_entropy(logits, labels), F.cross_entropy(logits, labels))


def test_a_long_sum_of_half_losses_does_not_overflow_on_the_way_to_its_mean(target):
    logits, labels = torch.tensor([0.0, 100.0]).half().expand(1000, 2), torch.zeros(1000, dtype=torch.uint8)
    assert kernels.cross_entropy(logits, labels) == 100


@pytest.mark.also_on("cpu")
def test_an_index_out_of_range_looks_up_nan(target):
    table = torch.randn(4, 3)
    got = kernels.embedding(torch.tensor([3, 4, -1, 2**32]), table)
    assert_same(got, torch.cat([table[3:], torch.full((3, 3), nan)]))


def test_an_index_out_of_range_of_an_integer_table_is_an_error(target):
    table = torch.arange(12).view(4, 3)
    assert_same(kernels.embedding(torch.tensor([3, 0]), table), table[[3, 0]])
    for index in (4, -1):
        with pytest.raises(WaveError, match="`input` has an index out of range"):
            kernels.embedding(torch.tensor([3, index]), table)


@pytest.mark.also_on("cpu")
def test_bad_expert_offsets_give_nan(target):
    x, weight = torch.randn(100, 8), torch.randn(3, 8, 5)
    for offsets in BAD_OFFSETS:
        assert kernels.grouped_matmul(x, weight, torch.tensor([0, 30, 40, 100])).isfinite().all()
        assert kernels.grouped_matmul(x, weight, torch.tensor(offsets)).isnan().all()


@pytest.mark.also_on("cpu")
def test_bad_sequence_offsets_give_nan(target):
    qkv, good = torch.randn(3, 100, 2, 8), torch.tensor([0, 30, 40, 100])
    for bad in map(torch.tensor, BAD_OFFSETS):
        for offsets in (bad, good), (good, bad):
            assert kernels.varlen_attention(*qkv, good, good).isfinite().all()
            assert kernels.varlen_attention(*qkv, *offsets).isnan().all()


@pytest.mark.also_on("cpu", "sim:sm_80")
def test_one_sequences_nan_never_reaches_another(target):
    qkv, offsets = torch.randn(3, 100, 2, 16).half(), torch.tensor([0, 30, 37, 100])
    want = kernels.varlen_attention(*qkv, offsets, offsets, window_size=(20, 20))
    assert want.isfinite().all()
    want[30:37] = nan
    for poison in (nan, inf):
        qkv[:, 30:37] = poison
        assert_same(kernels.varlen_attention(*qkv, offsets, offsets, window_size=(20, 20)), want)


@pytest.mark.also_on("cpu")
def test_paged_attention_sees_only_the_slots_in_use(target):
    query, (keys, values) = torch.randn(2, 2, 8), torch.randn(2, 8, 100, 1, 8)
    table, lengths = torch.tensor([[0, 1, 2, 3, 4, 5], [6, 7, 7, 7, 7, 7]]), torch.tensor([550, 3])
    attend = partial(kernels.paged_attention, query, keys, values, table, lengths, window_size=(399, 0))
    want = attend()
    assert want.isfinite().all()
    for cache in keys, values:
        cache[0] = cache[1, :50] = cache[5, 50:] = cache[6, 3:] = cache[7] = nan
    table[0, 0], table[1, 2:] = 99, -1
    assert_same(attend(), want)


@pytest.mark.also_on("cpu")
@pytest.mark.parametrize("page,length", [(3, 8), (-1, 5), (2**32, 8), (1, 9), (1, -1), (1, 2**63 - 1)])
def test_a_page_or_length_out_of_range_gives_nan_in_its_sequence(page, length, target):
    query, (keys, values) = torch.randn(2, 2, 8), torch.randn(2, 3, 4, 1, 8)
    table, lengths = torch.tensor([[0, page], [2, 1]]), torch.tensor([length, 8])
    got = kernels.paged_attention(query, keys, values, table, lengths)
    assert got[0].isnan().all() and got[1].isfinite().all()


@pytest.mark.parametrize("hidden", [False, -inf, torch.finfo(f32).min])
def test_fully_masked_rows_are_as_in_pytorch(hidden, target):
    qkv = torch.randn(3, 1, 2, 70, 8)
    mask = torch.ones(70, 70, dtype=torch.bool if hidden is False else f32)
    mask[3] = mask[5, :66] = hidden
    assert_close(kernels.scaled_dot_product_attention(*qkv, mask), F.scaled_dot_product_attention(*qkv, mask))


def test_causal_and_windowed_attention_skip_dead_tiles(run_on, stages, find):
    def is_bounded(*window):
        options = {"softcap": None, "group": 1, "by_token": False, "has_backward": False}
        tensors = torch.empty(1, 1, 640, 8), *torch.empty(2, 1, 640, 8)
        program = stages(
            attention.flash_attention, *tensors, scale=1.0, window=window, has_usual_scale=False, **options
        )["strides"]
        return any(loop.bound_dims for loop in find(program, Reduction))

    run_on("cpu")
    assert is_bounded(None, 0) and is_bounded(5, None) and not is_bounded(None, None)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_infinities_and_in_another_dtype(name, target):
    x = torch.tensor([[-inf, 0, 1], [-inf, -inf, -inf], [inf, 0, 1], [nan, 0, 1], [3000.4, 3000, -3e38]])
    for dtype in (None, f16):
        assert_close(getattr(kernels, name)(x, 1, dtype=dtype), getattr(F, name)(x, 1, dtype=dtype))


@pytest.mark.also_on("cpu")
@pytest.mark.parametrize("largest", [True, False])
def test_topk_orders_nan_and_the_extremes_as_a_stable_sort_does(largest, target):
    floats = torch.tensor([nan, inf, 0.0, -inf, 3e38, -nan, -0.0, -3e38, inf, 1, -1])
    for x in floats, torch.tensor([0, -(2**31), 2**31 - 1, -1, 0], dtype=i32):
        assert_same(tuple(kernels.topk(x, len(x), largest=largest)), x.sort(descending=largest, stable=True))


def test_cumsum_casts_before_it_adds(target):
    x = torch.tensor([0.6, 0.6, 100.0, 100.0])
    assert_same(kernels.cumsum(x, 0, dtype=torch.int8), x.cumsum(0, dtype=torch.int8))
    assert_same(kernels.cumsum(x > 1, 0), (x > 1).cumsum(0))


def test_matmul_of_integers_wraps(target):
    a, b = torch.randint(-(2**15), 2**15, (2, 9, 9), dtype=torch.int16)
    assert_same(kernels.matmul(a, b), a @ b)


@pytest.mark.parametrize("dtype", [f32, f16, bf16])
def test_the_default_eps_of_rms_norm_is_pytorchs(dtype, target):
    x = torch.full((2, 4), 2e-4, dtype=dtype)
    assert_close(kernels.rms_norm(x, [4]), F.rms_norm(x, [4]))


def test_float32_parameters_go_with_half_input(target):
    x, weight, bias = torch.randn(5, 8).bfloat16(), torch.randn(8), torch.randn(8)
    assert_close(kernels.layer_norm(x, [8], weight, bias), F.layer_norm(x, [8], weight, bias))
    assert_close(
        kernels.rope(x, weight[:4], bias[:4]), kernels.rope(x.float(), weight[:4], bias[:4]).bfloat16()
    )


@pytest.mark.parametrize("formats", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("channels,taps", [(4, 3), (4, 1), (1, 3)])
def test_conv2d_gives_pytorchs_memory_format(formats, channels, taps, target):
    x, weight = (
        torch.randn(shape).to(memory_format=torch.channels_last if last else torch.contiguous_format)
        for shape, last in zip([(2, channels, 5, 6), (3, channels, taps, taps)], formats)
    )
    assert_close(kernels.conv2d(x[..., 1:], weight), F.conv2d(x[..., 1:], weight), check_stride=True)


def test_attention_of_transposed_heads_gives_transposed_heads(target):
    qkv = torch.randn(2, 9, 3, 4, 8).permute(2, 0, 3, 1, 4)
    got, want = kernels.scaled_dot_product_attention(*qkv), F.scaled_dot_product_attention(*qkv)
    assert_close(got, want, check_stride=True)


def test_leading_dimensions_of_any_rank_share_a_compiled_version(run_on, lowerings):
    run_on("cpu")
    kernels.softmax(torch.randn(24, 7).double(), 1)
    lowerings.clear()
    kernels.softmax(torch.randn(2, 1, 3, 4, 7).double(), -1)
    assert not lowerings


def test_an_exported_program_does_not_tie_unrelated_sizes(run_on):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = kernels.rope(x, x[0, 0, :, :2], x[0, 0, :, 2:])
            return kernels.matmul(kernels.scaled_dot_product_attention(y, x[0], x[0]), x[0].mT)

    run_on("interpret")
    sizes = {dim: torch.export.Dim(name) for dim, name in enumerate(["batch", "heads", "tokens"])}
    program = torch.export.export(Model(), (torch.randn(2, 3, 5, 4),), dynamic_shapes=(sizes,))
    x = torch.randn(3, 3, 3, 4)
    assert_close(program.module()(x), Model()(x))


def test_an_exported_norm_takes_any_width(run_on):
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernels.layer_norm(x, x.shape[1:])

    run_on("interpret")
    program = torch.export.export(Model(), (torch.randn(2, 5),), dynamic_shapes=({1: torch.export.Dim("n")},))
    x = torch.randn(2, 7)
    assert_close(program.module()(x), F.layer_norm(x, [7]))


def test_one_graph_of_conv2d_takes_small_images_of_any_size(run_on):
    run_on("interpret")
    weight = torch.randn(4, 3, 3, 3)
    convolve = torch.compile(
        lambda x: kernels.conv2d(x, weight), backend="aot_eager", dynamic=True, fullgraph=True
    )
    convolve(torch.randn(2, 3, 7, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(convolve(x := torch.randn(2, 3, 9, 6)), F.conv2d(x, weight))


def test_an_exported_pointwise_conv2d_takes_another_layout(run_on):
    run_on("interpret")
    x, layer = torch.randn(2, 3, 8, 9), torch.nn.Conv2d(3, 4, 1, bias=False).requires_grad_(False)
    layer.forward = lambda x: kernels.conv2d(x, layer.weight)
    program = torch.export.export(layer, (x.to(memory_format=torch.channels_last),))
    assert_close(program.module()(x), F.conv2d(x, layer.weight))
