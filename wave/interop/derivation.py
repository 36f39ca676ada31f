"""The kernels that follow from one trace: its backwards, and forwards that save values for them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import torch

from ..elements import memory_key
from ..errors import WaveError
from ..gradients.backward import Backward, Style, derive
from ..gradients.forward import Forward
from ..gradients.windows import window_dims
from ..ir.core import Buffer, Program, union, without
from ..ir.layout import Dim
from ..ir.printer import show
from ..jit.kernel import JitKernel
from ..jit.options import Options
from ..jit.runner import remember
from ..jit.traces import fingerprint
from ..torch_internals import on_real_tensors
from ..tracing.memory import contents_of
from ..tracing.replay import signature_of, tensor_parameter
from ..tracing.session import Table
from ..tracing.signature import Signature
from ..tracing.symbols import LEADING, with_leading
from .contract import Contract
from .operator import KernelOperator, Operator
from .references import offer_name

Names = tuple[str, ...]
Places = tuple[int, ...]


class BackwardKernel(NamedTuple):
    operator: Operator
    takes: Mapping[str, str]
    """For each parameter, the name of what it is given: an argument, a saved value or a result's gradient."""
    blanks: Mapping[str, Buffer]
    """The arguments that it takes only for their sizes."""


def derivation_of(kernel: Operator, contract: Contract) -> Derivation:
    """A function that runs at each call has a new contract each time, but may well trace the same."""
    traced = contract.traced
    assert traced is not None
    if traced.derivation is None:
        with on_real_tensors():
            tables = map(_table_key, traced.tables.values())
            key = *contract.buffers.values(), fingerprint(traced.program, contract.returned), *tables
        traced.derivation = kernel.derivations.get(key) or remember(
            kernel.derivations, key, Derivation(kernel, contract)
        )
    derivation: Derivation = traced.derivation
    return derivation


def _table_key(table: Table) -> Hashable:
    x = table.tensor
    return (memory_key(x), x.storage_offset(), x.stride(), x.device) if table.is_outside else contents_of(x)


def _operator(signature: Signature, options: Options, program: Program) -> Operator:
    """Its name is the same in every process, so that Inductor finds its graphs in the cache."""
    operator = KernelOperator(JitKernel(signature, options), {})
    digest = hashlib.sha256(f"{signature.names}{show(program)}".encode()).hexdigest()
    offer_name(operator, f"{signature.name} {digest}")
    return operator


