"""Elementwise kernels that outgrow the caches write past them."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read, write
from wave_dsl.targets.cpu import cpu_target

M, N, V = wave.symbols("M N V")
MODELS = [f"cpu:{name}" for name in ("x86-64-v3", "x86-64-v4") if not cpu_target(name).missing]


def sum_and_difference(x: Memory[M, N], y: Memory[M, N], out: Memory[M, N]):
    write(read(x) + read(y), out)
    return read(x) - read(y)


def streams(function, *arguments):
    return "vmovntdq" in wave.kernel(function, target="cpu:x86-64-v4").compile(*arguments).asm


@pytest.mark.parametrize("target", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8])
def test_results_are_right_wherever_rows_begin(target, dtype):
    kernel = wave.kernel(sum_and_difference, target=target)
    for columns, margin in [(2048, 0), (2051, 0), (2048, 1)]:
        rows = (9 << 20) // (columns * dtype.itemsize)
        x, y = torch.randint(-60, 60, (2, rows, columns), dtype=dtype)
        padded = torch.full((rows, columns + 2 * margin), 127, dtype=dtype)
        assert torch.equal(kernel(x, y, padded[:, margin : margin + columns]), x - y)
        assert torch.equal(padded, torch.nn.functional.pad(x + y, (margin, margin), value=127))


def test_only_what_would_not_stay_in_the_caches_is_streamed():
    def update(x: Memory[M, N], y: Memory[M, N]):
        write(read(x) + read(y), x)

    def look_up(table: Memory[V, N], ids: Memory[M]):
        return read(table, at={V: read(ids)})

    def costly(x: Memory[M, N], y: Memory[M, N]):
        return wave.erf(read(x)) * wave.tanh(read(y)) + wave.log(read(x))

    x, y, out = torch.empty(3, 4096, 1024)
    assert streams(sum_and_difference, x, y, out)
    assert not streams(sum_and_difference, x[:1024], y[:1024], out[:1024])
    assert not streams(costly, x, y)
    assert not streams(update, torch.empty(8192, 1024), torch.empty(8192, 1024))
    assert not streams(look_up, torch.empty(16384, 1024), torch.zeros(64, dtype=torch.int64))
