"""A compiled kernel as a manifest and files. Users keep these: every word here is part of the format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..backends.registry import backend_for
from ..errors import WaveError
from ..ir.core import Buffer
from ..ir.launch import Interface, MapAxis, Scratch, Source, Spread, TensorMap
from ..ir.shapes import Alignment
from ..jit.compiled import Compiled
from ..runtime.compilation import Admission, Compilation
from ..runtime.launcher import Launcher
from ..targets.requirements import bound_words_in_format_1, decode_target, encode_target
from ..targets.target import Target
from ..toolchain.compiler import compiler_version
from ..tracing.literals import dtype_name, dtype_named
from ..tracing.run import Returned
from .archive import read_archive, refusing_damage, write_archive
from .parameters import SignatureWithHiddenGaps, decode_parameters, encode_parameters
from .rules import decode_rule, encode_rule

_ALIGNED_GROUPS = ("shifted", "rows", "whole", "small")


def write(path: Path, saved: Compiled) -> None:
    writer, admission = _Writer(), saved.admission
    target, returned = saved.target, saved.returned
    manifest = {
        "name": saved.signature.name,
        "iree": saved.iree or compiler_version(),
        "target": encode_target(target),
        "parameters": encode_parameters(saved.signature, admission.constexprs),
        "shows gaps": not isinstance(saved.signature, SignatureWithHiddenGaps),
        "arguments": dict(zip(admission.buffers, writer.numbers(admission.buffers.values()))),
        "sizes": {dim: [sizes[0], sizes[-1]] for dim, sizes in admission.sizes.items()},
        "strides": [*zip(writer.numbers(admission.strides), admission.strides.values())],
        "results": writer.numbers(returned.buffers),
        "returns a tuple": returned.as_tuple,
        "writes": sorted(returned.written),
        "constants": writer.numbers(returned.constants),
        "rules": [*map(encode_rule, returned.rules)],
        "variants": [*map(writer.compilation, saved.compilations)],
    }
    write_archive(path, {**manifest, "buffers": [*map(writer.buffer, writer.buffers)]}, writer.files)


def read(path: Path) -> Compiled:
    manifest, files = read_archive(path)
    with refusing_damage(path):
        target = decode_target(manifest["target"], path)
        reader = _Reader(manifest, files, target, _runs_binaries_of(manifest["iree"], path))
        signature, constexprs = decode_parameters(
            manifest["name"], manifest["parameters"], manifest.get("shows gaps", False)
        )
        admission = Admission(
            {name: reader.buffers[number] for name, number in manifest["arguments"].items()},
            constexprs,
            {dim: range(least, most + 1) for dim, (least, most) in manifest["sizes"].items()},
            {reader.buffers[number]: tuple(strides) for number, strides in manifest["strides"]},
        )
        returned = Returned(
            reader.listed(manifest["results"]),
            manifest["returns a tuple"],
            frozenset(manifest["writes"]),
            reader.listed(manifest["constants"]),
            tuple(map(decode_rule, manifest["rules"])),
        )
        compilations = [reader.compilation(entry, returned) for entry in manifest["variants"]]
        return Compiled(signature, admission, compilations, manifest["iree"] if reader.has_binaries else "")


def _runs_binaries_of(iree: str, path: Path) -> bool:
    """Whether the runtime here runs that IREE's binaries. If not, their MLIR has to be compiled again."""
    runtime = version("iree-base-runtime")
    if runtime.split(".")[:2] == iree.split(".")[:2]:
        return True
    try:
        compiler_version()
    except WaveError:
        raise WaveError(
            f"{path} was compiled by IREE {iree}, and the runtime here is {runtime}",
            "Where iree-base-compiler is installed, run wave.load(path).save(path) to compile it again.",
        ) from None
    return False


