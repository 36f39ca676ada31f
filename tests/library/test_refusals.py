"""A bad call is a WaveError that names the user's argument and points at their line."""

import pytest
import torch

from wave_dsl import WaveError, kernels


def x(*shape):
    return torch.zeros(shape)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def i8(*shape):
    return torch.zeros(shape, dtype=torch.int8)


def fp8(*shape):
    return torch.zeros(shape, dtype=torch.float8_e4m3fn)


SDPA = "scaled_dot_product_attention"

GOOD = {
    "matmul": {"input": x(2, 3, 4), "other": x(4, 5)},
    "linear": {"input": x(3, 4), "weight": x(5, 4)},
    "grouped_matmul": {"input": x(3, 4), "weight": x(2, 4, 5), "offsets": ids(3)},
    "quantized_matmul": {"input": i8(3, 4), "other": i8(4, 5), "multiplier": 1, "shift": 0},
    "int4_linear": {"input": x(3, 8), "weight": i8(5, 4).byte(), "scales": x(5, 2)},
    "mxfp4_linear": {"input": x(3, 64), "weight": i8(5, 32).byte(), "scales": i8(5, 2).byte()},
    "scaled_mm": {"input": fp8(3, 200), "mat2": fp8(200, 5), "scale_a": x(3, 2), "scale_b": x(2, 1)},
    "softmax": {"input": x(3, 4), "dim": 1},
    "layer_norm": {"input": x(3, 4), "normalized_shape": [4]},
    "cross_entropy": {"input": x(3, 4), "target": ids(3)},
    "swiglu": {"gate": x(3, 4), "up": x(3, 4)},
    "rope": {"input": x(3, 4), "cos": x(3, 2), "sin": x(3, 2)},
    "embedding": {"input": ids(3), "weight": x(5, 4)},
    "dropout": {"input": x(3)},
    "AdamW": {"params": [x(3)]},
    "adamw": {
        **{name: [x(3)] for name in ("params", "grads", "exp_avgs", "exp_avg_sqs")},
        **{"max_exp_avg_sqs": [], "state_steps": [x()], "amsgrad": False, "maximize": False},
        **dict.fromkeys(["beta1", "beta2", "lr", "weight_decay", "eps"], 0.5),
    },
    "cumsum": {"input": x(3), "dim": 0},
    "topk": {"input": x(3), "k": 1},
    SDPA: {"query": x(4, 3, 8), "key": x(4, 5, 8), "value": x(4, 5, 8)},
    "varlen_attention": {
        "query": x(3, 4, 8),
        "key": x(5, 2, 8),
        "value": x(5, 2, 8),
        "query_offsets": ids(2),
        "key_offsets": ids(2),
    },
    "paged_attention": {
        "query": x(3, 4, 8),
        "key_cache": x(5, 6, 2, 8),
        "value_cache": x(5, 6, 2, 8),
        "page_table": ids(3, 2),
        "lengths": ids(3),
    },
    "conv2d": {"input": x(1, 4, 5, 5), "weight": x(6, 4, 3, 3)},
}

