"""Kernels whose results reduce along different dimensions, as the backward of a kernel does."""

from math import inf

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, index, mma, read, where, write

B, D, E, K, M, N, T = wave.symbols("B D E K M N T")


@wave.kernel
def of_product(grad: Memory[M, N], a: Memory[M, K], b: Memory[K, N]):
    return mma(read(grad), read(b), dim=N), mma(read(a), read(grad), dim=M)


@wave.kernel
def of_activated_product(grad: Memory[M, N], result: Memory[M, N], a: Memory[M, K], b: Memory[K, N]):
    inner = read(grad) * wave.sigmoid(read(result))
    return mma(inner, read(b), dim=N), mma(read(a), inner, dim=M)


@wave.kernel
def of_norm(grad: Memory[M, N], x: Memory[M, N], weight: Memory[N]):
    scale = wave.rsqrt(wave.sum(read(x) * read(x), dim=N) / N)
    row, d_row = read(x) * scale, read(grad) * read(weight)
    return (d_row - row * wave.sum(d_row * row, dim=N) / N) * scale, wave.sum(read(grad) * row, dim=M)


def _of_scores(grad, q, k, v, bias=0):
    mask = index(N) <= index(M)
    scores = where(mask, mma(read(q), read(k), dim=D) * 0.25 + bias, -inf)
    weights = wave.exp(scores - wave.max(scores, dim=N))
    r = 1 / wave.sum(weights, dim=N)
    d_total = -wave.sum(read(grad) * mma(weights, read(v), dim=N), dim=E) * r * r
    ds = where(mask, (mma(read(grad), read(v), dim=E) * r + d_total) * weights, 0)
    dv = mma(where(mask, weights * r, 0), read(grad), dim=M)
    return ds, mma(ds, read(k), dim=N) * 0.25, mma(ds, read(q), dim=M) * 0.25, dv


@wave.kernel
def of_attention(grad: Memory[B, M, E], q: Memory[B, M, D], k: Memory[B, N, D], v: Memory[B, N, E]):
    return _of_scores(grad, q, k, v)[1:]


@wave.kernel
def of_bias_and_slope(
    grad: Memory[B, M, E], q: Memory[B, M, D], k: Memory[B, N, D], v: Memory[B, N, E], bias: Memory[M, N]
):
    ds, dq, _, _ = _of_scores(grad, q, k, v, read(bias))
    return dq, wave.sum(ds, dim=B), wave.sum(ds * (index(N) - index(M)) / N, dim=(B, M, N))


@wave.kernel
def product_then_scatter(grad: Memory[M, N], x: Memory[M, K], labels: Memory[M]):
    out = wave.zeros((N, K), f32)
    write(mma(read(grad), read(x), dim=M), out)
    wave.atomic_add(-read(x), out, at={N: read(labels)})
    return out


@wave.kernel
def scatter_then_product(grad: Memory[M, N], x: Memory[M, K], labels: Memory[M], dtype: wave.constexpr = f32):
    rows = wave.zeros((N, K), f32)
    wave.atomic_add(-read(x), rows, at={N: read(labels)})
    return (mma(read(grad), read(x), dim=M) + read(rows)).to(dtype)


@wave.kernel
def step_in_place(grad: Memory[M, N], a: Memory[M, K], b: Memory[K, N]):
    old = read(b)
    write(old - mma(read(a), read(grad), dim=M), b)
    return mma(read(grad), old, dim=N)


@wave.kernel
def summed_recurrence(x: Memory[B, T, D], decay: Memory[D, N]):
    states, out = wave.zeros((B, T, D), f32), wave.zeros((B, T, D), f32)

    @wave.loop(T, init_args=[Register[B, D, f32](0)])
    def _(state):
        write(state, states)
        return state / 2 + read(x)

    @wave.loop(T, init_args=[Register[B, D, N, f32](0)], reverse=True)
    def back(total):
        write(wave.sum(total, dim=N), out)
        return total * wave.sigmoid(read(decay) * read(x)) + read(states)

    return out, wave.sum(back, dim=B)


@wave.kernel
def summed_area(x: Memory[M, N]):
    return wave.cumsum(wave.cumsum(read(x), dim=N), dim=M)


def arguments(kernel, make, **sizes):
    """A tensor for each parameter, from a function of a shape and a name."""
    memories = kernel._jit.signature.memories
    return [make([sizes[str(dim)] for dim in memory.dims], name) for name, memory in memories.items()]
