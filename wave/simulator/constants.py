"""Evaluates the operands that are known before a kernel runs."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from . import arithmetic
from .fault import unknown
from .ir import Instruction, Operand, Type
from .values import BYTE, Array, Value, bitcast, dtype_of, joined, rounded, uniform

_ZEROS = ("zeroinitializer", "null", "undef", "poison", "false")


def evaluate(operand: Operand, addresses: Mapping[str | Instruction, Array]) -> Value:
    type, value = operand
    if isinstance(value, Instruction):
        return arithmetic.operation(value)(*(evaluate(x, addresses) for x in value.operands))
    if isinstance(value, tuple):
        elements = tuple(evaluate(element, addresses) for element in value)
        return elements if type.members else joined(elements)
    if value in _ZEROS:
        if type.members:
            return tuple(evaluate(Operand(member, value), addresses) for member in type.members * type.length)
        return np.zeros((type.length, 1, 1), dtype_of(type))
    if value[0] == "@":
        if value not in addresses:
            raise unknown(f"the address of `{value}`")
        return addresses[value]
    if type.kind == "int":
        return uniform(1 if value == "true" else int(value) % (1 << type.bits), dtype_of(type))
    return _float(value, type)


def image(value: Value, type: Type) -> Array:
    """A constant's bytes in memory."""
    data = np.zeros(type.size, np.uint8)
    if not type.members:
        data[: type.stored_bytes] = bitcast(value, type, BYTE._replace(length=type.stored_bytes)).ravel()
        return data
    for index, (member, member_type) in enumerate(zip(value, type.members * type.length)):
        start = index * member_type.size if type.kind == "array" else type.offset(index)
        data[start : start + member_type.size] = image(member, member_type)
    return data


def _float(text: str, type: Type) -> Array:
    if own_bits := re.fullmatch(r"(?:f0x|0x[HR])(\w+)", text):
        return _from_bits(int(own_bits[1], 16), type)
    if nan := re.fullmatch(r"([+-])(q|s|)nan(?:\((\w+)\))?", text):
        sign, kind, payload = nan.groups()
        infinity = rounded(uniform(float(f"{sign}inf"), float), type).view(f"u{type.bits // 8}").item()
        quiet_bit = (infinity & -infinity) >> 1
        return _from_bits(infinity | (0 if kind == "s" else quiet_bit) | int(payload or "0", 16), type)
    is_double_bits = text.startswith("0x")
    number = uniform(int(text, 16), np.uint64).view(float) if is_double_bits else uniform(float(text), float)
    return rounded(number, type)


def _from_bits(bits: int, type: Type) -> Array:
    return uniform(bits, f"u{type.bits // 8}").view(dtype_of(type))
