"""The main loop that a GPU gets for attention as a formula, beside that of the hand-written loop.

It needs no GPU, and times nothing.
"""

import gpu_code
import hopper_code
from formula_cases import MASKS, by_formula, by_loop
from gpu_code import blank, verdict
from machine_code import Estimate

import wave_dsl as wave

TARGETS = {**gpu_code.TARGETS, hopper_code.ARCHITECTURE: f"cuda:{hopper_code.ARCHITECTURE}"}
MOST_RATIO = 1.05


def main_loop(kernel: wave.Kernel, architecture: str, *arguments: object) -> Estimate:
    if architecture == hopper_code.ARCHITECTURE:
        return hopper_code.of_wave(kernel, *arguments)[0]
    return gpu_code.of_kernel(kernel, arguments, architecture)[0]


def has_global_scratch(kernel: wave.Kernel, architecture: str, *arguments: object) -> bool:
    launches = kernel.with_options(target=TARGETS[architecture]).compile(*arguments)._jit.launches
    return any(x.address_space == "workspace" for launch in launches for x in launch.stages.program.buffers())


def main() -> None:
    for architecture in TARGETS:
        print(
            f"\n{architecture}: instructions in one wave's trip through the main loop, for 64 x 4096 tokens"
        )
        print(f"{'':20} formula    loop   ratio")
        for width in (64, 128):
            for mask in MASKS:
                arguments = (*blank(3, 64, 4096, width), mask)
                ours, theirs = (main_loop(x, architecture, *arguments) for x in (by_formula, by_loop))
                ratio = ours.instructions_per_unit / theirs.instructions_per_unit
                checks = {
                    "instructions": ratio <= MOST_RATIO,
                    "spills": ours.spilled_bytes <= theirs.spilled_bytes,
                    "scratch in global memory": not has_global_scratch(by_formula, architecture, *arguments),
                }
                print(
                    f"  {f'{mask}, {width} wide':20} {len(ours.loop):5} {len(theirs.loop):7} {ratio:6.2f}x   "
                    f"{verdict([name for name, holds in checks.items() if not holds])}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
