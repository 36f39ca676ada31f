"""A kernel as PyTorch sees it: code to run, the contract of each call, and the backwards attached to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

from ..jit.arguments import check_types
from ..jit.compiled import Compiled
from ..jit.constexprs import constexpr_key
from ..jit.kernel import JitKernel
from ..jit.runner import remember
from ..jit.traces import trace_without_sizes
from ..jit.version import Version
from ..jit.watching.dependencies import Changes, Dependencies
from ..torch_internals import on_real_tensors
from ..tracing.session import Table
from .contract import Contract, Traced, Values
from .parallel import parallel_dims


class Backward(NamedTuple):
    function: Callable[..., Any]
    operator: Operator | None
    """The function's operator, if it is a kernel."""
    parameters: tuple[str, ...]
    of: tuple[str, ...]
    """The forward kernel's parameters whose gradients the function returns."""


class Operator(ABC):
    def __init__(self, jit: JitKernel | Compiled, backwards: dict[str, Backward]) -> None:
        self.jit, self.signature, self.__name__ = jit, jit.signature, jit.signature.name
        self.backwards = backwards
        """By the parameter whose gradient each one gives."""
        self.derivations: dict[Hashable, Any] = {}
        """By the trace that each follows from."""
        self._contracts: dict[Hashable, Contract] = {}

    @abstractmethod
    def contract(self, values: Values) -> Contract:
        """Checks all of the arguments that can be checked without their sizes and values."""

    def may_read(self, changes: Changes, constexprs: Values) -> bool:
        """Whether the kernel's function may read from outside something that has changed."""
        return False


class KernelOperator(Operator):
    jit: JitKernel

    def contract(self, values: Values) -> Contract:
        signature, subs = self.signature, self.jit.options.subs
        leading, buffers = check_types(signature, values)
        constexprs = {name: values[name] for name in signature.constexprs}
        key = *buffers.values(), *[constexpr_key(name, value) for name, value in constexprs.items()]
        if (contract := self._contracts.get(key)) is not None and contract.is_current():
            return contract
        with on_real_tensors():
            trace, returned, found, tables = trace_without_sizes(
                signature, subs, leading, buffers, constexprs
            )
            read = frozenset(op.reads.name for op in trace.body.walk() if op.reads)
            parallel = parallel_dims(trace, buffers, returned.rules, subs)
            guards = found.guards.hold, found.reads_data
            contract = Contract(buffers, returned, read, parallel, *guards, Traced(trace, tables))
        return remember(self._contracts, key, contract)

    def may_read(self, changes: Changes, constexprs: Values) -> bool:
        parameters = [self.signature.python.parameters[name] for name in self.signature.constexprs]
        defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        with on_real_tensors():
            return Dependencies(self.signature.function, {**defaults, **constexprs}).may_read(changes)


class CompiledOperator(Operator):
    jit: Compiled

    @cached_property
    def _traced(self) -> Traced | None:
        """Arguments that were one tensor share a buffer, so their gradients cannot be told apart."""
        jit = self.jit
        if not isinstance(jit, Version) or any(name != x.name for name, x in jit.origin.buffers.items()):
            return None
        tables = {
            buffer: Table(x, x, False, None, self.signature.location) for buffer, x in jit.bound.items()
        }
        return Traced(jit.lowering.trace, tables)

    def contract(self, values: Values) -> Contract:
        _, buffers = check_types(self.signature, values)
        self.jit.check_kinds(buffers, values)
        return Contract(buffers, self.jit.returned, self.jit.read_arguments, (), traced=self._traced)
