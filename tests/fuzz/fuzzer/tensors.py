"""Tensors that lie between pages that may not be touched, in memory that is otherwise poison."""

import ctypes
import math
import mmap
from typing import NamedTuple

import torch

import wave_dsl as wave

from .extremes import extreme_values

POISON = 0xFF
"""NaN in every float."""
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)
_SPECIALS = [math.nan, math.inf, -math.inf]


class Guarded:
    """`size` bytes, which end at a guard page or begin at one."""

    def __init__(self, size, at_end=True):
        page = mmap.PAGESIZE
        whole = torch.frombuffer(mmap.mmap(-1, (size // page + 3) * page), dtype=torch.uint8)
        self.pages = whole[page:-page].fill_(POISON)
        for guard in (whole[:page], whole[-page:]):
            _protect(guard, 0)
        first = len(self.pages) - size if at_end else 0
        # Through NumPy it gets a storage of its own, which begins with its first byte.
        self.bytes = torch.from_numpy(self.pages.numpy()[first : first + size])

    def forbid_writes(self):
        _protect(self.pages, mmap.PROT_READ)


class Tensor(NamedTuple):
    dtype: str
    shape: tuple
    strides: tuple
    offset: int
    values: tuple
    """The least and the greatest."""
    seed: int
    specials: int = 0
    """How many elements are NaN or infinite."""
    has_fractions: bool = False
    is_distinct: bool = False
    extremes: str | None = None
    """A kind of values to have instead."""

    def __repr__(self):
        defaults = self._field_defaults
        given = [f"{name}={x!r}" for name, x in self._asdict().items() if defaults.get(name, x) != x]
        return f"Tensor({', '.join([*map(repr, self[: -len(defaults)]), *given])})"

    def plain(self):
        generator, (least, greatest) = torch.Generator().manual_seed(self.seed), self.values
        if self.extremes:
            return extreme_values(self.extremes, self.shape, getattr(wave, self.dtype), generator)
        count = math.prod(self.shape)
        if self.is_distinct:
            flat = least + torch.randperm(max(count, greatest - least), generator=generator)[:count]
        elif self.has_fractions:
            flat = least + (greatest - least) * torch.rand(count, generator=generator, dtype=torch.float64)
        else:
            flat = torch.randint(least, greatest + 1, [count], generator=generator)
        if self.specials and count:
            flat = flat.double()
            for i, place in enumerate(torch.randint(count, [self.specials], generator=generator)):
                flat[place] = _SPECIALS[(self.seed + i) % 3]
        return flat.to(getattr(wave, self.dtype)).view(self.shape)

    def guarded(self):
        """The tensor, and the memory around it."""
        dtype, is_empty = getattr(wave, self.dtype), 0 in self.shape
        span = self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides))
        memory = Guarded(dtype.itemsize * (self.offset + 1 if is_empty else span), at_end=self.seed % 4 > 0)
        tensor = memory.bytes.view(dtype).as_strided(self.shape, self.strides, self.offset)
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        tensor[once].copy_(self.plain()[once])
        return tensor, memory


def _protect(pages, access):
    assert _mprotect(pages.data_ptr(), len(pages), access) == 0
