"""Wave: a Python language for fused tensor kernels over named dimensions."""

if __name__ == "wave":
    raise ImportError(
        "This folder is the source of the package `wave_dsl`, and here it hides Python's own `wave`.\n"
        "Write `import wave_dsl as wave`. For the audio module, run from another folder or with `python -P`."
    )

from .errors import WaveError
from .ir.dtypes import bf16, f8e4m3, f8e5m2, f16, f32, f64, i1, i8, i16, i32, i64, u8, u32
from .jit.compiled import CompiledKernel, load
from .jit.kernel import Kernel, kernel
from .schedule.constraints import HardwareConstraint, TilingConstraint, WaveConstraint, WorkgroupConstraint
from .simulator.counts import Counts
from .tracing.accesses import atomic_add, atomic_max, atomic_min, read, write
from .tracing.dimensions import dim, merge, split
from .tracing.functions import (
    abs,
    bitcast,
    cast,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    index,
    log,
    log2,
    maximum,
    minimum,
    permute,
    reciprocal,
    rescale,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)  # fmt: skip
from .tracing.loops import reduction
from .tracing.memory import GLOBAL, SHARED, Memory, constant
from .tracing.reductions import max, min, mma, prod, sum
from .tracing.register import Register
from .tracing.scans import cumsum, scan
from .tracing.selection import argmax, topk
from .tracing.signature import constexpr
from .tracing.symbols import symbols

__all__ = [
    "GLOBAL",
    "SHARED",
    "CompiledKernel",
    "Counts",
    "HardwareConstraint",
    "Kernel",
    "Memory",
    "Register",
    "TilingConstraint",
    "WaveConstraint",
    "WaveError",
    "WorkgroupConstraint",
    "abs",
    "argmax",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "bf16",
    "bitcast",
    "cast",
    "ceil",
    "constant",
    "constexpr",
    "cos",
    "cumsum",
    "dim",
    "erf",
    "exp",
    "exp2",
    "f8e4m3",
    "f8e5m2",
    "f16",
    "f32",
    "f64",
    "floor",
    "i1",
    "i8",
    "i16",
    "i32",
    "i64",
    "index",
    "kernel",
    "load",
    "log",
    "log2",
    "max",
    "maximum",
    "merge",
    "min",
    "minimum",
    "mma",
    "permute",
    "prod",
    "read",
    "reciprocal",
    "reduction",
    "rescale",
    "round",
    "rsqrt",
    "scan",
    "sigmoid",
    "sin",
    "split",
    "sqrt",
    "sum",
    "symbols",
    "tanh",
    "topk",
    "u8",
    "u32",
    "where",
    "write",
]  # fmt: skip
