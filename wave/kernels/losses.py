"""Cross entropy: one kernel gives each row's loss, and another adds them up."""

from math import nan

from torch import Tensor

from .. import (
    Memory,
    Register,
    WaveError,
    constexpr,
    i64,
    kernel,
    read,
    sum,
    symbols,
    u8,
    where,
)
from .arguments import (
    FLOATS,
    INDICES,
    check,
    check_choice,
    check_optional,
    integer,
    needs_gradient,
    real,
    refuse,
)
from .autocast import widened
from .common import log_normalizer, read_wide, working
from .views import folded, reshaped

C, M = symbols("C M")


@kernel(static=[])
def class_losses(
    input: Memory[..., C], target: Memory[...], ignored: int, smoothing: float, is_smoothed: constexpr,
    dtype: constexpr, weight: Memory[C] | None = None,
) -> tuple[Register, Register]:  # fmt: skip
    row, label = read_wide(input), read(target).to(i64)
    peak, log_sum = log_normalizer(row, C)
    scale = Register[row.dtype](1) if weight is None else read_wide(weight, at={C: label})
    scale = where((label >= 0) & (label < C), scale, nan)  # so the row's gradient is NaN too
    loss = (peak - read_wide(input, at={C: label}) + log_sum) * scale
    if is_smoothed:  # otherwise a logit of -inf would make 0 * inf
        loss = (1 - smoothing) * loss + smoothing / C * sum(_weighted(peak - row + log_sum, weight), dim=C)
    return where(label == ignored, 0, loss).to(dtype), where(label == ignored, 0, scale).to(row.dtype)


@kernel(static=[])
def probability_losses(
    input: Memory[..., C], target: Memory[..., C], smoothing: float, dtype: constexpr,
    weight: Memory[C] | None = None,
) -> Register:  # fmt: skip
    row, wanted = read_wide(input), read_wide(target) * (1 - smoothing) + smoothing / C
    peak, log_sum = log_normalizer(row, C)
    return sum(_weighted((peak - row + log_sum) * wanted, weight), dim=C).to(dtype)


def _weighted(values: Register, weight: Memory[C] | None) -> Register:
    return values if weight is None else values * read(weight)


@kernel(static=[])
def total_loss(
    losses: Memory[M], mean: constexpr, dtype: constexpr, scales: Memory[M] | None = None
) -> Register:
    total = sum(read(losses), dim=M)
    if mean:
        total /= M if scales is None else sum(read(scales), dim=M)
    return total.to(dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. A class out of range has a loss of NaN."""
    refuse(size_average=size_average, reduce=reduce)
    input, target, weight = widened(input, target, weight, on_cpu=True)
    check("input", input, FLOATS, (..., "classes"))
    check("target", target, [*INDICES, u8, input.dtype])
    logits = input.movedim(1, -1) if input.dim() > 1 else input
    shape = logits.shape[:-1]
    check("target", target, [target.dtype], input.shape if target.is_floating_point() else shape)
    check_optional("weight", weight, [input.dtype], logits.shape[-1:])
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    ignored, smoothing = (
        integer("ignore_index", ignore_index, -(2**63)),
        real("label_smoothing", label_smoothing),
    )
    if not 0 <= smoothing <= 1:
        raise WaveError(f"`label_smoothing` cannot be {smoothing}", "Pass a number from 0 to 1.")

    dtype = input.dtype if reduction == "none" else working(input.dtype)
    if target.is_floating_point():
        if ignored >= 0:
            raise WaveError("`ignore_index` has no meaning for a target of probabilities", "Leave it out.")
        rows = folded(len(shape), logits, target.movedim(1, -1) if target.dim() > 1 else target)
        losses, scales = probability_losses(*rows, smoothing, dtype, weight), None
    else:
        rows = folded(len(shape), logits, target)
        losses, scales = class_losses(*rows, ignored, smoothing, smoothing > 0, dtype, weight)
        scales = _flat(scales if needs_gradient(weight) else scales.detach())
    if reduction == "none":
        return losses.view(shape)
    return total_loss(_flat(losses), reduction == "mean", input.dtype, scales)


def _flat(rows: Tensor) -> Tensor:
    return rows if rows.dim() == 1 else reshaped(rows, 0, (-1,))
