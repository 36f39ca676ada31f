"""`kernel.backward`: a kernel's derived backward, to call, explain or compile by hand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..errors import WaveError
from ..explanation.page import Explanation
from ..interop.contract import Values
from ..interop.derivation import derivation_of
from ..interop.operator import Operator
from ..jit.options import Options
from ..jit.runner import remember
from ..simulator.counts import Counts
from ..tracing.signature import Signature
from ..wording import counted
from .compiled import CompiledKernel

if TYPE_CHECKING:
    from .kernel import Kernel

Resolve = Callable[[tuple[Any, ...], Mapping[str, Any]], tuple[Operator, Values]]
"""From a call's arguments to the kernel that takes them, and their names."""


class DerivedBackward:
    """Its first argument is the result's gradient, or a tuple with a gradient or None for each result.

    The rest are the forward's. Which kernel serves them is known only once the forward is traced.
    """

    def __init__(self, forward: Resolve, make_kernel: Callable[[Signature, Options], Kernel]) -> None:
        self._forward, self._make_kernel = forward, make_kernel
        self._kernels: dict[Hashable, Kernel] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a graph cannot hold the making of a kernel
            return torch.compiler.disable(self.__call__)(*args, **kwargs)  # type: ignore[no-untyped-call]
        kernel, values = self._kernel(args, kwargs)
        return kernel(**values)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What the compiler chooses for these arguments."""
        kernel, values = self._kernel(args, kwargs)
        return kernel.explain(**values)

    def compile(self, /, *args: Any, **kwargs: Any) -> CompiledKernel:
        """It takes `grad`, or `grad0`, `grad1` and so on, as `register_backward` expects of a backward."""
        kernel, values = self._kernel(args, kwargs)
        return kernel.compile(**values)

    def simulate(self, /, *args: Any, **kwargs: Any) -> Counts:
        """Makes the call in the simulator of the kernel's target."""
        kernel, values = self._kernel(args, kwargs)
        return kernel.simulate(**values)

    @cached_property
    def backward(self) -> DerivedBackward:
        """The backward of this backward."""

        def resolve(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Operator, Values]:
            kernel, values = self._kernel(args, kwargs)
            return kernel._operator, values

        return DerivedBackward(resolve, self._make_kernel)

    def _kernel(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Kernel, Values]:
        if not args:
            if "grad" not in kwargs:
                raise WaveError(
                    "a backward needs a gradient", "Call it as kernel.backward(grad, *arguments)."
                )
            args, kwargs = (kwargs["grad"],), {name: x for name, x in kwargs.items() if name != "grad"}
        grads = tuple(args[0]) if isinstance(args[0], tuple | list) else args[:1]
        forward, values = self._forward(args[1:], kwargs)
        contract = forward.contract(values)
        results = contract.returned.buffers
        given = tuple(
            i
            for i, (x, grad) in enumerate(zip(results, grads))
            if grad is not None and x.dtype.is_floating_point
        )
        if len(grads) != len(results) or not given:
            raise WaveError(
                f"kernel `{forward.signature.name}` has {counted(len(results), 'result')}, "
                f"but its backward is given {counted(len(given), 'gradient')}",
                "Pass a float result's gradient first, or a tuple with a gradient or None for each result.",
            )
        derivation = derivation_of(forward, contract)
        style = derivation.style(contract.sizes(values), all(values[x].is_cpu for x in contract.buffers))
        signature, options = derivation.by_hand(given, style)
        kernel = self._kernels.get(signature) or remember(
            self._kernels, signature, self._make_kernel(signature, options)
        )
        return kernel, {**dict(zip(signature.names, (grads[i] for i in given))), **values}