class Derivation:
    def __init__(self, kernel: Operator, contract: Contract) -> None:
        assert contract.traced is not None
        self.signature, self.returned, self.tables = (
            kernel.signature,
            contract.returned,
            contract.traced.tables,
        )
        jit, returned = kernel.jit, contract.returned
        self.options = jit.options if isinstance(jit, JitKernel) else Options(target=jit.target.name)
        scalars = {name: x.dtype for name, x in self.signature.scalars.items()}
        self.forward = Forward(
            contract.traced.program, contract.buffers, scalars, returned.buffers, returned.rules
        )
        self.seeds = [x._replace(name=f"gradient of result {i}") for i, x in enumerate(returned.buffers)]
        self._tensors = {buffer: table.tensor for buffer, table in self.tables.items()}
        with on_real_tensors():
            self.window_dims = window_dims(self.forward.program)
        for method in ("kept", "saving", "backward", "by_hand", "_derived"):
            setattr(self, method, cache(getattr(self, method)))

    def style(self, sizes: Mapping[Dim, int], is_on_cpu: bool) -> Style:
        """A dimension that `sizes` lacks is made by the kernel, as a window is, and counts as short."""
        longest_first = sorted(self.window_dims, key=lambda dim: sizes.get(dim, 0), reverse=True)
        runs_on_cpu = is_on_cpu and (self.options.target_name() or "cpu").startswith("cpu")
        return Style(torch.are_deterministic_algorithms_enabled(), runs_on_cpu, tuple(longest_first))

    def kept(self, wanted: Names, may_save: bool) -> tuple[Buffer, ...]:
        """The arguments, results and further values that a call must keep, whichever results get gradients.

        A backward that is itself to be differentiated takes no saved values, so it may need more arguments.
        """
        given = tuple(i for i, x in enumerate(self.seeds) if x.dtype.is_floating_point)
        with on_real_tensors():
            savable = tuple(self.forward.savable.values()) if may_save else ()
        try:
            read = {
                x
                for saved in {savable, ()}
                for x in self._derived(wanted, given, saved, Style()).program.buffers()
            }
        except WaveError:  # it is raised again if a gradient does come that way
            return tuple(self.forward.arguments.values())
        return tuple(x for x in dict.fromkeys((*self.forward.arguments.values(), *savable)) if x in read)

    def saving(self, extra: tuple[Buffer, ...]) -> Operator:
        """A kernel with the forward's parameters, which returns its results and then the `extra` values."""
        forward = self.forward
        with on_real_tensors():
            program = forward.saving({key: x for key, x in forward.savable.items() if x in extra})
        parameters, results = [*self.signature.parameters.values()], [*forward.results, *extra]
        signature = signature_of(
            program, parameters, forward.arguments, results, forward.rules, self._tensors
        )
        signature.location = self.signature.location
        return _operator(signature, self.options, program)

    def backward(
        self, wanted: Names, given: Places, saved: tuple[Buffer, ...], style: Style
    ) -> BackwardKernel:
        """`given` are the results that have gradients. It returns a tuple."""
        derived, arguments = self._derived(wanted, given, saved, style), self.forward.arguments
        touched = derived.program.buffers()
        read = [*(self.seeds[i] for i in given), *(x for x in (*arguments.values(), *saved) if x in touched)]
        blanks: dict[str, Buffer] = {}
        for name, buffer in arguments.items():
            if without(buffer.dims, union(*(x.dims for x in (*read, *blanks.values())))):
                blanks[name] = buffer
        buffers = {
            x.name if x.name in arguments else self._free_name(x.name): x for x in (*read, *blanks.values())
        }
        scalars = [self.signature.parameters[name] for name in self.signature.scalars]
        scalars = [x.replace(kind=x.KEYWORD_ONLY) for x in scalars]
        parameters = [*map(tensor_parameter, buffers, buffers.values()), *scalars]
        signature = signature_of(
            derived.program, parameters, buffers, derived.gradients, derived.rules, self._tensors
        )
        operator = _operator(signature, self._backward_options, derived.program)
        takes = {name: x.name for name, x in buffers.items()} | {x.name: x.name for x in scalars}
        return BackwardKernel(operator, takes, blanks)

    def by_hand(self, given: Places, style: Style) -> tuple[Signature, Options]:
        """For a backward that is named as an attached one is, and takes all of the forward's arguments."""
        arguments, written = self.forward.arguments, self.returned.written
        wanted = tuple(
            name for name, x in arguments.items() if x.dtype.is_floating_point and name not in written
        )
        if not wanted:
            raise WaveError(
                f"kernel `{self.signature.name}` has no gradient to give for these arguments",
                "Pass it a float tensor that it does not write.",
            )
        derived = self._derived(wanted, given, (), style)
        grads = {self._free_name(f"grad{i if self.returned.as_tuple else ''}"): self.seeds[i] for i in given}
        own = [
            x.replace(kind=max(x.kind, x.POSITIONAL_OR_KEYWORD)) for x in self.signature.parameters.values()
        ]
        parameters = [*map(tensor_parameter, grads, grads.values()), *own]
        results = derived.gradients[0] if len(wanted) == 1 else derived.gradients
        signature = signature_of(
            derived.program, parameters, grads | dict(arguments), results, derived.rules, self._tensors
        )
        return signature, self._backward_options

    def _derived(self, wanted: Names, given: Places, saved: Collection[Buffer], style: Style) -> Backward:
        forward = self.forward
        seeds = {forward.results[i]: self.seeds[i] for i in given}
        with on_real_tensors():
            return derive(
                forward, wanted, seeds, {k: x for k, x in forward.savable.items() if x in saved}, style
            )

    def _free_name(self, title: str) -> str:
        """A parameter's name that the forward does not have."""
        name = title.replace(" ", "_")
        while name in self.signature.names:
            name += "_"
        return name

    @cached_property
    def _backward_options(self) -> Options:
        """The forward's constraints are left behind: they may spread what the backward reduces."""
        dims = self.forward.dims
        leading, options = [dim for dim in dims if dim.startswith(LEADING)], self.options

        def kept(named: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(dim for dim in with_leading(named, leading) if dim in dims)

        static = options.static and kept(options.static)
        return replace(options, constraints=(), tuned={}, dynamic=kept(options.dynamic), static=static)
