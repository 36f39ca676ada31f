"""The gradient of a loop with a step: its trips run backwards, each from the state that it began with.

Where all those states together are no larger than an argument or a result, one run of the loop keeps them.
Otherwise it keeps one for each chunk of about sqrt(trips), and each chunk is run again just before it is
run backwards. That takes a third run, and 2 * sqrt(trips) states.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..ir.core import NO_VALUE, Buffer, Op, union, without
from ..ir.dtypes import DType, f64, i1, i64
from ..ir.layout import Dim
from ..ops.elementwise import broadcast, cast, elementwise, is_call, uniform_value
from ..ops.leaves import constant, size
from ..ops.loop import POSITION, Reduction, add_loop, add_results
from ..ops.memory import Write
from ..ops.mma import Mma, mma
from .sweep import Frame, Gradient, wide
from .temporaries import Temporaries


class Trips(Protocol):
    def forwards(self, loop: Reduction, position: Op, state: Sequence[Op], may_exit: bool) -> list[Op]:
        """Computes a trip again, without its effects."""

    def backwards(self, ops: Sequence[Op]) -> None: ...


def trip_count(loop: Reduction) -> Op:
    """An expression for a new dimension's size."""
    return _ceiling(size(loop.body.dim or ""), constant(loop.step or 1, i64))


def _ceiling(a: Op, b: Op) -> Op:
    return elementwise("neg", elementwise("floordiv", elementwise("neg", a), b))


class _Carried(NamedTuple):
    """The gradient of an iter_arg, as the reversed loop carries it."""

    res_idx: int
    value: Op
    exists: Op | None
    """Where it exists, unless that is everywhere in every trip."""


