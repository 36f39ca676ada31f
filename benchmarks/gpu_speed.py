"""Times Wave's library beside Triton and PyTorch on an NVIDIA GPU, and prints a line for each case.

With no GPU it rehearses at tiny sizes, in Wave's simulator and Triton's interpreter, and measures nothing.
"""

import argparse
import fcntl
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import IO, Any

ANY_SIZE = [
    *("gemm-bf16-nk", "attention-64-causal", "backward-128-causal", "decoding", "softmax"),
    *(f"model-{x}" for x in ("linear-64", "linear-down-64", "linear-cube-512", "vit", "rope", "conv2d-64")),
]
"""The cases that are timed in their version for any size too, which a model with varying shapes runs."""


def prepare_rehearsal() -> None:
    os.environ.update(TRITON_INTERPRET="1", WAVE_TARGET="sim:sm_90a")  # Triton looks as it is imported
    from triton.runtime import interpreter

    # Triton 3.6 reads a loop's bound with int() of a one-element array, which recent NumPy refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


@cache
def cases() -> dict[str, Callable[[], Any]]:
    from gpu_clocks import HAS_GPU

    if not HAS_GPU:
        prepare_rehearsal()
    import gpu_model_cases
    import gpu_speed_cases

    exact = gpu_speed_cases.CASES | {f"model-{name}": x for name, x in gpu_model_cases.CASES.items()}
    return exact | {f"any-size-{name}": partial(for_any_size, exact[name]) for name in ANY_SIZE}


def for_any_size(make: Callable[[], Any]) -> Any:
    """From here on, the process compiles what it would for the library's second shape."""
    from wave_dsl.targets.gpu import GpuTarget

    GpuTarget.prefers_exact_sizes = False
    return make()._replace(triton={})


def run(name: str, lock: IO[str]) -> bool:
    """Processes that share the lock compile together, and each has the machine to itself while it times."""
    make = cases()[name]
    from gpu_comparison import compare

    return compare(name, make, await_turn=partial(fcntl.flock, lock, fcntl.LOCK_EX))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to run; by default, all")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--lock", type=open, help="a file by which cases that start together take turns")
    options = parser.parse_args()
    if options.lock:
        fcntl.flock(options.lock, fcntl.LOCK_SH)  # before the imports, which would disturb another's timing
    if unknown := [name for name in options.names if name not in cases()]:
        parser.error(f"no such case: {', '.join(unknown)}. --list prints the names.")
    names = options.names or [*cases()]
    if options.list:
        print("\n".join(names))
    elif len(names) == 1:
        with options.lock or tempfile.TemporaryFile("w") as lock:
            sys.exit(not run(names[0], lock))
    else:
        # A process each: from its second shape on, a library kernel runs a version compiled for any size.
        statuses = [subprocess.run([sys.executable, __file__, name]).returncode for name in names]
        sys.exit(any(statuses))


if __name__ == "__main__":
    main()
