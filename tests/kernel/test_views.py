"""Tensors of any strides and offset are used where they lie."""

import math

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

M, N, K = wave.symbols("M N K")

# Each cuts a view of 19 x 37 out of a frame of 80 x 80.
VIEWS = {
    "window": lambda frame: frame[3:22, 5:42],
    "transposed": lambda frame: frame[1:38, 2:21].T,
    "stepped": lambda frame: frame[1:58:3, 4:78:2],
    "unaligned": lambda frame: frame.view(-1)[1 : 1 + 19 * 37].view(19, 37),
}


@wave.kernel
def centre(x: Memory[M, N], out: Memory[M, N]):
    wave.write(wave.read(x) - wave.max(wave.read(x), dim=N), out)


@wave.kernel
def add(a: Memory[M, N], b: Memory[M, N], out: Memory[M, N]):
    wave.write(wave.read(a) + wave.read(b), out)


@pytest.mark.parametrize(
    "source,destination,dtype",
    [
        ("window", "stepped", wave.f32),
        ("transposed", "window", wave.f32),
        ("stepped", "transposed", wave.f32),
        ("unaligned", "unaligned", wave.f32),
        ("stepped", "unaligned", wave.f16),
        ("unaligned", "stepped", wave.bf16),
        ("transposed", "transposed", wave.f64),
    ],
    ids=str,
)
def test_nothing_outside_a_view_is_used_or_touched(source, destination, dtype, assert_same):
    x = VIEWS[source](torch.full((80, 80), math.nan, dtype=dtype)).copy_(torch.randn(19, 37))
    frame, want = torch.full((2, 80, 80), 5, dtype=dtype)
    centre(x, VIEWS[destination](frame))
    VIEWS[destination](want).copy_(x - x.amax(1, keepdim=True))
    assert_same(frame, want)


def test_a_product_of_views_lands_in_a_view(assert_near):
    @wave.kernel
    def multiply(a: Memory[M, K], b: Memory[K, N], out: Memory[M, N]):
        wave.write(wave.mma(wave.read(a), wave.read(b), dim=K), out)

    a, b, frame = torch.randn(45, 22).T[3:], torch.randn(45, 111)[:, ::3], torch.zeros(80, 80)
    multiply(a, b, VIEWS["window"](frame))
    assert_near(VIEWS["window"](frame), a.double() @ b.double(), 2e-5)
    assert frame.count_nonzero() == 19 * 37


def test_expanded_tensors_are_read(assert_same):
    rows, columns, out = torch.randn(19, 1), torch.randn(37), torch.empty(19, 37)
    add(rows.expand(19, 37), columns.expand(19, 37), out)
    assert_same(out, rows + columns)


def test_the_same_tensor_may_be_passed_twice(assert_same):
    x, y = torch.randn(2, 19, 37)
    want = (x + x) + y
    add(x, x, x)
    add(y, x, x)
    assert_same(x, want)


def test_a_write_shows_through_another_name_for_the_tensor(assert_same):
    @wave.kernel
    def overwrite(a: Memory[N], b: Memory[N]):
        before = wave.read(b)
        wave.write(before + 1, a)
        return before, wave.read(b)

    x, y = torch.zeros(2, 40)
    assert_same(overwrite(x, y), (torch.zeros(40), torch.zeros(40)))
    assert_same(overwrite(y, y), (torch.zeros(40), torch.ones(40)))


def test_a_reduction_may_be_written_over_its_input(assert_same):
    x = torch.randn(40, 3000)
    want = x - x.amax(1, keepdim=True)
    centre(x, x)
    assert_same(x, want)


@pytest.mark.parametrize(
    "parts", [lambda x: (x[:, ::2], x[:, 1::2]), lambda x: x.chunk(2, 1)], ids=["interleaved", "halves"]
)
def test_views_that_share_no_element_may_share_storage(parts, assert_same):
    source, destination = parts(torch.randn(19, 74))
    before = source.clone()
    add(source, source, destination)
    assert_same((source, destination), (before, 2 * before))


def test_inputs_may_overlap_each_other(assert_same):
    x, out = torch.randn(20, 37), torch.empty(19, 37)
    add(x[1:], x[:-1], out)
    assert_same(out, x[1:] + x[:-1])


@pytest.mark.parametrize(
    "parts",
    [lambda x: (x[1:], x[:-1]), lambda x: (x, x.T), lambda x: (x[0].expand(8, 8), x)],
    ids=["shifted", "transposed", "expanded"],
)
def test_other_overlap_with_an_output_is_refused(parts, assert_same):
    x = torch.randn(8, 8)
    before = x.clone()
    with pytest.raises(wave.WaveError, match="`out` is written, and overlaps `x`"):
        centre(*parts(x))
    assert_same(x, before)


@pytest.mark.cpu_suffices
def test_overlap_is_checked_on_every_call():
    x = torch.randn(40, 8)
    centre(x[:19], x[20:39])
    with pytest.raises(wave.WaveError, match="overlaps"):
        centre(x[:19], x[18:37])


@pytest.mark.parametrize("dynamic", [[], [M, N]], ids=["static", "dynamic"])
@pytest.mark.parametrize("strides", [(2**30 + 64, 1), (1, 2**26 + 2**22)], ids=["rows", "columns"])
@pytest.mark.not_on("vulkan", "sim")  # they would copy the gigabytes in between
def test_offsets_past_two_to_the_31(strides, dynamic, assert_same):
    # The system backs only the few pages that are touched.
    x, out = (torch.empty_strided((3, 33), strides, dtype=wave.i8) for _ in range(2))
    assert 2 * strides[0] + 32 * strides[1] > 2**31
    values = torch.randint(100, (3, 33), dtype=wave.i8)
    centre.with_options(dynamic=dynamic)(x.copy_(values), out)
    assert_same(out.contiguous(), values - values.amax(1, keepdim=True))


@pytest.mark.compiled
@pytest.mark.not_on("vulkan", "sim")
def test_more_than_two_to_the_31_elements():
    @wave.kernel
    def number(x: Memory[N], out: Memory[N]):
        wave.write(wave.read(x) + wave.index(N) // 2**26, out)
        return wave.sum(wave.read(x), dim=N)

    size = 2**31 + 77
    out = torch.empty(size, dtype=wave.i8)
    assert number(torch.ones(1, dtype=wave.i8).expand(size), out) == size
    assert out[2**26 - 1 :: 2**26].tolist() == [*range(1, 33)] and out[2**31 :].eq(33).all()