class _Writer:
    """Buffers are listed once, and referred to by their place in the list."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, int] = {}
        self.files: dict[str, bytes] = {}

    def numbers(self, buffers: Iterable[Buffer]) -> list[int]:
        ordered = sorted(buffers, key=str) if isinstance(buffers, frozenset) else buffers
        return [self.buffers.setdefault(buffer, len(self.buffers)) for buffer in ordered]

    def file(self, suffix: str, data: bytes) -> str:
        name = f"{sum(name.endswith(suffix) for name in self.files)}{suffix}"
        self.files[name] = data
        return name

    def buffer(self, buffer: Buffer) -> dict[str, Any]:
        return {
            "name": buffer.name,
            "dims": buffer.dims,
            "dtype": dtype_name(buffer.dtype),
            "padded": buffer.is_padded,
            "contents": None if buffer.contents is None else self.file(".constant", buffer.contents),
        }

    def compilation(self, compilation: Compilation) -> dict[str, Any]:
        return {
            **{group: self.numbers(getattr(compilation.alignment, group)) for group in _ALIGNED_GROUPS},
            "ceilings": sorted(compilation.alignment.ceilings),
            "launches": [*map(self.launch, compilation.launchers)],
            "partials": self.numbers(compilation.partials),
            "sizes": dict(compilation.more_sizes),
            "filled": self.numbers(compilation.filled),
            "joined": compilation.joined,
        }

    def launch(self, launcher: Launcher) -> dict[str, Any]:
        interface = launcher.interface
        return {
            "mlir": self.file(".mlir", launcher.mlir.encode()),
            "binary": self.file(".vmfb", launcher.binary()),
            "bindings": self.numbers(interface.bindings),
            "written": self.numbers(interface.written),
            "parameters": [[x.kind, x.name, x.axis, dtype_name(t)] for x, t in interface.parameters.items()],
            "grid": [[x.dim, x.wave, x.granule, x.workgroup] for x in interface.grid],
            "threads": interface.threads,
            "scratch": [[dtype_name(x.dtype), x.extents, x.padding] for x in interface.workspace],
            "work": interface.work,
            "binds words": interface.binds_words,
            "tensor maps": [[*self.numbers([x.buffer]), x.axes, x.swizzle] for x in interface.tensor_maps],
            "persistent": interface.is_persistent,
            "has bins": interface.has_bins,
        }


class _Reader:
    def __init__(
        self, manifest: Mapping[str, Any], files: Mapping[str, bytes], target: Target, has_binaries: bool
    ) -> None:
        self.files, self.target, self.has_binaries = files, target, has_binaries
        self.format = manifest["format"]
        self.buffers = [
            Buffer(
                entry["name"],
                tuple(entry["dims"]),
                dtype_named(entry["dtype"]),
                contents=entry["contents"] and files[entry["contents"]],
                is_padded=entry["padded"],
            )
            for entry in manifest["buffers"]
        ]

    def listed(self, numbers: list[int]) -> tuple[Buffer, ...]:
        return tuple(self.buffers[number] for number in numbers)

    def compilation(self, entry: Mapping[str, Any], returned: Returned) -> Compilation:
        groups: dict[str, Any] = {group: frozenset(self.listed(entry[group])) for group in _ALIGNED_GROUPS}
        return Compilation(
            self.target,
            returned,
            Alignment(**groups, ceilings=frozenset(map(tuple, entry["ceilings"]))),
            [*map(self.launch, entry["launches"])],
            self.listed(entry["partials"]),
            entry["sizes"],
            frozenset(self.listed(entry["filled"])),
            tuple(map(tuple, entry.get("joined", ()))),
        )

    def tensor_map(self, number: int, axes: list[list[Any]], swizzle: int) -> TensorMap:
        decoded = (MapAxis(dim, axis, tuple(inner), box) for dim, axis, inner, box in axes)
        return TensorMap(self.buffers[number], tuple(decoded), swizzle)

    def launch(self, entry: Mapping[str, Any]) -> Launcher:
        interface = Interface(
            bindings=self.listed(entry["bindings"]),
            written=frozenset(self.listed(entry["written"])),
            parameters={
                Source(kind, name, axis): dtype_named(t) for kind, name, axis, t in entry["parameters"]
            },
            grid=[Spread(*spread) for spread in entry["grid"]],
            threads=entry["threads"],
            workspace=[Scratch(dtype_named(t), tuple(extents), n) for t, extents, n in entry["scratch"]],
            shared={},  # only the code generator needs it
            work=[(cycles, tuple(dims)) for cycles, dims in entry["work"]],
            tensor_maps=[self.tensor_map(*x) for x in entry.get("tensor maps", ())],
            is_persistent=entry.get("persistent", False),
            has_bins=entry.get("has bins", False),
        )
        binds_words = (
            entry["binds words"] if self.format > 1 else bound_words_in_format_1(self.target, interface)
        )
        interface = replace(interface, binds_words=binds_words)
        binary = self.files[entry["binary"]] if self.has_binaries else None
        return backend_for(self.target).launcher(
            self.files[entry["mlir"]].decode(), interface, self.target, binary
        )
