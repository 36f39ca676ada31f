"""One run of a kernel's Python function: what the tracer and the interpreter have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..errors import WaveError, user_location
from ..ir.core import Op, union
from ..ir.layout import Dim

LoopBody = Callable[[Sequence[Op]], Sequence[Op]]

_current: ContextVar[Session | None] = ContextVar("session", default=None)


@dataclass(eq=False)
class Scope:
    """The kernel's body, or one run of a loop's."""

    dim: Dim | None = None
    bound_dims: tuple[Dim, ...] = ()
    values: set[Op] = field(default_factory=set)


class Session(ABC):
    def __init__(self, sizes: Mapping[Dim, int], subs: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.subs = subs
        self.scopes = [Scope()]
        self.written_arguments: set[str] = set()

    @abstractmethod
    def execute(self, op: Op) -> None: ...

    @abstractmethod
    def loop(
        self, dim: Dim, bounds: Sequence[Op], step: int | None, init_args: Sequence[Op], body: LoopBody
    ) -> Callable[[int], Op]:
        """Runs the loop. Returns a function from `res_idx` to that result."""

    @abstractmethod
    def describe(self, op: Op) -> str:
        """What `print` shows of a register."""

    def add(self, op: Op) -> Op:
        op = op.replace(location=user_location())
        for operand in op.operands:
            self.check_visible(operand)
        for dim in op.dims:
            self.check_sized(dim)
        self.execute(op)
        self.scopes[-1].values.add(op)
        return op

    def check_sized(self, dim: Dim) -> None:
        if dim not in self.sizes:
            raise WaveError(
                f"dimension {dim} has no size: no tensor argument has it",
                f"Use one of the arguments' dimensions ({', '.join(self.sizes) or 'there are none'}).",
            )

    def check_visible(self, value: Op) -> None:
        for scope in reversed(self.scopes):
            if value in scope.values:
                return
            if scope.dim in value.dims:
                raise WaveError(
                    f"a register with dimension {scope.dim}, made outside the loop over {scope.dim}, "
                    "is used inside it",
                    "Read or compute it inside the loop, where it is the current tile.",
                )
        raise WaveError(
            "a register is used outside the loop or kernel that made it",
            "Carry it out of a loop through init_args, and out of a kernel by returning or writing it.",
        )

    def bound_dims(self, dims: Sequence[Dim] | None = None) -> tuple[Dim, ...]:
        """The dimensions of the per-row bounds on the open loops: over `dims`, or on all of them."""
        return union(*(scope.bound_dims for scope in self.scopes if dims is None or scope.dim in dims))

    @contextmanager
    def inside(self, dim: Dim, bounds: Sequence[Op], iter_args: Sequence[Op]) -> Iterator[None]:
        self.scopes.append(Scope(dim, union(*(bound.dims for bound in bounds)), set(iter_args)))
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
