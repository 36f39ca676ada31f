"""`Register`: the values of a kernel, and their operators."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from ..errors import WaveError
from ..ir.core import Op
from ..ir.dtypes import DType
from ..ir.layout import Dim
from ..ops.elementwise import broadcast
from .promotion import Operand, Traced
from .session import current
from .size_guard import symbol
from .symbols import as_dims, as_dtype
from .values import apply, as_operand, converted, fitted


def _operator(function: str, reflected: bool = False) -> Callable[..., Register]:
    def method(*values: object) -> Register:
        operands = [as_operand(value) for value in values]
        return Register(apply(function, *(reversed(operands) if reflected else operands)))

    return method


class _Subscriptable(type):
    """Gives `Register[...]` its meaning. With `__class_getitem__`, a type checker would see a generic."""

    def __getitem__(cls, spelling: Any) -> Callable[[Any], Register]:
        *symbols, last = spelling if isinstance(spelling, tuple) else (spelling,)
        if not isinstance(last, DType):
            raise WaveError("a Register needs an element type", "Put it last, as in Register[M, N, f32](0).")
        dims, dtype = as_dims(symbols), as_dtype(last)

        return lambda value: filled(value, dims, dtype)


class Register(Traced, metaclass=_Subscriptable):
    """A value over named dimensions. `Register[M, N, f32](0)` is one filled with a constant."""

    @property
    def dims(self) -> tuple[Any, ...]:
        """The dimensions, as symbols."""
        return tuple(symbol(dim) for dim in self._operand.op.dims)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._operand.op.dtype

    def to(self, *args: object, **kwargs: object) -> Register:
        """Casts. It takes the arguments of `torch.Tensor.to`; all but the dtype are ignored."""
        known = "dtype", "device", "non_blocking", "copy", "memory_format", "other"
        if name := next((name for name in kwargs if name not in known), None):
            raise WaveError(f"`.to` has no argument `{name}`", "Write x.to(dtype) or x.to(dtype=dtype).")
        if kwargs.get("dtype") is not None:
            return wrap(converted(as_operand(self).op, as_dtype(kwargs["dtype"])))
        for value in (*args, kwargs.get("other")):
            if isinstance(value, str):
                _check_device(value)
            elif not isinstance(value, torch.device | numbers.Integral | None):
                return self.to(dtype=value if isinstance(value, type) else getattr(value, "dtype", value))
        return self

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and", reflected=True)
    __or__, __ror__ = _operator("or"), _operator("or", reflected=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", reflected=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", reflected=True)
    __neg__, __invert__, __abs__ = _operator("neg"), _operator("invert"), _operator("abs")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __pos__(self) -> Register:
        return self

    def __matmul__(self, other: object) -> NoReturn:
        raise WaveError("`@` does not say which dimension to contract", "Write wave.mma(a, b, dim=K).")

    def __bool__(self) -> NoReturn:
        raise WaveError(
            "a register has no single truth value, so Python's if, and, or, min and max cannot use it",
            "Join conditions with & and |, choose with wave.where(condition, a, b), or pass a constexpr.",
        )

    def __index__(self) -> NoReturn:
        raise WaveError(
            "a register's value is not known while the kernel is traced, so it is no Python number",
            "Use Wave's functions on it (wave.exp, not math.exp), or pass the value as a wave.constexpr.",
        )

    def __getitem__(self, key: object) -> Register:
        raise WaveError(
            "a register cannot be indexed: its dimensions are names, not positions",
            "Values broadcast by name. To pick positions, use wave.take(x, at={N: positions}).",
        )

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise WaveError("a register cannot be changed in place", "Write x = wave.where(condition, new, x).")

    def __iter__(self) -> Iterator[Register]:
        raise WaveError(
            "a register cannot be unpacked or iterated over: its dimensions are names, not positions",
            "Reduce it with wave.sum(x, dim=N) and its like, or loop with @wave.reduction(N).",
        )

    def __repr__(self) -> str:
        try:
            return current().describe(self._operand.op)
        except WaveError:
            return f"Register({self._operand.op.type})"


def wrap(op: Op) -> Register:
    return Register(Operand(op))


def filled(value: object, dims: Sequence[Dim], dtype: DType) -> Register:
    fill = fitted(as_operand(value).op, dtype)
    if not set(fill.dims) <= set(dims):
        raise WaveError(
            f"a value over [{', '.join(fill.dims)}] cannot fill a register over [{', '.join(dims)}]",
            "Fill it with a number.",
        )
    return wrap(current().add(broadcast(fill, dims)))


def _check_device(name: str) -> None:
    try:
        torch.device(name)
    except RuntimeError:
        raise WaveError(f"{name!r} is not a device", "To cast, pass a dtype: x.to(wave.f16).") from None
