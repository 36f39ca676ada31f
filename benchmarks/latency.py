"""Prints each case's time from trace to MLIR, and to its first result in a new process with no cache."""

import multiprocessing
import os
import tempfile
import time
from itertools import islice

from example_cases import example_cases

import wave_dsl as wave

TILES = (64, 256, 1024)


def tiled(kernel: wave.Kernel, tile: int) -> wave.Kernel:
    """Rows are `M` in every case, and the longest loop or reduction is over `K` or else `N`."""
    rows, columns, depth = wave.symbols("M N K")
    constraints = [wave.WorkgroupConstraint(rows, tile), wave.WaveConstraint(rows, tile)]
    if any(
        "K" in annotation.dims
        for annotation in kernel.__annotations__.values()
        if hasattr(annotation, "dims")
    ):
        constraints += [wave.WorkgroupConstraint(columns, tile), wave.WaveConstraint(columns, tile)]
        return kernel.with_options(constraints=[*constraints, wave.TilingConstraint(depth, tile)])
    return kernel.with_options(constraints=[*constraints, wave.TilingConstraint(columns, tile)])


def measure(number: int) -> None:
    case = next(islice(example_cases(), number, None))
    start = time.perf_counter()
    case.call_ours()
    first_call = time.perf_counter() - start
    to_mlir = []
    for kernel in (case.ours.with_options(), *(tiled(case.ours, tile) for tile in TILES)):
        start = time.perf_counter()
        assert kernel.compile(*case.arguments).mlir
        to_mlir.append(time.perf_counter() - start)
    verdict = "met" if first_call < 3 and max(to_mlir) < 0.2 else "MISSED"
    print(
        f"{case.name:30} {first_call:10.2f} {' '.join(f'{t:8.3f}' for t in to_mlir)}   {verdict}", flush=True
    )


if __name__ == "__main__":
    tiles = " ".join(f"at {tile}".rjust(8) for tile in TILES)
    print(f"\n{'seconds':30} first call  to MLIR {tiles}", flush=True)
    for number in range(sum(1 for _ in example_cases())):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(number,))
        with tempfile.TemporaryDirectory() as folder:
            os.environ["WAVE_CACHE_DIR"] = folder
            process.start()
            process.join()
        assert process.exitcode == 0
