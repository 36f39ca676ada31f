"""The pattern matcher, and the passes that it lets take either order of operands."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read, u8
from wave_dsl.analysis.patterns import choices, match_pattern
from wave_dsl.backends.cpu.ops import Lookup
from wave_dsl.backends.gpu.ops import Exchange
from wave_dsl.ir.core import Op
from wave_dsl.ops.elementwise import cast, elementwise
from wave_dsl.ops.leaves import Index, constant, index
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.mma import Mma

M, N, K = wave.symbols("M N K")
X, TWO = cast(index("M"), f32), constant(2, f32)


@pytest.mark.parametrize("operands", [(X, TWO), (TWO, X)])
def test_a_commutative_function_matches_in_either_order(operands):
    op = elementwise("exp", elementwise("mul", *operands))
    assert match_pattern(op, ("exp", ("mul", 2, Op))) == [TWO, X]
    assert match_pattern(op, ("exp", ("mul", X, lambda x: not x.dims))) == [X, TWO]


@pytest.mark.parametrize("pattern", [("sub", 2, Op), ("add", Op, 2), ("sub", Index, Op), ("sub", Op, 3), TWO])
def test_what_does_not_match(pattern):
    assert match_pattern(elementwise("sub", X, TWO), pattern) is None


def test_choices_sees_through_nested_wheres():
    condition, negated = elementwise("lt", X, TWO), elementwise("neg", X)
    assert choices(elementwise("where", condition, elementwise("where", condition, X, TWO), negated)) == {
        X,
        TWO,
        negated,
    }


@pytest.mark.parametrize("order", [1, -1])
def test_a_product_takes_its_accumulator_from_either_side(order, stages, find):
    @wave.kernel(target="cuda:sm_80")
    def product(a: Memory[M, K], b: Memory[N, K]):
        @wave.reduction(K, [Register[M, N, f32](0)])
        def total(acc):
            left, right = (acc, wave.mma(read(a), read(b), dim=K))[::order]
            return left + right

        return total

    (op,) = find(stages(product, *torch.empty(2, 512, 512).half())["accumulate"], Mma)
    assert op.accumulator is not None


@pytest.mark.parametrize("order", [1, -1])
def test_four_bits_are_looked_up_with_the_mask_on_either_side(order, stages, find):
    @wave.kernel(target="cpu:x86-64-v4")
    def dequantize(q: Memory[M, N], scales: Memory[M]):
        left, right = (read(q), 15)[::order]
        return ((left & right).to(f32) - 8) * read(scales)

    assert find(stages(dequantize, torch.zeros(3, 300, dtype=u8), torch.ones(3))["lookups"], Lookup)


@pytest.mark.parametrize("target", ["rocm:gfx942", "cuda:sm_80"])
def test_in_attentions_loop_lanes_exchange_only_their_maxima(target, example, stages, find):
    kernel = example("attention").attention.with_options(target=target)
    (loop,) = find(stages(kernel, *torch.empty(3, 1, 8, 1024, 64).half(), False)["sink"], Reduction)
    users = [op for op in loop.body.ops if any(isinstance(x, Exchange) for x in op.operands)]
    assert users and {op.function for op in users} <= {"maximum", "fmax"}
