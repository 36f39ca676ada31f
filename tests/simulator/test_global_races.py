"""Races on global memory, which only a counted launch looks for."""

import numpy as np
import pytest
import torch

from wave_dsl.errors import WaveError
from wave_dsl.simulator.chips import chip_named
from wave_dsl.simulator.meter import Meter, Tally
from wave_dsl.simulator.program import Buffer, Program

BARRIER = "call void @llvm.nvvm.barrier0()\n"
PLACES = """
%first = mul i32 %group, 64
%id = add i32 %first, %thread
%own = getelementptr i32, ptr %y, i32 %id
%out = getelementptr i32, ptr %own, i32 8192
"""
WRITE = "store i32 %id, ptr %own, align 4\n"
KEEP = "store i32 %seen, ptr %out, align 4\n"


def read(flipped):
    """What the thread writes whose number differs in these bits: 32 is the other wave, 64 another group."""
    return f"""
    %other = xor i32 %id, {flipped}
    %theirs = getelementptr i32, ptr %y, i32 %other
    %seen = load i32, ptr %theirs, align 4
    """


@pytest.fixture
def run(count_llvm):
    return lambda body, threads=64, workgroups=2: (
        count_llvm("sm_80", PLACES + body, threads, workgroups).result
    )


@pytest.mark.parametrize("is_read_first", [False, True])
@pytest.mark.parametrize(
    ("flipped", "between", "races"),
    [(1, "", False), (32, "", True), (32, BARRIER, False), (64, BARRIER, True)],
)
def test_a_read_and_a_write(run, flipped, between, races, is_read_first):
    body = between.join([read(flipped), WRITE] if is_read_first else [WRITE, read(flipped)]) + KEEP
    if races:
        with pytest.raises(
            WaveError, match=r"a race: the results depend on bytes of `y`.*wave \d of workgroup"
        ):
            run(body)
    else:
        assert torch.equal(run(body)[8192:8320], (torch.arange(128) ^ flipped) * (not is_read_first))


def test_a_read_that_is_discarded_is_no_race(run):
    body = WRITE + read(64) + "%c = icmp ult i32 %id, LIMIT\n%kept = select i1 %c, i32 %seen, i32 7\n"
    body += "store i32 %kept, ptr %out, align 4"
    assert run(body.replace("LIMIT", "0"))[8192:8320].eq(7).all()
    with pytest.raises(WaveError, match="a race"):
        run(body.replace("LIMIT", "1"))


def test_a_read_that_reaches_only_scratch_is_no_race():
    lines = [
        "define ptx_kernel void @kernel(ptr %y) {",
        "%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
        "%group = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
        PLACES + WRITE + read(32) + KEEP + "ret void",
        "}",
    ]
    program, meter = Program("\n".join(lines), 64, 32), Meter(chip_named("sm_80"), Tally())
    y = Buffer("y", np.zeros(1 << 16, np.uint8), is_written=True)
    program.run([y._replace(is_scratch=True)], 1, [], meter)
    with pytest.raises(WaveError, match="a race"):
        program.run([y], 1, [], meter)


def test_a_read_that_only_steers_an_access(run):
    with pytest.raises(WaveError, match="a race"):
        run(WRITE + read(64) + "%p = getelementptr i32, ptr %x, i32 %seen\n%v = load i32, ptr %p")


def test_one_of_several_readers_writes(run):
    body = "%seen = load i32, ptr %y\n" + KEEP + "BETWEEN%c = icmp eq i32 %id, LAST\n"
    body += "br i1 %c, label %then, label %end\nthen:\nstore i32 1, ptr %y\nbr label %end\nend:"
    run(body.replace("BETWEEN", BARRIER).replace("LAST", "63"), workgroups=1)
    with pytest.raises(WaveError, match="another wave of workgroup 0 read"):
        run(body.replace("BETWEEN", "").replace("LAST", "63"), workgroups=1)
    with pytest.raises(WaveError, match="another workgroup read"):
        run(body.replace("BETWEEN", BARRIER).replace("LAST", "127"))


@pytest.mark.parametrize(
    ("value", "workgroups"),
    [("lshr i32 %thread, 5", 1), ("add i32 %group, 0", 2), ("lshr i32 %group, 8", 257)],
    ids=["waves", "workgroups", "batches"],
)
def test_writes_race_if_they_differ(run, value, workgroups):
    assert run("store i32 5, ptr %y", workgroups=workgroups)[0] == 5
    with pytest.raises(WaveError, match=r"a race: .* writes byte 0 of `y`, .* gave another value"):
        run(f"%v = {value}\nstore i32 %v, ptr %y", workgroups=workgroups)


def test_a_barrier_orders_writes(run):
    again = read(32) + "store i32 -1, ptr %theirs"
    assert run(WRITE + BARRIER + again)[:128].eq(-1).all()
    with pytest.raises(WaveError, match="gave another value"):
        run(WRITE + again)


def test_atomics_do_not_race(run):
    assert run("%seen = atomicrmw add ptr %y, i32 1 monotonic\n" + KEEP)[0] == 128


def test_an_ordinary_launch_does_not_look(run_llvm):
    run_llvm("store i32 %group, ptr %y", torch.zeros(1), torch.zeros(1), 32, workgroups=2)