class Recurrence:
    def __init__(self, loop: Reduction, trips: Trips, temporaries: Temporaries) -> None:
        self.loop, self.trips, self.temporaries = loop, trips, temporaries
        self.sweep, self.dim, self.step = temporaries.sweep, loop.body.dim or "", loop.step or 1
        self.rows = union(*(x.dims for x in loop.iter_args))
        self.start, self.stop = (self.sweep.term(self.sweep.new[x]) for x in loop.controls)

    def reverse(self, of_results: Mapping[int, Gradient]) -> None:
        sweep, loop = self.sweep, self.loop
        inits = [sweep.new[x] for x in loop.init_args]
        carried = [
            self._first(i, of_results.get(i)) for i, x in enumerate(loop.iter_args) if x in sweep.active
        ]
        if all(self.sweep.budget.fits((self.dim, *x.dims)) for x in loop.iter_args):
            slots = (
                self.dim if self.step == 1 else self.temporaries.dim(f"trips of {self.dim}", trip_count(loop))
            )
            carried = self._stretch((self.start.op, self.stop.op), inits, slots, sweep.constant(0), carried)
        else:
            carried = self._by_chunks(inits, carried)
        for x in carried:
            sweep.send(loop.init_args[x.res_idx], self._gradient(x), x.value.dims)

    def _by_chunks(self, inits: Sequence[Op], carried: list[_Carried]) -> list[_Carried]:
        sweep, temporaries, trips = self.sweep, self.temporaries, trip_count(self.loop)
        root = cast(elementwise("ceil", elementwise("sqrt", cast(trips, f64))), i64)
        length = elementwise("maximum", root, constant(1, i64))
        slots = temporaries.dim(f"trips in a chunk of {self.dim}", length)
        chunks = temporaries.dim(f"chunks of {self.dim}", _ceiling(trips, length))
        checkpoints, every = self._tapes(chunks), (sweep.constant(0), sweep.add(size(chunks)))

        def first_trip(chunk: Op) -> Op:
            return sweep.apply("mul", chunk, sweep.add(size(slots)))

        def bounds(chunk: Op) -> tuple[Op, Op]:
            first, end = (sweep.term(first_trip(x)) * self.step for x in (chunk, (sweep.term(chunk) + 1).op))
            return first.call("maximum", self.start).op, end.call("minimum", self.stop).op

        def forwards(chunk: Op, *state: Op) -> list[Op]:
            for value, tape in zip(state, checkpoints):
                temporaries.store(value, tape, {chunks: chunk})
            return self._run(
                bounds(chunk), state, lambda position, *x: self.trips.forwards(self.loop, position, x, True)
            )

        def backwards(chunk: Op, carried: list[_Carried]) -> list[_Carried]:
            state = [temporaries.load(tape, {chunks: chunk}) for tape in checkpoints]
            return self._stretch(bounds(chunk), state, slots, first_trip(chunk), carried)

        add_loop(sweep.builder, every, 1, inits, forwards, chunks, self.loop.reverse)
        return self._reversed_loop(chunks, every, 1, (), carried, backwards)

    def _stretch(
        self, bounds: tuple[Op, Op], inits: Sequence[Op], slots: Dim, first_trip: Op, carried: list[_Carried]
    ) -> list[_Carried]:
        """Runs some trips forwards, keeping each one's state, and then backwards."""
        sweep, loop, tapes = self.sweep, self.loop, self._tapes(slots)

        def slot(position: Op) -> dict[Dim, Op]:
            trip = position if self.step == 1 else (sweep.term(position) // self.step).op
            return {slots: trip if slots == self.dim else sweep.apply("sub", trip, first_trip)}

        def forwards(position: Op, *state: Op) -> list[Op]:
            for value, tape in zip(state, tapes):
                self.temporaries.store(value, tape, slot(position))
            reached = position if loop.reverse else (sweep.term(position) + self.step).op
            return [*self.trips.forwards(loop, position, state[:-1], True), reached]

        def backwards(position: Op, carried: list[_Carried]) -> list[_Carried]:
            state = [self.temporaries.load(tape, slot(position)) for tape in tapes]
            self.trips.forwards(loop, position, state, False)
            for x in carried:
                sweep.send(loop.body.yields[x.res_idx], self._gradient(x), x.value.dims)
            self.trips.backwards(loop.body.ops)
            return [self._next(x, sweep.gradients_of(loop.iter_args[x.res_idx])) for x in carried]

        *_, reached = self._run(bounds, [*inits, bounds[loop.reverse]], forwards)
        if loop.early_exit:  # the trips that it left out changed nothing
            start, stop = map(sweep.term, bounds)
            function, limit = ("maximum", start) if loop.reverse else ("minimum", stop)
            reached = limit.call(function, sweep.term(reached)).op
            bounds = (reached, stop.op) if loop.reverse else (start.op, reached)
        own = {*loop.body.ops, *loop.body.arguments}
        return self._reversed_loop(self.dim, bounds, self.step, own, carried, backwards)

    def _run(self, bounds: Sequence[Op], inits: Sequence[Op], body: Callable[..., list[Op]]) -> list[Op]:
        builder = self.sweep.builder
        return add_results(
            builder, add_loop(builder, bounds, self.step, inits, body, self.dim, self.loop.reverse)
        )

    def _tapes(self, slots: Dim) -> list[Buffer]:
        return [
            self.temporaries.memory((slots, *x.dims), x.dtype, is_overwritten=True)
            for x in self.loop.iter_args
        ]

    def _reversed_loop(
        self,
        dim: Dim,
        bounds: Sequence[Op],
        step: int,
        own: Collection[Op],
        carried: list[_Carried],
        trip: Callable[[Op, list[_Carried]], list[_Carried]],
    ) -> list[_Carried]:
        """It also carries a sum for each value from outside that the trips give gradients to."""
        sweep, frame = self.sweep, Frame(own, self.rows)
        sums, products = list[_Carried](), list[tuple[Op, Mma, list[Buffer]]]()

        def body(position: Op, *iter_args: Op) -> list[Op]:
            sweep.frames.append(frame)
            yields = _flat(trip(position, _like(carried, iter_args)))
            sweep.frames.pop()
            for (target, kept), terms in list(frame.outer.items()):
                for term in [x for x in terms if dim == self.dim and self._can_wait(x)]:
                    product = term.value
                    assert isinstance(product, Mma)
                    products.append((target, product, [self._taped(x, position) for x in product.inputs]))
                    terms.remove(term)
                if not terms:
                    del frame.outer[target, kept]
                    continue
                total = sweep.total(terms)
                value = sweep.dense(total, union(kept, target.dims))
                may_be_missing = target in sweep.exposed and (total.conditions or not self.loop.covers_dim)
                exists = sweep.all(total.conditions) if may_be_missing else None
                sums.append(_Carried(len(sums), value, exists))
                for function, x in zip(("add", "or"), _flat(sums[-1:])):
                    yields.append(sweep.apply(function, sweep.builder.argument(x.type), x))
            return yields

        block = sweep.builder.block([POSITION, *(x.type for x in _flat(carried))], body, dim)
        inits = *_flat(carried), *(sweep.filled(0, x.type) for x in _flat(sums))
        loop = sweep.add(Reduction(NO_VALUE, (*bounds, *inits), block, step, reverse=not self.loop.reverse))
        results = add_results(sweep.builder, loop)
        for (target, _), total in zip(frame.outer, _like(sums, results[len(_flat(carried)) :])):
            sweep.send(target, self._gradient(total), total.value.dims)
        for target, product, tapes in products:
            a, b = map(self.temporaries.load, tapes)
            sweep.send(
                target, Gradient(sweep.add(mma(a, b, (dim, *product.contracted), product.dtype))), target.dims
            )
        return _like(carried, results)

    def _can_wait(self, gradient: Gradient) -> bool:
        """A weight's gradient sums over the rows. As one product after the loop, it leaves them parallel."""
        product = gradient.value
        return (
            isinstance(product, Mma)
            and not (gradient.conditions or self.step > 1 or len(self.sweep.frames) > 1)
            and not set(self.rows).isdisjoint(product.contracted)
            and all(
                self.dim not in x.dims and self.sweep.budget.fits((self.dim, *x.dims)) for x in product.inputs
            )
        )

    def _taped(self, value: Op, position: Op) -> Buffer:
        is_whole = self.loop.covers_dim and not self.loop.early_exit
        tape = self.temporaries.memory((self.dim, *value.dims), value.dtype, is_overwritten=is_whole)
        self.temporaries.store(value, tape, {self.dim: position})
        return tape

    def _first(self, res_idx: int, gradient: Gradient | None) -> _Carried:
        sweep, like = self.sweep, self.loop.iter_args[res_idx]
        gradient = gradient or self._none(wide(like.dtype))
        masks = [x for op in self.loop.body.walk() if op in sweep.active for x in _masks_of(op)]
        exists, varying = sweep.all(gradient.conditions), union(*(x.dims for x in masks))
        exists = sweep.spread(exists, [dim for dim in like.dims if dim in varying])
        return _Carried(
            res_idx, sweep.dense(gradient, like.dims), exists if gradient.conditions or masks else None
        )

    def _next(self, old: _Carried, terms: Sequence[Gradient]) -> _Carried:
        sweep, exists = self.sweep, old.exists
        gradient = sweep.total(terms or [self._none(old.value.dtype)])
        if exists is not None:
            dims = exists.dims
            exists = sweep.add(
                broadcast(sweep.all(x for x in gradient.conditions if not without(x.dims, dims)), dims)
            )
        return _Carried(old.res_idx, sweep.dense(gradient, old.value.dims), exists)

    def _none(self, dtype: DType) -> Gradient:
        return Gradient(self.sweep.constant(0, dtype), (self.sweep.constant(False, i1),))

    @staticmethod
    def _gradient(carried: _Carried) -> Gradient:
        return Gradient(carried.value).only_where(*filter(None, [carried.exists]))


def _masks_of(op: Op) -> Sequence[Op]:
    masks = [op.mask] if isinstance(op, Write) else op.operands[: is_call(op, "where")]
    return [x for x in masks if not uniform_value(x)]


def _flat(carried: Sequence[_Carried]) -> list[Op]:
    return [op for x in carried for op in (x.value, x.exists) if op]


def _like(carried: Sequence[_Carried], ops: Sequence[Op]) -> list[_Carried]:
    """The inverse of `_flat`."""
    remaining = iter(ops)
    return [_Carried(x.res_idx, next(remaining), x.exists and next(remaining)) for x in carried]
