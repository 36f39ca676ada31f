"""Runs `iree-compile` in a subprocess, so that its crashes are exceptions and `fork` stays safe."""

from __future__ import annotations

import errno
import importlib.util
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from ..errors import WaveError
from ..targets.target import Target
from .cache import cached

_FLAGS = (
    "--iree-input-type=none",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-scheduling-optimize-bindings=false",  # it would add offsets, which flat memrefs cannot take
    "--mlir-disable-threading",
)
BARE_EXECUTABLE = "hal.executable @wave"
"""Begins a line in a module that has no `@main`, and that IREE's runtime cannot load."""

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def compile_module(mlir: str, target: Target, meanwhile: Callable[[], object] = lambda: None) -> bytes:
    """`meanwhile` is called while the compiler works, if it has to."""
    # The lines that the ops came from do not change the code. In the library's kernels they are the caller's.
    key = _key(re.sub(r"(?m)^#at\d+ = loc.*\n| loc\(#at\d+\)$", "", mlir), target)
    return cached(key, lambda: run_compiler(mlir, target, meanwhile=meanwhile))


def dumps(mlir: str, target: Target, flags: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """For each pattern, the text of such files that the compiler leaves in the flags' `{folder}`."""

    def make() -> bytes:
        with _needing_temporary_files(), tempfile.TemporaryDirectory() as folder:
            run_compiler(mlir, target, *(flag.format(folder=folder) for flag in flags))
            files = (Path(folder).rglob(pattern) for pattern in patterns)
            texts = ["".join(path.read_text(errors="replace") for path in paths) for paths in files]
        return json.dumps(texts).encode()

    return list(json.loads(cached(_key(mlir, target, *flags, *patterns), make)))


def run_compiler(
    mlir: str, target: Target, *flags: str, meanwhile: Callable[[], object] = lambda: None
) -> bytes:
    command = [str(_package() / "_mlir_libs" / "iree-compile"), "-", *_FLAGS, *target.compiler_flags, *flags]
    command += ["--compile-mode=hal-executable"] * (f"\n{BARE_EXECUTABLE}" in mlir)
    with _needing_temporary_files(), tempfile.TemporaryFile() as source:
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
            if code := next((code for code in _NO_ROOM if os.strerror(code).encode() in errors), None):
                raise OSError(code, os.strerror(code))
            with tempfile.NamedTemporaryFile(prefix="wave-", suffix=".mlir", delete=False) as file:
                report = [shlex.join(command), *errors.decode(errors="replace").splitlines()]
                file.write(("".join(f"// {line}\n" for line in report) + mlir).encode(errors="replace"))
            raise RuntimeError(
                f"IREE could not compile what Wave emitted. The fault is ours, not your kernel's; "
                f"please report it with {file.name}"
            )
    return binary


@contextmanager
def _needing_temporary_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise WaveError(
            f"compiling needs temporary files, which could not be written: {error.strerror}",
            "Make room, or set TMPDIR to a folder that has some.",
        ) from None


def compiler_version() -> str:
    found = re.search(r'^VERSION = "(.*)"', _version(), re.MULTILINE)
    assert found is not None
    return found[1]


def _key(mlir: str, target: Target, *more: str) -> str:
    """The flags may say only "host", and machines may share a home folder."""
    host = sorted(torch.cpu.get_capabilities().items())
    # Without comments, so that launches that differ only in their buffers' names share a compile.
    return repr((_version(), host, _FLAGS, target.compiler_flags, more)) + re.sub(r"(?m)^//.*", "", mlir)


@cache
def _version() -> str:
    return (_package() / "version.py").read_text()


@cache
def _package() -> Path:
    """The compiler's folder. Importing it would take longer than a compile."""
    spec = importlib.util.find_spec("iree")
    for folder in (spec and spec.submodule_search_locations) or ():
        if any(Path(folder, "compiler", "_mlir_libs").glob("iree-compile*")):
            return Path(folder, "compiler")
    raise WaveError("IREE's compiler is not installed", 'Run: pip install "iree-base-compiler~=3.14.0"')
