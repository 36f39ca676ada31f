"""What a saved kernel asks of the IREE that loads it."""

from __future__ import annotations

from importlib.metadata import version
from pathlib import Path

from ..errors import WaveError
from ..toolchain.compiler import compiler_version


def runs_binaries_of(iree: str, path: Path) -> bool:
    """If not, the MLIR beside them is compiled again, which takes the compiler."""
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
