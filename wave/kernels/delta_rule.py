"""Gated linear attention with the delta rule, a chunk of tokens at a time.

A token's correction to the state depends on those before it. Within a chunk that is a triangular system,
whose matrix does not depend on the state. So all chunks are inverted at once, and only products remain.
"""

from math import inf, nan
from typing import Any

from torch import Tensor

from .. import (
    Memory,
    Register,
    abs,
    cumsum,
    dim,
    exp,
    f32,
    i32,
    index,
    kernel,
    loop,
    merge,
    min,
    mma,
    permute,
    read,
    rename,
    split,
    sum,
    symbols,
    where,
    write,
    zeros,
)
from .arguments import FLOATS, check, check_choice, check_optional, real
from .common import read_wide, working

# Keys are K wide and values V. Each of N chunks has the tokens I, which are also called J. P is N x I.
B, T, H, K, V, P, J = symbols("B T H K V P J")

CHUNK = 32


def _chunks() -> tuple[Any, Any]:
    return dim("N", (T + CHUNK - 1) // CHUNK), dim("I", CHUNK)


def _tokens(chunk: Any, place: Any) -> dict[Any, Register]:
    return {T: index(chunk) * CHUNK + index(place)}


def _is_finite(x: Register) -> Register:
    return abs(x) < inf


def _finite(x: Register) -> Register:
    """For a product with a triangle, whose zeros would carry a later token's NaN to earlier ones."""
    return where(_is_finite(x), x, 0)


def _inverse(lower: Register, rows: Any, columns: Any) -> Register:
    """Of the identity plus a strictly lower triangle. Each round joins the inverses of diagonal blocks.

    A row that stops being finite stays so. The rows after it then mean nothing.
    """
    inner = dim("inner", CHUNK)

    def product(a: Register, b: Register) -> Register:
        return mma(rename(a, {columns: inner}), rename(_finite(b), {rows: inner}), dim=inner)

    def joining(size: int) -> Register:
        return where((index(rows) ^ index(columns)) // size == 1, lower, 0)

    inverse = where(index(rows) == index(columns), 1, where(_is_finite(lower), -joining(1), nan))
    for level in range(1, CHUNK.bit_length() - 1):
        inverse -= product(product(inverse, joining(1 << level)), inverse)
    return inverse


@kernel(static=[])
def solve_chunks(
    q: Memory[B, T, H, K], k: Memory[B, T, H, K], g: Memory[B, T, H], beta: Memory[B, T, H]
) -> tuple[Register, ...]:
    """Gives how errors make corrections, how queries weigh those, and the decay up to and after a token."""
    (chunk, rows), columns = _chunks(), dim("J", CHUNK)
    own, other = _tokens(chunk, rows), _tokens(chunk, columns)
    gates = read(g, at=own).to(working(q.dtype))
    is_seen, is_earlier = index(rows) >= index(columns), index(rows) > index(columns)
    # Each span has its own sum: a difference of running sums loses its digits after a strong gate.
    decay = exp(cumsum(where(is_earlier, gates, 0), dim=rows))
    after = exp(sum(where(index(columns) > index(rows), read(g, at=other).to(gates.dtype), 0), dim=columns))
    overlaps = mma(read(k, at=own), read(k, at=other), dim=K) * decay * read(beta, at=own)
    solution = _inverse(where(is_earlier, overlaps, 0), rows, columns) * read(beta, at=other)
    scores = mma(read(q, at=own), read(k, at=other), dim=K) * decay
    # A result with a dimension of chunks would tie an exported program to one chunk, or to several.
    padded = dim("P", (T + CHUNK - 1) // CHUNK * CHUNK)
    squares = [permute(where(is_seen, x, 0), [B, H, chunk, rows, columns]) for x in (solution, scores)]
    decays = [permute(x, [B, H, chunk, rows]) for x in (exp(cumsum(gates, dim=rows)), after)]
    return tuple(merge(x, (chunk, rows), padded) for x in squares + decays)


@kernel(static=[])
def carry_state(
    q: Memory[B, T, H, K], k: Memory[B, T, H, K], v: Memory[B, T, H, V], solution: Memory[B, H, P, J],
    scores: Memory[B, H, P, J], so_far: Memory[B, H, P], after: Memory[B, H, P], scale: float,
    initial: Memory[B, H, K, V] | None = None,
) -> tuple[Memory, Register]:  # fmt: skip
    (chunk, rows), out = _chunks(), zeros((B, T, H, V), v.dtype)
    solution, scores, so_far, after = (split(x, P, (chunk, rows)) for x in (solution, scores, so_far, after))
    first = Register[B, H, K, V, working(v.dtype)](0) if initial is None else read(initial)

    @loop(chunk, init_args=[first])
    def last(state: Register) -> Register:
        own = _tokens(chunk, rows)
        keys, decay = read_wide(k, at=own), read(so_far)
        errors = read_wide(v, at=own) - decay * mma(keys, state, dim=K)
        corrections = mma(read(solution), rename(_finite(errors), {rows: J}), dim=J)
        corrections = where(_is_finite(errors), corrections, nan)
        spoiled = min(where(_is_finite(corrections), CHUNK, index(rows).to(i32)), dim=rows)
        recalled = decay * mma(read_wide(q, at=own), state, dim=K)
        y = mma(read(scores), rename(_finite(corrections), {rows: J}), recalled, dim=J)
        write(where(index(rows).to(i32) < spoiled, y * scale, nan), out, at=own)
        return mma(keys, corrections * read(after), state * read(so_far, at={rows: CHUNK - 1}), dim=rows)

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
    check_choice("output_final_state", output_final_state, (False, True))
    scale = (q.shape[3] or 1) ** -0.5 if scale is None else real("scale", scale)
    out, state = carry_state(q, k, v, *solve_chunks(q, k, g, beta), scale, initial_state)
    return out, state if output_final_state else None
