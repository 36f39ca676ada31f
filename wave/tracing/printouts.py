"""What a `wave.print` shows, and how compiled code hands it over: in tensors, as it does its results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy
import torch

from ..errors import Location
from ..ir.core import Buffer, Type, union, without
from ..ir.dtypes import bf16, u8
from ..ir.layout import Dim
from .named import Named, computable

Tiles = Mapping[Dim, range]


class Shown(NamedTuple):
    type: Type
    tensor: torch.Tensor
    within_bounds: torch.Tensor | None = None

    def __str__(self) -> str:
        numbers = computable(self.tensor.cpu())
        array = (numbers.float() if numbers.dtype == bf16 else numbers).numpy()
        if self.within_bounds is not None and not self.within_bounds.all():
            array = numpy.ma.array(array, mask=~self.within_bounds.expand(array.shape).numpy())
        text = str(array)
        return ("\n" if "\n" in text else " ").join([str(self.type), text])


class Printed(NamedTuple):
    """A printed value. Its buffer also has the open loops' dimensions, and repeats it along them."""

    type: Type
    buffer: Buffer


class Printout(NamedTuple):
    location: Location
    items: tuple[str | Printed, ...]
    looped: tuple[Dim, ...]
    visited: Buffer | None
    """In loops: which of their positions each row has been at."""

    @property
    def buffers(self) -> list[Buffer]:
        return [x.buffer for x in self.items if isinstance(x, Printed)] + [*filter(None, [self.visited])]

    def lines(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[str]:
        """The printed lines. In a loop, a new one starts where a value without its dimension changes."""
        whole = {buffer: Named(tensors[buffer.name].cpu(), buffer.dims) for buffer in self.buffers}
        visited = whole[self.visited] if self.visited else Named(torch.tensor(True), ())

        def stretches(dim: Dim) -> list[range]:
            lacking = [x for x in self.items if isinstance(x, Printed) and dim not in x.type.dims]
            watched = [_by_position(x, dim) for x in (visited, *(whole[x.buffer] for x in lacking))]
            watched[0] = watched[0] if lacking else watched[0].any(1, keepdim=True)
            changes = torch.cat([x[1:] != x[:-1] for x in watched], 1).any(1).nonzero().flatten() + 1
            return [range(*x) for x in itertools.pairwise([0, *changes.tolist(), len(watched[0])])]

        def shown(item: Printed, tiles: Tiles) -> Shown:
            parts = (_within(x, tiles, item.type.dims) for x in (whole[item.buffer], visited))
            return Shown(item.type, *parts)

        for chosen in itertools.product(*map(stretches, self.looped)) if visited.tensor.any() else ():
            tiles = dict(zip(self.looped, chosen))
            if _within(visited, tiles, visited.dims).any():
                items = [x if isinstance(x, str) else shown(x, tiles) for x in self.items]
                yield line(self.location, tiles, items)


def line(location: Location, tiles: Tiles, items: Sequence[str | Shown]) -> str:
    where = [f"{dim}={tile.start}:{tile.stop}" for dim, tile in tiles.items()]
    return " ".join(map(str, [location, *where, *items]))


def _by_position(x: Named, dim: Dim) -> torch.Tensor:
    """The bytes of `x`, with a row for each position along `dim`."""
    ordered = x.over(union([dim], x.dims))
    size = len(ordered)
    return ordered.flatten().clone().view(u8).view(size, -1) if ordered.numel() else torch.empty(size, 0)


def _within(x: Named, tiles: Tiles, kept: Sequence[Dim]) -> torch.Tensor:
    def part(dim: Dim) -> slice | int:
        if dim not in tiles:
            return slice(None)
        return slice(tiles[dim].start, tiles[dim].stop) if dim in kept else tiles[dim].start

    return Named(x.tensor[tuple(map(part, x.dims))], without(x.dims, without([*tiles], kept))).over(kept)
