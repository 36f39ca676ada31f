"""Checks the rule by which `accelerate` takes a call: each is timed forced, beside PyTorch's own."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from wave_dsl import kernels

Call = tuple[Callable[..., object], list[tuple[int, ...]], dict[str, object]]
_NEIGHBOUR = torch.zeros(1 << 20)


def calls() -> Iterator[Call]:
    layers = [(64, 64), (256, 256), (192, 576), (1536, 384), (384, 1536), (10, 2048), (2048, 8)]
    for rows, (width, depth) in itertools.product([1, 8, 24, 100, 1000], layers):
        yield F.linear, [(rows, depth), (width, depth), (width,)], {}
        yield torch.matmul, [(rows, depth), (depth, width)], {}
    for batch, (rows, width, depth) in itertools.product(
        [12, 96], [(1, 1024, 64), (1, 64, 1024), (24, 24, 32), (50, 50, 64), (128, 128, 32), (197, 64, 197)]
    ):
        yield torch.bmm, [(batch, rows, depth), (batch, depth, width)], {}
    lengths = [(1, 200), (1, 1000), (1, 4000), (8, 8), (24, 24), (50, 50), (77, 77), (128, 128), (1000, 20)]
    for batch, (queries, keys), width in itertools.product([1, 16], lengths, [32, 64]):
        shapes = [(batch, 12, queries, width), *[(batch, 12, keys, width)] * 2]
        yield F.scaled_dot_product_attention, shapes, {}
    for elements, width in itertools.product(
        [1 << 15, 1 << 17, 1 << 19, 1 << 21, 1 << 23], [10, 77, 768, 32000]
    ):
        shape = [(max(elements // width, 1), width)]
        yield from ((function, shape, {"dim": -1}) for function in (F.softmax, F.log_softmax, torch.cumsum))
        yield from (
            (function, shape, {"normalized_shape": [width]}) for function in (F.layer_norm, F.rms_norm)
        )
        yield torch.topk, shape, {"k": 5}
        yield F.cross_entropy, shape, {"target": torch.randint(width, shape[0][:1])}
    for batch, (channels, side) in itertools.product(
        [1, 8], [(16, 112), (64, 56), (512, 28), (1024, 14), (160, 7), (32, 8)]
    ):
        image = (batch, channels, side, side)
        yield F.max_pool2d, [image], {"kernel_size": 2}
        for filters, groups, taps, stride in [
            (24, 1, 1, 1), (128, 1, 1, 1), (64, 1, 3, 1),
            (channels, channels, 3, 1), (channels, channels, 3, 2), (channels, channels, 5, 1),
        ]:  # fmt: skip
            moves = {
                "stride": (stride,) * 2,
                "padding": (taps // 2,) * 2,
                "dilation": (1, 1),
            }  # as a module's
            yield F.conv2d, [image, (filters, channels // groups, taps, taps)], moves | {"groups": groups}


class _Passing(TorchFunctionMode):
    """A call that stays with PyTorch has still been seen by a mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def seconds(call: Callable[[], object], block: AbstractContextManager) -> float:
    """As in a model, other work has emptied the nearest caches."""
    times = []
    for _ in range(7):
        _NEIGHBOUR.add_(1)
        with block():
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the functions' names")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--train", action="store_true", help="time the backward pass too")
    options = parser.parse_args()
    forced, taken = partial(kernels.accelerate, force=True), []
    for function, shapes, keywords in calls():
        if options.only not in function.__name__:
            continue
        dtype = getattr(torch, options.dtype)
        tensors = [torch.randn(shape, dtype=dtype, requires_grad=options.train) for shape in shapes]

        def call(function=function, tensors=tensors, keywords=keywords):
            result = function(*tensors, **keywords)
            result = result[0] if isinstance(result, tuple) else result
            return torch.autograd.grad(result, tensors, result) if options.train else result

        with forced():
            call()
        with kernels.accelerate() as report:
            call()
        turns = [[seconds(call, block) for block in (_Passing, forced)] for _ in range(3)]
        theirs, ours = map(min, zip(*turns))
        line = f"{theirs / ours:5.2f}x {theirs * 1e6:8.0f} us  {function.__name__} {shapes}"
        print(line, *(f"stays: {reason}" for _, reason in report.pytorch), flush=True)
        taken += [(theirs / ours, line)] * bool(report.wave)
    print(f"\nThe rule takes {len(taken)} calls. PyTorch's time over the library's is least for:")
    print(*(line for _, line in sorted(taken)[:10]), sep="\n")


if __name__ == "__main__":
    main()
