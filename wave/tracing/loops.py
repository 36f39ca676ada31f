"""`@wave.reduction` and `@wave.loop`: loops over a dimension's tiles or positions, and their results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import sympy

from ..errors import Location, WaveError
from ..ir.core import Op, union, without
from ..ir.dtypes import NAMES, i64
from ..ir.layout import Dim
from ..ir.tile_sizes import tile_size
from ..ops.elementwise import broadcast
from ..ops.loop import TRIPS
from . import dimensions
from .functions import maximum, minimum
from .promotion import Operand, is_integer
from .register import Register, wrap
from .scalar_expressions import is_computable
from .session import LoopHead, Scope, current
from .size_rules import LARGEST_SIZE, fixed_sizes
from .symbols import as_dim
from .tile_counting import Alias, Bound, Event, changed_by_each_tile
from .until import Until
from .values import as_flag, as_operand, as_value, converted, fitted

Decorator = Callable[[Callable[..., Any]], Any]


class Results:
    """The values that a loop carried: index or unpack them."""

    def __init__(self, name: str, count: int, get_result: Callable[[int], Op]) -> None:
        self._name, self._count, self._get_result = name, count, get_result

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Register]:
        return (self[res_idx] for res_idx in range(self._count))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[res_idx] for res_idx in range(self._count)[key])
        if not isinstance(key, int) or not -self._count <= key < self._count:
            raise WaveError(
                f"loop `{self._name}` carries {_values(self._count)}, so it has no result {key!r}",
                "There is one result for each of init_args, counted from 0.",
            )
        return wrap(self._get_result(key % self._count))


class SeveralResults(Results):
    def _refuse(self, *_: object) -> NoReturn:
        raise WaveError(
            f"loop `{self._name}` carries {_values(self._count)}, so it is not itself a value",
            f"Take one of its results, as in {self._name}[0], or unpack them.",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


class SingleResult(Results, Register):
    """The result of a loop that carried one value: a register that can also be indexed."""

    def __init__(self, name: str, get_result: Callable[[int], Op]) -> None:
        Results.__init__(self, name, 1, get_result)
        Register.__init__(self, Operand(get_result(0)))


def reduction(
    dim: Any,
    init_args: Sequence[Any] = (),
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    until: Callable[..., Any] | None = None,
    reverse: bool = False,
) -> Decorator:
    """Runs the decorated function once per tile of `dim`. Its name becomes the loop's results.

    The function takes one argument for each of `init_args` and returns as many. `start` and
    `stop` may be integer registers, so that each row has bounds of its own. `step` makes the
    tile size part of the algorithm; otherwise it belongs to the schedule. `until`, which needs
    a `step`, and `reverse` are those of `wave.loop`.
    """
    if until is not None and step is None:
        raise WaveError(
            "until= is asked once for each tile, but the number of tiles is the schedule's to choose",
            "Give the loop a step=, or use wave.loop.",
        )
    fixed_step = None if step is None else _fixed_step(step)
    return _decorator(_head(dim, start, stop, fixed_step, reverse), init_args, until, by_position=False)


def loop(
    dim: Any,
    init_args: Sequence[Any] = (),
    start: Any = None,
    stop: Any = None,
    until: Callable[..., Any] | None = None,
    reverse: bool = False,
) -> Decorator:
    """Runs the decorated function once per position of `dim`, or `dim` times if that is a count.

    In the function `dim` is gone: reads and writes take the slice at this position, and `index(dim)` is a
    scalar. `until` is a function of the iter_args, asked before each trip. A row for which it holds keeps
    its iter_args and writes nothing more. The rest is as in `wave.reduction`.
    """
    session = current()
    if not isinstance(dim, sympy.Symbol) or (dim.name in session.subs and dim.name not in session.sizes):
        dim = _dim_of_count(dim)
    return _decorator(_head(dim, start, stop, 1, reverse), init_args, until, by_position=True)


def _dim_of_count(count: object) -> Any:
    if inspect.isfunction(count) or isinstance(count, range | tuple | list | str):
        raise WaveError(
            f"wave.loop runs over one dimension or for a count, not over a {type(count).__name__}",
            "Write @wave.loop(T, init_args=[...]), or @wave.loop(10, init_args=[...]).",
        )
    scopes, op = current().scopes, as_operand(count).op
    if not is_integer(op.dtype) or not is_computable(op):
        raise WaveError(
            "a loop's count must be an integer that is known before the kernel runs",
            "Compute it from sizes and int arguments, with //. To limit it by data, add stop= or until=.",
        )
    scopes[-1].counted_loops += 1
    name = TRIPS + ".".join(str(scope.counted_loops) for scope in scopes)
    return dimensions.dim(name, minimum(maximum(wrap(converted(op, i64)), 0), LARGEST_SIZE))


def _head(dim: Any, start: Any, stop: Any, step: int | None, reverse: object) -> LoopHead:
    session, name = current(), as_dim(dim)
    session.check_sized(name)
    session.check_not_recording()
    bounds = [_bound(0 if start is None else start), _bound(dim if stop is None else stop)]
    return LoopHead(name, bounds, step, as_flag(reverse, "reverse"))


def _decorator(head: LoopHead, init_args: object, until: object, by_position: bool) -> Decorator:
    session, name = current(), head.dim
    if not isinstance(init_args, list | tuple | Results):
        raise WaveError("init_args must be a list", "Write init_args=[Register[M, f32](0)].")
    inits = [as_value(init) for init in init_args]
    _check_dims(name, head.bounds, inits)
    ending = None if until is None else Until(until, head, inits)

    def run(function: Callable[..., Any]) -> Any:
        history = session.scopes[-1].history
        history += map(Bound, head.bounds)
        # Whatever its step, a loop over one position has one tile. Other sizes may change without a trace.
        has_one_tile = session.sizes[name] <= 1 and name in fixed_sizes(session.rules)
        body = _Body(function, inits, any_step=head.step is None and not has_one_tile)

        def trip(position: Op, iter_args: Sequence[Op]) -> Sequence[Op]:
            session.scopes[-1].position = position if by_position else None
            return ending.trip(position, iter_args, body) if ending else body(iter_args)

        result_of = session.loop(head, [*inits, ending.init] if ending else inits, trip)
        history += body.first_iteration

        def get_result(res_idx: int) -> Op:
            history.append(Alias(result := result_of(res_idx), body.first_yields[res_idx]))
            return result

        if len(inits) == 1:
            return SingleResult(body.name, get_result)
        return SeveralResults(body.name, len(inits), get_result)

    return run


class _Body:
    """The user's function, checked against the init_args on its way in and out."""

    def __init__(self, function: Callable[..., Any], inits: Sequence[Op], any_step: bool) -> None:
        self.function, self.inits, self.any_step = function, inits, any_step
        self.first_iteration: list[Event] = []
        self.first_yields = inits
        self.name = getattr(function, "__name__", "loop")
        signature = inspect.signature(function)
        self.parameters = list(signature.parameters)
        try:
            signature.bind(*inits)
        except TypeError:
            raise WaveError(
                f"loop `{self.name}` carries {_values(len(inits))} "
                f"but its function takes ({', '.join(self.parameters)})",
                "Give it one parameter for each of init_args.",
            ) from None

    def __call__(self, iter_args: Sequence[Op]) -> list[Op]:
        returned = self.function(*map(wrap, iter_args))
        if not isinstance(returned, tuple | list | Results):
            returned = () if returned is None else (returned,)
        if len(returned) != len(self.inits):
            raise WaveError(
                f"loop `{self.name}` carries {_values(len(self.inits))} but its body returns {len(returned)}",
                f"Return one value for each of init_args: ({', '.join(self.parameters)}).",
                self._return_location(),
            )
        yields = [self._fitted(value, index) for index, value in enumerate(returned)]
        if self.first_yields is self.inits:  # the interpreter comes here for each tile
            scope = current().scopes[-1]
            self.first_iteration = [*map(Alias, iter_args, self.inits), *scope.history]
            self.first_yields = yields
            if self.any_step:
                self._check_tiles_are_not_counted(scope, iter_args)
        return yields

    def _check_tiles_are_not_counted(self, scope: Scope, iter_args: Sequence[Op]) -> None:
        assert scope.dim is not None
        culprit = changed_by_each_tile(scope.dim, scope.history, self.inits, iter_args, self.first_yields)
        if culprit is None:
            return
        what = f"value {culprit}" if isinstance(culprit, int) else f"`{culprit.buffer.name}`"
        raise WaveError(
            f"loop `{self.name}` changes {what} once for each tile of {scope.dim}, whatever the tile holds, "
            "but the number of tiles is the schedule's to choose",
            "Give the loop step=1 to run it once for each position, or do that part outside the loop.",
            self._return_location() if isinstance(culprit, int) else culprit.location,
        )

    def _fitted(self, value: object, index: int) -> Op:
        try:
            init, (op, weak) = self.inits[index], as_operand(value)
            op = fitted(op, init.dtype) if weak else op
        except WaveError as error:
            raise error.at(self._return_location()) from None
        if set(op.dims) != set(init.dims) or op.dtype != init.dtype:
            same_dims = set(op.dims) == set(init.dims)
            raise WaveError(
                f"loop `{self.name}` carries value {index} as {init.type} but its body returns {op.type}",
                f"Cast it with .to({NAMES[init.dtype]}), or change the init_arg's dtype."
                if same_dims
                else "Return each value with the dimensions of its init_arg, in the order of init_args.",
                self._return_location(),
            )
        return op if op.dims == init.dims else current().add(broadcast(op, init.dims))

    def _return_location(self) -> Location | None:
        """Where the function's last statement begins."""
        code = getattr(self.function, "__code__", None)
        if code is None:
            return None
        return Location(code.co_filename, [line for *_, line in code.co_lines() if line][-1])


