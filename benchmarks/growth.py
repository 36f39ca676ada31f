"""Prints how compile time grows with a kernel, what a refusal costs, and whether memory stays flat."""

import gc
import itertools
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import torch

import wave_dsl as wave
from wave_dsl import Memory, read

M, N, K = wave.symbols("M N K")


def elementwise(x, w):
    return wave.maximum(x * 0.5 + 1, -x) * x - 2


def reduction(x, w):
    return x - wave.sum(x, dim=N) / N


def loop(x, w):
    @wave.reduction(K, init_args=[x])
    def total(so_far):
        return so_far + wave.sum(read(w), dim=K)

    return total


def products(x, w):
    return wave.mma(wave.mma(x, read(w), dim=N).to(w.dtype), read(w), dim=K).to(w.dtype)


# The usual number of each: 100 operations or so, or as many passes and products as attention has.
STAGES = {elementwise: 8, reduction: 3, loop: 2, products: 1}


@wave.kernel
def repeated(x: Memory[M, N], w: Memory[N, K], stage: wave.constexpr, count: wave.constexpr):
    value = read(x)
    for _ in range(count):
        value = stage(value, w)
    return value


def mib(field: str) -> float:
    gc.collect()
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def compile_time() -> None:
    arguments = torch.randn(256, 64).half(), torch.randn(64, 64).half()
    for target, (stage, usual) in itertools.product(["cpu", "cuda:sm_80"], STAGES.items()):
        times = []
        for count in (usual, 10 * usual):
            start = time.perf_counter()
            compiled = repeated.with_options(target=target).compile(*arguments, stage, count)
            lowered = time.perf_counter()
            assert compiled.asm
            times.append((lowered - start, time.perf_counter() - start))
        spelled = (f"{a:.2f} s to {b:.2f} s, {b / a:.1f}x" for a, b in zip(*times))
        print(f"{target:11}{stage.__name__:12}", "to MLIR {}; in all {}".format(*spelled), flush=True)


def refusal() -> None:
    start = time.perf_counter()
    try:
        repeated(torch.ones(4, 4), torch.ones(4, 4), elementwise, 10**9)
    except wave.WaveError as error:
        print(f"{error.args[0]}: {time.perf_counter() - start:.1f} s, {mib('VmHWM'):.0f} MiB at the peak")


def memory() -> None:
    rows, w = torch.ones(120, 120), torch.ones(120, 1)
    shapes = itertools.product(range(17, 117), repeat=2)
    for title, calls in {
        "a million calls": itertools.repeat((rows[:4, :4], w[:4]), 10**6),
        "ten thousand shapes": ((rows[:m, :n], w[:n]) for m, n in shapes),
    }.items():
        calls, used = list(calls), []
        for part in range(5):
            for arguments in calls[part::5]:
                repeated(*arguments, reduction, 1)
            used.append(f"{mib('VmRSS'):.1f}")
        print(f"MiB after each fifth of {title}: {', '.join(used)}", flush=True)


if __name__ == "__main__":
    for measure in (compile_time, refusal, memory):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["WAVE_CACHE_DIR"] = folder
            process = multiprocessing.get_context("spawn").Process(target=measure)
            process.start()
            process.join()
        assert process.exitcode == 0
