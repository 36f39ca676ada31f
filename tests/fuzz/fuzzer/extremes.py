"""The values that ordinary tests lack."""

import math

import torch

KINDS = ["normal", "huge", "tiny", "any size", "equal", "constant rows", "large mean", "edges"]


def extreme_values(kind, shape, dtype, generator):
    def uniform(*sizes):
        return torch.rand(sizes, generator=generator, dtype=torch.float64)

    def drawn_from(values, dtype):
        return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape, generator=generator)]

    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        if kind in ("huge", "any size", "edges"):
            return drawn_from([info.min, info.min + 1, 0, 1, 3, info.max // 3, info.max - 1, info.max], dtype)
        return torch.randint(max(info.min, -9), 10, shape, generator=generator, dtype=dtype)

    info, normal = torch.finfo(dtype), torch.randn(shape, generator=generator, dtype=torch.float64)
    least, most = math.log2(info.tiny * info.eps), math.log2(info.max)
    if kind == "edges":
        sizes = [0, 0.5, 1, 1.5, 2.5, 1 + info.eps, 2 / info.eps, info.tiny, 2**least, info.max, math.inf]
        return drawn_from([*sizes, *(-x for x in sizes), math.nan], dtype)
    values = {
        "normal": lambda: normal * 2 ** (8 * uniform() - 2),
        "huge": lambda: normal * 2 ** ((most - 3) * (0.4 + 0.6 * uniform())),
        "tiny": lambda: normal * 2 ** (least * (0.4 + 0.6 * uniform())),
        "any size": lambda: normal.sign() * 2 ** (least + (most - least) * uniform(*shape)),
        "equal": lambda: (1000 ** (2 * uniform() - 1)).expand(shape),
        "constant rows": lambda: 1000 * normal[..., :1].expand(shape),
        "large mean": lambda: 1000 + normal / 8,
    }
    return values[kind]().to(dtype)
