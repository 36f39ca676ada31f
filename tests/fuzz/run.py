"""Fuzzes the compiler for as long as asked, or runs scripts that it saved. `make fuzz` calls it."""

import argparse
import hashlib
import itertools
import multiprocessing
import secrets
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))  # as pytest does

from fuzzer import formulas, products, programs
from fuzzer.case import load
from fuzzer.generation import each_script
from fuzzer.gradients import programs as gradients

_ORACLES = {"interpreter": programs, "pytorch": formulas, "products": products, "gradients": gradients}
_BATCH = 100  # programs from one seed
_HANG_SECONDS = 600  # LLVM can take minutes to allocate the registers of a large GPU kernel


class Fault(Exception):
    pass


class Worker:
    """A process of its own runs the kernels, so that a crash or a hang is a failure like any other."""

    def __init__(self):
        self.process = None

    def check(self, path, target, schedules):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=[theirs], daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((path, target, schedules))
        with suppress(EOFError):
            if self.pipe.poll(_HANG_SECONDS):
                if isinstance(outcome := self.pipe.recv(), str):
                    raise Fault(outcome)
                return outcome
        process, self.process = self.process, None
        process.join(1)
        ending = "hung" if process.exitcode is None else f"died with status {process.exitcode}"
        process.kill()
        raise Fault(f"on {target}, the process {ending}")


def _serve(pipe):
    with suppress(EOFError):
        while True:
            path, target, schedules = pipe.recv()
            try:
                pipe.send(load(path).check(target, schedules))
            except Exception:
                pipe.send(traceback.format_exc(limit=-6))


class Campaign:
    def __init__(self, options):
        self.options, self.worker = options, Worker()
        self.deadline = time.monotonic() + 60 * options.minutes
        self.passed, self.runs, self.faults = Counter(), Counter(), Counter()
        self.seen = set()

    def is_over(self, target):
        return time.monotonic() > self.deadline or self.passed[target] >= self.options.programs

    def run(self):
        self.options.folder.mkdir(parents=True, exist_ok=True)
        seeds = itertools.count(self.options.seed)
        while targets := [target for target in self.options.targets if not self.is_over(target)]:
            for target, number in zip(targets, seeds):
                self.batch(target, number)
                print(f"seed {number}: {self}", flush=True)

    def check(self, path, target, counts=True):
        ran = self.worker.check(path, target, self.options.schedules)
        self.passed[target] += bool(ran) * counts
        self.runs[target] += ran * counts

    def replay(self, path, target):
        try:
            self.check(path, target)
        except Fault as fault:
            self._report(target, path, fault)

    def batch(self, target, number):
        generator, failure, outlines = _ORACLES[self.options.oracle], [], set()

        def attempt(script):
            digest = hashlib.sha256(script.partition("CASE")[0].encode()).hexdigest()
            path = self.options.folder / f"{target.replace(':', '-')}-{digest[:12]}.py"
            outline = generator.outline(script)
            if not failure and (path in self.seen or outline in outlines or self.is_over(target)):
                return
            outlines.add(outline)
            self.seen.add(path)
            path.write_text(script)
            try:
                self.check(path, target, counts=not failure)
            except Fault as fault:
                failure[:] = path, script, fault
                raise
            finally:
                if not self.options.keep:
                    path.unlink()

        try:
            each_script(generator, attempt, number, _BATCH, self.options.shrink)
        except Exception:
            if not failure:
                raise
            path, script, fault = failure
            path.write_text(script)
            self._report(target, path, fault)

    def _report(self, target, path, fault):
        self.faults[target] += 1
        print(f"{fault}\nTo run it again: python tests/fuzz/run.py --targets {target} {path}", flush=True)

    def __str__(self):
        return "; ".join(
            f"{x}: {self.passed[x]} programs passed in {self.runs[x]} runs, {self.faults[x]} failed"
            for x in self.options.targets
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", type=Path, help="run these again instead")
    parser.add_argument("--targets", type=lambda text: text.split(","), default=["cpu"])
    parser.add_argument("--oracle", choices=_ORACLES, default="interpreter", help="each has its own programs")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--programs", type=int, default=sys.maxsize, help="stop at so many for each target")
    parser.add_argument("--schedules", type=int, default=3, choices=range(1, 6), help="for each program")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1 << 32))
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for the scripts that fail")
    parser.add_argument("--keep", action="store_true", help="the scripts that pass, too")
    options = parser.parse_args()
    campaign = Campaign(options)
    if options.scripts:
        for path, target in itertools.product(options.scripts, options.targets):
            campaign.replay(path, target)
        print(campaign)
    else:
        campaign.run()
    return campaign.faults.total() > 0


if __name__ == "__main__":
    sys.exit(main())
