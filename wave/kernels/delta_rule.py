"""Gated linear attention with the delta rule, a chunk of tokens at a time.

A token's correction to the state depends on those before it. Within a chunk that is a triangular system,
whose matrix does not depend on the state. So all chunks are inverted at once, and only products remain.
"""

from math import log
from typing import Any

import torch
from torch import Tensor

from .. import (
    Memory,
    Register,
    cumsum,
    dim,
    exp,
    f32,
    index,
    kernel,
    loop,
    maximum,
    mma,
    permute,
    read,
    rename,
    symbols,
    where,
    write,
    zeros,
)
from .arguments import FLOATS, check, check_optional, real
from .common import read_wide, working

# Keys are K wide and values V. Each of N chunks has the tokens I, which are also called J.
B, T, H, K, V, N, I, J = symbols("B T H K V N I J")  # noqa: E741

CHUNK = 32


def _tokens(chunk: Any, place: Any) -> dict[Any, Register]:
    return {T: index(chunk) * CHUNK + index(place)}


def _inverse(lower: Register, rows: Any, columns: Any) -> Register:
    """Of the identity plus a strictly lower triangle. Each round joins the inverses of diagonal blocks."""
    inner = dim("inner", CHUNK)

    def product(a: Register, b: Register) -> Register:
        return mma(rename(a, {columns: inner}), rename(b, {rows: inner}), dim=inner)

    def joining(size: int) -> Register:
        return where((index(rows) ^ index(columns)) // size == 1, lower, 0)

    inverse = where(index(rows) == index(columns), 1, -joining(1))
    for level in range(1, CHUNK.bit_length() - 1):
        inverse -= product(product(inverse, joining(1 << level)), inverse)
    return inverse


@kernel
def solve_chunks(
    q: Memory[B, T, H, K], k: Memory[B, T, H, K], g: Memory[B, T, H], beta: Memory[B, T, H]
) -> tuple[Register, ...]:
    """Gives how errors make corrections, how queries weigh those, and the log of the decay so far."""
    chunk, rows, columns = dim("N", (T + CHUNK - 1) // CHUNK), dim("I", CHUNK), dim("J", CHUNK)
    own, other, dtype = _tokens(chunk, rows), _tokens(chunk, columns), working(q.dtype)
    # A gate of -inf would make the differences NaN, and any lower than this gives zero as well.
    gates = maximum(read(g, at=own).to(dtype), log(torch.finfo(dtype).tiny) - 40)
    so_far = cumsum(gates, dim=rows)
    decay = where(index(rows) >= index(columns), exp(so_far - rename(so_far, {rows: columns})), 0)
    overlaps = mma(read(k, at=own), read(k, at=other), dim=K) * decay * read(beta, at=own)
    solution = _inverse(where(index(rows) > index(columns), overlaps, 0), rows, columns) * read(
        beta, at=other
    )
    scores = mma(read(q, at=own), read(k, at=other), dim=K) * decay
    square = [B, H, chunk, rows, columns]
    return permute(solution, square), permute(scores, square), permute(so_far, square[:-1])


@kernel
def carry_state(
    q: Memory[B, T, H, K], k: Memory[B, T, H, K], v: Memory[B, T, H, V], solution: Memory[B, H, N, I, J],
    scores: Memory[B, H, N, I, J], so_far: Memory[B, H, N, I], scale: float,
    initial: Memory[B, H, K, V] | None = None,
) -> tuple[Memory, Register]:  # fmt: skip
    out = zeros((B, T, H, V), v.dtype)
    first = Register[B, H, K, V, working(v.dtype)](0) if initial is None else read(initial)

    @loop(N, init_args=[first])
    def last(state: Register) -> Register:
        own, whole = _tokens(N, I), read(so_far, at={I: CHUNK - 1})
        keys, decay = read_wide(k, at=own), exp(read(so_far))
        errors = read_wide(v, at=own) - decay * mma(keys, state, dim=K)
        corrections = mma(read(solution), rename(errors, {I: J}), dim=J)
        recalled = decay * mma(read_wide(q, at=own), state, dim=K)
        write(mma(read(scores), rename(corrections, {I: J}), recalled, dim=J) * scale, out, at=own)
        return mma(keys, corrections * exp(whole - read(so_far)), state * exp(whole), dim=I)

    return out, last[0]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """For each token, `state *= exp(g)`, then `state += outer(k, beta * (v - k @ state))`.

    Gives each token's `scale * q @ state`, and the final state if it is asked for. `q`, `k` and `v` are
    [batch, tokens, heads, width], `g` and `beta` [batch, tokens, heads], and a state is
    [batch, heads, width of k, width of v].
    """
    check("q", q, FLOATS, ("batch", "tokens", "heads", "width"))
    check("k", k, [q.dtype], q.shape)
    check("v", v, [q.dtype], (*q.shape[:3], "width"))
    check("g", g, [q.dtype, f32], q.shape[:3])
    check("beta", beta, [q.dtype, f32], q.shape[:3])
    check_optional("initial_state", initial_state, [working(q.dtype)], (q.shape[0], *q.shape[2:], v.shape[3]))
    scale = (q.shape[3] or 1) ** -0.5 if scale is None else real("scale", scale)
    out, state = carry_state(q, k, v, *solve_chunks(q, k, g, beta), scale, initial_state)
    return out, state if output_final_state else None
