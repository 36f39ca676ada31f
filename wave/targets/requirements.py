"""What a saved kernel asks of the hardware that loads it. Every word here is part of the file's format."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import WaveError
from ..ir.launch import Interface
from .cpu import CpuTarget, missing_features
from .gpu import GpuTarget
from .names import find_target, real_name
from .target import Target


def encode_target(target: Target) -> dict[str, Any]:
    if isinstance(target, CpuTarget):
        return {"name": target.name, "features": target.features}
    assert isinstance(target, GpuTarget)
    if target.simulated:
        raise WaveError(
            f"{target.name} is a simulator, which has no binary to save",
            f'Compile for the GPU itself: target="{real_name(target)}".',
        )
    return {"name": target.name, "device": target.module_attributes}


def decode_target(entry: Mapping[str, Any], path: Path) -> Target:
    """An AMD or NVIDIA GPU is checked with each call, whose tensors say which one is meant."""
    if "features" in entry and (missing := missing_features(*entry["features"])):
        raise WaveError(
            f"{path} was compiled for a CPU with {', '.join(missing)}, which this machine lacks",
            'Compile it for a CPU that both machines can be, such as target="cpu:x86-64-v3".',
        )
    target = find_target(entry["name"])
    # Any other name stands for the same hardware on every machine.
    is_vulkan = isinstance(target, GpuTarget) and target.family == "vulkan"
    if is_vulkan and encode_target(target)["device"] != entry["device"]:
        raise WaveError(
            f"{path} was compiled for a Vulkan device with other limits or features than this one's",
            "Compile and save it on a machine with this device.",
        )
    return target


def bound_words_in_format_1(target: Target, interface: Interface) -> bool:
    """Whether a kernel saved in format 1 takes its words in a buffer: past 64, or on Vulkan always."""
    return isinstance(target, GpuTarget) and interface.word_count > (0 if target.copies_tensors else 64)
