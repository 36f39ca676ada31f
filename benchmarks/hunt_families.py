"""Kinds of ordinary kernel. Each draws its sizes, layouts and formula, and gives PyTorch's way too.

Dimensions are letters, as in `einsum`.
"""

import math
from collections.abc import Callable
from functools import reduce
from random import Random
from typing import Any, NamedTuple

import irregular_kernels
import torch
import torch.nn.functional as F
from torch import Tensor

import wave_dsl as wave
from wave_dsl import Register, bf16, f32, i8, index, read

LETTERS = "abcdefgh"
DIMS = dict(zip(LETTERS, wave.symbols(" ".join(LETTERS))))
A, B, C, D, E = (DIMS[x] for x in "abcde")
SIDES = 2, 3, 4, 7, 8, 12, 14, 16, 24, 32, 49, 64, 100, 128, 197, 256, 384, 768, 1000, 1024, 4096, 30000


class Drawn(NamedTuple):
    description: str
    ours: Callable[..., Any]
    """A kernel's body, which takes a memory for each tensor."""
    theirs: Callable[..., Any]
    tensors: list[tuple[str, Tensor]]
    """Each with its dimensions."""
    flops: int = 0


def sizes_for(rng: Random, letters: str, elements: int | None = None) -> dict[str, int]:
    """Usual sizes, of which one is stretched so that there are about so many elements."""
    elements = elements or rng.choice([1 << 19, 1 << 21, 1 << 22])
    while math.prod(sides := [rng.choice(SIDES) for _ in letters[1:]]) > elements // 2:
        pass
    sides.insert(rng.choice([0, 0, rng.randrange(len(letters))]), elements // math.prod(sides))
    return dict(zip(letters, sides))


def floats(rng: Random, dims: str, sizes: dict[str, int], dtype: torch.dtype = f32) -> tuple[str, Tensor]:
    """One in four has its last dimension elsewhere in memory, as a transposed or channels-last tensor has."""
    order = list(range(len(dims)))
    if len(dims) > 1 and rng.random() < 0.25:
        order.append(order.pop(rng.randrange(len(dims) - 1)))
    return dims, torch.empty_permuted([sizes[x] for x in dims], order, dtype=dtype).normal_()


def some(rng: Random, letters: str, most: int) -> str:
    return "".join(sorted(rng.sample(letters, rng.randint(1, max(most, 1)))))


def in_order(x: Register, letters: str) -> Register:
    return wave.permute(x, [DIMS[letter] for letter in letters])


def aligned(x: Tensor, dims: str, letters: str) -> Tensor:
    return x[tuple(slice(None) if letter in dims else None for letter in letters)]


def elementwise(rng: Random) -> Drawn:
    letters, dtype = LETTERS[: rng.randint(1, 4)], rng.choice([f32, f32, bf16])
    sizes, other = sizes_for(rng, letters), some(rng, letters, len(letters))
    name, formula = rng.choice(
        [
            ("x + y", lambda _, x, y: x + y),
            ("x * sigmoid(y)", lambda lib, x, y: x * lib.sigmoid(y)),
            ("where(x > y, x, 0.1 * x)", lambda lib, x, y: lib.where(x > y, x, 0.1 * x)),
            ("tanh(x * y)", lambda lib, x, y: lib.tanh(x * y)),
        ]
    )
    return Drawn(
        name,
        lambda x, y: in_order(formula(wave, read(x), read(y)), letters),
        lambda x, y: formula(torch, x, aligned(y, other, letters)).contiguous(),
        [floats(rng, letters, sizes, dtype), floats(rng, other, sizes, dtype)],
    )


def reduction(rng: Random) -> Drawn:
    letters, name = (
        LETTERS[: rng.randint(1, 4)],
        rng.choice(["sum", "sum", "amax", "norm", "logsumexp", "argmax"]),
    )
    over = some(rng, letters, 1 if name == "argmax" else len(letters) - 1)
    dims, axes = tuple(DIMS[x] for x in over), tuple(map(letters.index, over))

    def ours(memory: Any) -> Register:
        x = read(memory)
        if name == "argmax":
            return wave.argmax(x, dim=dims[0])
        if name == "logsumexp":
            return (peak := wave.max(x, dim=dims)) + wave.log(wave.sum(wave.exp(x - peak), dim=dims))
        return (
            wave.sqrt(wave.sum(x * x, dim=dims))
            if name == "norm"
            else (wave.sum if name == "sum" else wave.max)(x, dim=dims)
        )

    function = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    tensor = floats(rng, letters, sizes_for(rng, letters))
    return Drawn(
        f"{name} over {over}",
        ours,
        lambda x: function(x, dim=axes[0] if name == "argmax" else axes),
        [tensor],
    )


def along_one(rng: Random) -> Drawn:
    letters = LETTERS[: rng.randint(1, 3)]
    letter, sizes = rng.choice(letters + letters[-1]), sizes_for(rng, letters)
    dim, axis, k = DIMS[letter], letters.index(letter), min(rng.choice([1, 2, 8, 50]), sizes[letter])

    def softmax(x: Register) -> Register:
        return (weights := wave.exp(x - wave.max(x, dim=dim))) / wave.sum(weights, dim=dim)

    def greatest(x: Register) -> Register:
        values, _ = wave.topk(x, dim=dim, into=(into := wave.dim("best", k)))
        return wave.permute(values, [into if other == letter else DIMS[other] for other in letters])

    name, ours, theirs = rng.choice(
        [
            ("softmax", softmax, lambda x: x.softmax(axis)),
            (
                "normalize",
                lambda x: x * wave.rsqrt(wave.sum(x * x, dim=dim)),
                lambda x: F.normalize(x, dim=axis),
            ),
            ("cumsum", lambda x: wave.cumsum(x, dim=dim), lambda x: x.cumsum(axis)),
            ("cummax", lambda x: wave.scan(wave.maximum, x, dim=dim), lambda x: x.cummax(axis).values),
            ("sort", lambda x: wave.sort(x, dim=dim)[0], lambda x: x.sort(axis).values),
            (f"top {k}", greatest, lambda x: x.topk(k, axis).values),
        ]
    )
    return Drawn(
        f"{name} along {letter}",
        lambda x: ours(read(x)),
        lambda x: theirs(x).contiguous(),
        [floats(rng, letters, sizes)],
    )


def product(rng: Random) -> Drawn:
    left, right, result = rng.choice(
        [
            ("ac", "bc", "ab"),
            ("ac", "cb", "ab"),
            ("ca", "cb", "ab"),
            ("dac", "dcb", "dab"),
            ("dac", "bc", "dab"),
        ]
    )
    letters, dtype = (
        "".join(sorted({*left, *right})),
        rng.choice([f32, f32, bf16, i8] if len(result) == 2 else [f32]),
    )
    while True:
        sizes = sizes_for(rng, letters, rng.choice([1 << 24, 1 << 27]))
        if max(math.prod(sizes[x] for x in dims) for dims in (left, right, result)) <= 1 << 23:
            break
    tensors = [floats(rng, dims, sizes) for dims in (left, right)]

    def ours(x: Any, y: Any) -> Register:
        sums = in_order(wave.mma(read(x), read(y), dim=C), result)
        return sums if dtype == i8 else sums.to(dtype)

    def theirs(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype == i8 and not x.is_cuda:  # a GPU takes only some shapes
            return torch._int_mm(x if left == "ac" else x.T, y if right == "cb" else y.T)
        return torch.einsum(f"{left},{right}->{result}", *(z.float() if z.dtype == i8 else z for z in (x, y)))

    tensors = [(dims, x.to(dtype)) for dims, x in tensors]
    return Drawn(f"{left},{right}->{result}", ours, theirs, tensors, 2 * math.prod(sizes.values()))


def by_position(rng: Random) -> Drawn:
    """Along a, the tensor has as many positions as are taken along d, or only a few."""
    letters = rng.choice(["a", "ab", "ab", "ba", "bac"])
    axis, sizes = letters.index("a"), sizes_for(rng, letters.replace("a", "d"))
    sizes["a"], moved = rng.choice([sizes["d"], rng.choice(SIDES[:18])]), letters.replace("a", "d")
    sizes["a"] = min(sizes["a"], 2 * sizes["d"])
    ids = "d", torch.randint(sizes["a"], (sizes["d"],))
    if rng.random() < 0.5:
        return Drawn(
            "index_select along a",
            lambda x, ids: in_order(read(x, at={A: read(ids)}), moved),
            lambda x, ids: x.index_select(axis, ids),
            [floats(rng, letters, sizes), ids],
        )

    def ours(x: Any, ids: Any) -> Any:
        out = wave.zeros([wave.dim("a", sizes["a"]) if x == "a" else DIMS[x] for x in letters], f32)
        wave.atomic_add(read(x), out, at={A: read(ids)})
        return out

    shape = [sizes[x] for x in letters]
    return Drawn(
        f"index_add into a={sizes['a']}",
        ours,
        lambda x, ids: x.new_zeros(shape).index_add_(axis, ids, x),
        [floats(rng, moved, sizes), ids],
    )


def rearrangement(rng: Random) -> Drawn:
    letters = LETTERS[: rng.randint(2, 4)]
    letter, sizes = rng.choice(letters + letters[-1]), sizes_for(rng, letters)
    dim, axis, order = DIMS[letter], letters.index(letter), "".join(rng.sample(letters, len(letters)))

    def at(position: Callable[[Register], Register], size: Any = None) -> Callable[[Any], Register]:
        def moved(x: Any) -> Register:
            new = dim if size is None else wave.dim("new", size)
            dims = [new if other == letter else DIMS[other] for other in letters]
            return wave.permute(read(x, at={dim: position(index(new))}), dims)

        return moved

    name, ours, theirs = rng.choice(
        [
            (
                f"to {order}",
                lambda x: in_order(read(x), order),
                lambda x: x.permute([*map(letters.index, order)]),
            ),
            (f"flip {letter}", at(lambda i: dim - 1 - i), lambda x: x.flip(axis)),
            (f"roll {letter}", at(lambda i: (i - 1) % dim), lambda x: x.roll(1, axis)),
            (f"repeat {letter}", at(lambda i: i // 2, 2 * dim), lambda x: x.repeat_interleave(2, axis)),
            (
                f"halve {letter}",
                at(lambda i: 2 * i, (dim + 1) // 2),
                lambda x: x[(slice(None),) * axis + (slice(0, None, 2),)],
            ),
            (
                f"pad {letter}",
                at(lambda i: i - 1, dim + 2),
                lambda x: F.pad(x, [0, 0] * (x.dim() - 1 - axis) + [1, 1]),
            ),
        ]
    )

    def copied(x: Tensor) -> Tensor:
        y = theirs(x)
        return (
            y.clone(memory_format=torch.contiguous_format) if y.data_ptr() == x.data_ptr() else y.contiguous()
        )

    return Drawn(name, ours, copied, [floats(rng, letters, sizes, rng.choice([f32, f32, bf16]))])


def window(rng: Random) -> Drawn:
    """Over images: a is the batch, b the channels, and c and d the sides."""
    side, channels = rng.choice([7, 14, 28, 56, 112, 224]), rng.choice([3, 16, 64, 96, 256])
    sizes = {"a": max((1 << 20) // (channels * side**2), 1), "b": channels, "c": side, "d": side}
    taps, stride, kind = (
        rng.choice([3, 3, 5, 7]),
        rng.choice([1, 1, 2]),
        rng.choice(["max", "mean", "depthwise", "conv"]),
    )
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn([*sizes.values()]).contiguous(memory_format=layout)
    filters, geometry = rng.choice([8, 32, 64]), (stride, taps // 2)

    def ours(x: Any, weight: Any = None) -> Register:
        rows, columns = (wave.dim(name, (x - 1) // stride + 1) for name, x in [("rows", C), ("columns", D)])
        pairs = (C, rows, wave.dim("e", taps)), (D, columns, wave.dim("f", taps))
        at, over = {x: stride * index(y) + index(tap) - taps // 2 for x, y, tap in pairs}, (E, DIMS["f"])
        if kind == "max":
            y = wave.max(read(x, at=at, fill=-math.inf), dim=over)
        elif kind == "mean":
            y = wave.sum(read(x, at=at), dim=over) / taps**2
        else:
            y = wave.mma(read(x, at=at), read(weight), dim=over if kind == "depthwise" else (B, *over))
        new = DIMS["g"] if kind == "conv" else B
        return wave.permute(
            y, (A, rows, columns, new) if layout == torch.channels_last else (A, new, rows, columns)
        )

    def theirs(x: Tensor, weight: Any = None) -> Tensor:
        if weight is None:
            y = (F.max_pool2d if kind == "max" else F.avg_pool2d)(x, taps, *geometry)
        else:
            y = (
                F.conv2d(x, weight[:, None], None, *geometry, 1, channels)
                if kind == "depthwise"
                else F.conv2d(x, weight, None, *geometry)
            )
        return y.permute(0, 2, 3, 1) if layout == torch.channels_last else y

    weights = {
        "depthwise": [("bef", torch.randn(channels, taps, taps))],
        "conv": [("gbef", torch.randn(filters, channels, taps, taps))],
    }
    flops = 2 * x.numel() * taps**2 // stride**2 * (filters if kind == "conv" else 1)
    return Drawn(
        f"{kind} {taps}x{taps} by {stride}", ours, theirs, [("abcd", x), *weights.get(kind, ())], flops
    )


def segments(rng: Random) -> Drawn:
    width, longest = rng.choice(SIDES[:20]), rng.choice([8, 40, 400])
    x, starts, stops = irregular_kernels.segments(max((1 << 22) // (width * longest), 16), width, longest)

    def ours(x: Any, starts: Any, stops: Any) -> Register:
        @wave.reduction(A, init_args=[Register[C, B, f32](0)], start=read(starts), stop=read(stops))
        def total(so_far: Register) -> Register:
            return wave.sum(read(x), so_far, dim=A)

        return total[0]

    rows = {
        device: torch.arange(len(x), device=device)
        for device in ["cpu", *["cuda"] * torch.cuda.is_available()]
    }
    theirs = lambda x, *bounds: irregular_kernels.bags(rows[x.device.type], x, *bounds)  # noqa: E731
    return Drawn(f"sums of up to {longest} rows", ours, theirs, [("ab", x), ("c", starts), ("c", stops)])


def recurrence(rng: Random) -> Drawn:
    """A moving average along a. PyTorch's way is a loop, so a is short."""
    letters = rng.choice(["ab", "ba", "bac"])
    sizes = {"a": (steps := rng.choice([8, 24, 64]))} | sizes_for(
        rng, letters.replace("a", ""), (1 << 21) // steps
    )
    rest, axis = [DIMS[x] for x in letters if x != "a"], letters.index("a")

    def by_positions(x: Any) -> Register:
        @wave.loop(A, init_args=[Register[(*rest, f32)](0)])
        def mean(so_far: Register) -> Register:
            return 0.9 * so_far + read(x)

        return mean[0]

    def by_steps(x: Any) -> Register:
        @wave.reduction(A, init_args=[Register[(*rest, f32)](0)], step=1)
        def mean(so_far: Register) -> Register:
            return 0.9 * so_far + wave.sum(read(x), dim=A)

        return mean[0]

    name, ours = rng.choice([("loop", by_positions), ("step=1", by_steps)])
    theirs = lambda x: reduce(lambda mean, row: torch.add(row, mean, alpha=0.9), x.unbind(axis))  # noqa: E731
    return Drawn(f"moving average by {name}", ours, theirs, [floats(rng, letters, sizes)])


def distances(rng: Random) -> Drawn:
    sizes, power = sizes_for(rng, "abc", 1 << 24), rng.choice([1, math.inf])
    while max(sizes["a"] * sizes["b"], max(sizes["a"], sizes["b"]) * sizes["c"]) > 1 << 22:
        sizes = sizes_for(rng, "abc", 1 << 24)
    fold = wave.sum if power == 1 else wave.max
    return Drawn(
        f"cdist with p={power}",
        lambda x, y: in_order(fold(wave.abs(read(x) - read(y)), dim=C), "ab"),
        lambda x, y: torch.cdist(x, y, power),
        [floats(rng, "ac", sizes), floats(rng, "bc", sizes)],
    )


FAMILIES = [
    *[elementwise, reduction, along_one, product] * 2,
    *(by_position, rearrangement, window) * 2,
    segments,
    recurrence,
    distances,
]
"""Those that users write most come up twice as often."""
