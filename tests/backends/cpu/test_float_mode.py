"""A kernel computes alike on every thread, and leaves each one's floating-point mode as it found it."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.backends.cpu.launch.threads import team_address

(N,) = wave.symbols("N")
COUNT = 1 << 19
X86_STATUS_FLAGS = 0x3F << 32


@wave.kernel
def doubled(x: Memory[N]):
    return wave.read(x) + wave.read(x)


def from_bits(pattern, dtype):
    """No arithmetic makes it, so no mode can change it."""
    bits = {2: torch.int16, 4: torch.int32}[dtype.itemsize]
    return torch.tensor([pattern], dtype=bits).expand(COUNT).view(dtype)


def modes_of_the_team():
    """The control bits of each of two threads that PyTorch computes on, as the C library reports them."""
    modes, get_mode = [], ctypes.CDLL("libm.so.6").fegetmode

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def report(_):
        get_mode(ctypes.byref(mode := ctypes.c_uint64()))
        modes.append(mode.value & ~X86_STATUS_FLAGS)

    start_team = ctypes.CFUNCTYPE(None, type(report), ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    start_team(team_address())(report, None, 2, 0)
    return sorted(modes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("caller_flushes", [False, True])
@pytest.mark.parametrize("team_is_new", [False, True])
def test_the_modes_are_as_if_no_kernel_had_run(dtype, caller_flushes, team_is_new, set_threads):
    x, twice = from_bits(3, dtype).contiguous(), from_bits(6, dtype).contiguous()

    def in_a_new_thread(work):
        """Each thread has a team of its own, which inherits the thread's mode when it starts."""
        torch.set_num_threads(2)
        if not team_is_new:
            x.clone()
        torch.set_flush_denormal(caller_flushes)
        return work(), modes_of_the_team()

    def outcome(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(in_a_new_thread, work).result()

    set_threads(2)
    (_, wanted), (result, modes) = outcome(x.clone), outcome(lambda: doubled(x))
    assert torch.equal(result.view(torch.uint8), twice.view(torch.uint8))
    assert len(modes) == 2 and modes == wanted
