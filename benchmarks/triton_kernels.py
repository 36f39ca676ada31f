"""Softmax, GEMM and attention as a Triton user would write them, for contiguous tensors that tiles divide."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights))


def softmax(x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    _softmax[(len(x),)](x, out, x.shape[1], num_warps=8)
    return out


@triton.jit
def _matmul(a, b, c, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr):
    # Workgroups go down a band of rows before they go across, so that they share what is in L2.
    band, within = tl.program_id(0) // (BAND * N // TILE), tl.program_id(0) % (BAND * N // TILE)
    rows = (band * BAND + within % BAND) * TILE + tl.arange(0, TILE)[:, None]
    columns = within // BAND * TILE + tl.arange(0, TILE)[None, :]
    steps, acc = tl.arange(0, DEPTH), tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, K, DEPTH):
        left = tl.load(a + rows * K + k + steps[None, :])
        right = tl.load(b + (k + steps[:, None]) * N + columns)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    tl.store(c + rows * N + columns, acc)


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n, tile = a.shape, b.shape[1], 128
    c = a.new_empty(m, n)
    _matmul[(m // tile * n // tile,)](a, b, c, n, k, tile, 128 // a.itemsize, 8, num_warps=8, num_stages=3)
    return c


@triton.jit
def _attend(queries, k, v, peak, total, acc, rows, start, stop, D: tl.constexpr, MASKED: tl.constexpr):
    for first in range(start, stop, 64):
        keys = first + tl.arange(0, 64)
        at = keys[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * (D**-0.5 * 1.44269504)
        if MASKED:
            scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
        acc = tl.dot(weights.to(queries.dtype), tl.load(v + at), acc * decay[:, None])
        peak, total = top, total * decay + tl.sum(weights, 1)
    return peak, total, acc


@triton.jit
def _attention(q, k, v, out, N, D: tl.constexpr, CAUSAL: tl.constexpr):
    first, head = tl.program_id(0) * 128, tl.program_id(1) * N * D
    rows = first + tl.arange(0, 128)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    queries, k, v = tl.load(q + at), k + head, v + head
    peak, total = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    acc = tl.zeros((128, D), tl.float32)
    peak, total, acc = _attend(queries, k, v, peak, total, acc, rows, 0, first if CAUSAL else N, D, False)
    if CAUSAL:
        peak, total, acc = _attend(queries, k, v, peak, total, acc, rows, first, first + 128, D, True)
    tl.store(out + at, acc / total[:, None])


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool) -> torch.Tensor:
    batch, heads, length, width = q.shape
    out = torch.empty_like(q)
    _attention[(length // 128, batch * heads)](
        q, k, v, out, length, width, is_causal, num_warps=8, num_stages=3
    )
    return out
