"""Gradients on their way into a backward, out of it, and through the memories that the kernel makes.

A memory that the kernel writes has a twin for its gradient. A read adds to the twin, and a write takes its
value's gradient from there. What a write replaced gets none, so the write then clears those elements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ..analysis.sites import Site
from ..errors import WaveError
from ..ir.core import Buffer, Op, union, without
from ..ir.dtypes import i1, i32
from ..ir.layout import Dim
from ..ops.elementwise import uniform_value
from ..ops.indexed import Gather, Indexed, atomic_of, indexing_of, reach
from ..ops.memory import Clear, Read, Write
from ..ops.mma import Mma
from .scattering import Scatterer, is_one_to_one
from .sweep import Gradient, wide
from .terms import Term
from .windows import collected


class Memories:
    def __init__(
        self,
        scatterer: Scatterer,
        arguments: Collection[Buffer],
        seeds: Mapping[Buffer, Buffer],
        longest_first: Sequence[Dim],
    ) -> None:
        """`seeds` has, for each result that has a gradient, the backward's argument that holds it."""
        self.scatterer, self.temporaries, self.sweep = scatterer, scatterer.temporaries, scatterer.sweep
        self.arguments, self.seeds, self.longest_first = arguments, seeds, longest_first
        self.reads, self.writes = defaultdict[Buffer, list[Site]](list), defaultdict[Buffer, list[Site]](list)
        for op, site in self.sweep.sites.items():
            if isinstance(op, Read) and op in self.sweep.active:
                self.reads[op.buffer].append(site)
            elif isinstance(op, Write) and not isinstance(op, Clear):
                self.writes[op.buffer].append(site)
        self.twins: dict[Buffer, Buffer] = {}
        self.reached: dict[Buffer, Buffer] = {}
        """For some twins, where the gradient exists so far."""
        self.whole: defaultdict[Buffer, list[Gradient]] = defaultdict(list)
        """For each argument, the gradients that are values, and need no memory."""

    def matters(self, write: Op) -> bool:
        """Whether a gradient may reach this write, or one that it replaces."""
        buffer = write.writes
        is_reached = buffer in self.seeds or bool(buffer and self.reads[buffer])
        return is_reached and buffer not in self.arguments and not isinstance(write, Clear)

    def begin(self) -> None:
        """Makes a twin for each memory whose gradient changes as the sweep goes back."""
        for buffer, sites in self.writes.items():
            first, *later = sites
            is_sole = not atomic_of(first.op) and is_one_to_one(first)
            replacing = (x for x in (later if is_sole else sites) if atomic_of(x.op) != "add")
            if self.matters(first.op) and (self.reads[buffer] or any(replacing)):
                self.twins[buffer] = self.temporaries.memory(buffer.dims, wide(buffer.dtype))
                if buffer in self.seeds:
                    self.temporaries.store(self.temporaries.load(self.seeds[buffer]), self.twins[buffer])
                elif any(x.op.operands[0] in self.sweep.exposed for x in sites):
                    self.reached[buffer] = self.temporaries.memory(buffer.dims, i1)

    def reverse_write(self, op: Write) -> None:
        sweep, buffer, indexing, at = self.sweep, op.buffer, indexing_of(op), self._positions(op)
        if atomic_of(op) not in (None, "add"):
            raise WaveError(
                "no gradient flows through an atomic exchange",
                "Attach a backward with register_backward, or use wave.write.",
                op.location,
            )
        mask, twin = sweep.new[op.mask], self.twins.get(buffer)
        if not atomic_of(op):  # rows that all write one value to one element count once
            mask = self._in_reach(op, mask, op.value.dims)
        found = self.temporaries.gather(self._in_range(op), twin or self.seeds[buffer], indexing, at)
        gradient = sweep.widened(Gradient(found), buffer.dtype).only_where(mask)
        if flags := self.reached.get(buffer):
            gradient = gradient.only_where(self.temporaries.gather(self._in_range(op), flags, indexing, at))
        sweep.send(op.value, gradient, union(found.dims, mask.dims, op.value.dims))
        if twin and not atomic_of(op):
            self.temporaries.scatter(sweep.constant(0, twin.dtype), mask, twin, indexing, at)

    def reverse_extreme(self, op: Write, before: Op, after: Op) -> None:
        """All that equal the new extreme share its gradient, the element's old value included."""
        sweep, temporaries, twin = self.sweep, self.temporaries, self.twins[op.buffer]
        mask, place = sweep.new[op.mask], (indexing_of(op), self._positions(op))
        value, old, new = (
            sweep.term(sweep.converted(sweep.new[x], twin.dtype)) for x in (op.value, before, after)
        )
        wins, stays = (sweep.term(sweep.converted((x == new).op, twin.dtype)) for x in (value, old))

        def taken_from(buffer: Buffer) -> Term:
            found = temporaries.gather(self._in_range(op), buffer, *place)
            temporaries.scatter(sweep.constant(0, buffer.dtype), self._in_reach(op, mask, ()), buffer, *place)
            return sweep.term(sweep.converted(found, twin.dtype))

        def count(condition: Op) -> Term:
            counts = temporaries.memory(twin.dims, i32)
            temporaries.scatter(sweep.spread(condition, op.space), mask, counts, *place, atomic="add")
            return taken_from(counts)

        share = taken_from(twin) / (count((value == new).op) + stays)
        sweep.send(op.value, Gradient((share * wins).op).only_where(mask), op.space)
        kept = share * stays / count(sweep.all(()))  # each value that was sent gives back its part
        temporaries.scatter(sweep.spread(kept.op, op.space), mask, twin, *place, atomic="add")

    def reverse_read(self, op: Read, gradient: Gradient) -> None:
        sweep, buffer, site = self.sweep, op.buffer, self.sweep.sites[op]
        if buffer in self.arguments and buffer in self.writes:
            raise WaveError(
                f"`{buffer.name}` is written and read again, and no gradient flows through a write",
                "Keep the value in a register, or in a memory from wave.zeros.",
                op.location,
            )
        if buffer in self.arguments and self._is_whole(site):
            self.whole[buffer].append(gradient)
            return
        if isinstance(op, Gather) and (whole := self._collected(op, gradient)):
            self.whole[buffer].append(whole)
            return
        indexing, at = indexing_of(op), self._positions(op)
        in_range = sweep.new[op.mask] if isinstance(op, Gather) else sweep.all(())
        if buffer in self.arguments and self._is_alone(site):
            is_only = len(self.reads[buffer]) == 1
            dtype = buffer.dtype if is_only else wide(buffer.dtype)
            twin = self.twins[buffer] = self.temporaries.memory(buffer.dims, dtype, self._covers(site))
            self.temporaries.scatter(sweep.masked(*gradient), in_range, twin, indexing, at)
            return
        if buffer not in self.twins:
            self.twins[buffer] = self.temporaries.memory(buffer.dims, wide(buffer.dtype))
        if self._is_whole(site) and not gradient.conditions:
            self.reached.pop(buffer, None)
        elif flags := self.reached.get(buffer):
            self.scatterer.mark(gradient, in_range, flags, indexing, at)
        self.scatterer.add(gradient, site, in_range, self.twins[buffer], indexing, at)

    def gradient_of(self, argument: Buffer, name: str) -> Buffer:
        """The result that holds the argument's gradient."""
        sweep, twin, terms = self.sweep, self.twins.get(argument), self.whole[argument]
        if twin and not terms and twin.dtype == argument.dtype:
            return twin
        terms = [*terms, Gradient(self.temporaries.load(twin))] if twin else terms
        total = sweep.masked(*sweep.total(terms)) if terms else sweep.constant(0, argument.dtype)
        self.temporaries.store(total, result := Buffer(name, argument.dims, argument.dtype))
        return result

    def _collected(self, op: Gather, gradient: Gradient) -> Gradient | None:
        """A product that a plain write can put in its place is best left as it is."""
        site = self.sweep.sites[op]
        if (
            site.parents
            or op.buffer not in self.arguments
            or (isinstance(gradient.value, Mma) and self._is_alone(site))
        ):
            return None
        return collected(self.sweep, op, gradient, self.longest_first)

    def _in_reach(self, op: Write, mask: Op, kept: Sequence[Dim]) -> Op:
        """Whether the mask holds anywhere along what neither moves the address nor is `kept`."""
        rows = without(mask.dims, union(reach(op), kept))
        return self.sweep.any(mask, rows) if rows else mask

    def _positions(self, op: Read | Write) -> dict[Dim, Op]:
        return {dim: self.sweep.new[x] for dim, x in op.positions.items()} if isinstance(op, Indexed) else {}

    def _in_range(self, op: Write) -> Op:
        sliced = self.sweep.sites[op].sliced
        return self.sweep.all(
            self.sweep.is_within(x, dim) for dim, x in self._positions(op).items() if dim not in sliced
        )

    def _is_whole(self, site: Site) -> bool:
        return not site.parents and not isinstance(site.op, Indexed)

    def _is_alone(self, site: Site) -> bool:
        """Whether each element of the twin gets one value at most."""
        assert site.op.reads
        others = (x for x in self.reads[site.op.reads] if x is not site and not self._is_whole(x))
        return not any(others) and is_one_to_one(site)

    def _covers(self, site: Site) -> bool:
        """Whether an access that is one to one reaches every element."""
        op = site.op
        assert isinstance(op, Read)
        is_unmasked = not isinstance(op, Gather) or uniform_value(op.mask)
        loops = (x.covers_dim and not x.early_exit and x.body.dim in indexing_of(op).dims for x in site.loops)
        return bool(is_unmasked) and site.sliced == indexing_of(op).at and all(loops)
