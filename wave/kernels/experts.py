"""A mixture-of-experts layer: routing, grouping by expert, the experts' products, and combining."""

from math import prod

from torch import Tensor

from .. import (
    Memory,
    Register,
    constexpr,
    dim,
    exp,
    i64,
    index,
    kernel,
    max,
    mma,
    permute,
    read,
    reduction,
    sigmoid,
    sort,
    sum,
    symbols,
    topk,
    write,
    zeros,
)
from .arguments import FLOATS, check, check_choice, integer, needs_gradient
from .common import EDGES, read_wide
from .pointwise import swiglu
from .products import grouped_matmul, step_for_groups
from .sequences import embedding
from .views import gathered

# Each of T tokens has C choices among E experts, which makes P pairs. Tokens are K wide, and F in an expert.
T, C, E, P, K, F = symbols("T C E P K F")


@kernel(static=[])
def route(
    input: Memory[T, K], router: Memory[E, K], top_k: constexpr, renormalize: constexpr
) -> tuple[Register, Register]:
    logits, choices = mma(read(input), read(router), dim=K), dim("C", top_k)
    best, experts = topk(logits, dim=E, into=choices)
    peak = max(best, dim=choices)
    total = sum(exp(best - peak), dim=choices) if renormalize else sum(exp(logits - peak), dim=E)
    return permute(exp(best - peak) / total, [T, choices]), permute(experts, [T, choices])


@kernel(static=[])
def group_by_expert(experts: Memory[P], top_k: int, count: int) -> tuple[Register, Memory, Register]:
    """Gives each sorted row's token, each pair's row, and where each expert's rows begin."""
    _, pairs = sort(read(experts), dim=P)
    rows = zeros(P, i64)
    write(index(P), rows, at={P: pairs})
    return pairs // top_k, rows, sum(read(experts) < index(dim("EDGES", count + 1)), dim=P)


@kernel(static=[])
def gated_products(
    input: Memory[T, K], tokens: Memory[P], offsets: Memory[EDGES], gate: Memory[E, F, K],
    up: Memory[E, F, K], step: constexpr,
) -> Memory:  # fmt: skip
    start, stop = (read(offsets, at={EDGES: index(E) + side}) for side in (0, 1))
    out = zeros((P, F), input.dtype)

    @reduction(P, start=start, stop=stop, step=step)
    def _() -> None:
        rows = read(input, at={T: read(tokens)})
        gates = mma(rows, read(gate), dim=K)
        write(gates * sigmoid(gates) * mma(rows, read(up), dim=K), out)

    return out


@kernel(static=[])
def combine(outputs: Memory[P, K], rows: Memory[T, C], weights: Memory[T, C]) -> Register:
    return sum(read(weights) * read_wide(outputs, at={P: read(rows)}), dim=C).to(outputs.dtype)


def mixture_of_experts(
    input: Tensor,
    router: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
) -> Tensor:
    """Sends each token of `input` [..., K] through the `top_k` experts that `router` [E, K] scores highest.

    Expert e gives `linear(swiglu(linear(x, gate[e]), linear(x, up[e])), down[e])`. Its weight is the softmax
    of the scores: of the chosen ones, or without `renormalize`, of all.
    """
    check("input", input, FLOATS, (..., "features"))
    width = input.shape[-1]
    check("router", router, [input.dtype], ("experts", width))
    count = router.shape[0]
    check("gate", gate, [input.dtype], (count, "hidden", width))
    check("up", up, [input.dtype], gate.shape)
    check("down", down, [input.dtype], (count, width, gate.shape[1]))
    top_k = integer("top_k", top_k, 1, count)
    check_choice("renormalize", renormalize, (True, False))
    flat = gathered(input, range(input.dim())).reshape(prod(input.shape[:-1]), width)
    weights, experts = route(flat, router, top_k, renormalize)
    tokens, rows, offsets = group_by_expert(experts.flatten(), top_k, count)
    if needs_gradient(flat, gate, up):  # both products are then kept, which spares computing them again
        inputs = embedding(tokens, flat)
        hidden = swiglu(*(grouped_matmul(inputs, weight.mT, offsets) for weight in (gate, up)))
    else:
        hidden = gated_products(flat, tokens, offsets, gate, up, step_for_groups(tokens.shape[0], gate.mT))
    outputs = grouped_matmul(hidden, down.mT, offsets)
    return combine(outputs, rows.view(experts.shape), weights).view(input.shape)
