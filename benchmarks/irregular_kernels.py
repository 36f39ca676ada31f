"""Kernels whose accesses depend on data or on an edge, and PyTorch's way to the same results."""

import torch
import torch.nn.functional as F
from torch import Tensor

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, i32, index, read, write

D, K, M, N, S, T = wave.symbols("D K M N S T")
NEIGHBOURS = (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)
PADDINGS = {"masked": "constant", "clamped": "replicate", "wrapped": "circular"}


@wave.kernel
def segment_sums(x: Memory[T, D], starts: Memory[S], stops: Memory[S]):
    @wave.reduction(T, init_args=[Register[S, D, f32](0)], start=read(starts), stop=read(stops))
    def total(so_far):
        return wave.sum(read(x), so_far, dim=T)

    return total[0]


def segments(count: int, width: int, longest: int, device: str = "cpu") -> tuple[Tensor, ...]:
    lengths = torch.randint(longest, (count,), device=device)
    stops = lengths.cumsum(0)
    return torch.randn(int(stops[-1]), width, device=device), stops - lengths, stops


def bags(rows: Tensor, x: Tensor, starts: Tensor, _: Tensor) -> Tensor:
    return F.embedding_bag(rows, x, starts, mode="sum")


@wave.kernel
def adam(weight: Memory[...], grad: Memory[...], mean: Memory[...], square: Memory[...]):
    slope = read(grad)
    first, second = 0.9 * read(mean) + 0.1 * slope, 0.999 * read(square) + 0.001 * slope * slope
    write(first, mean)
    write(second, square)
    write(read(weight) - 1e-3 * first / (wave.sqrt(second) + 1e-8), weight)


@wave.kernel
def histogram(ids: Memory[N], bins: wave.constexpr, weights: Memory[N] | None = None):
    counts = wave.zeros([wave.dim("K", bins)], i32 if weights is None else weights.dtype)
    wave.atomic_add(1 if weights is None else read(weights), counts, at={counts.dims[0]: read(ids)})
    return counts


@wave.kernel
def five_points(x: Memory[M, N], edge: wave.constexpr):
    def moved(dim, by):
        at = index(dim) + by
        return {"masked": at, "clamped": wave.clamp(at, 0, dim - 1), "wrapped": at % dim}[edge]

    return sum(read(x, at={M: moved(M, i), N: moved(N, j)}) for i, j in NEIGHBOURS)


def five_points_of_padded(x: Tensor, edge: str) -> Tensor:
    (rows, columns), padded = x.shape, F.pad(x[None], (1, 1, 1, 1), PADDINGS[edge])[0]
    return sum(padded[1 + i : 1 + i + rows, 1 + j : 1 + j + columns] for i, j in NEIGHBOURS)


@wave.kernel
def four_bit_product(x: Memory[M, K], codes: Memory[N, K], levels: Memory[S] | None = None):
    """With no `levels`, they are -8 to 7."""
    code = read(codes) & 15
    return wave.mma(read(x), code.to(f32) - 8 if levels is None else read(levels, at={S: code}), dim=K)


def product_of_decoded(x: Tensor, codes: Tensor, levels: Tensor) -> Tensor:
    return x @ levels[codes.long() & 15].T
