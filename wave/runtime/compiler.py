"""Runs `iree-compile` in a subprocess, so that its crashes are exceptions and `fork` stays safe."""

from __future__ import annotations

import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ..errors import WaveError
from ..targets.target import Target

_FLAGS = (
    "--iree-input-type=none",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-scheduling-optimize-bindings=false",  # it would add offsets, which flat memrefs cannot take
    "--mlir-disable-threading",
)
_DEBUG_LINE = re.compile(r"\s*(\.loc\s|\.file\s|\.cfi|\.Ltmp)")


def compile_module(
    mlir: str, target: Target, *flags: str, meanwhile: Callable[[], object] = lambda: None
) -> bytes:
    """`meanwhile` is called while the compiler works."""
    command = [_executable(), "-", *_FLAGS, *target.compiler_flags, *flags]
    with tempfile.TemporaryFile() as source:
        source.write(mlir.encode())
        source.seek(0)
        with subprocess.Popen(
            command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            try:
                meanwhile()
                binary, errors = process.communicate()
            finally:
                process.kill()  # in case of Ctrl-C
    if process.returncode != 0:
        with tempfile.NamedTemporaryFile("w", prefix="wave-", suffix=".mlir", delete=False) as file:
            report = [" ".join(command), *errors.decode(errors="replace").splitlines()]
            file.write("".join(f"// {line}\n" for line in report) + mlir)
        raise RuntimeError(
            f"IREE could not compile what Wave emitted. The fault is ours, not your kernel's; "
            f"please report it with {file.name}"
        )
    return binary


def assembly(mlir: str, target: Target) -> str:
    """The CPU's or AMD's assembly, NVIDIA's PTX, or SPIR-V as MLIR."""
    with tempfile.TemporaryDirectory() as folder:
        dumps = (f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("intermediates", "binaries"))
        compile_module(mlir, target, *dumps)
        files = (
            path
            for suffix in ("s", "rocmasm", "ptx", "spirv.mlir")
            for path in Path(folder).glob(f"*.{suffix}")
        )
        path = next(files, None)
        if path is None:
            return ""  # a kernel that writes nothing has no code
        text = path.read_text(errors="replace")
    if path.suffix == ".s":
        # The first function is the kernel's work. Start-up code and IREE's support library follow it.
        text = text.partition(".Lfunc_end0:")[0]
    return "".join(line for line in text.splitlines(keepends=True) if not _DEBUG_LINE.match(line))


@cache
def _executable() -> str:
    """Found without importing the compiler's package, which takes longer than a compile."""
    spec = importlib.util.find_spec("iree")
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder, "compiler", "_mlir_libs").glob("iree-compile*"):
            return str(path)
    raise WaveError("IREE's compiler is not installed", 'Run: pip install "iree-base-compiler~=3.14.0"')
