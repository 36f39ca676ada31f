"""What gpu_speed.py times. With no GPU, the same cases are tiny and all in f16."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton_attention
import triton_hopper
import triton_kernels
from gpu_clocks import DEVICE, HAS_GPU
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton_attention import Tiling

import wave_dsl as wave
from wave_dsl import bf16, f16, kernels

(N,) = wave.symbols("N")

Call = Callable[[], Tensor | Sequence[Tensor]]
"""Allocates what it returns."""

# Triton's autotune spaces. A row is the kernel's own parameters, then `num_warps` and `num_stages`.
GEMM_SPACE = [  # rows, columns, depth
    (128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (128, 128, 64, 4, 3),
    (128, 128, 64, 8, 4), (128, 128, 32, 4, 4),
]  # fmt: skip
TMA_GEMM_SPACE = [(128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 4)]
# Unaligned rows are loaded an element at a time, which leaves registers only for smaller tiles.
RAGGED_GEMM_SPACE = [
    (128, 128, 64, 8, 3),
    (128, 128, 32, 8, 3),
    (128, 256, 32, 8, 3),
    (128, 64, 32, 4, 3),
    (64, 128, 32, 4, 3),
    (64, 64, 64, 4, 3),
]
SKINNY_GEMM_SPACE = [(16, 32, 256, 4, 4), (16, 32, 128, 2, 6), (16, 64, 128, 4, 6), (16, 64, 256, 4, 4)]
ATTENTION_SPACE = [  # rows, keys
    (64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (128, 128, 8, 3),
]  # fmt: skip
TMA_ATTENTION_SPACE = [(64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (128, 128, 8, 3)]
BACKWARD_SPACE = [Tiling(64, 64, 4, 2), Tiling(128, 32, 4, 4), Tiling(128, 32, 8, 3), Tiling(128, 64, 8, 3)]
DECODING_SPACE = [
    (2, 128, 4, 4),
    (4, 64, 4, 4),
    (8, 128, 4, 3),
    (16, 64, 4, 3),
    (32, 64, 2, 2),
]  # parts, keys
ROW_WARPS = (2, 4, 8, 16)

SDPA_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# PyTorch has no exception for a refusal. The last is cuDNN's, when it finds no plan for a case.
SDPA_REFUSALS = ("No available kernel", "No viable backend", "cuDNN Frontend error")


class Refused(Exception):
    """A back end of PyTorch's attention does not take the case."""


class SpeedCase(NamedTuple):
    description: str
    dtype: torch.dtype
    exact: Call
    wave: Call
    triton: dict[str, Call]
    pytorch: dict[str, Call]
    """A peer's variants, by name. Its fastest counts."""
    flops: float = 0
    moved_bytes: int = 0
    """Whichever of the two limits the case. With neither, the case is about the cost of a launch."""


def randn(*sizes: int, dtype: torch.dtype = f16) -> Tensor:
    # Triton's interpreter gets bf16 wrong.
    return torch.randn(sizes, dtype=dtype if HAS_GPU else f16, device=DEVICE)


