"""`wave.print`."""

from __future__ import annotations

import builtins
from typing import Any

import sympy

from ..errors import user_location
from ..ir.core import Buffer, Op, Type, union, without
from .accesses import write
from .interpreter import Interpreter
from .memory import memory_of
from .printouts import Printout, line
from .register import wrap
from .session import current
from .values import Traced, as_value


def print(*items: Any) -> None:
    """Prints registers and sizes as they are when the kernel runs, and anything else as text.

    A compiled kernel prints when it has finished. In a loop there is a line for each trip.
    """
    session, location = current(), user_location()
    session.check_not_recording()
    shown = [as_value(x) if isinstance(x, Traced | sympy.Basic) else str(x) for x in items]
    if isinstance(session, Interpreter):
        values = [x if isinstance(x, str) else (x.type, session.value_of(x)) for x in shown]
        builtins.print(line(location, session.open_tiles(), values))
        return
    ops, loops = [x for x in shown if isinstance(x, Op)], [x.dim for x in session.scopes if x.dim]
    looped = union(*(without(loops, op.dims) for op in ops))
    # Under bounds of their own, rows are at different places in a loop.
    types = tuple(Type(union(op.dims, without(session.bound_dims(), looped)), op.dtype) for op in ops)
    name = f"print {len(session.printouts)}"
    buffers = [Buffer(f"{name}.{i}", union(looped, x.dims), x.dtype) for i, x in enumerate(types)]
    for op, buffer in zip(ops, buffers):
        write(wrap(op), memory_of(buffer.name, buffer))
        session.written_arguments.remove(buffer.name)
    in_order = iter(buffers)
    parts = tuple(x if isinstance(x, str) else next(in_order) for x in shown)
    session.printouts.append(Printout(location, parts, looped, types))
