"""The constexprs that can be written down, as JSON."""

from __future__ import annotations

from typing import Any

import torch

_GROUPS = {"tuple": tuple, "frozenset": frozenset}


def is_literal(value: Any) -> bool:
    if type(value) in _GROUPS.values():
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return {"tuple": [*map(to_json, value)]}
    if isinstance(value, frozenset):
        return {"frozenset": sorted(map(to_json, value), key=repr)}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    return {"float": repr(value)} if isinstance(value, float) else value  # JSON has no infinity


def from_json(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in _GROUPS:
        return _GROUPS[kind](map(from_json, content))
    return float(content) if kind == "float" else dtype_named(content)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"there is no dtype {name}")
    return dtype
