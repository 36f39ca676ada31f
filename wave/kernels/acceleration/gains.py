"""The fixed rule that leaves with PyTorch the calls which the library would not make faster.

It goes by the machine, the dtype and the sizes, and never by a timing, so that results repeat. Each function
here takes the arguments of PyTorch's, and gives None or the reason. `benchmarks/gains.py` checks the limits.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from ... import bf16, f16, f32, f64
from ..arguments import pair
from ..autocast import is_cast
from .obstacles import PLAIN, needs_gradient

_SMALL = "it is too small to repay a call"
_SLOWER = "the library is no faster here"
_FUSED = "torch.compile fuses it with its neighbours"

_CPU = torch.cpu.get_capabilities()
_IS_X86 = _CPU["architecture"] == "x86_64"
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# PyTorch's BLAS is made for Intel's CPUs, and the library has no instructions for their AMX.
_FASTER_DTYPES = (f32, f64, bf16, f16) if "AMD" in str(_CPU["cpu_name"]) else ()

_TYPICAL = 256  # what a size that a graph leaves open counts as, since asking would tie the graph to it
_NARROW = 16  # a product's side or depth that is shorter fills no vectors
_LARGE_IMAGE = 512  # pixels: in fewer, the vectors at an image's end are a large part
_BRIEF = 1 << 25  # multiply-adds: with fewer, PyTorch's preparations take longer than those vectors do
_FEW_FILTERS = 16 if _HAS_AVX512 else 32
_LONG_ROW = 1 << 13  # elements: a longer row leaves L1 between two passes

# The least multiply-adds. On AMD's CPUs, PyTorch's BLAS uses vectors of half AVX-512's width.
_PRODUCT, _CONVOLUTION = (3 << 20, 1 << 25) if _HAS_AVX512 else (1 << 24, 1 << 27)
_SCORES, _TRAINED_SCORES = 1 << 22, 1 << 25

_ZEROS, _ONES, _TWOS = (((n, n), n, [n, n], (n,), [n]) for n in range(3))  # as a call may spell them
_UNPADDED = *_ZEROS, "same", "valid"  # for one tap

# The depthwise convolutions that gain: their stride, the most taps and images, and the least width.
_DEPTHWISE = [(_ONES, 25, 1.0, 7), (_ONES, 49, 1.0, 48)]
if _HAS_AVX512:
    _DEPTHWISE += [(_ONES, 9, inf, 10), (_ONES, 49, inf, 48), (_TWOS, 9, 1, 7), (_TWOS, 9, inf, 20)]
_BF16_TAPS = 9

# The least elements.
_STREAMED_ROWS, _STREAMED_COLUMNS = 1 << 18, 1 << 20  # of a factor that few rows meet, by how it is stored
_ROWS, _MORE_ROWS, _GPU_ROWS = 400_000, 1 << 22, 1 << 24
_IMAGES = 1 << 16


def _sizes(x: Tensor) -> Sequence[int]:
    return x.shape if type(x) in PLAIN else [n if isinstance(n, int) else _TYPICAL for n in x.shape]


def _off_x86(x: Tensor) -> str | None:
    return _SLOWER if not x.is_cpu else None if _IS_X86 else "the library has not been timed on this CPU"


def _of_product(x: Tensor, rows: int, columns: int, depth: int, is_streamed: bool = False) -> str | None:
    """`is_streamed` says that a factor is so large that the time to read it repays a call."""
    if rows * columns * depth < _PRODUCT and not is_streamed:
        return _SMALL
    dtype = torch.get_autocast_dtype("cpu") if is_cast(x) else x.dtype
    is_narrow = max(rows, columns) < _NARROW or depth < _NARROW
    return _off_x86(x) or (None if dtype in _FASTER_DTYPES and not is_narrow else _SLOWER)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> str | None:
    (*rows, depth), columns = _sizes(input), _sizes(weight)[0]
    least = _STREAMED_ROWS if type(weight) not in PLAIN or weight.is_contiguous() else _STREAMED_COLUMNS
    return _of_product(
        input, prod(rows), columns, depth, columns * depth >= least and not needs_gradient(weight)
    )


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> str | None:
    return matmul(mat1, mat2)


def bmm(input: Tensor, mat2: Tensor, **_: Any) -> str | None:
    return matmul(input, mat2)


def matmul(input: Tensor, other: Tensor, **_: Any) -> str | None:
    *batch, rows, depth = 1, *_sizes(input)
    if other.dim() <= 2:
        columns = prod(_sizes(other)[1:])
        is_streamed = columns * depth >= _STREAMED_COLUMNS and not needs_gradient(other)
        return _of_product(input, prod(batch) * rows, columns, depth, is_streamed)
    *others, _depth, columns = _sizes(other)
    count = max(prod(batch), prod(others))
    if count * rows * columns * depth < 2 * _PRODUCT:
        return _SMALL
    return _SLOWER if min(rows, columns) < _NARROW else _of_product(input, count * rows, columns, depth)


def attention(query: Tensor, key: Tensor, *_: Any, **__: Any) -> str | None:
    *heads, queries, width = _sizes(query)
    least = _TRAINED_SCORES if needs_gradient(query, key) else _SCORES
    if prod(heads) * max(queries, 2) * _sizes(key)[-2] * width < least:
        return _SMALL
    return _off_x86(query)


def rows(input: Tensor, *_: Any, **__: Any) -> str | None:
    sizes = _sizes(input)
    if not input.is_cpu:
        return _FUSED if type(input) not in PLAIN else _SMALL if prod(sizes) < _GPU_ROWS else None
    gains_less = needs_gradient(input) or (sizes and sizes[-1] > _LONG_ROW)
    return _SMALL if prod(sizes) < (_MORE_ROWS if gains_less else _ROWS) else _off_x86(input)


def rms_norm(input: Tensor, *_: Any, **__: Any) -> str | None:
    return rows(input) if type(input) in PLAIN else _FUSED


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, *_: Any, **__: Any
) -> str | None:
    return rms_norm(input) or (_SLOWER if input.is_cpu and needs_gradient(input, weight) else None)


def cumsum(input: Tensor, dim: int, **_: Any) -> str | None:
    if input.is_cpu:
        return _SLOWER
    return rows(input) or (_SLOWER if input.numel() == input.shape[dim] else None)


def never(*_: Any, **__: Any) -> str | None:
    return _SLOWER


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> str | None:
    if reason := _off_x86(input):
        return reason
    if type(input) not in PLAIN:
        return _of_convolution_in_a_graph(input, weight, pair("stride", stride, 1), padding, groups)
    if not input.is_contiguous():
        return _SLOWER
    (images, _, height, width), (filters, channels, down, across) = (1, *input.shape)[-4:], weight.shape
    if groups == filters > channels == 1 and dilation in _ONES:
        return None if _gains_by_channel(input.dtype, stride, down * across, images, width) else _SLOWER
    if (down, across, groups) != (1, 1, 1) or stride not in _ONES or padding not in _UNPADDED:
        return _SLOWER
    pixels = images * height * width
    if filters < _FEW_FILTERS or (pixels * filters * channels > _BRIEF and height * width < _LARGE_IMAGE):
        return _SLOWER
    return _of_product(input, pixels, filters, channels)


def _gains_by_channel(dtype: torch.dtype, stride: Any, taps: int, images: int, width: int) -> bool:
    """oneDNN reorders the channels to fill its vectors, and back. That pays for many taps and short rows."""
    if dtype in (f16, f64) and dtype in _FASTER_DTYPES:
        return True  # it lacks these, and PyTorch then takes one channel at a time
    if dtype == bf16 and images > 1 and taps > _BF16_TAPS:
        return False
    return any(
        stride in strides and taps <= most_taps and images <= most_images and width >= least_width
        for strides, most_taps, most_images, least_width in _DEPTHWISE
    )


def _of_convolution_in_a_graph(
    input: Tensor, weight: Tensor, stride: tuple[int, int], padding: Any, groups: int
) -> str | None:
    (*batch, _, height, width), (filters, channels, *taps) = _sizes(input), _sizes(weight)
    if taps != [1, 1] or groups != 1 or padding not in _UNPADDED:
        return _SLOWER
    pixels = prod(batch) * height * width // prod(stride)
    return (
        _SMALL
        if pixels * filters * channels < _CONVOLUTION
        else _of_product(input, pixels, filters, channels)
    )


def max_pool2d(input: Tensor, *_: Any, **__: Any) -> str | None:
    if type(input) not in PLAIN:
        return _FUSED
    return _off_x86(input) or (
        _SMALL if input.numel() < _IMAGES else None if input.is_contiguous() else _SLOWER
    )
