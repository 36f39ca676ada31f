"""Copies what overlapping windows read, once, instead of once for each window.

`read(x, at={W: 2 * index(OW) + index(KW)})` depends on OW and KW only through that sum. The sum
becomes a dimension; the read, with its range check and fill, is staged along it; and the windows are
taken from there by strides, with no mask.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ....analysis.footprint import main_unit_dim
from ....analysis.sites import Site, sites
from ....analysis.windows import Window, overlaps
from ....ir.core import Op, Program, RegionOp, Type, postorder, union, without
from ....ir.dtypes import i1, i64
from ....ir.layout import Dim
from ....ops.elementwise import POINTWISE, Broadcast, Elementwise, cast
from ....ops.indexed import Gather, Take, plain_indexing
from ....ops.leaves import Index, constant, constant_value
from ....ops.memory import Stage
from ....ops.mma import Mma
from ....passes.base import PlannedPass
from ....passes.canonicalize import remove_dead_code
from ..schedule.plan import CpuPlan


def stage_windows(program: Program, plan: CpuPlan) -> tuple[Program, CpuPlan]:
    """The plan gains the new dimensions."""
    rewriter = _Windows(remove_dead_code(program), plan)
    return (remove_dead_code(rewriter.run()), rewriter.plan) if rewriter.roots else (program, plan)


class _Windows(PlannedPass[CpuPlan]):
    def __init__(self, program: Program, plan: CpuPlan) -> None:
        super().__init__(program, plan)
        self.users: defaultdict[Op, list[Op]] = defaultdict(list)
        for op in program.body.walk():
            for operand in (*op.operands, *(op.body.yields if isinstance(op, RegionOp) else ())):
                self.users[operand].append(op)
        self.roots: dict[Op, list[Window]] = {}
        """The last value after each such read that is still a function of the sums."""
        for site in sites(program.body):
            # Along a diagonal, several axes have the same window.
            found = {frozenset(window.strides): window for window in self._overlaps(site)}
            windows = [window for window in found.values() if self._follows_sum(site.op, window)]
            if windows:
                self.roots[self._last(site.op, windows)] = windows

    def rewrite(self, op: Op) -> Op:
        value = new = self.copy(op)
        # Where two such reads meet, the first is by now a Take.
        if op not in self.roots or not all(self._follows_sum(new, window) for window in self.roots[op]):
            return new
        add, windows, plan = self.add, self.roots[op], self.plan
        for window in windows:
            value, plan = self._along(value, window), _with_window(plan, window)
        extents = plan.extents(plan.steps)
        if not plan.fits_cache(value, extents):
            return new
        self.plan = plan
        gathers = (x for x in postorder([value], lambda x: isinstance(x, Gather)) if isinstance(x, Gather))
        along = main_unit_dim(gathers, plan.shapes)
        (user, *others) = self.users[op]
        if isinstance(user, Mma) and not others:
            dot = plan.dot(user)
            if dot is None:
                value = add(cast(value, user.dtype))
            elif dot[1].dim in value.dims and plan.vector_dim_of(user) not in op.dims:
                along = dot[1].dim
        strides = {(w.name, dim): stride for w in windows for dim, stride in w.strides.items()}
        indexing = plain_indexing(value.dims, [w.name for w in windows])._replace(strides=tuple(strides))
        numbers = (self.constant(n) for n in (*[0] * len(windows), *strides.values()))
        stage = add(Stage(value.type, (value,), along=None if along in plan.resident else along))
        return add(Take(op.type.as_dtype(value.dtype), (stage, self.constant(True, i1), *numbers), indexing))

    def _overlaps(self, site: Site) -> Iterator[Window]:
        for window in overlaps(site.op, self.plan.shapes) if isinstance(site.op, Gather) else ():
            if not any(dim in site.looped or self.plan.capacity(dim, {}) is None for dim in window.strides):
                yield window

    def _follows_sum(self, value: Op, window: Window) -> bool:
        """Whether the value depends on the two dimensions only by their sum, and can be computed again."""
        return _drift(value, window) == 0 and not any(map(self.builder.is_pinned, _varying(value, window)))

    def _last(self, value: Op, windows: Sequence[Window]) -> Op:
        while len(self.users[value]) == 1:
            (user,) = self.users[value]
            same_size = isinstance(user, POINTWISE) and len(user.dims) == len(value.dims)
            if not same_size or not all(self._follows_sum(user, window) for window in windows):
                break
            value = user
        return value

    def _along(self, root: Op, window: Window) -> Op:
        """`root` where the coarse position is 0 and the fine one is the sum."""
        done: dict[Op, Op] = {}
        for op in _varying(root, window):
            dims = tuple(
                window.name if dim == window.fine else dim for dim in without(op.dims, (window.coarse,))
            )
            new = op.replace(type=Type(dims, op.dtype), operands=tuple(done.get(x, x) for x in op.operands))
            if isinstance(new, Gather):
                strides = {
                    (axis, window.name if dim == window.fine else dim): stride
                    for (axis, dim), stride in new.strides.items()
                    if dim != window.coarse
                }
                new = new.replace(strides=strides, indexing=new.indexing._replace(strides=tuple(strides)))
            done[op] = self.add(constant(0, op.dtype) if isinstance(op, Index) and not dims else new)
        return done[root]


def _with_window(plan: CpuPlan, window: Window) -> CpuPlan:
    shapes, name = plan.shapes, window.name
    is_dynamic = window.strides.keys() & shapes.dynamic.keys()
    shapes = replace(
        shapes,
        sizes={**shapes.sizes, name: window.span(shapes.sizes.__getitem__)},
        dynamic={**shapes.dynamic, **({name: window.span(shapes.largest)} if is_dynamic else {})},
    )
    vector_dims = union(*((dim, name) if dim in window.strides else (dim,) for dim in plan.vector_dims))
    return replace(plan, shapes=shapes, vector_dims=vector_dims, windows=(*plan.windows, window))


def _varying(root: Op, window: Window) -> list[Op]:
    def is_fixed(op: Op) -> bool:
        return window.strides.keys().isdisjoint(op.dims)

    return [op for op in postorder([root], is_fixed) if not is_fixed(op)]


def _drift(root: Op, window: Window) -> int | None:
    """What `root` gains from a coarse step forward and as many fine ones back; None unless a constant."""
    steps, drifts = {window.coarse: 1, window.fine: -window.ratio}, dict[Op, int]()
    for op in _varying(root, window):
        of = [drifts.get(x, 0) for x in op.operands]
        function = op.function if isinstance(op, Elementwise) and op.dtype == i64 else None
        factors = [int(n) for n in map(constant_value, op.operands) if function == "mul" and n is not None]
        if isinstance(op, Index):
            drifts[op] = steps[op.dims[0]]
        elif isinstance(op, Broadcast) or function == "add" or factors:
            drifts[op] = sum(of) * math.prod(factors)
        elif function == "sub":
            drifts[op] = of[0] - of[1]
        elif not any(of) and (isinstance(op, POINTWISE) or _stays(op, steps)):
            drifts[op] = 0
        else:
            return None
    return drifts[root]


def _stays(op: Op, steps: dict[Dim, int]) -> bool:
    """Whether `op` is a gather that those steps do not move."""
    if not isinstance(op, Gather) or steps.keys() & set(op.indexing.own):
        return False
    moves: Counter[Dim] = Counter()
    for (axis, dim), stride in op.strides.items():
        if dim in steps:
            if (known := constant_value(stride)) is None:
                return False
            moves[axis] += int(known) * steps[dim]
    return not any(moves.values())
