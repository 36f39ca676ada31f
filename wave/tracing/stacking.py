"""`unbind` and `stack`: between a short dimension and a Python sequence of registers."""

from __future__ import annotations

from typing import Any

from ..errors import WaveError
from ..ir.dtypes import i1, i64
from ..ir.layout import Dim
from ..ops.elementwise import broadcast, broadcast_dims
from ..ops.leaves import constant
from .dimensions import check_whole, taken
from .functions import index, where
from .loops import SeveralResults
from .promotion import result_dtype, settled
from .register import Register, wrap
from .session import current
from .size_rules import fixed_sizes
from .symbols import as_dim
from .values import as_operand, as_value, fitted


def unbind(x: Any, dim: Any, /) -> tuple[Register, ...]:
    """A register's slices along `dim`, whose size `wave.dim` has given as a number."""
    add, value, name = current().add, as_value(x), as_dim(dim)
    if name not in value.dims:
        raise WaveError(
            f"cannot unbind {name}: the value has dimensions [{', '.join(value.dims)}]",
            "Name one of the value's own dimensions.",
        )
    check_whole(value, [name], "unbind", "Read the memory with at= instead.")
    positions = (add(constant(position, i64)) for position in range(_fixed_size(name)))
    return tuple(wrap(taken(value, {name: position}, add(constant(True, i1)))) for position in positions)


def stack(values: Any, dim: Any, /) -> Register:
    """The register whose slices along `dim` are `values`, broadcast and promoted. `dim` comes last."""
    name, size = as_dim(dim), _fixed_size(as_dim(dim))
    if not isinstance(values, tuple | list | SeveralResults) or len(values) != size or not size:
        raise WaveError(
            f"wave.stack takes a list of one value for each of the {size} positions of {name}, at least one",
            'Write wave.stack([a, b], wave.dim("pair", 2)).',
        )
    operands = [as_operand(value) for value in values]
    dtype = settled(result_dtype(operands)) if all(x.weak for x in operands) else result_dtype(operands)
    slices = [fitted(x.op, dtype) for x in operands]
    if name in (dims := broadcast_dims(slices)):
        raise WaveError(f"the values to stack already have dimension {name}", "Make a new one with wave.dim.")
    stacked = wrap(slices[-1])
    for position in reversed(range(size - 1)):
        stacked = where(index(dim) == position, wrap(slices[position]), stacked)
    return wrap(current().add(broadcast(as_value(stacked), (*dims, name))))


def _fixed_size(dim: Dim) -> int:
    if (size := fixed_sizes(current().rules).get(dim)) is None:
        raise WaveError(
            f"the size of {dim} is not known while the kernel is traced, so its slices cannot be counted",
            f'Give it as a number: wave.dim("{dim}", 2).',
        )
    return size
