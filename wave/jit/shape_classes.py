"""Which calls share a compiled version."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from ..ir.core import Buffer
from ..ir.launch import ALIGNMENT
from ..ir.layout import Dim
from ..ir.shapes import LONGEST_HELD_ROW, Alignment, Shapes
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

Strides = Mapping[Buffer, tuple[int, ...]]


def class_of(size: int) -> _SizeClass:
    return next(size_class for size_class in _CLASSES if size <= size_class.largest)


def shape_class(sizes: Mapping[Dim, int], strides: Strides) -> Hashable:
    units = tuple(tuple(stride == 1 for stride in group) for group in strides.values())
    return tuple(map(class_of, sizes.values())), units


def alignment_of(
    geometry: Geometry, target: Target, revisited: Iterable[Dim], scaled: Iterable[Dim] = ()
) -> Alignment:
    """Of the dynamic dimensions, the kernel passes more than once along the `revisited`.

    The schedule may follow the size of the `scaled`.
    """
    if not target.aligns_vectors:
        return Alignment(ceilings=_ceilings_beside_short_rows(geometry, scaled))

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
    ceilings = {dim: n for dim in revisited if (n := _ceiling(geometry, dim))}
    ceilings |= {dim: power_of_two_above(geometry.sizes[dim]) for dim in scaled}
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
    if not _FEW < size <= LONGEST_HELD_ROW or (strides and 1 not in strides):
        return None
    return max(_LEAST_CEILING * bool(strides), power_of_two_above(size))


def _ceilings_beside_short_rows(geometry: Geometry, scaled: Iterable[Dim]) -> frozenset[tuple[Dim, int]]:
    """Code for long rows would spend most of a short one on its edge.

    The other short dimensions get a ceiling too, or the schedule would prefer them, taking them to be long.
    """
    short = {dim: n for dim in scaled if (n := geometry.sizes[dim]) <= _SHORT_ROW}
    has_rows = any(
        stride == 1 and dim in short and math.prod(geometry.shape(buffer)) >= _MANY_ROWS * short[dim]
        for buffer, strides in geometry.strides.items()
        for dim, stride in zip(buffer.dims, strides)
    )
    return frozenset((dim, power_of_two_above(size)) for dim, size in short.items() if has_rows)


def shapes_for(
    geometry: Geometry,
    target: Target,
    dynamic: Collection[Dim],
    revisited: Iterable[Dim],
    any_stride: bool,
    scaled: Iterable[Dim] = (),
) -> Shapes:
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
        alignment=alignment_of(geometry, target, (dim for dim in revisited if dim in classes), scaled),
    )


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
