"""Fuses a multiply and an add wherever a GPU's back end or assembler may: where both carry `contract`.

Otherwise the simulator would round a product that the chip does not, and hide what follows from that.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from .ir import Function, Instruction, Operand


def contracted(function: Function) -> Function:
    products = {x.result: x for x in function.instructions() if x.opcode == "fmul" and x.may_contract}
    blocks = {
        label: [new for old in block for new in _fused(old, products)]
        for label, block in function.blocks.items()
    }
    return function._replace(blocks=blocks)


def _fused(total: Instruction, products: Mapping[str | None, Instruction]) -> Iterator[Instruction]:
    side = next((i for i, x in enumerate(total.operands) if x.local in products), None)
    if total.opcode not in ("fadd", "fsub") or not total.may_contract or side is None:
        yield total
        return
    operands = [*products[total.operands[side].local].operands, total.operands[1 - side]]
    if total.opcode == "fsub":
        subtracted, name = 0 if side else 2, f"{total.result} negated"
        yield replace(total, opcode="fneg", operands=[operands[subtracted]], result=name)
        operands[subtracted] = Operand(total.type, name)
    yield replace(total, opcode="@llvm.fma", operands=operands)
