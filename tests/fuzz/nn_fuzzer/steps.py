"""The statements of a generated program. Each function gives one from a draft and a float variable."""

import torch

_WIDTHS = [1, 3, 8, 8, 16, 20]


def linear(d, x):
    width = d.choose(_WIDTHS)
    weight = d.floats((width, x.shape[-1]) if d.chance(95) else x.shape[-1:], x)
    bias = d.floats(d.choose([(width,)] * 8 + [(), (1,), (1, width)]), x) if d.chance(60) else None
    return f"F.linear({x}, {weight}, {bias})"


def matmul(d, x):
    batch = [size if d.chance(80) else 1 if size > 1 else 2 for size in x.shape[:-2]]
    batch = d.choose([batch, batch, batch[1:], [2, *batch], []])
    width, depth = d.choose(_WIDTHS), x.shape[-2:][0]
    right = d.floats((*batch, x.shape[-1], width) if d.chance(90) else x.shape[-1:], x)
    if d.chance(55):
        return d.choose([f"{x} @ {right}", f"torch.matmul({x}, {right})"])
    if d.chance(30):
        return f"{x} @ {x}.mT"
    return f"{d.floats((*batch, width, depth) if d.chance(85) else (depth,), x)} @ {x}"


def fixed_rank_product(d, x):
    width = d.choose(_WIDTHS)
    other = d.floats((*x.shape[:-2], x.shape[-1], width), x)
    if len(x.shape) == 3:
        return f"torch.bmm({x}, {other})"
    bias = d.floats(d.choose([(width,), (width,), (), (x.shape[0], width)]), x)
    return d.choose([f"{x}.mm({other})", f"torch.addmm({bias}, {x}, {other})"])


def softmax(d, x):
    name = d.choose(["F.softmax", "F.log_softmax", "torch.softmax", "torch.log_softmax"])
    return f"{name}({x}, {d.dim(x)}{f', dtype={d.any_dtype()}' * d.chance(15)})"


def norm(d, x):
    shape = x.shape[-d.choose([1, 1, 1, 2]) :]
    weight, bias = (d.floats(shape, x, odd=15) if d.chance(75) else None for _ in range(2))
    eps = d.choose(["", "", ", eps=1e-3", ", eps=1e-12"])
    return d.choose(
        [f"F.layer_norm({x}, {shape}, {weight}, {bias}{eps})", f"F.rms_norm({x}, {shape}, {weight}{eps})"]
    )


