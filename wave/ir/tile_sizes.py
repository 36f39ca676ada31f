"""Tile sizes as users spell them: integers, or expressions in symbols."""

from __future__ import annotations

import numbers
from collections.abc import Mapping

from ..errors import Location, WaveError
from .limits import LARGEST_TILE


def tile_size(
    spelling: object, values: Mapping[str, int], role: str, location: Location | None = None
) -> int | None:
    """None if the expression has a symbol that `values` leaves open."""
    size = spelling
    if hasattr(spelling, "free_symbols") and hasattr(spelling, "subs"):
        if not symbol_names(spelling) <= values.keys():
            return None
        size = spelling.subs({symbol: values[symbol.name] for symbol in spelling.free_symbols})
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or not 0 < int(size) <= LARGEST_TILE:
        value = "" if size is spelling else f" = {size}"
        raise WaveError(
            f"{role} is {spelling!r}{value}, which is no tile size",
            f"Use a whole number from 1 to {LARGEST_TILE}, or an expression in symbols that gives one.",
            location,
        )
    return int(size)


def symbol_names(spelling: object) -> set[str]:
    return {symbol.name for symbol in getattr(spelling, "free_symbols", ())}
