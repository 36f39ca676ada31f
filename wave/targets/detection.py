"""From the device that tensors are on to a target, and back. PyTorch calls AMD's GPUs `cuda` too."""

from __future__ import annotations

import torch

from ..errors import WaveError
from .gpu import GpuTarget
from .names import DETECTED, INTERPRET, find_target, simulator_for
from .target import Target

_EXAMPLES = {"rocm": "rocm:gfx942", "cuda": "cuda:sm_80"}


def target_for(name: str | None, device: torch.device) -> Target:
    """With no name, or no architecture in it, the tensors' device decides."""
    if name == INTERPRET:
        raise WaveError(
            "the interpreter compiles nothing", 'Use .with_options(target="cpu") to see compiled code.'
        )
    if device.type == "cuda" and name in (None, *DETECTED):
        family, architecture = architecture_of(device)
        if name in (None, family):
            return find_target(f"{family}:{architecture}")
    if name in DETECTED:
        raise WaveError(
            f'target "{name}" takes its architecture from the tensors\' GPU, '
            f"but they are on device {device}, which is no such GPU",
            f"Move them to one; that needs a {name} build of PyTorch. "
            f'To compile without one, name it: "{_EXAMPLES[name]}".',
        )
    return find_target(name or "cpu")


def device_for(name: str | None) -> torch.device:
    """Where a kernel without tensor arguments puts its results."""
    if str(name).partition(":")[0] in DETECTED and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def check_present(name: str) -> None:
    """For a name that stands for the tensors' GPU: that there can be such tensors."""
    device = device_for(name)
    if name in DETECTED and (device.type != "cuda" or architecture_of(device)[0] != name):
        sample = find_target(_EXAMPLES[name])
        assert isinstance(sample, GpuTarget) and sample.driver
        raise WaveError(f"PyTorch {torch.__version__} sees no such GPU", sample.driver.how_to_install)


def architecture_of(device: torch.device) -> tuple[str, str]:
    """The family of targets, and the architecture's name in it."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return "rocm", properties.gcnArchName.partition(":")[0]  # as in gfx942:sramecc+:xnack-
    return "cuda", f"sm_{properties.major}{properties.minor}"


def check_on_host(target: Target, device: torch.device) -> None:
    if device.type != "cpu":
        raise WaveError(
            f"the tensors are on device {device}, but the target is {target.name}", "Move them with .cpu()."
        )


def check_on_gpu(target: GpuTarget, device: torch.device) -> None:
    found = ":".join(architecture_of(device)) if device.type == "cuda" else None
    if found is None or target.architecture != getattr(find_target(found), "architecture", None):
        raise WaveError(
            f"the target is {target.name}, but the tensors are on device {device}"
            + (f", which is {found}" if found else ""),
            f'Move them to such a GPU, or use target="{simulator_for(target.name)}" to simulate one.',
        )
