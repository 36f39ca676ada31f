"""Atomic instructions, with lanes that collide."""

import pytest
import torch

from wave_dsl.errors import WaveError

THREADS, GROUPS = 32, 3
LANES = THREADS * GROUPS


def at_the_bin(atomic: str) -> str:
    """`y` has an element for what each lane found, then the bins. `x` has each lane's bin and its value."""
    return f"""
    %first = mul i32 %group, {THREADS}
    %id = add i32 %first, %thread
    %own = getelementptr <2 x i32>, ptr %x, i32 %id
    %pair = load <2 x i32>, ptr %own, align 4
    %number = extractelement <2 x i32> %pair, i32 0
    %value = extractelement <2 x i32> %pair, i32 1
    %bins = getelementptr i32, ptr %y, i32 {LANES}
    %bin = getelementptr i32, ptr %bins, i32 %number
    {atomic}
    %place = getelementptr i32, ptr %y, i32 %id
    store i32 %found, ptr %place, align 4
    """


@pytest.mark.parametrize("bins", [2, 40])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("add", lambda a, b: a + b),
        ("max", max),
        ("min", min),
        ("umax", lambda a, b: max(a, b, key=lambda x: x % 2**32)),
        ("umin", lambda a, b: min(a, b, key=lambda x: x % 2**32)),
        ("or", lambda a, b: a | b),
        ("xchg", lambda a, b: b),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_lane_finds_what_those_before_it_left(run_llvm, name, function, bins):
    x = torch.stack([torch.randint(bins, (LANES,)), torch.randint(-99, 99, (LANES,))], 1).int()
    body = at_the_bin(f'%found = atomicrmw {name} ptr %bin, i32 %value syncscope("agent") monotonic, align 4')
    y = run_llvm(body, x, torch.full((LANES + bins,), 5, dtype=torch.int32), THREADS, GROUPS)
    found, memory = [], [5] * bins
    for number, value in x.tolist():
        found.append(memory[number])
        memory[number] = function(memory[number], value)
    assert y.tolist() == found + memory


def test_one_of_the_lanes_that_expect_the_same_swaps(run_llvm):
    body = at_the_bin("""
    %result = cmpxchg ptr %bin, i32 0, i32 %value syncscope("device") monotonic monotonic, align 4
    %old = extractvalue { i32, i1 } %result, 0
    %won = extractvalue { i32, i1 } %result, 1
    %found = select i1 %won, i32 -1, i32 %old
    """)
    x = torch.stack([torch.arange(LANES) % 2, torch.arange(LANES) + 10], 1).int()
    y = run_llvm(body, x, torch.zeros(LANES + 2, dtype=torch.int32), THREADS, GROUPS)
    assert y.tolist() == [-1, -1] + [10, 11] * (LANES // 2)


def test_lanes_that_agree_on_everything_each_count(run_llvm):
    body = "%found = atomicrmw fadd ptr %y, float 5.000000e-01 monotonic, align 4"
    assert run_llvm(body, torch.zeros(1), torch.zeros(1), THREADS, GROUPS).item() == LANES / 2


def test_a_word_may_straddle_the_end_if_only_the_buffers_bytes_change(run_llvm):
    def add(offset, value):
        body = f"""
        %word = getelementptr i8, ptr %y, i32 {offset}
        %seen = load atomic i32, ptr %word syncscope("agent") monotonic, align 4
        %found = atomicrmw add ptr %word, i32 {value} monotonic, align 4
        """
        return run_llvm(body, torch.zeros(1), torch.zeros(2, dtype=torch.int8), threads=1).tolist()

    assert add(0, 0x0100) == [0, 1]
    with pytest.raises(WaveError, match="changes bytes past the end of `y`"):
        add(0, 0x010000)
    with pytest.raises(WaveError, match=r"out-of-bounds update.* offset 4 of `y`"):
        add(4, 0)


def test_an_atomic_on_what_is_read_only_is_a_fault(run_llvm):
    with pytest.raises(WaveError, match="writes to `x`"):
        run_llvm("%found = atomicrmw add ptr %x, i32 1 monotonic, align 4", torch.zeros(1), torch.zeros(1), 1)
