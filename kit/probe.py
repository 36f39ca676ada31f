"""Prints as JSON the fields of a `Machine`, or with the argument `vulkan` that device."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

from wave_dsl import WaveError
from wave_dsl.targets.detection import device_for, gpu_of
from wave_dsl.targets.vulkan import vulkan_device


def driver_version() -> str:
    if torch.version.hip:
        return f"HIP {torch.version.hip}"
    if not shutil.which("nvidia-smi"):
        return f"unknown, as there is no nvidia-smi; PyTorch is built for CUDA {torch.version.cuda}"
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.partition("\n")[0]


def link_libcuda() -> None:
    """The tests also launch through IREE's runtime, which knows the driver only as libcuda.so."""
    link = Path(os.environ["WAVE_KIT_LIBRARIES"], "libcuda.so")
    if loaded := re.search(r"/.*/libcuda\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE):
        link.unlink(missing_ok=True)
        link.symlink_to(loaded[0])


def machine() -> dict:
    facts, found = {"Card": "none", "Driver": "none"}, {}
    if gpu := gpu_of(device_for("cuda")):
        card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {gpu.architecture}"
        facts = {"Card": card, "Driver": driver_version()}
        found = {"gpu": gpu.family, "gpu_bytes": torch.cuda.get_device_properties(gpu.index).total_memory}
        found["is_hopper"] = gpu.target_name == "cuda:sm_90a"
        link_libcuda()
    facts["CPU"] = f"{torch.cpu.get_capabilities()['cpu_name']}, {len(os.sched_getaffinity(0))} cores"
    versions = [f"Python {platform.python_version()}", f"PyTorch {torch.__version__}"]
    versions += [
        f"{x.name} {x.version}" for x in metadata.distributions() if re.match("triton|iree", str(x.name))
    ]
    facts["Software"] = ", ".join(versions)
    return {"facts": facts, **found}


def vulkan() -> dict:
    try:
        device = vulkan_device()
    except WaveError as error:
        return {"name": f"none: {error.args[0]}"}
    return {"name": f"{device.name}, {device.driver_version}", "is_lavapipe": device.is_lavapipe}


print("\n" + json.dumps({"machine": machine, "vulkan": vulkan}[sys.argv[1]]()))
