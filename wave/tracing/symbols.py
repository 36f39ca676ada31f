"""Symbols as users spell them, and the plain names and numbers that the compiler works with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import sympy

from ..errors import WaveError
from ..ir.dtypes import NAMES, DType
from ..ir.layout import Dim
from .session import current
from .size_guard import Symbolic, symbol as symbol

LEADING = "..."


def symbols(names: str) -> tuple[Any, ...]:
    """Symbols for dimensions and tile sizes, from names separated by spaces or commas."""
    if not isinstance(names, str):
        raise WaveError(f"wave.symbols takes a string, not {names!r}", 'Write wave.symbols("M N").')
    return tuple(symbol(name) for name in names.replace(",", " ").split())


def as_dim(value: object) -> Dim:
    if isinstance(value, sympy.Symbol):
        return str(value.name)
    way_out = 'Use a symbol, made with M, N = wave.symbols("M N").'
    if isinstance(value, tuple) and len(value) == 1:
        way_out = f'Unpack even a single symbol: {value} = wave.symbols("{value[0]}").'
    elif isinstance(value, int | sympy.Expr | Symbolic):
        way_out = (
            'Name it by a symbol from wave.symbols, or in a kernel give one a size: wave.dim("G", size).'
        )
    raise WaveError(f"{value!r} is not a dimension", way_out)


def as_dims(values: object) -> tuple[Dim, ...]:
    """From one symbol, or a sequence of distinct ones. `...` is the current kernel's leading dimensions."""
    dims = spelled_dims(values)
    return _distinct(with_leading(dims, current().leading)) if LEADING in dims else dims


def spelled_dims(values: object) -> tuple[Dim, ...]:
    """With `...` left as it is."""
    group: Iterable[object] = values if isinstance(values, tuple | list) else (values,)
    return _distinct(tuple(LEADING if value is Ellipsis else as_dim(value) for value in group))


def with_leading(dims: Sequence[Dim], leading: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(name for dim in dims for name in (leading if dim == LEADING else (dim,)))


def _distinct(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    for dim in dims:
        if dims.count(dim) > 1:
            raise WaveError(
                f"dimension {dim} appears twice in [{', '.join(dims)}]",
                "Give each dimension a symbol of its own, even where their sizes are equal.",
            )
    return dims


def as_dtype(value: object) -> DType:
    if not isinstance(value, DType) or value not in NAMES:
        raise WaveError(
            f"{value!r} is not an element type of Wave", f"Use one of {', '.join(NAMES.values())}."
        )
    return value
