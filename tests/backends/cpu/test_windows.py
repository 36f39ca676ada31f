"""Overlapping windows are staged once, and read as a gather would read them."""

import pytest
import torch
import torch.nn.functional as functional

import wave_dsl as wave
from wave_dsl import Memory, index, read
from wave_dsl.ops.indexed import Take

C, F, H, W, KH, KW, OH, OW = wave.symbols("C F H W KH KW OH OW")


def integers(*shape):
    """As floats, whose sums are then exact."""
    return torch.randint(-4, 5, shape).float()


@pytest.fixture
def is_staged(stages, find):
    return lambda kernel, *args: bool(find(stages(kernel, *args)["windows"], Take))


@wave.kernel
def conv1d(x: Memory[C, W], w: Memory[F, C, KW], out: Memory[F, OW], stride: wave.constexpr):
    windows = read(x, at={W: stride * index(OW) + index(KW) - 1})
    wave.write(wave.mma(read(w), windows, dim=(C, KW)), out)


@pytest.mark.parametrize("stride,staged", [(1, True), (2, True), (3, False)])
def test_only_windows_that_overlap_are_staged(stride, staged, is_staged):
    assert is_staged(conv1d, integers(5, 90), integers(7, 5, 3), torch.empty(7, 30), stride) == staged


def test_one_version_serves_every_width(is_staged):
    kernel, w = conv1d.with_options(dynamic=[W, OW]), integers(7, 5, 3)
    for width in (90, 41, 1501):
        x, out = integers(5, width), torch.empty(7, (width + 1) // 2)
        assert is_staged(kernel, x, w, out, 2)
        kernel(x, w, out, 2)
        assert torch.equal(out, functional.conv1d(x, w, stride=2, padding=1))


def test_pooling_keeps_its_fill_across_workgroups(is_staged):
    @wave.kernel([wave.WorkgroupConstraint(OH, 3), wave.WorkgroupConstraint(OW, 16)])
    def pool(x: Memory[H, W], out: Memory[OH, OW]):
        rows, columns = wave.dim("KH", 3), wave.dim("KW", 3)
        at = {H: 2 * index(OH) + index(rows) - 1, W: 2 * index(OW) + index(columns) - 1}
        wave.write(wave.max(read(x, at=at, fill=-torch.inf), dim=(rows, columns)), out)

    x, out = -torch.rand(15, 75), torch.empty(8, 38)
    assert is_staged(pool, x, out)
    pool(x, out)
    assert torch.equal(out, functional.max_pool2d(x[None], 3, 2, 1)[0])


def test_two_axes_may_share_a_window(is_staged):
    @wave.kernel
    def along_the_diagonal(x: Memory[H, W], w: Memory[KW], out: Memory[OW]):
        at = {H: index(OW) + index(KW), W: index(KW) + index(OW)}
        wave.write(wave.mma(read(x, at=at), read(w), dim=KW), out)

    x, w, out = integers(40, 40), integers(3), torch.empty(38)
    assert is_staged(along_the_diagonal, x, w, out)
    along_the_diagonal(x, w, out)
    assert torch.equal(out, x.diagonal().unfold(0, 3, 1) @ w)


def test_a_mask_that_is_no_function_of_the_sum_still_applies():
    @wave.kernel
    def with_a_hole(x: Memory[W], w: Memory[KW], out: Memory[OW]):
        windows = read(x, at={W: index(OW) + index(KW)}, mask=index(KW) != 1)
        wave.write(wave.mma(windows, read(w), dim=KW), out)

    x, out = integers(40), torch.empty(38)
    with_a_hole(x, torch.ones(3), out)
    assert torch.equal(out, x[:-2] + x[2:])


def test_what_the_kernel_writes_is_read_in_program_order():
    @wave.kernel
    def smooth_and_clear(x: Memory[W], w: Memory[KW]):
        windows = read(x, at={W: index(W) + index(KW)})
        wave.write(0, x)
        return wave.mma(windows, read(w), dim=KW)

    x, w = integers(40), integers(3)
    expected = functional.pad(x, (0, 2)).unfold(0, 3, 1) @ w
    assert torch.equal(smooth_and_clear(x, w), expected) and not x.any()
