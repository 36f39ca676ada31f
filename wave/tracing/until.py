"""A loop's `until=`, written as one more iter_arg and as masks.

    finished = finished | until(x)
    While(~finished)
    write(..., mask=~finished)
    x = where(finished, x, body(x))

`While` lets a workgroup leave once all of its rows are finished.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import WaveError
from ..ir.core import NO_VALUE, Op, union, without
from ..ir.dtypes import i1
from ..ir.layout import Dim
from ..ops.elementwise import broadcast, elementwise
from ..ops.loop import While
from .register import Register, filled, wrap
from .session import LoopHead, current
from .values import as_condition, as_value


class Until:
    def __init__(self, function: Any, head: LoopHead, inits: Sequence[Op]) -> None:
        """Asks the function of the init_args, which tells what the rows are."""
        try:
            inspect.signature(function).bind(*inits)
        except (TypeError, ValueError):
            raise WaveError(
                f"until= must be a function with a parameter for each of the {len(inits)} init_args",
                "Write until=lambda x, count: x < 1.",
            ) from None
        self._function, self._head, history = function, head, current().scopes[-1].history
        known, answer = len(history), self._ask(inits)
        if any(isinstance(op, Op) and op.writes for op in history[known:]):
            raise WaveError("the function of until= writes or prints", "Do that in the loop's body.")
        self._rows = union(without(answer.dims, (head.dim,)), *(bound.dims for bound in head.bounds))
        for index, init in enumerate(inits):
            if missing := without(self._rows, init.dims):
                raise WaveError(
                    f"until= varies along {missing[0]}, but init_arg {index} ({init.type}) does not",
                    f"Give every init_arg the dimension {missing[0]}, or reduce the condition over it.",
                )
        self.init = as_value(_idle_in_outer_loops(self._rows))
        """Of the iter_arg that says which rows are finished, which is the loop's last."""

    def trip(
        self, position: Op, iter_args: Sequence[Op], body: Callable[[Sequence[Op]], Sequence[Op]]
    ) -> list[Op]:
        session, (*carried, was_finished) = current(), iter_args
        holds = self._ask(carried)
        if extra := without(holds.dims, self._rows):
            raise WaveError(
                f"until= varies along {extra[0]}, which the loop runs over",
                f"Reduce the condition over {extra[0]}.",
            )
        is_asked = has_trips_left = wrap(as_value(True))
        if any(bound.dims for bound in self._head.bounds):
            from_start, before_stop = _reaches(self._head.bounds, position, self._head.step or 1)
            start, stop = map(wrap, self._head.bounds)
            is_asked = from_start & before_stop
            has_trips_left = (from_start if self._head.reverse else before_stop) & (start < stop)
        finished = wrap(was_finished) | (wrap(holds) & is_asked)
        session.add(While(NO_VALUE, (as_value(~finished & has_trips_left),)))
        session.scopes[-1].unfinished = as_value(~finished)
        yields = [
            session.add(elementwise("where", as_value(finished), old, new))
            for old, new in zip(carried, body(carried))
        ]
        return [
            session.add(broadcast(x, old.dims)) for x, old in zip([*yields, as_value(finished)], iter_args)
        ]

    def _ask(self, values: Sequence[Op]) -> Op:
        return as_condition(self._function(*map(wrap, values)), "the result of until=")


def _reaches(bounds: Sequence[Op], position: Op, step: int) -> tuple[Register, Register]:
    """For each row: whether the tile at `position` ends after its start, and begins before its stop."""
    start, stop = map(wrap, bounds)
    return start < wrap(position) + step, wrap(position) < stop


def _idle_in_outer_loops(rows: Sequence[Dim]) -> Register:
    """A row that an outer loop has dropped starts as finished. It might hold anything, and never settle."""
    idle = filled(False, rows, i1)
    for scope in current().scopes:
        busy = [wrap(scope.unfinished)] if scope.unfinished else []
        busy += _reaches(scope.bounds, scope.position, 1) if scope.position else ()
        for condition in busy:
            if as_value(condition).dims and not without(as_value(condition).dims, rows):
                idle = idle | ~condition
    return idle
