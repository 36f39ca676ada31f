"""Lets each lane keep its own part of a sum that a loop carries. The lanes meet once, after the loop."""

from __future__ import annotations

from ..ir.core import Block, Op, Program, Type, tree
from ..ir.dtypes import i1
from ..ir.layout import Layout, Owner
from ..ops.elementwise import Broadcast, is_call, uniform_value
from ..ops.loop import GetResult, Reduction, get_result
from ..ops.reduce import Reduce
from ..ops.registers import Below
from .base import Pass


def keep_sums_in_lanes(program: Program) -> Program:
    return _LaneSums(program).run()


class _LaneSums(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.lanes: dict[Op, Layout] = {}
        """The values that are now in parts, and the lanes that hold those."""

    def rewrite(self, op: Op, operands: tuple[Op, ...]) -> Op:
        add = self.builder.add
        if isinstance(op, Reduction):
            return self._loop(op, operands)
        if isinstance(op, GetResult):
            parts = add(get_result(operands[0], op.res_idx))
            lanes = parts.dims[len(op.dims) :]
            return add(Reduce(op.type, (parts,), lanes, "add")) if lanes else parts
        if op in self.lanes:
            op = op.replace(type=_in_parts(op.type, self.lanes[op]))
        return super().rewrite(op, operands)

    def _loop(self, loop: Reduction, operands: tuple[Op, ...]) -> Op:
        add, inits = self.builder.add, list(operands[2:])
        for i, (slot, yielded) in enumerate(zip(loop.iter_args, loop.body.yields)):
            if found := self._parts(loop.body, slot, yielded):
                self.lanes |= found
                lanes, init = found[slot], inits[i]
                is_first = add(Below(Type.laid_out(lanes, i1), (self.constant(1),)))
                start = self.apply("where", is_first, init, self.constant(0, init.dtype))
                inits[i] = add(Broadcast(_in_parts(init.type, lanes), (start,)))
        return self.copy_loop(loop, (*operands[:2], *inits))

    def _parts(self, body: Block, slot: Op, yielded: Op) -> dict[Op, Layout]:
        """The way from the slot to its yield, if that only adds sums to it and scales it down."""
        inside, linear, sums = set(body.ops), {slot}, set[Op]()
        for op in tree([yielded], lambda x: x not in inside):
            others = [x for x in op.operands if x not in linear]
            if len(others) == len(op.operands):
                continue
            if is_call(op, "add") and others and _lanes_of(others[0]) and others[0] in inside:
                sums.update(others)
            elif not (
                isinstance(op, Broadcast)
                or (is_call(op, "where") and others == [op.operands[0]])
                or (is_call(op, "mul") and others and _is_at_most_one(others[0]))
            ):
                return {}
            linear.add(op)
        values, layouts = linear | sums, {_lanes_of(x) for x in sums}
        own_uses = 1 + sum(x in values for op in linear for x in op.operands)
        if len(layouts) != 1 or sum(self.uses[x] for x in values) != own_uses:
            return {}
        (lanes,) = layouts
        assert lanes is not None
        return {} if any(set(x.dims) != set(slot.dims) for x in values) else dict.fromkeys(values, lanes)


def _lanes_of(op: Op) -> Layout | None:
    """Those across which it sums, if it does so along one dimension and in one wave."""
    if not isinstance(op, Reduce) or op.function != "add" or len(op.contracted) != 1 or op.dtype == i1:
        return None
    digits = [digit for digit in op.operands[0].type.layout.along(*op.contracted) if digit.is_thread]
    is_one_wave = digits and all(digit.owner == Owner.LANE for digit in digits)
    return Layout.of({op.contracted[0]: digits}) if is_one_wave else None


def _is_at_most_one(factor: Op) -> bool:
    """As `exp(old - maximum(old, new))` is. An infinite factor would make NaN of a part that is zero."""
    choices, pending = {factor}, [factor]
    while pending:
        if is_call(choice := pending.pop(), "where"):
            pending += {*choice.operands[1:]} - choices
            choices.update(choice.operands[1:])
    return all(is_call(x, "where") or uniform_value(x) == 1 or _is_decay(x) for x in choices)


def _is_decay(factor: Op) -> bool:
    if not is_call(factor, "exp", "exp2", "native_exp2"):
        return False
    return _is_at_most_zero(factor.operands[0], is_scaled=is_call(factor, "native_exp2"))


def _is_at_most_zero(exponent: Op, is_scaled: bool) -> bool:
    """`is_scaled` says that `fold_exponents` may have multiplied both peaks by one positive number."""
    if is_call(exponent, "where"):
        return all(_is_at_most_zero(x, is_scaled) for x in exponent.operands[1:])
    if not is_call(exponent, "sub"):
        return False
    old, new = (x.operands[0] if is_scaled and is_call(x, "mul") else x for x in exponent.operands)
    return is_call(new, "maximum") and old in new.operands


def _in_parts(type: Type, lanes: Layout) -> Type:
    return Type.laid_out(Layout((*type.layout.digits, *lanes.digits)), type.dtype)
