"""Wave: a Python language for fused tensor kernels over named dimensions."""

if __name__ == "wave":
    raise ImportError(
        "This folder is the source of the package `wave_dsl`, and here it hides Python's own `wave`.\n"
        "Write `import wave_dsl as wave`. For the audio module, run from another folder or with `python -P`."
    )

from .errors import WaveError
from .ir.dtypes import bf16, f16, f32, f64, i1, i8, i16, i32, i64, u8, u32
from .jit.compiled import CompiledKernel
from .jit.kernel import Kernel, kernel
from .schedule.constraints import HardwareConstraint, TilingConstraint, WaveConstraint, WorkgroupConstraint
from .tracing.functions import (
    abs,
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
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)  # fmt: skip
from .tracing.loops import reduction
from .tracing.memory import GLOBAL, SHARED, Memory, read, write
from .tracing.reductions import max, min, mma, prod, sum
from .tracing.register import Register
from .tracing.signature import constexpr
from .tracing.symbols import symbols

__all__ = [
    "GLOBAL", "SHARED", "CompiledKernel", "HardwareConstraint", "Kernel", "Memory", "Register",
    "TilingConstraint", "WaveConstraint", "WaveError", "WorkgroupConstraint", "abs", "bf16", "cast",
    "ceil", "constexpr", "cos", "erf", "exp", "exp2", "f16", "f32", "f64", "floor", "i1", "i8", "i16",
    "i32", "i64", "index", "kernel", "log", "log2", "max", "maximum", "min", "minimum", "mma",
    "permute", "prod", "read", "reciprocal", "reduction", "round", "rsqrt", "sigmoid", "sin", "sqrt",
    "sum", "symbols", "tanh", "u8", "u32", "where", "write",
]  # fmt: skip
