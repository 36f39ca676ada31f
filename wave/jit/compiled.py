"""A kernel's compiled code for one class of arguments, whether it was just made or is read from a file."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from ..errors import WaveError
from ..interop.contract import Contract, Values
from ..interop.custom_op import call_as_op
from ..interop.operator import Operator
from ..ir.core import Type
from ..ir.shapes import Alignment
from ..runtime.compilation import Compilation
from ..runtime.geometry import Geometry
from ..saved import manifest
from ..saved.archive import as_path
from ..toolchain.listing import assembly
from ..tracing.size_rules import sizing_scalars
from .arguments import Layouts, check_call, check_types
from .constexprs import constexpr_key
from .runner import Runner, geometry_of, remember
from .shape_classes import alignment_of


class CompiledKernel(Operator):
    """A kernel compiled for arguments like those given to `Kernel.compile`. Call it as the kernel."""

    def __init__(self, saved: manifest.Saved) -> None:
        self._signature, self._admission, self._compilations, self._iree = saved
        self._target, self._returned = self._compilations[0][:2]
        self._sizing = sizing_scalars(self._returned.rules)
        self._runners: dict[Hashable, Runner] = {}
        self._backwards = {}
        self._constexpr_keys = {
            name: constexpr_key(name, x) for name, x in self._admission.constexprs.items()
        }

    @property
    def mlir(self) -> str:
        """The module that IREE is given; one after another if there are several launches."""
        return "// -----\n".join(launcher.mlir for launcher in self._compilations[0].launchers)

    @cached_property
    def asm(self) -> str:
        """The machine code, as text: assembly, PTX or SPIR-V."""
        return "".join(assembly(x.mlir, self._target) for x in self._compilations[0].launchers)

    @property
    def stages(self) -> Mapping[str, str]:
        """The IR after each pass, in order, as text. The stage `schedule` is the plan. A file holds none."""
        return {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `wave.load` runs with neither the kernel's source nor IREE's compiler."""
        file = as_path(path)
        self._returned.check_silent("saved")
        manifest.write(file, manifest.Saved(self._signature, self._admission, self._to_save(), self._iree))

    def __repr__(self) -> str:
        return f"<wave kernel {self._signature.name}, compiled for {self._target.name}>"

    def __deepcopy__(self, memo: object) -> CompiledKernel:
        return self

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        call = check_call(self._signature, args, kwargs, self._target.name)
        key = call.geometry, torch.get_num_threads(), *map(call.scalars.get, self._sizing)
        runner = self._runners.get(key)
        if runner is None:
            if call.device.type == "meta":
                return call_as_op(self, self._signature.bind(args, kwargs))
            layouts = Layouts(self._signature, call)
            self._check_kinds(layouts.buffers, call.constexprs)
            if layouts.buffers != self._admission.buffers:
                raise self._refusal("a call in which other arguments were the same tensor")
            geometry = geometry_of(layouts, self._returned, self._target)
            if misfit := self._admission.misfit(geometry):
                raise self._refusal(misfit)
            runner = remember(self._runners, key, Runner(self._compilation_for(geometry), call, layouts))
        return runner.run(call.tensors, call.scalars)

    def _contract(self, values: Values) -> Contract:
        _, buffers = check_types(self._signature, values)
        self._check_kinds(buffers, values)
        return Contract(buffers, self._returned, frozenset(buffers), ())

    def _check_kinds(self, buffers: Mapping[str, Any], values: Values) -> None:
        for name, value in self._admission.constexprs.items():
            if constexpr_key(name, values[name]) != self._constexpr_keys[name]:
                raise self._refusal(f"{name}={value!r}, not {values[name]!r}")
        for name in self._signature.memories:
            wanted, given = (
                Type(group[name].dims, group[name].dtype) if name in group else None
                for group in (self._admission.buffers, buffers)
            )
            if wanted != given:
                raise self._refusal(f"`{name}` as {wanted}, not {given}")

    def _refusal(self, compiled_for: str) -> WaveError:
        return WaveError(
            f"`{self._signature.name}` was compiled for {compiled_for}",
            "Call the kernel itself, which compiles what it needs, or compile with dynamic=[...].",
        )

    def _compilation_for(self, geometry: Geometry) -> Compilation:
        alignment = self._alignment_of(geometry)
        return next(x for x in self._compilations if alignment.implies(x.alignment, geometry.sizes))

    def _alignment_of(self, geometry: Geometry, revisited: Sequence[str] = ()) -> Alignment:
        """Code for a dynamic size takes a row to be whole vectors long, where a call's has one element."""
        if any(n == 1 and self._admission.sizes[dim][-1] > 1 for dim, n in geometry.sizes.items()):
            return self._any_alignment()
        return alignment_of(geometry, self._target, revisited)

    def _any_alignment(self) -> Alignment:
        return Alignment(frozenset(self._admission.buffers.values() if self._target.aligns_vectors else ()))

    def _to_save(self) -> Sequence[Compilation]:
        return self._compilations


def load(path: str | os.PathLike[str]) -> CompiledKernel:
    """The kernel that `CompiledKernel.save` wrote. It holds machine code, so load only what you trust."""
    return CompiledKernel(manifest.read(as_path(path)))
