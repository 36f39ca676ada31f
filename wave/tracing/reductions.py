"""The reductions of the language, and `mma`."""

from __future__ import annotations

from typing import Any

from ..errors import WaveError
from ..ir.core import Op, union, without
from ..ir.dtypes import NAMES, computed_in, i1, i64
from ..ir.layout import Dim
from ..ops import mma as mma_ops
from ..ops.elementwise import broadcast, elementwise
from ..ops.reduce import reduce
from .promotion import Operand, category, check_computable, promote, result_dtype
from .register import Register, wrap
from .session import current
from .symbols import as_dims
from .values import as_operand, as_value, converted, fitted


def sum(x: Any, init: Any = None, *, dim: Any) -> Register:
    """The sum over `dim`, a symbol or a tuple of them, plus `init`. Without one, integers give i64."""
    return _reduce("add", x, init, dim)


def prod(x: Any, init: Any = None, *, dim: Any) -> Register:
    """The product over `dim`, times `init`. Without one, integers give i64."""
    return _reduce("mul", x, init, dim)


def max(x: Any, init: Any = None, *, dim: Any) -> Register:
    """The greatest over `dim` and `init`. NaN wins."""
    return _reduce("maximum", x, init, dim)


def min(x: Any, init: Any = None, *, dim: Any) -> Register:
    """The least over `dim` and `init`. NaN wins."""
    return _reduce("minimum", x, init, dim)


def mma(
    a: Any,
    b: Any,
    acc: Any = None,
    *,
    dim: Any = None,
    reproducible: bool = False,
    fast_accumulation: bool = False,
) -> Register:
    """`acc` plus the sum of `a * b` over `dim`, or over what the two share and `acc` lacks.

    A `reproducible` product has the same bits in every kernel for the target, and may be slower. With
    `fast_accumulation`, NVIDIA's fp8 instructions keep the whole sum, whose error then grows with its length.
    """
    if reproducible and fast_accumulation:
        raise WaveError("a reproducible product cannot have fast accumulation", "Pass only one of the two.")
    session, left, right = current(), as_value(a), as_value(b)
    start = None if acc is None else as_value(acc)
    session.check_not_sliced(dims := _contracted(left, right, start, dim))
    dtype = promote(mma_ops.accumulator_dtype(left.dtype), mma_ops.accumulator_dtype(right.dtype))
    if dtype == i1:
        raise WaveError("mma is not defined on i1", "Cast the operands first, as in x.to(wave.i8).")
    if start is not None:
        if category(start.dtype) < category(dtype):
            raise WaveError(
                f"a product of {NAMES[dtype]} cannot accumulate in {NAMES[start.dtype]}",
                f"Make the accumulator {NAMES[dtype]}.",
            )
        dtype = promote(dtype, computed_in(start.dtype))
    op = mma_ops.mma(left, right, dims, dtype, session.bound_dims(dims))
    product = session.add(
        op.replace(reproducible=bool(reproducible), fast_accumulation=bool(fast_accumulation))
    )
    if start is None:
        return wrap(product)
    if missing := without(product.dims, start.dims):
        raise WaveError(
            f"the accumulator [{', '.join(start.dims)}] lacks dimension {missing[0]} of the product",
            f"Give it the dimensions [{', '.join(product.dims)}].",
        )
    return wrap(converted(session.add(elementwise("add", converted(start, dtype), product)), start.dtype))


def _contracted(a: Op, b: Op, acc: Op | None, dim: Any) -> tuple[Dim, ...]:
    if dim is None and acc is None:
        raise WaveError("mma needs to know what to contract", "Pass an accumulator, or dim=K.")
    kept = () if acc is None else acc.dims
    dims = as_dims(dim) if dim is not None else tuple(d for d in a.dims if d in b.dims and d not in kept)
    if not dims or any(d in kept for d in dims):
        shapes = ", ".join(f"[{', '.join(op.dims)}]" for op in (a, b, acc) if op is not None)
        raise WaveError(
            f"mma of {shapes} has no dimension to contract",
            "The operands must share a dimension that the accumulator lacks.",
        )
    return dims


def _reduce(function: str, x: Any, init: Any, dim: Any) -> Register:
    session, value, dims = current(), as_value(x), as_dims(dim)
    session.check_not_sliced(dims)
    check_computable(value.dtype)
    dtype = i64 if function in ("add", "mul") and not value.dtype.is_floating_point else value.dtype
    start = None if init is None else as_operand(init)
    if start is not None:
        dtype = result_dtype([Operand(value.replace(type=value.type.as_dtype(dtype))), start])
        dtype = dtype if start.weak else start.op.dtype
        if shared := [name for name in dims if name in start.op.dims]:
            raise WaveError(
                f"init has dimension {shared[0]}, which is being reduced",
                "Give init the dimensions of the result.",
            )
    check_computable(dtype)
    working = computed_in(dtype)
    result = session.add(reduce(function, converted(value, working), dims, session.bound_dims(dims)))
    if start is not None:
        order = union(result.dims, start.op.dims)
        result = session.add(elementwise(function, fitted(start.op, working), result))
        if result.dims != order:
            result = session.add(broadcast(result, order))
    return wrap(converted(result, dtype))
