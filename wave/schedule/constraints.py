"""The constraints that users write, and what they ask for once every symbol has its value."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy

from ..errors import Location, WaveError, user_location
from ..ir.layout import Dim
from ..ir.tile_sizes import symbol_names, tile_size

_WIDEST_WAVE = 128  # Vulkan's limit


class _DimConstraint:
    def __init__(self, dim: Any, tile: Any) -> None:
        self._location = user_location()
        self.dim, self.tile = dim, tile
        _name_of(dim)
        tile_size(tile, {}, f"the tile of {dim}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dim}, {self.tile})"


class WorkgroupConstraint(_DimConstraint):
    """Spreads `dim` over the grid in tiles of `tile`. Consecutive workgroups go along `axis` 0."""

    def __init__(self, dim: Any, tile: Any, axis: int | None = None) -> None:
        super().__init__(dim, tile)
        if axis not in (None, 0, 1, 2) or isinstance(axis, bool | float):
            raise WaveError(f"the grid has no axis {axis!r}", "Use 0, 1 or 2, or leave the axis out.")
        self.axis = axis


class WaveConstraint(_DimConstraint):
    """Splits a workgroup's tile of `dim` among its waves. On a CPU they run one after another."""


class TilingConstraint(_DimConstraint):
    """Sets the step of the loops over `dim`."""


class HardwareConstraint:
    """Says what one instruction covers. A target that lacks what is asked for uses what it has."""

    def __init__(
        self,
        threads_per_wave: int | None = None,
        mma_type: Any = None,
        vector_shapes: Mapping[Any, Any] | None = None,
    ) -> None:
        self._location = user_location()
        self.threads_per_wave, self.mma_type = threads_per_wave, mma_type
        lanes = 1 if threads_per_wave is None else tile_size(threads_per_wave, {}, "threads_per_wave") or 1
        if lanes.bit_count() != 1 or lanes > _WIDEST_WAVE:
            raise WaveError(
                f"no GPU has waves of {lanes} threads", "Use 32 or 64, or leave threads_per_wave out."
            )
        self._matrix_shape = None if mma_type is None else _matrix_shape(mma_type)
        if not isinstance(vector_shapes, Mapping | None):
            raise WaveError("vector_shapes must be a dict", "Write vector_shapes={M: 1}.")
        self.vector_shapes = dict(vector_shapes or {})
        for dim, shape in self.vector_shapes.items():
            tile_size(shape, {}, f"the vector shape of {_name_of(dim)}")


def _matrix_shape(mma_type: object) -> tuple[int, int]:
    """The rows and columns of an instruction's result. Its depth follows from the chip and the dtype."""
    name = getattr(mma_type, "name", mma_type)  # of an enum's member
    found = re.search(r"(\d+)x(\d+)x(\d+)", name) if isinstance(name, str) else None
    if found is None or any(int(side).bit_count() != 1 for side in found.groups()):
        raise WaveError(
            f"mma_type {mma_type!r} names no matrix instruction",
            'Give its shape, as in "16x16x16" or "F32_32x32x8_F16", or leave it out.',
        )
    return int(found[1]), int(found[2])


Constraint = WorkgroupConstraint | WaveConstraint | TilingConstraint | HardwareConstraint


class Request(NamedTuple):
    tile: int | None
    """None where a symbol is left open, for the compiler to choose."""
    location: Location


Choices = Mapping[tuple[str, Dim], int]
"""The tuner's tiles, by the name of a table of Requests and a dimension."""


@dataclass(frozen=True)
class Requests:
    workgroups: dict[Dim, Request] = field(default_factory=dict)
    waves: dict[Dim, Request] = field(default_factory=dict)
    steps: dict[Dim, Request] = field(default_factory=dict)
    vector_shapes: dict[Dim, Request] = field(default_factory=dict)
    stages: dict[Dim, Request] = field(default_factory=dict)
    """How deeply a GPU pipelines. Only the tuner asks."""
    unspread: set[Dim] = field(default_factory=set)
    """Dimensions whose workgroup tile is their own size."""
    sizes_used: set[Dim] = field(default_factory=set)
    """Dimensions whose size some tile is computed from."""
    axes: dict[Dim, int] = field(default_factory=dict)
    matrix_shapes: set[tuple[int, int]] = field(default_factory=set)
    """The rows and columns of the matrix instructions that are asked for."""
    choices: Choices = field(default_factory=dict)

    @property
    def dims(self) -> set[Dim]:
        """Those of which the user has said something."""
        tables = self.workgroups, self.waves, self.steps, self.vector_shapes, self.unspread, self.sizes_used
        return set[Dim]().union(*tables)

    def is_open(self, table: str, dim: Dim) -> bool:
        return dim not in tiles_of(getattr(self, table))

    def with_choices_made(self) -> Requests:
        """The tuner's choices as requests, where the user has left the tile open."""
        tables: dict[str, Any] = {table: dict(getattr(self, table)) for table, _ in self.choices}
        for (table, dim), tile in self.choices.items():
            if self.is_open(table, dim):
                tables[table][dim] = Request(tile, user_location())
        return replace(self, **tables)


def tiles_of(requests: Mapping[Dim, Request]) -> dict[Dim, int]:
    return {dim: request.tile for dim, request in requests.items() if request.tile is not None}


def checked_constraints(constraints: object) -> tuple[Constraint, ...]:
    if not isinstance(constraints, list | tuple) or not all(isinstance(c, Constraint) for c in constraints):
        raise WaveError(
            f"{constraints!r} is not a list of constraints",
            "Write @wave.kernel([wave.WorkgroupConstraint(M, 64), ...]).",
        )
    return tuple(constraints)


