"""Sorting along one dimension."""

import torch
from torch import Tensor

from .. import Memory, constexpr, i1, i64, kernel, read, sort as in_order, symbols, write
from .arguments import NUMBERS, axis, check, check_choice, refuse
from .views import gathered, rows_along

(N,) = symbols("N")


@kernel
def sort_rows(
    input: Memory[..., N], indices: Memory[..., N], values: Memory[..., N] | None = None, *,
    descending: constexpr,
) -> None:  # fmt: skip
    ordered, positions = in_order(read(input), dim=N, descending=descending)
    write(positions, indices)
    if values is not None:
        write(ordered, values)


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
    input = gathered(input)
    results = [input.new_empty(input.shape, dtype=dtype) for dtype in (i64, input.dtype)[: 1 + with_values]]
    sort_rows(*rows_along(axis(dim, input), input, *results), descending=descending)
    return results
