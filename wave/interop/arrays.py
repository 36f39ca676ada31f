"""NumPy's arrays and other DLPack producers as arguments. They are viewed, not copied."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch.utils.dlpack import from_dlpack

from ..errors import WaveError
from ..runtime import torch_gpu
from ..targets.detection import gpu_of
from .contract import Values
from .operator import Operator

_VERSIONED = b"dltensor_versioned"
_FLAGS_OFFSET = 24  # in DLManagedTensorVersioned
_READ_ONLY_OR_COPIED = 0b11

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def with_arrays_as_tensors(kernel: Operator, values: Values) -> Values:
    arrays = {
        name: x
        for name in kernel.signature.memories
        if not isinstance(x := values[name], torch.Tensor) and hasattr(x, "__dlpack__")
    }
    if not arrays:
        return values
    usable = {name: x.copy() if _is_awkward(x) else x for name, x in arrays.items()}
    values = {**values, **{name: _as_tensor(name, x) for name, x in usable.items()}}
    for name in kernel.contract(values).returned.written & arrays.keys():
        if usable[name] is not arrays[name]:
            raise WaveError(
                f"`{name}` is written, but the array is reversed or its elements are not aligned",
                f"Pass {name}.copy().",
            )
        if _is_read_only(arrays[name]):
            raise WaveError(f"`{name}` is written, but the array is read-only", "Pass a copy of it.")
    return values


def wait_for_arrays(views: Sequence[torch.Tensor]) -> None:
    """A GPU array's library has streams of its own. On those it may read or reuse the memory at once."""
    if (gpu := gpu_of(views[0].device)) and not torch_gpu.is_capturing(gpu.index):
        with torch_gpu.made_current(gpu.index):
            torch_gpu.synchronize_stream()


def _is_awkward(array: Any) -> bool:
    """No tensor can view such an array."""
    return isinstance(array, numpy.ndarray) and (not array.flags.aligned or min(array.strides, default=0) < 0)


def _as_tensor(name: str, array: Any) -> torch.Tensor:
    try:
        return from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise WaveError(
            f"`{name}` cannot be viewed as a tensor: {error}", "Pass an array of plain numbers, or a tensor."
        ) from None


def _is_read_only(array: Any) -> bool:
    """PyTorch ignores this flag. Before DLPack 1.0 there was none."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
        flags = ctypes.c_uint64.from_address(_capsule_address(capsule, _VERSIONED) + _FLAGS_OFFSET)
    except (TypeError, ValueError):
        return False
    return bool(flags.value & _READ_ONLY_OR_COPIED)
