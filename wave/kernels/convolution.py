"""Convolution as a matrix product over shifted reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import Memory, WaveError, constexpr, dim, index, kernel, mma, read, symbols, write
from .arguments import FLOATS, check, check_choice, check_optional, integer, pair
from .autocast import narrowed
from .views import gathered

B, G, C, F, H, W, KH, KW, OH, OW = symbols("B G C F H W KH KW OH OW")


@kernel
def convolve(
    input: Memory[B, G, C, H, W], weight: Memory[G, F, C, KH, KW], out: Memory[B, G, F, OH, OW],
    stride: constexpr, padding: constexpr, dilation: constexpr, layer: constexpr,
    bias: Memory[G, F] | None = None,
) -> None:  # fmt: skip
    # A model has few shapes of weight, and the best schedule depends on them.
    for symbol, size in zip(weight.dims, layer):
        dim(symbol.name, size)
    window = {
        H: index(OH) * stride[0] + index(KH) * dilation[0] - padding[0],
        W: index(OW) * stride[1] + index(KW) * dilation[1] - padding[1],
    }
    y = mma(read(input, at=window), read(weight), dim=(C, KH, KW))
    write(y if bias is None else y + read(bias), out)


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

    input, weight = gathered(input, [1]), gathered(weight, [0])  # these are split into groups
    if _is_channels_last(input) or _is_channels_last(weight):
        out = gathered(input.new_empty(input.shape[0], *sizes, filters), [3]).permute(0, 3, 1, 2).detach()
    else:
        out = input.new_empty(input.shape[0], filters, *sizes)
    ins, outs = (groups, channels), (groups, filters // groups)
    grouped = torch.unflatten(input, 1, ins), torch.unflatten(weight, 0, outs), torch.unflatten(out, 1, outs)
    before = margins[0] // 2, margins[1] // 2
    layer = (*outs, *weight.shape[1:])
    convolve(
        *grouped, stride, before, dilation, layer, None if bias is None else gathered(bias, [0]).view(outs)
    )
    return out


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