def checked_subs(subs: object) -> dict[str, int]:
    if not isinstance(subs, Mapping):
        raise WaveError("subs must be a dict", "Write subs={BLOCK_M: 64}.")
    values = {_name_of(symbol): tile_size(value, {}, f"subs[{symbol}]") for symbol, value in subs.items()}
    if name := next((name for name, value in values.items() if value is None), None):
        raise WaveError(f"subs[{name}] is not a number", "Give each symbol an integer, or leave it out.")
    return {name: value for name, value in values.items() if value is not None}


def resolve(
    constraints: Sequence[Constraint],
    subs: Mapping[str, int],
    sizes: Mapping[Dim, int],
    optional: Collection[Dim] = (),
) -> Requests:
    """Constraints on `optional` dimensions are dropped where those have no size."""
    for dim in subs.keys() & sizes.keys():
        if subs[dim] != sizes[dim]:
            raise WaveError(
                f"subs gives {dim} the value {subs[dim]}, but the arguments give it size {sizes[dim]}",
                f"Leave {dim} out of subs: sizes come from the arguments.",
            )
    requests = Requests(axes=_grid_axes(constraints))
    values = {dim: size for dim, size in sizes.items() if size} | dict(subs)

    def record(table: dict[Dim, Request], symbol: Any, spelling: Any, role: str, at: Location) -> None:
        dim = _name_of(symbol)
        if dim not in sizes:
            if dim in optional:
                return
            raise WaveError(
                f"a constraint names {dim}, which is no dimension of the kernel",
                f"Constrain one of {', '.join(sizes)}.",
                at,
            )
        tile = tile_size(spelling, values, f"the {role} of {dim}", at)
        earlier = table[dim].tile if dim in table else None
        if None not in (tile, earlier) and tile != earlier:
            raise WaveError(
                f"the {role} of {dim} is given as both {earlier} and {tile}", "Keep one of the two.", at
            )
        table[dim] = Request(tile or earlier, at)
        requests.sizes_used.update(symbol_names(spelling) & sizes.keys())

    for constraint in constraints:
        at = constraint._location
        if isinstance(constraint, HardwareConstraint):
            requests.matrix_shapes.update(filter(None, [constraint._matrix_shape]))
            for symbol, shape in constraint.vector_shapes.items():
                record(requests.vector_shapes, symbol, shape, "vector shape", at)
        elif isinstance(constraint, TilingConstraint):
            record(requests.steps, constraint.dim, constraint.tile, "step", at)
        elif isinstance(constraint, WaveConstraint):
            record(requests.waves, constraint.dim, constraint.tile, "wave tile", at)
        elif constraint.tile == constraint.dim and _name_of(constraint.dim) in sizes:
            requests.unspread.add(_name_of(constraint.dim))
        else:
            record(requests.workgroups, constraint.dim, constraint.tile, "workgroup tile", at)
    _check_nesting(requests)
    return requests


def requested_step(
    constraints: Sequence[Constraint], subs: Mapping[str, int], dim: Dim, sizes: Mapping[Dim, int]
) -> int | None:
    """For use while a kernel runs, when the dimensions that it has yet to make have no sizes."""
    tilings = [c for c in constraints if isinstance(c, TilingConstraint) and _name_of(c.dim) == dim]
    return tiles_of(resolve(tilings, subs, sizes).steps).get(dim)


def _grid_axes(constraints: Sequence[Constraint]) -> dict[Dim, int]:
    owners: dict[int, Any] = {}
    for constraint in constraints:
        if isinstance(constraint, WorkgroupConstraint) and constraint.axis is not None:
            owner = owners.setdefault(constraint.axis, constraint.dim)
            if owner != constraint.dim:
                raise WaveError(
                    f"{owner} and {constraint.dim} are both spread along axis {constraint.axis} of the grid",
                    "Give each an axis of its own, or leave the axes out.",
                    constraint._location,
                )
    return {_name_of(dim): axis for axis, dim in owners.items()}


def _check_nesting(requests: Requests) -> None:
    if dim := next((dim for dim in requests.workgroups if dim in requests.steps), None):
        raise WaveError(
            f"{dim} is both spread over workgroups and given a loop step",
            f"Keep the TilingConstraint if the kernel loops or reduces over {dim}; else drop it.",
            requests.steps[dim].location,
        )
    workgroups, waves, steps = map(tiles_of, (requests.workgroups, requests.waves, requests.steps))
    for dim, wave in waves.items():
        if workgroups.get(dim, wave) % wave:
            raise WaveError(
                f"the wave tile of {dim}, {wave}, does not divide its workgroup tile, {workgroups[dim]}",
                "Make the workgroup tile a multiple of the wave tile.",
                requests.waves[dim].location,
            )
    for dim, shape in tiles_of(requests.vector_shapes).items():
        tile = (steps | workgroups | waves).get(dim, shape)
        if shape > tile:
            raise WaveError(
                f"the vector shape of {dim}, {shape}, is larger than its tile, {tile}",
                "Make the tile at least as large as what one instruction covers.",
                requests.vector_shapes[dim].location,
            )


def _name_of(symbol: object) -> str:
    if not isinstance(symbol, sympy.Symbol):
        raise WaveError(f"{symbol!r} is not a symbol", 'Use one made with wave.symbols("M N").')
    return str(symbol.name)
