"""Which calls share a compiled version."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..analysis.workload import Workload
from ..ir.core import Buffer
from ..ir.launch import ALIGNMENT, round_up
from ..ir.layout import Dim
from ..ir.shapes import LONGEST_HELD_ROW, Alignment, Shapes, contiguous_strides
from ..ops.mma import Mma, own_dims
from ..runtime.geometry import Geometry
from ..schedule.powers import power_of_two_above
from ..targets.target import Target
from ..tracing.size_rules import LARGEST_SIZE


class _SizeClass(NamedTuple):
    largest: int
    typical: int
    """What a version for any size of the class is scheduled for, whichever size came first."""


_FEW = 16  # up to this, a dimension is a handful of rows, such as the tokens in a step of decoding

# Past 2**16, a reduction may be worth two launches. Past 2**20, no cache holds a row.
_CLASSES = (
    _SizeClass(0, 0),
    _SizeClass(1, 1),
    _SizeClass(_FEW, 4),
    _SizeClass(1 << 16, 2048),
    _SizeClass(1 << 20, 1 << 18),
    _SizeClass(LARGEST_SIZE, 1 << 24),
)

_LEAST_CEILING = 256  # shorter rows take few registers anyway, so they share one version
_SHORT_ROW = 128  # on a CPU: two register tiles
_MANY_ROWS = 1 << 10  # fewer short rows take less time than the call does
_SMALL_BYTES = 1 << 31  # a signed 32-bit offset reaches all of a buffer below this

_WORTH_FITTING = 1 << 21  # multiply-adds: a smaller product takes less time than its call
_SHALLOW, _DEEP_BYTES = 256, 4096  # a CPU takes a depth between these in one step, with sums in registers

Strides = Mapping[Buffer, tuple[int, ...]]


class Roles(NamedTuple):
    """What a version's dynamic dimensions are to the kernel, which decides their ceilings."""

    revisited: Collection[Dim] = ()
    """The kernel passes more than once along these."""
    scaled: Collection[Dim] = ()
    """The schedule may follow the size of these."""
    product: Mma | None = None
    """The kernel's product, if all that it has are over the same dimensions."""


def roles_in(workload: Workload, dynamic: Collection[Dim], promised: Collection[Dim]) -> Roles:
    """The `promised` dimensions are those whose one version is to serve the whole class."""
    is_one_kind = len({frozenset(op.space) for op in workload.mmas}) == 1
    return Roles(
        [dim for dim in workload.revisited if dim in dynamic],
        [dim for dim in dynamic if dim not in promised],
        workload.mmas[0] if is_one_kind else None,
    )


def class_of(size: int) -> _SizeClass:
    return next(size_class for size_class in _CLASSES if size <= size_class.largest)


def shape_class(sizes: Mapping[Dim, int], strides: Strides) -> Hashable:
    units = tuple(tuple(stride == 1 for stride in group) for group in strides.values())
    return tuple(map(class_of, sizes.values())), units


def alignment_of(geometry: Geometry, target: Target, roles: Roles) -> Alignment:
    if not target.aligns_vectors:
        ceilings = _ceilings_of_product(geometry, roles) | _ceilings_beside_short_rows(geometry, roles.scaled)
        return Alignment(ceilings=frozenset(ceilings.items()))

    def in_whole_vectors(buffer: Buffer, lengths: Iterable[int]) -> bool:
        return all(n * buffer.dtype.itemsize % ALIGNMENT == 0 for n in lengths)

    rows, whole, small = set(), set(), set()
    for buffer, strides in geometry.strides.items():
        shape = geometry.shape(buffer)
        if in_whole_vectors(buffer, (stride for stride in strides if stride != 1)):
            rows.add(buffer)
            if in_whole_vectors(buffer, (n for n, stride in zip(shape, strides) if stride == 1 and n > 1)):
                whole.add(buffer)
        # Twice the elements, so that a padded copy of the buffer is small too.
        if (
            max(geometry.span(buffer), 2 * math.prod(shape)) * buffer.dtype.itemsize + ALIGNMENT
            < _SMALL_BYTES
        ):
            small.add(buffer)
    ceilings = {dim: n for dim in roles.revisited if (n := _ceiling(geometry, dim))}
    ceilings |= {dim: power_of_two_above(geometry.sizes[dim]) for dim in roles.scaled}
    return Alignment(
        frozenset(geometry.misalignments),
        frozenset(rows),
        frozenset(whole),
        frozenset(small),
        frozenset(ceilings.items()),
    )


