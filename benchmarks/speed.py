"""Prints each case's ratio (the fastest peer's time over ours), on one thread and on all."""

import argparse
import json
import os
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import library_cases
import threadpoolctl
import torch
from case import Case
from chart import draw
from custom_cases import custom_cases
from example_cases import example_cases
from formula_cases import formula_cases
from gradient_cases import gradient_cases
from irregular_cases import irregular_cases
from recurrent_cases import recurrences
from roofline import memory_run, peak_run
from routing_cases import routing_cases
from training_cases import training_cases

from wave_dsl.testing import bench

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
    "recurrences": recurrences,
    "routing": routing_cases,
    "training": training_cases,
    "formulas": formula_cases,
    "gradients": gradient_cases,
    "irregular": irregular_cases,
    "own kernels": custom_cases,
}
OUTSIDE_THE_MEAN = {"examples", "recurrences", "routing", "training", "formulas", "gradients", "irregular"}
HOPELESS = 4
"""A peer that one short turn shows to be this many times slower than another sits out the race."""


def measure(case: Case, threads: int) -> dict[str, Any]:
    peers = case.peers()
    case.check({"Wave": case.call_ours, **peers})
    heat = bench(peers, rounds=1, turn=0.05)
    peers = {name: call for name, call in peers.items() if heat[name] < HOPELESS * min(heat.values())}
    if case.roofline_goal is None:
        return compared(case, bench({"Wave": case.call_ours, **peers}, rounds=3), peers)
    peak, peak_flops = peak_run(threads, case.arguments[0].dtype)
    limits = {"peak": peak, "memory": memory_run(case.arguments, case.call_ours())}
    times = bench({"Wave": case.call_ours, **peers, **limits}, rounds=3)
    row = compared(case, times, peers)
    # The limits are measured, not known, and a peer that beats them shows them to be too low.
    limit = min(max(case.flops / peak_flops * times["peak"], times["memory"]), times[row["peer"]])
    roofline = limit / times["Wave"]
    return row | {
        "roofline": roofline,
        "peak GFLOP/s": peak_flops / times["peak"] / 1e9,
        "met": row["met"] or roofline >= case.roofline_goal,
    }


def compared(case: Case, times: Mapping[str, float], peers: Mapping[str, object]) -> dict[str, Any]:
    peer = min(peers, key=times.__getitem__)
    ratio, seconds = times[peer] / times["Wave"], {name: times[name] for name in ("Wave", *peers)}
    return {"seconds": seconds, "peer": peer, "ratio": ratio, "met": ratio >= case.goal}


def run(match: str, threads: int) -> list[dict[str, Any]]:
    rows = []
    for group, cases in GROUPS.items():
        for case in (case for case in cases() if match in f"{group} {case.name}"):
            row = {"group": group, "case": case.name, "threads": threads, **measure(case, threads)}
            share = f"{row['roofline']:4.0%} of roofline" if "roofline" in row else ""
            print(
                f"{group:14} {case.name:34} {row['seconds']['Wave'] * 1e3:8.2f} ms {row['ratio']:5.2f}x "
                f"{row['peer']:14} {share:16}   {'met' if row['met'] else 'MISSED'}",
                flush=True,
            )
            rows.append(row)
    for title, names in [("own kernels", ["own kernels"]), ("the table", GROUPS.keys() - OUTSIDE_THE_MEAN)]:
        if ratios := [row["ratio"] for row in rows if row["group"] in names]:
            print(f"geometric mean of {title}: {statistics.geometric_mean(ratios):.2f}x")
    return rows


def run_on_each(match: str, thread_counts: list[int]) -> list[dict[str, Any]]:
    for pool in threadpoolctl.threadpool_info():
        if pool["internal_api"] == "openblas":
            print(f"OpenBLAS {pool['version']} with its {pool['architecture']} kernels")
    rows = []
    for threads in thread_counts:
        print(f"\n{threads} thread(s)")
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads, user_api="blas"):
            rows += run(match, threads)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="run only the cases whose name contains this")
    parser.add_argument("--target", default="cpu", help="cpu, or a named one such as cpu:x86-64-v3")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    parser.add_argument("--out", type=Path, default=Path("build"), help="folder for speed.json and speed.svg")
    options = parser.parse_args()
    os.environ["WAVE_TARGET"] = options.target
    if not options.target.startswith("cpu"):
        parser.error(f"--target {options.target} is no CPU; gpu_code.py measures GPUs")
    chip = torch.cpu.get_capabilities()["cpu_name"]
    machine = f"{chip}, target {options.target}, PyTorch {torch.__version__}"
    print(machine)
    rows = run_on_each(options.match, options.threads)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "speed.json").write_text(json.dumps({"machine": machine, "cases": rows}, indent=1) + "\n")
    draw(machine, rows, options.out / "speed.svg")


if __name__ == "__main__":
    main()
