"""Prints the ratio of PyTorch's time to ours on this machine's GPU, for the examples' kernels."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from attention import attention
from gemm import gemm
from softmax import online_softmax, whole_row_softmax
from timing import race

sdpa = torch.nn.functional.scaled_dot_product_attention


def cases(device: str) -> Iterator[tuple]:
    """A name, a kernel, PyTorch's function, the arguments of both, and a tolerance."""
    random = partial(torch.randn, device=device)
    yield "softmax 16 x 16, f32", whole_row_softmax, softmax, (*random(2, 16, 16),), 1e-5
    for name, kernel in [("online", online_softmax), ("whole-row", whole_row_softmax)]:
        yield f"softmax 32768 x 4096, f32, {name}", kernel, softmax, (*random(2, 32768, 4096),), 1e-5
    for dtype, tolerance in [(torch.float16, 1e-2), (torch.float32, 1e-4)]:
        name = f"GEMM 8192^3, f{8 * dtype.itemsize}"
        yield name, gemm, torch.matmul, (*random(2, 8192, 8192, dtype=dtype) / 10,), tolerance
    qkv = random(3, 4, 16, 4096, 64, dtype=torch.float16)
    for name, is_causal in [("full", False), ("causal", True)]:
        ours, theirs = (
            partial(function, is_causal=is_causal) for function in (attention.with_options(), sdpa)
        )
        yield f"attention 64 x 4096 x 64, f16, {name}", ours, theirs, (*qkv,), 5e-3


def softmax(x: torch.Tensor, out: torch.Tensor) -> None:
    torch.softmax(x, 1, out=out)


def finished(function: Callable, arguments: tuple) -> torch.Tensor:
    """Both sides are timed from the call until the GPU is done."""
    returned = function(*arguments)
    torch.cuda.synchronize()
    return arguments[-1] if returned is None else returned


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and a CUDA or ROCm build of PyTorch.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name, kernel, peer, arguments, tolerance in cases("cuda"):
        # A kernel of its own, so that an earlier case's sizes do not make this one dynamic.
        fresh = kernel if isinstance(kernel, partial) else kernel.with_options()
        ours, theirs = partial(finished, fresh, arguments), partial(finished, peer, arguments)
        torch.testing.assert_close(ours().clone(), theirs(), rtol=tolerance, atol=tolerance)
        times = race({"Wave": ours, "PyTorch": theirs}, rounds=3)
        print(
            f"{name:40} Wave {times['Wave'] * 1e3:7.3f} ms   PyTorch {times['PyTorch'] * 1e3:7.3f} ms   "
            f"{times['PyTorch'] / times['Wave']:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
