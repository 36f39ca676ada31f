"""Runs random `nn` programs with and without `accelerate()` for as long as asked. `make fuzz-nn` calls it."""

import argparse
import faulthandler
import itertools
import os
import secrets
import sys
import time
from collections import Counter
from pathlib import Path

from nn_fuzzer.case import Case
from nn_fuzzer.programs import generate


def fault_of(script, device):
    try:
        Case(script, device).check()
    except AssertionError as fault:
        return fault
    return None


def shrunk(program, device):
    while simpler := next((x for x in program.simpler() if fault_of(str(x), device)), None):
        program = simpler
    return program


def campaign(options):
    """Gives the number of programs that failed."""
    options.folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes
    passed, failed, served, left = 0, 0, Counter(), Counter()
    for seed in itertools.count(options.seed):
        if time.monotonic() > deadline or passed + failed >= options.programs:
            break
        program, path = generate(seed, options.device), options.folder / f"nn-{seed}.py"
        path.write_text(str(program))  # it stays there if the process dies
        try:
            report = Case(str(program), options.device).check()
        except AssertionError:
            failed += 1
            path.write_text(script := str(shrunk(program, options.device)))
            print(f"{fault_of(script, options.device)}\nTo run it again: {sys.argv[0]} {path}", flush=True)
        else:
            path.unlink()
            passed += 1
            served += report.wave
            left += Counter(name for name, _ in report.pytorch.elements())
    print(f"From seed {options.seed}, {passed} programs passed and {failed} failed. The library served:")
    for name in sorted(served | left):
        print(f"{served[name]:7} of {served[name] + left[name]:7} calls of {name}")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", type=Path, help="run these again instead")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--programs", type=int, default=sys.maxsize, help="stop at so many")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1 << 32))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="that of the tensors")
    parser.add_argument("--target", help="in place of the device's own, such as interpret, which is quicker")
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for the scripts that fail")
    options = parser.parse_args()
    faulthandler.enable()
    if options.target:
        os.environ["WAVE_TARGET"] = options.target
    if not options.scripts:
        return campaign(options) > 0
    faults = {path: fault_of(path.read_text(), options.device) for path in options.scripts}
    for path, fault in faults.items():
        print(f"{path}: {fault or 'passed'}")
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())