def _values(count: int) -> str:
    return f"{count} value" + "s" * (count != 1)


def _bound(value: object) -> Op:
    op = as_operand(value).op
    if not is_integer(op.dtype):
        raise WaveError(
            f"a loop's start and stop must be integers, not {NAMES[op.dtype]}",
            "Divide sizes with //, and cast registers with .to(wave.i64).",
        )
    return converted(op, i64)


def _fixed_step(step: object) -> int:
    size = tile_size(step, current().subs, "step")
    if size is None:
        raise WaveError(
            f"step={step} is part of the algorithm, so it needs a fixed value",
            "Use an integer, or give its symbols values in subs=.",
        )
    return size


def _check_dims(dim: Dim, bounds: Sequence[Op], inits: Sequence[Op]) -> None:
    session = current()
    if session.loop_over(dim):
        raise WaveError(
            f"a loop over {dim} is nested in another loop over {dim}",
            f"Inside the outer loop, reductions over {dim} already see its tile. For all of it, use a twin: "
            f'wave.dim("twin", {dim}).',
        )
    rows = union(*(bound.dims for bound in bounds))
    if dim in rows or dim in session.rows():
        raise WaveError(
            f"the loop over {dim} is under bounds that themselves vary along {dim}",
            f"Make the loop over {dim} the outer one, and compute the bounds inside it.",
        )
    for index, init in enumerate(inits):
        if dim in init.dims:
            raise WaveError(
                f"init_arg {index} has dimension {dim}, which the loop runs over",
                f"Carry values without {dim}: reduce over it in the body, or write each tile to memory.",
            )
        if missing := without(rows, init.dims):
            raise WaveError(
                f"the loop's bounds vary along {missing[0]}, but init_arg {index} ({init.type}) does not",
                f"Give every init_arg the dimension {missing[0]}.",
            )
