"""`wave.print`."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator
from typing import Any

import sympy

from ..errors import user_location
from ..ir.core import Buffer, Op, Type, union, without
from .accesses import read, write
from .interpreter import Interpreter
from .loops import Results
from .memory import Memory, memory_of
from .printouts import Printed, Printout, Shown, line
from .promotion import Traced
from .register import wrap
from .session import current
from .size_guard import Symbolic
from .values import as_value


def print(*items: Any) -> None:
    """Prints registers, memories and sizes as they are when the kernel runs, and anything else as text.

    A compiled kernel prints when it has finished. In a loop, each line says which positions it is for.
    """
    session, location = current(), user_location()
    session.check_not_recording()
    parts = [*_parts(items)]
    if isinstance(session, Interpreter):
        shown = [x if isinstance(x, str) else Shown(x.type, session.value_of(x)) for x in parts]
        builtins.print(line(location, session.open_tiles(), shown))
        return
    looped, rows = tuple(x.dim for x in session.scopes if x.dim), session.rows()

    def stored(value: Op, name: object) -> Printed:
        # Under per-row bounds, rows visit different positions, so each row keeps its own copy.
        type = Type(union(value.dims, without(rows, looped)), value.dtype)
        buffer = Buffer(f"print {len(session.printouts)}.{name}", union(looped, type.dims), type.dtype)
        write(wrap(value), memory_of(buffer.name, buffer))
        session.written_arguments.remove(buffer.name)
        return Printed(type, buffer)

    visited = stored(as_value(True), "visited").buffer if looped else None
    printed = tuple(x if isinstance(x, str) else stored(x, i) for i, x in enumerate(parts))
    session.printouts.append(Printout(location, printed, looped, visited))


def _parts(items: Iterable[object]) -> Iterator[str | Op]:
    for item in items:
        if isinstance(item, Traced | sympy.Basic | Symbolic | Memory):
            yield as_value(read(item) if isinstance(item, Memory) else item)
        elif isinstance(item, Results | list | tuple) and any(isinstance(x, Traced) for x in item):
            yield from _parts(item)
        else:
            yield str(item)
