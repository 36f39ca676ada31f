"""What a loop and the ways of taking its results trace to."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f16, f32, f64, i32, i64
from wave_dsl.ops.loop import GetResult, Reduction
from wave_dsl.ops.memory import Write

M, N, P = wave.symbols("M N P")
TYPES = [(M, f32), (M, P, f16), (P, i32), (f64,), (P, M, i64)]
SPELLED = ["f32[M]", "f16[M, P]", "i32[P]", "f64", "i64[P, M]"]

WAYS = {
    "indexed": lambda results: [results[i] for i in range(len(results))],
    "negative": lambda results: [results[i] for i in range(-len(results), 0)],
    "unpacked": lambda results: [*results],
    "sliced": lambda results: results[::-1][::-1],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_each_result_is_a_get_result_of_its_iter_arg(count, way, stages, find):
    @wave.kernel
    def kernel(x: Memory[M, N, P]):
        loop = wave.reduction(N, [Register[type](0) for type in TYPES[:count]], step=1)
        return WAYS[way](loop(lambda *carried: [value + 1 for value in carried]))

    trace = stages(kernel, torch.empty(2, 3, 4))["trace"]
    (loop,) = find(trace, Reduction)
    results = [write.operands[0] for write in find(trace, Write)]
    assert [(type(op), op.operands, op.res_idx) for op in results] == [
        (GetResult, (loop,), res_idx) for res_idx in range(count)
    ]
    for values in (results, loop.init_args, loop.iter_args, loop.body.yields):
        assert [str(value.type) for value in values] == SPELLED[:count]


def test_a_result_taken_inside_a_later_loop_stands_beside_its_own(stages, find):
    @wave.kernel
    def kernel(x: Memory[M, N]):
        first = wave.reduction(N, [0, 1], step=1)(lambda a, b: (b, a + b))
        wave.reduction(N)(lambda: wave.write(first[1], x))

    trace = stages(kernel, torch.empty(2, 3))["trace"]
    (result,) = find(trace, GetResult)
    assert result.res_idx == 1 and result in trace.body.ops
