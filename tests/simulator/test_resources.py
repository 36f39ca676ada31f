"""AMD's raw buffer instructions."""

import pytest
import torch

from wave_dsl.errors import WaveError

CDNA_FLAGS = 0x27000


@pytest.fixture
def run(run_llvm):
    """`%from` covers `records` bytes of `x`, and `%to` as many of `y`. Threads are `step` bytes apart."""

    def run(body, x, y, records, step=16, flags=CDNA_FLAGS, wave=64):
        make = "call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1.i32"
        resources = f"""
        %from = {make}(ptr %x, i16 0, i32 {records}, i32 {flags})
        %to = {make}(ptr %y, i16 0, i32 {records}, i32 {flags})
        %at = mul i32 %thread, {step}
        %out = getelementptr i8, ptr %y, i32 %at
        """
        return run_llvm(resources + body, x, y, 64, wave=wave)

    return run


def load(type="<4 x float>", voffset="%at", soffset=0, resource="%from"):
    operands = f"ptr addrspace(8) {resource}, i32 {voffset}, i32 {soffset}, i32 0"
    return f"%v = call {type} @llvm.amdgcn.raw.ptr.buffer.load({operands})\nstore {type} %v, ptr %out"


def test_the_range_is_checked_dword_by_dword(run):
    x = torch.randn(101)
    assert torch.equal(run(load(), x, torch.ones(256), 404), torch.cat([x, torch.zeros(155)]))
    store = """call void @llvm.amdgcn.raw.ptr.buffer.store.v4f32(<4 x float> splat (float 2.0), \
        ptr addrspace(8) %to, i32 %at, i32 0, i32 0)"""
    assert run(store, x, torch.ones(256), 404).tolist() == [2] * 101 + [1] * 155


def test_narrow_accesses_are_checked_by_element(run):
    x, y = torch.randn(33).half(), torch.ones(128).half()
    assert torch.equal(run(load("half"), x, y, 66, step=2)[:64], torch.cat([x, torch.zeros(31)]))
    with pytest.raises(WaveError, match="ends inside one dword"):
        run(load("<2 x half>"), x, y, 66, step=4)


def test_offsets_are_unsigned(run):
    y = run("%back = sub i32 %at, 32\n" + load(voffset="%back"), torch.ones(256), torch.ones(256), 1024)
    assert y.tolist() == [0] * 8 + [1] * 248


def test_the_scalar_offset_moves_the_address_but_is_not_checked(run):
    x = torch.randn(257)
    assert torch.equal(run(load(soffset=4), x, torch.ones(256), 1024), x[1:])
    with pytest.raises(WaveError, match=r"out-of-bounds read.*`x`"):
        run(load(soffset=8), x, torch.ones(256), 1028)
    with pytest.raises(WaveError, match="misaligned"):
        run(load(soffset=2), x, torch.ones(256), 1024)


def test_a_resource_flows_like_any_value(run):
    chosen = "%c = icmp ult i32 %thread, 8\n%r = select i1 %c, ptr addrspace(8) %from, ptr addrspace(8) %to\n"
    y = run(chosen + load(resource="%r"), torch.full((256,), 2.0), torch.ones(256), 512)
    assert y.tolist() == [2] * 32 + [1] * 96 + [0] * 128


@pytest.mark.parametrize(("flags", "wave"), [(0, 64), (CDNA_FLAGS, 32)])
def test_flags_that_switch_the_range_check_off(run, flags, wave):
    with pytest.raises(WaveError, match="range-checked raw buffer"):
        run(load(), torch.ones(256), torch.ones(256), 1024, flags=flags, wave=wave)


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1201"])
def test_as_iree_emits_them(kernel, architecture):
    body = """
    %i = arith.index_cast %id : index to i32
    %value = amdgpu.raw_buffer_load boundsCheck(true) %part[%i] : memref<?xf32>, i32 -> f32
    memref.store %value, %y[%id] : memref<?xf32>
    """
    part = """%part = memref.reinterpret_cast %x to offset: [0], sizes: [%n], strides: [1]
        : memref<?xf32> to memref<?xf32>"""
    y = kernel(architecture, part + body)(torch.ones(40), torch.ones(64), n=40)
    assert y.tolist() == [1] * 40 + [0] * 24
