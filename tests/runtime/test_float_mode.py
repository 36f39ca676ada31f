"""A kernel computes alike on every thread, and leaves each one's floating-point mode as it found it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory

(N,) = wave.symbols("N")
COUNT = 1 << 19


@wave.kernel
def doubled(x: Memory[N]):
    return wave.read(x) + wave.read(x)


def from_bits(pattern, dtype):
    """No arithmetic makes it, so no mode can change it."""
    bits = {2: torch.int16, 4: torch.int32}[dtype.itemsize]
    return torch.tensor([pattern], dtype=bits).expand(COUNT).view(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("caller_flushes", [False, True])
@pytest.mark.parametrize("team_is_new", [False, True])
def test_pytorch_computes_as_if_no_kernel_had_run(dtype, caller_flushes, team_is_new, set_threads):
    x, twice = from_bits(3, dtype).contiguous(), from_bits(6, dtype).contiguous()

    def in_a_new_thread(work):
        """Each thread has a team of its own, which inherits the thread's mode when it starts."""
        torch.set_num_threads(2)
        if not team_is_new:
            x.clone()
        torch.set_flush_denormal(caller_flushes)
        return [result.view(torch.uint8) for result in work()]

    def outcome(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(in_a_new_thread, work).result()

    set_threads(2)
    (alone,), (ours, after) = outcome(lambda: [x + x]), outcome(lambda: [doubled(x), x + x])
    assert torch.equal(ours, twice.view(torch.uint8))
    assert torch.equal(after, alone)
