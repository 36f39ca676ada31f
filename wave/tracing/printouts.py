"""What a `wave.print` shows, and how compiled code hands it over: in tensors, as it does its results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..errors import Location
from ..ir.core import Buffer, Type, without
from ..ir.dtypes import u8
from ..ir.layout import Dim
from .named import Named, computable


class Printout(NamedTuple):
    location: Location
    items: tuple[str | Buffer, ...]
    looped: tuple[Dim, ...]
    """The open loops' dimensions that some value lacks. Its buffer repeats it along them."""
    types: tuple[Type, ...]
    """Of the values, without those."""

    @property
    def buffers(self) -> list[Buffer]:
        return [item for item in self.items if isinstance(item, Buffer)]

    def lines(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[str]:
        """One for each trip, but trips in a row that show the same share a line."""
        whole = [Named(tensors[buffer.name].cpu(), buffer.dims) for buffer in self.buffers]
        runs = [self._runs(dim, whole) for dim in self.looped]
        for tiles in (dict(zip(self.looped, chosen)) for chosen in itertools.product(*runs)):
            values = (_within(x, type, tiles) for x, type in zip(whole, self.types))
            yield line(self.location, tiles, [x if isinstance(x, str) else next(values) for x in self.items])

    def _runs(self, dim: Dim, whole: Sequence[Named]) -> list[range]:
        size = whole[0].tensor.shape[whole[0].dims.index(dim)]
        starts = {0, size}
        for x in (x for x, type in zip(whole, self.types) if dim not in type.dims and x.tensor.numel()):
            bits = x.over((dim, *without(x.dims, [dim]))).contiguous().flatten().view(u8).view(size, -1)
            starts.update(((bits[1:] != bits[:-1]).any(1).nonzero().flatten() + 1).tolist())
        return [range(*pair) for pair in itertools.pairwise(sorted(starts))]


def line(
    location: Location, tiles: Mapping[Dim, range], items: Sequence[str | tuple[Type, torch.Tensor]]
) -> str:
    where = [f"{dim}={tile.start}:{tile.stop}" for dim, tile in tiles.items()]
    return " ".join([str(location), *where, *(x if isinstance(x, str) else _spelled(*x) for x in items)])


def _within(x: Named, type: Type, tiles: Mapping[Dim, range]) -> tuple[Type, torch.Tensor]:
    def part(dim: Dim) -> slice | int:
        if dim not in tiles:
            return slice(None)
        return slice(tiles[dim].start, tiles[dim].stop) if dim in type.dims else tiles[dim].start

    kept = tuple(dim for dim in x.dims if dim in type.dims)
    return type, Named(x.tensor[tuple(map(part, x.dims))], kept).over(type.dims)


def _spelled(type: Type, tensor: torch.Tensor) -> str:
    numbers = computable(tensor.cpu())
    text = str((numbers.float() if numbers.dtype == torch.bfloat16 else numbers).numpy())
    return ("\n" if "\n" in text else " ").join([str(type), text])
