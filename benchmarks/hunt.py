"""Times generated kernels beside eager PyTorch and the roofline, and lists the worst.

A seed gives one kernel at one shape. An odd round of the families runs versions for any size.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from case import TOLERANCES
from gpu_clocks import gpu_time
from hunt_families import DIMS, FAMILIES, Drawn
from roofline import memory_run, peak_run

import wave_dsl as wave
from wave_dsl import Memory

CLIFF = 0.7
LISTED = 25


class Found(NamedTuple):
    ratio: float
    line: str


def kernel_of(drawn: Drawn) -> wave.Kernel:
    body = drawn.ours

    def generated(x: Any, y: Any = None, z: Any = None) -> Any:
        return body(*(memory for memory in (x, y, z) if memory is not None))

    given = [Memory[tuple(DIMS[x] for x in dims)] for dims, _ in drawn.tensors]
    generated.__annotations__ = dict(zip("xyz", [*given, *[Memory[()]] * 2]))
    return wave.kernel(generated)


def meet_another_shape(kernel: wave.Kernel, drawn: Drawn, tensors: list[torch.Tensor]) -> None:
    """So that the next call gets the version for any size."""
    sizes = {dim: size for (dims, _), x in zip(drawn.tensors, tensors) for dim, size in zip(dims, x.shape)}
    longest = max(sizes, key=sizes.__getitem__)
    shorter = (
        x.narrow(dims.index(longest), 0, sizes[longest] - 1) if longest in dims else x
        for (dims, _), x in zip(drawn.tensors, tensors)
    )
    kernel.explain(*shorter)


def check(got: torch.Tensor, drawn: Drawn) -> None:
    want = drawn.theirs(*(x.double() if x.is_floating_point() else x for _, x in drawn.tensors)).double()
    error, tolerance = (got.cpu().double() - want).abs().max(), TOLERANCES.get(got.dtype, 0)
    assert got.shape == want.shape and error <= tolerance * want.abs().max(), (drawn.description, error)


def spelled(dims: str, x: torch.Tensor) -> str:
    """From the outermost in memory to the innermost."""
    axes = sorted(zip(dims, x.shape, x.stride()), key=lambda axis: -axis[2])
    return f"{str(x.dtype).removeprefix('torch.')}[{', '.join(f'{dim}={size}' for dim, size, _ in axes)}]"


def times_on_gpu(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    return {name: statistics.median(gpu_time(call).seconds) for name, call in calls.items()}


def hunt(seed: int, device: str) -> Found:
    torch.manual_seed(seed)
    drawn, is_general = FAMILIES[seed % len(FAMILIES)](Random(seed)), bool(seed // len(FAMILIES) % 2)
    kernel, tensors = kernel_of(drawn), [x.to(device) for _, x in drawn.tensors]
    if is_general:
        meet_another_shape(kernel, drawn, tensors)
    check(result := kernel(*tensors), drawn)
    calls = {"Wave": partial(kernel, *tensors), "PyTorch": partial(drawn.theirs, *tensors)}
    if device == "cpu":
        peak, peak_flops = peak_run(torch.get_num_threads(), tensors[0].dtype)
        limits = {"memory": memory_run(tensors, result), "peak": peak}
        times = wave.testing.bench(calls | limits, rounds=3, turn=0.02)
        limit = max(times["memory"], drawn.flops / peak_flops * times["peak"])
    else:
        moved = torch.empty(sum(x.nbytes for x in (*tensors, result)) // 2, dtype=torch.uint8, device=device)
        calls["PyTorch"]()
        times = times_on_gpu(calls | {"memory": moved.clone})
        limit = times["memory"]
    ratio, shapes = times["PyTorch"] / times["Wave"], ", ".join(spelled(*x) for x in drawn.tensors)
    figures = f"{ratio:6.2f}x {min(limit / times['Wave'], 1):4.0%} of roofline {times['Wave'] * 1e3:8.3f} ms"
    return Found(ratio, f"{seed:5} {figures}  {drawn.description}: {shapes}{', any size' * is_general}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="by default, COUNT of them from FIRST on")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=340)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options, found = parser.parse_args(), []
    for seed in options.seeds or range(options.first, options.first + options.count):
        found.append(hunt(seed, options.device))
        print(found[-1].line, flush=True)
    ratios = [x.ratio for x in found]
    print("\nThe worst, by PyTorch's time over Wave's:", *(x.line for x in sorted(found)[:LISTED]), sep="\n")
    below, mean = sum(ratio < CLIFF for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"{below} of {len(found)} are below {CLIFF}x, and the geometric mean is {mean:.2f}x")


if __name__ == "__main__":
    main()