def spelled(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def configuration_name(row: Sequence[int]) -> str:
    *tile, warps, stages = row
    return f"{spelled(*tile)}, {warps} warps, {stages} stages"


def tuned(
    launch: Callable[..., triton_kernels.Launch], space: Sequence[Sequence[int]], prefix: str = ""
) -> dict[str, Call]:
    def run(*row: int) -> Tensor:
        *tile, warps, stages = row
        return launch(*tile).run(num_warps=warps, num_stages=stages)

    return {prefix + configuration_name(row): partial(run, *row) for row in space}


def gemm(dtype_name: str, b_order: str, sizes: tuple[int, ...], tiny: tuple[int, ...]) -> SpeedCase:
    (m, n, k), dtype = sizes if HAS_GPU else tiny, getattr(wave, dtype_name)
    a = randn(m, k, dtype=dtype)
    b = randn(k, n, dtype=dtype) if b_order == "[K, N]" else randn(n, k, dtype=dtype).T
    is_skinny, is_ragged = m <= 16, bool(n % 8 or k % 8)
    space = SKINNY_GEMM_SPACE if is_skinny else RAGGED_GEMM_SPACE if is_ragged else GEMM_SPACE
    in_triton = tuned(partial(triton_kernels.matmul, a, b), space)
    if not (is_skinny or is_ragged):
        in_triton |= tuned(partial(triton_hopper.matmul, a, b), TMA_GEMM_SPACE, "TMA, ")
    return SpeedCase(
        f"matmul {spelled(m, n, k)}, B as {b_order}",
        a.dtype,
        lambda: a.double() @ b.double(),
        partial(kernels.matmul, a, b),
        in_triton,
        {"cuBLAS": partial(torch.matmul, a, b)},
        flops=0 if is_skinny else 2 * m * n * k,
        moved_bytes=(m * k + k * n + m * n) * a.itemsize if is_skinny else 0,
    )


def by_head(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """In f64, rounded to f32. The scores of all heads at once would not fit in memory."""
    heads, results = tensors[0].shape[:2], None
    for at in itertools.product(*map(range, heads)):
        result = function(*(x[at].double() for x in tensors))
        if results is None:
            results = result.new_empty(*heads, *result.shape, dtype=torch.float32)
        results[at] = result
    return results


def plain_scores(q: Tensor, k: Tensor, is_causal: bool) -> Tensor:
    scores = q @ k.T * q.shape[1] ** -0.5
    if is_causal:
        return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores


def plain_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    return plain_scores(q, k, is_causal).softmax(1) @ v


def sdpa(back_end: SDPBackend, *tensors: Tensor, **options: Any) -> Tensor:
    try:
        # A refusal comes with a warning for every back end that is switched off.
        with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
            return F.scaled_dot_product_attention(*tensors, **options)
    except RuntimeError as error:
        if any(words in str(error) for words in SDPA_REFUSALS):
            raise Refused from error
        raise


def attention_inputs(count: int, width: int) -> list[Tensor]:
    sizes = (4, 16, 4096) if HAS_GPU else (1, 2, 256)
    return [randn(*sizes, width) for _ in range(count)]


def attention_flops(q: Tensor, is_causal: bool) -> float:
    """Of the forward's two products, without the masked half."""
    return 4 * q.numel() * q.shape[2] / (2 if is_causal else 1)


def attention(width: int, is_causal: bool) -> SpeedCase:
    q, k, v = attention_inputs(3, width)
    return SpeedCase(
        f"{'causal' if is_causal else 'full'} attention {spelled(*q.shape)}",
        q.dtype,
        partial(by_head, partial(plain_attention, is_causal=is_causal), q, k, v),
        partial(kernels.scaled_dot_product_attention, q, k, v, is_causal=is_causal),
        tuned(partial(triton_attention.forward, q, k, v, is_causal), ATTENTION_SPACE)
        | tuned(partial(triton_hopper.attention, q, k, v, is_causal), TMA_ATTENTION_SPACE, "TMA, "),
        {name: partial(sdpa, x, q, k, v, is_causal=is_causal) for name, x in SDPA_BACK_ENDS.items()},
        flops=attention_flops(q, is_causal),
    )


def attention_backward(width: int, is_causal: bool) -> SpeedCase:
    def backward_of(attend: Callable[..., Tensor], *tensors: Tensor) -> Call:
        """The forward runs once, in the first call, which is never timed."""
        *leaves, grad = tensors
        leaves = [x.detach().requires_grad_() for x in leaves]
        forward = cache(partial(attend, *leaves, is_causal=is_causal))
        return lambda: torch.autograd.grad(forward(), leaves, grad, retain_graph=True)

    def exact_head(*head: Tensor) -> Tensor:
        return torch.stack(backward_of(plain_attention, *head)())

    q, k, v, grad = tensors = attention_inputs(4, width)
    # What a forward pass would have kept for Triton's backward.
    out = by_head(partial(plain_attention, is_causal=is_causal), q, k, v).to(q.dtype)
    log_totals = by_head(lambda q, k: plain_scores(q, k, is_causal).logsumexp(1) / math.log(2), q, k)
    in_triton = partial(triton_attention.backward, q, k, v, out, grad, log_totals, is_causal)
    # The two kernels are tuned apart. For a rehearsal it is enough that each tiling runs.
    tilings = (itertools.product if HAS_GPU else zip)(BACKWARD_SPACE, BACKWARD_SPACE[::-1])
    return SpeedCase(
        f"backward of {'causal' if is_causal else 'full'} attention {spelled(*q.shape)}",
        q.dtype,
        lambda: by_head(exact_head, *tensors).unbind(2),
        backward_of(kernels.scaled_dot_product_attention, *tensors),
        {
            "dq {}; dk and dv {}".format(*map(configuration_name, pair)): partial(in_triton, *pair)
            for pair in tilings
        },
        {name: backward_of(partial(sdpa, x), *tensors) for name, x in SDPA_BACK_ENDS.items()},
        flops=2.5 * attention_flops(q, is_causal),  # five products are needed, however many a side computes
    )


def paged(q: Tensor, k: Tensor, v: Tensor, slots: int) -> Call:
    """Wave's decoding of the same keys, from pages in a random order."""
    batch, heads, length, width = k.shape
    order = torch.randperm(batch * length // slots, device=DEVICE)
    caches = [x.transpose(1, 2).reshape(-1, slots, heads, width)[order].contiguous() for x in (k, v)]
    table = order.argsort().view(batch, -1).int()
    lengths = table.new_full((batch,), length)
    return lambda: kernels.paged_attention(q[:, :, 0], *caches, table, lengths)[:, :, None]


def decoding(slots_in_a_page: int | None = None) -> SpeedCase:
    batch, key_heads, length = (8, 8, 16384) if HAS_GPU else (1, 2, 512)
    group, width = 4, 128
    q = randn(batch, key_heads * group, 1, width, dtype=bf16)
    k, v = (randn(batch, key_heads, length, width, dtype=bf16) for _ in range(2))
    description = f"one query {spelled(*q.shape)} on a cache {spelled(*k.shape)}"
    ours: Call = partial(kernels.scaled_dot_product_attention, q, k, v, enable_gqa=True)
    if slots_in_a_page:
        description += f", in pages of {slots_in_a_page} for Wave and dense for its peers"
        ours = paged(q, k, v, slots_in_a_page)
    return SpeedCase(
        description,
        q.dtype,
        lambda: by_head(plain_attention, q.view(batch, key_heads, group, width), k, v).view(q.shape),
        ours,
        {configuration_name(row): partial(triton_attention.decode, q, k, v, *row) for row in DECODING_SPACE},
        {name: partial(sdpa, x, q, k, v, enable_gqa=True) for name, x in SDPA_BACK_ENDS.items()},
        moved_bytes=2 * q.nbytes + k.nbytes + v.nbytes,
    )


def rows(name: str) -> SpeedCase:
    count, width = (16384, 4096) if HAS_GPU else (4, 256)
    x, weight, bias = randn(count, width), randn(width), randn(width)
    vectors = {"softmax": [], "layer_norm": [weight, bias], "rms_norm": [weight]}[name]

    def call(library: Any, x: Tensor, *vectors: Tensor) -> Tensor:
        if name == "softmax":
            return library.softmax(x, 1)
        return getattr(library, name)(x, [width], *vectors, eps=1e-6 if name == "rms_norm" else 1e-5)

    def in_triton(warps: int) -> Tensor:
        return getattr(triton_kernels, name)(x, *vectors).run(num_warps=warps)

    return SpeedCase(
        f"{name} {spelled(count, width)}",
        x.dtype,
        lambda: call(F, *(tensor.double() for tensor in (x, *vectors))).float(),
        partial(call, kernels, x, *vectors),
        {f"{warps} warps": partial(in_triton, warps) for warps in ROW_WARPS},
        {"eager": partial(call, F, x, *vectors)},
        moved_bytes=2 * x.nbytes,
    )


@wave.kernel
def add(x: wave.Memory[N], y: wave.Memory[N]):
    return wave.read(x) + wave.read(y)


def launch() -> SpeedCase:
    x, y = randn(1024), randn(1024)
    return SpeedCase(
        f"x + y on {len(x)} elements",
        x.dtype,
        lambda: x.double() + y.double(),
        partial(add, x, y),
        {"one workgroup": partial(triton_kernels.add, x, y)},
        {"eager": partial(torch.add, x, y)},
    )


CUBE = (4096, 4096, 4096), (256, 256, 128)  # on a GPU, and in a rehearsal

# The quickest come first, in case time runs out.
CASES: dict[str, Callable[[], SpeedCase]] = {
    "launch": launch,
    **{name: partial(rows, name) for name in ("softmax", "layer_norm", "rms_norm")},
    "decoding": decoding,
    "decoding-paged": partial(decoding, 64),
    "gemm-f16-kn": partial(gemm, "f16", "[K, N]", *CUBE),
    "gemm-f16-nk": partial(gemm, "f16", "[N, K]", *CUBE),
    "gemm-bf16-kn": partial(gemm, "bf16", "[K, N]", *CUBE),
    "gemm-bf16-nk": partial(gemm, "bf16", "[N, K]", *CUBE),
    "gemm-ragged": partial(gemm, "f16", "[K, N]", (4001, 4003, 4005), (131, 133, 135)),
    "gemm-skinny": partial(gemm, "bf16", "[N, K]", (16, 8192, 8192), (16, 128, 512)),
    **{
        f"{kind}-{width}-{mask}": partial(function, width, mask == "causal")
        for kind, function in [("attention", attention), ("backward", attention_backward)]
        for width in (64, 128)
        for mask in ("full", "causal")
    },
}
