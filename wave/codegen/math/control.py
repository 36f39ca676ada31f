"""Branches and loops inside a formula. All lanes take them together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir.dtypes import i32
from ..mlir import Value
from .expr import Expr, overridable

State = Sequence[Expr]


def any_lane(mask: Expr) -> Expr:
    if mask.width == 1:
        return mask
    return Expr(mask.out, mask.out.op(f"vector.reduction <or>, {mask} : {mask.type} into i1", mask.dtype, 1))


def if_any(mask: Expr, chosen: Callable[[], State], otherwise: State) -> State:
    """An `scf.if`: the values that `chosen` emits if any lane of `mask` is set, else `otherwise`."""
    return either(any_lane(mask), chosen, lambda: otherwise, otherwise)


def either(
    condition: Expr, chosen: Callable[[], State], otherwise: Callable[[], State], like: State
) -> State:
    """An `scf.if` on a scalar. Both branches emit values of the types of `like`."""
    out, results = condition.out, _fresh(like)
    with out.region(f"{_names(results)} = scf.if {condition} -> ({_types(results)}) {{"):
        out.line(f"scf.yield {_typed(chosen())}")
    with out.region("} else {"):
        out.line(f"scf.yield {_typed(otherwise())}")
    out.line("}")
    return results


def repeat(step: Callable[..., tuple[Expr, State]], initial: State) -> State:
    """Runs `step` on the state once, and again while any lane of the mask it returns is set."""
    out, types = initial[0].out, _types(initial)
    current, carried, results = _fresh(initial), _fresh(initial), _fresh(initial)
    bindings = ", ".join(f"{name} = {value}" for name, value in zip(current, initial))
    with out.region(f"{_names(results)} = scf.while ({bindings}) : ({types}) -> ({types}) {{"):
        unfinished, following = step(*current)
        out.line(f"scf.condition({any_lane(unfinished)}) {_typed(following)}")
    arguments = ", ".join(f"{x}: {x.type}" for x in carried)
    with out.region(f"}} do {{ ^again({arguments}):"):
        out.line(f"scf.yield {_typed(carried)}")
    out.line("}")
    return results


@overridable
def map_lanes(x: Expr, function: Callable[[Expr], State], initial: State) -> State:
    """Replaces `initial` by `function` of each lane of `x`, in a loop so that it is emitted once."""
    if x.width == 1:
        return function(x)
    out = x.out

    def step(lane: Expr, *vectors: Expr) -> tuple[Expr, State]:
        element = out.op(f"llvm.extractelement {x}[{lane} : i32] : {x.type}", x.dtype, 1)
        updated = [
            vector.emit(f"llvm.insertelement {scalar}, {vector}[{lane} : i32] : {vector.type}")
            for scalar, vector in zip(function(Expr(out, element)), vectors)
        ]
        return lane < x.width - 1, [lane + 1, *updated]

    return repeat(step, [Expr(out, out.constant(0, i32)), *initial])[1:]


def _fresh(state: State) -> State:
    return [Expr(x.out, Value(x.out.name(), x.dtype, x.width)) for x in state]


def _names(state: State) -> str:
    return ", ".join(map(str, state))


def _types(state: State) -> str:
    return ", ".join(x.type for x in state)


def _typed(state: State) -> str:
    return f"{_names(state)} : {_types(state)}"
