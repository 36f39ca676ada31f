"""A module's machine code as text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..errors import Location
from ..targets.target import Target
from .compiler import dumps

_DEBUG_SCOPE = """\
#debug_file = #llvm.di_file<"kernel" in "">
#debug_unit = #llvm.di_compile_unit<id = distinct[0]<>, sourceLanguage = DW_LANG_C, file = #debug_file,
    isOptimized = true, emissionKind = LineTablesOnly>
#debug_scope = #llvm.di_subprogram<id = distinct[1]<>, compileUnit = #debug_unit, scope = #debug_unit,
    name = "kernel", file = #debug_file, subprogramFlags = "Definition|Optimized",
    type = #llvm.di_subroutine_type<>>
"""
_LOCATION = re.compile(r'\bloc\((("[^"]*"):\d+:\d+)\)')
_SCOPED_LOCATION = (
    r"loc(fused<#llvm.di_lexical_block_file<scope = #debug_scope, "
    r'file = #llvm.di_file<\2 in "">, discriminator = 0>>[\1])'
)

_END = "\n    }"  # of a function in the module
_DEBUG_LINE = re.compile(r"\s*(\.loc\s|\.file\s|\.cfi|\.Ltmp)")
_FILE = re.compile(r'^\s*\.file\s+(\d+) .*"(.*)"', re.MULTILINE)
_LINE = re.compile(r"\s*\.loc\s+(\d+) (\d+)")
_INSTRUCTION = re.compile(r"\t\w")


def assembly(mlir: str, target: Target) -> str:
    """The CPU's or AMD's assembly, NVIDIA's PTX, or SPIR-V as MLIR."""
    return "".join(f"{line}\n" for line in _listing(mlir, target).splitlines() if not _DEBUG_LINE.match(line))


def tagged_assembly(mlir: str, target: Target) -> str:
    """The assembly with the user's line beside each instruction, where the target keeps them."""
    if target.location_flags is None:
        return assembly(mlir, target)
    # The back end lists lines only for a function that is itself their scope.
    scoped = with_scoped_locations(mlir).replace(_END, f"{_END} loc(fused<#debug_scope>[unknown])", 1)
    text = _listing(scoped, target, target.location_flags)
    files = {number: name for number, name in _FILE.findall(text) if f'{name}":' in mlir}
    lines, tag = [], ""
    for line in text.splitlines():
        if place := _LINE.match(line):
            is_known = place[1] in files and place[2] != "0"
            tag = f"  # {Location(files[place[1]], int(place[2]))}" if is_known else ""
        elif not _DEBUG_LINE.match(line):
            lines.append(f"{line}{tag if _INSTRUCTION.match(line) else ''}\n")
    return "".join(lines)


def with_scoped_locations(mlir: str) -> str:
    """A location reaches LLVM only if it has a scope."""
    return _DEBUG_SCOPE + _LOCATION.sub(_SCOPED_LOCATION, mlir)


def _listing(mlir: str, target: Target, more_flags: Sequence[str] = ()) -> str:
    flags = [f"--iree-hal-dump-executable-{kind}-to={{folder}}" for kind in ("intermediates", "binaries")]
    cpu, *gpus = dumps(mlir, target, [*flags, *more_flags], ["*.s", "*.rocmasm", "*.ptx", "*.spirv.mlir"])
    # The first function is the kernel's work. Start-up code and IREE's support library follow it.
    # A kernel that writes nothing has no code.
    return cpu.partition(".Lfunc_end0:")[0] or next(filter(None, gpus), "")
