"""A rearranged register that follows from reads alone needs no scratch."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, index, read
from wave_dsl.ops.indexed import Take
from wave_dsl.ops.loop import Reduction
from wave_dsl.ops.memory import Sorted

D, M, N = wave.symbols("D M N")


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

    for count, sorts_and_loops in (4, (False, True)), (1000, (True, False)):
        program = stages(best, torch.ones(3, 5000), count)["launches"]
        assert (bool(find(program, Sorted)), bool(find(program, Reduction))) == sorts_and_loops


def log_softmax(s):
    shifted = s - wave.max(s, dim=N)
    return shifted - wave.log(wave.sum(wave.exp(shifted), dim=N))


@pytest.mark.parametrize(
    "of_row", [lambda s: -s, log_softmax, lambda s: (log_softmax(s) + s).to(wave.f16) * index(M)]
)
def test_a_label_is_picked_from_a_product_in_its_one_loop(of_row, stages, find):
    @wave.kernel(target="cpu")
    def kernel(x: Memory[M, D], w: Memory[N, D], labels: Memory[M]):
        return wave.take(of_row(wave.mma(read(x), read(w), dim=D)), at={N: read(labels)}, fill=7)

    x, w = (torch.randint(-2, 3, (rows, 8)) / 2 for rows in (6, 300))
    x[0], x[1, 0] = 0, torch.nan
    arguments = x, w, torch.tensor([5, 5, 0, 299, 300, -1], dtype=torch.int16)
    got, want = kernel(*arguments), kernel.with_options(target="interpret")(*arguments)
    torch.testing.assert_close(got, want, equal_nan=True)
    assert got[0].signbit() == want[0].signbit()
    program = stages(kernel, *arguments)["formulas"]
    assert not find(program, Take) and len(find(program, Reduction)) == 1
