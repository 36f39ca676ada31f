"""What a kernel's annotations say about its parameters."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeAlias

from ..errors import Location, WaveError
from ..ir.dtypes import DType, f64, i1, i64
from .memory import MemoryType
from .symbols import as_dtype

if TYPE_CHECKING:
    constexpr: TypeAlias = Any
else:

    class constexpr:
        """Annotates a parameter whose value, any hashable, is fixed when the kernel is traced."""


@dataclass(frozen=True)
class ScalarType:
    dtype: DType
    weak: bool = False


PYTHON_SCALARS = {
    type: ScalarType(dtype, weak=True) for type, dtype in ((int, i64), (float, f64), (bool, i1))
}


class Signature:
    def __init__(self, function: Callable[..., Any], namespace: Mapping[str, Any]) -> None:
        """`namespace` holds the local names that postponed annotations may use."""
        self.function = function
        self.name: str = function.__name__
        code = inspect.unwrap(function).__code__
        self.location = Location(code.co_filename, code.co_firstlineno)
        self.python = inspect.signature(function)
        self.parameters: dict[str, inspect.Parameter] = {}
        """With their annotations evaluated."""
        self.memories: dict[str, MemoryType] = {}
        self.optional: set[str] = set()
        self.scalars: dict[str, ScalarType] = {}
        self.constexprs: list[str] = []
        for name, parameter in self.python.parameters.items():
            annotation = self._evaluated(parameter, namespace)
            self.parameters[name] = parameter.replace(annotation=annotation)
            if isinstance(annotation, MemoryType):
                self.memories[name] = annotation
                self.optional |= {name} if parameter.default is None else set()
            elif isinstance(annotation, DType):
                self.scalars[name] = ScalarType(as_dtype(annotation))
            elif annotation is constexpr:
                self.constexprs.append(name)
            elif isinstance(annotation, type) and annotation in PYTHON_SCALARS:
                self.scalars[name] = PYTHON_SCALARS[annotation]
            else:
                raise WaveError(
                    f"parameter `{name}` of kernel `{self.name}` has no annotation that Wave understands",
                    "Use Memory[M, N] for a tensor, a dtype, int or float for a scalar, or wave.constexpr.",
                    self.location,
                )
        if name := next((x for x in self.memories if _is_only_assigned(code, x)), ""):
            raise WaveError(
                f"kernel `{self.name}` assigns to the name `{name}`, which does not change that tensor",
                f"Write wave.write(value, {name}).",
                self.location,
            )
        self.optional_dims = {dim for name in self.optional for dim in self.memories[name].dims}
        self.names = tuple(self.python.parameters)
        parameters = self.python.parameters.values()
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self._keyword_only = self.names[len(self._positional) :]
        self._accepted: set[tuple[Any, ...]] = set()
        """The forms of call that fit: how many arguments go by position, then the keywords."""

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        form = len(args), *kwargs
        if form not in self._accepted:
            try:
                self.python.bind(*args, **kwargs)
            except TypeError as error:
                raise WaveError(
                    f"kernel `{self.name}` cannot take these arguments: {error}",
                    f"Call it as {self.name}({', '.join(self.names)}).",
                ) from None
            self._accepted.add(form)
        values = {**self._defaults, **kwargs}
        values.update(zip(self.names, args))
        return values

    def unbind(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `bind`: positional and keyword arguments for these values."""
        args = tuple([values[name] for name in self._positional])
        return args, {name: values[name] for name in self._keyword_only}

    def _evaluated(self, parameter: inspect.Parameter, namespace: Mapping[str, Any]) -> object:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise WaveError(
                f"kernel `{self.name}` takes a variable number of arguments",
                "Name and annotate each parameter.",
                self.location,
            )
        if not isinstance(parameter.annotation, str):
            return parameter.annotation
        try:
            return eval(parameter.annotation, inspect.unwrap(self.function).__globals__, namespace)
        except (NameError, AttributeError, SyntaxError) as error:
            raise WaveError(
                f"the annotation of `{parameter.name}` cannot be evaluated: {error}",
                "Define its names at module level, or in the function that defines the kernel.",
                self.location,
            ) from None


def _is_only_assigned(code: CodeType, name: str) -> bool:
    uses = {
        step.opname
        for step in dis.get_instructions(code)
        if name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
    }
    return uses == {"STORE_FAST"}
