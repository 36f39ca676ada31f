"""Byte permutations, packed conversions, medians and votes."""

import math

import pytest
import torch


@pytest.mark.parametrize(
    ("type", "call", "bits"),
    [
        ("i32", f"amdgcn.perm(i32 {0x77665544}, i32 {0x33221100}, i32 {0x00070104})", 0x00771144),
        ("i32", f"amdgcn.perm(i32 {0x80000000}, i32 {0x00008000}, i32 {0x0B0A0908})", 0xFF0000FF),
        ("i32", f"amdgcn.perm(i32 -1, i32 -1, i32 {0x0C0D0CF0})", 0x00FF00FF),
        ("i32", f"nvvm.prmt(i32 {0x33221100}, i32 {0x87665544}, i32 {0xF914})", 0xFF001144),
        ("<2 x half>", "amdgcn.cvt.pkrtz(float -1.0009, float 1.0e6)", 0x7BFFBC00),
        ("<2 x half>", "nvvm.ff2f16x2.rn(float -1.0009, float 1.0e6)", 0xBC017C00),
        ("<2 x bfloat>", "nvvm.ff2bf16x2.rn(float 1.005, float -2.0)", 0x3F81C000),
    ],
)
def test_packing(run_llvm, type, call, bits):
    y = torch.zeros(1, dtype=torch.uint32)
    assert (
        run_llvm(f"%r = call {type} @llvm.{call}\nstore {type} %r, ptr %y", y.clone(), y, 32).item() == bits
    )


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("nvvm.fmax.nan.f(float 1.0, float 2.0)", 2),
        ("nvvm.fmax.nan.f(float 1.0, float +qnan)", math.nan),
        ("nvvm.fmin.nan.f(float 1.0, float 2.0)", 1),
        ("amdgcn.fmed3.f32(float 3.0, float 1.0, float 2.0)", 2),
        ("amdgcn.fmed3.f32(float 3.0, float 2.0, float -1.0)", 2),
        ("amdgcn.fmed3.f32(float +qnan, float 5.0, float 2.0)", 2),
    ],
)
def test_extremes(run_llvm, call, expected):
    y = run_llvm(f"%r = call float @llvm.{call}\nstore float %r, ptr %y", torch.zeros(1), torch.zeros(1), 32)
    assert y.item() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("type", "call", "wave", "expected"),
    [
        ("i1", "nvvm.vote.any.sync(i32 -1, ", 32, [1, 1, 0, 0]),
        ("i1", "nvvm.vote.all.sync(i32 -1, ", 32, [1, 0, 0, 0]),
        ("i1", "nvvm.vote.uni.sync(i32 -1, ", 32, [1, 0, 1, 1]),
        ("i32", "nvvm.vote.ballot.sync(i32 -1, ", 32, [2**32 - 1, 255, 0, 0]),
        ("i32", "amdgcn.ballot.i32(", 32, [2**32 - 1, 255, 0, 0]),
        ("i64", "amdgcn.ballot.i64(", 64, [2**40 - 1, 0]),
    ],
)
def test_votes(run_llvm, type, call, wave, expected):
    body = f"""
    %yes = icmp ult i32 %thread, 40
    call void @llvm.amdgcn.sched.group.barrier(i32 8, i32 1, i32 0)
    %r = call {type} @llvm.{call}i1 %yes)
    %to = getelementptr i64, ptr %y, i32 %thread
    store {type} %r, ptr %to
    """
    y = run_llvm(body, torch.zeros(1), torch.zeros(128, dtype=torch.int64), 128, wave=wave)
    assert torch.equal(y, torch.tensor(expected).repeat_interleave(wave))
