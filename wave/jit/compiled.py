"""A kernel's compiled code for one class of arguments, whether it was just made or is read from a file."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ..errors import WaveError
from ..ir.core import Buffer, Type
from ..ir.shapes import Alignment
from ..runtime.compilation import Admission, Compilation
from ..runtime.geometry import Geometry
from ..toolchain.listing import assembly
from ..tracing.signature import Signature
from ..tracing.size_rules import sizing_scalars
from .arguments import CheckedCall, check_call
from .constexprs import constexpr_key
from .preparation import geometry_of
from .runner import Runner, remember
from .shape_classes import Roles, alignment_of


class Compiled:
    def __init__(
        self, signature: Signature, admission: Admission, compilations: Sequence[Compilation], iree: str = ""
    ) -> None:
        self.signature, self.admission = signature, admission
        self.compilations = compilations
        """For tensors aligned in different ways, the most demanding first."""
        self.iree = iree
        """The version of the compiler that made the binaries, or "" if they are yet to be made."""
        self.target, self.returned = compilations[0].target, compilations[0].returned
        self._sizing = sizing_scalars(self.returned.rules)
        self._runners: dict[Hashable, Runner] = {}
        self._constexpr_keys = {name: constexpr_key(name, x) for name, x in admission.constexprs.items()}

    @property
    def mlir(self) -> str:
        return "// -----\n".join(launcher.mlir for launcher in self.compilations[0].launchers)

    @cached_property
    def asm(self) -> str:
        return "".join(assembly(launcher.mlir, self.target) for launcher in self.compilations[0].launchers)

    @cached_property
    def stages(self) -> Mapping[str, str]:
        return {}

    @cached_property
    def read_arguments(self) -> frozenset[str]:
        """The names of the tensors that the code may read."""
        return frozenset(self.admission.buffers)

    def standalone(self) -> Compiled:
        """The same code in a form that needs neither the compiler nor the tensors of its constants."""
        return self

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Makes a call on plain tensors, unseen by autograd. Gives `NotImplemented` for meta tensors."""
        call = check_call(self.signature, args, kwargs, self.target.name)
        key = call.key, torch.get_num_threads(), *map(call.scalars.get, self._sizing)
        runner = self._runners.get(key)
        if runner is None:
            if call.device.type == "meta":
                return NotImplemented
            checked = CheckedCall(call)
            self.check_kinds(checked.buffers, call.constexprs)
            if checked.buffers != self.admission.buffers:
                raise self._refusal("a call in which other arguments were the same tensor")
            geometry = self.geometry_seen(checked)
            if misfit := self.admission.misfit(geometry):
                joined = (f", counting {' and '.join(x)} as one" for x in self.compilations[0].joined)
                raise self._refusal(misfit + "".join(joined))
            runner = remember(self._runners, key, self._runner(checked, geometry))
        return runner.run_call(call)

    def geometry_seen(self, call: CheckedCall) -> Geometry:
        return geometry_of(call, self.returned, self.target).joined(self.compilations[0].joined)

    def check_kinds(self, buffers: Mapping[str, Buffer], values: Mapping[str, Any]) -> None:
        """Refuses other constexprs, ranks or dtypes than those that the code was compiled for."""
        for name, value in self.admission.constexprs.items():
            if constexpr_key(name, values[name]) != self._constexpr_keys[name]:
                raise self._refusal(f"{name}={value!r}, not {values[name]!r}")
        for name in self.signature.memories:
            wanted, given = (
                Type(group[name].dims, group[name].dtype) if name in group else None
                for group in (self.admission.buffers, buffers)
            )
            if wanted != given:
                raise self._refusal(f"`{name}` as {wanted}, not {given}")

    def _refusal(self, compiled_for: str) -> WaveError:
        return WaveError(
            f"`{self.signature.name}` was compiled for {compiled_for}",
            "Call the kernel itself, which compiles what it needs, or compile with dynamic=[...].",
        )

    def _runner(self, call: CheckedCall, geometry: Geometry) -> Runner:
        alignment = self._alignment_of(geometry, Roles())
        fitting = (x for x in self.compilations if alignment.implies(x.alignment, geometry.sizes))
        if (compilation := next(fitting, None)) is None:  # an old file for Vulkan has only one
            raise self._refusal("tensors that begin on a 16-byte boundary")
        return Runner(compilation, call)

    def _alignment_of(self, geometry: Geometry, roles: Roles) -> Alignment:
        """Code for a dynamic size assumes rows of whole vectors, so a size of 1 needs the general code."""
        if any(n == 1 and self.admission.sizes[dim][-1] > 1 for dim, n in geometry.sizes.items()):
            return self._any_alignment()
        return alignment_of(geometry, self.target, roles)

    def _any_alignment(self) -> Alignment:
        return Alignment(frozenset(self.admission.buffers.values() if self.target.aligns_vectors else ()))
