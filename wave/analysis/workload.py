"""What a traced kernel asks of each dimension."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..ir.core import Buffer, Op, Program, union, without
from ..ir.layout import Dim
from ..ir.shapes import Shapes
from ..ops.atomics import commute
from ..ops.elementwise import Broadcast, is_call
from ..ops.indexed import Previous, Take, atomic_of, own_axes, reach
from ..ops.leaves import Index
from ..ops.loop import Reduction
from ..ops.memory import Read, Sorted, Write
from ..ops.mma import Mma, is_reproducible
from ..ops.reduce import Contraction
from ..ops.scan import Scan
from .dependents import cone
from .footprint import Footprint, footprint
from .sites import Site, sites


class Workload:
    def __init__(self, program: Program, sizes: Mapping[Dim, int]) -> None:
        self.sizes = sizes
        self.sites = list(sites(program.body))
        self.dims = union(*(site.space + site.looped for site in self.sites))
        self.loops = [site.op for site in self.sites if isinstance(site.op, Reduction)]
        self.looped = union([loop.body.dim for loop in self.loops if loop.body.dim is not None])
        self.contractions = [site.op for site in self.sites if isinstance(site.op, Contraction)]
        self.contracted = union(*(op.contracted for op in self.contractions))
        mmas = (op for op in self.contractions if isinstance(op, Mma))
        self.mmas = sorted(mmas, key=lambda op: -self.points(op.space))
        self.scanned = union([site.op.dim for site in self.sites if isinstance(site.op, Scan)])
        self.serial = self._serial_dims()
        """Dimensions that workgroups cannot share, each with the reason."""

    def points(self, dims: tuple[Dim, ...]) -> int:
        return math.prod(self.sizes[dim] for dim in dims)

    def work(self, lacking: Dim | None = None) -> int:
        return sum(s.instructions * self.points(s.space) for s in self.sites if lacking not in s.space)

    def work_at(self, site: Site) -> int:
        """Counts the trips of the loops over positions too, whose dimensions no value has."""
        trips = [dim for dim, step in site.steps.items() if step == 1]
        return site.instructions * self.points(union(site.space, trips))

    def footprints(self, shapes: Shapes, kind: Any = Read | Write) -> list[Footprint]:
        return [footprint(site.op, shapes) for site in self.sites if isinstance(site.op, kind)]

    @property
    def summed_in_order(self) -> tuple[Dim, ...]:
        """The dimensions that reproducible products contract."""
        return union(*(op.contracted for op in self.mmas if is_reproducible(op)))

    @property
    def revisited(self) -> tuple[Dim, ...]:
        """The dimensions that a kernel with no product reduces, and then reduces again or writes along.

        One that sorts also comes back to all that it rearranges.
        """
        passes = [site.op.space for site in self.sites if isinstance(site.op, Contraction | Write)]
        again = (dim for dim in self.contracted if sum(dim in space for space in passes) > 1)
        sorts = [site.op for site in self.sites if isinstance(site.op, Sorted)]
        taken = (op for site in self.sites if isinstance(op := site.op, Take) and sorts)
        return () if self.mmas else without(union([*again], *(x.indexing.at for x in taken)), self.scanned)

    @property
    def segmented(self) -> tuple[Dim, ...]:
        """Rows whose ranges in a loop need not meet. In one tile, each would go through all of the others'.

        A product of the rows' own values is worth that risk, as in attention within documents.
        """
        found: list[Dim] = []
        for loop in self.loops:
            products = [op for op in loop.body.walk() if isinstance(op, Mma)]
            multiplied = union(*(x.dims for op in products for x in op.inputs))
            rows = (dim for dim in without(loop.start.dims, multiplied) if dim in loop.stop.dims)
            found += (dim for dim in rows if not _creeps(loop.start, dim))
        return union(found)

    def held_dims(self) -> tuple[Dim, ...]:
        """Dimensions that some loop takes whole in every iteration, such as attention's head width."""
        held: list[Dim] = []
        for loop in self.loops:
            products = [op for op in loop.body.walk() if isinstance(op, Mma)]
            carried = union(*(init.dims for init in loop.init_args))
            held += (
                dim for dim in carried if dim in self.serial or any(dim not in x.space for x in products)
            )
            held += (dim for op in products if loop.body.dim in op.dims for dim in op.contracted)
        return without(union(held), self.looped)

    def widths(self) -> tuple[Dim, ...]:
        """The `held_dims`, and those of the loop that a formula may get where it reduces a product."""
        held, along = [*self.held_dims()], list[Dim]()
        for op in (site.op for site in self.sites if isinstance(site.op, Contraction) and not site.parents):
            for product in (x for x in cone(op.inputs, op.contracted) if isinstance(x, Mma)):
                held += (*product.contracted, *without(op.dims, product.space))
                along += product.dims
        return union(self.held_dims(), without(held, along))

    def _serial_dims(self) -> dict[Dim, str]:
        reasons = dict.fromkeys(self.contracted, "the kernel reduces over it")
        reasons |= dict.fromkeys(self.looped, "the kernel loops over it")
        reasons |= dict.fromkeys(self.scanned, "the kernel scans along it")
        accesses: defaultdict[Buffer, list[Read | Write]] = defaultdict(list)
        observed: set[Buffer] = set()
        for site in self.sites:
            op = site.op
            if isinstance(op, Previous):
                observed.add(op.buffer)
                for dim in without(self.dims, op.dims):
                    reasons.setdefault(dim, f"the result of an atomic on `{op.buffer.name}` lacks it")
            if isinstance(op, Take):
                reasons = dict.fromkeys(op.indexing.at, "the kernel rearranges a value along it") | reasons
            if isinstance(op, Read | Write):
                accesses[op.buffer].append(op)
            if isinstance(op, Write) and not atomic_of(op):
                along = reach(op) + site.sliced
                rows_apart = union(*(loop.bound_dims for loop in site.loops if loop.body.dim in along))
                for dim in without(site.space, reach(op) + rows_apart):
                    reasons.setdefault(dim, f"`{op.buffer.name}` lacks it, and every row of it writes there")
        for buffer, ops in accesses.items():
            if _must_keep_order(ops, buffer in observed):
                # Workgroups stay apart only along what every access takes at its own position.
                apart = [
                    dim
                    for dim, axis in own_axes(ops[0]).items()
                    if all(own_axes(op).get(dim) == axis for op in ops)
                ]
                for dim in without(self.dims, apart):
                    cause = "is not divided along it" if dim in buffer.dims else "lacks it"
                    reasons.setdefault(
                        dim, f"`{buffer.name}` {cause}, and is written and also read or rewritten"
                    )
        return reasons


def _creeps(bound: Op, row: Dim) -> bool:
    """Whether the bound moves by about one position from row to row, as a sliding window's does."""
    return all(
        isinstance(op, Index | Broadcast) or is_call(op, "add", "sub", "maximum", "minimum")
        for op in cone([bound], [row])
    )


def _must_keep_order(accesses: Sequence[Op], is_observed: bool) -> bool:
    """Whether the order of one buffer's accesses matters. `is_observed`: an atomic's result is used."""
    is_free = commute([*map(atomic_of, accesses)]) and not is_observed
    return len(accesses) > 1 and any(op.has_effect for op in accesses) and not is_free
