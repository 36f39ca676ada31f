"""Prints what a call costs beside its work: once warm, and as the first of a process with a warm cache."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import torch

import wave_dsl as wave
from wave_dsl import kernels
from wave_dsl.testing import bench

(N,) = wave.symbols("N")
CALLS = 100

NEW_PROCESS = """
import time, iree.runtime, sympy, torch
x = torch.randn(2, 128, 64)
start = time.perf_counter()
from wave_dsl import kernels
kernels.{call}
print(time.perf_counter() - start)
"""


@wave.kernel
def scaled_sum(x: wave.Memory[N], y: wave.Memory[N]):
    return wave.read(x) * 2 + wave.read(y)


def repeat(function, arguments) -> None:
    for _ in range(CALLS):
        function(*arguments)


def warm_call(name: str, ours, eager, *arguments) -> None:
    sides = {"Wave": ours, "torch.compile": torch.compile(eager)}
    for side in sides.values():
        torch.testing.assert_close(side(*arguments), eager(*arguments))
    ours, theirs = bench({name: partial(repeat, side, arguments) for name, side in sides.items()}).values()
    print(f"warm {name:18} {ours / CALLS * 1e6:5.1f} us, {ours / theirs:.2f} of torch.compile's")


def second_process(call: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode.
        changes = {"WAVE_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-Pc", NEW_PROCESS.format(call=call)]
        cold, *warm = (float(subprocess.check_output(command, env=os.environ | changes)) for _ in range(4))
    print(f"{call:40} first process {cold:.2f} s, later ones {min(warm):.2f} s")


if __name__ == "__main__":
    warm_call("kernel", scaled_sum, lambda x, y: x * 2 + y, *torch.randn(2, 16))
    warm_call("kernels.softmax", partial(kernels.softmax, dim=1), lambda x: x.softmax(1), torch.randn(4, 16))
    for call in ("softmax(x, -1)", "matmul(x, x.mT)", "scaled_dot_product_attention(x, x, x)"):
        second_process(call)
