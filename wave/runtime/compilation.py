"""What the compiler leaves for the runtime: all that running a kernel takes, and all that is saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.core import Buffer
from ..ir.layout import Dim
from ..ir.shapes import Alignment
from ..targets.target import Target
from ..tracing.run import Returned
from .geometry import Geometry, Groups
from .launcher import Launcher


class Compilation(NamedTuple):
    target: Target
    returned: Returned
    alignment: Alignment
    launchers: Sequence[Launcher]

    partials: Sequence[Buffer]
    """The buffers that a launch leaves for later ones."""

    more_sizes: Mapping[Dim, int]
    """The sizes of the dimensions that the compiler made."""

    filled: frozenset[Buffer]
    """The buffers that are written in order, and not scattered to."""

    joined: Groups
    """The code sees a call's geometry with these joined."""


class Admission(NamedTuple):
    """The calls that a version's code is right for."""

    buffers: Mapping[str, Buffer]
    constexprs: Mapping[str, Any]
    sizes: Mapping[Dim, range]

    strides: Mapping[Buffer, tuple[int | None, ...]]
    """None is any stride but 1."""

    def misfit(self, geometry: Geometry) -> str | None:
        """How a call with these buffers differs from those admitted, if it does."""
        for dim, size in geometry.sizes.items():
            if size not in (sizes := self.sizes[dim]):
                span = f"{sizes[0]} to {sizes[-1]}" if sizes[0] < sizes[-1] else sizes[0]
                return f"{dim} of size {span}, not {size}"
        for buffer, strides in geometry.strides.items():
            axes = [*zip(buffer.dims, self.strides[buffer], strides)]
            # Where a row has one element, rows are 1 apart. Code for any stride is right for that.
            has_rows = not any(known == 1 and geometry.sizes[dim] == 1 for dim, known, _ in axes)
            for dim, known, stride in axes:
                if geometry.sizes[dim] > 1 and (
                    has_rows and stride == 1 if known is None else stride != known
                ):
                    wanted = "other than 1" if known is None else f"of {known}"
                    return f"a stride {wanted} along {dim} of `{buffer.name}`, not {stride}"
        return None
