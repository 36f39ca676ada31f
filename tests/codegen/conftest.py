"""Runs lowerings through IREE on their own, many to a module, since each compile takes a second."""

from __future__ import annotations

import platform
import tempfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import iree.compiler
import iree.runtime as rt
import pytest
import torch

from wave_dsl.codegen import elementwise
from wave_dsl.codegen.mlir import Value, Writer, type_of

Key = TypeVar("Key", bound=Hashable)
# The name of an elementwise function, or code that emits something else; then its operands.
Case = tuple[str | Callable[..., Value], Sequence[torch.Tensor]]

MODULE = """
stream.executable private @cases {{
  stream.executable.export public @kernel workgroups() -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @kernel(%binding: !stream.binding) attributes {{
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
      %zero = arith.constant 0 : index
      {body}
      return
    }}
  }}
}}
func.func @main(%arena: tensor<{size}xi8>) -> tensor<{size}xi8> {{
  %done = flow.dispatch @cases::@kernel(%arena) : (tensor<{size}xi8>) -> %arena
  return %done : tensor<{size}xi8>
}}
"""
FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-input-demote-f64-to-f32=false",
]
ALIGNMENT = 64


class Batch:
    """One kernel with a loop for each case. Operands and results lie in a single buffer of bytes."""

    def __init__(self, cases: Mapping[Key, Case], width: int) -> None:
        self.out, self.width, self.size = Writer(), width, 0
        self.inputs: list[tuple[slice, torch.Tensor]] = []
        self.outputs = {key: self._add_loop(*case) for key, case in cases.items()}

    def compile(self, cpu: str, *flags: str) -> bytes:
        """The CPU `generic` stands for AArch64."""
        text = MODULE.format(body="\n".join(self.out.body()), size=self.size)
        target = ["--iree-llvmcpu-target-triple=aarch64-linux-gnu"] if cpu == "generic" else []
        target.append(f"--iree-llvmcpu-target-cpu={cpu}")
        return iree.compiler.compile_str(text, extra_args=[*FLAGS, *target, *flags])

    def assembly(self, cpu: str) -> str:
        """The kernel's own code, without the support routines that IREE links after it."""
        with tempfile.TemporaryDirectory() as folder:
            self.compile(cpu, f"--iree-hal-dump-executable-intermediates-to={folder}")
            return next(Path(folder).glob("*.s")).read_text().partition(".Lfunc_end0:")[0]

    def run(self, cpu: str = "host") -> dict[Key, torch.Tensor]:
        if cpu.startswith("x86") and platform.machine() not in ("x86_64", "AMD64"):
            pytest.skip(f"this machine cannot run code for {cpu}")
        arena = torch.zeros(self.size, dtype=torch.uint8)
        for span, tensor in self.inputs:
            arena[span] = tensor.contiguous().view(torch.uint8)
        device, instance = rt.get_device("local-sync"), rt.VmInstance()
        module = rt.VmModule.copy_buffer(instance, self.compile(cpu))
        context = rt.VmContext(instance, [rt.create_hal_module(instance, device), module])
        access = int(rt.MemoryAccess.READ | rt.MemoryAccess.WRITE | rt.MemoryAccess.UNALIGNED)
        arguments = rt.VmVariantList(1)
        arguments.push_ref(device.from_dlpack_capsule(torch.to_dlpack(arena), memory_access=access))
        context.invoke(module.lookup_function("main"), arguments, rt.VmVariantList(1))
        return {key: arena[span].view(dtype) for key, (span, dtype) in self.outputs.items()}

    def _add_loop(
        self, emit: str | Callable[..., Value], operands: Sequence[torch.Tensor]
    ) -> tuple[slice, torch.dtype]:
        out, (steps, ragged) = self.out, divmod(len(operands[0]), self.width)
        assert not ragged
        step = out.name()
        with out.region(f"scf.for {step} = %zero to {self._index(steps)} step {self._index(1)} {{"):
            values = [self._load(tensor, step, steps) for tensor in operands]
            result = elementwise.lower(out, emit, values) if isinstance(emit, str) else emit(out, *values)
            stored = elementwise.cast(out, result, _stored_as(result.dtype))
            span, place = self._allocate(stored.dtype, stored.width, step, steps)
            out.line(_access("store", f"{stored}, {place}", stored))
        out.line("}")
        return span, result.dtype

    def _load(self, tensor: torch.Tensor, step: str, steps: int) -> Value:
        loaded = Value(self.out.name(), _stored_as(tensor.dtype), self.width)
        span, place = self._allocate(loaded.dtype, self.width, step, steps)
        self.inputs.append((span, tensor))
        self.out.line(f"{loaded} = {_access('load', place, loaded)}")
        return elementwise.cast(self.out, loaded, tensor.dtype)

    def _allocate(self, dtype: torch.dtype, width: int, step: str, steps: int) -> tuple[slice, str]:
        """Bytes for `steps` values, and the text that addresses the one at `step`."""
        span = slice(self.size, self.size + steps * width * dtype.itemsize)
        self.size = -(-span.stop // ALIGNMENT) * ALIGNMENT
        memref, length = f"memref<?x{type_of(dtype, 1)}>", self._index(span.stop // dtype.itemsize)
        view = self._op(f"stream.binding.subspan %binding[%zero] : !stream.binding -> {memref}{{{length}}}")
        offset = self._op(f"arith.muli {step}, {self._index(width)} : index")
        position = self._op(f"arith.addi {offset}, {self._index(span.start // dtype.itemsize)} : index")
        return span, f"{view}[{position}] : {memref}"

    def _index(self, value: int) -> str:
        return self._op(f"arith.constant {value} : index")

    def _op(self, text: str) -> str:
        name = self.out.name()
        self.out.line(f"{name} = {text}")
        return name


def _stored_as(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


def _access(verb: str, text: str, value: Value) -> str:
    return f"memref.{verb} {text}" if value.width == 1 else f"vector.{verb} {text}, {value.type}"


@pytest.fixture(scope="session")
def batch() -> type[Batch]:
    return Batch
