"""One run of a kernel's Python function: what the tracer and the interpreter have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..errors import Location, WaveError, user_location
from ..ir.core import Buffer, Op, union, without
from ..ir.dtypes import Number
from ..ir.layout import Dim
from ..ir.limits import MOST_DIMS, MOST_NESTED_LOOPS
from ..ops.elementwise import POINTWISE, Broadcast, broadcast
from ..ops.leaves import Index
from ..ops.reduce import Contraction
from .printouts import Printout
from .size_rules import Rule, Sizes
from .tile_counting import Event

LoopBody = Callable[[Op, Sequence[Op]], Sequence[Op]]
"""From a loop's position and its iter_args to its yields."""

_current: ContextVar[Session | None] = ContextVar("session", default=None)


@dataclass(eq=False)
class Scope:
    """The kernel's body, or one run of a loop's."""

    dim: Dim | None = None
    bounds: Sequence[Op] = ()
    values: set[Op] = field(default_factory=set)
    history: list[Event] = field(default_factory=list)
    """What has happened in this scope, in order, for `tile_counting`."""
    position: Op | None = None
    """Set in a loop over positions, whose body lacks its dimension."""
    unfinished: Op | None = None
    """Set in a loop with `until`: the rows that may still write."""
    counted_loops: int = 0
    """How many loops over a count this scope has opened. Each names a dimension after its number."""


class LoopHead(NamedTuple):
    dim: Dim
    bounds: Sequence[Op]
    step: int | None
    reverse: bool


class Inputs(NamedTuple):
    """What a session knows of a call, beside the tensors' contents."""

    sizes: Sizes
    scalars: Mapping[str, Number]
    leading: tuple[Dim, ...]
    """The dimensions that `...` stands for."""
    subs: Mapping[str, int]
    locate_constants: Callable[[Dim], None]
    """Sizes a dimension from the constants that were made outside the kernel and have it."""
    is_outside: Callable[[torch.Tensor], bool] = lambda _: False
    """Whether a tensor is known to be from outside the kernel, where others may write it."""


class Table(NamedTuple):
    """The tensor behind a `wave.constant`."""

    source: torch.Tensor
    tensor: torch.Tensor
    """A view of `source` if that is from outside. Otherwise a copy, since the kernel may reuse its own.

    Where the function may write a GPU tensor from outside, both become a copy: see `copy_tables_in`.
    """
    is_outside: bool
    stamp: int | None
    """For a CPU tensor from outside: a checksum, which shows if the function changes it later."""
    location: Location


