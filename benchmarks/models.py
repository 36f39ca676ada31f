"""Unmodified models with and without `accelerate`, their first results, and a transformer's training step."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from statistics import geometric_mean

import example_cases  # noqa: F401 (it puts examples/ on the path)
import torch
import transformers
from model_cases import TASKS, Task
from transformer import PYTORCH, Transformer, trainer

from wave_dsl import kernels
from wave_dsl.testing import bench

PEERS = {"Wave": "eager", "Wave and torch.compile": "torch.compile"}


def show(
    name: str, sides: Mapping[str, Callable[[], object]], rounds: int, steps: int = 1
) -> dict[str, float]:
    times = bench(sides, rounds, turn=0.4)
    ratios = {side: times[peer] / times[side] for side, peer in PEERS.items() if side in sides}
    print(name)
    for side, seconds in times.items():
        ratio = f"{ratios[side]:.2f}x" if side in ratios else ""
        print(f"  {side:24} {seconds / steps * 1e3:8.1f} ms   {ratio}", flush=True)
    return ratios


def sides_of(task: Task, compiles: bool) -> dict[str, Callable[[], torch.Tensor]]:
    model = task.load()
    run = task.prepare(model)

    def side(form, block):
        with block(), torch.set_grad_enabled(task.trains):
            return run(form)

    forms = {"Wave": model} | ({"Wave and torch.compile": torch.compile(model)} if compiles else {})
    sides = {PEERS[name]: partial(side, form, nullcontext) for name, form in forms.items()}
    return sides | {name: partial(side, form, kernels.accelerate) for name, form in forms.items()}


def unmodified(names: list[str], rounds: int, compiles: bool) -> None:
    ratios = []
    for name in names:
        torch.compiler.reset()  # or one model's sizes would make the next graph dynamic
        sides = sides_of(TASKS[name], compiles)
        want = sides["eager"]()
        for side, call in sides.items():
            assert (call() - want).abs().max() <= 1e-4 * want.abs().max(), f"{side} is wrong"
        ratios.append(show(name, sides, rounds, TASKS[name].steps))
    for side in ratios[0]:
        print(f"Geometric mean of {side}: {geometric_mean(x[side] for x in ratios):.2f}x")


def first_results(names: list[str]) -> None:
    """Each in a process of its own, from the call to its result."""
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, "--only", name, "--first"]
            eager, cold, warm = (
                float(subprocess.check_output([*command, side], env=os.environ | {"WAVE_CACHE_DIR": folder}))
                for side in ("eager", "Wave", "Wave")
            )
        print(
            f"{name:44} eager {eager:5.2f} s, empty cache {cold:5.2f} s, next process {warm:5.2f} s",
            flush=True,
        )


def training(rounds: int) -> None:
    sides = {
        "Wave": trainer(Transformer(kernels)),
        "Wave and torch.compile": trainer(torch.compile(Transformer(kernels), fullgraph=True)),
        "eager": trainer(Transformer(PYTORCH)),
        "torch.compile": trainer(torch.compile(Transformer(PYTORCH), fullgraph=True)),
    }
    for _ in range(5):
        losses = [step() for step in sides.values()]
        assert max(losses) - min(losses) < 1e-4 * min(losses), losses
    show("A training step of examples/transformer.py", sides, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["eager", "compiled", "first", "training"])
    parser.add_argument("--only", default="", help="a part of the models' names")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = [name for name in TASKS if options.only in name]
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if options.first:
        call, start = sides_of(TASKS[names[0]], compiles=False)[options.first], time.perf_counter()
        call()
        return print(time.perf_counter() - start)
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s), f32")
    print("A ratio is the time without Wave over that with it.")
    if options.part in (None, "eager", "compiled"):
        unmodified(names, options.rounds, compiles=options.part != "eager")
    if options.part in (None, "first"):
        first_results(names)
    if options.part in (None, "training"):
        training(options.rounds)


if __name__ == "__main__":
    main()
