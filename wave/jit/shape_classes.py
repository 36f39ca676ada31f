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
_SMALL_BYTES = 1 << 31  # a signed 32-bit offset reaches all of a buffer below this

Strides = Mapping[Buffer, tuple[int, ...]]


def class_of(size: int) -> _SizeClass:
    return next(size_class for size_class in _CLASSES if size <= size_class.largest)


def shape_class(sizes: Mapping[Dim, int], strides: Strides) -> Hashable:
    units = tuple(tuple(stride == 1 for stride in group) for group in strides.values())
    return tuple(map(class_of, sizes.values())), units


def alignment_of(geometry: Geometry, target: Target, revisited: Iterable[Dim]) -> Alignment:
    """`revisited` are the dynamic dimensions along which the kernel passes more than once."""
    if not target.aligns_vectors:
        return Alignment()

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
    ceilings = frozenset(
        (dim, max(_LEAST_CEILING, 1 << (size - 1).bit_length()))
        for dim in revisited
        if _FEW < (size := geometry.sizes[dim]) <= LONGEST_HELD_ROW
        and any(dim in b.dims and strides[b.dims.index(dim)] == 1 for b, strides in geometry.strides.items())
    )
    return Alignment(
        frozenset(geometry.misalignments), frozenset(rows), frozenset(whole), frozenset(small), ceilings
    )


def shapes_for(
    geometry: Geometry, target: Target, dynamic: Collection[Dim], revisited: Iterable[Dim], any_stride: bool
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
        alignment=alignment_of(geometry, target, (dim for dim in revisited if dim in classes)),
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