# The first argument that is changed is the one to blame.
BAD = {
    "matmul": [
        {"input": [1.0]},
        {"input": x()},
        {"input": x(3, 4).to_sparse()},
        {"input": x(3, 4).cfloat()},
        {"other": x(5, 5)},
        {"other": x(5)},
        {"other": x()},
        {"other": x(4, 5).half()},
        {"other": x(3, 4, 5)},
        {"other": x(4, 5).to("meta")},
        {"out": x(2, 3, 5)},
    ],
    "linear": [{"weight": x(4, 5)}, {"weight": x(1, 5, 4)}, {"bias": x(4)}, {"activation": "tanh"}],
    "grouped_matmul": [{"offsets": ids(2)}, {"offsets": x(3)}, {"weight": x(0, 4, 5), "offsets": ids(1)}],
    "quantized_matmul": [
        {"input": x(3, 4)},
        {"input_zero_point": 128},
        {"other_zero_point": 0.5},
        {"shift": None},
        {"shift": 63},
        {"multiplier": 2**31},
        {"multiplier": None, "shift": None, "output_zero_point": 1},
    ],
    "int4_linear": [
        {"scales": x(5, 3)},
        {"scales": x(5, 8)},
        {"scales": x(5, 0)},
        {"weight": i8(5, 8).byte()},
    ],
    "mxfp4_linear": [
        {"input": x(3, 48)},
        {"weight": i8(5, 64).byte()},
        {"weight": i8(5, 32)},
        {"scales": x(5, 2)},
        {"scales": i8(5, 1).byte()},
        {"bias": x(4)},
    ],
    "scaled_mm": [
        {"input": x(3, 200)},
        {"input": fp8(1, 3, 200)},
        {"mat2": fp8(5, 200)},
        {"scale_a": 1.0},
        {"scale_a": x(3)},
        {"scale_a": x(3, 3)},
        {"scale_b": x(5, 1)},
        {"scale_b": x(1).half()},
        {"bias": x(3)},
        {"scale_result": x(1)},
        {"out_dtype": torch.int32},
        {"use_fast_accum": None},
    ],
    "softmax": [{"dim": None}, {"dim": 2}, {"dim": -3}, {"dtype": torch.int32}, {"input": ids(3, 4)}],
    "layer_norm": [
        {"normalized_shape": []},
        {"input": x(4, 3)},
        {"weight": x(1, 4)},
        {"bias": ids(4)},
        {"eps": None},
    ],
    "cross_entropy": [
        {"target": ids(4)},
        {"target": x(3)},
        {"weight": x(3)},
        {"reduction": "max"},
        {"label_smoothing": 1.5},
        {"size_average": False},
        {"reduce": True},
        {"ignore_index": 1, "target": x(3, 4)},
    ],
    "swiglu": [{"up": x(4)}, {"up": x(3, 4).half()}],
    "rope": [{"input": x(3, 5)}, {"cos": x(3, 4)}, {"sin": x(2, 2)}, {"sin": x(1, 3, 2)}],
    "embedding": [{"input": x(3)}, {"padding_idx": 5}, {"max_norm": 1.0}],
    "dropout": [{"input": ids(3)}, {"p": -0.1}, {"p": float("nan")}, {"p": "1"}],
    "AdamW": [{"lr": -1}, {"betas": (0.9, 1)}, {"betas": 0.9}, {"capturable": True}],
    "adamw": [{"grads": []}, {"grads": [x(4)]}, {"params": x(3)}, {"state_steps": [0]}, {"eps": -1}],
    "cumsum": [{"dim": 1}, {"dtype": torch.bool}, {"out": x(3)}],
    "topk": [{"k": 4}, {"k": -1}, {"k": 2, "input": x()}, {"out": (x(1), ids(1))}],
    SDPA: [
        {"dropout_p": 1.1},
        {"key": x(4, 5, 7)},
        {"value": x(4, 6, 8)},
        {"key": x(2, 5, 8), "value": x(2, 5, 8)},
        {"query": x(5, 3, 8), "enable_gqa": True},
        {"value": x(2, 5, 8), "enable_gqa": True},
        {"attn_mask": x(5, 3)},
        {"attn_mask": ids(3, 5)},
        {"window_size": 3},
        {"window_size": (-2, 0)},
        {"softcap": 0.0},
        {"scale": "1"},
    ],
    "varlen_attention": [{"query": x(3, 3, 8)}, {"key_offsets": ids(3)}, {"query_offsets": ids(0)}],
    "paged_attention": [{"value_cache": x(5, 7, 2, 8)}, {"page_table": ids(2, 2)}, {"lengths": x(3)}],
    "conv2d": [
        {"input": x(5, 5)},
        {"groups": 2},
        {"groups": 0},
        {"bias": x(4)},
        {"stride": 0},
        {"dilation": (1, 1, 1)},
        {"padding": -1},
        {"padding": "full"},
        {"padding": "same", "stride": 2},
        {"weight": x(6, 4, 6, 3)},
    ],
}


@pytest.mark.parametrize(
    "name,changes",
    [(name, changes) for name in BAD for changes in BAD[name]],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_bad_argument_is_named(name, changes):
    with pytest.raises(WaveError) as caught:
        getattr(kernels, name)(**GOOD[name] | changes)
    assert f"`{next(iter(changes))}`" in caught.value.args[0]
    assert caught.value.location.file == __file__
