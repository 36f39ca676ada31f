"""`cp.async`: what lands when, and each way to come too early."""

import pytest
import torch

from wave_dsl.errors import WaveError

SHARED = ["@tile = addrspace(3) global [2048 x i8] undef"]
COMMIT = "call void @llvm.nvvm.cp.async.commit.group()"
WAIT_ALL = "call void @llvm.nvvm.cp.async.wait.all()"
BARRIER = "call void @llvm.nvvm.barrier0()"


def wait(left):
    return f"call void @llvm.nvvm.cp.async.wait.group(i32 {left})"


def copy(stage, size=""):
    return (
        f"call void @llvm.nvvm.cp.async.cg.shared.global.16{size and '.s'}"
        f"(ptr addrspace(3) %own{stage}, ptr %source{size and ', i32 ' + size})"
    )


def read(place):
    return f"%seen = load <4 x i32>, ptr addrspace(3) %{place}\nstore <4 x i32> %seen, ptr %out"


@pytest.fixture
def run(run_llvm):
    """Each thread has 16 bytes of `x` and of `y`, and a place in each of two stages."""

    def run(*lines, threads=64, x=None):
        places = f"""
        %first = mul i32 %group, {threads}
        %id = add i32 %first, %thread
        %mirror = sub i32 {threads - 1}, %thread
        %source = getelementptr [16 x i8], ptr %x, i32 %id
        %out = getelementptr [16 x i8], ptr %y, i32 %id
        %own0 = getelementptr [16 x i8], ptr addrspace(3) @tile, i32 %thread
        %own1 = getelementptr i8, ptr addrspace(3) %own0, i32 1024
        %other0 = getelementptr [16 x i8], ptr addrspace(3) @tile, i32 %mirror
        """
        y = torch.full((2, threads, 4), -1, dtype=torch.int32)
        x = numbers(threads) if x is None else x
        return run_llvm("\n".join([places, *lines]), x, y, threads, 2, definitions=SHARED)

    return run


def numbers(threads=64):
    return torch.arange(1, 8 * threads + 1, dtype=torch.int32).view(2, threads, 4)


def test_a_wait_lands_all_but_the_latest_groups(run):
    both = [copy(0), COMMIT, copy(1), COMMIT]
    assert torch.equal(run(*both, wait(1), read("own0")), numbers())
    assert torch.equal(run(*both, COMMIT, wait(1), read("own1")), numbers())
    assert torch.equal(run(copy(0), WAIT_ALL, BARRIER, read("other0")), numbers().flip(1))


@pytest.mark.parametrize("threads", [32, 64])
@pytest.mark.parametrize(
    "lines",
    [
        [copy(0), COMMIT, BARRIER, read("own0")],
        [copy(0), wait(0), read("own0")],
        [copy(0), COMMIT, copy(1), COMMIT, wait(1), read("own1")],
        [copy(0), COMMIT, "store i8 0, ptr addrspace(3) %own0"],
        [copy(0), COMMIT, copy(0)],
    ],
    ids=["no wait", "no commit", "too short a wait", "a store", "another copy"],
)
def test_touching_a_copy_in_flight(run, lines, threads):
    with pytest.raises(WaveError, match="a copy is in flight"):
        run(*lines, threads=threads)


def test_a_thread_waits_only_for_its_own_copies(run):
    def only_if(condition):
        waits = [f"%c = {condition}", "br i1 %c, label %waits, label %on", "waits:", wait(0), "br label %on"]
        return run(copy(0), COMMIT, *waits, "on:", BARRIER, read("own0"))

    assert torch.equal(only_if("icmp ult i32 %id, 128"), numbers())
    with pytest.raises(WaveError, match=r"in flight.*offset 1008"):
        only_if("icmp ult i32 %id, 127")


def test_other_waves_need_a_barrier_after_the_wait_and_before_the_copy(run):
    with pytest.raises(WaveError, match=r"a race: wave \d reads"):
        run(copy(0), COMMIT, BARRIER, wait(0), read("other0"))
    with pytest.raises(WaveError, match=r"a race: wave \d writes .* read"):
        run(read("other0"), copy(0))


def test_what_a_copy_does_not_read_is_zero(run):
    sizes = (
        "%size = urem i32 %id, 17\n%inside = icmp ult i32 %id, 100\n%n = select i1 %inside, i32 %size, i32 0"
    )
    x = torch.full((100, 16), 7, dtype=torch.uint8)
    y = run(sizes, copy(0, "%n"), WAIT_ALL, read("own0"), x=x).view(torch.uint8).view(128, 16)
    assert torch.equal(y[:100], x * (torch.arange(16) < torch.arange(100)[:, None] % 17))
    assert not y[100:].any()
    with pytest.raises(WaveError, match="out-of-bounds read"):
        run(copy(0, "1"), x=x)
    with pytest.raises(WaveError, match="more than that"):
        run(copy(0, "17"))


def test_copies_that_overlap_or_are_misaligned(run):
    with pytest.raises(WaveError, match="copies to the same bytes"):
        run("%own2 = getelementptr i8, ptr addrspace(3) @tile, i32 0", copy(2), threads=32)
    with pytest.raises(WaveError, match="misaligned write"):
        run("%own2 = getelementptr i8, ptr addrspace(3) %own0, i32 8", copy(2))


def test_as_iree_emits_them(kernel):
    tile = "memref<256xf32, #gpu.address_space<workgroup>>"
    body = f"""
    %tile = memref.alloc() : {tile}
    %four = arith.constant 4 : index
    %at = arith.muli %thread, %four : index
    %copy = nvgpu.device_async_copy %x[%at], %tile[%at], 4, %n : memref<?xf32> to {tile}
    %copies = nvgpu.device_async_create_group %copy
    nvgpu.device_async_wait %copies
    %value = vector.load %tile[%at] : {tile}, vector<4xf32>
    vector.store %value, %y[%at] : memref<?xf32>, vector<4xf32>
    """
    x = torch.randn(64, 4)
    assert torch.equal(kernel("sm_80", body)(x, torch.ones(64, 4), n=3), x * torch.tensor([1, 1, 1, 0]))
