"""Prints each case's ratio (the fastest peer's time over ours), on one thread and on all."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import library_cases
import threadpoolctl
import torch
from case import Case
from chart import draw
from custom_cases import custom_cases
from example_cases import example_cases
from roofline import memory_run, peak_run
from timing import race

GROUPS = {
    "examples": example_cases,
    "GEMM": library_cases.square_gemms,
    "ragged GEMM": library_cases.ragged_gemms,
    "skinny GEMM": library_cases.skinny_gemms,
    "linear + GELU": library_cases.fused_linears,
    "attention": library_cases.prefills,
    "decoding": library_cases.decodings,
    "rows": library_cases.row_operations,
    "conv2d": library_cases.convolutions,
    "own kernels": custom_cases,
}
HOPELESS = 4
"""A peer that one short turn shows to be this many times slower than another sits out the race."""


def measure(case: Case, threads: int) -> dict[str, Any]:
    peers = case.peers()
    case.check({"Wave": case.call_ours, **peers})
    heat = race(peers, rounds=1, turn=0.05)
    peers = {name: call for name, call in peers.items() if heat[name] < HOPELESS * min(heat.values())}
    peak, peak_flops = peak_run(threads)
    limits = {"peak": peak, "memory": memory_run(case.arguments, case.call_ours())}
    times = race({"Wave": case.call_ours, **peers, **limits}, rounds=3)
    peer = min(peers, key=times.__getitem__)
    ratio = times[peer] / times["Wave"]
    # The limits are measured, not known, and a peer that beats them shows them to be too low.
    limit = min(max(case.flops / peak_flops * times["peak"], times["memory"]), times[peer])
    roofline = limit / times["Wave"]
    return {
        "seconds": {name: times[name] for name in ("Wave", *peers)},
        "peer": peer,
        "ratio": ratio,
        "roofline": roofline,
        "peak GFLOP/s": peak_flops / times["peak"] / 1e9,
        "met": ratio >= case.goal or roofline >= case.roofline_goal,
    }


def run(match: str, threads: int) -> list[dict[str, Any]]:
    rows = []
    for group, cases in GROUPS.items():
        for case in (case for case in cases() if match in f"{group} {case.name}"):
            row = {"group": group, "case": case.name, "threads": threads, **measure(case, threads)}
            print(
                f"{group:14} {case.name:34} {row['seconds']['Wave'] * 1e3:8.2f} ms {row['ratio']:5.2f}x "
                f"{row['peer']:14} {row['roofline']:4.0%} of roofline   {'met' if row['met'] else 'MISSED'}",
                flush=True,
            )
            rows.append(row)
    for title, groups in [
        ("own kernels", ["own kernels"]),
        ("all but the examples", GROUPS.keys() - {"examples"}),
    ]:
        if ratios := [row["ratio"] for row in rows if row["group"] in groups]:
            print(f"geometric mean of {title}: {statistics.geometric_mean(ratios):.2f}x")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="run only the cases whose name contains this")
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for speed.json and speed.svg")
    options = parser.parse_args()
    host = torch.cpu.get_capabilities()
    blas = [pool for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"]
    machine = f"{host['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}, PyTorch {torch.__version__}"
    print(
        machine,
        *(f"OpenBLAS {pool['version']} with its {pool['architecture']} kernels" for pool in blas),
        sep="\n",
    )
    rows = []
    for threads in sorted({1, torch.get_num_threads()}):
        print(f"\n{threads} thread(s)")
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads, user_api="blas"):
            rows += run(options.match, threads)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "speed.json").write_text(json.dumps({"machine": machine, "cases": rows}, indent=1) + "\n")
    draw(machine, rows, options.out / "speed.svg")


if __name__ == "__main__":
    main()