class Session(ABC):
    binds_gpu_constants = True
    """Whether a GPU tensor from outside is left in place until the function uses it again."""

    def __init__(self, inputs: Inputs) -> None:
        self.sizes = inputs.sizes.copy()
        _, self.scalars, self.leading, self.subs, self._locate_constants, self.is_outside = inputs
        self.rules: list[Rule] = []
        self.constants: dict[Buffer, Table] = {}
        self.printouts: list[Printout] = []
        self.zeros: list[Buffer] = []
        """The memories that the kernel has made."""
        self.scopes = [Scope()]
        self.written_arguments: set[str] = set()
        self.location: Location | None = None
        """Where ops belong that are made before or after the kernel's function runs."""
        self._recorded: dict[Op, None] = {}

    @abstractmethod
    def execute(self, op: Op) -> None: ...

    @abstractmethod
    def loop(self, head: LoopHead, init_args: Sequence[Op], body: LoopBody) -> Callable[[int], Op]:
        """Runs the loop. Returns a function from `res_idx` to that result."""

    @abstractmethod
    def describe(self, op: Op) -> str:
        """What `print` shows of a register."""

    def add(self, op: Op) -> Op:
        positions = self.positions()
        if isinstance(op, Index) and op.dims[0] in positions:
            return positions[op.dims[0]]
        if isinstance(op, Broadcast):
            op = broadcast(op.source, without(op.dims, [*positions]))
        op = op.replace(location=self.location or user_location())
        for operand in op.operands:
            self.check_visible(operand)
        for dim in op.dims:
            self.check_sized(dim)
        self.check_not_sliced(op.dims)
        if len(op.space) > MOST_DIMS:
            raise WaveError(
                f"this runs over {len(op.space)} dimensions, and the limit is {MOST_DIMS}",
                "Flatten some of the tensors' axes into one.",
            )
        if isinstance(op, Contraction):
            self._check_rows(op)
        self.count()
        if any(operand in self._recorded for operand in op.operands):
            if not isinstance(op, POINTWISE):
                self.check_not_recording()
            self._recorded[op] = None
            return op
        self.execute(op)
        self.scopes[-1].values.add(op)
        self.scopes[-1].history.append(op)
        return op

    def _check_rows(self, op: Contraction) -> None:
        """To reduce a tile over rows, it must be known which of its elements are within their bounds."""
        for scope in self.scopes[1:]:
            rows = union(*(bound.dims for bound in scope.bounds))
            lacking = [without(rows, x.dims) for x in op.operands if scope.dim in x.dims]
            if lacking and all(lacking) and scope.dim not in op.contracted and {*rows} & {*op.contracted}:
                missing = ", ".join(lacking[0])
                raise WaveError(
                    f"the bounds of the loop over {scope.dim} vary along {missing}, which this tile lacks, "
                    f"so it is not clear what to reduce over {', '.join(op.contracted)}",
                    f"Give it {missing} first: add Register[{missing}, x.dtype](0) to it.",
                )

    def count(self) -> None:  # noqa: B027
        """Called before each op is added, for the tracer to limit their number."""

    def require(self, rule: Rule) -> None:
        rule.apply(self.sizes, self.scalars)
        self.rules.append(rule)

    def check_not_recording(self) -> None:
        if self._recorded:
            raise WaveError(
                "the function that combines a scan's values may only work element by element",
                "Reduce, loop, gather and write before or after the scan.",
            )

    def check_sized(self, dim: Dim) -> None:
        if dim not in self.sizes:
            self._locate_constants(dim)
        if dim not in self.sizes:
            raise WaveError(
                f"dimension {dim} has no size: no tensor argument has it",
                f"Use one of the arguments' dimensions ({', '.join(self.sizes) or 'there are none'}), "
                "or make it with wave.dim.",
            )

    def check_visible(self, value: Op) -> None:
        if value in self._recorded:
            return
        for scope in reversed(self.scopes):
            if value in scope.values:
                return
            if scope.dim in value.dims:
                raise WaveError(
                    f"a register with dimension {scope.dim}, made outside the loop over {scope.dim}, "
                    "is used inside it",
                    "Read or compute it inside the loop, where it is the current "
                    + ("tile." if scope.position is None else "slice."),
                )
        raise WaveError(
            "a register is used outside the loop or kernel that made it",
            "Carry it out of a loop through init_args, and out of a kernel by returning or writing it.",
        )

    def bound_dims(self, dims: Sequence[Dim] | None = None) -> tuple[Dim, ...]:
        """The dimensions of the per-row bounds on the open loops: over `dims`, or on all of them."""
        scopes = (scope for scope in self.scopes if dims is None or scope.dim in dims)
        return union(*(bound.dims for scope in scopes for bound in scope.bounds))

    def rows(self) -> tuple[Dim, ...]:
        """The dimensions along which the open loops' bounds or `until` let some rows write and others not."""
        return union(self.bound_dims(), *(x.unfinished.dims for x in self.scopes if x.unfinished))

    def positions(self) -> dict[Dim, Op]:
        """Where each open loop over positions is."""
        return {scope.dim: scope.position for scope in self.scopes if scope.dim and scope.position}

    def check_not_sliced(self, dims: Sequence[Dim]) -> None:
        for dim in self.positions():
            if dim in dims:
                raise WaveError(
                    f"no register has dimension {dim} inside the loop over its positions",
                    f'Leave {dim} out, or use a twin for the whole of it: wave.dim("twin", {dim}).',
                )

    def loop_over(self, dim: Dim) -> Scope | None:
        return next((scope for scope in self.scopes if scope.dim == dim), None)

    @contextmanager
    def recording(self, arguments: Sequence[Op]) -> Iterator[dict[Op, None]]:
        """Yields a dict of `arguments`, to which the ops that depend on them are added and not executed."""
        self.check_not_recording()
        self._recorded = dict.fromkeys(arguments)
        try:
            yield self._recorded
        finally:
            self._recorded = {}

    @contextmanager
    def inside(self, head: LoopHead, arguments: Sequence[Op]) -> Iterator[None]:
        if len(self.scopes) > MOST_NESTED_LOOPS:
            raise WaveError(
                f"loops are nested more than {MOST_NESTED_LOOPS} deep",
                "A reduction needs no loop of its own, and takes several dimensions: dim=(A, B).",
            )
        self.scopes.append(Scope(head.dim, head.bounds, set(arguments)))
        try:
            yield
        finally:
            self.scopes.pop()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def is_tracing() -> bool:
    return _current.get() is not None


def current() -> Session:
    session = _current.get()
    if session is None:
        raise WaveError(
            "this Wave operation is used outside a kernel",
            "Use it in a function decorated with @wave.kernel.",
        )
    return session
