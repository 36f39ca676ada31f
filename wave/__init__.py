"""Wave: a Python language for fused tensor kernels over named dimensions."""

if __name__ == "wave":
    raise ImportError(
        "This folder is the source of the package `wave_dsl`, and here it hides Python's own `wave`.\n"
        "Write `import wave_dsl as wave`. For the audio module, run from another folder or with `python -P`."
    )

import sys as _sys
import types as _types
import typing as _typing

if _sys.platform != "linux":
    raise ImportError(
        f"Wave runs only on Linux, and this system is {_sys.platform}.\n"
        "On Windows, install it inside WSL 2. Elsewhere, use a Linux container or virtual machine."
    )

from . import testing as testing
from .api.compiled import CompiledKernel as CompiledKernel, load as load
from .api.kernel import Kernel as Kernel, kernel as kernel
from .api.vulkan import to_vulkan as to_vulkan
from .errors import WaveError as WaveError
from .explanation.page import Explanation as Explanation
from .schedule.constraints import (
    HardwareConstraint as HardwareConstraint,
    TilingConstraint as TilingConstraint,
    WaveConstraint as WaveConstraint,
    WorkgroupConstraint as WorkgroupConstraint,
)
from .simulator.counts import Counts as Counts
from .tracing.accesses import (
    atomic_add as atomic_add,
    atomic_and as atomic_and,
    atomic_compare_exchange as atomic_compare_exchange,
    atomic_exchange as atomic_exchange,
    atomic_max as atomic_max,
    atomic_min as atomic_min,
    atomic_or as atomic_or,
    atomic_xor as atomic_xor,
    read as read,
    take as take,
    write as write,
)
from .tracing.annotations import *  # noqa: F403
from .tracing.dimensions import dim as dim, merge as merge, rename as rename, split as split
from .tracing.functions import *  # noqa: F403
from .tracing.loops import loop as loop, reduction as reduction
from .tracing.memory import GLOBAL as GLOBAL, SHARED as SHARED, constant as constant
from .tracing.printing import print as print
from .tracing.reductions import max as max, min as min, mma as mma, prod as prod, sum as sum
from .tracing.register import Register as Register
from .tracing.scans import cumsum as cumsum, scan as scan
from .tracing.selection import argmax as argmax, topk as topk
from .tracing.sorting import sort as sort
from .tracing.stacking import stack as stack, unbind as unbind
from .tracing.symbols import symbols as symbols
from .tracing.zeros import zeros as zeros

if not _typing.TYPE_CHECKING:
    __all__ = ["testing"] + [
        name for name, x in globals().items() if name[0] != "_" and not isinstance(x, _types.ModuleType)
    ]
