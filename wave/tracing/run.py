"""Runs a kernel's function in a session, and turns what it returns into writes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import WaveError
from ..ir.core import Buffer, Type
from ..ir.launch import Source
from ..ops.leaves import Parameter
from .accesses import read, write
from .habits import explained
from .loops import SeveralResults
from .memory import Memory, check_tables_unchanged, memory_of
from .printouts import Printout
from .promotion import Operand
from .register import Register, wrap
from .session import Session, current
from .signature import Signature
from .size_rules import Rule
from .values import as_value


@dataclass(frozen=True)
class Returned:
    """What a run of the kernel's function tells its caller."""

    buffers: tuple[Buffer, ...]
    """The results, for which each call allocates tensors."""
    as_tuple: bool
    written: frozenset[str]
    """The arguments that the kernel wrote to, by the names that it used."""
    constants: tuple[Buffer, ...]
    rules: tuple[Rule, ...]
    printouts: tuple[Printout, ...] = ()
    bound: tuple[tuple[Buffer, tuple[int, ...]], ...] = ()
    """The constants that each launch is given, with their strides. The others hold their contents."""

    @property
    def printed(self) -> list[Buffer]:
        return [buffer for printout in self.printouts for buffer in printout.buffers]

    def check_silent(self, participle: str) -> None:
        if self.printouts:
            location = self.printouts[0].location
            raise WaveError(f"a kernel that prints cannot be {participle}", "Take wave.print out.", location)

    def pack(self, tensors: Mapping[str, Any]) -> Any:
        """What the call returns, from the tensors by their buffers' names."""
        if self.as_tuple:
            return tuple([tensors[buffer.name] for buffer in self.buffers])
        return tensors[self.buffers[0].name] if self.buffers else None


def run(
    session: Session, signature: Signature, buffers: Mapping[str, Buffer], constexprs: Mapping[str, Any]
) -> Returned:
    with session.active():
        arguments: dict[str, Any] = dict.fromkeys(signature.memories)
        arguments |= {name: memory_of(name, buffer) for name, buffer in buffers.items()}
        session.location = signature.location
        for name, scalar in signature.scalars.items():
            parameter = session.add(Parameter(Type((), scalar.dtype), (), Source("scalar", name)))
            arguments[name] = Register(Operand(parameter, scalar.weak))
        session.location = None
        bound = inspect.BoundArguments(signature.python, arguments | dict(constexprs))
        try:
            returned = signature.function(*bound.args, **bound.kwargs)
        except (TypeError, ValueError, AttributeError) as error:
            if (mistake := explained(error)) is None:
                raise
            raise mistake from None
        check_tables_unchanged(session)
        session.location = signature.location
        written = frozenset(session.written_arguments.difference(x.name for x in session.zeros))
        as_tuple = isinstance(returned, tuple | list | SeveralResults)
        values = returned if as_tuple else [] if returned is None else [returned]
        results: list[Buffer] = []
        try:
            for value in values:
                results.append(_result(value, results))
        except WaveError as error:
            raise error.at(signature.location, f"kernel `{signature.name}` cannot return this: ") from None
        found = tuple(session.constants), tuple(session.rules), tuple(session.printouts)
        return Returned(tuple(results), as_tuple, written, *found)


def _result(value: object, earlier: Sequence[Buffer]) -> Buffer:
    """A memory of the kernel's own is handed out itself, if it has the right shape and is not yet taken."""
    if isinstance(value, Memory) and (made := value._locate()) in current().zeros:
        if len(value.dims) == len(made.dims) and made not in earlier:
            return made
        value = read(value)
    op = as_value(value)
    buffer = Buffer(f"result {len(earlier)}", op.dims, op.dtype)
    write(wrap(op), memory_of(buffer.name, buffer))
    return buffer
