"""Substitutes for convolution and pooling."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...torch_internals import conv_backend, conv_memory_format, is_any_autocast_enabled, untracked_view
from .. import convolution, pooling
from ..arguments import FLOATS, check, pair
from ..autocast import narrowed
from .obstacles import PLAIN, Declined, is_finite, is_readable, require_full_precision, require_no_gradient
from .products import linear

_HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]

_Moves = tuple[Any, Any, Any]
"""The stride, the padding and the dilation."""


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
    if weight.dim() != 4:
        raise Declined("`weight` is not of rank 4")
    filters, channels, height, width = weight.shape
    moves = _as_pairs(stride, padding, dilation, (height, width))
    if moves and type(groups) is int and _is_usual(input, weight, bias):
        if (groups, height, width, *moves) == (1, 1, 1, (1, 1), (0, 0), (1, 1)) and channels > 1:
            return _mixed(input, weight, bias)
        if groups == filters and channels == 1:
            return _filtered(input, weight, bias, moves)
    if not input.numel():
        raise Declined("`input` is empty")
    if input.dim() == 3:
        return conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
    input, weight, bias = narrowed(input, weight, bias)
    layer = convolution.checked_layer(input, weight, bias, stride, padding, dilation, groups)
    steps, gaps = layer.stride, layer.dilation
    margins = layer.margins if isinstance(padding, str) else pair("padding", padding, 0)
    _require_same_nans(weight, is_padded=any(layer.margins))
    if type(input) not in PLAIN and layer.is_pointwise:
        # Inductor keeps images channels-last, where this is a linear layer.
        pixels = input[:, :, :: steps[0], :: steps[1]].permute(0, 2, 3, 1).contiguous()
        result = linear(pixels, weight.flatten(1), bias).permute(0, 3, 1, 2)
    else:
        result = convolution.run_layer(layer, input, weight, bias)
    # The layout of PyTorch's result depends on the kernel that it would pick.
    backend = conv_backend(input, weight, bias, steps, margins, gaps, False, (0, 0), groups)
    layout = conv_memory_format(input, weight, backend)
    # One channel is contiguous in either layout. `to` sets its stride, which the next layer goes by.
    return result.contiguous(memory_format=layout).to(memory_format=layout)


def _as_pairs(stride: Any, padding: Any, dilation: Any, taps: Sequence[int]) -> _Moves | None:
    """None unless they are spelled in a usual way. Python takes True and 1.0 for 1, and PyTorch does not."""
    stride = (stride, stride) if type(stride) is int else stride
    dilation = (dilation, dilation) if type(dilation) is int else dilation
    if type(padding) is not tuple:
        if padding == "same" and stride == dilation == (1, 1) and taps[0] % 2 and taps[1] % 2:
            padding = taps[0] // 2, taps[1] // 2
        else:
            padding = (0, 0) if padding == "valid" else (padding, padding)
    if not (type(stride) is type(dilation) is tuple and len(stride) == len(padding) == len(dilation) == 2):
        return None
    return (stride, padding, dilation) if {*map(type, stride + padding + dilation)} == {int} else None


def _is_usual(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are a module's tensors with their channels first, which need no slower checks."""
    filters, channels, height, width = weight.shape
    return (
        type(input) in PLAIN
        and weight.stride() == (channels * height * width, height * width, width, 1)
        and input.dim() == 4
        and not input.is_meta
        and input.is_contiguous()
        and min(*input.shape[1:], filters) > 1  # or the layout would be in doubt
        and input.dtype is weight.dtype in FLOATS
        and (bias is None or bias.dtype is input.dtype)
        and not is_any_autocast_enabled()
    )


def _mixed(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (batch, _, height, width), (filters, channels, _, _) = input.shape, weight.shape
    mixed = convolution.mix_channels._jit.run((input.flatten(2), weight.view(filters, channels), bias), {})
    return untracked_view(mixed, (batch, filters, height, width))


def _filtered(input: Tensor, weight: Tensor, bias: Tensor | None, moves: _Moves) -> Tensor:
    window, image = _window_and_image(input.shape[2:], weight.shape[2:], moves)
    _require_same_nans(weight, is_padded=any(moves[1]))
    result: Tensor = convolution.filter_channels._jit.run((input, weight, window, image, bias), {})
    return result


@lru_cache(maxsize=1024)  # a kernel is quicker to recognise a constexpr that is the same object
def _window_and_image(image: torch.Size, taps: torch.Size, moves: _Moves) -> tuple[object, object]:
    window = _window(taps, *moves)
    if min(*taps, *(convolution.Axis(*x).outputs(size) for x, size in zip(window, image))) < 1:
        raise Declined("the window does not fit the input")
    return window, convolution.if_small(image)


def _window(taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> tuple[tuple[int, ...], ...]:
    """An `Axis` as a tuple for the height, and one for the width."""
    margins = (2 * x for x in pair("padding", padding, 0))
    return tuple(zip(taps, pair("stride", stride, 1), pair("dilation", dilation, 1), margins))


def _require_same_nans(weight: Tensor, is_padded: bool) -> None:
    if weight.is_cpu and not (_HAS_ONEDNN and torch.backends.mkldnn.enabled) and weight.shape[2:] != (1, 1):
        raise Declined("without oneDNN, PyTorch may transform the windows, which turns infinities into NaN")
    if is_padded and is_readable(weight) and not is_finite(weight):
        raise Declined("a weight is not finite, and only some of PyTorch's kernels multiply the padding")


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
    window = _window(taps, taps if stride is None else stride, padding, dilation)
    for axis, size in zip((convolution.Axis(*x) for x in window), input.shape[2:]):
        if axis.margin > axis.taps or min(size, axis.outputs(size)) < 1:
            raise Declined("the window does not fit the padding or the input")
    return pooling.max_pool(input, window)
