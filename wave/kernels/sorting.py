"""Sorting along one dimension."""

import torch
from torch import Tensor

from .. import Memory, Register, constexpr, i1, kernel, read, sort as in_order
from .arguments import NUMBERS, axis, check, check_choice, refuse
from .views import around, viewed


@kernel(static=[])
def sort_along(
    input: Memory[...], place: constexpr, descending: constexpr, with_values: constexpr
) -> tuple[Register, ...]:
    values, positions = in_order(read(input), dim=input.dims[place], descending=descending)
    return (positions, values) if with_values else (positions,)


def sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False, *, out: None = None
) -> torch.return_types.sort:
    """`torch.sort`. It is always stable."""
    refuse(out=out)
    indices, values = _sorted(input, dim, descending, with_values=True)
    return torch.return_types.sort((values, indices))


def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """`torch.argsort`. It is always stable."""
    check("input", input, (*NUMBERS, i1))
    return _sorted(input.detach(), dim, descending, with_values=False)[0]


def _sorted(input: Tensor, dim: int, descending: bool, with_values: bool) -> list[Tensor]:
    check("input", input, (*NUMBERS, i1))
    check_choice("descending", descending, (False, True))
    results = sort_along(*around(axis(dim, input), input), descending, with_values)
    return [viewed(x, input.shape) for x in results]
