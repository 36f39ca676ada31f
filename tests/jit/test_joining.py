"""Dimensions that a kernel cannot tell apart count as one."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, index, read, write

B, C, H, W = wave.symbols("B C H W")


def sizes(kernel, *args):
    return [*kernel.compile(*args)._jit.shapes.sizes.values()]


def update(x: Memory[...], step: Memory[...]):
    write(read(x) - read(step), x)
    return read(step) * 2


@pytest.mark.parametrize(
    ("view", "seen"),
    [
        (lambda x: x, [1, 1, 1, 64 * 32 * 12]),
        (lambda x: x[:, :16], [1, 1, 64, 16 * 12]),
        (lambda x: x[..., :3], [64, 32, 3, 3]),
        (lambda x: x.transpose(0, 1), [1, 32, 64, 12]),
    ],
    ids=["whole", "some channels", "rows with gaps", "transposed"],
)
def test_they_are_joined_as_far_as_all_strides_allow(view, seen):
    kernel, whole = wave.kernel(update), torch.randn(64, 32, 3, 4)
    x, step, want = view(whole), view(torch.randn_like(whole)), whole.clone()
    view(want).sub_(step)
    assert sorted(sizes(kernel, x, step)) == sorted(seen)
    assert torch.equal(kernel(x, step), step * 2) and torch.equal(whole, want)


def test_a_later_shape_gets_a_version_for_any_joined_size(lowerings):
    kernel = wave.kernel(update)
    for shape in (100, 40, 3, 3), (90, 30, 5, 2), (70, 50, 2, 7), (100, 40, 3, 3):
        x, step = torch.randn(2, *shape)
        want = x - step
        assert torch.equal(kernel(x, step), step * 2) and torch.equal(x, want)
    assert len(lowerings) == 2


def test_tensors_that_are_all_channels_last_make_one_row():
    @wave.kernel
    def add(x: Memory[...], step: Memory[...]):
        write(read(x) + read(step), x)

    x, step = (torch.randn(64, 16, 3, 3).contiguous(memory_format=torch.channels_last) for _ in range(2))
    want = x + step
    add(x, step)
    assert torch.equal(x, want) and sizes(add, x, step) == [1, 1, 1, x.numel()]


def test_named_dimensions_are_joined_in_reductions_and_beside_broadcasts():
    @wave.kernel
    def pooled(x: Memory[B, C, H, W], scale: Memory[C]):
        scaled = read(x) * read(scale)
        return scaled, wave.max(scaled, dim=(H, W))

    x, scale = torch.randn(8, 40, 7, 7), torch.randn(40)
    want = x * scale[:, None, None]
    torch.testing.assert_close(pooled(x, scale), (want, want.amax((2, 3))))
    assert sizes(pooled, x, scale) == [8, 40, 1, 49]


@pytest.mark.parametrize(
    "of",
    [
        lambda x: read(x) + index(H),
        lambda x: read(x) * W,
        lambda x: read(x, at={H: 2}) + read(x),
        lambda x: wave.cumsum(read(x), dim=W),
        lambda x: read(x) - wave.max(read(x), dim=W),
    ],
    ids=["index", "size", "position", "scan", "reduction"],
)
def test_what_tells_two_apart_keeps_them_apart(of):
    @wave.kernel
    def kernel(x: Memory[B, H, W]):
        return of(x)

    x = torch.randint(9, (2000, 3, 5)).float()
    assert sizes(kernel, x)[2] == 5
    wave.testing.check(kernel, x)


def test_the_factors_of_a_split_memory_stay_apart():
    @wave.kernel
    def transposed(x: Memory[B, C]):
        rows, columns = wave.dim("H", 3), wave.dim("W", 4)
        return wave.permute(read(wave.split(x, C, (rows, columns))), (B, columns, rows))

    x = torch.randn(2000, 12)
    assert torch.equal(transposed(x), x.view(-1, 3, 4).mT)


def test_a_constraint_keeps_its_dimension():
    @wave.kernel([wave.WorkgroupConstraint(H, 2)])
    def double(x: Memory[B, H, W]):
        return 2 * read(x)

    assert sizes(double, torch.empty(2000, 4, 3))[1] == 4


def test_a_saved_kernel_joins_them_too(tmp_path):
    x, step = torch.randn(2, 64, 32, 3, 3)
    wave.kernel(update).compile(x, step).save(tmp_path / "update.wave")
    loaded, want = wave.load(tmp_path / "update.wave"), x - step
    assert torch.equal(loaded(x, step), step * 2) and torch.equal(x, want)
    with pytest.raises(wave.WaveError, match="as one"):
        loaded(x.mT, step)


def test_a_kept_version_for_any_size_takes_any_strides():
    kernel = wave.kernel(update)
    kernel(*torch.randn(2, 64, 32, 3, 3))
    general = kernel.compile(*torch.randn(2, 60, 30, 3, 3))
    x, step = torch.randn(2, 200, 200, 4, 4)[..., :3]
    assert torch.equal(general(x, step), step * 2)


@pytest.mark.parametrize(
    "table", [torch.randn(3000, 5, 1), torch.randn(3000, 4, 5)[:, :3]], ids=["whole", "gaps"]
)
def test_a_saved_kernel_with_a_constant_takes_what_it_was_compiled_for(table, tmp_path):
    @wave.kernel
    def shifted(x: Memory[B, H, W]):
        return read(x) + read(wave.constant(table, (B, H, W)))

    x = torch.randn(table.shape)
    assert torch.equal(shifted(x), x + table)
    shifted.compile(x).save(tmp_path / "shifted.wave")
    assert torch.equal(wave.load(tmp_path / "shifted.wave")(x), x + table)
