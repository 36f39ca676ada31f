"""Builds blocks op by op, folding, sharing and hoisting as it goes."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field

from ..errors import Location
from .core import Argument, Block, Buffer, Op, RegionOp, Type
from .layout import Dim


@dataclass
class _Scope:
    dim: Dim | None = None
    arguments: list[Op] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    known: dict[Hashable, Op] = field(default_factory=dict)


class Builder:
    """An op that only computes goes to the outermost block in which it means the same, once.

    Effects, regions, and reads of scratch or of `written` buffers are pinned: they stay where they are added.
    """

    def __init__(self, written: Container[Buffer], location: Location | None = None) -> None:
        self.location = location
        self._written = written
        self._scopes = [_Scope()]
        self._depths: dict[Op, int] = {}

    def add(self, op: Op) -> Op:
        simpler = op.simplify()
        if simpler is not op:
            return simpler if simpler in self._depths else self.add(simpler)
        if self.is_pinned(op):
            return self._place(op, len(self._scopes) - 1)
        depth = self._outermost_depth(op)
        known, key = self._scopes[depth].known, op.key()
        if key not in known:
            known[key] = self._place(op, depth)
        return known[key]

    def is_pinned(self, op: Op) -> bool:
        source = op.reads
        changes = source is not None and (source.is_scratch or source in self._written)
        return changes or op.has_effect or isinstance(op, RegionOp)

    def block(
        self, types: Sequence[Type], build: Callable[..., Sequence[Op]], dim: Dim | None = None
    ) -> Block:
        """A nested block. `build` takes its arguments, adds its ops and returns its yields."""
        self._scopes.append(scope := _Scope(dim))
        location = self.location
        yields = tuple(build(*map(self.argument, types)))
        self.location = location
        self._scopes.pop()
        return Block(tuple(scope.ops), tuple(scope.arguments), yields, dim)

    def argument(self, type: Type) -> Op:
        """Gives the innermost open block one more argument."""
        self._scopes[-1].arguments.append(argument := Argument(type, ()))
        self._depths[argument] = len(self._scopes) - 1
        return argument

    def finish(self) -> Block:
        (scope,) = self._scopes
        return Block(tuple(scope.ops))

    def _outermost_depth(self, op: Op) -> int:
        depth = max(map(self._depths.__getitem__, op.operands), default=0)
        for inner in range(len(self._scopes) - 1, depth, -1):
            if self._scopes[inner].dim in op.type.dims:
                return inner
        return depth

    def _place(self, op: Op, depth: int) -> Op:
        if op.location is None and self.location is not None:
            op = op.replace(location=self.location)
        self._scopes[depth].ops.append(op)
        self._depths[op] = depth
        return op
