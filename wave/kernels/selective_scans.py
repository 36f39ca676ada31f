"""Mamba's recurrence."""

from torch import Tensor

from .. import (
    Memory,
    Register,
    abs,
    constexpr,
    exp,
    f32,
    kernel,
    log1p,
    loop,
    maximum,
    read,
    sigmoid,
    sum,
    symbols,
    write,
    zeros,
)
from .arguments import FLOATS, check, check_choice, check_optional
from .common import read_wide, working

# Each of W channels has a state of S numbers.
BATCH, W, S, T = symbols("BATCH W S T")


@kernel(static=[])
def scan_channels(
    u: Memory[BATCH, W, T], delta: Memory[BATCH, W, T], a: Memory[W, S], b: Memory[BATCH, S, T],
    c: Memory[BATCH, S, T], skip: Memory[W] | None = None, z: Memory[BATCH, W, T] | None = None,
    delta_bias: Memory[W] | None = None, initial: Memory[BATCH, W, S] | None = None, *, softplus: constexpr,
) -> tuple[Memory, Register]:  # fmt: skip
    out = zeros((BATCH, T, W), u.dtype)  # so that each step writes whole vectors
    first = Register[BATCH, W, S, working(u.dtype)](0) if initial is None else read_wide(initial)

    @loop(T, init_args=[first])
    def last(state: Register) -> Register:
        x, step = read_wide(u), read_wide(delta)
        if delta_bias is not None:
            step += read(delta_bias)
        if softplus:
            step = maximum(step, 0) + log1p(exp(-abs(step)))
        state = exp(step * read(a)) * state + step * x * read(b)
        y = sum(state * read(c), dim=S)
        if skip is not None:
            y += x * read(skip)
        write(y if z is None else y * (read_wide(z) * sigmoid(read_wide(z))), out)
        return state

    return out, last[0]


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """At each position, `state = exp(delta * A) * state + delta * u * B`. Gives `state @ C + D * u`.

    `u`, `delta` and `z` are [batch, channels, length], `A` is [channels, states], and `B` and `C` are
    [batch, states, length]. With `z`, the result is multiplied by `silu(z)`.
    """
    check("u", u, FLOATS, ("batch", "channels", "length"))
    (batch, channels, length), dtypes = u.shape, [u.dtype, f32]
    check("delta", delta, [u.dtype], u.shape)
    check("A", A, dtypes, (channels, "states"))
    check("B", B, dtypes, (batch, A.shape[1], length))
    check("C", C, dtypes, B.shape)
    check_optional("D", D, dtypes, (channels,))
    check_optional("z", z, [u.dtype], u.shape)
    check_optional("delta_bias", delta_bias, dtypes, (channels,))
    check_optional("initial_state", initial_state, [working(u.dtype)], (batch, *A.shape))
    check_choice("delta_softplus", delta_softplus, (False, True))
    check_choice("return_last_state", return_last_state, (False, True))
    out, state = scan_channels(u, delta, A, B, C, D, z, delta_bias, initial_state, softplus=delta_softplus)
    return (out.mT, state) if return_last_state else out.mT
