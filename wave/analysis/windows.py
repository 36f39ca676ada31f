"""Finds the windows that slide over a tensor, as a convolution's or a pooling's do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ..ir.core import postorder
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.elementwise import POINTWISE
from ..ops.indexed import Indexed
from ..ops.leaves import constant_value
from ..ops.memory import Stage
from ..ops.reduce import Contraction


class Window(NamedTuple):
    """A dimension whose positions are `fine + ratio * coarse`, and whose tile covers theirs."""

    fine: Dim
    coarse: Dim
    ratio: int

    @property
    def name(self) -> Dim:
        return f"{self.fine} + {self.ratio} {self.coarse}"

    @property
    def strides(self) -> dict[Dim, int]:
        return {self.fine: 1, self.coarse: self.ratio}

    def span(self, length_of: Callable[[Dim], Any]) -> Any:
        return length_of(self.fine) + (length_of(self.coarse) - 1) * self.ratio


def overlaps(op: Indexed, shapes: Shapes) -> Iterator[Window]:
    """The pairs of dimensions that move one position, and reach some elements in several ways."""
    for axis in op.indexing.at:
        strides = {
            dim: int(constant_value(x) or 0) for (along, dim), x in op.strides.items() if along == axis
        }
        dims = sorted((dim for dim in strides if shapes.largest(dim) > 1), key=strides.__getitem__)
        if len(dims) == 2 and strides[dims[0]] > 0 and strides[dims[1]] % strides[dims[0]] == 0:
            window = Window(dims[0], dims[1], strides[dims[1]] // strides[dims[0]])
            if window.ratio < shapes.largest(window.fine):
                yield window


def sliding_windows(op: Contraction, shapes: Shapes) -> list[Window]:
    """The `folded_windows`, where only their overlap uses an element twice."""
    return folded_windows(op, shapes, {dim for dim in op.dims if shapes.largest(dim) > 1})


def folded_windows(op: Contraction, shapes: Shapes, having: Collection[Dim] = ()) -> list[Window]:
    """Those whose fine dimension the op folds, in the inputs that have all of those dimensions."""
    found: list[Window] = []
    for x in postorder(op.inputs, lambda x: type(x) is not Stage and not isinstance(x, POINTWISE)):
        for window in overlaps(x, shapes) if isinstance(x, Indexed) and {*having} <= {*x.dims} else ():
            if window.ratio == 1 and window.coarse in op.contracted:
                window = Window(window.coarse, window.fine, 1)
            if window.fine in op.contracted and window.coarse in op.dims:
                found.append(window)
    return found
