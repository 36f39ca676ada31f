"""Prints how Wave scales, how it shares the cores with PyTorch, and what tuning adds to its defaults."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import custom_cases
import torch
from example_cases import attention, gemm, whole_row_softmax
from torch import randn

from wave_dsl import kernels
from wave_dsl.testing import bench

PEAK_MEMORY = """
import pathlib, re, torch
from wave_dsl import kernels
def kib(name):
    return int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
for length in (100, 200):
    kernels.scaled_dot_product_attention(*torch.randn(3, 1, 2, length, 64), is_causal=True)
tensors = torch.randn(3, 1, 2, {length}, 64)
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kib("VmRSS")
result = kernels.scaled_dot_product_attention(*tensors, is_causal=True)
print((kib("VmHWM") - before) / 1024, result.nbytes / 2**20)
"""


def memory() -> None:
    for length in (8192, 32768):
        output = subprocess.check_output([sys.executable, "-Pc", PEAK_MEMORY.format(length=length)])
        growth, result = map(float, output.split())
        print(f"attention over {length} tokens takes {growth:.1f} MiB, of which the result is {result:.1f}")


def scaling() -> None:
    softmax, sdpa = partial(kernels.softmax, dim=1), kernels.scaled_dot_product_attention
    weights, queries = randn(3072, 3072), randn(1, 1, 512, 64)
    for name, function, arguments in [
        ("GEMM, rows", kernels.matmul, lambda n: (randn(1056 * n, 3072), weights)),
        ("attention, keys", sdpa, lambda n: (queries, *randn(2, 1, 1, 100_000 * n, 64))),
        ("softmax, rows", softmax, lambda n: (randn(4096 * n, 4096),)),
    ]:
        once, tenfold = bench({str(n): partial(function, *arguments(n)) for n in (1, 10)}, rounds=2).values()
        print(f"{name:18} ten times the work takes {tenfold / once:.1f} times as long")


def interleaving() -> None:
    """Each side's median time when the two alternate, over that when it runs alone."""

    def medians(*calls: Callable[[], object]) -> torch.Tensor:
        stamps = []
        for call in calls * 100:
            stamps.append(time.perf_counter())
            call()
        return (
            torch.tensor([*stamps, time.perf_counter()], dtype=torch.float64)
            .diff()
            .view(100, -1)
            .median(0)[0]
        )

    a, b = randn(2, 512, 512)
    ours, theirs = partial(kernels.matmul, a, b), partial(torch.matmul, a, b)
    rounds = [torch.cat([medians(ours), medians(theirs), medians(ours, theirs)]) for _ in range(7)]
    alone, together = torch.stack(rounds).amin(0).view(2, 2)
    print("alternating GEMMs: Wave's takes {:.2f} times as long, PyTorch's {:.2f}".format(*together / alone))


def tuning(seconds: float = 20) -> None:
    qkv = (*randn(3, 1, 8, 1024, 64),)
    for name, kernel, arguments in [
        ("GEMM 1024^3", gemm, (*randn(2, 1024, 1024),)),
        ("causal attention", attention, (*qkv, True)),
        ("softmax", whole_row_softmax, (*randn(2, 1024, 2048),)),
        ("biased attention", custom_cases.biased_attention, (*randn(3, 12, 512, 64), randn(12, 512, 512))),
        ("transpose", custom_cases.transpose, (randn(2000, 1500),)),
        ("L1 distances", custom_cases.manhattan, (*randn(2, 512, 128),)),
    ]:
        sides = {"default": kernel.with_options(), "tuned": kernel.autotune(*arguments, seconds=seconds)}
        default, tuned = bench({side: partial(call, *arguments) for side, call in sides.items()}).values()
        print(
            f"{name:18} the default takes {default / tuned:.2f} times as long as the tuned schedule",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WAVE_CACHE_DIR"] = folder  # with no earlier tuning records
        for measure in (memory, scaling, interleaving, tuning):
            measure()
