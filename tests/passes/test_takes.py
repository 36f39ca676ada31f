"""A rearranged register that follows from reads alone needs no scratch."""

import torch

import wave_dsl as wave
from wave_dsl import Memory, index, read
from wave_dsl.ops.indexed import Take
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.memory import Sorted

M, N = wave.symbols("M N")


def test_only_what_cannot_be_read_again_is_taken_from_scratch(stages, find):
    @wave.kernel
    def kernel(x: Memory[M, N], written: Memory[M, N]):
        renamed = wave.rename(wave.exp(read(x)) + index(M), {M: wave.dim("twin", M)})
        kept = wave.take(read(written), at={N: index(N) + 1})
        wave.write(kept, written)
        return renamed, wave.take(read(x) * 2, at={N: N - 1 - index(N)})

    (take,) = find(stages(kernel, torch.ones(3, 5), torch.ones(3, 5))["takes"], Take)
    assert take.source.source.buffer.name == "written"


def test_only_a_large_topk_sorts(stages, find):
    @wave.kernel
    def best(x: Memory[M, N], count: wave.constexpr):
        return wave.topk(read(x), dim=N, into=wave.dim("K", count))

    for count, sorts_and_loops in (8, (False, True)), (1000, (True, False)):
        program = stages(best, torch.ones(3, 5000), count)["launches"]
        assert (bool(find(program, Sorted)), bool(find(program, Reduction))) == sorts_and_loops
