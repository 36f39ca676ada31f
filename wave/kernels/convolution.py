"""Convolution as a matrix product over shifted reads."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    dim,
    index,
    kernel,
    mma,
    permute,
    read,
    symbols,
    write,
    zeros,
)
from .arguments import FLOATS, check, check_choice, check_optional, integer, pair
from .autocast import narrowed
from .layers import linear
from .views import gathered, is_sharded, reshaped

B, G, C, F, H, W, KH, KW, OH, OW = symbols("B G C F H W KH KW OH OW")

_SMALL_IMAGE = 18  # 16, and its padding


class Axis(NamedTuple):
    """How the window moves along the height, or along the width."""

    taps: int
    stride: int
    dilation: int
    margin: int
    """The padding of both sides together."""

    def outputs(self, size: Any) -> Any:
        return (size + self.margin - (self.taps - 1) * self.dilation - 1) // self.stride + 1

    def position(self, output: Any, tap: Any) -> Register:
        return index(output) * self.stride + index(tap) * self.dilation - self.margin // 2


def _axes(weight: Memory, layer: tuple[int, ...], moves: tuple[tuple[int, ...], ...]) -> list[Axis]:
    # A model has few shapes of weight, and the best schedule depends on them.
    for symbol, size in zip(weight.dims, layer):
        dim(symbol.name, size)
    return [Axis(*x) for x in zip(layer[3:], *moves)]


@kernel(static=[])
def convolve(
    input: Memory[B, G, C, H, W], weight: Memory[G, F, C, KH, KW], layer: constexpr, moves: constexpr,
    channels_last: constexpr, bias: Memory[G, F] | None = None, image: constexpr = (),
) -> Register:  # fmt: skip
    """`layer` is the shape of `weight`. `moves` has the strides, the dilations and the margins.

    `image` is the height and the width, if they are to be compiled for.
    """
    for name, size in zip("HW", image):
        dim(name, size)
    down, across = _axes(weight, layer, moves)
    rows, columns = dim("OH", down.outputs(H)), dim("OW", across.outputs(W))
    window = {H: down.position(rows, KH), W: across.position(columns, KW)}
    y = mma(read(input, at=window), read(weight), dim=(C, KH, KW))
    order = (B, rows, columns, G, F) if channels_last else (B, G, F, rows, columns)
    return permute(y if bias is None else y + read(bias), order).to(input.dtype)


@kernel(static=[])
def mix_channels(input: Memory[B, C, W], weight: Memory[F, C], bias: Memory[F] | None = None) -> Register:
    """A 1x1 convolution, with an image as one row. One version serves many shapes of `weight`."""
    y = mma(read(weight), read(input), dim=C)
    return permute(y if bias is None else y + read(bias), (B, F, W)).to(input.dtype)


@kernel(static=[])
def filter_channels(
    input: Memory[B, C, H, W], weight: Memory[C, F, KH, KW], window: constexpr, image: constexpr,
    bias: Memory[C] | None = None,
) -> Register:  # fmt: skip
    """A depthwise convolution with one filter for each channel. One version serves any number of those.

    `window` has an `Axis` as a tuple for the height, and one for the width.
    """
    down, across = (Axis(*axis) for axis in window)
    for name, size in zip(("F", "KH", "KW", "H", "W"), (1, down.taps, across.taps, *image)):
        dim(name, size)
    rows, columns = dim("OH", down.outputs(H)), dim("OW", across.outputs(W))
    seen = read(input, at={H: down.position(rows, KH), W: across.position(columns, KW)})
    y = mma(seen, read(weight, at={F: 0}), dim=(KH, KW))
    return permute(y if bias is None else y + read(bias), (B, C, rows, columns)).to(input.dtype)


class _Phases(NamedTuple):
    """Along one axis, some of the input's positions, and the taps and outputs that each has met in."""

    positions: Register
    taps: Register
    outputs: Register
    terms: Any


