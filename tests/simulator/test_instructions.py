"""What a single thread computes, and how threads part and meet."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch

from wave_dsl.simulator.rounding import fma

INF, NAN = math.inf, math.nan


def bits(number: float) -> int:
    return struct.unpack("<I", struct.pack("<f", number))[0]


@pytest.mark.parametrize(
    ("type", "expression", "expected"),
    [
        ("i32", "sdiv i32 -7, 2", -3),
        ("i32", "srem i32 -7, 2", -1),
        ("i32", "udiv exact i32 -8, 2", 2**31 - 4),
        ("i8", "ashr i8 -128, 3", -16),
        ("i24", "add nuw i24 16777215, 3", 2),
        ("i32", "sext i5 17 to i32", -15),
        ("i32", "sext i1 true to i32", -1),
        ("i1", "icmp samesign slt i1 true, false", 1),
        ("i128", "lshr i128 -1, 120", 255),
        ("i64", "trunc i128 -2 to i64", -2),
        ("i128", "bitcast <4 x i32> <i32 1, i32 0, i32 0, i32 2> to i128", 1 + (2 << 96)),
        ("i4", "bitcast <4 x i1> <i1 true, i1 false, i1 true, i1 true> to i4", 13),
        ("i32", "bitcast <2 x half> <half 1.000000e+00, half 0xH4000> to i32", 0x40003C00),
        ("i1", "fcmp ult float +qnan, 1.000000e+00", 1),
        ("i1", "fcmp nnan one float +qnan, -inf", 0),
        ("float", "fneg float +nan(0x1)", 0xFFC00001),
        ("float", "frem float -7.500000e+00, f0x40000000", bits(-1.5)),
        ("float", "uitofp i64 -1 to float", bits(2.0**64)),
        ("i8", "fptosi half -3.750000e+00 to i8", -3),
        ("bfloat", "fptrunc double 0x3FF0100000000001 to bfloat", 0x3F81),
        ("bfloat", "fadd bfloat 1.000000e+00, 3.906250e-03", 0x3F80),
        (
            "<2 x i8>",
            "shufflevector <2 x i8> splat (i8 1), <2 x i8> <i8 2, i8 3>, <2 x i32> <i32 3, i32 0>",
            259,
        ),
        ("<2 x i8>", "insertelement <2 x i8> zeroinitializer, i8 7, i32 %thread", 7),
        ("i32", "extractvalue { i8, { i32, i1 } } { i8 1, { i32, i1 } { i32 9, i1 true } }, 1, 0", 9),
        ("float", "call float @llvm.maxnum.f32(float +qnan, float 2.000000e+00)", bits(2)),
        ("float", "call float @llvm.minimum.f32(float 0.000000e+00, float -0.000000e+00)", bits(-0.0)),
        ("float", "call float @llvm.round.f32(float -2.500000e+00)", bits(-3)),
        ("float", "call float @llvm.ldexp.f32.i32(float 3.000000e+00, i32 -1)", bits(1.5)),
        ("float", "call float @llvm.amdgcn.exp2.f32(float -1.300000e+02)", 0),
        ("float", "call float @llvm.nvvm.ex2.approx.f32(float -1.300000e+02)", bits(2.0**-130)),
        ("float", "call float @llvm.nvvm.fadd.f32(float f0x3EFFFFFF, float 0.5, /* rz */ i32 0)", 0x3F7FFFFF),
        ("i1", "call i1 @llvm.is.fpclass.f32(float f0x80000001, i32 16)", 1),
        ("i8", "call i8 @llvm.fptosi.sat.i8.f32(float -3.000000e+02)", -128),
        ("i64", "call i64 @llvm.fptoui.sat.i64.f32(float +inf)", -1),
        ("i8", "call range(i8 0, 9) i8 @llvm.ctlz.i8(i8 5, i1 false)", 5),
        ("i8", "call i8 @llvm.cttz.i8(i8 0, i1 false)", 8),
        ("i8", "call i8 @llvm.fshl.i8(i8 -127, i8 -64, i8 10)", 7),
        ("i8", "call i8 @llvm.sadd.sat.i8(i8 100, i8 100)", 127),
        ("i16", "call i16 @llvm.bswap.i16(i16 258)", 513),
        ("i32", "call i32 @llvm.vector.reduce.smin.v2i32(<2 x i32> <i32 1, i32 -5>)", -5),
        (
            "float",
            "call float @llvm.vector.reduce.fadd.v2f32(float 1.0, <2 x float> splat (float 2.0))",
            bits(5),
        ),
    ],
)
def test_instruction(run_llvm, type, expression, expected):
    y = torch.zeros(16, dtype=torch.uint8)
    run_llvm(f"%r = {expression}\n store {type} %r, ptr %y, align 16", torch.zeros(1), y, 1)
    if expected < 0:
        expected %= 1 << int(type[1:])
    assert int.from_bytes(y.numpy().tobytes(), "little") == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fma_rounds_once(dtype):
    ulp = np.finfo(dtype).eps
    a, b, c = np.random.default_rng(0).uniform(1, 2, (3, 300)).astype(dtype)
    c[:100] = -(a * b)[:100]
    a[-1], b[-1], c[-1] = 1 + ulp, (1 - ulp) * ulp / 2, 1 + ulp  # just short of a tie
    result = fma(a, b, c)
    neighbours = np.nextafter(result, dtype(-INF)), np.nextafter(result, dtype(INF))
    for numbers in zip(a, b, c, result, *neighbours):
        x, y, z, *candidates = (Fraction(float(number)) for number in numbers)
        errors = [abs(x * y + z - candidate) for candidate in candidates]
        assert errors[0] == min(errors)


@pytest.mark.parametrize("architecture", ["gfx942", "sm_80"])
@pytest.mark.parametrize(
    ("type", "dtype"), [("f16", torch.half), ("f32", torch.float), ("f64", torch.double)]
)
def test_the_device_librarys_rounding_functions(kernel, architecture, type, dtype):
    x = torch.tensor([0.49999997, 0.5, 1.5, 2.5, -2.5, -0.3, 7.7, 1e4, INF, NAN], dtype=dtype)
    functions = {"floor": torch.floor, "ceil": torch.ceil, "roundeven": torch.round, "sqrt": torch.sqrt}
    lines = [f"%value = memref.load %x[%id] : memref<?x{type}>"]
    for row, name in enumerate(functions):
        lines.append(f"""
        %{name} = math.{name} %value : {type}
        %row{row} = arith.constant {row * len(x)} : index
        %at{row} = arith.addi %row{row}, %id : index
        memref.store %{name}, %y[%at{row}] : memref<?x{type}>
        """)
    expected = torch.stack([function(x) for function in functions.values()])
    y = kernel(architecture, "\n".join(lines), len(x), type, type)(x, torch.zeros_like(expected))
    torch.testing.assert_close(y, expected, equal_nan=True)


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100", "sm_80"])
def test_lanes_leave_nested_loops_at_different_times_and_meet_again(kernel, target_named, architecture):
    """Sums the lengths of the Collatz sequences that start from 1 to x."""
    body = f"""
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %c3 = arith.constant 3 : i32
    %limit = memref.load %x[%id] : memref<?xi32>
    %total = scf.for %i = %c0 to %limit step %c1 iter_args(%before = %c0) -> i32 : i32 {{
      %start = arith.addi %i, %c1 : i32
      %end:2 = scf.while (%v = %start, %steps = %before) : (i32, i32) -> (i32, i32) {{
        %goes_on = arith.cmpi ne, %v, %c1 : i32
        scf.condition(%goes_on) %v, %steps : i32, i32
      }} do {{
      ^bb0(%v: i32, %steps: i32):
        %is_odd = arith.trunci %v : i32 to i1
        %triple = arith.muli %v, %c3 : i32
        %up = arith.addi %triple, %c1 : i32
        %down = arith.shrui %v, %c1 : i32
        %next = arith.select %is_odd, %up, %down : i32
        %more = arith.addi %steps, %c1 : i32
        scf.yield %next, %more : i32, i32
      }}
      scf.yield %end#1 : i32
    }}
    %width = arith.constant {target_named(architecture).threads_per_wave} : i32
    %neighbours, %valid = gpu.shuffle xor %total, %c1, %width : i32
    memref.store %neighbours, %y[%id] : memref<?xi32>
    """
    totals = torch.tensor([0, 0, 1, 8, 10, 15, 23, 39, 42, 61], dtype=torch.int32)
    x = torch.randint(len(totals), (300 * 64,), dtype=torch.int32)
    y = kernel(architecture, body, 64, "i32", "i32")(x, torch.zeros_like(x), 300)
    assert torch.equal(y, totals[x].view(-1, 2).flip(1).flatten())


def test_switch_calls_and_tables(run_llvm):
    definitions = [
        "%entry = type { i8, i32 }",
        "@table = private constant [2 x %entry] [%entry { i8 1, i32 10 }, %entry { i8 2, i32 20 }], align 4",
        "define internal i32 @pick(i32 %0) {",
        "  switch i32 %0, label %5 [",
        "    i32 0, label %2",
        "    i32 1, label %2",
        "  ]",
        "2:",
        "  %3 = getelementptr [2 x %entry], ptr @table, i64 0, i32 %0, i32 1",
        "  %4 = load i32, ptr %3, align 4",
        "  ret i32 %4",
        "5:",
        "  ret i32 -1",
        "}",
    ]
    body = """
    %picked = call i32 @pick(i32 %thread)
    %to = getelementptr i32, ptr %y, i32 %thread
    store i32 %picked, ptr %to, align 4
    """
    y = run_llvm(body, torch.zeros(1), torch.zeros(4, dtype=torch.int32), 4, definitions=definitions)
    assert y.tolist() == [10, 20, -1, -1]


def test_private_memory_and_pointers_into_several_buffers(run_llvm):
    body = """
    %own = alloca [4 x i8], align 4, addrspace(5)
    call void @llvm.memset.p5.i32(ptr addrspace(5) align 4 %own, i8 9, i32 4, i1 false)
    call void @llvm.memcpy.p5.p0.i32(ptr addrspace(5) %own, ptr %x, i32 %thread, i1 false)
    %flat = addrspacecast ptr addrspace(5) %own to ptr
    %is_last = icmp eq i32 %thread, 3
    %from = select i1 %is_last, ptr %x, ptr %flat
    %word = load i32, ptr %from, align 4
    %to = getelementptr i32, ptr %y, i32 %thread
    store i32 %word, ptr %to, align 4
    """
    x = torch.tensor([1, 2, 3, 4], dtype=torch.int8)
    assert run_llvm(body, x, x.new_zeros(4, 4), 4).tolist() == [
        [9, 9, 9, 9],
        [1, 9, 9, 9],
        [1, 2, 9, 9],
        [1, 2, 3, 4],
    ]


def test_masked_accesses_touch_only_the_enabled_elements(run_llvm):
    mask = "<4 x i1> <i1 true, i1 true, i1 false, i1 false>"
    body = f"""
    %v = call <4 x float> @llvm.masked.load.v4f32.p0(ptr align 4 %x, {mask}, <4 x float> poison)
    call void @llvm.masked.store.v4f32.p0(<4 x float> %v, ptr align 4 %y, {mask})
    """
    assert run_llvm(body, torch.tensor([1.0, 2.0]), torch.zeros(3), 1).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("multiply", "total", "expected"),
    [
        ("fmul contract", "fsub contract float %square, %rounded", 2.0**-26),
        ("fmul fast", "fsub fast float %rounded, %square", -(2.0**-26)),
        ("fmul contract", "fadd contract float %negated, %square", 2.0**-26),
        ("fmul", "fsub contract float %square, %rounded", 0),
        ("fmul contract", "fsub float %square, %rounded", 0),
    ],
)
def test_a_multiply_and_an_add_are_fused_where_both_allow_it(run_llvm, multiply, total, expected):
    body = f"""
        %a = load float, ptr %x
        %square = {multiply} float %a, %a
        %rounded = fmul float %a, %a
        %negated = fneg float %rounded
        %total = {total}
        store float %total, ptr %y"""
    assert run_llvm(body, torch.tensor([1 + 2.0**-13]), torch.ones(1), 1).item() == expected