def _ceiling(geometry: Geometry, dim: Dim) -> int | None:
    """Of a tensor's rows, or of a dimension that only the kernel's own values have."""
    size = geometry.sizes[dim]
    strides = [own[x.dims.index(dim)] for x, own in geometry.strides.items() if dim in x.dims]
    if not _FEW < size <= class_of(LONGEST_HELD_ROW).largest or (strides and 1 not in strides):
        return None
    return max(_LEAST_CEILING * bool(strides), power_of_two_above(size))


def _ceilings_beside_short_rows(geometry: Geometry, scaled: Iterable[Dim]) -> dict[Dim, int]:
    """Code for long rows would spend most of a short one on its edge.

    The other short dimensions get a ceiling too, or the schedule would prefer them, taking them to be long.
    """
    short = {dim: n for dim in scaled if (n := geometry.sizes[dim]) <= _SHORT_ROW}
    has_rows = any(
        stride == 1 and dim in short and math.prod(geometry.shape(buffer)) >= _MANY_ROWS * short[dim]
        for buffer, strides in geometry.strides.items()
        for dim, stride in zip(buffer.dims, strides)
    )
    return {dim: power_of_two_above(size) for dim, size in short.items() if has_rows}


def _ceilings_of_product(geometry: Geometry, roles: Roles) -> dict[Dim, int]:
    """A short side goes along the vectors, so that the larger factor need not be packed."""
    product, sizes = roles.product, geometry.sizes
    if product is None or math.prod(sizes[dim] for dim in product.space) < _WORTH_FITTING:
        return {}
    scaled = {dim: sizes[dim] for dim in roles.scaled if sizes[dim] > class_of(_FEW).typical}
    sides = [dim for factor in product.inputs for dim in own_dims(product, factor) if dim in scaled]
    ceilings = {dim: _round_size_above(scaled[dim]) for dim in sides if scaled[dim] <= _SHORT_ROW}
    deepest = _DEEP_BYTES // product.inputs[0].dtype.itemsize
    depths = (dim for dim in product.contracted if dim in scaled and scaled[dim] <= deepest)
    return ceilings | {
        dim: max(power_of_two_above(scaled[dim]), _SHALLOW) for dim in depths if scaled[dim] > _FEW // 2
    }


def _round_size_above(size: int) -> int:
    """The least of 6, 8, 12, 16, 24 and so on that holds `size`."""
    return int(round_up(size, power_of_two_above(size) // 4))


def shapes_for(geometry: Geometry, dynamic: Collection[Dim], any_stride: bool) -> Shapes:
    """They take no alignment for granted."""
    sizes, strides = geometry.sizes, geometry.strides
    classes = {dim: class_of(size) for dim, size in sizes.items() if dim in dynamic and size > 1}

    def known(buffer: Buffer) -> tuple[int | None, ...]:
        fixed = not any_stride and not classes.keys() & set(buffer.dims)
        return tuple(
            n if fixed or n == 1 or sizes[dim] <= 1 else None for dim, n in zip(buffer.dims, strides[buffer])
        )

    return Shapes(
        sizes={dim: classes[dim].typical if dim in classes else size for dim, size in sizes.items()},
        dynamic={dim: size_class.largest for dim, size_class in classes.items()},
        strides={buffer: known(buffer) for buffer in strides},
        alignment=Alignment(),
    )


def planned_shapes(geometry: Geometry, dynamic: Collection[Dim]) -> Shapes:
    """Under the option `static`. Strides of 0, and those that follow from the static sizes, are known too."""
    shapes = shapes_for(geometry, dynamic, any_stride=True)

    def known(buffer: Buffer) -> tuple[int | None, ...]:
        packed = contiguous_strides([shapes.static_size(dim) for dim in buffer.dims])
        axes = zip(geometry.strides[buffer], packed, shapes.strides[buffer])
        return tuple(given if given in (usual, 0) else otherwise for given, usual, otherwise in axes)

    return replace(shapes, strides={buffer: known(buffer) for buffer in shapes.strides})


def fits(shapes: Shapes, geometry: Geometry) -> bool:
    """Whether a version of this shape class was compiled for these sizes and strides."""
    strides = (
        pair for buffer, group in geometry.strides.items() for pair in zip(shapes.strides[buffer], group)
    )
    # The class of a dimension that the kernel makes is not in the version's key.
    sizes_fit = all(
        shapes.largest(dim) == (class_of(size).largest if dim in shapes.dynamic else size)
        for dim, size in geometry.sizes.items()
    )
    return sizes_fit and all(known in (None, stride) for known, stride in strides)
