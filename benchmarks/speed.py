"""Prints each case's ratio (the fastest peer's time over ours), on one thread and on all."""

import argparse

import threadpoolctl
import torch
from cases import Case, cases
from peak import peak_run
from timing import race


def measure(case: Case, threads: int) -> str:
    contenders = {"Wave": case.ours, **case.peers}
    expected = case.expected()
    for call in contenders.values():
        torch.testing.assert_close(torch.as_tensor(call()).double(), expected, **case.tolerance)
    peak, peak_flops = peak_run(threads)
    times = race(contenders | ({"peak": peak} if case.flops else {}))
    peer = min(case.peers, key=times.__getitem__)
    ratio, met, rate = times[peer] / times["Wave"], times[peer] / times["Wave"] >= case.goal, ""
    if case.flops:
        peak_rate = peak_flops / times["peak"]
        share = case.flops / times["Wave"] / peak_rate
        met |= case.share_of_peak_goal is not None and share >= case.share_of_peak_goal
        rate = f"{share:.0%} of {peak_rate / 1e9:.0f} GFLOP/s"
    return (
        f"{case.name:30} {times['Wave'] * 1e3:7.2f} ms {ratio:5.2f}x {peer:14} {rate:20} "
        f"{'met' if met else 'MISSED'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="run only the cases whose name contains this")
    match = parser.parse_args().match
    host = torch.cpu.get_capabilities()
    blas = [pool for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"]
    print(f"{host['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}, PyTorch {torch.__version__}")
    print(*(f"OpenBLAS {pool['version']} with its {pool['architecture']} kernels" for pool in blas))
    for threads in sorted({1, torch.get_num_threads()}):
        print(f"\n{threads} thread(s)")
        torch.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads, user_api="blas"):
            for case in cases():
                if match in case.name:
                    print(measure(case, threads), flush=True)


if __name__ == "__main__":
    main()
