"""A kernel's size rules in a manifest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..errors import Location
from ..ir.core import Op, Type
from ..ir.launch import Source
from ..ops.elementwise import FUNCTIONS, Cast, Elementwise
from ..ops.leaves import Constant, Parameter
from ..tracing.literals import dtype_name, dtype_named, from_json, to_json
from ..tracing.requirements import Requirement
from ..tracing.size_rules import Definition, Factoring, Rule, Selection


def encode_rule(rule: Rule) -> dict[str, Any]:
    line = {"line": [os.path.basename(rule.location.file), rule.location.line]}
    if isinstance(rule, Definition):
        return {"define": rule.dim, "as": _encode(rule.size, {}), "by": rule.origin, **line}
    if isinstance(rule, Requirement):
        return {"require": rule.condition, "of": _encode(rule.value, {}), **line}
    if isinstance(rule, Factoring):
        return {"factor": rule.whole, "into": rule.parts, **line}
    return {"select along": rule.dim, "into": rule.into, **line}


def decode_rule(entry: Mapping[str, Any]) -> Rule:
    location = Location(*entry["line"])
    if "define" in entry:
        return Definition(entry["define"], _decode(entry["as"], []), entry["by"], location)
    if "require" in entry:
        return Requirement(_decode(entry["of"], []), entry["require"], location)
    if "factor" in entry:
        return Factoring(entry["factor"], tuple(entry["into"]), location)
    return Selection(entry["select along"], entry["into"], location)


def _encode(op: Op, numbers: dict[Op, int]) -> list[Any]:
    """The result's dtype, the operation, and its operands. One that recurs is given by its number."""
    dtype = dtype_name(op.dtype)
    if isinstance(op, Constant):
        return [dtype, "constant", to_json(op.value)]
    if isinstance(op, Parameter):
        return [dtype, op.source.kind, op.source.name]
    if op in numbers:
        return [dtype, "again", numbers[op]]
    operands = [_encode(operand, numbers) for operand in op.operands]
    numbers[op] = len(numbers)
    return [dtype, op.function if isinstance(op, Elementwise) else "cast", *operands]


def _decode(entry: list[Any], decoded: list[Op]) -> Op:
    dtype, operation, *operands = entry
    type = Type((), dtype_named(dtype))
    if operation == "constant":
        return Constant(type, (), from_json(*operands))
    if operation in ("size", "scalar"):
        return Parameter(type, (), Source(operation, *operands))
    if operation == "again":
        return decoded[int(*operands)]
    ops = tuple(_decode(operand, decoded) for operand in operands)
    decoded.append(
        Elementwise(type, ops, operation) if operation in FUNCTIONS else {"cast": Cast}[operation](type, ops)
    )
    return decoded[-1]
