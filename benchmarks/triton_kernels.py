"""The peers' kernels, as a Triton user would write them. They can be launched, or compiled with no GPU."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from machine_code import Code
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_TARGETS = {"gfx942": GPUTarget("hip", "gfx942", 64), "sm_80": GPUTarget("cuda", 80, 32)}
_POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32"}


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constexprs: dict[str, Any]
    result: torch.Tensor
    """One of the arguments."""

    def run(self, allocates: bool = True, **options: int) -> torch.Tensor:
        result = torch.empty_like(self.result) if allocates else self.result
        arguments = (result if x is self.result else x for x in self.arguments)
        self.kernel[self.grid](*arguments, **self.constexprs, **options)
        return result

    def compile(self, architecture: str, **options: int) -> Code:
        """With what Triton's JIT would learn of the arguments: alignment, and on AMD sizes under 2 GiB."""
        names, facts = self.kernel.arg_names, {}
        types = [_POINTERS[x.dtype] if isinstance(x, torch.Tensor) else "i32" for x in self.arguments]
        for i, x in enumerate(self.arguments):
            is_tensor = isinstance(x, torch.Tensor)
            facts[i,] = [["tt.divisibility", 16]] * (is_tensor or x % 16 == 0)
            facts[i,] += [["tt.pointer_range", 32]] * (is_tensor and architecture == "gfx942")
        signature = dict(zip(names, types)) | dict.fromkeys(self.constexprs, "constexpr")
        source = ASTSource(self.kernel, signature, self.constexprs, facts)
        compiled = triton.compile(source, target=_TARGETS[architecture], options=options)
        text = compiled.asm["amdgcn" if architecture == "gfx942" else "ptx"]
        return Code(text, compiled.metadata.num_warps, compiled.metadata.shared)


@triton.jit
def _softmax(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights))


def softmax(x: torch.Tensor) -> Launch:
    out = torch.empty_like(x)
    return Launch(_softmax, (len(x),), (x, out), {"WIDTH": x.shape[1]}, out)


@triton.jit
def _rms_norm(x, weight, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-6)
    tl.store(out + at, row * scale * tl.load(weight + columns).to(tl.float32))


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> Launch:
    out = torch.empty_like(x)
    return Launch(_rms_norm, (len(x),), (x, weight, out), {"WIDTH": x.shape[1]}, out)


@triton.jit
def _transpose(x, out, M, N, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tile = tl.load(x + rows[:, None] * N + columns[None, :])
    tl.store(out + columns[:, None] * M + rows[None, :], tl.trans(tile))


def transpose(x: torch.Tensor) -> Launch:
    (m, n), tile = x.shape, 64
    out = x.new_empty(n, m)
    return Launch(_transpose, (m // tile, n // tile), (x, out, m, n), {"TILE": tile}, out)


@triton.jit
def _matmul(
    a, b, c, M, N, K, a_row, b_row, c_row,
    TILE: tl.constexpr, DEPTH: tl.constexpr, B_IS_NK: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    # Workgroups go down a band of 8 rows before they go across, so that they share what is in L2.
    in_band = 8 * tl.cdiv(N, TILE)
    top, within = tl.program_id(0) // in_band * 8, tl.program_id(0) % in_band
    height = min(tl.cdiv(M, TILE) - top, 8)
    rows = (top + within % height) * TILE + tl.arange(0, TILE)[:, None]
    columns = within // height * TILE + tl.arange(0, TILE)[None, :]
    steps, acc = tl.arange(0, DEPTH), tl.zeros((TILE, TILE), tl.float32)
    a += rows * a_row + steps[None, :]
    b += columns * b_row + steps[:, None] if B_IS_NK else steps[:, None] * b_row + columns
    for k in range(0, K, DEPTH):
        if RAGGED:
            left = tl.load(a, (rows < M) & (steps[None, :] < K - k), 0.0)
            right = tl.load(b, (columns < N) & (steps[:, None] < K - k), 0.0)
        else:
            left, right = tl.load(a), tl.load(b)
        acc = tl.dot(left, right, acc, input_precision="ieee")
        a += DEPTH
        b += DEPTH if B_IS_NK else DEPTH * b_row
    tl.store(c + rows * c_row + columns, acc, (rows < M) & (columns < N) if RAGGED else None)


def matmul(a: torch.Tensor, b: torch.Tensor) -> Launch:
    (m, k), n, tile, depth = a.shape, b.shape[1], 128, 128 // a.itemsize
    c = a.new_empty(m, n)
    ragged = bool(m % tile or n % tile or k % depth)
    return Launch(
        _matmul,
        (triton.cdiv(m, tile) * triton.cdiv(n, tile),),
        (a, b, c, m, n, k, a.stride(0), max(b.stride()), n),
        {"TILE": tile, "DEPTH": depth, "B_IS_NK": b.stride(0) == 1, "RAGGED": ragged},
        c,
    )


@triton.jit
def _attend(queries, k, v, peak, total, acc, last, start, stop, D: tl.constexpr, MASKED: tl.constexpr):
    at = (start + tl.arange(0, 64)[:, None]) * D + tl.arange(0, D)[None, :]
    k, v, scale = k + at, v + at, D**-0.5 * 1.44269504
    for first in range(start, stop, 64):
        keys = first + tl.arange(0, 64)
        if MASKED:
            scores = tl.dot(queries, tl.trans(tl.load(k, keys[:, None] < stop, 0.0)))
            scores = tl.where(keys[None, :] <= last[:, None], scores, float("-inf"))
            values = tl.load(v, keys[:, None] < stop, 0.0)
        else:
            scores, values = tl.dot(queries, tl.trans(tl.load(k))), tl.load(v)
        top = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - top[:, None]), tl.exp2(peak - top)
        acc = tl.dot(weights.to(queries.dtype), values, acc * decay[:, None])
        peak, total = top, total * decay + tl.sum(weights, 1)
        k, v = k + 64 * D, v + 64 * D
    return peak, total, acc


@triton.jit
def _attention(q, k, v, out, N, D: tl.constexpr, CAUSAL: tl.constexpr, RAGGED: tl.constexpr):
    """Whole tiles of keys run with no mask, and the diagonal or the ragged end in a loop of its own."""
    first, head = tl.program_id(0) * 128, tl.program_id(1) * N * D
    rows = first + tl.arange(0, 128)
    at, live = head + rows[:, None] * D + tl.arange(0, D)[None, :], rows[:, None] < N if RAGGED else None
    queries, k, v = tl.load(q + at, live), k + head, v + head
    peak, total = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    acc, whole = tl.zeros((128, D), tl.float32), first if CAUSAL else N // 64 * 64
    peak, total, acc = _attend(queries, k, v, peak, total, acc, rows, 0, whole, D, False)
    if CAUSAL or RAGGED:
        last, stop = tl.minimum(rows if CAUSAL else rows * 0 + N, N - 1), min(first + 128, N) if CAUSAL else N
        peak, total, acc = _attend(queries, k, v, peak, total, acc, last, whole, stop, D, True)
    tl.store(out + at, acc / total[:, None], live)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool) -> Launch:
    batch, heads, length, width = q.shape
    out, grid = torch.empty_like(q), (triton.cdiv(length, 128), batch * heads)
    constexprs = {"D": width, "CAUSAL": is_causal, "RAGGED": length % 128 != 0}
    return Launch(_attention, grid, (q, k, v, out, length), constexprs, out)
