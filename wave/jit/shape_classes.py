"""Which calls share a compiled version."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from ..ir.core import Buffer
from ..ir.launch import ALIGNMENT
from ..ir.layout import Dim
from ..ir.shapes import Alignment, Shapes
from ..runtime.geometry import Geometry
from ..targets.target import Target
from ..tracing.size_rules import LARGEST_SIZE


class _SizeClass(NamedTuple):
    largest: int
    typical: int
    """What a version for any size of the class is scheduled for, whichever size came first."""


# From the second last on, a reduction may be worth two launches. In the last, no cache holds a row.
_CLASSES = (
    _SizeClass(0, 0),
    _SizeClass(1, 1),
    _SizeClass(16, 4),
    _SizeClass(1 << 16, 2048),
    _SizeClass(1 << 20, 1 << 18),
    _SizeClass(LARGEST_SIZE, 1 << 24),
)

Strides = Mapping[Buffer, tuple[int, ...]]


def class_of(size: int) -> _SizeClass:
    return next(size_class for size_class in _CLASSES if size <= size_class.largest)


def shape_class(sizes: Mapping[Dim, int], strides: Strides) -> Hashable:
    units = tuple(tuple(stride == 1 for stride in group) for group in strides.values())
    return tuple(map(class_of, sizes.values())), units


def alignment_of(geometry: Geometry, target: Target) -> Alignment:
    if not target.aligns_vectors:
        return Alignment()
    rows = (
        buffer
        for buffer, strides in geometry.strides.items()
        if all(stride == 1 or stride * buffer.dtype.itemsize % ALIGNMENT == 0 for stride in strides)
    )
    return Alignment(frozenset(geometry.misalignments), frozenset(rows))


def shapes_for(geometry: Geometry, target: Target, dynamic: Collection[Dim], any_stride: bool) -> Shapes:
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
        alignment=alignment_of(geometry, target),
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
