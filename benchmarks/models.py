"""Whole models: SmolLM2's prefill and decoding under `accelerate`, and a transformer's training step."""

import argparse
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial

import example_cases  # noqa: F401 (it puts examples/ on the path)
import torch
from smollm import load_model
from transformer import PYTORCH, Transformer, trainer

from wave_dsl import kernels
from wave_dsl.testing import bench

PROMPT, DECODED = 1024, 16


def show(name: str, sides: Mapping[str, Callable[[], object]], rounds: int, per_call: int = 1) -> None:
    times = {side: seconds / per_call for side, seconds in bench(sides, rounds).items()}
    peer = min(times["eager"], times["torch.compile"])
    print(name)
    for side, seconds in times.items():
        print(f"  {side:28} {seconds * 1e3:8.1f} ms   {peer / seconds:.2f}x", flush=True)


def language_model(rounds: int) -> None:
    model, other = load_model(), load_model()
    ways = {
        "Wave": (model, kernels.accelerate),
        "Wave and torch.compile": (torch.compile(model), kernels.accelerate),
        "eager": (other, nullcontext),
        "torch.compile": (torch.compile(other), nullcontext),
    }
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT + DECODED))

    def prefill(run, context):
        with context():
            return run(tokens[:, :PROMPT], logits_to_keep=1).logits

    def decode(run, context):
        with context():
            steps = [run(token[None], cache=cache) for token in tokens[0, PROMPT:, None]]
        cache.crop(-DECODED)
        return torch.cat([step.logits for step in steps])

    cache = model(tokens[:, :PROMPT], logits_to_keep=1).cache
    for name, task, per_call in [
        (f"SmolLM2-135M, prefill of {PROMPT} tokens", prefill, 1),
        (f"SmolLM2-135M, each of {DECODED} tokens after those", decode, DECODED),
    ]:
        sides = {side: partial(task, *way) for side, way in ways.items()}
        want = sides["eager"]()
        for side, call in sides.items():
            assert (call() - want).abs().max() <= 1e-4 * want.abs().max(), f"{side} is wrong"
        show(name, sides, rounds, per_call)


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
    parser.add_argument("only", nargs="?", choices=["llm", "training"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s), f32")
    print("A ratio is the time of the faster of eager and torch.compile over this side's.")
    torch.manual_seed(0)
    if options.only != "llm":
        training(options.rounds)
    if options.only != "training":
        with torch.no_grad():
            language_model(options.rounds)


if __name__ == "__main__":
    main()
