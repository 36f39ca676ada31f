"""The functions by which an atomic joins a value to an element, and their reference meaning."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from ..ir.dtypes import DType, Number, limits
from .elementwise import FUNCTIONS

BITWISE = ("and", "or", "xor")
EXCHANGES = ("exchange", "compare_exchange")
_COMMUTING = ("add", "maximum", "minimum", *BITWISE)
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def commute(functions: Collection[str | None]) -> bool:
    """Whether accesses by these functions leave the same memory in any order. None is a plain access."""
    return len(set(functions)) == 1 and all(function in _COMMUTING for function in functions)


def neutral(function: str, dtype: DType) -> Number:
    """What a commuting function can join to any element without changing a bit of it."""
    least, greatest = limits(dtype)
    if function == "and":
        return -1 if dtype.is_signed else greatest
    zero = -0.0 if dtype.is_floating_point else 0
    return {"maximum": least, "minimum": greatest}.get(function, zero)


def update(flat: Tensor, offsets: Tensor, values: Tensor, function: str) -> Tensor:
    """Sends the values to `flat` in order, and gives what each one found: a scan for each element."""
    join = (lambda _, new: new) if function == "exchange" else FUNCTIONS[function].reference
    offsets, order = offsets.sort(stable=True)
    is_first, before = offsets.diff(prepend=offsets[:1] - 1) != 0, flat[offsets]
    after, distance = torch.where(is_first, join(before, values[order]), values[order]), 1
    while (is_same := offsets[distance:] == offsets[:-distance]).any():
        after[distance:] = torch.where(is_same, join(after[:-distance], after[distance:]), after[distance:])
        distance *= 2
    is_last = is_first.roll(-1)
    flat[offsets[is_last]] = after[is_last]
    return torch.empty_like(values).index_put_((order,), torch.where(is_first, before, after.roll(1)))


def compare_exchange(flat: Tensor, offsets: Tensor, values: Tensor, expected: Tensor) -> Tensor:
    """`update` for the one function that is not associative. It compares bits."""
    bits = BITS[flat.itemsize]
    memory, found = flat.view(bits).tolist(), []
    for offset, new, wanted in zip(
        offsets.tolist(), values.view(bits).tolist(), expected.view(bits).tolist()
    ):
        found.append(memory[offset])
        memory[offset] = new if found[-1] == wanted else found[-1]
    flat.copy_(flat.new_tensor(memory, dtype=bits).view(flat.dtype))
    return flat.new_tensor(found, dtype=bits).view(flat.dtype)
