"""`@wave.kernel`, and the object that it makes."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, overload
from weakref import WeakValueDictionary

import torch

from ..errors import WaveError
from ..explanation.page import Explanation
from ..interop.arrays import with_arrays_as_tensors
from ..interop.operator import KernelOperator
from ..interop.references import offer_name
from ..jit.arguments import CheckedCall, check_call
from ..jit.kernel import JitKernel
from ..jit.lists import ListKernel
from ..jit.options import Options
from ..jit.version import Version
from ..schedule.constraints import Constraint
from ..simulator.counts import Counts
from ..simulator.meter import counting
from ..targets.names import simulator_for
from ..tracing.signature import Signature
from .backward import DerivedBackward
from .base import KernelBase
from .compiled import CompiledKernel
from .foreach import call_for_each


class Kernel(KernelBase[JitKernel]):
    """A function over named dimensions. Calling it traces, compiles and caches what the call needs."""

    def __init__(self, signature: Signature, options: Options, original: Kernel | None = None) -> None:
        """`original` is the decorated kernel, if this one differs from it by its options."""
        functools.update_wrapper(self, signature.function, updated=())
        self._original, self._jit = original, JitKernel(signature, options)
        self._operator = KernelOperator(self._jit, {} if original is None else original._operator.backwards)
        self._lists = ListKernel(signature, options)
        self._compiled: WeakValueDictionary[Version, CompiledKernel] = WeakValueDictionary()
        if original is None:
            offer_name(self._operator, f"{signature.function.__module__}.{signature.function.__qualname__}")

    @functools.cached_property
    def backward(self) -> DerivedBackward:
        """The backward that follows from the trace. It takes the result's gradient, then these arguments.

        It gives the gradient of each float tensor that the kernel does not write.
        """
        return DerivedBackward(lambda args, kwargs: (self._operator, self._bound(args, kwargs)), Kernel)

    def foreach(self, /, *args: Any, **kwargs: Any) -> Any:
        """Does what a loop over lists of tensors would, in a few launches. Each result becomes a list.

        An argument that is no list goes to every call.
        """
        return call_for_each(self, self._lists, self._jit.signature.bind(args, kwargs))

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """The version that these arguments would run, with its `.mlir`, `.asm` and `.stages`.

        It keeps what the kernel's function reads now, and a copy of each constant.
        """
        version = self._jit.version_for(self._checked(args, kwargs), is_kept=True).with_copied_constants()
        return self._compiled.setdefault(version, CompiledKernel(version, self._operator.backwards))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What the compiler chooses for these arguments: grid, tiles, lanes, staging, bytes and FLOPs.

        Nothing is run. Print the result, or leave it as a notebook cell's value.
        """
        with torch.no_grad():
            version = self._jit.version_for(call := self._checked(args, kwargs))
        return Explanation(version, call, self._jit.options.tuning_for(call, version.target))

    def simulate(self, /, *args: Any, **kwargs: Any) -> Counts:
        """Makes the call in the simulator of the kernel's target, and counts what it asks of the memory.

        The call's own result is the `.result`. A race on global memory is an error here.
        """
        target = simulator_for(self._jit.options.target_name())
        values = self._bound(args, kwargs)
        with counting() as tally:
            result = self._jit.run(*self._jit.signature.unbind(values), target)
            return tally.counts(self(*args, **kwargs) if result is NotImplemented else result)

    def with_options(self, **options: Any) -> Kernel:
        """A new kernel with more `subs`, or with other values for the rest of `wave.kernel`'s options."""
        if torch.compiler.is_dynamo_compiling():  # a graph cannot hold the making of a kernel
            return torch.compiler.disable(self.with_options)(**options)  # type: ignore[no-untyped-call, no-any-return]
        return self._with(self._jit.options.changed(options))

    def autotune(self, /, *args: Any, seconds: float = 30, **kwargs: Any) -> Kernel:
        """A new kernel with the fastest schedule found in about that time, for arguments of this class.

        The arguments are left untouched. What is found is kept on disk, so that the next search is short.
        The new kernel's `explain` says how the search went.
        """
        from ..tuning.autotune import tuned_options  # its progress bar is slow to import

        return self._with(tuned_options(self._jit, self._checked(args, kwargs), seconds))

    def _with(self, options: Options) -> Kernel:
        return Kernel(self._jit.signature, options, self._original or self)

    def _bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments by name, with arrays viewed as tensors."""
        return with_arrays_as_tensors(self._operator, self._jit.signature.bind(args, kwargs))

    def _checked(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CheckedCall:
        signature, target = self._jit.signature, self._jit.options.target_name()
        return CheckedCall(check_call(signature, *signature.unbind(self._bound(args, kwargs)), target))

    def __getitem__(self, grid: object) -> NoReturn:
        raise WaveError(
            f"kernel `{self._jit.signature.name}` chooses its own grid",
            "Call it with its arguments alone. A WorkgroupConstraint sets the tiles.",
        )

    __iter__ = None  # `__getitem__` does not make it a sequence

    def __reduce__(self) -> Any:
        """By name, as a function is pickled."""
        if self._original is None:
            return self._jit.signature.function.__qualname__
        return Kernel._with, (self._original, self._jit.options)

    def __repr__(self) -> str:
        return f"<wave kernel {self._jit.signature.name}>"


@overload
def kernel(constraints: Callable[..., Any], /) -> Kernel: ...


@overload
def kernel(
    constraints: Sequence[Constraint] = (),
    *,
    subs: Mapping[Any, int] = ...,
    target: str | None = ...,
    dynamic: Sequence[Any] = ...,
    static: Sequence[Any] | None = ...,
    reciprocal_division: bool = ...,
) -> Callable[[Callable[..., Any]], Kernel]: ...


def kernel(constraints: Any = (), **options: Any) -> Any:
    """Makes a Kernel of a function: `@wave.kernel`, or `@wave.kernel([constraints], subs={...})`.

    `target` names where it runs, and `dynamic` the dimensions to compile for any size at once.
    With `static`, its dimensions are compiled for each size, and on a CPU all others for any size at once.
    `reciprocal_division` lets a division by a scalar or broadcast divisor become a multiplication.
    """
    bare = callable(constraints)
    checked = Options().changed(options if bare else {"constraints": constraints, **options})
    # Postponed annotations may name the locals of the function that defines the kernel.
    namespace = dict(sys._getframe(1).f_locals)

    def decorate(function: Callable[..., Any]) -> Kernel:
        if not inspect.isfunction(function):
            raise WaveError(
                f"@wave.kernel needs a function, not a {type(function).__name__}", "Put it above a `def`."
            )
        return Kernel(Signature(function, namespace), checked)

    return decorate(constraints) if bare else decorate