def attention(d, x):
    if len(x.shape) == 3 and x.shape[-1] % 2 == 0 and d.chance(80):
        x = d.assign(f"{x}.unflatten(-1, (2, -1)).transpose(1, 2)")
    if len(x.shape) < 4 and d.chance(70):  # PyTorch fuses only this rank
        x = d.assign(f"{x}[{', '.join(['None'] * (4 - len(x.shape)))}]")
    *batch, queries, width = x.shape
    keys, options = d.choose([queries, queries, 1, 9, 40]), []
    shared = [size if d.chance(95) else 1 for size in batch]
    if batch and d.chance(20):
        shared[-1] = d.choose([1, max(batch[-1] // 2, 1)])
        options += ["enable_gqa=True"]
    key = d.floats((*shared, keys, width), x)
    value = d.floats((*shared, keys, width if d.chance(90) else 3), x)
    if d.chance(15):
        key, value, keys = x, x, queries
    if d.chance(45):
        shape = [size if d.chance(70) else 1 for size in (*batch, queries)] + [keys]
        shape = tuple(shape[-d.choose([1, 2, 2, 3, 4, 4, 4]) :])
        hiding = d.chance(50) and d.floats(shape, x, fill="hiding", odd=15, grad=15)
        options += [f"attn_mask={hiding or d.input('mask', shape)}"]
    options += ["is_causal=True"] * d.chance(30) + ["dropout_p=0.5"] * d.chance(4)
    options += [f"scale={d.choose([1.0, 0.1, 0.0, -0.5])}"] * d.chance(15)
    return f"F.scaled_dot_product_attention({', '.join(map(str, [x, key, value, *options]))})"


def cross_entropy(d, x):
    classes = x.shape[:2][-1]
    if d.chance(20):
        target = d.floats(x.shape, x, fill="probabilities", grad=20)
    else:
        target = d.indices(x.shape[:1] + x.shape[2:] if len(x.shape) > 1 else (), classes, strays=[-100] * 3)
    options = [f"weight={d.floats((classes,), x, fill='probabilities', grad=5)}"] if d.chance(30) else []
    options += [f"reduction={d.choose(['sum', 'none', 'none'])!r}"] * d.chance(50)
    options += ["label_smoothing=0.1"] * d.chance(20) + ["ignore_index=0"] * d.chance(15)
    return f"F.cross_entropy({', '.join(map(str, [x, target, *options]))})"


def embedding(d, x):
    ids = d.indices(d.choose([(), (1, 1), (5,), (2, 5)]), x.shape[0])
    option = d.choose(["", "", "", ", padding_idx=0", ", padding_idx=99", ", sparse=False"])
    return f"F.embedding({ids}, {x}.flatten(1){option})"


def convolution(d, x):
    channels = x.shape[-3]
    groups = d.choose([1, 1, channels, 2 if channels % 2 == 0 else 1])
    filters, taps = groups * d.choose([1, 2]), d.choose([(1, 1), (3, 3), (2, 3)])
    weight = d.floats((filters, channels // max(groups, 1), *taps), x, grad=10)
    bias = d.floats((filters,), x, grad=10) if d.chance(50) else None
    stride, padding, dilation = d.choose([1, 1, 2]), d.choose([0, 1, 1, "same", "valid"]), d.choose([1, 1, 2])
    if d.chance(60):  # as a module passes them
        stride, padding, dilation = ((n, n) if isinstance(n, int) else n for n in (stride, padding, dilation))
    return f"F.conv2d({x}, {weight}, {bias}, {stride}, {padding!r}, {dilation}, {groups})"


def pooling(d, x):
    taps, stride = d.choose([1, 2, 3, (2, 3)]), d.choose([None, 1, 2, (1, 3)])
    padding, dilation = d.choose([0, 0, 1, 2]), d.choose([1, 1, 2])
    return f"F.max_pool2d({x}, {taps}, {stride}, {padding}, {dilation}, {d.chance(10)})"


def cumsum(d, x):
    return f"{x}.cumsum({d.dim(x)}{f', dtype={d.any_dtype()}' * d.chance(15)})"


def topk(d, x):
    """Of an input, whose order no rounding can change."""
    options = ", largest=False" * d.chance(30) + ", sorted=False" * d.chance(10)
    source = d.floats(x.shape, x, grad=10, fill=d.choose(["normal", "ties", "nan"]))
    return f"{source}.topk({d.choose([0, 1, 2, 3])}, {d.dim(x)}{options})[{d.choose([0, 1])}]"


def transformer(d, x):
    batch, length, width = x.shape
    heads, batch_first = d.choose([1, 2, 2]), d.chance(80)
    if not batch_first:
        batch, length = length, batch
    padding = d.input("padding", batch, length) if d.chance(70) and length else None
    shared = f"dropout=0.0, batch_first={batch_first}"
    own = f"norm_first={d.chance(30)}, activation='gelu'"
    layer = f"nn.TransformerEncoderLayer({width}, {heads}, 8, {shared}, {own})"
    if d.chance(50):
        module = d.module(d.choose([layer, f"nn.TransformerEncoder({layer}, 2)"]), x)
        return f"{module}({x}, src_key_padding_mask={padding})"
    module, weights = d.module(f"nn.MultiheadAttention({width}, {heads}, {shared})", x), d.chance(50)
    memory = x if d.chance(70) else d.floats(x.shape, x)
    call = f"{module}({x}, {memory}, {memory}, key_padding_mask={padding}, need_weights={weights})"
    return f"{call}[{int(weights and d.chance(30))}]"


def view(d, x):
    return d.choose([
        f"{x}.transpose({d.dim(x)}, {d.dim(x)})", f"{x}[..., ::2]", f"{x}[1:]", f"{x}[0]", f"{x}.detach()",
        f"{x}.view(-1, {x}.size(-1))", f"{x}.expand(2, *{x}.shape)", f"{x}.unflatten(-1, (2, -1))",
    ])  # fmt: skip


def pointwise(d, x):
    return d.choose(
        [f"{x} * 1", f"{x}.tanh()", f"F.gelu({x})", f"{x} + {d.floats(x.shape, x)}", f"hooked({x})"]
    )


def in_place(d, x):
    """On any tensor so far, as a residual connection or an optimizer's step would be."""
    y = d.choose([v for v in d.variables if v.dtype is not None][-5:])
    change = "logical_not_()" if y.dtype == torch.bool else "mul_(2)" if y.is_float else "zero_()"
    return f"({y}{'.detach()' * y.is_input}.{change}, {x})[1]"


STEPS = {
    linear: 5, matmul: 5, fixed_rank_product: 2, softmax: 4, norm: 6, attention: 7, cross_entropy: 3,
    embedding: 1, convolution: 3, pooling: 1, cumsum: 1, topk: 1, transformer: 2, view: 5, pointwise: 4,
    in_place: 7,
}  # fmt: skip
"""With how often each is drawn."""
