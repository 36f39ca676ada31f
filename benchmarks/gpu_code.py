"""Wave's GPU code beside Triton's: static estimates from the machine code, and counts from the simulator.

It needs no GPU. gpu_speed.py times both on one.
"""

import argparse
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from gpu_cases import GpuCase, attentions, gemms, streams
from machine_code import Code, Estimate, estimate

import wave_dsl as wave
from wave_dsl.toolchain.listing import assembly

TARGETS = {"gfx942": "rocm:gfx942", "sm_80": "cuda:sm_80"}
MOST_RAGGED = 1.25
TOLERANCE = 2e-3  # of the largest element of an f16 result

blank = partial(torch.empty, dtype=torch.float16, device="meta")
randn = partial(torch.randn, dtype=torch.float16)


def triton_options(architecture: str) -> list[dict[str, int]]:
    """What a user would give `triton.autotune`."""
    space = {"num_warps": (4, 8), "num_stages": (2, 3, 4)}
    if architecture.startswith("gfx"):
        space = {"num_warps": (4, 8), "num_stages": (2,), "matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)}
    return [dict(zip(space, values)) for values in itertools.product(*space.values())]


def best_of_triton(case: GpuCase, architecture: str) -> tuple[Estimate, str]:
    """The fewest instructions for the work, if possible with no spills."""
    tried = (
        (estimate(case.triton.compile(architecture, **options), architecture), options)
        for options in triton_options(architecture)
    )
    best, options = min(tried, key=lambda pair: (pair[0].spilled_bytes > 0, pair[0].instructions_per_unit))
    return best, " ".join(f"{name}={value}" for name, value in options.items())


def of_wave(case: GpuCase, architecture: str, **options: object) -> tuple[Estimate, str]:
    return of_kernel(case.kernel.with_options(**options), case.arguments, architecture)


def of_kernel(kernel: wave.Kernel, arguments: tuple[object, ...], architecture: str) -> tuple[Estimate, str]:
    """Of the launch that has the products."""
    version = kernel.with_options(target=TARGETS[architecture]).compile(*arguments)
    launch = next(launch for launch in version._jit.launches if launch.stages["schedule"].instructions)
    plan = launch.stages["schedule"]
    waves, shared = plan.threads // plan.target.threads_per_wave, launch.interface.shared.values()
    dynamic_bytes = max(place.stop for place in shared) if architecture == "sm_80" else 0
    code = Code(assembly(launch.mlir, plan.target), waves, dynamic_bytes)
    tiles = "x".join(str(n) for dim, n in (plan.waves | plan.steps).items() if n > 1)
    copies = f", after {len(version._jit.launches) - 1} aligning copies" * (len(version._jit.launches) > 1)
    return estimate(code, architecture), f"{tiles}, {waves} waves{copies}"


def shortfalls(ours: Estimate, theirs: Estimate) -> list[str]:
    checks = {
        "instructions": ours.instructions_per_unit <= theirs.instructions_per_unit,
        "cycles": ours.cycles is None or ours.cycles / ours.units <= theirs.cycles / theirs.units,
        "spills": not ours.spilled_bytes,
        "occupancy": ours.occupancy >= theirs.occupancy,
    }
    return [name for name, holds in checks.items() if not holds]


def verdict(missed: list[str]) -> str:
    return f"MISSED: {', '.join(missed)}" if missed else "met"


def show(name: str, code: Estimate, note: str) -> None:
    cycles = f"{code.cycles:6.0f} {code.cycles / code.units:8.2f}" if code.cycles else " " * 15
    print(
        f"  {name:24} {len(code.loop):6} {code.instructions_per_unit:8.2f} {cycles} {code.registers:9} "
        f"{code.spilled_bytes:7} {code.shared_bytes:7} {code.occupancy:6}   {note}",
        flush=True,
    )


def main_loops(architecture: str, chosen: Callable[[Iterator[GpuCase]], list[GpuCase]]) -> None:
    print(f"\n{architecture}: one wave's trip through the main loop. A unit is 16x16x16 of matrix work.")
    print(f"{'':26} instr. per unit cycles per unit registers spilled  shared  waves")
    aligned = chosen([*gemms(blank, 4096, 4096, 4096), *attentions(blank, 64, 4096)])
    ragged = chosen([*gemms(blank, 4001, 4003, 4005), *attentions(blank, 64, 4001)])
    for case, odd in zip(aligned, ragged):
        print(case.name)
        theirs, options = best_of_triton(case, architecture)
        show("Triton", theirs, options)
        for name, constraints in [("the same tile", case.tiles), ("default", ())]:
            ours, note = of_wave(case, architecture, constraints=constraints)
            show(f"Wave, {name}", ours, f"{note}: {verdict(shortfalls(ours, theirs))}")
            dynamic = [constraint.dim for constraint in case.tiles]
            any_size, note = of_wave(odd, architecture, constraints=constraints, dynamic=dynamic)
            ratio = any_size.instructions_per_unit / ours.instructions_per_unit
            missed = ["instructions"] * (ratio > MOST_RAGGED)
            show("  ragged and dynamic", any_size, f"{note}: {ratio:.2f}x, {verdict(missed)}")
        show("Triton, ragged", *best_of_triton(odd, architecture))


def checked(case: GpuCase, result: torch.Tensor | None) -> None:
    got = (case.arguments[-1] if result is None else result).double()
    want = case.eager(*(x.double() if isinstance(x, torch.Tensor) else x for x in case.arguments))
    assert (got - want).abs().max() <= TOLERANCE * want.abs().max(), f"{case.name} is wrong"


def simulate(case: GpuCase, architecture: str, **options: object) -> wave.Counts:
    """A race raises."""
    counts = case.kernel.with_options(target=TARGETS[architecture], **options).simulate(*case.arguments)
    checked(case, counts.result)
    return counts


def simulations(architecture: str, chosen: Callable[[Iterator[GpuCase]], list[GpuCase]]) -> None:
    print(f"\n{architecture} in the simulator: every result is right, and there is no race.")
    print(f"{'':44} barriers shared accesses conflicts")
    shapes = {"aligned": (256, 256, 256), "ragged, dynamic": (201, 203, 205)}
    for kind, (m, n, k) in shapes.items():
        for case in chosen([*gemms(randn, m, n, k), *attentions(randn, 1, m)]):
            dynamic = [constraint.dim for constraint in case.tiles] * (kind != "aligned")
            counts = simulate(case, architecture, constraints=case.tiles, dynamic=dynamic)
            shared = counts.shared_reads + counts.shared_writes
            note = verdict(["conflicts"] * bool(shared.conflicts)) if "GEMM" in case.name else ""
            name = f"{case.name}, {kind}"
            print(f"{name:44} {counts.barriers:8} {shared.instructions:15} {shared.conflicts:9}   {note}")

    print(f"\n{'':44} bits coalesced reads of the input   Triton's instructions")
    for rows, width in [(64, 1024), (64, 4096), (64, 32768)]:
        for case in chosen(streams(randn, rows, width)):
            counts, x = simulate(case, architecture), case.arguments[0]
            traffic, reads = (
                counts.loads + counts.stores,
                next(iter(counts.tensors.values())).loads.bytes / x.nbytes,
            )
            checks = {
                "width": [*traffic.widths] == [128],
                "coalescing": traffic.efficiency == 1,
                "reads": reads == 1,
            }
            theirs = estimate(
                case.triton.compile(architecture, num_warps=4 if width <= 4096 else 16), architecture
            )
            print(
                f"{f'{case.name}, {rows}x{width}':44} {'/'.join(map(str, traffic.widths)):4} "
                f"{traffic.efficiency:9.0%} {reads:18.2f}   {' '.join(sorted(set(theirs.accesses)))}   "
                f"{verdict([name for name, holds in checks.items() if not holds])}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="run only the cases whose name contains this")
    parser.add_argument("--architectures", nargs="*", choices=TARGETS, default=[*TARGETS])
    options = parser.parse_args()
    if "gfx942" in options.architectures and not shutil.which("llvm-mca"):
        sys.exit("This needs llvm-mca, version 17 or later, on the PATH.")

    def chosen(cases: Iterator[GpuCase]) -> list[GpuCase]:
        return [case for case in cases if options.match in case.name]

    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as Wave does
    torch.manual_seed(0)
    for architecture in options.architectures:
        main_loops(architecture, chosen)
        simulations(architecture, chosen)


if __name__ == "__main__":
    main()