def _phases(axis: Axis, size: Any) -> Iterator[_Phases]:
    """With a stride of 2, taps 0 and 2 meet the even positions, and tap 1 the odd ones.

    The phases that have equally many taps come together, so there are two kinds at most.
    """
    period = axis.stride // gcd(axis.stride, axis.dilation)
    fewest, longer = divmod(axis.taps, period)
    for first, end, count in (0, longer, fewest + 1), (longer, period, fewest):
        if first < end and count:
            offsets = [x * axis.dilation - axis.margin // 2 for x in (first, end - 1)]
            skipped = -(offsets[1] // axis.stride)
            length = (size - 1 - offsets[0]) // axis.stride + 1 - skipped
            steps, phases, terms = (
                dim(f"{name}_{size.name}{first}", n)
                for name, n in [("steps", length), ("phases", end - first), ("terms", count)]
            )
            step = index(steps) + skipped
            yield _Phases(
                step * axis.stride + index(phases) * axis.dilation + offsets[0],
                index(phases) + first + index(terms) * period,
                step - index(terms) * (period * axis.dilation // axis.stride),
                terms,
            )


@kernel(static=[])
def input_gradient(
    grad: Memory[B, G, F, OH, OW], input: Memory[B, G, C, H, W], weight: Memory[G, F, C, KH, KW],
    layer: constexpr, moves: constexpr, channels_last: constexpr,
) -> Memory | Register:  # fmt: skip
    """Each position gathers its own terms. With a stride, a derived backward is several times slower."""
    down, across = _axes(weight, layer, moves)
    order = (B, H, W, G, C) if channels_last else (B, G, C, H, W)
    if down.stride == across.stride == 1:
        window = {
            output: index(size) - index(tap) * axis.dilation + axis.margin // 2
            for output, size, tap, axis in [(OH, H, KH, down), (OW, W, KW, across)]
        }
        return permute(mma(read(grad, at=window), read(weight), dim=(F, KH, KW)), order).to(input.dtype)
    result = zeros(order, input.dtype)
    for y, x in product(_phases(down, H), _phases(across, W)):
        shifted = read(grad, at={OH: y.outputs, OW: x.outputs})
        sums = mma(shifted, read(weight, at={KH: y.taps, KW: x.taps}), dim=(F, y.terms, x.terms))
        write(sums, result, at={H: y.positions, W: x.positions})
    return result


def _input_backward(
    grad: Tensor, input: Tensor, weight: Tensor, layer: Any, moves: Any, channels_last: bool
) -> Tensor:
    if not channels_last:
        return input_gradient(grad, input, weight, layer, moves, False)
    return input_gradient(grad.movedim((1, 2), (3, 4)), input, weight, layer, moves, True).movedim(
        (3, 4), (1, 2)
    )


convolve.register_backward(_input_backward, "input")


class Layer(NamedTuple):
    groups: int
    stride: tuple[int, int]
    dilation: tuple[int, int]
    margins: tuple[int, ...]
    sizes: list[int]
    """The result's height and width."""
    is_pointwise: bool
    """Whether it is a linear layer on each pixel that it takes."""


def checked_layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Layer:
    check("input", input, FLOATS, ("batch", "channels", "height", "width"))
    check("weight", weight, [input.dtype], ("filters", "channels / groups", "height", "width"))
    filters, channels = weight.shape[:2]
    groups = integer("groups", groups, 1)
    if filters % groups or channels * groups != input.shape[1]:
        raise WaveError(
            f"`weight` {list(weight.shape)} does not fit {input.shape[1]} channels in {groups} `groups`",
            "Its first size must be a multiple of groups, and its second channels / groups.",
        )
    check_optional("bias", bias, [input.dtype], (filters,))
    stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
    reach = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilation)]
    margins = _margins(padding, reach, stride)
    sizes = [
        (n + both - far - 1) // step + 1
        for n, both, far, step in zip(input.shape[2:], margins, reach, stride)
    ]
    if min(*sizes, *weight.shape[2:]) < 1:
        raise WaveError(
            f"the window of `weight` {list(weight.shape)} does not fit `input` {list(input.shape)}",
            "Pass a window that is not empty and, once dilated, no larger than the padded input.",
        )
    is_pointwise = weight.shape[2:] == (1, 1) and margins == [0, 0] and groups == 1
    return Layer(groups, stride, dilation, (*margins,), sizes, is_pointwise)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`. The result is channels-last if `input` or `weight` is."""
    input, weight, bias = narrowed(input, weight, bias)
    check("input", input, FLOATS)
    if input.dim() == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
    return run_layer(
        checked_layer(input, weight, bias, stride, padding, dilation, groups), input, weight, bias
    )


def run_layer(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (filters, channels), groups, sizes = weight.shape[:2], layer.groups, layer.sizes
    input, weight = gathered(input, [1]), gathered(weight, [0])  # these are split into groups
    channels_last, outs = _is_channels_last(input) or _is_channels_last(weight), (groups, filters // groups)
    # An exported program may meet other strides, for which these views would not hold.
    may_view = not (is_sharded(input) or torch.compiler.is_exporting())
    if layer.is_pointwise and layer.stride == (1, 1) and may_view:
        if channels_last:
            return linear(input.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        if input.stride(2) == sizes[1] * input.stride(3):
            return torch.unflatten(mix_channels(input.flatten(2), weight.flatten(1), bias), 2, sizes)
    grouped = torch.unflatten(input, 1, (groups, channels)), torch.unflatten(weight, 0, outs)
    bias = None if bias is None else gathered(bias, [0]).view(outs)
    moves = layer.stride, layer.dilation, layer.margins
    out = convolve(
        *grouped, (*outs, *weight.shape[1:]), moves, channels_last, bias, if_small(tuple(input.shape[2:]))
    )
    if channels_last:
        return reshaped(out, 3, [filters]).permute(0, 3, 1, 2)
    return gathered(out, [1, 2]).flatten(1, 2)


def if_small(sizes: Sequence[int]) -> tuple[int, ...]:
    """Code for any size would spend much of a small image on its edges, and there are few such sizes."""
    if torch.compiler.is_compiling() or not all(isinstance(n, int) for n in sizes):
        from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

        if not all(has_static_value(n) for n in sizes):  # one graph must take any size
            return ()
    return tuple(map(int, sizes)) if max(sizes) <= _SMALL_IMAGE else ()


def _margins(padding: object, reach: list[int], stride: tuple[int, int]) -> list[int]:
    """The padding of both sides together, for the height and the width."""
    if not isinstance(padding, str):
        return [2 * side for side in pair("padding", padding, 0)]
    check_choice("padding", padding, ("valid", "same"))
    if padding == "same" and stride != (1, 1):
        raise WaveError("`padding` cannot be 'same' with a `stride`", "Give the padding in numbers.")
    return reach if padding == "same" else [0, 0]


def _is_channels_last(tensor: Tensor) -> bool:
    """Unlike `is_contiguous`, this holds for a slice too, and never for both formats at once."""
    batch, channel, row, column = tensor.stride()
    return 0 < channel <= column <= row <= batch and channel < row
