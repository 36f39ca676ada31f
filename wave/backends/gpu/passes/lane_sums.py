"""Lets each lane keep its own part of a sum that a loop carries. The lanes meet once, after the loop.

In `total = total * decay + sum(weights)`, each iteration would exchange values among the lanes. Here `total`
gains a dimension of lanes instead, which is summed when the loop is over.
"""

from __future__ import annotations

from ....analysis.patterns import choices, match_pattern
from ....ir.core import Block, Op, Program, Type, postorder
from ....ir.dtypes import i1
from ....ir.layout import Layout, Owner
from ....ops.elementwise import Broadcast, is_call, uniform_value
from ....ops.loop import GetResult, Reduction, get_result
from ....ops.reduce import Reduce
from ....ops.registers import Below
from ....passes.base import Pass


def keep_sums_in_lanes(program: Program) -> Program:
    return _LaneSums(program).run()


class _LaneSums(Pass):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.lanes: dict[Op, Layout] = {}
        """The values that are now in parts, and the lanes that hold those."""

    def rewrite(self, op: Op) -> Op:
        add = self.add
        if isinstance(op, Reduction):
            return self._loop(op)
        if isinstance(op, GetResult):
            parts = add(get_result(self.new[op.source], op.res_idx))
            lanes = parts.dims[len(op.dims) :]
            return add(Reduce(op.type, (parts,), lanes, "add")) if lanes else parts
        if op in self.lanes:
            return self.copy(op, type=_in_parts(op.type, self.lanes[op]))
        return self.copy(op)

    def _loop(self, loop: Reduction) -> Op:
        add, inits = self.add, [self.new[x] for x in loop.init_args]
        for i, (iter_arg, yielded) in enumerate(zip(loop.iter_args, loop.body.yields)):
            if found := self._parts(loop.body, iter_arg, yielded):
                self.lanes |= found
                lanes, init = found[iter_arg], inits[i]
                is_first = add(Below(Type.laid_out(lanes, i1), (self.constant(1),)))
                start = self.apply("where", is_first, init, self.constant(0, init.dtype))
                inits[i] = add(Broadcast(_in_parts(init.type, lanes), (start,)))
        return self.copy(loop, init_args=inits)

    def _parts(self, body: Block, iter_arg: Op, yielded: Op) -> dict[Op, Layout]:
        """The values from the iter_arg to its yield, if those only add sums to it and scale it down."""
        inside, linear, sums = set(body.ops), {iter_arg}, set[Op]()
        for op in postorder([yielded], lambda x: x not in inside):
            if linear.isdisjoint(op.operands):
                continue
            if found := match_pattern(
                op, ("add", linear.__contains__, lambda x: x in inside - linear and _lanes_of(x))
            ):
                sums.add(found[-1])
            elif not (
                isinstance(op, Broadcast)
                or match_pattern(op, ("where", lambda x: x not in linear, *[linear.__contains__] * 2))
                or match_pattern(
                    op, ("mul", linear.__contains__, lambda x: x not in linear and _is_at_most_one(x))
                )
            ):
                return {}
            linear.add(op)
        values, layouts = linear | sums, {_lanes_of(x) for x in sums}
        # The values may be used only by each other, and once by the yield.
        own_uses = 1 + sum(x in values for op in linear for x in op.operands)
        if len(layouts) != 1 or sum(self.uses[x] for x in values) != own_uses:
            return {}
        (lanes,) = layouts
        assert lanes is not None
        return {} if any(set(x.dims) != set(iter_arg.dims) for x in values) else dict.fromkeys(values, lanes)


def _lanes_of(op: Op) -> Layout | None:
    """The lanes that `op` sums across, or None unless it is a sum along one dimension within one wave."""
    if not isinstance(op, Reduce) or op.function != "add" or len(op.contracted) != 1 or op.dtype == i1:
        return None
    digits = [digit for digit in op.source.type.layout.along(*op.contracted) if digit.is_thread]
    is_one_wave = digits and all(digit.owner == Owner.LANE for digit in digits)
    return Layout.of({op.contracted[0]: digits}) if is_one_wave else None


def _is_at_most_one(factor: Op) -> bool:
    """True of `exp(old - maximum(old, new))`, for one.

    Only such factors may scale the lanes' parts. An infinite one would make NaN of a part that is zero.
    """
    return all(uniform_value(x) == 1 or _is_decay(x) for x in choices(factor))


def _is_decay(factor: Op) -> bool:
    if not is_call(factor, "exp", "exp2", "native_exp2"):
        return False
    return all(_is_at_most_zero(x, is_call(factor, "native_exp2")) for x in choices(*factor.operands))


def _is_at_most_zero(exponent: Op, is_scaled: bool) -> bool:
    """`is_scaled` says that `fold_exponents` may have multiplied both peaks by one positive number."""
    if not is_call(exponent, "sub"):
        return False
    old, new = (x.operands[0] if is_scaled and is_call(x, "mul") else x for x in exponent.operands)
    return is_call(new, "maximum", "fmax") and old in new.operands


def _in_parts(type: Type, lanes: Layout) -> Type:
    return Type.laid_out(Layout((*type.layout.digits, *lanes.digits)), type.dtype)
