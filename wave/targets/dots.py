"""A CPU's dot-product instructions: each 32-bit word of the result sums the products within two words."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.dtypes import DType, bf16, f32, i8, i16, i32, u8


class DotInstruction(NamedTuple):
    intrinsic: str
    feature: str
    """As `torch.cpu.get_capabilities` names it."""
    factors: tuple[DType, DType]
    result: DType
    accumulates: bool = True
    flushes: bool = False
    """Whether it takes subnormal factors and sums for zero, whatever the float mode."""

    @property
    def terms(self) -> int:
        """The elements in a word."""
        return 4 // self.factors[0].itemsize

    def takes(self, dtypes: set[DType]) -> bool:
        """Whether it can multiply these dtypes. Bytes can be widened to i16, or moved between i8 and u8."""
        return dtypes <= {*self.factors, *((i8, u8) if i16 in self.factors else ())}

    def __str__(self) -> str:
        return self.intrinsic


BF16_BY_FMA = DotInstruction("two multiply-adds", "", (bf16, bf16), f32)
"""Replaces the bf16 instruction where that would flush subnormals."""

# For each vector width, the best first.
AVX512 = (
    DotInstruction("x86.avx512bf16.dpbf16ps.512", "avx512_bf16", (bf16, bf16), f32, flushes=True),
    DotInstruction("x86.avx512.vpdpbusd.512", "avx512_vnni", (u8, i8), i32),
    DotInstruction("x86.avx512.vpdpwssd.512", "avx512_vnni", (i16, i16), i32),
    DotInstruction("x86.avx512.pmaddw.d.512", "avx512_bw", (i16, i16), i32, accumulates=False),
)
AVX2 = (
    DotInstruction("x86.avx512.vpdpbusd.256", "avx_vnni", (u8, i8), i32),
    DotInstruction("x86.avx2.pmadd.wd", "avx2", (i16, i16), i32, accumulates=False),
)
SSE = (DotInstruction("x86.sse2.pmadd.wd", "sse4_2", (i16, i16), i32, accumulates=False),)
NEON = (DotInstruction("aarch64.neon.sdot.v4i32.v16i8", "dot", (i8, i8), i32),)
