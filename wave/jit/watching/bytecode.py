"""The ways in which a function's code can reach values that it did not make.

`layer.options["gain"] * 2` reaches one value: from the name `layer`, by an attribute and then an item.
Whatever follows a path may do anything with the value at its end. So an instruction that is unknown here
only ends a path early, and more is watched than need be.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from operator import getitem
from types import CodeType
from typing import Any, NamedTuple

Step = tuple[Callable[[Any, Any], Any], Any]

# Attributes that lead from an object to more than the paths show.
_REFLECTION = frozenset(
    {"__builtins__", "__closure__", "__globals__", "__self__", "__subclasses__"}
    | {"f_back", "f_globals", "f_locals"}
)


class Path(NamedTuple):
    name: str
    is_global: bool
    """If False, the name is a parameter or a variable of an enclosing function."""
    steps: tuple[Step, ...]


class Reach(NamedTuple):
    paths: tuple[Path, ...]
    imports: frozenset[str]
    """A relative import is `.`."""
    names: frozenset[str]
    """The names of globals and attributes, and all strings, since `getattr` may use one as a name."""

    @property
    def reflects(self) -> bool:
        return not self.names.isdisjoint(_REFLECTION)


@lru_cache(maxsize=1024)
def reach_of(code: CodeType) -> Reach:
    """What the code can reach, with the functions that it defines."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    paths = [*_paths(instructions, (*code.co_cellvars, *code.co_freevars))]
    imports = {
        x.argval if instructions[i - 2].argval == 0 else "."
        for i, x in enumerate(instructions)
        if x.opname == "IMPORT_NAME"
    }
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    for nested in (x for x in code.co_consts if isinstance(x, CodeType)):
        inner = reach_of(nested)
        paths += (path for path in inner.paths if path.is_global or path.name in nested.co_freevars)
        imports |= inner.imports
        names |= inner.names
    return Reach(tuple(dict.fromkeys(paths)), frozenset(imports), frozenset(names))


def _paths(instructions: Sequence[dis.Instruction], cells: Container[str]) -> Iterator[Path]:
    for i, x in enumerate(instructions):
        if "LOAD" not in x.opname or x.opname == "LOAD_CLOSURE":
            continue
        if x.opcode in dis.hasname and "ATTR" not in x.opname and "METHOD" not in x.opname:
            yield Path(x.argval, True, _steps(instructions, i + 1))
        elif x.opcode in dis.haslocal or x.opcode in dis.hasfree:
            # From Python 3.13, one instruction may load two variables, and LOAD_FAST also makes closures.
            names = x.argval if isinstance(x.argval, tuple) else (x.argval,)
            for place, name in enumerate(names, 1):
                if "FAST" not in x.opname or name not in cells:
                    yield Path(name, False, _steps(instructions, i + 1) if place == len(names) else ())


def _steps(instructions: Sequence[dis.Instruction], start: int) -> tuple[Step, ...]:
    steps: list[Step] = []
    while True:
        first, *rest = instructions[start : start + 2]
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append((getattr, first.argval))
            start += 1
        elif (
            first.opname == "LOAD_CONST"
            and type(first.argval) in (int, str)
            and rest[0].opname == "BINARY_SUBSCR"
        ):
            steps.append((getitem, first.argval))
            start += 2
        else:
            return tuple(steps)
