"""One call whose gradients are derived: what its forward keeps, and the call of its backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..analysis.sites import sites
from ..errors import WaveError
from ..ir.core import Buffer
from ..jit.kernel import JitKernel
from ..jit.runner import listed
from ..targets.names import INTERPRET
from ..torch_internals import has_storage, local_shard, storage_id, version_counter
from .contract import Contract, Values
from .derivation import Names, derivation_of
from .missing_gradients import missing_gradient
from .operator import Operator


class DerivedCall:
    """It keeps no argument: autograd does that."""

    def __init__(self, kernel: Operator, contract: Contract, wanted: Names) -> None:
        self.kernel, self.contract, self.wanted = kernel, contract, wanted
        self.derivation = derivation = derivation_of(kernel, contract)
        # A replay would show nothing to `print`, nor to a debugger in the interpreter.
        self.may_replay = isinstance(kernel.jit, JitKernel) and not (
            contract.returned.printouts or derivation.options.target_name() == INTERPRET
        )
        self.kept = derivation.kept(wanted, self.may_replay)
        self.obstacle: WaveError | None = None
        outside = (
            x.source for x in derivation.tables.values() if x.is_outside and not x.source.is_inference()
        )
        self.constants = [(x, version_counter(x)) for x in outside]

    def run(self, values: Values, run: Callable[[Operator], Any]) -> tuple[Any, Values]:
        """What the kernel returns, and what the backward takes."""
        forward, returned = self.derivation.forward, self.contract.returned
        self.sizes = self.contract.sizes(values) if self.derivation.window_dims else {}
        self.shapes = {name: values[name].shape for name in forward.arguments}
        self.types = {name: (values[name].shape, values[name].dtype) for name in self.wanted}
        saved = {name: values[name] for name in forward.scalars}
        saved |= {x.name: values[x.name] for x in self.kept if x.name in forward.arguments}
        if returned.written:
            saved |= self._before_writes(values, saved)
        extra = tuple(x for x in self.kept if x.name not in saved and x not in forward.returned)
        # A function that gives another trace each time must run as it was differentiated.
        if self.may_replay and (extra or not self.contract.is_current()):
            results = listed(run(self.derivation.saving(extra)))
            result = returned.pack({x.name: y for x, y in zip(returned.buffers, results)})
        else:
            results = listed(result := run(self.kernel))
        saved |= {x.name: y for x, y in zip((*forward.returned, *extra), results) if x in self.kept}
        return result, saved

    def _before_writes(self, values: Values, saved: Values) -> dict[str, Tensor]:
        """Copies of what the kernel may overwrite. The trace does not know which arguments share memory."""
        written, arguments = self.contract.returned.written, self.derivation.forward.arguments
        storages = {storage_id(local_shard(values[name])) for name in written}
        shared = [name for name in arguments if storage_id(local_shard(values[name])) in storages]
        if (others := [name for name in shared if name not in written]) and self._is_read_late(others):
            self.obstacle = WaveError(
                f"kernel `{self.kernel.signature.name}` reads `{others[0]}` after a write that may change it",
                "No gradient flows through a write. Pass tensors that share no memory.",
            )
        return {name: values[name].clone() for name in shared if name in saved}

    def _is_read_late(self, names: Sequence[str]) -> bool:
        forward, has_written = self.derivation.forward, False
        for site in sites(forward.trace.body):
            ops = [*site.parents[0].body.walk()] if site.parents else [site.op]
            has_written |= any(op.writes and op.writes.name in self.contract.returned.written for op in ops)
            if has_written and site.op.reads and site.op.reads.name in names:
                return True
        return False

    def gradients(self, grads: Sequence[Tensor | None], saved: Values) -> dict[str, Tensor]:
        from .custom_op import call_as_op  # both send calls here in turn
        from .routing import route

        derivation, given = self.derivation, {i: grad for i, grad in enumerate(grads) if grad is not None}
        given = {i: grad for i, grad in given.items() if derivation.seeds[i].dtype.is_floating_point}
        if any(version_counter(tensor) != version for tensor, version in self.constants):
            raise WaveError(
                f"a constant of kernel `{self.kernel.signature.name}` has changed since the forward call",
                "Change it after .backward().",
            )
        like = next(iter(given.values()))
        style = derivation.style(self.sizes, like.is_cpu)
        # Autograd does not know how the saved values follow from the arguments.
        usable = () if torch.is_grad_enabled() else self._beyond_arguments()
        try:
            if self.obstacle:
                raise self.obstacle
            backward = derivation.backward(self.wanted, tuple(given), usable, style)
        except WaveError as error:
            return {
                name: missing_gradient([*given.values()], *self.types[name], *error.args)
                for name in self.wanted
            }
        known = {**saved, **{derivation.seeds[i].name: x for i, x in given.items()}}
        for name, buffer in backward.blanks.items():
            known[name] = like.new_empty((), dtype=buffer.dtype).expand(self.shapes[name])
        arguments = {parameter: known[name] for parameter, name in backward.takes.items()}
        call = route if all(map(has_storage, given.values())) else call_as_op  # which takes a batch of them
        return dict(zip(self.wanted, call(backward.operator, arguments)))

    def _beyond_arguments(self) -> tuple[Buffer, ...]:
        return tuple(x for x in self.kept if x.name not in self.derivation.forward.arguments)
