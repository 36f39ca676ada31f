"""What each part of the kit runs."""

import itertools
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import Jobs, Outcome
from report import Machine, Report

KERNEL_TESTS, LAUNCH_TESTS, LIBRARY_TESTS = "tests/kernel", "tests/backends/gpu/drivers", "tests/library"
HOPPER_TESTS = "tests/backends/gpu/hopper"
BENCHMARK = "benchmarks/gpu_speed.py"

# After these, a test or a case is taken to hang. A rehearsal is far slower.
HANGS_AFTER = {"gpu": 150, "rehearsal": 900}

# Of a GPU's memory, for one process.
BYTES_FOR_A_TEST, BYTES_FOR_A_CASE = 1 << 30, 3 << 30


def smoke(jobs: Jobs, report: Report, machine: Machine, match: str) -> None:
    run_tests(jobs._replace(cores=min(jobs.cores, 3)), report, machine, {"kit/smoke.py": [""]}, match)


def check(jobs: Jobs, report: Report, machine: Machine, match: str) -> None:
    if gpu := machine.gpu:
        suites = {LAUNCH_TESTS: ["real"], KERNEL_TESTS: [gpu], LIBRARY_TESTS: [gpu]}
        if machine.is_hopper:
            suites[HOPPER_TESTS] = ["cuda:sm_90a"]
            for path in KERNEL_TESTS, LIBRARY_TESTS:
                suites[path].append("cuda:sm_90")  # the code of other NVIDIA chips
    else:
        suites = {LAUNCH_TESTS: ["stand-in:cuda"], KERNEL_TESTS: ["sim:sm_90"], LIBRARY_TESTS: ["cpu"]}
        suites[HOPPER_TESTS] = ["sim:sm_90a"]
    if machine.has_vulkan:
        suites[KERNEL_TESTS].append("vulkan")
    elif gpu:
        report.failures["the kernel tests on Vulkan"] = "No Vulkan driver offers the card."
    else:
        report.results.append("The kernel tests were not rehearsed on Vulkan, for want of a driver.")
    run_tests(jobs, report, machine, suites, match)


def bench(jobs: Jobs, report: Report, machine: Machine, match: str) -> None:
    """As many cases as fit compile at once. Then each is timed while the others wait."""

    def run(name: str, *arguments: str) -> Outcome:
        outcome = jobs.python([BENCHMARK, *arguments], 2 * hangs_after(machine))  # it compiles many variants
        if outcome.failure:
            report.failures[name] = f"{outcome.output}{outcome.errors}It {outcome.failure}."
        return outcome

    names = [name for name in run("the list of cases", "--list").output.splitlines() if match in name]
    if not names:
        report.failures.setdefault("the list of cases", f"No case contains {match!r}.")
    at_once = processes(jobs._replace(cores=2 * jobs.cores), machine, BYTES_FOR_A_CASE)
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(at_once) as pool:
        for batch in itertools.batched(names, at_once):
            for name, outcome in zip(batch, pool.map(lambda x: run(x, "--lock", lock.name, x), batch)):
                report.results += outcome.output.splitlines()
                report.timings.append(f"{outcome.seconds:6.1f} s  to check {name}, wait and time it")


def processes(jobs: Jobs, machine: Machine, bytes_each: int) -> int:
    return max(1, min(jobs.cores, machine.gpu_bytes // bytes_each)) if machine.gpu else jobs.cores


def hangs_after(machine: Machine) -> int:
    return HANGS_AFTER["gpu" if machine.gpu else "rehearsal"]


def run_tests(
    jobs: Jobs, report: Report, machine: Machine, suites: dict[str, list[str]], match: str = ""
) -> None:
    """`suites` gives, for each path, the targets or machines on which its tests run."""
    targets = dict.fromkeys(x for path in (KERNEL_TESTS, LIBRARY_TESTS) for x in suites.get(path, ()))
    with tempfile.NamedTemporaryFile("r") as events:
        outcome = jobs.python(
            [
                *("-P", "-m", "pytest", "-p", "xdist.plugin", "-p", "isolation", "-p", "no:cacheprovider"),
                *(*suites, *[f"--targets={','.join(targets)}"] * bool(targets), "-q", "--tb=short"),
                f"--kit={json.dumps({'suites': suites, 'match': match, 'events': events.name})}",
                *(
                    f"--numprocesses={processes(jobs, machine, BYTES_FOR_A_TEST)}",
                    "--maxschedchunk=2",
                    "--max-worker-restart=1000",
                ),
                *(
                    "-o",
                    f"faulthandler_timeout={hangs_after(machine)}",
                    "-o",
                    "faulthandler_exit_on_timeout=true",
                ),
            ]
        )
        add_events(report, [json.loads(line) for line in events])
    if outcome.failure and (not report.timings or outcome.was_stopped or not report.failures):
        report.failures["pytest"] = f"{outcome.output}{outcome.errors}It {outcome.failure}."


def add_events(report: Report, events: Sequence[dict]) -> None:
    """A test has an event when it is collected, and one for each of its phases."""
    states, suites, seconds = {}, {}, Counter()
    for event in events:
        name = event["test"]
        if event["outcome"] == "failed":
            report.failures[name] = report.failures.get(name, "") + event["details"] + "\n"
        if states.get(name) not in ("failed", "skipped"):
            states[name] = event["outcome"]
        suites.setdefault(name, event.get("suite", Path(name.partition("::")[0]).parent))
        seconds[name] += event["seconds"]
    counts = defaultdict(Counter)
    for name, state in states.items():
        counts[suites[name]][state] += 1
    for suite, count in counts.items():
        report.results.append(f"{suite}: {', '.join(f'{n} {state}' for state, n in count.items())}")
    if unfinished := [name for name, state in states.items() if state == "unfinished"]:
        report.failures[f"{len(unfinished)} tests did not finish"] = "\n".join(reversed(unfinished))
    report.timings += [f"{time:6.1f} s  {states[name]:10} {name}" for name, time in seconds.most_common()]
