"""`wave.zeros`: memories that a kernel makes for itself."""

from __future__ import annotations

from typing import Any

from ..errors import WaveError
from ..ir.core import NO_VALUE, Buffer
from ..ir.dtypes import DType, i1
from ..ir.layout import Dim
from ..ops.leaves import constant
from ..ops.memory import Clear
from .memory import Memory, memory_of
from .session import current
from .symbols import as_dims, as_dtype


def zeros(dims: Any, dtype: DType) -> Memory:
    """A new memory of zeros, which the kernel may write, read and return. Make it outside any loop."""
    return new_zeros(as_dims(dims), as_dtype(dtype))


def new_zeros(dims: tuple[Dim, ...], dtype: DType, is_overwritten: bool = False) -> Memory:
    session = current()
    session.check_not_recording()
    if len(session.scopes) > 1:
        raise WaveError(
            "wave.zeros is used inside a loop",
            "Make the memory before the loop. For a value, write Register[M, f32](0).",
        )
    for dim in dims:
        session.check_sized(dim)
    session.zeros.append(buffer := Buffer(f"zeros {len(session.zeros)}", dims, dtype))
    operands = session.add(constant(0, dtype)), session.add(constant(True, i1))
    session.add(Clear(NO_VALUE, operands, buffer, is_overwritten))
    return memory_of(buffer.name, buffer)
