"""Compiles and runs a small kernel on each kind of target."""

from __future__ import annotations

import platform
from importlib import metadata

import torch

from ..api.kernel import kernel
from ..errors import WaveError
from ..targets.detection import check_present, device_for, target_for
from ..targets.names import SAMPLES
from ..testing import check
from ..tracing.accesses import read
from ..tracing.annotations import Memory
from ..tracing.reductions import sum
from ..tracing.register import Register
from ..tracing.symbols import symbols

M, N = symbols("M N")
_PACKAGES = ("wave-dsl", "torch", "iree-base-compiler", "iree-base-runtime")


@kernel
def _row_sums(x: Memory[M, N]) -> Register:
    return sum(read(x), dim=N)


def run() -> int:
    """Prints what works on each target. The status is 1 only if none does."""
    print(", ".join([f"Python {platform.python_version()}", *map(_installed, _PACKAGES)]))
    return int(not any([_works(name) for name in SAMPLES]))  # noqa: C419


def _installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _works(name: str) -> bool:
    try:
        check_present(name)
        device = device_for(name)
        target = target_for(name, device)
        check(_row_sums.with_options(target=name), torch.arange(300.0, device=device).view(3, 100))
    except WaveError as error:
        print(f"{name:11} no: {error.args[0]}\n{'':15} {error.args[1]}")
    except Exception as error:  # the other targets may still work
        print(f"{name:11} broken: {type(error).__name__}: {error}")
    else:
        print(f"{name:11} works{f', as {target.name}' * (target.name != name)}")
        return True
    return False
