"""Substitutes for convolution and pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...torch_internals import conv_backend, conv_memory_format, is_any_autocast_enabled, untracked_view
from .. import convolution, pooling
from ..arguments import FLOATS, check, pair
from ..autocast import narrowed
from .obstacles import PLAIN, Declined, is_finite, is_readable, require_full_precision, require_no_gradient
from .products import linear


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    require_no_gradient(input, weight, bias)
    require_full_precision(input, "conv")
    if _only_mixes_channels(input, weight, bias, (stride, padding, dilation, groups)):
        mixed = convolution.mix_channels(input.flatten(2), weight.flatten(1), bias)
        return untracked_view(mixed, (*mixed.shape[:2], *input.shape[2:]))
    if not input.numel():
        raise Declined("`input` is empty")
    if input.dim() == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
    input, weight, bias = narrowed(input, weight, bias)
    layer = convolution.checked_layer(input, weight, bias, stride, padding, dilation, groups)
    steps, gaps = layer.stride, layer.dilation
    margins = layer.margins if isinstance(padding, str) else pair("padding", padding, 0)
    if (any(layer.margins) or weight.shape[2:] != (1, 1)) and is_readable(weight) and not is_finite(weight):
        raise Declined("a weight is not finite, and only some of PyTorch's kernels multiply the padding")
    if type(input) not in PLAIN and layer.is_pointwise:
        # Inductor keeps images channels-last, where this is a linear layer.
        pixels = input[:, :, :: steps[0], :: steps[1]].permute(0, 2, 3, 1).contiguous()
        result = linear(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2)
    else:
        result = convolution.conv2d(input, weight, bias, stride, padding, dilation, groups)
    # The layout of PyTorch's result depends on the kernel that it would pick.
    backend = conv_backend(input, weight, bias, steps, margins, gaps, False, (0, 0), groups)
    layout = conv_memory_format(input, weight, backend)
    # One channel is contiguous in either layout. `to` sets its stride, which the next layer goes by.
    return result.contiguous(memory_format=layout).to(memory_format=layout)


def _only_mixes_channels(
    input: Tensor, weight: Tensor, bias: Tensor | None, moves: tuple[object, ...]
) -> bool:
    """Whether this is a module's 1x1 convolution of contiguous images, which needs no slower checks."""
    return (
        type(input) in PLAIN
        and moves == ((1, 1), (0, 0), (1, 1), 1)
        and weight.shape[2:] == (1, 1)
        and weight.stride()[1:] == (1, 1, 1)
        and input.dim() == 4
        and input.is_contiguous()
        and min(*input.shape[1:], *weight.shape[:2]) > 1  # or the layout would be in doubt
        and input.dtype is weight.dtype in FLOATS
        and (bias is None or bias.dtype is input.dtype)
        and not is_any_autocast_enabled()
    )


def max_pool2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    require_no_gradient(input)
    check("input", input, FLOATS, ("batch", "channels", "height", "width"))
    if ceil_mode is not False or return_indices is not False:
        raise Declined("`ceil_mode` and `return_indices` are not supported")
    if not input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last):
        raise Declined("PyTorch may keep the input's channels-last layout")
    moves = [x if isinstance(x, Sequence) else [x] for x in (kernel_size, stride, padding, dilation)]
    if any(isinstance(n, bool) for each in moves for n in each):
        raise Declined("a size is a bool")
    taps = pair("kernel_size", kernel_size, 1)
    steps, margins = taps if stride is None else pair("stride", stride, 1), pair("padding", padding, 0)
    window = tuple(zip(taps, steps, pair("dilation", dilation, 1), (2 * x for x in margins)))
    for axis, size in zip((convolution.Axis(*x) for x in window), input.shape[2:]):
        if axis.margin > axis.taps or min(size, axis.outputs(size)) < 1:
            raise Declined("the window does not fit the padding or the input")
    return pooling.max_pool(input, window)
